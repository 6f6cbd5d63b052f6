"""Runs requests that have targets, and gathers the figures into a report."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import check_integer, progress_bar
from static_dist._search import MAX_BEAM_SIZE
from static_dist.retrieval._requests import ReadyRequest, Request, Work
from static_dist.retrieval._retriever import Retriever
from static_dist.retrieval.answers._results import Outcome
from static_dist.retrieval.evaluation._metrics import answer_metrics, estimate, ranked_items, share_found
from static_dist.retrieval.evaluation._misses import DROPPED, REASONS, Miss, explain_misses, targets_of

Report = dict[str, Any]

_SHARED_IDS = (
    "Items that share an ID take a place each, in the order in which the answer lists them. "
    "Only in id_recall do they take one place together."
)


def evaluate(
    retriever: Retriever,
    requests: Iterable[Mapping[str, object]],
    *,
    k: int | Sequence[int] = 10,
    search_error: bool | None = None,
    explain: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Answers requests that have a `target`, and measures the answers, as `static-dist evaluate` does.

    In a job of several processes, all of them must make the same call.

    Args:
      retriever: with an index, and not a grammar.
      requests: as for `Retriever.retrieve`, each with a `target`: the right item id, or a list of them.
      k: how many leading items count, or several such numbers.
      search_error: whether to search again with wider beams for the model's true top k, and compare. By default
        it is done unless the retriever samples or uses `stop_early`, `length_penalty` or reasoning.
      explain: whether to find out why each missed target is not among the first `max(k)` items.
      progress: shows progress bars.

    Returns:
      A report that is ready for JSON. `metrics` has `recall@k`, `ndcg@k`, `mrr@k` and `id_recall@k`, each as
      `{"mean", "low", "high"}` with a 95% interval. The other keys are `requests`, `targets_not_in_index`,
      `shared_ids`, `coverage`, `search_error` and `misses` if they were asked for, and `answers`, in which each has
      its own `metrics`.
    """
    if not isinstance(retriever, Retriever):
        raise ValueError(f"evaluate takes a Retriever first, not {type(retriever).__name__}")
    if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
        raise ValueError(f"evaluate takes a list of requests, not {requests!r:.60}")
    evaluation = Evaluation.plan(retriever, k=k, search_error=search_error, explain=explain)
    ready = []
    for number, fields in enumerate(requests):
        try:
            ready.append(evaluation.check(retriever._check(fields, number)))
        except ValueError as error:
            raise ValueError(f"request {number}: {error}") from None
    return evaluation.run(ready, progress=progress)


def check_target(request: Request) -> None:
    if not request.target:
        raise ValueError("a request to evaluate needs a 'target': the right item id, or a list of them")


