"""Scores the allowed continuations of all beams and keeps the best, exactly.

Logits are only reduced and gathered from, so the compiler can leave a split vocabulary split.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import WORD_BITS, Layout, unpack_bits
from static_dist._constraint import Candidates, Options, Position

Normalize = Literal["vocab", "level", "allowed"]

_CPU_LIBRARY_ELEMENTS = 4096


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
        return cls(scores[..., None], peak, jnp.log(_sum_exp(logits - peak)))

    def __call__(self, logits: jax.Array) -> jax.Array:
        """Never NaN, and never less for a larger logit: the best logit of a group has its best score."""
        scores = self.base + ((logits.astype(jnp.float32) - self.peak) - self.log_total)
        return jnp.where(jnp.isnan(scores), -jnp.inf, scores)

    def saw_nan(self) -> jax.Array:
        """bool [B, K]: live beams with NaN or +inf among their logits."""
        return ((self.base > -jnp.inf) & ~(self.log_total < jnp.inf))[..., 0]


def _sum_exp(shifted: jax.Array) -> jax.Array:
    """[B, K, 1], with the same rounding however many rows a device holds.

    XLA's CPU back end hands large sums to a library and does small ones itself, and the two differ in the last
    bit. So small ones are repeated until they are large.
    """

    def plain() -> jax.Array:
        return jnp.exp(shifted).sum(-1, keepdims=True)

    def repeated() -> jax.Array:
        copied = lax.optimization_barrier(einops.repeat(shifted, "b k m -> b k copy m", copy=copies))
        return jnp.exp(copied).sum(-1).max(-1, keepdims=True)

    rows = math.ceil(shifted[..., 0].size / max(1, jax.sharding.get_abstract_mesh().size))
    copies = math.ceil(_CPU_LIBRARY_ELEMENTS / (rows * shifted.shape[-1]))
    return plain() if copies == 1 else lax.platform_dependent(cpu=repeated, default=plain)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step's logits [B, K, M], and where the level's codes lie in them."""

    logits: jax.Array
    offset: Position
    offsets: tuple[int, ...]  # the values that `offset` can have, ascending
    vocab_size: int

    def over_codes(self, function: Callable[[jax.Array], Any]) -> Any:
        """`function` of the level's logits [B, K, V]. A slice at a traced offset would gather a split vocabulary."""

        def at(offset: int) -> Any:
            return function(self.logits[..., offset : offset + self.vocab_size])

        if len(self.offsets) == 1:
            return at(self.offsets[0])
        which = (jnp.asarray(self.offsets, jnp.int32) < self.offset).sum()
        return lax.switch(which, [functools.partial(at, offset) for offset in self.offsets])

    def listed(self, candidates: Candidates) -> jax.Array:
        """float32 [B, K, C], -inf where not live."""
        logits = jnp.take_along_axis(self.logits, candidates.tokens + self.offset, axis=-1, mode="clip")
        return jnp.where(candidates.live, logits.astype(jnp.float32), -jnp.inf)

    def scorer(self, options: Options, scores: jax.Array, normalize: Normalize) -> Scorer:
        if normalize == "vocab":
            return Scorer.over(self.logits, scores)
        if normalize == "level":
            return self.over_codes(lambda codes: Scorer.over(codes, scores))
        if isinstance(options, Candidates):
            return Scorer.over(self.listed(options), scores)
        return self.over_codes(
            lambda codes: Scorer.over(masked(codes, options).reshape(*scores.shape, -1), scores)
        )


def masked(codes: jax.Array, masks: jax.Array) -> jax.Array:
    """float32 [B, K, W, 32], -inf where not allowed."""
    codes = jnp.pad(codes, ((0, 0), (0, 0), (0, -codes.shape[-1] % WORD_BITS)))
    groups = einops.rearrange(codes, "b k (w bit) -> b k w bit", bit=WORD_BITS)
    return jnp.where(unpack_bits(masks), groups.astype(jnp.float32), -jnp.inf)


def _maxima(codes: jax.Array, masks: jax.Array) -> jax.Array:
    """float32 [B, K, W]: the best allowed logit under each word of the masks."""

    def ordered(bits: jax.Array) -> jax.Array:
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    # As integers of the same order, XLA's CPU back end reduces them without first storing a masked copy.
    return ordered(ordered(masked(codes, masks).view(jnp.int32)).max(-1)).view(jnp.float32)


def select(
    step: Step, options: Options, scorer: Scorer, width: int, layout: Layout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The parents, codes and scores, each [B, width], of the best continuations, in ID order."""
    if isinstance(options, Candidates):
        return keep_best(scorer(step.listed(options)), options.tokens, width, layout)
    # The best `width` continuations lie in the `width` words of the masks with the best maxima.
    maxima = scorer(step.over_codes(lambda codes: _maxima(codes, options)))
    places = _best(maxima, min(width, maxima[0].size), layout)
    parents, words = jnp.divmod(places, options.shape[-1])
    codes = WORD_BITS * words[..., None] + jnp.arange(WORD_BITS, dtype=jnp.int32)[None, None]
    logits = jax.vmap(lambda x, *at: x.at[at].get(mode="clip"))(
        step.logits, parents[..., None], codes + step.offset
    )
    live = unpack_bits(take_beams(options.reshape(len(options), -1), places))
    scores = jax.tree.map(lambda field: take_beams(field, parents), scorer)(logits)
    groups, codes, scores = keep_best(jnp.where(live, scores, -jnp.inf), codes, width, layout)
    return take_beams(parents, groups), codes, scores


def take_beams(array: jax.Array, parents: jax.Array) -> jax.Array:
    """Gathers [B, K, ...] within each request, so that nothing crosses the devices that split the batch."""
    return jax.vmap(lambda beams, chosen: beams.at[chosen].get(mode="clip"))(array, parents)


def keep_best(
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
