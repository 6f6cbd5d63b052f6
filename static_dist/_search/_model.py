"""A model as the layers above see it: weights, a pass over the prompts, and a step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._constraint import Constraint
from static_dist._search._beam_search import beam_search
from static_dist._search._loop import StepFunction
from static_dist._search._records import SearchResult
from static_dist._search._reorder import Reorder
from static_dist._search.sampling._sampling import sample
from static_dist._search.scoring._score import score
from static_dist._search.scoring._tally import ScoreResult


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """What `factory(index, mesh)` returns. With a grammar, that stands in the index's place.

    `prefill(params, prompts, lengths)` gets int32 prompts [batch, width], padded with zeros on the right, and
    their lengths [batch]. It returns `(first_logits, step_params, cache)` for `beam_search`, which also gets
    `step`, `offsets`, `reorder`, `token_map` and `step_many`.
    """

    params: Any  # a pytree of arrays
    prefill: Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, Any, Any]]
    step: StepFunction
    vocab_size: int  # prompt tokens must be below this
    offsets: int | Sequence[int] = 0
    reorder: Reorder | None = None
    token_map: ArrayLike | None = None
    step_many: StepFunction | None = None


def search_prompts(
    model: Model,
    params: Any,
    constraint: Constraint,
    prompts: jax.Array,
    lengths: jax.Array,
    places: jax.Array | None = None,
    *,
    seed: int | None = None,
    needed_codes: int | None = None,
    **options: Any,
) -> SearchResult:
    """Samples if there is a seed, with a key for each request's place in its file.

    `needed_codes` is the constraint's answer from outside `jax.jit`, where it may know of codes that no item uses.
    """
    logits, step_params, cache = _prefill(model, params, prompts, lengths)
    model = _without_unused_codes(model, constraint, needed_codes, columns=np.shape(logits)[-1])
    if seed is not None:
        assert places is not None
        options["key"] = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(np.uint32(seed)), places)
    return (beam_search if seed is None else sample)(
        model.step,
        step_params,
        cache,
        constraint,
        logits,
        offsets=model.offsets,
        reorder=model.reorder,
        token_map=model.token_map,
        step_many=model.step_many,
        **options,
    )


def score_prompts(
    model: Model,
    params: Any,
    constraint: Constraint | None,
    prompts: jax.Array,
    lengths: jax.Array,
    ids: jax.Array,
    *,
    needed_codes: int | None = None,
    **options: Any,
) -> ScoreResult:
    """`score` after the prompts, as `search_prompts` searches. With no constraint, `ids` are the model's tokens."""
    logits, step_params, cache = _prefill(model, params, prompts, lengths)
    if constraint is None:
        model = dataclasses.replace(model, offsets=0, token_map=None)
    else:
        model = _without_unused_codes(model, constraint, needed_codes, columns=np.shape(logits)[-1])
    return score(
        model.step,
        step_params,
        cache,
        constraint,
        logits,
        ids,
        offsets=model.offsets,
        reorder=model.reorder,
        token_map=model.token_map,
        step_many=model.step_many,
        **options,
    )


def _prefill(model: Model, params: Any, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Any, Any]:
    output = model.prefill(params, prompts, lengths)
    if not isinstance(output, tuple | list) or len(output) != 3:
        raise ValueError("the model's prefill must return (first_logits, step_params, cache)")
    return output


def _without_unused_codes(
    model: Model, constraint: Constraint, needed_codes: int | None, columns: int
) -> Model:
    """If the model lacks logits only for codes that are not needed, a token map says that they have no token."""
    pads_with_no_token = (constraint.end_token or 0) >= columns  # as a list may; a map would forbid that
    if needed_codes is None or model.token_map is not None or pads_with_no_token:
        return model
    layout = TokenLayout.of(model.offsets, None, constraint.length, constraint.vocab_size)
    if not needed_codes <= columns - max(layout.offsets) < constraint.vocab_size:
        return model
    return dataclasses.replace(model, offsets=0, token_map=layout.host_table(constraint.vocab_size, columns))
