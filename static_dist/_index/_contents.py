"""What an index holds: the trie that was built, the edits to its items, and the items added since.

Beside them it keeps the IDs of items that are gone. An item's last ID is in the first of these that has the item:
`newly_removed`, the built trie, `removed`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import spans
from static_dist._catalog import Chunk, arrow, find_field, possible_item_ids
from static_dist._index import _codes, _column, _format, _item_table
from static_dist._index._column import EditedColumn
from static_dist._index._format import LINKS, Outline
from static_dist._index._host_trie import Trie
from static_dist._index._provenance import LAST_ROW, VERSION, IdRange, Provenance, joined_range
from static_dist._index.changes import _removed
from static_dist._index.changes._additions import Additions, with_lookup
from static_dist._index.changes._edits import SCOPE_SHIFT, EditedTrie, Overlay
from static_dist._index.changes._removed import RemovedIds
from static_dist._index.store._arrays import Array
from static_dist._index.store._layers import ChangeLayer, Layers, unshared
from static_dist._index.store._store import Stored

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

ItemId = int | str

CODEBOOKS = "codebooks"  # the stored array's name
_LOOKUP_SLOTS = 2**21  # read at a time, in a batched lookup
_CHUNK_ROWS = 2**16
_CHUNK_TOKENS = 2**19
_VERSION_1_LAST_ROW = 2**62  # that version stopped counting here, though its item ids went on
_OLD_CHANGE = (
    "change_"  # in format versions 1 and 2, begins the names of the arrays that hold pending changes
)


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    built: EditedTrie
    provenance: Provenance
    added: Additions | None = None
    built_fields: Mapping[str, EditedColumn] = dataclasses.field(default_factory=dict)
    removed: RemovedIds = dataclasses.field(default_factory=RemovedIds)  # before the trie was built
    # Since then, with IDs that the trie does not have.
    newly_removed: RemovedIds = dataclasses.field(default_factory=RemovedIds)
    codebooks: Array | None = None  # flat, if the index makes its own IDs

    @classmethod
    def of(
        cls,
        trie: Trie,
        provenance: Provenance | None = None,
        removed: Iterable[Chunk] = (),
        codebooks: Array | None = None,
    ) -> "Contents":
        """The contents of a trie that has just been built, and the rows that were left out of it."""
        provenance = (provenance or Provenance()).after_build(trie.id_range(), trie.has_item_ids)
        columns = _column.columns_in(trie.arrays, provenance.fields)
        return cls(
            EditedTrie(trie),
            provenance,
            built_fields={name: EditedColumn(column) for name, column in columns.items()},
            removed=RemovedIds.of(removed, trie.outline),
            codebooks=codebooks,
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
        tables = [self.built.trie.arrays, *(self.added.layers if self.added else ())]
        unsigned = any("item_ids" in table and table["item_ids"].dtype == np.uint64 for table in tables)
        return np.dtype(np.uint64 if unsigned and self.id_range and self.id_range[1] >= 2**63 else np.int64)

    @property
    def num_added(self) -> int:
        return len(self.added) if self.added else 0

    @property
    def num_removed(self) -> int:
        return self.built.num_removed

    @property
    def pending(self) -> bool:
        has_new_values = any(column.layers for column in self.built_fields.values())
        return self.added is not None or bool(self.built.item_layers) or has_new_values

    @property
    def num_items(self) -> int:
        return self.outline.num_items - self.num_removed + self.num_added

    @functools.cached_property
    def num_ids(self) -> int:
        edges = self.built.edges
        emptied = ~_format.is_row(self.built.trie.edge_entries(LINKS, edges.keys[edges.words == 0]))
        count = self.outline.num_ids - int(np.count_nonzero(emptied))
        if self.added:
            for _, ids in self.lookup_blocks(np.unique(self.added.whole.ids, axis=0)):
                _, slots, _ = self.built.trie.find(ids.astype(np.int64))
                count += len(ids) - int(np.count_nonzero(self.built.edge_sets(slots)))
        return count

    @functools.cached_property
    def tries(self) -> tuple[EditedTrie, ...]:
        """The built trie, and that of the added items if there are any."""
        return (self.built,) if self.added is None else (self.built, self.added.edited_trie)

    @property
    def field_types(self) -> dict[str, str]:
        return {field.name: field.type for field in self.provenance.fields}

    def check_fields(self, names: Iterable[object]) -> list[str]:
        """The names as the index spells them. One that is no field's is refused."""
        fields = self.provenance.fields
        return [
            name if isinstance(name, str) and name in self.built_fields else find_field(fields, name).name
            for name in names
        ]

    def field_table(self, trie_number: int, names: Sequence[str]) -> "pyarrow.Table":
        """Row p is the item at position p of that trie, removed or not. Built values that stand are not copied."""
        return arrow().table({name: self.field(trie_number, name).whole for name in names})

    def field_version(self, trie_number: int, name: str) -> str:
        """Changes when that column of `field_table` does. It is the same for each load of a stored index."""
        return self.field(trie_number, name).version

    def field_rows(self, item_ids: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, "pyarrow.Table"]:
        """The fields of each row of these items, with its place in `item_ids`. An item's rows are in ID order."""
        all_places = []
        tables = []
        for number, part in enumerate(self.tries):
            places, positions = part.present(item_ids)
            order = np.argsort(positions)
            all_places.append(places[order])
            tables.append(
                arrow().table({name: self.field(number, name).take(positions[order]) for name in names})
            )
        return np.concatenate(all_places), arrow().concat_tables(tables)

    def field(self, trie_number: int, name: str) -> EditedColumn:
        [name] = self.check_fields([name])
        if trie_number == 0:
            return self.built_fields[name]
        assert self.added is not None
        return self.added.column(name)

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
        for number, owners, positions in self.item_positions(ids):
            part = self.tries[number]
            words = part.item_sets(positions)
            if excluded:
                words = excluded[number].over(requests[owners] << SCOPE_SHIFT | positions, words)
            kept = words >> np.take(subset_bits, requests[owners]) & 1 == 1
            item_ids = part.trie.item_ids(positions[kept])
            for owner, item_id in zip(owners[kept].tolist(), item_ids.tolist(), strict=True):
                found[owner].append(item_id)
        return found

    def item_positions(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """The items that have `ids`, in blocks: a trie's number, the ID that each has, and its position there."""
        for number, part in enumerate(self.tries):
            for start, block in self.lookup_blocks(ids):
                places, slots, ends = part.trie.find(block)
                begins = part.trie.first_positions(slots)
                yield number, start + np.repeat(places, ends - begins), spans(begins, ends)

    def lookup_blocks(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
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

    def history_ids(self, item_ids: np.ndarray) -> list[list[int] | None]:
        """The first ID of each item, or the first of those that it had last. The item ids are text."""
        possible = possible_item_ids("item_ids", item_ids, self.item_id_dtype)
        present = dict(zip(map(str, possible.tolist()), self.ids_of(possible), strict=True))
        if all(map(present.get, item_ids)):
            return [present[item_id][0] for item_id in item_ids]
        built: dict[str, list[list[int]]] = {}
        places, positions = self.built.trie.positions(possible)
        for item_id, one_id in zip(possible[places].tolist(), self.built.trie.ids(positions), strict=True):
            built.setdefault(str(item_id), []).append(one_id[one_id != self.outline.end_token].tolist())
        gone = zip(item_ids, self.newly_removed.ids_of(item_ids), self.removed.ids_of(item_ids), strict=True)
        return [
            min(present.get(item_id) or newer or built.get(item_id) or older, default=None)
            for item_id, newer, older in gone
        ]

    @functools.cached_property
    def codes_in_use(self) -> np.ndarray:
        """As `_codes` stores them, with those of the added items."""
        return _codes.join_codes(
            [self._built_codes, *([self._codes_of(self.added.whole.ids)] if self.added else [])]
        )

    @functools.cached_property
    def _built_codes(self) -> np.ndarray:
        trie = self.built.trie
        if _codes.CODES_IN_USE in trie.arrays:
            return trie.arrays[_codes.CODES_IN_USE][:]
        remaining = self._remaining_positions()  # format version 1 did not store the codes
        return _codes.join_codes(self._codes_of(trie.ids(positions)) for positions, _ in remaining)

    def _codes_of(self, ids: np.ndarray) -> np.ndarray:
        return _codes.find_codes(Chunk(ids, None).ending_in(self.outline.end_token).ids, self.outline.coding)

    def chunks(self) -> Iterator[Chunk]:
        """The items as a catalog of small chunks, from which an index with no pending changes is built."""
        trie = self.built.trie
        end_token = self.outline.end_token
        for positions, sets in self._remaining_positions():
            ids = trie.ids(positions)
            for group in self._bounded_groups(positions):
                yield Chunk(
                    ids[group],
                    trie.item_ids(positions[group]),
                    subsets=self.outline.subsets,
                    sets=sets[group],
                    fields=_column.read_rows(self.built_fields, positions[group]),
                ).ending_in(end_token)
        if self.added:
            yield from (chunk.ending_in(end_token) for chunk in self.added.chunks(self._chunk_rows))

    def _bounded_groups(self, positions: np.ndarray) -> Iterator[slice]:
        """Splits ascending positions so that the item ids and the fields of each group take little memory."""
        trie = self.built.trie
        for group in _item_table.bounded_groups(trie.arrays, trie.rows(positions)):
            for part in _column.bounded_groups(self.built_fields, positions[group]):
                yield slice(group.start + part.start, group.start + part.stop)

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

    def removed_chunks(self) -> Iterator[Chunk]:
        """The last IDs of the items that are gone, which an index that is built from `chunks` keeps."""
        added = self.added.has if self.added else RemovedIds().has
        yield from (_removed.without(chunk, added) for chunk in self.newly_removed.chunks())
        trie = self.built.trie
        gone = self.built.items.keys[self.built.items.words == 0]
        for start in range(0, len(gone), self._chunk_rows):
            positions = gone[start : start + self._chunk_rows]
            for group in _item_table.bounded_groups(trie.arrays, trie.rows(positions)):
                chunk = Chunk(trie.ids(positions[group]), trie.item_ids(positions[group]))
                yield _removed.without(chunk, added, self.newly_removed.has)
        for chunk in self.removed.chunks():
            yield _removed.without(chunk, added, self.newly_removed.has, self._was_built)

    def remembers(self, item_ids: np.ndarray) -> np.ndarray:
        """For items that are not in the index, whether each was removed, or left out by the build's `where`."""
        return self.newly_removed.has(item_ids) | self._was_built(item_ids) | self.removed.has(item_ids)

    def _was_built(self, item_ids: np.ndarray) -> np.ndarray:
        """Whether the trie has each item, removed or not."""
        return _item_table.found_among(
            item_ids, self.item_id_dtype, lambda wanted: self.built.trie.positions(wanted)[0]
        )

    def in_current_format(self) -> "Contents":
        """The same, with all that the present format version stores."""
        built, provenance = self.built, dataclasses.replace(self.provenance, version=VERSION)
        if self.provenance.version == 1:
            trie = Trie(self.outline, {**built.trie.arrays, _codes.CODES_IN_USE: self._built_codes})
            built = dataclasses.replace(built, trie=trie)
            provenance = dataclasses.replace(provenance, id_range=trie.id_range())
        return dataclasses.replace(self, built=built, provenance=provenance)

    def built_arrays(self) -> dict[str, Array]:
        removed = self.removed.layers[0] if self.removed else {}
        codebooks = {} if self.codebooks is None else {CODEBOOKS: self.codebooks}
        return {**self.built.trie.arrays, **codebooks, **_column.with_prefix(_removed.PREFIX, removed)}

    def changes(self) -> dict[str, Layers]:
        """The layers of each kind of change that is pending."""
        kinds = {
            "items": self.built.item_layers,
            "edges": self.built.edge_layers,
            "added": self.added.layers if self.added else (),
            "removed": self.newly_removed.layers,
            **{f"field{number}": column.layers for number, column in enumerate(self.built_fields.values())},
        }
        return {kind: layers for kind, layers in kinds.items() if layers}

    def arrays(self) -> dict[str, Array]:
        """All that is stored."""
        arrays = self.built_arrays()
        for kind, layers in self.changes().items():
            for number, layer in enumerate(layers):
                arrays |= _column.with_prefix(f"change_{kind}.{number}.", layer)
        return arrays

    def sharing(self, earlier: "Contents") -> "Contents":
        """The same, made of the objects of `earlier` where it can be, so that what is cached for those still serves.

        Both must have been built alike, and differ only in their pending changes.
        """
        built = earlier.built
        if unshared(self.built.item_layers + self.built.edge_layers, built.item_layers + built.edge_layers):
            built = dataclasses.replace(
                built, item_layers=self.built.item_layers, edge_layers=self.built.edge_layers
            )
        fields = dict(earlier.built_fields)
        for name, column in self.built_fields.items():
            if unshared(column.layers, fields[name].layers):
                fields[name] = EditedColumn(fields[name].built, column.layers)
        added = self.added
        if added and earlier.added and not unshared(added.layers, earlier.added.layers):
            added = earlier.added
        return dataclasses.replace(self, built=built, built_fields=fields, added=added)

    @classmethod
    def from_stored(cls, stored: Stored) -> "Contents":
        """The inverse of `built_arrays` and `changes`."""
        built = dict(stored.arrays)
        removed = _take_out(_removed.PREFIX, built)
        codebooks = built.pop(CODEBOOKS, None)
        fields = stored.provenance.fields
        changes: Mapping[str, Layers] = stored.changes or _as_layers(
            _take_out(_OLD_CHANGE, built), len(fields)
        )
        contents = cls(
            EditedTrie(Trie(stored.outline, built), changes.get("items", ()), changes.get("edges", ())),
            stored.provenance,
            Additions(stored.outline, fields, changes["added"]) if "added" in changes else None,
            {
                name: EditedColumn(column, changes.get(f"field{number}", ()))
                for number, (name, column) in enumerate(_column.columns_in(built, fields).items())
            },
            RemovedIds((ChangeLayer(removed),) if removed else ()),
            RemovedIds(changes.get("removed", ())),
            codebooks,
        )
        if (
            stored.provenance.version == 1
            and stored.provenance.next_row == _VERSION_1_LAST_ROW
            and contents.id_range
        ):
            next_row = min(LAST_ROW, max(_VERSION_1_LAST_ROW, contents.id_range[1] + 1))
            return dataclasses.replace(contents, provenance=Provenance(version=1, next_row=next_row))
        return contents


def _as_layers(arrays: dict[str, Array], field_count: int) -> dict[str, Layers]:
    """The pending changes of format versions 1 and 2, as one layer of each kind."""
    found: dict[str, ChangeLayer] = {}
    for kind in ("items", "edges"):
        if kind in arrays:
            found[kind] = ChangeLayer(keys=arrays.pop(kind), words=arrays.pop(f"{kind}_sets"))
    for number in range(field_count):
        if values := _take_out(f"new_field{number}.", arrays):
            found[f"field{number}"] = ChangeLayer(keys=values.pop("positions"), **values)
    if arrays:
        found["added"] = with_lookup(ChangeLayer(arrays, keys=np.arange(len(arrays["sets"]))))
    return {kind: (layer,) for kind, layer in found.items() if len(layer["keys"])}


def _take_out(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Removes the arrays whose names begin with `prefix`, and gives them without it."""
    return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}
