"""What every answer has, however its results were found: which of them are given, and how they are written."""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from static_dist._index import Index
from static_dist._trie import ItemRow, fields_of
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval._requests import ReadyRequest, Request

Answer = dict[str, Any]
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """An answer, and what is known of the search that gave it."""

    ready: ReadyRequest
    answer: Answer
    is_settled: bool = True  # whether a wider beam would give the same answer
    cutoffs: np.ndarray | None = None  # float32 [length], as `SearchResult._cutoffs`


class RankedId(NamedTuple):
    """An ID that a search found, or that was scored."""

    place: int  # in the arrays that it came from
    score: np.float32
    model_score: np.float32
    rows: list[ItemRow]  # none under a grammar


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultWriter:
    index: Index | None  # None under a grammar
    end_token: int | None
    decode: Callable[[Sequence[int]], str] | None  # set if the IDs are texts

    def choose(self, request: Request, ranked: Iterable[RankedId], most: int | None) -> list[RankedId]:
        """The results to give. An item that has several IDs takes one place, at the best.

        Under `max_per`, an ID counts once for each value that any of its items has, and is passed over if one of
        those values has had its share. Nothing depends on later IDs, so the choice among the certain ones is certain.
        """
        if self.index is None:
            return list(itertools.islice(ranked, most))
        limits = request.max_per or {}
        values_of = {}
        if limits:
            ranked = list(ranked)
            rows = [row for found in ranked for row in found.rows]
            values_of = dict(zip(rows, fields_of(self.index._contents, rows, list(limits)), strict=True))
        chosen: list[RankedId] = []
        given: set[ItemId] = set()
        counts: collections.Counter[tuple[str, object]] = collections.Counter()
        for found in _without_items(given, ranked):
            values = {
                (name, value)
                for name in limits
                for row in found.rows
                for value in _counted_values(values_of[row][name])
            }
            if all(counts[name, value] < limits[name] for name, value in values):
                counts.update(values)
                given.update(row.item for row in found.rows)
                chosen.append(found)
                if len(chosen) == most:
                    break
        return chosen

    def results(self, request: Request, chosen: Sequence[RankedId], codes: np.ndarray) -> list[Result]:
        """`codes` [IDs, length] has each ID at its `place`."""
        results = []
        for found in chosen:
            tokens = codes[found.place].tolist()
            if self.end_token in tokens:
                tokens = tokens[: tokens.index(self.end_token)]
            result = {"tokens": tokens, "score": shortest(found.score)}
            if self.index is not None:
                result["items"] = [row.item for row in found.rows]
            if self.decode is not None:
                result["text"] = self.decode(tokens)
            if request.boost is not None:
                result["model_score"] = shortest(found.model_score)
                result["boost"] = shortest(np.float32(found.rows[0].boost))
            results.append(result)
        if self.index is not None and request.fields is not None:
            rows = [row for found in chosen for row in found.rows]
            fields = iter(fields_of(self.index._contents, rows, request.fields))
            for result, found in zip(results, chosen, strict=True):
                result["fields"] = list(itertools.islice(fields, len(found.rows)))
        return results


def answer_to(ready: ReadyRequest, results: list[Result], *, certain: int) -> Answer:
    echoed = {} if ready.request.id is None else {"id": ready.request.id}
    skipped = {} if ready.history_skipped is None else {"history_skipped": ready.history_skipped}
    return echoed | {"results": results, "certain": certain} | skipped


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


def _counted_values(value: object) -> list[object]:
    """Each entry of a list is a value of its own. NULL is none, so items that lack a value are not limited."""
    if isinstance(value, list):
        return [each for entry in value for each in _counted_values(entry)]
    return [] if value is None else [value]


def shortest(number: ArrayLike) -> float:
    """Through `str`, a float32 gets its own shortest digits, not a float64's."""
    return float(str(number))
