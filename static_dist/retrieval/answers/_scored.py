"""From the scores of a batch's candidates to one answer a request."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from static_dist._constraint import Constraint
from static_dist._index import Index
from static_dist._trie import ItemRow
from static_dist.retrieval._batching import Batch
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval._requests import ReadyRequest, Request, Work
from static_dist.retrieval._rules import allowed_rows
from static_dist.retrieval.answers._results import (
    Answer,
    Outcome,
    RankedId,
    ResultWriter,
    answer_to,
    shortest,
)
from static_dist.retrieval.backends._backend import IdScores


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningScores:
    batch: Batch
    parts: Sequence[IdScores]  # [rows, some IDs, ...] each; the devices may still be working on the last
    constraint: Constraint  # without this batch's rules

    def wait(self) -> None:
        jax.block_until_ready(self.parts)

    def scores(self) -> list[IdScores]:
        """For each request, NumPy arrays with a row for each of its `to_score`. Waits for the result."""
        joined = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *jax.device_get(self.parts))

        def of_request(row: int, ready: ReadyRequest) -> IdScores:
            return jax.tree.map(lambda array: array[row, : len(ready.sequences)], joined)

        return [of_request(row, ready) for row, ready in enumerate(self.batch.requests)]

    def outcomes(self, writer: ResultWriter) -> list[Outcome]:
        outcomes = []
        for ready, scores in zip(self.batch.requests, self.scores(), strict=True):
            if ready.work is Work.SCORE_TEXTS:
                answer = self._rank_texts(ready, scores, writer)
            elif ready.request.candidates is None:
                answer = self._rank_ids(ready, scores, writer)
            else:
                answer = self._rank_candidates(ready, scores, writer)
            if scores.saw_nan.any():
                answer["saw_nan"] = True
            outcomes.append(Outcome(ready=ready, answer=answer))
        return outcomes

    def _rank_texts(self, ready: ReadyRequest, scores: IdScores, writer: ResultWriter) -> Answer:
        texts = ready.request.candidate_texts
        results = []
        for place in _best_first(scores.scores)[: ready.request.k]:
            tokens = ready.sequences[place]
            own_tokens = tokens[tokens >= 0][:-1].tolist()  # without the end token
            results.append(
                {"tokens": own_tokens, "score": shortest(scores.scores[place]), "text": texts[place]}
            )
        impossible = [texts[place] for place in np.flatnonzero(~np.isfinite(scores.scores))]
        rejected = [{"candidate": {"text": text}, "reason": "impossible"} for text in impossible]
        return answer_to(ready, results, certain=len(results)) | {"rejected": rejected}

    def _rank_ids(self, ready: ReadyRequest, scores: IdScores, writer: ResultWriter) -> Answer:
        """Each ID stands for all of its items that the request allows, as in a search."""

        def ranked() -> Iterator[RankedId]:
            order = _best_first(scores.scores)
            for places in np.split(order, [ready.request.k or len(order)]):  # the rest are seldom needed
                found = allowed_rows(self.constraint, [ready], ready.sequences[places])
                for place, rows in zip(places, found, strict=True):
                    yield RankedId(place, scores.scores[place], scores.model_scores[place], rows)

        return _answer(ready, writer, ranked())

    def _rank_candidates(self, ready: ReadyRequest, scores: IdScores, writer: ResultWriter) -> Answer:
        """An ID stands only for its candidates, so another item that shares it lends them no boost."""
        request = ready.request
        wanted = set(map(str, request.candidate_items))
        sharing = allowed_rows(self.constraint, [ready], ready.sequences)
        allowed = [[row for row in rows if str(row.item) in wanted] for rows in sharing]
        boosts = np.array([rows[0].boost if rows else -np.inf for rows in allowed], np.float32)
        unboosted = scores.scores if request.boost is None else scores.model_scores
        totals = np.where(scores.allowed, unboosted + boosts, -np.inf).astype(np.float32)
        ranked = [RankedId(at, totals[at], unboosted[at], allowed[at]) for at in _best_first(totals)]
        assert writer.index is not None
        rejected = _rejected(request, writer.index, ranked=[found.rows for found in ranked], allowed=allowed)
        return _answer(ready, writer, ranked) | {"rejected": rejected}


def _rejected(
    request: Request, index: Index, *, ranked: Sequence[list[ItemRow]], allowed: Sequence[list[ItemRow]]
) -> list[dict[str, object]]:
    """The candidates that are not among `ranked`, each with the reason."""
    ranked_names = {str(row.item) for rows in ranked for row in rows}
    allowed_names = {str(row.item) for rows in allowed for row in rows}
    left_out = [item for item in request.candidate_items if str(item) not in ranked_names]
    if not left_out:
        return []

    def reason(item: ItemId, ids: list[list[int]]) -> str:
        if not ids:
            return "unknown"
        return "impossible" if str(item) in allowed_names else "not allowed"

    found = zip(left_out, index._ids_of_batch(left_out), strict=True)
    return [{"candidate": item, "reason": reason(item, ids)} for item, ids in found]


def _answer(ready: ReadyRequest, writer: ResultWriter, ranked: Iterable[RankedId]) -> Answer:
    """Nothing was dropped, so every result is certain."""
    chosen = writer.choose(ready.request, ranked, ready.request.k)
    return answer_to(ready, writer.results(ready.request, chosen, ready.sequences), certain=len(chosen))


def _best_first(scores: np.ndarray) -> np.ndarray:
    """The places of the finite scores. Of equal ones, the earlier comes first."""
    finite = np.flatnonzero(np.isfinite(scores))
    return finite[np.argsort(-scores[finite], kind="stable")]
