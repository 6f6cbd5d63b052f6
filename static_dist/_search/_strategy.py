"""How a step chooses among the allowed continuations. This is beam search's way; sampling overrides it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._constraint import Candidates, Options, PackedConstraint
from static_dist._search._logits import LevelLogits, Normalize, Scorer, take_beams
from static_dist._search._records import Beams, Draws, SearchResult, best_first, count_tokens, empty_beams
from static_dist._search._select import select


@dataclasses.dataclass(frozen=True)
class Choice:
    """The continuations that a step keeps. Every array is [B, K]."""

    parents: jax.Array | None  # None if each beam stays in its slot
    codes: jax.Array
    scores: jax.Array
    draws: Draws | None = None
    ranked_by: jax.Array | None = None  # if they were chosen as the best: their scores, with any boosts

    def narrowed(self, widths: jax.Array) -> "Choice":
        """What beams of `widths` [B, 1] would have chosen. The other slots are empty, and set no cutoff."""
        if self.ranked_by is None:
            return self
        last = jnp.argsort(self.ranked_by, axis=1, stable=True, descending=True)
        last = take_beams(last, jnp.clip(widths, 1, last.shape[1]) - 1)
        worst = take_beams(self.ranked_by, last)
        slots = lax.broadcasted_iota(jnp.int32, self.ranked_by.shape, 1)
        kept = (self.ranked_by > worst) | ((self.ranked_by == worst) & (slots <= last))
        return dataclasses.replace(
            self, scores=jnp.where(kept, self.scores, -jnp.inf), ranked_by=jnp.maximum(self.ranked_by, worst)
        )


@dataclasses.dataclass(frozen=True)
class Strategy:
    """Keeps the `width` best continuations. Its options have been checked."""

    width: int
    normalize: Normalize
    length_penalty: float = 0.0
    stop_early: bool = False  # a request whose beams are all settled keeps its scores
    token_log_probs: bool = False

    def start(self, constraint: PackedConstraint, batch: int, settings: jax.Array | None) -> Beams:
        """`settings` [B, ...] are each request's own options: here, if there are any, its beam's width."""
        beams = empty_beams(constraint, constraint.start(batch), self.token_log_probs)
        return beams if settings is None else dataclasses.replace(beams, _widths=settings[:, None])

    def keeps_order(self, constraint: PackedConstraint, levels: range, width: int) -> bool:
        """Whether each of `width` beams is sure to stay in its slot."""
        return width == self.width and not constraint._branches(levels)

    def choose(
        self, constraint: PackedConstraint, beams: Beams, level: LevelLogits, options: Options, scorer: Scorer
    ) -> Choice:
        if self.keeps_order(constraint, level.levels, beams.scores.shape[1]):
            assert isinstance(options, Candidates)
            return Choice(None, options.tokens[..., 0], scorer(level.listed(options))[..., 0])
        if constraint._is_boosted:
            boosts = constraint._option_boosts(beams._state, options, level.levels)
            parents, codes, boosted = select(level, options, scorer, self.width, constraint._layout, boosts)
            scores = level.scores_of(parents, codes, scorer)
            return Choice(parents, codes, jnp.where(boosted > -jnp.inf, scores, -jnp.inf), ranked_by=boosted)
        if not self.length_penalty:
            parents, codes, scores = select(level, options, scorer, self.width, constraint._layout)
            return Choice(parents, codes, scores, ranked_by=scores)
        # Beams that go on share one length, so only finished ones need scaling to be compared with them.
        finished = constraint._finished(beams._state)
        own_length = (count_tokens(constraint, beams._codes) + 1).astype(jnp.float32)
        growth = jnp.float32(level.position + 1) / own_length
        scaled = jnp.where(finished, beams.scores * growth**self.length_penalty, beams.scores)
        scorer = dataclasses.replace(scorer, base=scaled[..., None])
        parents, codes, scores = select(level, options, scorer, self.width, constraint._layout)
        kept = take_beams(finished, parents) & (scores > -jnp.inf)
        unscaled = jnp.where(kept, take_beams(beams.scores, parents), scores)
        return Choice(parents, codes, unscaled, ranked_by=scores)

    def finish(self, constraint: PackedConstraint, beams: Beams) -> SearchResult:
        return best_first(constraint, beams)
