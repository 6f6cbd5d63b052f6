"""The trie on the host, walked by ID or by item.

An item's position is its place in ID order. Beside `pool` and the arrays of `_format`, `_item_table` and
`_codes`, a trie holds:
  rows         for each position, the item's row in the catalog
  positions    for each row, the item's position
  item_sets    with subsets: for each position, a word with bit 0 set, and bit n if the item is in subset n
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from static_dist._base import WORD_BITS, spans
from static_dist._index import _format, _item_table
from static_dist._index._format import FIRST, LINKS, TOKENS, EdgeArray, Outline, Reduction
from static_dist._index._provenance import IdRange
from static_dist._index.store._arrays import Array, search


@dataclasses.dataclass(frozen=True)
class _Nodes:
    """Where some of a batch of queries stand, on their way down the trie."""

    queries: np.ndarray  # their places in the batch
    rows: np.ndarray  # links to the nodes' rows
    ends: np.ndarray  # the positions after the last items below

    def __getitem__(self, chosen: np.ndarray) -> "_Nodes":
        return _Nodes(self.queries[chosen], self.rows[chosen], self.ends[chosen])


@dataclasses.dataclass(frozen=True, kw_only=True)
class TakenEdges:
    """The edges that some of a batch of queries take at one level."""

    level: int
    queries: np.ndarray  # their places in the batch
    parents: np.ndarray  # links to the edges' rows
    ranks: np.ndarray  # places in those rows
    slots: np.ndarray
    links: np.ndarray
    ends: np.ndarray  # the positions after the last items below

    def children(self) -> _Nodes:
        """The queries that have not come to a tail."""
        return _Nodes(self.queries, self.links, self.ends)[_format.is_row(self.links)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextEdges:
    """The edges that continue each of some prefixes, in order. Within a tail, that is the tail's own edge."""

    trie: "Trie"
    counts: np.ndarray  # for each prefix, its edges
    begins: np.ndarray  # for each prefix, the position of its first item
    ends: np.ndarray  # and that after its last
    tokens: np.ndarray
    slots: np.ndarray

    def item_ranges(self, chosen: np.ndarray) -> np.ndarray:
        """[2, chosen]: where the items below some of the edges begin and end."""
        after = self.counts.cumsum()
        owners = after.searchsorted(chosen, "right")
        has_next = chosen + 1 < after[owners]
        ranges = self.trie.first_positions(np.stack([self.slots[chosen], self.slots[chosen] + has_next]))
        ranges[1, ~has_next] = self.ends[owners[~has_next]]
        return ranges


