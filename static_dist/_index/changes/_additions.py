"""The items that have been added since the trie was built."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Chunk, Fields, arrow, arrow_type, join_chunks
from static_dist._index import _column, _format, _item_table
from static_dist._index._column import Column, EditedColumn
from static_dist._index._format import Outline
from static_dist._index._provenance import IdRange, joined_range
from static_dist._index.build._builder import build_trie
from static_dist._index.changes._edits import EditedTrie
from static_dist._index.store._layers import ChangeLayer, Layers, find_keys, keys_in, pushed

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_HASHED_AT_ONCE = 2**14
_BYTES_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Additions:
    """Rows that are kept as they are stored, so that a compaction need not hold them all in memory.

    A row's key is its number in the order of adding. A row that changes is written again, whole, under the same key,
    and one whose `sets` is 0 has been removed. A layer's arrays are `keys`, `ids` (flat, each padded to the full
    length), `sets`, the item ids as in `_item_table`, and the fields as in `_column`.
    """

    outline: Outline  # of the built trie
    fields: Fields = ()
    layers: Layers = ()

    def __len__(self) -> int:
        return sum(int(np.count_nonzero(present)) for present in self._present)

    @functools.cached_property
    def _latest(self) -> list[np.ndarray]:
        """For each layer, a boolean a row: whether no later layer has its key."""
        latest = [np.ones(len(layer["keys"]), bool) for layer in self.layers]
        for number, layer in enumerate(self.layers):
            latest[number][find_keys(layer["keys"][:], keys_in(self.layers[number + 1 :]))[1]] = False
        return latest

    @functools.cached_property
    def _present(self) -> list[np.ndarray]:
        return [
            latest & (layer["sets"][:] != 0) for layer, latest in zip(self.layers, self._latest, strict=True)
        ]

    def _present_keys(self) -> np.ndarray:
        keys = [layer["keys"][:][present] for layer, present in zip(self.layers, self._present, strict=True)]
        return np.sort(np.concatenate(keys))

    @functools.cached_property
    def id_range(self) -> IdRange | None:
        return joined_range(
            *(_item_table.id_range(layer.get("item_ids", np.empty(0))) for layer in self.layers)
        )

    @functools.cached_property
    def whole(self) -> Chunk:
        """Without the fields, which a search does not need."""
        return self.rows(self._present_keys(), with_fields=False)

    @functools.cached_property
    def edited_trie(self) -> EditedTrie:
        coding = self.outline.coding
        length = self.outline.length
        dense_levels = _format.added_dense_levels(coding, length)
        return EditedTrie(build_trie(self.whole, coding, dense_levels, _format.ADDED_ORIGIN, length))

    def column(self, name: str) -> EditedColumn:
        """A field, in the order of the trie."""
        if name not in self._columns:
            keys = self._present_keys()[self.edited_trie.trie.rows(np.arange(len(self)))]
            self._columns[name] = EditedColumn(Column.of(self._type_of(name), self.values(name, keys)))
        return self._columns[name]

    @functools.cached_property
    def _columns(self) -> dict[str, EditedColumn]:
        """Those that have been asked for so far."""
        return {}

    def _type_of(self, name: str) -> str:
        return next(field.type for field in self.fields if field.name == name)

    def find(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every match, as a place in `item_ids` and a key. The keys ascend."""
        found = [np.empty((2, 0), np.int64)]
        for layer, present in zip(self.layers, self._present, strict=True):
            places, rows = _item_table.find_rows(layer, item_ids)
            found.append(np.stack([places, layer["keys"].take(rows)])[:, present[rows]])
        places, keys = np.concatenate(found, axis=1)
        order = np.argsort(keys, kind="stable")
        return places[order], keys[order]

    def has(self, item_ids: np.ndarray) -> np.ndarray:
        """A boolean for each item, whose id may be an integer or text."""
        dtype = object if self.id_range is None else np.uint64 if self.id_range[1] >= 2**63 else np.int64
        return _item_table.found_among(item_ids, dtype, lambda wanted: self.find(wanted)[0])

    def _located(self, keys: np.ndarray) -> tuple[list[tuple[ChangeLayer, np.ndarray]], np.ndarray]:
        """The layers that have these keys' latest rows, each with those rows, and where each key is among them all."""
        shares = []
        all_places = [np.empty(0, np.int64)]
        for layer, latest in zip(self.layers, self._latest, strict=True):
            places, rows = find_keys(layer["keys"][:], keys)
            if (own := latest[rows]).any():
                shares.append((layer, rows[own]))
                all_places.append(places[own])
        return shares, np.argsort(np.concatenate(all_places), kind="stable")

    def sets(self, keys: np.ndarray) -> np.ndarray:
        shares, order = self._located(keys)
        return np.concatenate(
            [np.empty(0, np.uint32), *(layer["sets"].take(rows) for layer, rows in shares)]
        )[order]

    def values(self, name: str, keys: np.ndarray) -> "pyarrow.Array":
        shares, order = self._located(keys)
        parts = [_column.columns_in(layer, self.fields)[name].take(rows) for layer, rows in shares]
        return arrow().concat_arrays([arrow().array([], arrow_type(self._type_of(name))), *parts]).take(order)

    def rows(self, keys: np.ndarray, *, with_fields: bool = True) -> Chunk:
        """For ascending keys, of which there is at least one."""
        shares, order = self._located(keys)
        length = self.outline.length
        parts = [
            Chunk(
                layer["ids"][rows[0] * length : (rows[-1] + 1) * length].reshape(-1, length)[rows - rows[0]],
                _item_table.decode(layer, rows),
                subsets=self.outline.subsets,
                sets=layer["sets"].take(rows),
                fields=_column.read_rows(_column.columns_in(layer, self.fields), rows)
                if with_fields
                else None,
            )
            for layer, rows in shares
        ]
        return parts[0] if len(parts) == 1 else join_chunks(parts).part(order)

    def chunks(self, most_rows: int) -> Iterator[Chunk]:
        present = self._present_keys()
        for start in range(0, len(present), most_rows):
            keys = present[start : start + most_rows]
            shares, order = self._located(keys)
            sizes = np.concatenate([self._row_bytes(layer, rows) for layer, rows in shares])[order]
            yield from (self.rows(keys[group]) for group in _column.groups_within(sizes, _BYTES_AT_ONCE))

    def _row_bytes(self, layer: ChangeLayer, rows: np.ndarray) -> np.ndarray:
        columns = _column.columns_in(layer, self.fields).values()
        fields = sum(column.bytes_before(rows + 1) - column.bytes_before(rows) for column in columns)
        return _item_table.text_bytes(layer, rows) + fields

    def with_rows(self, rows: Chunk, keys: np.ndarray | None = None) -> "Additions | None":
        """The rows replace those with these ascending `keys`, or else are new. None if no row is left."""
        if keys is None:
            last = max((int(layer["keys"][-1:][0]) for layer in self.layers), default=-1)
            keys = last + 1 + np.arange(len(rows.ids))
        layer = _layer_of(keys, rows)
        if not dataclasses.replace(self, layers=(*self.layers, layer)):
            return None
        return dataclasses.replace(self, layers=pushed(self.layers, layer, self._merged))

    def _merged(self, older: ChangeLayer, newer: ChangeLayer) -> ChangeLayer:
        both = dataclasses.replace(self, layers=(older, newer))
        # A removed row is kept only to hide itself in the layers below.
        keys = both._present_keys() if older is self.layers[0] else keys_in(both.layers)
        return _layer_of(keys, both.rows(keys))


def _layer_of(keys: np.ndarray, rows: Chunk) -> ChangeLayer:
    assert rows.sets is not None
    arrays = {"keys": keys, "ids": rows.ids.ravel(), "sets": rows.sets, **_item_table.encode(rows.item_ids)}
    return with_lookup(ChangeLayer(arrays | _column.encode(rows.fields)))


def with_lookup(layer: ChangeLayer) -> ChangeLayer:
    count = len(layer["keys"])

    def hashes(start: int, stop: int) -> np.ndarray:
        rows = np.arange(start, min(stop, count))
        item_ids = (
            _item_table.decode(layer, block)
            for block in np.array_split(rows, -(-len(rows) // _HASHED_AT_ONCE))
        )
        return np.concatenate([_item_table.hashes(_item_table.encode(block)) for block in item_ids])

    return ChangeLayer(layer, item_lookup=np.concatenate(list(_item_table.lookup_blocks(hashes, count))))
