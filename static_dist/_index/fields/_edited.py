"""A field of the built items, with the values that have been set since. Those lie beside the column."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import arrow
from static_dist._index.fields._column import Column
from static_dist._index.store._arrays import Array, checksums_of
from static_dist._sql import in_nfc

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_BLOCK_ROWS = 2**16  # a change makes `whole` copy the block that it is in, and no other
_ROWS_PER_SLICE = 512  # changes that lie further apart are cheaper to splice in than to gather


@dataclasses.dataclass(frozen=True, eq=False)
class EditedColumn:
    built: Column  # in ID order
    positions: Array = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    new_values: Column | None = None  # one for each of `positions`

    @classmethod
    def from_stored(cls, built: Column, changes: Mapping[str, Array]) -> "EditedColumn":
        """The inverse of `change_arrays`. Nothing is read."""
        if not changes:
            return cls(built)
        arrays = {name: array for name, array in changes.items() if name != "positions"}
        return cls(built, changes["positions"], Column(built.type, arrays))

    def change_arrays(self) -> dict[str, Array]:
        return {} if self.new_values is None else {"positions": self.positions, **self.new_values.arrays}

    @functools.cached_property
    def version(self) -> str:
        if self.new_values is None:
            return self.built.version
        parts = (self.built.version, checksums_of(self.positions), self.new_values.version)
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def with_values(self, positions: np.ndarray, values: "pyarrow.Array") -> "EditedColumn":
        if len(positions) == 0:
            return self
        if self.new_values is not None:
            positions = np.concatenate([positions, self.positions[:]])
            values = arrow().concat_arrays([values, self.new_values.read(0, len(self.new_values))])
        merged, latest = np.unique(positions, return_index=True)
        return EditedColumn(self.built, merged, Column.of(self.built.type, values.take(latest)))

    @functools.cached_property
    def whole(self) -> "pyarrow.ChunkedArray":
        count = len(self.built)
        starts = np.unique(self.positions[:] // _BLOCK_ROWS) * _BLOCK_ROWS
        bounds = np.unique([0, *starts, *np.minimum(starts + _BLOCK_ROWS, count), count]).tolist()
        built = self.built.composed
        return arrow().chunked_array(
            [self._changed(built[start:stop], start) for start, stop in itertools.pairwise(bounds)]
        )

    def read(self, start: int, stop: int) -> "pyarrow.Array":
        return self._changed(self.built.read(start, stop), start)

    def take(self, positions: np.ndarray) -> "pyarrow.Array":
        values = in_nfc(self.built.take(positions))
        if self.new_values is None:
            return values
        places = np.minimum(self._positions.searchsorted(positions), len(self._positions) - 1)
        changed = np.flatnonzero(self._positions[places] == positions)
        return replaced(values, changed, in_nfc(self.new_values.take(places[changed])))

    def bytes_before(self, positions: np.ndarray) -> np.ndarray:
        """As for a `Column`, counting both the old value and the new one."""
        sizes = self.built.bytes_before(positions)
        if self.new_values is None:
            return sizes
        return sizes + self.new_values.bytes_before(self._positions.searchsorted(positions))

    @functools.cached_property
    def _positions(self) -> np.ndarray:
        return self.positions[:]

    def _changed(self, values: "pyarrow.Array", start: int) -> "pyarrow.Array":
        """The built values from position `start` on, with the new ones in their places."""
        if self.new_values is None:
            return values
        first, last = self._positions.searchsorted([start, start + len(values)]).tolist()
        return replaced(
            values, self._positions[first:last] - start, in_nfc(self.new_values.read(first, last))
        )


def replaced(values: "pyarrow.Array", places: np.ndarray, new_values: "pyarrow.Array") -> "pyarrow.Array":
    """`values`, with `new_values` at `places`, which ascend."""
    if len(places) == 0:
        return values
    if len(places) * _ROWS_PER_SLICE > len(values):
        sources = np.arange(len(values))
        sources[places] = len(values) + np.arange(len(places))
        return arrow().concat_arrays([values, new_values]).take(sources)
    parts = []
    start = 0
    for number, place in enumerate(places.tolist()):
        parts += [values.slice(start, place - start), new_values.slice(number, 1)]
        start = place + 1
    return arrow().concat_arrays([*parts, values.slice(start)])
