"""The whole beam search, in one call."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, per_level
from static_dist._constraint import Constraint, PackedConstraint, check_constraint
from static_dist._search._beams import MAX_BEAM_SIZE, check_length_penalty, check_normalize
from static_dist._search._logits import Normalize
from static_dist._search._loop import StepFunction, run_search
from static_dist._search._records import SearchResult
from static_dist._search._reorder import Reorder
from static_dist._search._strategy import Strategy


def beam_search(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    *,
    beam_size: int | Sequence[int],
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    length_penalty: float = 0,
    reorder: Reorder | None = None,
    stop_early: bool = False,
    token_map: ArrayLike | None = None,
    step_many: StepFunction | None = None,
    token_log_probs: bool = False,
    narrow_to: ArrayLike | None = None,
) -> SearchResult:
    """Beam search over the IDs that `constraint` allows. Ties go to the smaller ID.

    Args:
      step: the model, `step(params, cache, tokens, position) -> (logits, cache)`. `tokens` is int32 [batch,
        beams], and `logits` [batch, beams, model vocabulary] is for the ID's token number `position`, an int or
        a traced scalar. It runs in a loop, so the cache must keep its shapes and types.
      params: passed to `step` as it is: weights, and whatever a request's beams share. Its arrays are traced;
        anything else in it is part of the compiled program.
      cache: a pytree of [batch, ...] leaves, which `step` sees as [batch, beams, ...].
      constraint: from `sharding.place`, `static_dist.grammar`, `reason_first` or `intersect`, or your own.
      first_logits: [batch, model vocabulary], from the prompt.
      beam_size: one width, or one for each level.
      offsets: where code 0 lies in the model's vocabulary: one offset, or one for each level.
      normalize: what log-probabilities are taken over: the model's whole "vocab", the "level"'s codes, or
        the "allowed" tokens.
      length_penalty: where lengths vary, beams are ranked by, and scored with, their log-probability over
        (length + 1) ** length_penalty.
      reorder: `reorder(cache, parents) -> cache`, for a cache of any other layout; see `make_reorder`. It
        runs before each `step`, and may be skipped when no beam has moved.
      stop_early: stops calling the model once every beam has only one ID left to become. The IDs are the same,
        given finite logits, but a request's scores cover only the steps before its own beams came to that. So
        none is `certain`.
      token_map: in place of `offsets`, int [length, vocab_size]: each code's token in the model, or -1 for a code
        that has none and so is never chosen. One row may serve every level. See `make_token_map`.
      step_many: the model for several tokens at once, so that tails take one call. It is as `step`, with `tokens`
        [batch, beams, count] and `logits` [batch, beams, count, model vocabulary] from `position` on.
      token_log_probs: whether the result gives each token's log-probability too.
      narrow_to: int [batch]: each request gets exactly the results of a beam that is at most this wide. It may be
        traced, so one compiled search serves every width up to `beam_size`.
    """
    packed = check_constraint(constraint)
    strategies = beam_strategies(packed, beam_size, normalize, length_penalty, token_log_probs)
    return run_search(
        step,
        params,
        cache,
        packed,
        first_logits,
        strategies=strategies,
        placing=TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size),
        reorder=reorder,
        step_many=step_many,
        stop_early=bool(stop_early),
        settings=check_widths(narrow_to, np.shape(first_logits)[:1]),
    )


def check_widths(narrow_to: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    """`shape` is [batch]."""
    if narrow_to is None:
        return None
    widths = narrow_to if isinstance(narrow_to, jax.Array) else np.asarray(narrow_to)
    if (
        widths.shape != shape
        or widths.dtype.kind not in "iu"
        or (isinstance(widths, np.ndarray) and widths.min() < 1)
    ):
        raise ValueError(
            f"narrow_to must be an integer of at least 1 for each request, not {narrow_to!r:.60}"
        )
    return jnp.asarray(widths, jnp.int32)


def beam_strategies(
    constraint: PackedConstraint,
    beam_size: int | Sequence[int],
    normalize: Normalize,
    length_penalty: float,
    token_log_probs: bool = False,
) -> tuple[Strategy, ...]:
    """The checked options of `beam_search`, as a strategy for each level."""
    normalize = check_normalize(normalize, constraint)
    length_penalty = check_length_penalty(length_penalty, constraint)
    widths = per_level("beam_size", beam_size, constraint.length, 1, MAX_BEAM_SIZE)
    return tuple(
        Strategy(width, normalize, length_penalty, token_log_probs=bool(token_log_probs)) for width in widths
    )
