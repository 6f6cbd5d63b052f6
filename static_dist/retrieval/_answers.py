"""From what the devices found, by searching or by scoring, to one answer a request."""

import collections
import dataclasses
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._constraint import Constraint, ReasoningConstraint
from static_dist._lists import ManyItems, NamedId
from static_dist._rules import ItemRow, PreparedRules
from static_dist._search import SampleResult, SearchResult
from static_dist._trie import IndexConstraint
from static_dist.grammar import CatalogGrammar
from static_dist.retrieval._batching import Batch, ReadyRequest, Work
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._request import ItemId, Request
from static_dist.retrieval.backends._backend import IdScores

Answer = dict[str, Any]  # as `AnswerForm` describes it


@dataclasses.dataclass(frozen=True)
class RunningBatch:
    batch: Batch
    searched: Constraint | None  # under the batch's rules, and after the reasoning if there is any
    result: SearchResult | list[IdScores]  # the devices may still be working on it. Scores come in parts

    def wait(self) -> None:
        jax.block_until_ready(self.result)

    def fetched(self) -> Any:
        """The result on the host, with the requests' rows first and in their order."""
        result = jax.device_get(self.result)
        rows = list(self.batch.places)
        return (
            jax.tree.map(lambda array: array[rows] if np.ndim(array) else array, result) if rows else result
        )

    def scores(self) -> list[IdScores]:
        """For each request, NumPy arrays with a row for each of its `to_score`. Waits for the result."""
        joined = jax.tree.map(lambda *parts: np.concatenate(parts, 1), *self.fetched())

        def of_request(row: int, ready: ReadyRequest) -> IdScores:
            return jax.tree.map(lambda array: array[row, : len(ready.to_score)], joined)

        return [of_request(row, ready) for row, ready in enumerate(self.batch.requests)]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """An answer, and what is known of the search that gave it."""

    ready: ReadyRequest
    answer: Answer
    is_settled: bool = True  # whether a wider beam would give the same answer
    cutoffs: np.ndarray | None = None  # float32 [length], as in a `SearchResult`

    @property
    def is_short(self) -> bool:
        """Whether a search gave fewer results than it could have, as when a request's rules leave few items."""
        return self.ready.work is Work.SEARCH and len(self.answer["results"]) < (self.ready.k or 0)


