"""Reads ahead along tails, where each beam has only one way to go on."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint, State, written
from static_dist._search._records import Beams

_Spelling = tuple[jax.Array, jax.Array, State]  # the position, the codes so far, and the state


def spell_out(constraint: PackedConstraint, beams: Beams, position: jax.Array, levels: range) -> Beams:
    """Completes beams that are all settled, from `position` on, with no model."""

    def complete(constraint: PackedConstraint, spelling: _Spelling) -> tuple[jax.Array, State]:
        tails = constraint._tails(levels)
        spelling = _spell(constraint, spelling, levels, until=tails.reached if tails else constraint._ended)
        if tails:
            varying = constraint.end_token is not None
            spelling = _spell(tails.view, spelling, levels, until=constraint._ended if varying else None)
        return spelling[1:]

    on_mesh = constraint._layout.partition(complete, *beams.scores.shape)
    codes, state = on_mesh(constraint, (position, beams._codes, beams._state))
    # The scores now lack their last tokens, so they prove nothing.
    return dataclasses.replace(beams, _codes=codes, _state=state, _cutoffs=None)


def _spell(
    view: PackedConstraint, spelling: _Spelling, levels: range, until: Callable[[State], jax.Array] | None
) -> _Spelling:
    def unfinished(spelling: _Spelling) -> jax.Array:
        position, _, state = spelling
        within = position < levels.stop
        return within if until is None else within & ~until(state).all()

    def step(spelling: _Spelling) -> _Spelling:
        position, codes, state = spelling
        code, state = _follow_only_option(view, state, levels)
        return position + 1, written(codes, code, position), state

    return lax.while_loop(unfinished, step, spelling)


def tokens_ahead(
    view: PackedConstraint, beams: Beams, placing: TokenLayout, position: jax.Array, levels: range, count: int
) -> jax.Array:
    """int32 [B, K, count]: what the model would be fed in `count` steps, of which the first is at `position`."""

    def read(view: PackedConstraint, beams: Beams, placing: TokenLayout, position: jax.Array) -> jax.Array:
        def step(state: State, ahead: jax.Array) -> tuple[State, jax.Array]:
            code, state = _follow_only_option(view, state, levels)
            return state, jnp.maximum(placing.tokens(code, position + ahead, levels), 0)

        _, later = lax.scan(step, beams._state, jnp.arange(count - 1, dtype=jnp.int32))
        return jnp.concatenate([beams.tokens[..., None], jnp.moveaxis(later, 0, -1)], -1)

    return view._layout.partition(read, *beams.scores.shape)(view, beams, placing, position)


def _follow_only_option(view: PackedConstraint, state: State, levels: range) -> tuple[jax.Array, State]:
    option = view._only_option(state, levels)
    code = jnp.where(option.live, option.tokens, 0)[..., 0]
    return code, view._keep(view._follow(state, code, levels), option.live[..., 0])
