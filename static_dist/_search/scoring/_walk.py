"""What a constraint says of given IDs. That needs no model, so it is all worked out before the model runs.

B is the batch, N the IDs of a request, and L the constraint's length.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import TokenLayout, mask_words
from static_dist._constraint import PackedConstraint, State, written
from static_dist._search._records import count_tokens
from static_dist._search.scoring._no_constraint import NoConstraint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WalkedIds:
    """Every array begins with the axes [B, N]."""

    codes: jax.Array  # int32 [B, N, L]; 0 in place of anything that is not a code
    tokens: jax.Array  # int32 [B, N, L]: what to feed the model
    counted: jax.Array  # bool [B, N, L]: the tokens that are scored, which are those up to the end token
    is_spelled: jax.Array  # bool [B, N]: not padding, and made of codes that have tokens
    prefix_allowed: jax.Array  # bool [B, N, L]: after each token
    allowed: jax.Array  # bool [B, N]
    boosts: jax.Array | None  # float32 [B, N, L]: the best within reach after each token
    masks: jax.Array | None  # uint32 [B, N, L, W]: before each token


class _Walked(NamedTuple):
    state: State
    # The rest are filled in a position at a time.
    was_finished: jax.Array  # before the token
    alive: jax.Array  # after it
    boosts: jax.Array | None
    masks: jax.Array | None


@functools.partial(jax.jit, static_argnames="with_masks")
def walk_ids(
    constraint: PackedConstraint, ids: jax.Array, placing: TokenLayout, with_masks: bool
) -> WalkedIds:
    """`ids` are int32 [B, N, L or fewer], with negative numbers for padding."""
    walk = functools.partial(_walk_ids, with_masks=with_masks)
    return constraint._layout.partition(walk, *ids.shape[:2])(constraint, ids, placing)


def _walk_ids(
    constraint: PackedConstraint, ids: jax.Array, placing: TokenLayout, *, with_masks: bool
) -> WalkedIds:
    ids = jnp.pad(ids, ((0, 0), (0, 0), (0, constraint.length - ids.shape[2])), constant_values=-1)
    positions = lax.broadcasted_iota(jnp.int32, ids.shape, 2)
    codes, counted, is_well_formed = _read(constraint, ids, positions)
    is_code = (codes >= 0) & (codes < constraint.vocab_size)
    codes = jnp.where(is_code, codes, 0)
    tokens = placing.tokens(codes, positions, range(constraint.length))
    lacks_token = counted & ~(is_code & (tokens >= 0))
    spelled_so_far = is_well_formed[..., None] & (positions < _first(lacks_token))
    is_spelled = spelled_so_far[..., -1]

    walked = _follow(constraint, codes, counted, with_masks)
    allowed = is_spelled & constraint._finished(walked.state) & ~constraint._dead(walked.state)
    allowed &= constraint._confirm(codes, count_tokens(constraint, codes))
    if constraint.end_token is not None:  # it only pads an answer of fixed length after `reason_first`
        counted &= ~walked.was_finished
    boosts = walked.boosts
    if boosts is not None:
        boosts = jnp.where(counted, boosts, constraint._boost(walked.state)[..., None])
    return WalkedIds(
        codes=codes,
        tokens=jnp.maximum(tokens, 0),
        counted=counted,
        is_spelled=is_spelled,
        prefix_allowed=jnp.where(counted, walked.alive & spelled_so_far, allowed[..., None]),
        allowed=allowed,
        boosts=boosts,
        masks=walked.masks,
    )


def _first(flags: jax.Array) -> jax.Array:
    """int32 [B, N, 1]: the first position at which `flags` hold, or L."""
    positions = lax.broadcasted_iota(jnp.int32, flags.shape, 2)
    return positions.min(-1, where=flags, initial=flags.shape[-1], keepdims=True)


def _read(
    constraint: PackedConstraint, ids: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The codes, padded as a search pads them; which are scored; and bool [B, N], the rows that hold one sequence."""
    has_start = ids[..., 0] >= 0
    if isinstance(constraint, NoConstraint):
        is_padding = ids < 0
        counted = positions < _first(is_padding)
    elif constraint.end_token is None:
        is_padding = jnp.zeros(ids.shape, bool)
        counted = ~is_padding
    else:
        ids = jnp.where(ids < 0, constraint.end_token, ids)
        is_padding = ids == constraint.end_token
        counted = positions <= _first(is_padding)
    is_well_formed = has_start & (counted | is_padding).all(-1)
    return ids, counted & is_well_formed[..., None], is_well_formed


def _follow(constraint: PackedConstraint, codes: jax.Array, counted: jax.Array, with_masks: bool) -> _Walked:
    """Follows all the IDs together, as far as the longest goes."""
    levels = range(constraint.length)

    def step(position: jax.Array, progress: _Walked) -> _Walked:
        masks = progress.masks
        if masks is not None:
            masks = lax.dynamic_update_index_in_dim(
                masks, constraint._masks(progress.state, levels), position, 2
            )
        state = constraint._follow(
            progress.state, lax.dynamic_index_in_dim(codes, position, 2, False), levels
        )
        boosts = progress.boosts
        if boosts is not None:
            boosts = written(boosts, constraint._boost(state), position)
        return _Walked(
            state=state,
            was_finished=written(progress.was_finished, constraint._finished(progress.state), position),
            alive=written(progress.alive, ~constraint._dead(state), position),
            boosts=boosts,
            masks=masks,
        )

    words = mask_words(constraint.vocab_size)
    start = _Walked(
        state=constraint._start(*codes.shape[:2]),
        was_finished=jnp.zeros(codes.shape, bool),
        alive=jnp.zeros(codes.shape, bool),
        boosts=jnp.zeros(codes.shape, jnp.float32) if constraint._is_boosted else None,
        masks=jnp.zeros((*codes.shape, words), jnp.uint32) if with_masks else None,
    )
    if constraint.end_token is None:
        return lax.fori_loop(0, constraint.length, step, start)
    return lax.fori_loop(jnp.int32(0), counted.sum(-1, dtype=jnp.int32).max(), step, start)