@dataclasses.dataclass(frozen=True, eq=False)
class Trie:
    outline: Outline
    arrays: Mapping[str, Array]

    @property
    def has_item_ids(self) -> bool:
        """If not, an item's id is its row."""
        return "item_lookup" in self.arrays

    @functools.cached_property
    def repeats_items(self) -> bool:
        """Whether some item has several rows. It reads every item's hash."""
        return self.has_item_ids and _item_table.has_repeats(self.arrays)

    def id_range(self) -> IdRange | None:
        """None for strings. It reads every item id."""
        if not self.has_item_ids:
            return self.outline.origin, self.outline.origin + self.outline.num_items - 1
        return _item_table.id_range(self.arrays["item_ids"]) if "item_ids" in self.arrays else None

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return self.arrays["rows"].take(positions).astype(np.int64) - self.outline.origin

    def item_ids(self, positions: np.ndarray) -> np.ndarray:
        rows = self.rows(positions)
        return _item_table.decode(self.arrays, rows) if self.has_item_ids else rows + self.outline.origin

    def positions(self, item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every match, as a place in `item_ids` and a position."""
        origin = self.outline.origin
        if self.has_item_ids:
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

    def item_values(self, reduction: Reduction, positions: np.ndarray) -> np.ndarray:
        if reduction.item_array not in self.arrays:
            return np.full(len(positions), reduction.default)
        return self.arrays[reduction.item_array].take(positions)

    def first_positions(self, slots: np.ndarray) -> np.ndarray:
        return self.edge_entries(FIRST, slots).astype(np.int64) - self.outline.origin

    def edge_bounds(self, rows: np.ndarray, level: int) -> tuple[np.ndarray, np.ndarray]:
        """The slots at which the edges of these rows begin and end."""
        _, counts, addresses = _format.unpack_links(rows)
        header = self.outline.coding.header_slots if level < self.outline.dense_levels else 0
        begins = addresses - self.outline.origin + header
        return begins, begins + counts

    def paths(self, positions: np.ndarray) -> Iterator[TakenEdges]:
        """The edges from the root to each item's tail, level by level."""
        nodes = self._at_root(np.arange(len(positions)))
        start = 0
        for level, sizes in enumerate(self.outline.levels):
            if len(nodes.queries) == 0:
                return
            wanted = positions[nodes.queries] + self.outline.origin
            slots = search(self.arrays[FIRST.name], wanted, start, start + sizes.slots, "right") - 1
            begins, _ = self.edge_bounds(nodes.rows, level)
            taken = self._take(nodes, level, ranks=slots - begins)
            yield taken
            nodes = taken.children()
            start += sizes.slots

    def ids(self, positions: np.ndarray) -> np.ndarray:
        """[items, length], padded with the end token if there is one."""
        ids = np.empty((len(positions), self.outline.length), self.outline.coding.dtype)
        for taken in self.paths(positions):
            ids[taken.queries, taken.level] = self._tokens(taken)
            done = ~_format.is_row(taken.links)
            ids[taken.queries[done], taken.level + 1 :] = self._tails(taken.links[done], taken.level)
        return ids

    def find(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the IDs that the trie has: their places in `ids`, their last edges' slots, and where their items end."""
        slots = np.full(len(ids), -1)
        ends = np.zeros(len(ids), np.int64)
        nodes = self._at_root(np.flatnonzero(((ids >= 0) & (ids < self.outline.vocab_size)).all(1)))
        for level in range(self.outline.length):
            if len(nodes.queries) == 0:
                break
            ranks, found = self._find_tokens(nodes.rows, level, ids[nodes.queries, level])
            taken = self._take(nodes[found], level, ranks[found])
            done = np.flatnonzero(~_format.is_row(taken.links))
            done = done[
                (self._tails(taken.links[done], level) == ids[taken.queries[done], level + 1 :]).all(1)
            ]
            slots[taken.queries[done]] = taken.slots[done]
            ends[taken.queries[done]] = taken.ends[done]
            nodes = taken.children()
        places = np.flatnonzero(slots >= 0)
        return places, slots[places], ends[places]

    def under_prefix(self, prefix: tuple[int, ...]) -> range:
        """The positions of the items whose IDs begin so. Items lie in ID order, so they are consecutive."""
        if not prefix:
            return range(self.outline.num_items)
        edges = self.edges_after(np.array([prefix[:-1]], np.int64))
        found = edges.item_ranges(np.flatnonzero(edges.tokens == prefix[-1]))
        return range(*found[:, 0].tolist()) if found.size else range(0)

    def edges_after(self, prefixes: np.ndarray) -> NextEdges:
        """`prefixes` are codes [count, depth], shorter than an ID. One that no ID begins with has no edges."""
        count, depth = prefixes.shape
        first_slots, counts, begins, ends, tail_tokens = np.zeros((5, count), np.int64)
        nodes = self._at_root(np.arange(count))
        for level in range(depth):
            if len(nodes.queries) == 0:
                break
            ranks, found = self._find_tokens(nodes.rows, level, prefixes[nodes.queries, level])
            taken = self._take(nodes[found], level, ranks[found])
            nodes = taken.children()
            if len(done := np.flatnonzero(~_format.is_row(taken.links))):
                tails = self._tails(taken.links[done], level)[:, : depth - level]
                is_on_tail = (tails[:, :-1] == prefixes[taken.queries[done], level + 1 :]).all(1)
                done = done[is_on_tail]
                queries = taken.queries[done]
                first_slots[queries] = taken.slots[done]
                counts[queries] = 1
                ends[queries] = taken.ends[done]
                tail_tokens[queries] = tails[is_on_tail, -1]
        first_slots[nodes.queries], after = self.edge_bounds(nodes.rows, depth)
        counts[nodes.queries] = after - first_slots[nodes.queries]
        ends[nodes.queries] = nodes.ends
        begins[counts > 0] = self.first_positions(first_slots[counts > 0])

        slots = spans(first_slots, first_slots + counts)
        kinds = np.zeros(count, np.uint8)
        kinds[nodes.queries] = nodes.rows >> _format.KIND_SHIFT
        tokens = np.repeat(tail_tokens, counts)
        is_listed = np.repeat(kinds == _format.LIST, counts)
        tokens[is_listed] = self.edge_entries(TOKENS, slots[is_listed])
        masks = self._masks(nodes.rows[kinds[nodes.queries] == _format.MASK], depth)
        bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").view(bool)
        row_starts = np.repeat(np.arange(len(bits)) * bits.shape[1], counts[kinds == _format.MASK])
        tokens[np.repeat(kinds == _format.MASK, counts)] = np.flatnonzero(bits) - row_starts
        return NextEdges(trie=self, counts=counts, begins=begins, ends=ends, tokens=tokens, slots=slots)

    def _at_root(self, queries: np.ndarray) -> _Nodes:
        rows = np.full(len(queries), self.outline.root, np.uint64)
        return _Nodes(queries, rows, ends=np.full(len(queries), self.outline.num_items))

    def _take(self, nodes: _Nodes, level: int, ranks: np.ndarray) -> TakenEdges:
        row_begins, row_ends = self.edge_bounds(nodes.rows, level)
        slots = row_begins + ranks
        has_next = slots + 1 < row_ends
        ends = nodes.ends.copy()
        ends[has_next] = self.first_positions(slots[has_next] + 1)
        return TakenEdges(
            level=level,
            queries=nodes.queries,
            parents=nodes.rows,
            ranks=ranks,
            slots=slots,
            links=self.edge_entries(LINKS, slots),
            ends=ends,
        )

    def _tails(self, links: np.ndarray, level: int) -> np.ndarray:
        """The tokens that tails below `level` stand for."""
        coding = self.outline.coding
        steps = np.arange(self.outline.length - 1 - level)
        if coding.end_token is not None:
            return self._padded_tails(links, steps, coding.end_token)
        if len(steps) <= coding.tail_capacity:
            shifts = (coding.bits * steps).astype(np.uint64)
            return (links[:, None] >> shifts & 2**coding.bits - 1).view(np.int64)
        _, _, addresses = _format.unpack_links(links)
        return self.arrays["pool"].take(addresses[:, None] - self.outline.origin + steps)

    def _padded_tails(self, links: np.ndarray, steps: np.ndarray, end_token: int) -> np.ndarray:
        coding = self.outline.coding
        kinds, counts, addresses = _format.unpack_links(links)
        pooled = kinds == _format.POOL
        tails = np.full((len(links), len(steps)), end_token, coding.dtype)
        rest = np.where(pooled, 1, links & 2**_format.TAIL_BIT - 1)
        for column in tails.T[: coding.tail_capacity]:
            column[rest > 1] = rest[rest > 1] & 2**coding.bits - 1
            rest >>= coding.bits
        sizes = np.where(pooled, counts, 0)
        rows, places = np.nonzero(steps[: sizes.max(initial=0)] < sizes[:, None])
        tails[rows, places] = self.arrays["pool"].take(addresses[rows] - self.outline.origin + places)
        return tails

    def _masks(self, rows: np.ndarray, level: int) -> np.ndarray:
        """uint32 [rows, words]"""
        coding = self.outline.coding
        _, _, addresses = _format.unpack_links(rows)
        slots = addresses[:, None] - self.outline.origin
        if level < self.outline.dense_levels:
            return self.edge_entries(LINKS, slots + np.arange(coding.header_slots)).view(np.uint32)
        return self.edge_entries(TOKENS, slots + np.arange(coding.mask_slots)).view(np.uint32)

    def _tokens(self, taken: TakenEdges) -> np.ndarray:
        masked = taken.parents >> _format.KIND_SHIFT == _format.MASK
        tokens = np.empty(len(masked), np.int64)
        tokens[~masked] = self.edge_entries(TOKENS, taken.slots[~masked])
        rows, which = np.unique(taken.parents[masked], return_inverse=True)
        bits = np.unpackbits(self._masks(rows, taken.level).view(np.uint8), axis=1, bitorder="little")
        _, children = bits.nonzero()
        _, counts, _ = _format.unpack_links(rows)
        tokens[masked] = children[(np.cumsum(counts) - counts)[which] + taken.ranks[masked]]
        return tokens

    def _find_tokens(self, rows: np.ndarray, level: int, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each token's place in its row, and whether it is there at all."""
        masked = rows >> _format.KIND_SHIFT == _format.MASK
        ranks = np.empty(len(rows), np.int64)
        found = np.empty(len(rows), bool)
        ranks[masked], found[masked] = _find_in_masks(self._masks(rows[masked], level), tokens[masked])
        begins, ends = self.edge_bounds(rows[~masked], level)
        window = np.minimum(begins[:, None] + np.arange((ends - begins).max(initial=1)), ends[:, None] - 1)
        hits = self.edge_entries(TOKENS, window) == tokens[~masked, None]
        ranks[~masked] = hits.argmax(axis=1)
        found[~masked] = hits.any(axis=1)
        return ranks, found


def _find_in_masks(words: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    place, bit = np.divmod(tokens, WORD_BITS)
    word = words[np.arange(len(words)), place]
    earlier = np.bitwise_count(words).sum(1, np.int64, where=np.arange(words.shape[1]) < place[:, None])
    return earlier + np.bitwise_count(word & ((1 << bit) - 1)), word >> bit & 1 == 1
