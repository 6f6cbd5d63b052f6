"""A trie whose items have been removed or have changed subsets, and what that does to its edges."""

import dataclasses

import numpy as np

from static_dist._base import spans
from static_dist._index import _format
from static_dist._index._edge_arrays import EDGE_SETS, EdgeArray
from static_dist._index._host_trie import Trie

# A key is a request's number above a position or a slot, so that a whole batch is worked out at once.
SCOPE_SHIFT = _format.ADDRESS_BITS
_NUMBER = 2**SCOPE_SHIFT - 1


@dataclasses.dataclass(frozen=True)
class Overlay:
    """Words that stand in for a few entries of an array."""

    keys: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    words: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0, np.uint32))

    def over(self, keys: np.ndarray, words: np.ndarray) -> np.ndarray:
        if len(self.keys) == 0:
            return words
        if len(keys) > len(self.keys) and (keys[1:] > keys[:-1]).all():  # search for the fewer among the more
            places, words = np.minimum(keys.searchsorted(self.keys), len(keys) - 1), words.copy()
            found = keys[places] == self.keys
            words[places[found]] = self.words[found]
            return words
        places = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.words[places], words)

    def updated(self, keys: np.ndarray, words: np.ndarray) -> "Overlay":
        merged, places = np.unique(np.concatenate([keys, self.keys]), return_index=True)
        return Overlay(merged, np.concatenate([words, self.words])[places])


@dataclasses.dataclass(frozen=True, eq=False)
class EditedTrie:
    """The words are those of `item_sets` and `edge_sets` (see `_trie`); a removed item's is 0."""

    trie: Trie
    items: Overlay = Overlay()
    edges: Overlay = Overlay()

    def edge_edits(self, array: EdgeArray) -> Overlay:
        """By slot, the entries of `array` that pending changes have replaced."""
        return self.edges if array is EDGE_SETS else Overlay()

    def item_sets(self, positions: np.ndarray) -> np.ndarray:
        return self.items.over(positions, self.trie.sets("item_sets", positions))

    def edge_sets(self, slots: np.ndarray) -> np.ndarray:
        return self.edges.over(slots, self.trie.sets("edge_sets", slots))

    def present(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Trie.positions`, without removed items."""
        places, positions = self.trie.positions(item_ids)
        kept = self.item_sets(positions) != 0
        return places[kept], positions[kept]

    def with_sets(self, positions: np.ndarray, words: np.ndarray) -> "EditedTrie":
        items = Overlay().updated(positions, words)
        edges, _ = self.consequences(items, np.array([2**32 - 1], np.uint32))
        return EditedTrie(
            self.trie,
            self.items.updated(items.keys, items.words),
            self.edges.updated(edges.keys, edges.words),
        )

    def consequences(self, items: Overlay, watched: np.ndarray) -> tuple[Overlay, np.ndarray]:
        """Follows new words for `items` up the trie, as far as they change each scope's `watched` bits.

        Returns the edges' new words, and each item's highest changed edge, as a link to its row (or 0) and its rank.
        """
        scopes, positions = items.keys & ~_NUMBER, items.keys & _NUMBER
        edges, highest = Overlay(), np.zeros((len(positions), 2), np.uint64)
        rising = np.ones(len(positions), bool)
        for hop in reversed(list(self.trie.paths(positions))):
            moving = np.flatnonzero(rising[hop.walkers])
            walkers = hop.walkers[moving]
            keys, firsts, which = np.unique(scopes[walkers] | hop.slots[moving], True, True)
            slots, links, ends = (array[moving[firsts]] for array in (hop.slots, hop.links, hop.ends))
            words, rows = np.empty(len(keys), np.uint32), _format.is_row(links)
            words[rows] = self._union(keys[rows], *self.trie.edges(links[rows], hop.level + 1), edges, True)
            words[~rows] = self._union(keys[~rows], self.trie.begins(slots[~rows]), ends[~rows], items, False)
            changed = (words ^ self.edge_sets(slots)) & watched[keys >> SCOPE_SHIFT] != 0
            edges, rising[walkers] = edges.updated(keys[changed], words[changed]), changed[which]
            moved = moving[changed[which]]
            highest[hop.walkers[moved]] = np.stack(
                [hop.parents[moved], hop.ranks[moved].astype(np.uint64)], 1
            )
        return edges, highest

    def _union(
        self, keys: np.ndarray, begins: np.ndarray, ends: np.ndarray, new: Overlay, of_edges: bool
    ) -> np.ndarray:
        """The OR of the words in each range of slots or positions, as each key's scope sees them."""
        numbers, sizes = spans(begins, ends), ends - begins
        words = self.edge_sets(numbers) if of_edges else self.item_sets(numbers)
        words = new.over(np.repeat(keys & ~_NUMBER, sizes) | numbers, words)
        return np.bitwise_or.reduceat(words, np.cumsum(sizes) - sizes)
