"""Keeps the best of all beams' allowed continuations, exactly."""

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import WORD_BITS, Layout, unpack_bits
from static_dist._constraint import Candidates, Options
from static_dist._search._logits import LevelLogits, Scorer, masked, take_beams, take_codes


def _maxima(codes: jax.Array, masks: jax.Array) -> jax.Array:
    """float32 [B, K, W]: the best allowed logit under each word of the masks."""

    def ordered(bits: jax.Array) -> jax.Array:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    # As integers of the same order, XLA's CPU back end reduces them without first storing a masked copy.
    return ordered(ordered(masked(codes, masks).view(jnp.int32)).max(-1)).view(jnp.float32)


def select(
    level: LevelLogits,
    options: Options,
    scorer: Scorer,
    width: int,
    layout: Layout,
    boosts: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The parents, codes and scores, each [B, width], of the best continuations, in ID order.

    `boosts`, from the constraint's `_option_boosts`, are added to the scores.
    """
    if isinstance(options, Candidates):
        scores = scorer(level.listed(options))
        if boosts is not None:
            scores = jnp.where(options.live, scores + boosts, -jnp.inf)
        return keep_best(scores, options.tokens, width, layout)

    # The best `width` continuations lie in the `width` words of the masks with the best maxima.
    if boosts is None:
        maxima = scorer(level.over_codes(lambda codes: _maxima(codes, options)))
    else:
        by_code = boosts[..., : level.vocab_size]
        maxima = level.over_codes(lambda codes: _maxima(scorer(codes) + by_code, options))
    places = _best(maxima, min(width, maxima[0].size), layout)
    parents, words = jnp.divmod(places, options.shape[-1])
    codes = WORD_BITS * words[..., None] + jnp.arange(WORD_BITS, dtype=jnp.int32)[None, None]
    scores = scorer.of_beams(parents)(level.of_beams(parents, codes))
    if boosts is not None:
        scores += take_codes(boosts, parents, codes)
    live = unpack_bits(take_beams(options.reshape(len(options), -1), places))
    groups, codes, scores = keep_best(jnp.where(live, scores, -jnp.inf), codes, width, layout)
    return take_beams(parents, groups), codes, scores


def keep_best(
    scores: jax.Array, codes: jax.Array, width: int, layout: Layout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rows, codes and scores, each [B, width], of the best entries of `scores` [B, rows, C]."""
    places = _best(scores, min(width, scores[0].size), layout)
    rows = places // scores.shape[-1]
    codes, scores = (take_beams(einops.rearrange(x, "b k c -> b (k c)"), places) for x in (codes, scores))
    spare = ((0, 0), (0, width - places.shape[1]))
    return jnp.pad(rows, spare), jnp.pad(codes, spare), jnp.pad(scores, spare, constant_values=-jnp.inf)


def _best(scores: jax.Array, count: int, layout: Layout) -> jax.Array:
    if count == scores[0].size:
        return lax.broadcasted_iota(jnp.int32, (len(scores), count), 1)
    return layout.best(scores, count)
