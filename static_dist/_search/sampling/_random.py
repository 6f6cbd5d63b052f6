"""Random draws that are the same on every mesh and beside any batch mates.

Sums that decide a draw are taken over integers, so that no mesh rounds them differently.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import check_integer, is_integer

CERTAIN = 2**30  # a probability of 1, as an integer
_IMPL = "threefry2x32"
_MOST_COMPARISONS = 2**16  # beyond this, many draws from one row find their columns by bisection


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


def random_words(keys: jax.Array, slots: int, positions: int, *, as_keys: bool) -> jax.Array:
    """uint32 [B, slots, positions, 2], each from its request's key [B, 2], its position and its slot alone.

    They are for `pick`, or `as_keys` for `gumbel`. Making them all at once puts one copy of the generator in the
    compiled program, and not one in every step.
    """
    shape = (len(keys), slots, positions)
    # XLA compiles the generator several times faster for flat arrays.
    _, slot, position = jnp.indices(shape, jnp.int32).reshape(3, -1)
    derived = jax.random.wrap_key_data(jnp.repeat(keys, slots * positions, axis=0), impl=_IMPL)
    derived, _ = lax.scan(
        lambda derived, data: (jax.vmap(jax.random.fold_in)(derived, data), None),
        derived,
        jnp.stack([position, slot]),
    )
    if as_keys:
        return jax.random.key_data(derived).reshape(*shape, 2)
    halves = jax.vmap(jax.random.split)(derived).reshape(-1)
    return jax.vmap(lambda half: jax.random.bits(half, (), jnp.uint32))(halves).reshape(*shape, 2)


def pick(words: jax.Array, weights: jax.Array) -> jax.Array:
    """int32 [B, K]: for each pair of `words` [B, K, 2] a column of `weights` [B, K or 1, C], drawn in proportion."""
    sums = weights.cumsum(-1, dtype=jnp.int32)
    points = _below(words, jnp.maximum(1, sums[..., -1]))
    if sums.shape[1] == 1 and points.shape[1] * sums.shape[2] > _MOST_COMPARISONS:
        columns = jax.vmap(functools.partial(jnp.searchsorted, side="right"))(sums[:, 0], points)
    else:
        columns = (sums <= points[..., None]).sum(-1)
    return jnp.minimum(columns.astype(jnp.int32), weights.shape[-1] - 1)


def _below(words: jax.Array, limits: jax.Array) -> jax.Array:
    """int32 from 0 to below `limits`: what `jax.random.randint` makes of the same two words."""
    span = limits.astype(jnp.uint32)
    half_shift = jnp.uint32(2**16) % span
    shift = (half_shift * half_shift) % span
    return (((words[..., 0] % span) * shift + words[..., 1] % span) % span).astype(jnp.int32)


def likeliest(log_probs: jax.Array, weights: jax.Array, target: int | jax.Array) -> jax.Array:
    """The likeliest columns whose `weights` reach `target`. It finds the threshold bit by bit, with no sort."""
    order = jnp.abs(log_probs).view(jnp.int32)

    def refine(number: jax.Array, threshold: jax.Array) -> jax.Array:
        bit = jnp.int32(2**30) >> number.astype(jnp.int32)
        reached = jnp.where(order < threshold + bit, weights, 0).sum(-1, jnp.int32, keepdims=True)
        return jnp.where(reached < target, threshold + bit, threshold)

    return order <= lax.fori_loop(0, 31, refine, jnp.zeros_like(order[..., :1]))


def gumbel(words: jax.Array, codes: jax.Array) -> jax.Array:
    """Noise [B, K, C] that depends on each code, not on the column that it stands in."""
    keys = jax.random.wrap_key_data(jnp.repeat(words, codes.shape[2], axis=1), impl=_IMPL)
    mixed = jax.vmap(jax.vmap(jax.random.fold_in))(keys, codes.reshape(keys.shape)).reshape(codes.shape)
    uniform = ((jax.random.key_data(mixed)[..., 0] >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


def shift_below(parent: jax.Array, children: jax.Array) -> jax.Array:
    """Shifts Gumbel draws so that their maximum is the parent's (Kool, van Hoof and Welling, 2019)."""
    children = lax.optimization_barrier(children)  # or XLA compiles their making once for each use
    gap = parent - children + jnp.log(-jnp.expm1(children - children.max(-1, keepdims=True)))
    return jnp.where(children > -jnp.inf, parent - jnp.logaddexp(0, gap), -jnp.inf)
