"""Splits the sorted runs into stretches of ID order that fit in memory, and turns each into a piece of the index."""

from collections.abc import Mapping, Sequence

import numpy as np

from static_dist._index._format import REDUCTIONS, Coding
from static_dist._index.build._batches import join_ids
from static_dist._index.build._budget import Budget
from static_dist._index.build._edges import find_edges, id_at
from static_dist._index.build._runs import Run
from static_dist._index.build._sort import inverse, sort_order


def choose_splitters(runs: Sequence[Run], coding: Coding, budget: Budget) -> dict[str, np.ndarray]:
    """The items at which the stretches begin, each as its run and its place there.

    Samples at a fixed stride bound a stretch at any skew: it has at most a stride of each run more than its
    samples say. Equal IDs are ordered by run and place, so even one ID with more items than fit in memory is split.
    """
    stride = max(1, budget.capacity // (4 * (len(runs) + 1)))
    ids, places, costs = zip(*(run.sample(stride, budget) for run in runs), strict=True)
    order = sort_order(join_ids(ids), coding)
    stretches = np.cumsum(np.concatenate(costs)[order]) // (3 * budget.capacity // 4)
    chosen = order[np.diff(stretches, prepend=-1) > 0]
    numbers = np.repeat(np.arange(len(runs)), [len(each) for each in places])
    return {"runs": numbers[chosen], "places": np.concatenate(places)[chosen]}


def merge_stretch(
    runs: Sequence[Run], splitters: Mapping[str, np.ndarray], number: int, coding: Coding, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """The piece for stretch `number`, with its items' `rows` and values, and each run's share of `positions`."""
    starts = _places_of(runs, splitters, number)
    stops = _places_of(runs, splitters, number + 1)
    shares = list(zip(runs, starts, stops, strict=True))
    ids = join_ids([run.read(start, stop) for run, start, stop in shares])
    order = sort_order(ids, coding)
    last = id_at(ids, order[-1])
    beyond = [(run, run.search(last, "right")) for run in runs]
    position = runs[0].first_row + sum(starts)
    piece = find_edges(
        ids,
        order,
        coding,
        position=position,
        dtype=dtype,
        before=max((_id_in(run, start - 1) for run, start, _ in shares if start), default=None),
        after=min((_id_in(run, place) for run, place in beyond if place < run.count), default=None),
    )
    for reduction in REDUCTIONS.values():
        if (name := reduction.item_array) in runs[0].arrays:
            piece[name] = np.concatenate([run.arrays[name][start:stop] for run, start, stop in shares])[order]
    rows = [run.arrays["rows"][start:stop].astype(dtype) + run.first_row for run, start, stop in shares]
    return piece | {
        "rows": np.concatenate(rows)[order],
        "positions": inverse(order, position, dtype),
        "shares": np.cumsum([0, *np.subtract(stops, starts)]),
    }


def _places_of(runs: Sequence[Run], splitters: Mapping[str, np.ndarray], number: int) -> list[int]:
    """How many items of each run come before a splitter."""
    if number == len(splitters["runs"]):
        return [run.count for run in runs]
    home = int(splitters["runs"][number])
    place = int(splitters["places"][number])
    one_id = _id_in(runs[home], place)
    places = [run.search(one_id, "right" if other < home else "left") for other, run in enumerate(runs)]
    places[home] = place
    return places


def _id_in(run: Run, place: int) -> list[int]:
    return id_at(run.read(place, place + 1), 0)
