"""Cuts sorted runs on disk into stretches of bounded size, and turns each into a piece of the index."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from static_dist._index._format import Coding
from static_dist._index.build._edges import find_edges
from static_dist._index.build._scratch import ArrayFile
from static_dist._index.build._sort import inverse, sort_order


@dataclasses.dataclass(frozen=True)
class Run:
    """A batch of the input, sorted."""

    ids: ArrayFile
    rows: ArrayFile  # each ID's row within the batch
    sets: ArrayFile | None
    first_row: int


def choose_splitters(runs: Sequence[Run], coding: Coding, size: int) -> dict[str, np.ndarray]:
    """The items at which stretches of at most `size` begin, each as its ID, its run and its place there.

    Samples at a fixed stride bound a stretch at any skew. Equal IDs are ordered by run and place, so even one
    ID with more items than fit in memory is cut.
    """
    stride = max(1, size // (4 * len(runs)))
    samples = [run.ids[::stride] for run in runs]
    ids = np.concatenate(samples)
    numbers = np.repeat(np.arange(len(runs)), [len(sample) for sample in samples])
    places = np.concatenate([stride * np.arange(len(sample)) for sample in samples])
    chosen = sort_order(ids, coding)[:: max(1, 3 * size // (4 * stride))]
    return {"ids": ids[chosen], "runs": numbers[chosen], "places": places[chosen]}


def merge_stretch(
    runs: Sequence[Run], splitters: dict[str, np.ndarray], number: int, coding: Coding, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """The piece for stretch `number`, with its items' `rows` and `item_sets`, and each run's share of `positions`."""
    starts, stops = _cut(runs, splitters, number), _cut(runs, splitters, number + 1)
    spans = list(zip(runs, starts, stops, strict=True))
    ids = np.concatenate([run.ids[start:stop] for run, start, stop in spans])
    order = sort_order(ids, coding)
    last = ids[order[-1]]
    before = [run.ids[start - 1 : start][0].tolist() for run, start, _ in spans if start]
    beyond = [(run, _search(run, last, "right")) for run in runs]
    after = [row for run, place in beyond for row in run.ids[place : place + 1].tolist()]
    position = runs[0].first_row + sum(starts)
    piece = find_edges(
        ids,
        order,
        coding,
        position=position,
        dtype=dtype,
        before=np.array(max(before)) if before else None,
        after=np.array(min(after)) if after else None,
    )
    rows = np.concatenate([run.rows[start:stop].astype(dtype) + run.first_row for run, start, stop in spans])
    if sets := [run.sets[start:stop] for run, start, stop in spans if run.sets is not None]:
        piece["item_sets"] = np.concatenate(sets)[order]
    shares = np.cumsum([0, *np.subtract(stops, starts)])
    return piece | {"rows": rows[order], "positions": inverse(order, position, dtype), "shares": shares}


def _cut(runs: Sequence[Run], splitters: dict[str, np.ndarray], number: int) -> list[int]:
    """How many items of each run come before a splitter."""
    if number == len(splitters["ids"]):
        return [len(run.ids) for run in runs]
    one_id, home = splitters["ids"][number], splitters["runs"][number]
    cuts = [_search(run, one_id, "right" if other < home else "left") for other, run in enumerate(runs)]
    cuts[home] = int(splitters["places"][number])
    return cuts


def _search(run: Run, one_id: np.ndarray, side: Literal["left", "right"]) -> int:
    record = np.dtype([("", one_id.dtype)] * len(one_id))  # records compare field by field
    return int(run.ids.mapped().view(record)[:, 0].searchsorted(one_id.view(record)[0], side))
