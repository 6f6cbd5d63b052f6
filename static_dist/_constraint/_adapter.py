"""Wraps a constraint that a user wrote, so that the search can treat it as a built-in one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import (
    MAX_VOCAB_SIZE,
    ArraysAndSettings,
    Layout,
    bit_at,
    check_integer,
    mask_words,
    pack_flags,
    static,
)
from static_dist._constraint._interface import Constraint, Position, State, adapted, choose_state
from static_dist._constraint._packed import Options, PackedConstraint, Sizes, Tails, describe

MAX_SEQUENCE_LENGTH = 2**16


def check_constraint(constraint: object) -> PackedConstraint:
    """A caller's constraint, in the form that the search needs."""
    return constraint if isinstance(constraint, PackedConstraint) else adapted(constraint)


@adapted.register
def _wrap(constraint: Constraint) -> PackedConstraint:
    # One that calls a placed constraint runs on that one's mesh.
    parts = jax.tree.leaves(constraint, is_leaf=lambda part: isinstance(part, PackedConstraint))
    built_in = [part for part in parts if isinstance(part, PackedConstraint)]
    if any(part._is_boosted for part in built_in):
        raise ValueError(
            f"{type(constraint).__name__} holds a constraint with a boost, which it cannot pass on; "
            "combine the two with intersect instead"
        )
    layout = common_layout(built_in)
    return UserConstraint(ArraysAndSettings.of(constraint), _checked_sizes(constraint), layout)


def common_layout(constraints: list[PackedConstraint]) -> Layout:
    """The mesh of those constraints that have been placed on one."""
    layouts = [each._layout for each in constraints if each._layout != Layout()]
    if not all(layouts[0].splits_like(layout) for layout in layouts):
        raise ValueError("constraints that work together must be placed on one mesh, with the same axes")
    return layouts[0] if layouts else Layout()


