"""Beam search around a function that masks the whole vocabulary, which most baselines are."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads import LENGTH, lookup_step

# allowed(data, prefixes [N, depth], logits [N, V]) is bool [N, V].
Allowed = Callable[[Any, jax.Array, jax.Array], jax.Array]
Search = Callable[[Any, jax.Array, jax.Array, int], tuple[jax.Array, jax.Array]]


def masked_search(allowed: Allowed) -> Search:
    def search(data: Any, table: jax.Array, first: jax.Array, beam_size: int) -> tuple[jax.Array, jax.Array]:
        batch, vocab_size = first.shape
        logits = first[:, None]
        scores = jnp.zeros((batch, 1))
        history = jnp.zeros((batch, 1, 0), jnp.int32)
        for depth in range(LENGTH):
            mask = allowed(data, history.reshape(scores.size, depth), logits.reshape(-1, vocab_size))
            grown = jnp.where(
                mask.reshape(logits.shape), scores[..., None] + jax.nn.log_softmax(logits), -jnp.inf
            )
            scores, places = lax.top_k(grown.reshape(batch, -1), beam_size)
            parents, tokens = jnp.divmod(places, vocab_size)
            history = extended(history, parents, tokens)
            logits, _ = lookup_step(table, (), tokens, depth + 1)
        return history, scores

    return search


def extended(history: jax.Array, parents: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.take_along_axis(history, parents[..., None], axis=1), tokens[..., None]], -1)
