"""Writes the fields of a build on disk in ID order.

Each run holds its fields in its own ID order, so a stretch of the index takes consecutive rows from every run.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from static_dist._catalog import Fields, arrow
from static_dist._index.build._assemble import Append
from static_dist._index.build._sort import inverse
from static_dist._index.fields._column import Column, columns_in, field_prefix, groups_within
from static_dist._index.store._arrays import Sliceable

FIELD_BYTES = "field_bytes"  # of a run: the room that each row's fields take
_BYTES_PER_PLACE = 64  # to work out where a row comes from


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