def _checked_sizes(constraint: Constraint) -> Sizes:
    name = type(constraint).__name__
    for size in ("length", "vocab_size", "end_token"):
        if not hasattr(constraint, size):
            raise ValueError(f"{name} has no {size}; a constraint needs length, vocab_size and end_token")
        if isinstance(getattr(constraint, size), jax.core.Tracer):
            raise ValueError(f"{name}.{size} is traced; make it a class attribute or a static field")
    vocab_size = check_integer(f"{name}.vocab_size", constraint.vocab_size, 1, MAX_VOCAB_SIZE)
    length = check_integer(f"{name}.length", constraint.length, 1, MAX_SEQUENCE_LENGTH)
    if (end_token := constraint.end_token) is not None:
        end_token = check_integer(f"{name}.end_token", end_token, 0, vocab_size - 1)
    return Sizes(vocab_size, length, end_token)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _UserState:
    going: jax.Array  # bool [B, K]: neither finished nor dead
    finished: jax.Array  # bool [B, K]
    taken: jax.Array  # int32 [B, K]: tokens so far
    users: State


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UserConstraint(PackedConstraint):
    """Keeps track of finished and dead beams, so that the user's methods need not."""

    _wrapped: ArraysAndSettings
    _user_sizes: Sizes = static()
    _placement: Layout = static()
    _on_tails: bool = static(default=False)
    # A program runs on a mesh only if one of its arguments lies there, and the user's class may hold no array.
    _true_on_mesh: jax.Array | None = None

    @property
    def _user(self) -> Constraint:
        return self._wrapped.value

    @property
    def _sizes(self) -> Sizes:
        return self._user_sizes

    @property
    def _layout(self) -> Layout:
        return self._placement

    def _placed(self, layout: Layout, put: Callable[[np.ndarray], jax.Array]) -> PackedConstraint:
        if self._placement != Layout():
            return super()._placed(layout, put)
        wrapped = jax.tree.map(lambda array: put(np.asarray(array)), self._wrapped)
        return dataclasses.replace(
            self, _wrapped=wrapped, _placement=layout, _true_on_mesh=put(np.array(True))
        )

    def _start(self, batch: int, beams: int) -> _UserState:
        users = jax.tree.map(jnp.asarray, self._user.start(batch, beams))
        if any(leaf.shape[:2] != (batch, beams) for leaf in jax.tree.leaves(users)):
            raise self._error("start", f"arrays [batch={batch}, beams={beams}, ...]", describe(users))
        going = jnp.full((batch, beams), True if self._true_on_mesh is None else self._true_on_mesh)
        return _UserState(going=going, finished=~going, taken=jnp.zeros(going.shape, jnp.int32), users=users)

    def _finished(self, state: _UserState) -> jax.Array:
        return state.finished

    def _dead(self, state: _UserState) -> jax.Array:
        return ~state.going & ~state.finished

    def _keep(self, state: _UserState, live: jax.Array) -> _UserState:
        return dataclasses.replace(state, going=state.going & live, finished=state.finished & live)

    def _masks(self, state: _UserState, levels: range) -> jax.Array:
        def masks_at(position: Position) -> jax.Array:
            allowed = jnp.asarray(self._user.mask(state.users, position=position))
            shape = (*state.going.shape, self.vocab_size)
            if allowed.shape != shape or allowed.dtype != bool:
                raise self._error("mask", f"bool{list(shape)}", describe(allowed))
            return pack_flags(allowed)

        nothing = jnp.zeros((*state.going.shape, mask_words(self.vocab_size)), jnp.uint32)
        masks = _at_each_position(masks_at, state, levels, otherwise=nothing)
        if self.end_token is None:
            return masks
        end = self._end_mask(state)
        masks = choose_state(state.taken == self.length - 1, masks & end, masks)
        return choose_state(state.finished, end, masks)

    def _follow(self, state: _UserState, tokens: jax.Array, levels: range) -> _UserState:
        allowed = bit_at(self._masks(state, levels), tokens[..., None])[..., 0]
        return self._keep(self._advance(state, jnp.where(allowed, tokens, 0), levels), allowed)

    def _take(self, state: _UserState, tokens: jax.Array, options: Options, levels: range) -> _UserState:
        return self._advance(state, tokens, levels)

    def _advance(self, state: _UserState, tokens: jax.Array, levels: range) -> _UserState:
        def advance_at(position: Position) -> State:
            after = jax.tree.map(jnp.asarray, self._user.advance(state.users, tokens, position=position))
            if describe(after) != describe(state.users):
                raise self._error(
                    "advance", f"a state like the one it got, {describe(state.users)}", describe(after)
                )
            return after

        taken = jnp.where(state.going, state.taken + 1, state.taken)
        ends = taken == self.length if self.end_token is None else tokens == self.end_token
        return _UserState(
            going=state.going & ~ends,
            finished=state.finished | (state.going & ends),
            taken=taken,
            users=_at_each_position(advance_at, state, levels, otherwise=state.users),
        )

    @property
    def _knows_settled(self) -> bool:
        return type(self._user).is_settled is not Constraint.is_settled

    def _settled(self, state: _UserState) -> jax.Array:
        if not self._knows_settled:
            return ~state.going
        settled = jnp.asarray(self._user.is_settled(state.users))
        if describe(settled) != describe(state.going):
            raise self._error("is_settled", describe(state.going), describe(settled))
        return ~state.going | settled

    def _options(self, state: _UserState, levels: range) -> Options:
        return self._only_option(state, levels) if self._on_tails else self._masks(state, levels)

    def _branches(self, levels: range) -> bool:
        return not self._on_tails

    def _tails(self, levels: range) -> Tails | None:
        if not self._knows_settled:
            return None
        return Tails(dataclasses.replace(self, _on_tails=True), levels, self._settled)

    def _error(self, method: str, expected: object, got: object) -> ValueError:
        return ValueError(f"{type(self._user).__name__}.{method} must return {expected}, not {got}")


def _at_each_position(
    function: Callable[[Position], Any], state: _UserState, levels: range, otherwise: Any
) -> Any:
    """`function(position)` for each beam that is going, at the position where it stands.

    Beams mostly stand together, and then the loop runs once. After a free span they may not.
    """
    if len(levels) == 1:
        return choose_state(state.going, function(levels.start), otherwise)

    def fill(position: jax.Array, found: Any) -> Any:
        return choose_state(state.going & (state.taken == position), function(position), found)

    first = state.taken.min(where=state.going, initial=levels.stop)
    last = state.taken.max(where=state.going, initial=-1)
    return lax.fori_loop(first, last + 1, fill, otherwise)