class RankedId(NamedTuple):
    place: int  # in the arrays that it came from
    score: np.float32
    model_score: np.float32
    rows: list[ItemRow]  # none under a grammar, or if it names several items


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerWriter:
    placed: IndexConstraint | None  # None under a grammar
    many_items: ManyItems | None  # if an output names several
    end_token: int | None
    decode: Callable[[Sequence[int]], str] | None  # set if the IDs are texts
    reasoning: Reasoning | None

    def outcomes(self, running: RunningBatch, rules: Sequence[PreparedRules]) -> Iterator[Outcome]:
        """Waits for the result. `rules` are those of the batch's requests."""
        if isinstance(running.result, SearchResult):
            yield from self._searched(running, rules)
            return
        for ready, own_rules, scores in zip(running.batch.requests, rules, running.scores(), strict=True):
            if ready.work is Work.SCORE_TEXTS:
                results, rejected = _rank_texts(ready, scores)
            else:
                results, rejected = self._rank_candidates(ready, own_rules, scores)
            # Nothing was dropped, so every result is certain.
            answer = _answer(
                ready, results, certain=len(results), saw_nan=scores.saw_nan.any(), rejected=rejected
            )
            yield Outcome(ready, answer)

    def _searched(self, running: RunningBatch, rules: Sequence[PreparedRules]) -> Iterator[Outcome]:
        requests = running.batch.requests
        result = running.fetched()
        codes = result.tokens
        if isinstance(running.searched, ReasoningConstraint):
            codes = running.searched.answers(result.tokens)
        model_scores = result.scores if result.model_scores is None else result.model_scores
        # Looking items up is most of the host's work, so it is put off for the beams that few answers need.
        slots = max(ready.width if ready.request.max_per else ready.k or 0 for ready in requests)
        slots = min(slots, codes.shape[1])
        first_rows = self._rows(rules, codes[: len(requests), :slots])

        def ranked(row: int) -> Iterator[RankedId]:
            rows = first_rows[row * slots : (row + 1) * slots]
            for slot in np.flatnonzero(result.valid[row]).tolist():
                if slot >= len(rows):
                    rows += self._rows([rules[row]], codes[row, slots:][None])
                yield RankedId(slot, result.scores[row, slot], model_scores[row, slot], rows[slot])

        for row, ready in enumerate(requests):
            if isinstance(result, SampleResult):  # a draw counts each time that it is made
                given = list(itertools.islice(ranked(row), ready.k))
            elif self.placed is None or self.many_items:
                given = self._best_of_each_text(ranked(row), codes[row])[: ready.k]
            else:
                given = self._choose(ready, ranked(row))
            if self.many_items:
                results = self._lists(ready.request, rules[row], given, codes[row])
            else:
                results = self._results(ready.request, given, codes[row])
            for described, found in zip(results, given, strict=True):
                if isinstance(result, SampleResult):
                    described["log_prob"] = shortest(result.log_probs[row, found.place])
                    described["log_kept"] = shortest(result.log_kept[row, found.place])
                if self.reasoning is not None:
                    described["reasoning"] = self.reasoning.text(result.tokens[row, found.place].tolist())
            cutoffs = None if result.cutoffs is None else result.cutoffs[row]
            dropped_nothing = cutoffs is not None and bool(cutoffs.max() == -np.inf)
            proved = 0 if result.certain is None else int(result.certain[row])
            least_proved = result.scores[row, proved - 1] if proved else np.inf
            certain = sum(bool(dropped_nothing or found.score >= least_proved) for found in given)
            answer = _answer(ready, results, certain=certain, saw_nan=result.saw_nan[row])
            if isinstance(result, SampleResult):
                answer["effective_size"] = shortest(result.effective_size[row])
            yield Outcome(ready, answer, is_settled=certain == ready.k or dropped_nothing, cutoffs=cutoffs)

    def _rows(self, rules: Sequence[PreparedRules], codes: np.ndarray) -> list[list[ItemRow]]:
        """For each of `codes` [requests, count, length], one request after another."""
        return (
            [[]] * math.prod(codes.shape[:2])
            if self.placed is None or self.many_items
            else self.placed.allowed_rows(rules, codes)
        )

    def _rank_candidates(
        self, ready: ReadyRequest, rules: PreparedRules, scores: IdScores
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """An ID stands only for its candidates, so another item that shares it lends them no boost."""
        assert self.placed is not None
        request = ready.request
        wanted = set(map(str, request.candidate_items))
        allowed = [
            [row for row in rows if str(row.item) in wanted]
            for rows in self._rows([rules], ready.to_score[None])
        ]
        boosts = np.array([rows[0].boost if rows else -np.inf for rows in allowed], np.float32)
        unboosted = scores.scores if request.boost is None else scores.model_scores
        totals = np.where(scores.allowed, unboosted + boosts, -np.inf).astype(np.float32)
        ranked = [
            RankedId(at, totals[at], unboosted[at], allowed[at]) for at in map(int, _best_first(totals))
        ]

        ranked_names = {str(row.item) for found in ranked for row in found.rows}
        allowed_names = {str(row.item) for rows in allowed for row in rows}
        left_out = [item for item in request.candidate_items if str(item) not in ranked_names]
        rejected = []
        for item, ids in zip(left_out, self.placed.index.ids_of_batch(left_out), strict=True):
            reason = "impossible" if str(item) in allowed_names else "not allowed"
            rejected.append({"candidate": item, "reason": reason if ids else "unknown"})
        return self._results(request, self._choose(ready, ranked), ready.to_score), rejected

    def _choose(self, ready: ReadyRequest, ranked: Iterable[RankedId]) -> list[RankedId]:
        """The results to give. An item that has several IDs takes one place, at the best.

        Under `max_per`, an ID counts once for each value that any of its items has, and is passed over if one of
        those values has had its share. Nothing depends on later IDs, so the choice among the certain ones is certain.
        """
        limits = ready.request.max_per or {}
        if limits:
            ranked = list(ranked)
            fields = self._fields(ranked, list(limits))
        chosen: list[RankedId] = []
        given: set[ItemId] = set()
        counts: collections.Counter[tuple[str, object]] = collections.Counter()
        for found in _without_items(given, ranked):
            values = {
                (name, each) for name in limits for row in found.rows for each in _counted(fields[row][name])
            }
            if all(counts[name, value] < limits[name] for name, value in values):
                counts.update(values)
                given.update(row.item for row in found.rows)
                chosen.append(found)
                if len(chosen) == ready.k:
                    break
        return chosen

    def _best_of_each_text(self, ranked: Iterable[RankedId], codes: np.ndarray) -> list[RankedId]:
        """A grammar allows every way of splitting a text into tokens."""
        best: dict[object, RankedId] = {}
        for found in ranked:
            best.setdefault((self.decode or tuple)(self._tokens(codes[found.place])), found)
        return list(best.values())

    def _tokens(self, codes: np.ndarray) -> list[int]:
        tokens = codes.tolist()
        return tokens[: tokens.index(self.end_token)] if self.end_token in tokens else tokens

    def _results(
        self, request: Request, chosen: Sequence[RankedId], codes: np.ndarray
    ) -> list[dict[str, Any]]:
        """`codes` [IDs, length] has each ID at its `place`."""
        fields = self._fields(chosen, request.fields) if request.fields else None
        results = []
        for found in chosen:
            tokens = self._tokens(codes[found.place])
            result = {"tokens": tokens, "score": shortest(found.score)}
            if self.placed is not None:
                result["items"] = [row.item for row in found.rows]
            if self.decode is not None:
                result["text"] = self.decode(tokens)
            if request.boost is not None:
                result["model_score"] = shortest(found.model_score)
                result["boost"] = shortest(np.float32(found.rows[0].boost))
            if fields is not None:
                result["fields"] = [dict(fields[row]) for row in found.rows]
            results.append(result)
        return results

    def _lists(
        self, request: Request, rules: PreparedRules, chosen: Sequence[RankedId], outputs: np.ndarray
    ) -> list[dict[str, Any]]:
        """As `_results`, for outputs that name several items."""
        many = self.many_items
        assert many is not None
        named = many.named(outputs[[found.place for found in chosen]], rules)
        fields = (
            self._fields([each for own in named for each in own], request.fields) if request.fields else None
        )

        def about(rows: list[ItemRow]) -> dict[str, Any]:
            items = {"items": [row.item for row in rows]}
            return items if fields is None else items | {"fields": [dict(fields[row]) for row in rows]}

        results = []
        for found, own in zip(chosen, named, strict=True):
            tokens = self._tokens(outputs[found.place])
            entries = [{"tokens": each.codes, **about(each.rows)} for each in own]
            result = {"tokens": tokens, "score": shortest(found.score), "list": entries}
            if self.decode is not None:
                result["text"] = (many.text if isinstance(many, CatalogGrammar) else self.decode)(tokens)
                for entry in entries:
                    entry["text"] = self.decode(entry["tokens"])
            results.append(result | about([row for each in own for row in each.rows]))
        return results

    def _fields(
        self, ranked: Sequence[RankedId | NamedId], names: list[str]
    ) -> dict[ItemRow, dict[str, Any]]:
        assert self.placed is not None
        rows = [row for found in ranked for row in found.rows]
        return dict(zip(rows, self.placed.fields_of(rows, names), strict=True))


def _answer(
    ready: ReadyRequest, results: list[dict[str, Any]], *, saw_nan: np.bool_, **more: object
) -> Answer:
    answer = {"id": ready.request.id, "results": results, **more}
    answer |= {"history_skipped": ready.history_skipped, "saw_nan": bool(saw_nan) or None}
    return {key: value for key, value in answer.items() if value is not None}


def _rank_texts(ready: ReadyRequest, scores: IdScores) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    texts = ready.request.candidate_texts
    results = []
    for place in _best_first(scores.scores)[: ready.k]:
        tokens = ready.to_score[place]
        own_tokens = tokens[tokens >= 0][:-1].tolist()  # without the end token
        results.append({"tokens": own_tokens, "score": shortest(scores.scores[place]), "text": texts[place]})
    impossible = [texts[place] for place in np.flatnonzero(~np.isfinite(scores.scores))]
    return results, [{"candidate": {"text": text}, "reason": "impossible"} for text in impossible]


def _without_items(given: set[ItemId], ranked: Iterable[RankedId]) -> Iterator[RankedId]:
    """Best first, without the items that are in `given` by then. An ID that so loses its boost falls back."""
    waiting: list[tuple[float, int, RankedId]] = []
    for rank, latest in enumerate(itertools.chain(ranked, [None])):
        if latest is not None:
            heapq.heappush(waiting, (-float(latest.score), rank, latest))
        while waiting and (latest is None or waiting[0][2].score >= latest.score):
            _, own_rank, found = heapq.heappop(waiting)
            rows = [row for row in found.rows if row.item not in given]
            if rows and rows[0].boost < found.rows[0].boost:
                score = found.model_score + np.float32(rows[0].boost)
                heapq.heappush(waiting, (-float(score), own_rank, found._replace(score=score, rows=rows)))
            elif rows:
                yield found._replace(rows=rows)


def _counted(value: object) -> list[object]:
    """Each entry of a list is a value of its own. NULL is none, so items that lack a value are not limited."""
    if isinstance(value, list):
        return [each for entry in value for each in _counted(entry)]
    return [] if value is None else [value]


def _best_first(scores: np.ndarray) -> np.ndarray:
    """The places of the finite scores. Of equal ones, the earlier comes first."""
    finite = np.flatnonzero(np.isfinite(scores))
    return finite[np.argsort(-scores[finite], kind="stable")]


def shortest(number: ArrayLike) -> float:
    """Through `str`, a float32 gets its own shortest digits, not a float64's."""
    return float(str(number))
