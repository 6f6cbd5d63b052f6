"""Beam search as pure steps, for callers who own their loop: start, extend and finish."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, check_integer
from static_dist._constraint import (
    Constraint,
    PackedConstraint,
    Position,
    check_constraint,
    levels_at,
    written,
)
from static_dist._search._logits import LevelLogits, Normalize, take_beams
from static_dist._search._records import Beams, SearchResult, best_first, empty_beams
from static_dist._search._strategy import Strategy

MAX_BEAM_SIZE = 2**16
MAX_LENGTH_PENALTY = 8


def start_beams(constraint: Constraint, batch_size: int, *, token_log_probs: bool = False) -> Beams:
    """One empty beam for each request. `token_log_probs` is as in `beam_search`."""
    packed = check_constraint(constraint)
    return empty_beams(packed, packed.start(batch_size), bool(token_log_probs))


def extend_beams(
    constraint: Constraint,
    beams: Beams,
    logits: jax.Array,
    position: Position,
    *,
    beam_size: int,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    length_penalty: float = 0,
    token_map: ArrayLike | None = None,
) -> Beams:
    """Adds token number `position` to the beams, and keeps the best `beam_size` of each request.

    `logits` is [batch, beams, model vocabulary], or [batch, model vocabulary] for one beam a request.
    The other options are as in `beam_search`.
    """
    packed = check_constraint(constraint)
    if np.ndim(logits) == 2 and beams.scores.shape[1] == 1:
        logits = logits[:, None]
    placing = TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size)
    levels = levels_at(packed, position)
    check_logits("logits", logits, beams.scores.shape, packed, placing, levels)
    strategy = Strategy(
        width=check_integer("beam_size", beam_size, 1, MAX_BEAM_SIZE),
        normalize=check_normalize(normalize, packed),
        length_penalty=check_length_penalty(length_penalty, packed),
    )
    return extend(packed, beams, logits, placing, position, levels, strategy)


def finish_beams(constraint: Constraint, beams: Beams) -> SearchResult:
    """The result, once the beams have all their tokens. Its `model_calls` is -1, since the loop was yours."""
    return best_first(check_constraint(constraint), beams)


@functools.partial(jax.jit, static_argnames=("levels", "strategy"))
def extend(
    constraint: PackedConstraint,
    beams: Beams,
    logits: jax.Array,
    placing: TokenLayout,
    position: Position,
    levels: range,
    strategy: Strategy,
) -> Beams:
    """One step of any strategy, on checked arguments."""
    step = functools.partial(_extend, levels=levels, strategy=strategy)
    on_mesh = constraint._layout.partition(step, len(logits), strategy.width)
    return on_mesh(constraint, beams, logits, placing, position)


def _extend(
    constraint: PackedConstraint,
    beams: Beams,
    logits: jax.Array,
    placing: TokenLayout,
    position: Position,
    *,
    levels: range,
    strategy: Strategy,
) -> Beams:
    last_token = logits.shape[-1] - 1
    logits = with_every_code(logits, placing, levels, constraint.vocab_size)
    if constraint.end_token is not None:  # for a finished beam the end token is certain, so its score stays
        end_token = placing.tokens(jnp.int32(constraint.end_token), position, levels)
        certain = jnp.where(lax.broadcasted_iota(jnp.int32, logits.shape, 2) == end_token, 0, -jnp.inf)
        logits = jnp.where(
            constraint._finished(beams._state)[..., None], certain.astype(logits.dtype), logits
        )
    if strategy.stop_early:
        stopped = constraint._settled(beams._state).all(1)[:, None, None]
        logits = jnp.where(stopped, 0, logits)
    level = LevelLogits(logits, placing, position, levels, constraint.vocab_size, constraint._layout.on_gpu)
    options = constraint._options(beams._state, levels)
    scorer = level.scorer(options, beams.scores, strategy.normalize)
    if strategy.stop_early:
        scorer = dataclasses.replace(scorer, log_total=jnp.where(stopped, 0, scorer.log_total))

    choice = strategy.choose(constraint, beams, level, options, scorer)
    if beams._widths is not None:
        choice = choice.narrowed(beams._widths[:, :1])
    live = choice.scores > -jnp.inf
    inherited = beams._codes, beams._cutoffs, beams._token_log_probs, beams._state, options
    if choice.parents is None:
        parents = lax.broadcasted_iota(jnp.int32, live.shape, 1)
    else:
        parents = choice.parents
        inherited = jax.tree.map(lambda array: take_beams(array, parents), inherited)
    history, cutoffs, token_log_probs, state, options = inherited
    codes = jnp.where(live, choice.codes, 0)
    if cutoffs is not None and choice.ranked_by is not None:
        cutoffs = written(cutoffs, choice.ranked_by.min(1, keepdims=True), position)
    if token_log_probs is not None:
        alone = dataclasses.replace(scorer, base=jnp.zeros_like(scorer.base))
        token_log_probs = written(token_log_probs, level.scores_of(parents, codes, alone), position)
    taken = constraint._take(state, codes, options, levels)
    return Beams(
        tokens=jnp.clip(level.tokens(codes), 0, last_token),  # a real one, even for padding or an empty slot
        parents=parents,
        scores=choice.scores,
        _codes=written(history, codes, position),
        _state=constraint._keep(constraint._with_host_boosts(state, taken, choice.host_values), live),
        _saw_nan=jnp.broadcast_to((beams._saw_nan | scorer.saw_nan()).any(1, keepdims=True), live.shape),
        _draws=choice.draws,
        _widths=None if beams._widths is None else jnp.broadcast_to(beams._widths[:, :1], live.shape),
        _length_penalty=strategy.length_penalty,
        _cutoffs=cutoffs,
        _token_log_probs=token_log_probs,
    )


def with_every_code(logits: jax.Array, placing: TokenLayout, levels: range, vocab_size: int) -> jax.Array:
    """`logits` [B, K, M], with -inf for any last codes that the model lacks and the constraint can do without."""
    lacking = max(placing.offsets[level] for level in levels) + vocab_size - logits.shape[-1]
    if placing.table is not None or lacking <= 0:
        return logits
    return jnp.pad(logits, ((0, 0), (0, 0), (0, lacking)), constant_values=-jnp.inf)


def check_length_penalty(penalty: object, constraint: PackedConstraint) -> float:
    if not isinstance(penalty, numbers.Real) or not abs(float(penalty)) <= MAX_LENGTH_PENALTY:
        raise ValueError(
            f"length_penalty must be a number from -{MAX_LENGTH_PENALTY} to {MAX_LENGTH_PENALTY}, not {penalty!r}"
        )
    if penalty and constraint.end_token is None:
        raise ValueError("length_penalty is for sequences of varying length, and these all have one")
    if penalty and constraint._is_boosted:
        raise ValueError(
            "length_penalty cannot be combined with a boost; put the preference for a length in the boost"
        )
    return float(penalty)


def check_normalize(normalize: Normalize, constraint: PackedConstraint | None = None) -> Normalize:
    if normalize not in get_args(Normalize):
        raise ValueError(f"normalize must be one of {', '.join(get_args(Normalize))}, not {normalize!r}")
    if normalize == "level" and constraint is not None and not constraint._has_levels:
        raise ValueError('normalize="level" cannot go with a list of items; use "vocab" or "allowed"')
    return normalize


def check_logits(
    name: str,
    logits: jax.Array,
    leading: tuple[int, ...],
    constraint: PackedConstraint,
    placing: TokenLayout,
    levels: range,
    needed_codes: int | None = None,
) -> None:
    """`leading` is the shape before the model's vocabulary. `needed_codes` is by default the constraint's."""
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != len(leading) + 1 or shape[:-1] != leading or 0 in shape:
        axes = zip(("batch", "beams", "tokens"), leading, strict=False)
        expected = ", ".join(f"{axis}={size}" for axis, size in axes)
        got = type(logits).__name__ if shape is None else list(shape)
        raise ValueError(f"{name} must have the shape [{expected}, model vocabulary], not {got}")
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"{name} must be floating point, not {logits.dtype}")
    columns = shape[-1]
    if columns < placing.table_width:
        raise ValueError(
            f"{name} have {columns} columns, but token_map has the token {placing.table_width - 1}"
        )
    offset = max(placing.offsets[level] for level in levels)
    all_there = placing.table is not None or columns >= offset + constraint.vocab_size
    if not all_there and columns < offset + (needed_codes or constraint.needed_codes()):
        raise ValueError(
            f"{name} have {columns} columns, too few for {constraint.vocab_size} codes at offset {offset}; "
            "if some codes have no token, give a token_map with -1 for them"
        )
