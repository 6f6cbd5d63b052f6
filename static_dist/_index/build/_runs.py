"""A run is a batch of the input, sorted and kept in the work folder until it has been merged.

To merge them, the runs are split into stretches of ID order that fit in memory, and each becomes a piece of the index.
Each run holds its fields in its own ID order, so a stretch of the index takes consecutive rows from every run.
"""

import bisect
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import numpy as np

from static_dist._catalog import Fields, Ids, Ragged, arrow
from static_dist._index import _codes, _column, _item_table
from static_dist._index._column import Column, columns_in, field_prefix, groups_within
from static_dist._index._format import REDUCTIONS, Coding
from static_dist._index.build._budget import Budget, RowBatch, flat_tokens, join_ids, ragged
from static_dist._index.build._builder import Append, find_edges, id_at
from static_dist._index.build._scratch import ArrayFile
from static_dist._index.build._sort import inverse, sort_order
from static_dist._index.store._arrays import Sliceable

FIELD_BYTES = "field_bytes"  # of a run: the room that each row's fields take
_BYTES_PER_PLACE = 64  # to work out where a row comes from


def sort_batch(batch: RowBatch, coding: Coding) -> dict[str, np.ndarray]:
    """The arrays of a run. Its item ids stay in the batch's order, and the rest are in ID order.

    ids         the sorted IDs: a table or, if their lengths vary, their tokens end to end
    id_bounds   if their lengths vary, where each begins, and where the last ends
    rows        each ID's row within the batch
    """
    order = sort_order(batch.ids, coding)
    run = {"rows": order, _codes.CODES_IN_USE: _codes.find_codes(batch.ids, coding), **batch.item_ids}
    if isinstance(batch.ids, Ragged):
        ids = batch.ids[order]
        run["ids"] = flat_tokens(ids)
        run["id_bounds"] = np.concatenate([[0], np.cumsum(ids.sizes)])
    else:
        run["ids"] = batch.ids.take(order, axis=0)
    if batch.item_ids:
        run["item_hashes"] = _item_table.hashes(batch.item_ids)
    if batch.fields is not None:
        run[FIELD_BYTES] = _column.row_bytes(batch.fields)[order]
        run |= _column.encode(batch.fields, order)
    return run | {name: values[order] for name, values in batch.item_values.items()}


@dataclasses.dataclass(frozen=True)
class Run:
    """Reads what `sort_batch` gave."""

    arrays: Mapping[str, ArrayFile]
    first_row: int  # in the whole catalog
    count: int
    end_token: int | None

    def read(self, start: int, stop: int) -> Ids:
        if self.end_token is None:
            return self.arrays["ids"][start:stop]
        bounds = self.arrays["id_bounds"][start : stop + 1]
        return ragged(self.arrays["ids"][bounds[0] : bounds[-1]], np.diff(bounds), self.end_token)

    def search(self, one_id: list[int], side: Literal["left", "right"]) -> int:
        """How many IDs come before `one_id`; for the side "right", with those that equal it."""
        find = bisect.bisect_left if side == "left" else bisect.bisect_right
        ids = self.arrays["ids"].mapped()
        if (end_token := self.end_token) is None:
            return find(ids, one_id, key=np.ndarray.tolist)
        bounds = self.arrays["id_bounds"].mapped()
        return find(
            range(self.count),
            one_id,
            key=lambda place: [*ids[bounds[place] : bounds[place + 1]].tolist(), end_token],
        )

    def sample(self, stride: int, budget: Budget) -> tuple[Ids, np.ndarray, np.ndarray]:
        """An ID for each `stride` bytes of the budget: the IDs, their places, and the bytes from each to the next."""
        if self.end_token is None:
            row_bytes = int(budget.id_bytes(self.read(0, 1))[0])
            step = max(1, stride // row_bytes)
            places = np.arange(0, self.count, step)
            return self.arrays["ids"][::step], places, row_bytes * np.diff(places, append=self.count)
        ids = self.read(0, self.count)
        assert isinstance(ids, Ragged)
        costs = budget.id_bytes(ids)
        _, places = np.unique(np.cumsum(costs) // stride, return_index=True)
        chosen = ragged(flat_tokens(ids[places]), ids.sizes[places], self.end_token)
        return chosen, places, np.add.reduceat(costs, places)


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


def write_fields(
    fields: Fields,
    runs: Sequence[Mapping[str, Sliceable]],
    rows: Sequence[Sliceable],
    append: Append,
    *,
    origin: int,
    most_bytes: int,
) -> Iterator[int]:
    """`rows` is the catalog's row for each position, in pieces. Yields how many rows each step has written."""
    columns = [columns_in(run, fields) for run in runs]
    first_rows = origin + np.cumsum([0, *(len(run["rows"]) for run in runs)])
    next_rows = np.zeros(len(runs), np.int64)
    ends: dict[str, int] = {}
    block_rows = max(1, most_bytes // _BYTES_PER_PLACE)
    for piece in rows:
        for start in range(0, len(piece), block_rows):
            sources = first_rows.searchsorted(piece[start : start + block_rows].astype(np.int64), "right") - 1
            shares, order = _shares(sources, next_rows)
            sizes = np.concatenate([runs[run][FIELD_BYTES][begin:end] for run, begin, end in shares])[order]
            for group in groups_within(sizes, most_bytes):
                shares, order = _shares(sources[group], next_rows)
                for number, field in enumerate(fields):
                    parts = [columns[run][field.name].read(begin, end) for run, begin, end in shares]
                    values = arrow().concat_arrays(parts)
                    del parts
                    values = values.take(order)
                    _append_column(field_prefix(number), Column.of(field.type, values), append, ends)
                next_rows += np.bincount(sources[group], minlength=len(runs))
                yield len(order)


def _shares(sources: np.ndarray, next_rows: np.ndarray) -> tuple[list[tuple[int, int, int]], np.ndarray]:
    """For items from these runs: each run with the range of its rows, and each item's place among those ranges."""
    stops = next_rows + np.bincount(sources, minlength=len(next_rows))
    shares = [
        (run, int(next_rows[run]), int(stops[run])) for run in np.flatnonzero(stops > next_rows).tolist()
    ]
    by_run = np.argsort(sources.astype(np.min_scalar_type(len(next_rows))), kind="stable")
    return shares, inverse(by_run, 0, np.dtype(np.int64))


def _append_column(prefix: str, column: Column, append: Append, ends: dict[str, int]) -> None:
    """`ends` has the last of each array of bounds so far, from which the next part's bounds go on."""
    for part, array in column.arrays.items():
        name = prefix + part
        if name.endswith("bounds"):
            array = array[1:] + ends[name] if name in ends else array
            ends[name] = int(array[-1]) if len(array) else ends[name]
        append(name, array)
