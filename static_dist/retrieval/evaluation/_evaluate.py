"""Runs requests that have targets, and gathers the figures into a report."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import check_integer, progress_bar
from static_dist._index import Index
from static_dist._search import MAX_BEAM_SIZE
from static_dist.retrieval._answers import Outcome
from static_dist.retrieval._batching import ReadyRequest, Work
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._prompts import id_array
from static_dist.retrieval._request import Request
from static_dist.retrieval._retriever import Retriever, check_each, one_time
from static_dist.retrieval._running import run_requests, stretches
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
        it is done unless the retriever samples or uses `stop_early`, `length_penalty`, reasoning or lists.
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
    evaluation = Evaluation.plan(retriever.engine, k=k, search_error=search_error, explain=explain)
    with one_time(retriever.engine):
        ready = check_each("evaluate", requests, evaluation.check)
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
    """What `evaluate` was asked for, checked against the engine."""

    engine: Engine
    index: Index
    ks: list[int]  # ascending
    search_error: bool
    explain: bool

    @classmethod
    def plan(
        cls, engine: Engine, *, k: int | Sequence[int], search_error: bool | None, explain: bool
    ) -> "Evaluation":
        if engine.placed is None:
            raise ValueError("evaluate compares items with targets, so it needs an index and not a grammar")
        try:
            engine.options.check_exact()
        except ValueError as error:
            if search_error or explain:
                asked = "explain" if explain else "search_error"
                raise ValueError(f"{asked} rests on what an exact search does, and {error}") from None
            search_error = False
        if form := engine.task.form:
            if explain:
                raise ValueError(f"explain follows a target's one ID, so it cannot go with {form.option}")
            search_error = bool(search_error)  # few lists are proved, even by the widest beam
        return cls(
            engine=engine,
            index=engine.placed.index,
            ks=check_ks(k),
            search_error=search_error is not False,
            explain=explain,
        )

    def check(self, request: object, number: int) -> ReadyRequest:
        """The beam is widened as for the largest `k`. An exact search proves no more results than that."""
        ready = self.engine.check(request, number)
        check_target(ready.request)
        needed = self._results_needed(ready)
        if ready.compiled_beam and (ready.exact or needed > (ready.k or 0)):
            ready = self.engine.batcher.with_beam(
                dataclasses.replace(ready, request=dataclasses.replace(ready.request, k=needed))
            )
            if ready.k != needed:
                raise ValueError(
                    f"a beam of {ready.k} gives too few results for k={needed}; lower k, or raise max_beam_size"
                )
        return ready

    def run(self, requests: Sequence[ReadyRequest], *, progress: bool) -> Report:
        """`requests` come from `check`."""
        if not requests:
            raise ValueError("there are no requests to evaluate")
        missing_targets = self._count_missing_targets(requests)
        outcomes: list[Outcome] = []
        best: list[Outcome] = []
        misses: list[Any] = []
        runs_again = self.search_error or self.explain
        with progress_bar(progress, "evaluating", len(requests), "requests") as bar:
            for stretch in stretches(self.engine, requests) if runs_again else [requests]:
                done = len(outcomes)
                for outcome in run_requests(self.engine, stretch, among=requests):
                    outcomes.append(outcome)
                    bar.update(1)
                best += self._true_top(outcomes[done:], requests) if self.search_error else outcomes[done:]
                if self.explain:
                    misses += explain_misses(self.engine, outcomes[done:], best[done:], self.ks[-1], requests)
        answers = [outcome.answer | {"metrics": self._metrics(outcome)} for outcome in outcomes]
        report = {
            "requests": len(requests),
            "targets_not_in_index": missing_targets,
            "shared_ids": _SHARED_IDS,
            "metrics": _means([answer["metrics"] for answer in answers]),
            "coverage": self._coverage(outcomes),
        }
        if self.search_error:
            report["search_error"] = self._search_error(outcomes, best)
        if self.explain:
            answers = [answer | {"misses": own} for answer, own in zip(answers, misses, strict=True)]
            report["misses"] = _count_misses([miss for own in misses for miss in own])
        return report | {"answers": answers}

    def _count_missing_targets(self, requests: Sequence[ReadyRequest]) -> int:
        """A text among a request's candidates stands for itself, and so needs no place in the index."""
        of_items = (ready.request for ready in requests if ready.work is not Work.SCORE_TEXTS)
        targets = [target for request in of_items for target in targets_of(request).values()]
        found = len(np.unique(id_array(self.index, targets)[0]))
        if targets and not found:
            raise ValueError(
                f"none of the {len(targets):,} targets is in the index, so every figure would be 0. The first is "
                f"{targets[0]!r:.60}; targets must be item ids, as the answers' items are"
            )
        return len(targets) - found

    def _results_needed(self, ready: ReadyRequest) -> int:
        return min(self.ks[-1], ready.request.k or self.ks[-1])

    def _metrics(self, outcome: Outcome) -> dict[str, float]:
        return answer_metrics(outcome.answer["results"], set(targets_of(outcome.ready.request)), self.ks)

    def _coverage(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        rankings = [
            list(ranked_items(outcome.answer["results"]))
            for outcome in outcomes
            if outcome.ready.work is not Work.SCORE_TEXTS
        ]
        catalog_size = max(1, self.index.num_items)
        return {
            f"coverage@{k}": len({item for ranking in rankings for item in ranking[:k]}) / catalog_size
            for k in self.ks
        }

    def _is_proved(self, outcome: Outcome) -> bool:
        return outcome.is_settled or outcome.answer["certain"] >= self.ks[-1]

    def _true_top(self, outcomes: list[Outcome], among: Sequence[ReadyRequest]) -> list[Outcome]:
        """Each request's outcome from a beam that is wide enough to prove it, or else from the widest."""
        unproved = (outcome.ready for outcome in outcomes if not self._is_proved(outcome))
        exact = (dataclasses.replace(ready, exact=True, k=self._results_needed(ready)) for ready in unproved)
        wider = [ready for ready in map(self.engine.batcher.widened, exact) if ready is not None]
        widened = run_requests(self.engine, wider, among=among)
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


def _means(by_request: Sequence[Mapping[str, float]]) -> Report:
    return {name: estimate([values[name] for values in by_request]) for name in by_request[0]}


def _count_misses(misses: Sequence[Miss]) -> Report:
    reasons = collections.Counter(miss["reason"] for miss in misses)
    levels = collections.Counter(miss["level"] for miss in misses if miss["reason"] == DROPPED)
    by_level = [levels[level] for level in range(max(levels, default=-1) + 1)]
    return {reason: reasons[reason] for reason in REASONS} | {"dropped by level": by_level}
