"""Random draws that are the same on every mesh and beside any batch mates.

Sums that decide a draw are taken over integers, so that no mesh rounds them differently.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import check_integer, is_integer
from static_dist._constraint import Position

CERTAIN = 2**30  # a probability of 1, as an integer
_IMPL = "threefry2x32"


def request_keys(key: ArrayLike, batch: int) -> jax.Array:
    """uint32 [B, 2]: a key for each request, from whatever `sample` takes."""
    if is_integer(key):
        key = jnp.uint32(check_integer("key", key, 0, 2**32 - 1))
    if isinstance(key, jax.Array) and key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
        key = jax.random.key(key.astype(jnp.uint32))
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape[-1:] == (2,):
        key = jax.random.wrap_key_data(jnp.asarray(key))
    if not (
        isinstance(key, jax.Array)
        and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        and key.shape in ((), (batch,))
    ):
        raise ValueError(f"key must be a seed, a JAX key, or keys [batch={batch}], not {key!r:.80}")
    key = _as_threefry(key)
    if key.shape == ():
        key = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(batch, dtype=np.uint32))
    return jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(key)


def _as_threefry(key: jax.Array) -> jax.Array:
    """Under `vmap`, the other kinds of key draw all their bits from the first key of the batch."""
    if jax.random.key_impl(key) == _IMPL:
        return key

    def convert(words: jax.Array) -> jax.Array:
        return functools.reduce(jax.random.fold_in, words, jax.random.key(0, impl=_IMPL))

    return (jax.vmap(convert) if key.shape else convert)(jax.random.key_data(key))


def integer_weights(log_probs: jax.Array) -> jax.Array:
    return jnp.round(jnp.exp(log_probs) * CERTAIN).astype(jnp.int32)


def _each_beam(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.vmap(jax.vmap(function))


def slot_keys(keys: jax.Array, position: Position) -> jax.Array:
    """Keys [B, K] that depend on the request's key, the position and the slot, and on nothing else."""

    def derive(data: jax.Array, slot: jax.Array) -> jax.Array:
        return jax.random.fold_in(
            jax.random.fold_in(jax.random.wrap_key_data(data, impl=_IMPL), position), slot
        )

    return _each_beam(derive)(keys, lax.broadcasted_iota(jnp.int32, keys.shape[:2], 1))


def pick(keys: jax.Array, weights: jax.Array) -> jax.Array:
    """int32 [B, K]: for each key a column of `weights` [B, K or 1, C], drawn in proportion."""
    sums = weights.cumsum(-1, dtype=jnp.int32)
    totals = jnp.broadcast_to(jnp.maximum(1, sums[..., -1]), keys.shape)
    points = _each_beam(lambda key, total: jax.random.randint(key, (), 0, total, jnp.int32))(keys, totals)
    find = functools.partial(jnp.searchsorted, side="right", method="scan_unrolled")
    columns = _each_beam(find)(sums, points.reshape(*sums.shape[:2], -1))
    return jnp.minimum(columns.reshape(keys.shape).astype(jnp.int32), weights.shape[-1] - 1)


def likeliest(log_probs: jax.Array, weights: jax.Array, target: int) -> jax.Array:
    """The likeliest columns whose `weights` reach `target`. It finds the threshold bit by bit, with no sort."""
    order = jnp.abs(log_probs).view(jnp.int32)

    def refine(number: jax.Array, threshold: jax.Array) -> jax.Array:
        bit = jnp.int32(2**30) >> number.astype(jnp.int32)
        reached = jnp.where(order < threshold + bit, weights, 0).sum(-1, jnp.int32, keepdims=True)
        return jnp.where(reached < target, threshold + bit, threshold)

    return order <= lax.fori_loop(0, 31, refine, jnp.zeros_like(order[..., :1]))


def gumbel(keys: jax.Array, codes: jax.Array) -> jax.Array:
    """Noise [B, K, C] that depends on each code, not on the column that it stands in."""
    mixed = _each_beam(jax.vmap(jax.random.fold_in, (None, 0)))(keys, codes)
    uniform = ((jax.random.key_data(mixed)[..., 0] >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


def shift_below(parent: jax.Array, children: jax.Array) -> jax.Array:
    """Shifts Gumbel draws so that their maximum is the parent's (Kool, van Hoof and Welling, 2019)."""
    gap = parent - children + jnp.log(-jnp.expm1(children - children.max(-1, keepdims=True)))
    return jnp.where(children > -jnp.inf, parent - jnp.logaddexp(0, gap), -jnp.inf)
