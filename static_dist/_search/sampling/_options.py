"""Checks the options of sampling, and packs those that may differ by request into one array.

That array is an argument of the compiled search, so new values in it compile nothing.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import check_integer
from static_dist._search.sampling._random import CERTAIN, request_keys

_LOWEST_TEMPERATURE = float(np.float32(1e-6))  # which is a little less than 1e-6
_HIGHEST_TEMPERATURE = 1e6


def check_sampling_options(
    temperature: object, top_k: object, top_p: object, distinct: object, resample: object
) -> dict[str, Any]:
    """The options of one request, which are plain numbers."""
    if not isinstance(temperature, numbers.Real) or not _is_temperature(temperature):
        raise ValueError(f"temperature must be 0, or a number from 1e-6 to 1e6, not {temperature!r}")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
        raise ValueError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
    top_p = None if top_p is None or top_p == 1 else float(top_p)
    top_k = None if top_k is None else check_integer("top_k", top_k, 1, 2**31 - 1)
    if distinct and temperature == 0:
        raise ValueError("distinct samples need a temperature above 0; for the best few, use beam search")
    if resample and (distinct or temperature == 0 or top_k or top_p):
        raise ValueError("resample corrects plain sampling, not greedy, top_k, top_p or distinct")
    switches = {"distinct": bool(distinct), "resample": bool(resample)}
    return {"temperature": float(temperature), "top_k": top_k, "top_p": top_p, **switches}


def request_settings(
    batch: int,
    *,
    key: ArrayLike,
    temperature: ArrayLike,
    top_k: int | None,
    top_p: ArrayLike | None,
    distinct: bool,
    resample: bool,
) -> jax.Array:
    """uint32 [B, 4], for `unpack_settings`. Traced values cannot be refused, so bad ones are marked instead."""
    temperatures = _per_request("temperature", temperature, batch)
    shares = _per_request("top_p", 1 if top_p is None else top_p, batch)
    for each in _known_values(temperatures):
        check_sampling_options(each, top_k, None, distinct, resample)
    for each in _known_values(shares):
        check_sampling_options(1, top_k, each, distinct, resample)

    is_valid = _is_temperature(temperatures) & (shares > 0) & (shares <= 1)
    if distinct or resample:
        is_valid &= temperatures > 0
    if resample:
        is_valid &= shares == 1
    targets = (shares * CERTAIN).clip(1, CERTAIN).astype(np.int32)
    return _pack(request_keys(key, batch), temperatures.astype(np.float32), targets, is_valid)


@jax.jit
def _pack(keys: jax.Array, temperatures: jax.Array, targets: jax.Array, is_valid: jax.Array) -> jax.Array:
    settings = temperatures.view(jnp.uint32), jnp.where(is_valid, targets, 0).astype(jnp.uint32)
    return jnp.stack(jnp.broadcast_arrays(keys[:, 0], keys[:, 1], *settings), axis=1)


def unpack_settings(settings: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Keys [..., 2], temperatures, and top-p as an integer weight, which is 0 if a request's options are bad."""
    return settings[..., :2], settings[..., 2].view(jnp.float32), settings[..., 3].astype(jnp.int32)


def _is_temperature(values: Any) -> Any:
    return (values == 0) | ((values >= _LOWEST_TEMPERATURE) & (values <= _HIGHEST_TEMPERATURE))


def _per_request(name: str, value: ArrayLike, batch: int) -> Any:
    """Floats [] or [B]: in NumPy if this process can see them, and otherwise in JAX."""
    if isinstance(value, numbers.Real):
        return np.float64(value)
    leaves = jax.tree.leaves(value)
    is_hidden = any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in leaves
    )
    array = jnp.asarray(value) if is_hidden else np.asarray(value)
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    if array.shape not in ((), (batch,)) or not is_real:
        raise ValueError(f"{name} must be a number, or one for each of {batch} requests, not {value!r:.80}")
    return array.astype(np.float32 if is_hidden else np.float64)


def _known_values(values: jax.Array | np.ndarray) -> list[float]:
    """The values to check. In place of traced ones stands 1, which goes with every other option."""
    return [1] if isinstance(values, jax.Array) else np.unique(values).tolist()
