"""The items that have been added since the trie was built."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from static_dist._catalog import Chunk, Fields, fields_of
from static_dist._index import _column, _item_table
from static_dist._index._format import Outline
from static_dist._index._provenance import IdRange
from static_dist._index.store._arrays import Array

_HASHED_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class Additions:
    """At least one item, kept as it is stored, so that a compaction need not hold them all in memory.

    The arrays are `ids` (flat, each padded to the full length), `sets`, the item ids as in `_item_table`, and the
    fields as in `_column`.
    """

    outline: Outline  # of the built trie
    arrays: Mapping[str, Array]
    fields: Fields = ()

    @classmethod
    def of(cls, outline: Outline, chunk: Chunk) -> "Additions":
        assert chunk.sets is not None
        arrays = {"ids": chunk.ids.ravel(), "sets": chunk.sets, **_item_table.encode(chunk.item_ids)}
        return cls(outline, arrays | _column.encode(chunk.fields), fields_of(chunk.fields))

    def __len__(self) -> int:
        return len(self.arrays["sets"])

    @functools.cached_property
    def id_range(self) -> IdRange | None:
        return _item_table.id_range(self.arrays["item_ids"]) if "item_ids" in self.arrays else None

    @property
    def ids(self) -> np.ndarray:
        """[items, length]"""
        return self.arrays["ids"][:].reshape(-1, self.outline.length)

    @functools.cached_property
    def columns(self) -> dict[str, _column.Column]:
        return _column.columns_in(self.arrays, self.fields)

    @functools.cached_property
    def whole(self) -> Chunk:
        """Without the fields, which a search does not need."""
        return self._chunk(np.arange(len(self)))

    @property
    def whole_with_fields(self) -> Chunk:
        return dataclasses.replace(self.whole, fields=_column.read_rows(self.columns, np.arange(len(self))))

    def find(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every match, as a place in `item_ids` and a row."""
        return _item_table.find_rows(self._with_lookup, item_ids)

    def has(self, item_ids: np.ndarray) -> np.ndarray:
        """A boolean for each item, whose id may be an integer or text."""
        dtype = self.arrays["item_ids"].dtype if "item_ids" in self.arrays else object
        return _item_table.found_among(item_ids, dtype, lambda wanted: self.find(wanted)[0])

    @functools.cached_property
    def _with_lookup(self) -> dict[str, Array]:
        def hashes(start: int, stop: int) -> np.ndarray:
            rows = np.arange(start, min(stop, len(self)))
            blocks = np.array_split(rows, -(-len(rows) // _HASHED_AT_ONCE))
            item_ids = (_item_table.decode(self.arrays, block) for block in blocks)
            return np.concatenate([_item_table.hashes(_item_table.encode(block)) for block in item_ids])

        return {
            **self.arrays,
            "item_lookup": np.concatenate(list(_item_table.lookup_blocks(hashes, len(self)))),
        }

    def chunks(self, most_rows: int) -> Iterator[Chunk]:
        for start in range(0, len(self), most_rows):
            rows = np.arange(start, min(len(self), start + most_rows))
            for group in _item_table.bounded_groups(self.arrays, rows):
                for part in _column.bounded_groups(self.columns, rows[group]):
                    chosen = rows[group][part]
                    yield dataclasses.replace(
                        self._chunk(chosen), fields=_column.read_rows(self.columns, chosen)
                    )

    def _chunk(self, rows: np.ndarray) -> Chunk:
        consecutive = slice(rows[0] * self.outline.length, (rows[-1] + 1) * self.outline.length)
        return Chunk(
            self.arrays["ids"][consecutive].reshape(len(rows), -1),
            _item_table.decode(self.arrays, rows),
            subsets=self.outline.subsets,
            sets=self.arrays["sets"].take(rows),
        )
