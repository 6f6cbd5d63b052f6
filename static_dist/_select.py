"""Scores the allowed continuations of all beams and keeps the best, exactly.

Logits are only reduced and gathered from, so the compiler can leave a split vocabulary split.
"""

import dataclasses
from typing import Literal

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist import _vntk
from static_dist._constraint import Candidates, Position
from static_dist._format import WORD_BITS
from static_dist._layout import Layout

Normalize = Literal["vocab", "level", "allowed"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scorer:
    """Turns a beam's logits into the scores of its continuations. Every field is float32 [B, K, 1]."""

    base: jax.Array  # the beam's score so far
    peak: jax.Array
    log_total: jax.Array

    @classmethod
    def over(cls, logits: jax.Array, scores: jax.Array) -> "Scorer":
        """Normalizes over the last axis of `logits`."""
        logits = logits.astype(jnp.float32)
        peak = logits.max(-1, keepdims=True)
        peak = jnp.where(jnp.isfinite(peak), peak, 0)
        return cls(scores[..., None], peak, jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True)))

    def __call__(self, logits: jax.Array) -> jax.Array:
        """Never NaN, and never less for a larger logit: the best logit of a group has its best score."""
        scores = self.base + ((logits.astype(jnp.float32) - self.peak) - self.log_total)
        return jnp.where(jnp.isnan(scores), -jnp.inf, scores)

    def saw_nan(self) -> jax.Array:
        """bool [B, K]: live beams with NaN or +inf among their logits."""
        return ((self.base > -jnp.inf) & ~(self.log_total < jnp.inf))[..., 0]


@dataclasses.dataclass(frozen=True)
class Step:
    """One step's logits [B, K, M], and where the level's codes lie in them."""

    logits: jax.Array
    offset: Position
    vocab_size: int

    def codes(self) -> jax.Array:
        """[B, K, V]"""
        if self.vocab_size == self.logits.shape[-1]:
            return self.logits
        if isinstance(self.offset, int):
            return self.logits[..., self.offset : self.offset + self.vocab_size]
        return lax.dynamic_slice_in_dim(self.logits, self.offset, self.vocab_size, axis=-1)

    def listed(self, candidates: Candidates) -> jax.Array:
        """float32 [B, K, C], -inf where not live."""
        logits = jnp.take_along_axis(self.logits, candidates.tokens + self.offset, axis=-1, mode="clip")
        return jnp.where(candidates.live, logits.astype(jnp.float32), -jnp.inf)

    def masked(self, masks: jax.Array) -> jax.Array:
        """float32 [B, K, W, 32], -inf where not allowed."""
        codes = jnp.pad(self.codes(), ((0, 0), (0, 0), (0, -self.vocab_size % WORD_BITS)))
        groups = einops.rearrange(codes, "b k (w bit) -> b k w bit", bit=WORD_BITS)
        return jnp.where(_vntk.unpack_bits(masks), groups.astype(jnp.float32), -jnp.inf)

    def scorer(self, options: Candidates | jax.Array, scores: jax.Array, normalize: Normalize) -> Scorer:
        if normalize != "allowed":
            return Scorer.over(self.logits if normalize == "vocab" else self.codes(), scores)
        if isinstance(options, Candidates):
            return Scorer.over(self.listed(options), scores)
        return Scorer.over(einops.rearrange(self.masked(options), "b k w bit -> b k (w bit)"), scores)


def select(
    step: Step, options: Candidates | jax.Array, scorer: Scorer, width: int, layout: Layout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The parents, codes and scores, each [B, width], of the best continuations, in ID order."""
    if isinstance(options, Candidates):
        return _keep_best(scorer(step.listed(options)), options.tokens, width, layout)
    # The best `width` continuations lie in the `width` words of the masks with the best maxima.
    maxima = scorer(step.masked(options).max(-1))
    places = _best(maxima, min(width, maxima[0].size), layout)
    parents, words = jnp.divmod(places, options.shape[-1])
    codes = WORD_BITS * words[..., None] + jnp.arange(WORD_BITS, dtype=jnp.int32)[None, None]
    logits = jax.vmap(lambda x, *at: x.at[at].get(mode="clip"))(
        step.logits, parents[..., None], codes + step.offset
    )
    live = _vntk.unpack_bits(take_beams(options.reshape(len(options), -1), places))
    scores = jax.tree.map(lambda field: take_beams(field, parents), scorer)(logits)
    groups, codes, scores = _keep_best(jnp.where(live, scores, -jnp.inf), codes, width, layout)
    return take_beams(parents, groups), codes, scores


def take_beams(array: jax.Array, parents: jax.Array) -> jax.Array:
    """Gathers [B, K, ...] within each request, so that nothing crosses the devices that split the batch."""
    return jax.vmap(lambda beams, chosen: beams.at[chosen].get(mode="clip"))(array, parents)


def _keep_best(
    scores: jax.Array, codes: jax.Array, width: int, layout: Layout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    places = _best(scores, min(width, scores[0].size), layout)
    rows = places // scores.shape[-1]
    codes, scores = (take_beams(einops.rearrange(x, "b k c -> b (k c)"), places) for x in (codes, scores))
    spare = ((0, 0), (0, width - places.shape[1]))
    return jnp.pad(rows, spare), jnp.pad(codes, spare), jnp.pad(scores, spare, constant_values=-jnp.inf)


def _best(scores: jax.Array, count: int, layout: Layout) -> jax.Array:
    if count == scores[0].size:
        return lax.broadcasted_iota(jnp.int32, (len(scores), count), 1)
    return layout.best(scores, count)
