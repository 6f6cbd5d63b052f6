"""The trie on the host, walked by ID or by item.

An item's position is its place in ID order. Beside the arrays of `_format` and `_item_ids`, a trie holds:
  rows         for each position, the item's row in the catalog
  positions    for each row, the item's position
  first        for each slot, the position of the first item below it
  item_sets    with subsets: for each position, a word with bit 0 set, and bit n if the item is in subset n
  edge_sets    with subsets: for each slot, the OR of those words below it
"""

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from static_dist._base import WORD_BITS
from static_dist._index import _format, _item_table
from static_dist._index._edge_arrays import EdgeArray
from static_dist._index._format import Outline
from static_dist._index.store._arrays import Array, search


@dataclasses.dataclass(frozen=True)
class Hop:
    """The edges that some walkers take at one level."""

    level: int
    walkers: np.ndarray
    parents: np.ndarray  # links to the edges' rows
    slots: np.ndarray
    ranks: np.ndarray  # places in those rows
    links: np.ndarray
    ends: np.ndarray  # the positions after the last items below


@dataclasses.dataclass(frozen=True, eq=False)
class Trie:
    outline: Outline
    arrays: Mapping[str, Array]

    def item_ids(self, positions: np.ndarray) -> np.ndarray:
        rows = self.arrays["rows"].take(positions).astype(np.int64)
        return (
            _item_table.decode(self.arrays, rows - self.outline.origin)
            if "item_lookup" in self.arrays
            else rows
        )

    def positions(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every match, as a place in `item_ids` and a position."""
        origin = self.outline.origin
        if "item_lookup" in self.arrays:
            places, rows = _item_table.find_rows(self.arrays, item_ids)
        else:
            places = np.flatnonzero((item_ids >= origin) & (item_ids < origin + self.outline.num_items))
            rows = item_ids[places].astype(np.int64) - origin
        return places, self.arrays["positions"].take(rows).astype(np.int64) - origin

    def edge_range(self, array: EdgeArray, begin: int, end: int) -> np.ndarray:
        """The entries of the slots from `begin` to `end`; their default, if the index does not store the array."""
        if array.reduction and not array.is_stored(self.outline):
            return np.broadcast_to(np.array(array.reduction.default, array.dtype(self.outline)), end - begin)
        first = array.first_slot(self.outline)
        return self.arrays[array.name][begin - first : end - first]

    def edge_entries(self, array: EdgeArray, slots: np.ndarray) -> np.ndarray:
        """`edge_range`, for any slots."""
        if array.reduction and not array.is_stored(self.outline):
            return np.full(slots.shape, array.reduction.default, array.dtype(self.outline))
        return self.arrays[array.name].take(slots - array.first_slot(self.outline))

    def sets(self, name: str, places: np.ndarray) -> np.ndarray:
        """uint32 entries of `item_sets` or `edge_sets`."""
        if name not in self.arrays:
            return np.ones(len(places), np.uint32)
        return self.arrays[name].take(places).astype(np.uint32)

    def begins(self, slots: np.ndarray) -> np.ndarray:
        return self.arrays["first"].take(slots).astype(np.int64) - self.outline.origin

    def edges(self, rows: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the edges of these rows begin and end."""
        _, counts, addresses = _format.unpack_links(rows)
        header = self.outline.coding.header_slots if level < self.outline.dense_levels else 0
        begins = addresses - self.outline.origin + header
        return begins, begins + counts

    def paths(self, positions: np.ndarray) -> Iterator[Hop]:
        """From the root to each item's tail."""
        outline, start = self.outline, 0
        walkers, rows, ends = self._at_root(np.arange(len(positions)))
        for level, sizes in enumerate(outline.levels):
            if len(walkers) == 0:
                return
            wanted = positions[walkers] + outline.origin
            slots = search(self.arrays["first"], wanted, start, start + sizes.slots, "right") - 1
            yield (hop := self._hop(level, walkers, rows, slots - self.edges(rows, level)[0], ends))
            (walkers, rows, ends), start = _going_on(hop), start + sizes.slots

    def ids(self, positions: np.ndarray) -> np.ndarray:
        coding = self.outline.coding
        ids = np.empty((len(positions), self.outline.length), coding.dtype)
        for hop in self.paths(positions):
            ids[hop.walkers, hop.level] = self._tokens(hop)
            done = ~_format.is_row(hop.links)
            ids[hop.walkers[done], hop.level + 1 :] = self._tails(hop.links[done], hop.level)
        return ids

    def ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the positions of each ID's items begin and end."""
        begins, limits = np.zeros((2, len(ids)), np.int64)
        walkers, rows, ends = self._at_root(
            np.flatnonzero(((ids >= 0) & (ids < self.outline.vocab_size)).all(1))
        )
        for level in range(self.outline.length):
            if len(walkers) == 0:
                break
            ranks, found = self._find(rows, level, ids[walkers, level])
            hop = self._hop(level, walkers[found], rows[found], ranks[found], ends[found])
            done = np.flatnonzero(~_format.is_row(hop.links))
            done = done[(self._tails(hop.links[done], level) == ids[hop.walkers[done], level + 1 :]).all(1)]
            begins[hop.walkers[done]], limits[hop.walkers[done]] = (
                self.begins(hop.slots[done]),
                hop.ends[done],
            )
            walkers, rows, ends = _going_on(hop)
        return begins, limits

    def _at_root(self, walkers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        count = len(walkers)
        return walkers, np.full(count, self.outline.root, np.uint64), np.full(count, self.outline.num_items)

    def _hop(
        self, level: int, walkers: np.ndarray, rows: np.ndarray, ranks: np.ndarray, ends: np.ndarray
    ) -> Hop:
        begins, limits = self.edges(rows, level)
        slots, ends = begins + ranks, ends.copy()
        ends[slots + 1 < limits] = self.begins(slots[slots + 1 < limits] + 1)
        return Hop(level, walkers, rows, slots, ranks, self.arrays["links"].take(slots), ends)

    def _tails(self, links: np.ndarray, level: int) -> np.ndarray:
        """The tokens that tails below `level` stand for."""
        coding, steps = self.outline.coding, np.arange(self.outline.length - 1 - level)
        if coding.end_token is not None:
            return self._padded_tails(links, steps, coding.end_token)
        if len(steps) <= coding.tail_capacity:
            return (links[:, None] >> (coding.bits * steps).astype(np.uint64) & 2**coding.bits - 1).view(
                np.int64
            )
        return self.arrays["pool"].take(_format.unpack_links(links)[2][:, None] - self.outline.origin + steps)

    def _padded_tails(self, links: np.ndarray, steps: np.ndarray, end_token: int) -> np.ndarray:
        coding, (kinds, counts, addresses) = self.outline.coding, _format.unpack_links(links)
        tails = np.full((len(links), len(steps)), end_token, coding.dtype)
        rest = np.where(kinds == _format.POOL, 1, links & 2**_format.TAIL_BIT - 1)
        for column in tails.T[: coding.tail_capacity]:
            column[rest > 1] = rest[rest > 1] & 2**coding.bits - 1
            rest >>= coding.bits
        rows, places = np.nonzero(
            steps[: counts.max(initial=0)] < (counts * (kinds == _format.POOL))[:, None]
        )
        tails[rows, places] = self.arrays["pool"].take(addresses[rows] - self.outline.origin + places)
        return tails

    def _masks(self, rows: np.ndarray, level: int) -> np.ndarray:
        """uint32 [rows, words]"""
        outline, coding = self.outline, self.outline.coding
        slots = _format.unpack_links(rows)[2][:, None] - outline.origin
        if level < outline.dense_levels:
            return self.arrays["links"].take(slots + np.arange(coding.header_slots)).view(np.uint32)
        return (
            self.arrays["tokens"]
            .take(slots - outline.dense_slots + np.arange(coding.mask_slots))
            .view(np.uint32)
        )

    def _tokens(self, hop: Hop) -> np.ndarray:
        masked = hop.parents >> _format.KIND_SHIFT == _format.MASK
        tokens = np.empty(len(masked), np.int64)
        tokens[~masked] = self.arrays["tokens"].take(hop.slots[~masked] - self.outline.dense_slots)
        rows, which = np.unique(hop.parents[masked], return_inverse=True)
        bits = np.unpackbits(self._masks(rows, hop.level).view(np.uint8), axis=1, bitorder="little")
        counts = _format.unpack_links(rows)[1]
        tokens[masked] = bits.nonzero()[1][(np.cumsum(counts) - counts)[which] + hop.ranks[masked]]
        return tokens

    def _find(self, rows: np.ndarray, level: int, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each token's place in its row, and whether it is there at all."""
        masked = rows >> _format.KIND_SHIFT == _format.MASK
        ranks, found = np.empty(len(rows), np.int64), np.empty(len(rows), bool)
        ranks[masked], found[masked] = _find_in_masks(self._masks(rows[masked], level), tokens[masked])
        begins, ends = (x[:, None] - self.outline.dense_slots for x in self.edges(rows[~masked], level))
        window = np.minimum(begins + np.arange((ends - begins).max(initial=1)), ends - 1)
        hits = self.arrays["tokens"].take(window) == tokens[~masked, None]
        ranks[~masked], found[~masked] = hits.argmax(axis=1), hits.any(axis=1)
        return ranks, found


def _going_on(hop: Hop) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = _format.is_row(hop.links)
    return hop.walkers[rows], hop.links[rows], hop.ends[rows]


def _find_in_masks(words: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    place, bit = np.divmod(tokens, WORD_BITS)
    word = words[np.arange(len(words)), place]
    earlier = np.bitwise_count(words).sum(1, np.int64, where=np.arange(words.shape[1]) < place[:, None])
    return earlier + np.bitwise_count(word & ((1 << bit) - 1)), word >> bit & 1 == 1
