"""Parallel prefix verification: a binary search in the sorted IDs for each candidate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.baselines.masking import Search, masked_search


def prepare(ids: np.ndarray, vocab_size: int, top: int | None = None) -> tuple[Search, Any]:
    """With `top`, only each beam's likeliest tokens are verified, so results may be missed."""

    def allowed(ids: jax.Array, prefixes: jax.Array, logits: jax.Array) -> jax.Array:
        if top is None:
            return _present(ids, prefixes, lax.broadcasted_iota(jnp.int32, logits.shape, 1))
        tokens = lax.top_k(logits, top)[1]
        found = _present(ids, prefixes, tokens)
        return jnp.put_along_axis(jnp.zeros(logits.shape, bool), tokens, found, axis=1, inplace=False)

    return masked_search(allowed), ids


def _present(ids: jax.Array, prefixes: jax.Array, tokens: jax.Array) -> jax.Array:
    wanted = [*prefixes.T[..., None], tokens]

    def compare(places: jax.Array) -> jax.Array:
        """Negative, zero or positive, as the IDs at `places` start below, with or above the candidates."""
        rows = ids.at[places].get(mode="clip").astype(jnp.int32)
        order = jnp.zeros_like(tokens)
        for level, token in enumerate(wanted):
            order = jnp.where(order == 0, rows[..., level] - token, order)
        return order

    def halve(step: jax.Array, below: jax.Array) -> jax.Array:
        further = below + (1 << (steps - 1 - step))
        return jnp.where((further <= len(ids)) & (compare(further - 1) < 0), further, below)

    steps = len(ids).bit_length()
    return compare(lax.fori_loop(0, steps, halve, jnp.zeros_like(tokens))) == 0
