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
    host_values: jax.Array | None = None  # as in a `HostChoice`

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
        if not self.length_penalty:
            return self._best(constraint, beams, level, options, scorer)
        # Beams that go on share one length, so only finished ones need scaling to be compared with them.
        finished = constraint._finished(beams._state)
        own_length = (count_tokens(constraint, beams._codes) + 1).astype(jnp.float32)
        growth = jnp.float32(level.position + 1) / own_length
        scaled = jnp.where(finished, beams.scores * growth**self.length_penalty, beams.scores)
        scorer = dataclasses.replace(scorer, base=scaled[..., None])
        choice = self._best(constraint, beams, level, options, scorer)
        assert choice.parents is not None
        kept = take_beams(finished, choice.parents) & (choice.scores > -jnp.inf)
        unscaled = jnp.where(kept, take_beams(beams.scores, choice.parents), choice.scores)
        return dataclasses.replace(choice, scores=unscaled)

    def _best(
        self, constraint: PackedConstraint, beams: Beams, level: LevelLogits, options: Options, scorer: Scorer
    ) -> Choice:
        boosts = (
            constraint._option_boosts(beams._state, options, level.levels) if constraint._is_boosted else None
        )
        parents, codes, ranks = select(level, options, scorer, self.width, constraint._layout, boosts)
        widths = jnp.full(len(ranks), self.width, jnp.int32) if beams._widths is None else beams._widths[:, 0]
        host = constraint._host_choice(
            beams._codes, lambda: level.over_codes(scorer), level.position, widths, self.width
        )
        if host is None and boosts is None:
            return Choice(parents, codes, ranks, ranked_by=ranks)
        if host is not None:
            parents = jnp.where(host.applies, host.parents, parents)
            codes = jnp.where(host.applies, host.codes, codes)
        scores = level.scores_of(parents, codes, scorer)
        if host is None:
            return Choice(parents, codes, jnp.where(ranks > -jnp.inf, scores, -jnp.inf), ranked_by=ranks)
        ranks = jnp.where(host.applies, scores + host.values, ranks)
        scores = jnp.where(ranks > -jnp.inf, scores, -jnp.inf)
        # An infinite cutoff says that anything may have been dropped.
        ranks = jnp.where(host.gave_up, jnp.inf, ranks)
        return Choice(parents, codes, scores, ranked_by=ranks, host_values=host.values)

    def finish(self, constraint: PackedConstraint, beams: Beams) -> SearchResult:
        return best_first(constraint, beams)
