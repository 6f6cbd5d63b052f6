"""Constrained sampling, in one call."""

import typing
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._constraint import Constraint, check_constraint
from static_dist._search._logits import Normalize
from static_dist._search._loop import StepFunction, run_search
from static_dist._search._reorder import Reorder
from static_dist._search.sampling._drawing import SampleResult, sampling_strategy


def sample(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    *,
    key: ArrayLike,
    num_samples: int = 1,
    temperature: ArrayLike = 1,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
    distinct: bool = False,
    resample: bool = False,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    reorder: Reorder | None = None,
    token_map: ArrayLike | None = None,
    step_many: StepFunction | None = None,
    token_log_probs: bool = False,
) -> SampleResult:
    """Draws sequences that `constraint` allows. Arguments not listed are as in `beam_search`.

    Args:
      key: a seed, a JAX key, or one key for each request. It gives the same draws on every mesh.
      num_samples: for each request. The model sees them as beams.
      temperature: divides the logits. 0 is greedy. One number, or one for each request; it may be traced.
      top_k: draws only from this many of the allowed tokens, and those that tie with the last.
      top_p: then only from the likeliest that together have this probability. It too may be traced, and
        differ by request.
      distinct: draws without replacement, by stochastic beam search.
      resample: draws again from the samples, in proportion to `exp(log_kept)`. With more samples, the result
        tends to the model's own distribution given that the sequence is allowed.
      token_log_probs: whether the result gives each token's log-probability too. These are the model's own under
        `normalize`, as `score` gives them, whatever the temperature, `top_k` and `top_p`.
    """
    packed = check_constraint(constraint)
    strategy, settings = sampling_strategy(
        packed,
        (np.shape(first_logits) or (1,))[0],
        key=key,
        num_samples=num_samples,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        distinct=distinct,
        resample=resample,
        normalize=normalize,
        token_log_probs=token_log_probs,
    )
    result = run_search(
        step,
        params,
        cache,
        packed,
        first_logits,
        strategies=(strategy,) * packed.length,
        placing=TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size),
        reorder=reorder,
        step_many=step_many,
        settings=settings,
    )
    return typing.cast(SampleResult, result)
