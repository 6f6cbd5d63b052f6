"""What an index holds: the trie that was built, the edits to its items, and the items added since."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import spans
from static_dist._catalog import Chunk
from static_dist._index import _codes, _format, _item_table
from static_dist._index._edge_arrays import LINKS
from static_dist._index._format import Outline
from static_dist._index._host_trie import Trie
from static_dist._index._provenance import LAST_ROW, IdRange, Provenance, joined_range
from static_dist._index.build._in_memory import build_trie
from static_dist._index.changes._additions import Additions
from static_dist._index.changes._edits import SCOPE_SHIFT, EditedTrie, Overlay
from static_dist._index.store._arrays import Array
from static_dist._index.store._store import Stored

ItemId = int | str

_LOOKUP_SLOTS = 2**21  # read at a time, in a batched lookup
_CHUNK_ROWS = 2**16
_CHUNK_TOKENS = 2**19
_VERSION_1_LAST_ROW = 2**62  # that version stopped counting here, though its item ids went on
_CHANGE = "change_"  # begins the names of the stored arrays that hold pending changes


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    built: EditedTrie
    provenance: Provenance
    added: Additions | None = None

    @classmethod
    def of(cls, trie: Trie, provenance: Provenance | None = None) -> "Contents":
        """The contents of a trie that has just been built."""
        return cls(
            EditedTrie(trie), (provenance or Provenance()).after_build(trie.id_range(), trie.has_item_ids)
        )

    @property
    def outline(self) -> Outline:
        return self.built.trie.outline

    @property
    def has_text_ids(self) -> bool:
        return "item_text" in self.built.trie.arrays

    @functools.cached_property
    def id_range(self) -> IdRange | None:
        """Of integer item ids. Those of removed items count until compaction."""
        built = self.provenance.id_range or self.built.trie.id_range()
        return joined_range(built, self.added.id_range if self.added else None)

    @property
    def item_id_dtype(self) -> np.dtype:
        """The type that holds every item id: object for strings, int64 or uint64."""
        if self.has_text_ids:
            return np.dtype(object)
        tables = [self.built.trie.arrays, *([self.added.arrays] if self.added else [])]
        unsigned = any("item_ids" in table and table["item_ids"].dtype == np.uint64 for table in tables)
        return np.dtype(np.uint64 if unsigned and self.id_range and self.id_range[1] >= 2**63 else np.int64)

    @property
    def num_added(self) -> int:
        return len(self.added) if self.added else 0

    @property
    def num_removed(self) -> int:
        return len(self.built.items.words) - int(np.count_nonzero(self.built.items.words))

    @property
    def pending(self) -> bool:
        return self.added is not None or len(self.built.items.keys) > 0

    @property
    def num_items(self) -> int:
        return self.outline.num_items - self.num_removed + self.num_added

    @functools.cached_property
    def num_ids(self) -> int:
        edges = self.built.edges
        emptied = ~_format.is_row(self.built.trie.edge_entries(LINKS, edges.keys[edges.words == 0]))
        count = self.outline.num_ids - int(np.count_nonzero(emptied))
        if self.added:
            for _, ids in self._lookup_blocks(np.unique(self.added.ids, axis=0)):
                _, slots, _ = self.built.trie.find(ids.astype(np.int64))
                count += len(ids) - int(np.count_nonzero(self.built.edge_sets(slots)))
        return count

    @functools.cached_property
    def tries(self) -> tuple[EditedTrie, ...]:
        """The built trie, and that of the added items if there are any."""
        if self.added is None:
            return (self.built,)
        coding = self.outline.coding
        trie = build_trie(
            self.added.whole,
            coding,
            dense_levels=_format.added_dense_levels(coding, self.outline.length),
            origin=_format.ADDED_ORIGIN,
            length=self.outline.length,
        )
        return self.built, EditedTrie(trie)

    def items(
        self,
        ids: np.ndarray,
        requests: np.ndarray | None = None,
        subset_bits: ArrayLike = (0,),
        excluded: tuple[Overlay, ...] = (),
    ) -> list[list[ItemId]]:
        """The item ids of each of `ids` that its request allows.

        Args:
          ids: int64 [count, length].
          requests: for each ID, the number of its request.
          subset_bits: for each request, the bit of `item_sets` that an item must have.
          excluded: for each trie, the items that each request leaves out.
        """
        requests = np.zeros(len(ids), np.int64) if requests is None else requests
        found: list[list[ItemId]] = [[] for _ in range(len(ids))]
        for number, part in enumerate(self.tries):
            for start, block in self._lookup_blocks(ids):
                places, slots, ends = part.trie.find(block)
                begins = part.trie.first_positions(slots)
                positions = spans(begins, ends)
                owners = start + np.repeat(places, ends - begins)
                words = part.item_sets(positions)
                if excluded:
                    words = excluded[number].over(requests[owners] << SCOPE_SHIFT | positions, words)
                kept = words >> np.take(subset_bits, requests[owners]) & 1 == 1
                item_ids = part.trie.item_ids(positions[kept])
                for owner, item_id in zip(owners[kept].tolist(), item_ids.tolist(), strict=True):
                    found[owner].append(item_id)
        return found

    def _lookup_blocks(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        size = max(1, _LOOKUP_SLOTS // self.outline.coding.mask_slots)
        return ((start, ids[start : start + size]) for start in range(0, len(ids), size))

    def ids_of(self, item_ids: np.ndarray) -> list[list[list[int]]]:
        """The IDs of each item, in ID order and without their end token. An unknown item has none."""
        found: list[set[tuple[int, ...]]] = [set() for _ in item_ids]
        for part in self.tries:
            places, positions = part.present(item_ids)
            for place, one_id in zip(places.tolist(), part.trie.ids(positions), strict=True):
                found[place].add(tuple(one_id[one_id != self.outline.end_token].tolist()))
        return [[list(one_id) for one_id in sorted(ids)] for ids in found]

    @functools.cached_property
    def codes_in_use(self) -> np.ndarray:
        """As `_codes` stores them, with those of the added items."""
        trie = self.built.trie
        if _codes.CODES_IN_USE in trie.arrays:
            parts = iter([trie.arrays[_codes.CODES_IN_USE][:]])
        else:  # format version 1
            parts = (self._codes_of(trie.ids(positions)) for positions, _ in self._remaining_positions())
        return _codes.join_codes(
            itertools.chain(parts, [self._codes_of(self.added.ids)] if self.added else [])
        )

    def _codes_of(self, ids: np.ndarray) -> np.ndarray:
        return _codes.find_codes(Chunk(ids, None).ending_in(self.outline.end_token).ids, self.outline.coding)

    def chunks(self) -> Iterator[Chunk]:
        """The items as a catalog of small chunks, from which an index with no pending changes is built."""
        trie = self.built.trie
        end_token = self.outline.end_token
        for positions, sets in self._remaining_positions():
            ids = trie.ids(positions)
            for group in _item_table.bounded_groups(trie.arrays, trie.rows(positions)):
                item_ids = trie.item_ids(positions[group])
                yield Chunk(ids[group], item_ids, subsets=self.outline.subsets, sets=sets[group]).ending_in(
                    end_token
                )
        if self.added:
            yield from (chunk.ending_in(end_token) for chunk in self.added.chunks(self._chunk_rows))

    @property
    def _chunk_rows(self) -> int:
        return min(_CHUNK_ROWS, _CHUNK_TOKENS // self.outline.length)

    def _remaining_positions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The built items that have not been removed, a block at a time: their positions and their subsets."""
        for start in range(0, self.outline.num_items, self._chunk_rows):
            positions = np.arange(start, min(start + self._chunk_rows, self.outline.num_items))
            sets = self.built.item_sets(positions)
            if sets.any():
                yield positions[sets != 0], sets[sets != 0]

    def arrays(self) -> dict[str, Array]:
        """All that is stored: the built trie's arrays, and those of the pending changes."""
        changes: dict[str, Array] = dict(self.added.arrays) if self.added else {}
        if len(self.built.items.keys):
            for name, overlay in (("items", self.built.items), ("edges", self.built.edges)):
                changes |= {name: overlay.keys, f"{name}_sets": overlay.words}
        # As plain arrays, they are always written anew, so that the folder of the previous changes can go.
        return {**self.built.trie.arrays, **{_CHANGE + name: array[:] for name, array in changes.items()}}

    @classmethod
    def from_stored(cls, stored: Stored) -> "Contents":
        """The inverse of `arrays`."""
        built = {name: array for name, array in stored.arrays.items() if not name.startswith(_CHANGE)}
        changes = {
            name.removeprefix(_CHANGE): stored.arrays[name] for name in stored.arrays if name not in built
        }
        overlays = {
            name: Overlay(changes.pop(name)[:], changes.pop(f"{name}_sets")[:])
            for name in ("items", "edges")
            if name in changes
        }
        edited = EditedTrie(
            Trie(stored.outline, built), overlays.get("items", Overlay()), overlays.get("edges", Overlay())
        )
        contents = cls(edited, stored.provenance, Additions(stored.outline, changes) if changes else None)
        if (
            stored.provenance.version == 1
            and stored.provenance.next_row == _VERSION_1_LAST_ROW
            and contents.id_range
        ):
            next_row = min(LAST_ROW, max(_VERSION_1_LAST_ROW, contents.id_range[1] + 1))
            return dataclasses.replace(contents, provenance=Provenance(version=1, next_row=next_row))
        return contents
