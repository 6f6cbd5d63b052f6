"""Scores given IDs with a JAX model, as one compiled program that can be differentiated."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import ArraysAndSettings, Setting, TokenLayout
from static_dist._constraint import Constraint, PackedConstraint, Position, check_constraint
from static_dist._search._calls import OutputChecks, check_first_logits, check_has_vocab, check_steady
from static_dist._search._logits import Normalize
from static_dist._search._loop import StepFunction
from static_dist._search._reorder import Reorder, add_beam_axis, reorder_default
from static_dist._search.scoring._no_constraint import NoConstraint, layout_like
from static_dist._search.scoring._tally import ScoreResult, Scoring, Tally, check_ids, check_scoring_options

MOST_LOGITS_A_CALL = 2**27  # beyond this, the IDs' tokens are split over several calls


def score(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint | None,
    first_logits: jax.Array,
    ids: ArrayLike,
    *,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    length_penalty: float = 0,
    reorder: Reorder | None = None,
    token_map: ArrayLike | None = None,
    step_many: StepFunction | None = None,
) -> ScoreResult:
    """The score that `beam_search` would give each of `ids`, and whether it is allowed.

    It can be differentiated with respect to `params`, `cache` and `first_logits`. IDs that are not allowed, and
    padding, leave the gradients finite. Arguments not listed are as in `beam_search`.

    Args:
      constraint: as in `beam_search`, or None to score any sequences of the model's own tokens.
      ids: int [batch, ids, length]: codes, as in a result's `tokens`. The model sees a request's IDs as its beams.
        A row of -1 is padding. Where lengths vary, pad with the end token or with -1; the end token is scored either
        way, and the rows may be shorter than the constraint's `length`. With no constraint, pad with -1.
      step_many: as in `beam_search`. With it, one call of the model scores all the tokens, unless their logits
        would take more than 512 MB.
    """
    shape = np.shape(first_logits)
    packed = None if constraint is None else check_constraint(constraint)
    checked_ids = check_ids(ids, shape[0] if shape else 1, packed)
    if packed is None:
        if len(shape) != 2:
            raise ValueError(f"first_logits must have the shape [batch, model vocabulary], not {list(shape)}")
        packed = NoConstraint(shape[1], checked_ids.shape[2], layout_like(first_logits))
    placing = TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size)
    normalize, length_penalty = check_scoring_options(packed, placing, normalize, length_penalty)
    check_has_vocab(params, normalize)
    needed_codes = check_first_logits(first_logits, packed, placing)
    return _compiled(
        ArraysAndSettings.of(params),
        cache,
        packed,
        first_logits,
        checked_ids,
        placing,
        functions=tuple(map(Setting.of_function, (step, step_many, reorder))),
        normalize=normalize,
        length_penalty=length_penalty,
        needed_codes=needed_codes,
    )


class _Scored(NamedTuple):
    tally: Tally
    cache: Any
    model_calls: jax.Array


@functools.partial(jax.jit, static_argnames=("functions", "normalize", "length_penalty", "needed_codes"))
def _compiled(
    params: ArraysAndSettings,
    cache: Any,
    constraint: PackedConstraint,
    first_logits: jax.Array,
    ids: jax.Array,
    placing: TokenLayout,
    *,
    functions: tuple[Setting, ...],
    normalize: Normalize,
    length_penalty: float,
    needed_codes: int | None,
) -> ScoreResult:
    step, step_many, reorder = (function.value for function in functions)
    batch, count, width = ids.shape
    scoring = Scoring.of(constraint, ids, placing, normalize, length_penalty)
    tally = scoring.start(first_logits)
    # The last token is never fed. Rows that are shorter than the constraint's length may lack their end token.
    to_feed = min(width, constraint.length - 1)
    if not to_feed:
        return scoring.finish(tally, 0)
    checks = OutputChecks(constraint, placing, needed_codes, has_default_cache=reorder is None)

    def feed(progress: _Scored, position: Position, size: int) -> _Scored:
        """One call of the model, for `size` tokens from number `position` on."""
        name, function = ("step", step) if size == 1 else ("step_many", step_many)
        tokens = lax.dynamic_slice_in_dim(scoring.ids.tokens, position - 1, size, 2)
        tokens = tokens[..., 0] if size == 1 else tokens
        output = function(params.value, progress.cache, tokens, position)
        logits, cache = checks.checked(name, output, tokens, range(1, to_feed + 1))
        tally = scoring.add(progress.tally, logits[:, :, None] if size == 1 else logits, position)
        return _Scored(tally, cache, progress.model_calls + 1)

    # XLA would take seconds to fold a gather from a cache of zeros, if it knew the parents.
    parents = lax.optimization_barrier(jnp.zeros_like(scoring.ids.allowed, jnp.int32))
    cache = (
        reorder_default(add_beam_axis(cache, batch), parents) if reorder is None else reorder(cache, parents)
    )
    most = 1 if step_many is None else max(1, MOST_LOGITS_A_CALL // (count * first_logits.size))
    # The first call takes what is left over, and lets the cache take the types and sharding that the model gives it.
    first_size = (to_feed - 1) % most + 1
    progress = feed(_Scored(tally, cache, jnp.int32(0)), 1, first_size)

    def later_call(progress: _Scored, position: jax.Array) -> tuple[_Scored, None]:
        def checked(progress: _Scored) -> _Scored:
            after = feed(progress, position, most)
            check_steady(progress.cache, after.cache)
            return after

        if constraint.end_token is None and not isinstance(constraint, NoConstraint):
            return checked(progress), None
        is_needed = lax.dynamic_index_in_dim(scoring.ids.counted, position, 2).any()
        return lax.cond(is_needed, checked, lambda progress: progress, progress), None

    if first_size < to_feed:
        progress, _ = lax.scan(later_call, progress, jnp.arange(first_size + 1, to_feed + 1, most, jnp.int32))
    return scoring.finish(progress.tally, progress.model_calls)
