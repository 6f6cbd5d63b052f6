"""From a value for each item to one for each edge: the largest below it. An edge's items are a range of positions."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from static_dist._base import WORD_BITS, spans
from static_dist._index import _format
from static_dist._index._format import FIRST, LINKS
from static_dist._index._host_trie import Trie
from static_dist._index.rules._items import NOT_ALLOWED, AllItems, ListedItems

_BLOCK = 2**16  # slots at a time, so that the steps between stay in the CPU's cache
_WINDOW_ITEMS = 25  # that four bytes always hold, wherever in the first of them the items begin


def listed_to_edges(trie: Trie, items: ListedItems, boosted: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The edges' bits and boosts, as `EdgeRanges` gives them, from the paths of a few items."""
    count = trie.outline.slots(range(trie.outline.length))
    words = np.zeros(-(-count // WORD_BITS), np.uint32)
    boosts = np.full(count, NOT_ALLOWED) if boosted else None
    for taken in trie.paths(items.positions):
        word, bit = np.divmod(taken.slots, WORD_BITS)
        np.bitwise_or.at(words, word, np.uint32(1) << bit.astype(np.uint32))
        if boosts is not None:
            np.maximum.at(boosts, taken.slots, items.values[taken.queries])
    return words, boosts


@dataclasses.dataclass(frozen=True, eq=False)
class EdgeRanges:
    """Which items lie below each edge of a trie, in the form that makes a filter quick.

    Nearly all edges have few items. For those, one read of four bytes of the packed item bits, under a mask, says
    whether any is allowed. For the wide ones, it is the difference of two counts of set bits.
    """

    trie: Trie
    masks: (
        np.ndarray
    )  # uint32 [slots]: the edge's items, from the byte with its first; 0 if wide, or a header
    wide_slots: np.ndarray  # ascending
    wide_bounds: np.ndarray  # [wide, 2]: the position of the first item, and that after the last

    @classmethod
    def of(cls, trie: Trie) -> "EdgeRanges":
        masks = np.zeros(trie.outline.slots(range(trie.outline.length)), np.uint32)
        wide_slots = []
        wide_bounds = []
        for start, begins, ends in _item_ranges(trie):
            sizes = ends - begins
            wide = np.flatnonzero(sizes > _WINDOW_ITEMS)
            sizes[wide] = 0
            masks[start : start + len(sizes)] = ((1 << sizes) - 1) << (begins & 7)
            wide_slots.append(start + wide)
            wide_bounds.append(np.stack([begins[wide], ends[wide]], 1))
        return cls(trie, masks, np.concatenate(wide_slots), np.concatenate(wide_bounds))

    def bits(self, items: AllItems) -> np.ndarray:
        """uint32 words with a bit for each slot: whether an allowed item lies below it."""
        windows = np.ndarray(items.bits.nbytes - 3, np.uint32, items.bits.data, strides=(1,)).copy()
        is_open = np.zeros(-(-len(self.masks) // WORD_BITS) * WORD_BITS, bool)
        for block, first in self._blocks():
            below = windows.take(first >> 3, mode="wrap")  # the quickest mode; no index is out of range
            below &= self.masks[block]
            np.not_equal(below, 0, out=is_open[block])
        before = _count_before(items.bits, self.wide_bounds)
        is_open[self.wide_slots] = before[:, 1] > before[:, 0]
        return np.packbits(is_open, bitorder="little").view(np.uint32)

    def boosts(self, item_boosts: np.ndarray) -> np.ndarray:
        """float32 [slots]: the largest below each."""
        boosts = np.empty(len(self.masks), np.float32)
        for block, first in self._blocks():
            largest = item_boosts.take(first)
            sizes = np.bitwise_count(self.masks[block])
            longer = np.flatnonzero(sizes > 1)
            for offset in range(1, _WINDOW_ITEMS):
                longer = longer[sizes[longer] > offset]
                largest[longer] = np.maximum(largest[longer], item_boosts[first[longer] + offset])
            boosts[block] = largest
        # `reduceat` takes the gaps between the ranges too, and cannot take the array's end as a bound.
        begins, ends = self.wide_bounds.T
        all_but_last = np.maximum.reduceat(item_boosts, np.stack([begins, ends - 1], 1).ravel())[::2]
        boosts[self.wide_slots] = np.maximum(all_but_last, item_boosts[ends - 1])
        return boosts

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Some slots, and the position of the first item below each."""
        origin = self.trie.outline.origin
        first = self.trie.edge_range(FIRST, 0, len(self.masks))
        for start in range(0, len(first), _BLOCK):
            block = slice(start, min(len(first), start + _BLOCK))
            yield block, first[block] - origin if origin else first[block]


def _count_before(words: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How many bits of the uint64 `words` are set before each of `places`."""
    counts = np.bitwise_count(words)
    before_word = np.cumsum(counts, dtype=np.int64) - counts
    lower_bits = (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
    return before_word[places >> 6] + np.bitwise_count(words[places >> 6] & lower_bits)


def _item_ranges(trie: Trie) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each block of slots: the first, and where each one's items begin and end. A header has none.

    An edge's items end where the next edge's begin, but those of a row's last edge end with its parent's.
    """
    outline = trie.outline
    rows = np.array([outline.root], np.uint64)
    row_ends = np.array([outline.num_items])
    start = 0
    for level, sizes in enumerate(outline.levels):
        if sizes.slots == 0:
            return
        first_edges, after_edges = trie.edge_bounds(rows, level)
        header = outline.coding.header_slots if level < outline.dense_levels else 0
        row_starts = first_edges - header
        rows_below = []
        ends_below = []
        # Blocks hold whole rows.
        cuts = np.flatnonzero(np.diff(row_starts // _BLOCK)) + 1
        for first_row, after_row in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            own = slice(first_row, after_row)
            stop = int(after_edges[after_row - 1])
            begins = trie.edge_range(FIRST, start, stop).astype(np.int64) - outline.origin
            ends = np.roll(begins, -1)
            ends[after_edges[own] - 1 - start] = row_ends[own]
            leads_to_row = _format.is_row(trie.edge_range(LINKS, start, stop))
            leads_to_row[spans(row_starts[own], first_edges[own]) - start] = False
            rows_below.append(trie.edge_range(LINKS, start, stop)[leads_to_row])
            ends_below.append(ends[leads_to_row])
            yield start, begins, ends
            start = stop
        rows = np.concatenate(rows_below)
        row_ends = np.concatenate(ends_below)
