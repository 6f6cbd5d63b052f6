"""A trie whose items have been removed or have changed subsets, and what that does to its edges."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

from static_dist._base import spans
from static_dist._index import _format
from static_dist._index._format import EDGE_SETS, SETS_REDUCTION
from static_dist._index._host_trie import Trie
from static_dist._index.store._layers import ChangeLayer, Layers, keys_in, pushed, unshared

# A key is a request's number above a position or a slot, so that a whole batch is worked out at once.
SCOPE_SHIFT = _format.ADDRESS_BITS
_PLACE_MASK = 2**SCOPE_SHIFT - 1
_CROWDED = 512  # an ID with more items than this has its subsets counted once, and is not read again
_BLOCK = 2**20

ItemRange = tuple[int, int]  # of positions


@dataclasses.dataclass(frozen=True)
class Overlay:
    """Words that stand in for a few entries of an array."""

    keys: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    words: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.uint32))

    def over(self, keys: np.ndarray, words: np.ndarray) -> np.ndarray:
        """`words`, which are the array's at `keys`, with this overlay's in their place."""
        if len(self.keys) == 0:
            return words
        if len(keys) > len(self.keys) and (keys[1:] > keys[:-1]).all():  # search for the fewer among the more
            places = np.minimum(keys.searchsorted(self.keys), len(keys) - 1)
            found = keys[places] == self.keys
            words = words.copy()
            words[places[found]] = self.words[found]
            return words
        places = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.words[places], words)

    def updated(self, keys: np.ndarray, words: np.ndarray) -> "Overlay":
        merged, places = np.unique(np.concatenate([keys, self.keys]), return_index=True)
        return Overlay(merged, np.concatenate([words, self.words])[places])

    @classmethod
    def of(cls, layers: Layers) -> "Overlay":
        overlays = [cls(layer["keys"][:], layer["words"][:]) for layer in reversed(layers)] or [cls()]
        return functools.reduce(lambda newer, older: older.updated(newer.keys, newer.words), overlays)

    def on_top_of(self, layers: Layers) -> Layers:
        def merged(older: ChangeLayer, newer: ChangeLayer) -> ChangeLayer:
            return ChangeLayer(vars(Overlay.of((older, newer))))

        return pushed(layers, ChangeLayer(vars(self)), merged) if len(self.keys) else layers


@dataclasses.dataclass(frozen=True, eq=False)
class EditedTrie:
    """The layers are overlays for `item_sets` and `edge_sets`. A removed item's word is 0, and stays so."""

    trie: Trie
    item_layers: Layers = ()
    edge_layers: Layers = ()
    # For the crowded IDs met so far, how many items had each bit when the trie was built. Later edits share it.
    _built_counts: dict[ItemRange, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def items(self) -> Overlay:
        """All the layers in one, at a cost that follows their size."""
        return Overlay.of(self.item_layers)

    @functools.cached_property
    def edges(self) -> Overlay:
        return Overlay.of(self.edge_layers)

    @functools.cached_property
    def num_removed(self) -> int:
        return sum(
            len(layer["words"]) - int(np.count_nonzero(layer["words"][:])) for layer in self.item_layers
        )

    @functools.cached_property
    def _item_overlays(self) -> list[Overlay]:
        return [Overlay.of((layer,)) for layer in self.item_layers]

    @functools.cached_property
    def _edge_overlays(self) -> list[Overlay]:
        return [Overlay.of((layer,)) for layer in self.edge_layers]

    def item_sets(self, positions: np.ndarray) -> np.ndarray:
        words = self._built_item_sets(positions)
        for overlay in self._item_overlays:
            words = overlay.over(positions, words)
        return words

    def edge_sets(self, slots: np.ndarray) -> np.ndarray:
        words = self.trie.edge_entries(EDGE_SETS, slots).astype(np.uint32)
        for overlay in self._edge_overlays:
            words = overlay.over(slots, words)
        return words

    def edges_edited_since(self, other: "EditedTrie") -> np.ndarray:
        """Ascending slots, among which are all whose words differ in `other`, a version of the same trie."""
        return keys_in(unshared(self.edge_layers, other.edge_layers))

    def present(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Trie.positions`, without removed items."""
        places, positions = self.trie.positions(item_ids)
        kept = self.item_sets(positions) != 0
        return places[kept], positions[kept]

    def subset_sizes(self) -> np.ndarray:
        """How many items each subset has."""
        return self._bit_counts((0, self.trie.outline.num_items))[1:]

    def with_sets(self, positions: np.ndarray, words: np.ndarray) -> "EditedTrie":
        items = Overlay().updated(positions, words)
        edges, _ = self.consequences(items, watched=np.array([2**32 - 1], np.uint32))
        return dataclasses.replace(
            self,
            item_layers=items.on_top_of(self.item_layers),
            edge_layers=edges.on_top_of(self.edge_layers),
        )

    def consequences(self, items: Overlay, watched: np.ndarray) -> tuple[Overlay, np.ndarray]:
        """Follows new words for `items` up the trie, as far as they change each request's `watched` bits.

        Returns the edges' new words, and each item's highest changed edge, as a link to its row (or 0) and its rank.
        """
        requests = items.keys & ~_PLACE_MASK
        positions = items.keys & _PLACE_MASK
        edges = Overlay()
        highest = np.zeros((len(positions), 2), np.uint64)
        rising = np.ones(len(positions), bool)
        for taken in reversed(list(self.trie.paths(positions))):
            moving = np.flatnonzero(rising[taken.queries])
            queries = taken.queries[moving]
            keys, firsts, which = np.unique(
                requests[queries] | taken.slots[moving], return_index=True, return_inverse=True
            )
            distinct = moving[firsts]
            slots = taken.slots[distinct]
            links = taken.links[distinct]
            to_row = _format.is_row(links)
            words = np.empty(len(keys), np.uint32)
            begins, ends = self.trie.edge_bounds(links[to_row], taken.level + 1)
            words[to_row] = _union(keys[to_row], begins, ends, current=self.edge_sets, new=edges)
            begins = self.trie.first_positions(slots[~to_row])
            words[~to_row] = self._union_of_items(keys[~to_row], begins, taken.ends[distinct][~to_row], items)
            changed = (words ^ self.edge_sets(slots)) & watched[keys >> SCOPE_SHIFT] != 0
            edges = edges.updated(keys[changed], words[changed])
            rising[queries] = changed[which]
            moved = moving[changed[which]]
            highest[taken.queries[moved], 0] = taken.parents[moved]
            highest[taken.queries[moved], 1] = taken.ranks[moved]
        return edges, highest

    def _union_of_items(
        self, keys: np.ndarray, begins: np.ndarray, ends: np.ndarray, new: Overlay
    ) -> np.ndarray:
        """`_union` for the items of IDs, at a cost that follows `new` and not the number of items."""
        few = ends - begins <= _CROWDED
        words = np.zeros(len(keys), np.uint32)
        words[few] = _union(keys[few], begins[few], ends[few], current=self.item_sets, new=new)
        crowded = np.flatnonzero(~few)
        if len(crowded) == 0:
            return words
        ranges, which = np.unique(np.stack([begins[crowded], ends[crowded]], 1), axis=0, return_inverse=True)
        counts = np.array([self._bit_counts((begin, end)) for begin, end in ranges.tolist()])[which.ravel()]
        requests = keys[crowded] & ~_PLACE_MASK
        starts = new.keys.searchsorted(requests | begins[crowded])
        stops = new.keys.searchsorted(requests | ends[crowded])
        changes = spans(starts, stops)  # each key has at least one
        offsets = np.cumsum(stops - starts) - (stops - starts)
        before = self.item_sets(new.keys[changes] & _PLACE_MASK).astype(np.int64)
        after = new.words[changes].astype(np.int64)
        for bit, count in enumerate(counts.T):
            remaining = count + np.add.reduceat((after >> bit & 1) - (before >> bit & 1), offsets)
            words[crowded[remaining > 0]] |= np.uint32(1 << bit)
        return words

    def _bit_counts(self, items: ItemRange) -> np.ndarray:
        """How many of these items have each bit of `item_sets`, after the edits."""
        if items not in self._built_counts:
            self._built_counts[items] = self._count_built_bits(*items)
        edited = slice(*self.items.keys.searchsorted(items))
        before = self._count_bits(self._built_item_sets(self.items.keys[edited]))
        return self._built_counts[items] - before + self._count_bits(self.items.words[edited])

    def _count_built_bits(self, begin: int, end: int) -> np.ndarray:
        if not EDGE_SETS.is_stored(self.trie.outline):
            return np.array([end - begin])
        words = self.trie.arrays[SETS_REDUCTION.item_array]
        blocks = (words[start : min(end, start + _BLOCK)] for start in range(begin, end, _BLOCK))
        return functools.reduce(np.add, map(self._count_bits, blocks))

    def _count_bits(self, words: np.ndarray) -> np.ndarray:
        return np.array(
            [np.count_nonzero(words & 1 << bit) for bit in range(len(self.trie.outline.subsets) + 1)]
        )

    def _built_item_sets(self, positions: np.ndarray) -> np.ndarray:
        return self.trie.item_values(SETS_REDUCTION, positions).astype(np.uint32)


def _union(
    keys: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    *,
    current: Callable[[np.ndarray], np.ndarray],
    new: Overlay,
) -> np.ndarray:
    """The OR of the words in each range of slots or positions, with the `new` words of each key's request."""
    unions = np.empty(len(keys), np.uint32)
    blocks = np.cumsum(ends - begins) // _BLOCK
    for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(blocks)) + 1, len(keys)]):
        places = spans(begins[start:stop], ends[start:stop])
        sizes = ends[start:stop] - begins[start:stop]
        words = new.over(np.repeat(keys[start:stop] & ~_PLACE_MASK, sizes) | places, current(places))
        unions[start:stop] = SETS_REDUCTION.combine.reduceat(words, np.cumsum(sizes) - sizes)
    return unions
