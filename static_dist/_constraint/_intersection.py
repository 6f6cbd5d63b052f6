"""The sequences that two constraints both allow."""

import dataclasses

import jax

from static_dist._base import Layout, bit_at
from static_dist._constraint._adapter import check_constraint, common_layout
from static_dist._constraint._interface import Constraint, State
from static_dist._constraint._packed import Candidates, Options, PackedConstraint, Phase, Sizes, Tails

_Pair = tuple[State, State]


def intersect(first: Constraint, second: Constraint) -> Constraint:
    """A constraint that allows a token where both of these do.

    It does not look ahead. So a beam can come to a dead end, where each constraint allows some token but none
    is allowed by both. That beam is dropped, and a sample that does so is not valid. Every valid result obeys
    both constraints, but there may be fewer results than beams.

    Args:
      first: any constraint, placed and restricted as needed.
      second: one with the same `vocab_size` and `end_token`, and the same `length` unless lengths vary. At
        most one of the two may have a boost.
    """
    leader = check_constraint(first)
    other = check_constraint(second)
    for size in ["vocab_size", "end_token"] + (["length"] if leader.end_token is None else []):
        if getattr(leader, size) != getattr(other, size):
            raise ValueError(
                f"the constraints must have the same {size}, not {getattr(leader, size)} and {getattr(other, size)}"
            )
    if leader._batch_size is not None:
        other._check_batch(leader._batch_size)
    common_layout([leader, other])
    if leader._is_boosted and other._is_boosted:
        raise ValueError("only one of the constraints may have a boost; give one of them the sum of both")
    only_other_has_tails = (
        leader._tails(range(leader.length)) is None and other._tails(range(other.length)) is not None
    )
    if other._is_boosted or (only_other_has_tails and not leader._is_boosted):
        return Intersection(other, leader)
    return Intersection(leader, other)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Intersection(PackedConstraint):
    """The search takes the leader's shortcuts and boosts. The other constraint only strikes out tokens."""

    _leader: PackedConstraint
    _other: PackedConstraint

    @property
    def _sizes(self) -> Sizes:
        return dataclasses.replace(self._leader._sizes, length=min(self._leader.length, self._other.length))

    @property
    def _layout(self) -> Layout:
        return common_layout([self._leader, self._other])

    @property
    def _batch_size(self) -> int | None:
        return self._leader._batch_size or self._other._batch_size

    @property
    def _has_levels(self) -> bool:
        return self._leader._has_levels and self._other._has_levels

    def _start(self, batch: int, beams: int) -> _Pair:
        return self._leader._start(batch, beams), self._other._start(batch, beams)

    def _masks(self, state: _Pair, levels: range) -> jax.Array:
        return self._leader._masks(state[0], levels) & self._other._masks(state[1], levels)

    def _follow(self, state: _Pair, tokens: jax.Array, levels: range) -> _Pair:
        after = self._leader._follow(state[0], tokens, levels), self._other._follow(state[1], tokens, levels)
        return self._keep(after, ~self._dead(after))

    def _finished(self, state: _Pair) -> jax.Array:
        return self._leader._finished(state[0]) & self._other._finished(state[1])

    def _dead(self, state: _Pair) -> jax.Array:
        return self._leader._dead(state[0]) | self._other._dead(state[1])

    def _keep(self, state: _Pair, live: jax.Array) -> _Pair:
        return self._leader._keep(state[0], live), self._other._keep(state[1], live)

    def _options(self, state: _Pair, levels: range) -> Options:
        options = self._leader._options(state[0], levels)
        if isinstance(options, Candidates):
            return self._struck_out(options, state, levels)
        return options & self._other._masks(state[1], levels)

    def _only_option(self, state: _Pair, levels: range) -> Candidates:
        return self._struck_out(self._leader._only_option(state[0], levels), state, levels)

    def _struck_out(self, candidates: Candidates, state: _Pair, levels: range) -> Candidates:
        allowed = bit_at(self._other._masks(state[1], levels), candidates.tokens)
        return Candidates(candidates.tokens, candidates.live & allowed)

    @property
    def _is_boosted(self) -> bool:
        return self._leader._is_boosted

    def _boost(self, state: _Pair) -> jax.Array:
        """The other constraint may forbid the best item, so this is an upper bound until the beam is finished."""
        return self._leader._boost(state[0])

    def _option_boosts(self, state: _Pair, options: Options, levels: range) -> jax.Array:
        return self._leader._option_boosts(state[0], self._leader._options(state[0], levels), levels)

    def _settled(self, state: _Pair) -> jax.Array:
        return self._leader._settled(state[0])

    def _branches(self, levels: range) -> bool:
        return self._leader._branches(levels)

    def _phases(self, levels: range) -> list[Phase]:
        def around(phase: Phase) -> Phase:
            until = phase.until
            view = Intersection(phase.view, self._other)
            return Phase(view, phase.levels, None if until is None else lambda state: until(state[0]))

        return [around(phase) for phase in self._leader._phases(levels)]

    def _tails(self, levels: range) -> Tails | None:
        tails = self._leader._tails(levels)
        if tails is None:
            return None
        return Tails(
            Intersection(tails.view, self._other), tails.levels, lambda state: tails.reached(state[0])
        )

    def _confirm(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        return self._leader._confirm(tokens, lengths) & self._other._confirm(tokens, lengths)

    def needed_codes(self) -> int:
        return min(self._leader.needed_codes(), self._other.needed_codes())
