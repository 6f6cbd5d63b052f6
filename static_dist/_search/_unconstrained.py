"""Beam search with no constraint, which the demo and the benchmarks compare against."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._base import Layout, TokenLayout, mask_words
from static_dist._search._logits import LevelLogits, Scorer
from static_dist._search._loop import StepFunction
from static_dist._search._reorder import add_beam_axis, reorder_default
from static_dist._search._select import select, take_beams


@functools.partial(jax.jit, static_argnames=("step", "length", "beam_size"))
def unconstrained_search(
    step: StepFunction, params: Any, cache: Any, first_logits: jax.Array, *, length: int, beam_size: int
) -> tuple[jax.Array, jax.Array]:
    """Tokens [B, K, L] and scores [B, K], in ID order. It selects as the constrained search does."""
    batch, vocab_size = first_logits.shape
    logits = first_logits[:, None]
    cache = add_beam_axis(cache, batch)
    scores = jnp.zeros((batch, 1))
    history = jnp.zeros((batch, 1, 0), jnp.int32)
    everything = np.packbits(np.arange(32 * mask_words(vocab_size)) < vocab_size, bitorder="little")
    for position in range(1, length + 1):
        masks = jnp.tile(everything.view(np.uint32)[None, None], (*scores.shape, 1))
        scorer = Scorer.over(logits, scores)
        level = LevelLogits(logits, TokenLayout(None, (0,)), 0, range(1), vocab_size)
        parents, tokens, scores = select(level, masks, scorer, beam_size, Layout())
        history = jnp.concatenate([take_beams(history, parents), tokens[..., None]], -1)
        if position < length:
            logits, cache = step(params, reorder_default(cache, parents), tokens, position)
    return history, scores
