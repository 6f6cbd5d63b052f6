"""One field's values as flat arrays, which Arrow takes as its buffers without a copy.

  valid      a byte a row: 0 for NULL
  values     for numbers, booleans and times: one a row, and 0 for NULL
  bounds     for text and lists: where each row begins, and where the last one ends
  text       for text: its UTF-8 bytes
  entries.*  for lists: the entries of all rows, as a column of their own

In an index, the arrays of the n-th field have names that begin with `field<n>.`.
Values that have been set since the build lie beside the column.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from static_dist._base import spans
from static_dist._catalog import Fields, arrow, arrow_type, fields_of, one_array
from static_dist._index.store._arrays import checksums_of
from static_dist._index.store._layers import ChangeLayer, Layers, find_keys, pushed
from static_dist._sql import in_nfc

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_ENTRIES = "entries."
_BYTES_AT_ONCE = 2**22
_DTYPES = {
    "BOOLEAN": np.uint8,
    "BIGINT": np.int64,
    "UBIGINT": np.uint64,
    "FLOAT": np.float32,
    "DOUBLE": np.float64,
    "DATE": np.int32,  # days since 1970
    "TIMESTAMP": np.int64,  # microseconds since 1970
    "TIMESTAMP WITH TIME ZONE": np.int64,  # the same, in UTC
}
_BLOCK_ROWS = 2**16  # a change makes `whole` copy the block that it is in, and no other
_ROWS_PER_SLICE = 512  # changes that lie further apart are cheaper to splice in than to gather


class Readable(Protocol):
    """A column, with or without pending changes."""

    def bytes_before(self, rows: np.ndarray, /) -> np.ndarray: ...

    def read(self, start: int, stop: int, /) -> "pyarrow.Array": ...


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    type: str
    arrays: Mapping[str, Any]  # each an `Array`; `read` needs only a `Sliceable`

    @classmethod
    def of(cls, kind: str, values: "pyarrow.Array | pyarrow.ChunkedArray") -> "Column":
        """Equal values give equal bytes, whatever Arrow holds in the place of a NULL. The arrays are copies."""
        pa = arrow()
        values = one_array(values).cast(arrow_type(kind))
        arrays = {"valid": _as_bytes(values.is_valid())}
        if kind.endswith("[]"):
            arrays["bounds"] = _bounds(values.value_lengths().fill_null(0).to_numpy())
            arrays |= with_prefix(_ENTRIES, cls.of(kind.removesuffix("[]"), values.flatten()).arrays)
        elif kind == "VARCHAR":
            values = values.fill_null("") if values.null_count else values
            arrays["bounds"] = _bounds(pa.compute.binary_length(values).to_numpy())
            arrays["text"] = np.empty(0, np.uint8)
            if size := arrays["bounds"][-1]:
                _, offsets, text = values.buffers()
                start = np.frombuffer(offsets, np.int64, 1, 8 * values.offset)[0]
                arrays["text"] = np.frombuffer(text, np.uint8, size, start).copy()
        elif kind == "BOOLEAN":
            arrays["values"] = _as_bytes(values.fill_null(False))
        else:
            numbers = values.view(pa.from_numpy_dtype(_DTYPES[kind]))
            arrays["values"] = numbers.fill_null(0).to_numpy().copy()
        return cls(kind, arrays)

    def __len__(self) -> int:
        return len(self.arrays["valid"])

    @functools.cached_property
    def _entries(self) -> "Column":
        return Column(self.type.removesuffix("[]"), without_prefix(_ENTRIES, self.arrays))

    @functools.cached_property
    def version(self) -> str:
        """The same for equal values, whether they are stored or in memory. A stored column is not read."""
        checksums = [checksums_of(self.arrays[name]) for name in sorted(self.arrays)]
        return hashlib.sha256(" ".join([self.type, *checksums]).encode()).hexdigest()

    @functools.cached_property
    def composed(self) -> "pyarrow.Array":
        """All rows, with their text in NFC. That takes a copy only if an earlier release stored it in another form."""
        return in_nfc(self.read(0, len(self)))

    def bytes_before(self, rows: np.ndarray) -> np.ndarray:
        """How much room the rows before each of these take. The last may be the column's length."""
        if "values" in self.arrays:
            return rows * (1 + self.arrays["values"].dtype.itemsize)
        bounds = self.arrays["bounds"].take(rows)
        return rows * (1 + bounds.itemsize) + (
            bounds if "text" in self.arrays else self._entries.bytes_before(bounds)
        )

    def read(self, start: int, stop: int) -> "pyarrow.Array":
        """Consecutive rows, which share the arrays' memory."""
        valid = self.arrays["valid"][start:stop]
        if "values" in self.arrays:
            return self._as_arrow(valid, self.arrays["values"][start:stop])
        bounds = self.arrays["bounds"][start : stop + 1]
        first = int(bounds[0])
        last = int(bounds[-1])
        below = self.arrays["text"][first:last] if "text" in self.arrays else self._entries.read(first, last)
        return self._as_arrow(valid, bounds - first if first else bounds, below)

    def take(self, rows: np.ndarray) -> "pyarrow.Array":
        """A few rows from anywhere. Only their blocks of a stored column are read."""
        valid = self.arrays["valid"].take(rows)
        if "values" in self.arrays:
            return self._as_arrow(valid, self.arrays["values"].take(rows))
        begins, ends = self.arrays["bounds"].take(np.stack([rows, rows + 1]))
        places = spans(begins, ends)
        below = self.arrays["text"].take(places) if "text" in self.arrays else self._entries.take(places)
        return self._as_arrow(valid, _bounds(ends - begins), below)

    def _as_arrow(self, valid: np.ndarray, per_row: np.ndarray, below: Any = None) -> "pyarrow.Array":
        """`per_row` is the values or the bounds, and `below` the text's bytes or the lists' entries."""
        pa = arrow()
        null_count = len(valid) - int(np.count_nonzero(valid))
        buffers = [
            pa.py_buffer(np.packbits(valid, bitorder="little")) if null_count else None,
            pa.py_buffer(np.packbits(per_row, bitorder="little") if self.type == "BOOLEAN" else per_row),
        ]
        if self.type == "VARCHAR":
            buffers.append(pa.py_buffer(below))
        children = [below] if self.type.endswith("[]") else None
        return pa.Array.from_buffers(
            arrow_type(self.type), len(valid), buffers, null_count, children=children
        )