def check_ks(k: int | Sequence[int]) -> list[int]:
    given = list(k) if isinstance(k, Iterable) and not isinstance(k, str) else [k]
    if not given:
        raise ValueError("k must hold at least one number")
    return sorted({check_integer("k", each, 1, MAX_BEAM_SIZE) for each in given})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `evaluate` was asked for, checked against the retriever."""

    retriever: Retriever
    ks: list[int]  # ascending
    search_error: bool
    explain: bool

    @classmethod
    def plan(
        cls, retriever: Retriever, *, k: int | Sequence[int], search_error: bool | None, explain: bool
    ) -> "Evaluation":
        if retriever._index is None:
            raise ValueError("evaluate compares items with targets, so it needs an index and not a grammar")
        if search_error is not False or explain:
            try:
                retriever._with_search(exact=True)
            except ValueError as error:
                if search_error or explain:
                    asked = "explain" if explain else "search_error"
                    raise ValueError(f"{asked} rests on what an exact search does, and {error}") from None
                search_error = False
        return cls(
            retriever=retriever, ks=check_ks(k), search_error=search_error is not False, explain=explain
        )

    def check(self, ready: ReadyRequest) -> ReadyRequest:
        check_target(ready.request)
        if ready.work is not Work.SEARCH:
            return ready
        if self.retriever._is_exact:
            return self._with_k(ready)
        beam_size = self.retriever._batcher.widening.default_k  # None when sampling
        if beam_size is not None and beam_size < self._results_needed(ready):
            raise ValueError(
                f"a beam of {beam_size} gives too few results for k={self.ks[-1]}; "
                "lower k, raise beam_size, or use exact"
            )
        return ready

    def run(self, requests: Sequence[ReadyRequest], *, progress: bool) -> Report:
        """`requests` come from `check`."""
        if not requests:
            raise ValueError("there are no requests to evaluate")
        missing_targets = self._count_missing_targets(requests)
        outcomes = _gather(self.retriever._outcomes(requests), len(requests), "searching", progress)
        answers = [outcome.answer | {"metrics": self._metrics(outcome)} for outcome in outcomes]
        report = {
            "requests": len(requests),
            "targets_not_in_index": missing_targets,
            "shared_ids": _SHARED_IDS,
            "metrics": _means([answer["metrics"] for answer in answers]),
            "coverage": self._coverage(outcomes),
        }
        best = outcomes
        if self.search_error:
            best = self._true_top(outcomes, progress)
            report["search_error"] = self._search_error(outcomes, best)
        if self.explain:
            explained = explain_misses(self.retriever, outcomes, best, self.ks[-1])
            misses = _gather(explained, len(requests), "explaining", progress)
            answers = [answer | {"misses": own} for answer, own in zip(answers, misses, strict=True)]
            report["misses"] = _count_misses([miss for own in misses for miss in own])
        return report | {"answers": answers}

    def _count_missing_targets(self, requests: Sequence[ReadyRequest]) -> int:
        """A text among a request's candidates stands for itself, and so needs no place in the index."""
        of_items = (ready.request for ready in requests if ready.work is not Work.SCORE_TEXTS)
        targets = [target for request in of_items for target in targets_of(request).values()]
        found = len(np.unique(self.retriever._id_array(targets)[0]))
        if targets and not found:
            raise ValueError(
                f"none of the {len(targets):,} targets is in the index, so every figure would be 0. The first is "
                f"{targets[0]!r:.60}; targets must be item ids, as the answers' items are"
            )
        return len(targets) - found

    def _results_needed(self, ready: ReadyRequest) -> int:
        return min(self.ks[-1], ready.request.k or self.ks[-1])

    def _with_k(self, ready: ReadyRequest) -> ReadyRequest:
        """An exact search proves a request's first `k` results, and proving fewer takes narrower beams."""
        request = dataclasses.replace(ready.request, k=self._results_needed(ready))
        return dataclasses.replace(ready, request=request)

    def _metrics(self, outcome: Outcome) -> dict[str, float]:
        return answer_metrics(outcome.answer["results"], set(targets_of(outcome.ready.request)), self.ks)

    def _coverage(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        assert self.retriever._index is not None
        rankings = [
            list(ranked_items(outcome.answer["results"]))
            for outcome in outcomes
            if outcome.ready.work is not Work.SCORE_TEXTS
        ]
        catalog_size = max(1, self.retriever._index.num_items)
        return {
            f"coverage@{k}": len({item for ranking in rankings for item in ranking[:k]}) / catalog_size
            for k in self.ks
        }

    def _is_proved(self, outcome: Outcome) -> bool:
        return outcome.is_settled or outcome.answer["certain"] >= self.ks[-1]

    def _true_top(self, outcomes: list[Outcome], progress: bool) -> list[Outcome]:
        """Each request's outcome from a beam that is wide enough to prove it, or else from the widest."""
        if self.retriever._is_exact:
            return outcomes
        exact = self.retriever._with_search(exact=True)
        widenings = int(exact._batcher.widening.can_widen(0))  # the first beam has been tried
        open_requests = [
            dataclasses.replace(self._with_k(outcome.ready), widenings=widenings)
            for outcome in outcomes
            if not self._is_proved(outcome)
        ]
        widened = _gather(exact._outcomes(open_requests), len(open_requests), "widening", progress)
        by_number = {outcome.ready.number: outcome for outcome in widened}
        return [by_number.get(outcome.ready.number, outcome) for outcome in outcomes]

    def _search_error(self, outcomes: Sequence[Outcome], best: Sequence[Outcome]) -> Report:
        found = [
            {f"found@{k}": share_found(own.answer["results"], true.answer["results"], k) for k in self.ks}
            for own, true in zip(outcomes, best, strict=True)
        ]
        return _means(found) | {
            "true_top_metrics": _means([self._metrics(outcome) for outcome in best]),
            "unproved": sum(not self._is_proved(outcome) for outcome in best),
        }


def _gather(steps: Iterable[Any], count: int, title: str, progress: bool) -> list[Any]:
    gathered = []
    with progress_bar(progress, title, count, "requests") as bar:
        for step in steps:
            gathered.append(step)
            bar.update(1)
    return gathered


def _means(by_request: Sequence[Mapping[str, float]]) -> Report:
    return {name: estimate([values[name] for values in by_request]) for name in by_request[0]}


def _count_misses(misses: Sequence[Miss]) -> Report:
    reasons = collections.Counter(miss["reason"] for miss in misses)
    levels = collections.Counter(miss["level"] for miss in misses if miss["reason"] == DROPPED)
    by_level = [levels[level] for level in range(max(levels, default=-1) + 1)]
    return {reason: reasons[reason] for reason in REASONS} | {"dropped by level": by_level}
