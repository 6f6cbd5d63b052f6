"""What an index holds: the trie that was built, the edits to its items, and the items added since."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from static_dist._base import spans
from static_dist._catalog import Chunk
from static_dist._index import _codes, _format, _item_table
from static_dist._index._edits import SCOPE_SHIFT, EditedTrie, Overlay
from static_dist._index._format import Outline
from static_dist._index._host_trie import Trie
from static_dist._index.build._in_memory import build_trie
from static_dist._index.store._arrays import Array

_WINDOW_SLOTS = 2**21  # read at a time, in a batched lookup
_CHUNK_TOKENS = 2**22
_CHANGE = "change_"  # begins the names of the stored arrays that hold pending changes
NEXT_ROW = f"{_CHANGE}next_row"


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    built: EditedTrie
    added: Chunk | None = None  # always with item ids and sets, and padded to the full length
    next_row: int | None = None  # the next item's number, if items are numbered by row

    @classmethod
    def of(cls, trie: Trie) -> "Contents":
        rows = trie.outline.origin + trie.outline.num_items
        return cls(EditedTrie(trie), None, None if "item_lookup" in trie.arrays else rows)

    @property
    def outline(self) -> Outline:
        return self.built.trie.outline

    @property
    def has_text_ids(self) -> bool:
        return "item_text" in self.built.trie.arrays

    @property
    def num_added(self) -> int:
        return len(self.added.ids) if self.added else 0

    @property
    def num_removed(self) -> int:
        return int((self.built.items.words == 0).sum())

    @property
    def pending(self) -> bool:
        return self.added is not None or len(self.built.items.keys) > 0

    @property
    def num_items(self) -> int:
        return self.outline.num_items - self.num_removed + self.num_added

    @functools.cached_property
    def num_ids(self) -> int:
        edges = self.built.edges
        emptied = ~_format.is_row(self.built.trie.arrays["links"].take(edges.keys[edges.words == 0]))
        added = np.unique(self.added.ids, axis=0) if self.added else np.empty((0, self.outline.length), int)
        new = sum(not items for items in Contents(self.built).items(added.astype(np.int64)))
        return self.outline.num_ids - int(emptied.sum()) + new

    @functools.cached_property
    def tries(self) -> tuple[EditedTrie, ...]:
        """The built trie, and that of the added items if there are any."""
        if self.added is None:
            return (self.built,)
        coding = self.outline.coding
        dense_levels = _format.added_dense_levels(coding, self.outline.length)
        trie = build_trie(self.added, coding, dense_levels, _format.ADDED_ORIGIN, self.outline.length)
        return self.built, EditedTrie(trie)

    def items(
        self,
        ids: np.ndarray,
        scopes: np.ndarray | None = None,
        planes: Any = (0,),
        excluded: tuple[Overlay, ...] = (),
    ) -> list[list[Any]]:
        """The item ids of each of `ids` that its scope allows: in that scope's plane, and not excluded."""
        scopes = np.zeros(len(ids), np.int64) if scopes is None else scopes
        found: list[list[Any]] = [[] for _ in range(len(ids))]
        size = max(1, _WINDOW_SLOTS // self.outline.coding.mask_slots)
        for (number, part), start in itertools.product(enumerate(self.tries), range(0, len(ids), size)):
            begins, ends = part.trie.ranges(ids[start : start + size])
            positions, owners = spans(begins, ends), start + np.repeat(np.arange(len(begins)), ends - begins)
            words = part.item_sets(positions)
            if excluded:
                words = excluded[number].over(scopes[owners] << SCOPE_SHIFT | positions, words)
            kept = words >> np.take(planes, scopes[owners]) & 1 == 1
            for owner, item in zip(
                owners[kept].tolist(), part.trie.item_ids(positions[kept]).tolist(), strict=True
            ):
                found[owner].append(item)
        return found

    def ids_of(self, item_ids: np.ndarray) -> list[list[list[int]]]:
        """The IDs of each item, in ID order and without their end token. An unknown item has none."""
        found: list[set[tuple[int, ...]]] = [set() for _ in item_ids]
        for part in self.tries:
            places, positions = part.present(item_ids)
            for place, one_id in zip(places.tolist(), part.trie.ids(positions), strict=True):
                found[place].add(tuple(one_id[one_id != self.outline.end_token].tolist()))
        return [[list(one_id) for one_id in sorted(ids)] for ids in found]

    def codes_in_use(self) -> np.ndarray:
        coding = self.outline.coding
        parts = (_codes.find_codes(chunk.ids, coding) for chunk in self.chunks() if len(chunk.ids))
        return _codes.codes_table(_codes.join_codes(parts), coding, self.outline.length)

    def chunks(self) -> Iterator[Chunk]:
        """The items as a catalog, from which an index with no pending changes is built."""
        outline, trie = self.outline, self.built.trie
        size = max(1, min(_CHUNK_TOKENS // outline.length, _WINDOW_SLOTS))
        for start in range(0, outline.num_items, size):
            positions = np.arange(start, min(start + size, outline.num_items))
            sets = self.built.item_sets(positions)
            positions, sets = positions[sets != 0], sets[sets != 0]
            chunk = Chunk(trie.ids(positions), trie.item_ids(positions), subsets=outline.subsets, sets=sets)
            yield chunk.ending_in(outline.end_token)
        if self.added:
            yield self.added.ending_in(outline.end_token)

    def changes(self) -> dict[str, np.ndarray]:
        """The arrays that store what `of` would not give."""
        arrays: dict[str, np.ndarray] = {}
        if len(self.built.items.keys):
            for name, overlay in (("items", self.built.items), ("edges", self.built.edges)):
                arrays |= {name: overlay.keys, f"{name}_sets": overlay.words}
        if self.added:
            assert self.added.sets is not None
            arrays |= {
                "ids": self.added.ids.ravel(),
                "sets": self.added.sets,
                **_item_table.encode(self.added.item_ids),
            }
        if self.next_row != Contents.of(self.built.trie).next_row:
            arrays["next_row"] = np.array([self.next_row], np.int64)
        return {_CHANGE + name: array for name, array in arrays.items()}

    @classmethod
    def from_stored(cls, outline: Outline, stored: Mapping[str, Array]) -> "Contents":
        arrays = {name.removeprefix(_CHANGE): a[:] for name, a in stored.items() if name.startswith(_CHANGE)}
        trie = Trie(outline, {name: array for name, array in stored.items() if not name.startswith(_CHANGE)})
        overlays = [
            Overlay(arrays[name], arrays[f"{name}_sets"]) for name in ("items", "edges") if name in arrays
        ]
        added = None
        if "ids" in arrays:
            item_ids = _item_table.decode(arrays, np.arange(len(arrays["sets"])))
            added = Chunk(
                arrays["ids"].reshape(-1, outline.length),
                item_ids,
                subsets=outline.subsets,
                sets=arrays["sets"],
            )
        next_row = int(arrays["next_row"][0]) if "next_row" in arrays else cls.of(trie).next_row
        return cls(EditedTrie(trie, *overlays), added, next_row)