def encode(table: "pyarrow.Table | None", order: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The arrays of all the fields in a table; with `order`, of those rows in that order."""
    arrays: dict[str, np.ndarray] = {}
    for number, field in enumerate(fields_of(table)):
        assert table is not None
        values = table.column(number) if order is None else table.column(number).take(order)
        arrays |= with_prefix(field_prefix(number), Column.of(field.type, values).arrays)
    return arrays


def columns_in(arrays: Mapping[str, Any], fields: Fields) -> dict[str, Column]:
    """By name, the columns that `encode` put among `arrays`."""
    return {
        field.name: Column(field.type, without_prefix(field_prefix(number), arrays))
        for number, field in enumerate(fields)
    }


def row_bytes(table: "pyarrow.Table") -> np.ndarray:
    """The room that each row takes in what `encode` gives."""
    sizes = np.zeros(len(table), np.int64)
    for field in fields_of(table):
        sizes += np.diff(Column.of(field.type, table[field.name]).bytes_before(np.arange(len(table) + 1)))
    return sizes


def groups_within(sizes: np.ndarray, most_bytes: int) -> list[slice]:
    """Splits rows of these sizes into groups that each take about `most_bytes`, or are one row."""
    groups = np.cumsum(sizes) // most_bytes
    bounds = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(sizes)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def bounded_groups(columns: Mapping[str, Readable], rows: np.ndarray) -> list[slice]:
    """Splits ascending `rows` so that `read_rows` takes little memory for each group, however long the values are."""
    if not columns:
        return [slice(0, len(rows))]
    bounds = np.append(rows, rows[-1] + 1)
    sizes = np.diff(np.sum([column.bytes_before(bounds) for column in columns.values()], axis=0))
    return groups_within(sizes, _BYTES_AT_ONCE)


def read_rows(columns: Mapping[str, Readable], rows: np.ndarray) -> "pyarrow.Table | None":
    """Ascending rows that lie close together, as a `Chunk` has its fields."""
    if not columns:
        return None
    start = int(rows[0])
    table = arrow().table({name: column.read(start, int(rows[-1]) + 1) for name, column in columns.items()})
    return table if len(table) == len(rows) else table.take(rows - start)


def field_prefix(number: int) -> str:
    return f"field{number}."


def with_prefix(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: array for name, array in arrays.items()}


def without_prefix(prefix: str, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `arrays` whose names begin with `prefix`."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _bounds(sizes: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def _as_bytes(flags: "pyarrow.Array") -> np.ndarray:
    return flags.to_numpy(zero_copy_only=False).view(np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class EditedColumn:
    built: Column  # in ID order
    layers: Layers = ()  # each has positions as its `keys`, and the arrays of a column with their new values

    @functools.cached_property
    def _new_values(self) -> list[tuple[np.ndarray, Column]]:
        return [(layer["keys"][:], Column(self.built.type, layer)) for layer in self.layers]

    @functools.cached_property
    def version(self) -> str:
        parts = [self.built.version, *(layer.digest for layer in self.layers)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def with_values(self, positions: np.ndarray, values: "pyarrow.Array") -> "EditedColumn":
        if len(positions) == 0:
            return self
        return EditedColumn(self.built, pushed(self.layers, self._layer_of(positions, values), self._merged))

    def _layer_of(self, positions: np.ndarray, values: "pyarrow.Array") -> ChangeLayer:
        """Of two values for one position, the first counts."""
        keys, firsts = np.unique(positions, return_index=True)
        return ChangeLayer(keys=keys, **Column.of(self.built.type, values.take(firsts)).arrays)

    def _merged(self, older: ChangeLayer, newer: ChangeLayer) -> ChangeLayer:
        values = [Column(self.built.type, layer).read(0, len(layer["keys"])) for layer in (newer, older)]
        return self._layer_of(
            np.concatenate([newer["keys"][:], older["keys"][:]]), arrow().concat_arrays(values)
        )

    @functools.cached_property
    def whole(self) -> "pyarrow.ChunkedArray":
        count = len(self.built)
        blocks = np.append(np.arange(0, count, _BLOCK_ROWS), count)
        changed = np.flatnonzero(
            np.any([np.diff(keys.searchsorted(blocks)) for keys, _ in self._new_values], axis=0)
        )
        bounds = np.unique([0, *blocks[changed], *blocks[changed + 1], count]).tolist()
        built = self.built.composed
        return arrow().chunked_array(
            [self._changed(built[start:stop], start) for start, stop in itertools.pairwise(bounds)]
        )

    def read(self, start: int, stop: int) -> "pyarrow.Array":
        return self._changed(self.built.read(start, stop), start)

    def take(self, positions: np.ndarray) -> "pyarrow.Array":
        values = in_nfc(self.built.take(positions))
        for keys, column in self._new_values:
            places, rows = find_keys(keys, positions)
            if len(places):
                values = replaced(values, places, in_nfc(column.take(rows)))
        return values

    def bytes_before(self, positions: np.ndarray) -> np.ndarray:
        """As for a `Column`, counting both the old value and the new ones."""
        new = (column.bytes_before(keys.searchsorted(positions)) for keys, column in self._new_values)
        return sum(new, self.built.bytes_before(positions))

    def _changed(self, values: "pyarrow.Array", start: int) -> "pyarrow.Array":
        """The built values from position `start` on, with the new ones in their places."""
        for keys, column in self._new_values:
            first, last = keys.searchsorted([start, start + len(values)]).tolist()
            if first < last:
                values = replaced(values, keys[first:last] - start, in_nfc(column.read(first, last)))
        return values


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


def json_values(values: "pyarrow.Array") -> list[Any]:
    """Times become ISO 8601 text. JSON has no infinity, so that becomes None."""
    pa = arrow()
    kind = values.type
    if pa.types.is_large_list(kind):
        entries = iter(json_values(values.flatten()))
        sizes = values.value_lengths().to_pylist()
        return [None if size is None else [next(entries) for _ in range(size)] for size in sizes]
    if pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        # Through its shortest text, so that a float32 of 19.99 does not become 19.989999771118164.
        return [float(str(number)) if np.isfinite(number) else None for number in numbers]
    if pa.types.is_temporal(kind):
        zone = "Z" if getattr(kind, "tz", None) else ""
        texts = np.datetime_as_string(values.to_numpy(zero_copy_only=False)).tolist()
        return [None if text == "NaT" else text.removesuffix(".000000") + zone for text in texts]
    return values.to_pylist()
