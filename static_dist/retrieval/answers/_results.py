"""What every answer has, however its results were found: which of them are given, and how they are written."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from static_dist._index import Index
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval._requests import ReadyRequest, Request

Answer = dict[str, Any]
Result = dict[str, Any]
Fields = dict[str, Any]  # one item's values, by field


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    """An answer, and what is known of the search that gave it."""

    ready: ReadyRequest
    answer: Answer
    is_settled: bool = True  # whether a wider beam would give the same answer
    cutoffs: np.ndarray | None = None  # float32 [length], as `SearchResult._cutoffs`
    beam_size: int | None = None  # at its widest level
    last_score: float | None = None  # of the worst beam, whether or not it is in the answer


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResultWriter:
    index: Index | None  # None under a grammar
    end_token: int | None
    decode: Callable[[Sequence[int]], str] | None  # set if the IDs are texts

    def choose(self, request: Request, ranked_items: Sequence[list[ItemId]], most: int | None) -> list[int]:
        """The places of the results to give, given the items of each ranked ID.

        Under `max_per`, an ID counts once for each value that any of its items has, and is passed over if one of
        those values has had its share. Nothing depends on later IDs, so the choice among the certain ones is certain.
        """
        if request.max_per is None:
            return list(range(len(ranked_items)))[:most]
        chosen: list[int] = []
        counts: collections.Counter[tuple[str, object]] = collections.Counter()
        for place, fields in enumerate(self._fields(ranked_items, list(request.max_per))):
            if len(chosen) == most:
                break
            values = {value for item_fields in fields for value in _counted_values(item_fields)}
            if all(counts[name, value] < request.max_per[name] for name, value in values):
                counts.update(values)
                chosen.append(place)
        return chosen

    def result(self, codes: np.ndarray, score: ArrayLike, items: list[ItemId] | None) -> Result:
        tokens = codes.tolist()
        if self.end_token in tokens:
            tokens = tokens[: tokens.index(self.end_token)]
        result = {"tokens": tokens, "score": shortest(score)}
        if items is not None:
            result["items"] = items
        if self.decode is not None:
            result["text"] = self.decode(tokens)
        return result

    def answer(self, request: Request, results: list[Result], *, certain: int) -> Answer:
        if request.fields is not None:
            found = self._fields([result["items"] for result in results], request.fields)
            results = [result | {"fields": fields} for result, fields in zip(results, found, strict=True)]
        echoed = {} if request.id is None else {"id": request.id}
        return echoed | {"results": results, "certain": certain}

    def _fields(self, item_lists: Sequence[list[ItemId]], names: list[str]) -> list[list[Fields]]:
        assert self.index is not None
        found = iter(self.index._fields_of([item for items in item_lists for item in items], names))
        return [[next(found) for _ in items] for items in item_lists]


def _counted_values(fields: Fields) -> Iterator[tuple[str, object]]:
    """Each entry of a list is a value of its own. NULL is none, so items that lack a value are not limited."""
    for name, value in fields.items():
        for entry in value if isinstance(value, list) else [value]:
            if entry is not None:
                yield name, entry


def boost_parts(model_score: ArrayLike, boost: ArrayLike) -> Result:
    return {"model_score": shortest(model_score), "boost": shortest(boost)}


def shortest(number: ArrayLike) -> float:
    """Through `str`, a float32 gets its own shortest digits, not a float64's."""
    return float(str(number))
