"""From a batch's result to one answer a request."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._constraint import Constraint, ReasoningConstraint
from static_dist._search import SampleResult, SearchResult
from static_dist._trie import IndexConstraint
from static_dist.retrieval._batching import Batch
from static_dist.retrieval._reasoning import Reasoning

Answer = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningBatch:
    batch: Batch
    result: SearchResult  # the devices may still be working on it
    constraint: Constraint  # of the answers, under this batch's rules
    searched: Constraint  # that constraint, after the reasoning if there is any


def read_answers(
    running: RunningBatch, decode: Callable[[Sequence[int]], str] | None, reasoning: Reasoning | None
) -> list[Answer]:
    """Waits for the result. With `decode`, each result has its text."""
    result = jax.device_get(running.result)
    constraint = running.constraint
    codes = result.tokens
    if isinstance(running.searched, ReasoningConstraint):
        codes = running.searched.answers(result.tokens)
    items = constraint.items(codes) if isinstance(constraint, IndexConstraint) else None

    def describe(row: int, slot: int) -> dict[str, Any]:
        tokens = codes[row, slot].tolist()
        if constraint.end_token in tokens:
            tokens = tokens[: tokens.index(constraint.end_token)]
        fields = {"tokens": tokens, "score": _shortest(result.scores[row, slot])}
        if isinstance(result, SampleResult):
            fields["log_prob"] = _shortest(result.log_probs[row, slot])
            fields["log_kept"] = _shortest(result.log_kept[row, slot])
        if items is not None:
            fields["items"] = items[row][slot]
        if decode is not None:
            fields["text"] = decode(tokens)
        if reasoning is not None:
            fields["reasoning"] = reasoning.text(result.tokens[row, slot].tolist())
        return fields

    answers = []
    for row, ready in enumerate(running.batch.requests):
        answer: Answer = {} if ready.request.id is None else {"id": ready.request.id}
        slots = np.flatnonzero(result.valid[row]).tolist()[: ready.request.k]
        answer["results"] = [describe(row, slot) for slot in slots]
        if isinstance(result, SampleResult):
            answer["effective_size"] = _shortest(result.effective_size[row])
        if result.saw_nan[row]:
            answer["saw_nan"] = True
        answers.append(answer)
    return answers


def _shortest(number: ArrayLike) -> float:
    """Through `str`, a float32 gets its own shortest digits, not a float64's."""
    return float(str(number))
