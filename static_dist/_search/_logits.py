"""One step's logits: where a level's codes lie in them, and how they become scores.

Logits are only reduced and gathered from, so the compiler can leave a split vocabulary split.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, TypeVar

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import WORD_BITS, TokenLayout, unpack_bits
from static_dist._constraint import Candidates, Options, Position

Normalize = Literal["vocab", "level", "allowed"]
_Result = TypeVar("_Result")

_CPU_LIBRARY_ELEMENTS = 4096


def take_beams(array: jax.Array, parents: jax.Array) -> jax.Array:
    """Gathers [B, K, ...] within each request, so that nothing crosses the devices that split the batch."""
    return jax.vmap(lambda beams, chosen: beams.at[chosen].get(mode="clip"))(array, parents)


def take_codes(array: jax.Array, parents: jax.Array, codes: jax.Array) -> jax.Array:
    """[B, K, C]: the columns `codes` [B, K, C] of the beams `parents` [B, K] of `array`."""
    return jax.vmap(lambda beams, *at: beams.at[at].get(mode="clip"))(array, parents[..., None], codes)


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
        # If this subtracted as `over` does, XLA would store the differences for both to share, which is slower.
        scores = self.base + ((logits.astype(jnp.float32) + -self.peak) - self.log_total)
        return jnp.where(jnp.isnan(scores), -jnp.inf, scores)

    def of_beams(self, beams: jax.Array) -> "Scorer":
        """The scorer of the beams numbered `beams` [B, K]."""
        return jax.tree.map(lambda field: take_beams(field, beams), self)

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
class LevelLogits:
    """The model's logits for the token at `position`, which is among `levels`."""

    logits: jax.Array  # [B, K, M]
    placing: TokenLayout
    position: Position
    levels: range
    vocab_size: int
    on_gpu: bool = False

    def tokens(self, codes: jax.Array) -> jax.Array:
        """Each code's token in the model, or -1."""
        return self.placing.tokens(codes, self.position, self.levels)

    def over_codes(self, function: Callable[[jax.Array], _Result]) -> _Result:
        """`function` of the codes' logits [B, K, V]. A slice at a traced offset would gather a split vocabulary."""

        def at(offset: int) -> _Result:
            return function(self.logits[..., offset : offset + self.vocab_size])

        tokens = self.placing.row(self.position)
        if tokens is not None:
            return function(
                self._without_missing(self.logits.take(tokens, -1, mode="clip"), tokens[None, None])
            )
        offsets = sorted({self.placing.offsets[level] for level in self.levels})
        if len(offsets) == 1:
            return at(offsets[0])
        which = (jnp.asarray(offsets, jnp.int32) < self.placing.offset(self.position, self.levels)).sum()
        if self.on_gpu:  # where the host would have to choose a branch
            slices = [self.logits[..., offset : offset + self.vocab_size] for offset in offsets]
            return function(lax.select_n(which, *slices))
        return lax.switch(which, [functools.partial(at, offset) for offset in offsets])

    def listed(self, candidates: Candidates) -> jax.Array:
        """float32 [B, K, C], -inf where not live."""
        tokens = self.tokens(candidates.tokens)
        logits = self._without_missing(jnp.take_along_axis(self.logits, tokens, axis=-1, mode="clip"), tokens)
        return jnp.where(candidates.live, logits.astype(jnp.float32), -jnp.inf)

    def of_beams(self, beams: jax.Array, codes: jax.Array) -> jax.Array:
        """[B, K, C]: the logits of `codes` [B, K, C] after the beams numbered `beams` [B, K]."""
        tokens = self.tokens(codes)
        return self._without_missing(take_codes(self.logits, beams, tokens), tokens)

    def scores_of(self, beams: jax.Array, codes: jax.Array, scorer: Scorer) -> jax.Array:
        """float32 [B, K]: the scores of `codes` [B, K] after the beams numbered `beams` [B, K]."""
        return scorer.of_beams(beams)(self.of_beams(beams, codes[..., None]))[..., 0]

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

    def _without_missing(self, logits: jax.Array, tokens: jax.Array) -> jax.Array:
        """-inf for the codes that a token map gives no token."""
        if self.placing.table is None:
            return logits
        return jnp.where((tokens >= 0) & (tokens < self.logits.shape[-1]), logits, -jnp.inf)


def masked(codes: jax.Array, masks: jax.Array) -> jax.Array:
    """float32 [B, K, W, 32], -inf where not allowed."""
    codes = jnp.pad(codes, ((0, 0), (0, 0), (0, -codes.shape[-1] % WORD_BITS)))
    groups = einops.rearrange(codes, "b k (w bit) -> b k w bit", bit=WORD_BITS)
    return jnp.where(unpack_bits(masks), groups.astype(jnp.float32), -jnp.inf)
