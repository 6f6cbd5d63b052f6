"""The reads of `_vntk` in NumPy, on the index's own arrays. They touch only the rows that they are asked for.

Each takes the uint64 links of N beams that are on the host's rows, and answers as the kernel of its name does.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from static_dist._base import WORD_BITS, spans
from static_dist._index import LINKS, TOKENS, Coding, EditedTrie, unpack_links
from static_dist._trie._segment import LinkKinds


@dataclasses.dataclass(frozen=True, eq=False)
class HostRows:
    """A trie, and by the number of its slot the edges' bits or boosts of each rule in a batch."""

    edited: EditedTrie
    filters: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    boosts: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Reads rows of `level`, or of other levels that are dense if and only if it is."""

    rows: HostRows
    level: int
    coding: Coding

    def read_rows(
        self,
        links: np.ndarray,
        subset_bits: np.ndarray | None = None,
        filter_slots: np.ndarray | None = None,
        *,
        kinds: LinkKinds,
    ) -> np.ndarray:
        begins, ends = self._bounds(links)
        words = self._token_words(begins, ends, kinds.token_words(self.coding))
        if subset_bits is None and filter_slots is None:
            return words
        beams, ranks, edges = _each_edge(begins, ends)
        passing = np.zeros((len(links), WORD_BITS * kinds.edge_bit_words(self.coding)), bool)
        passing[beams, ranks] = self._passing(edges, beams, subset_bits, filter_slots)
        return np.hstack([words, np.packbits(passing, axis=1, bitorder="little").view(np.uint32)])

    def read_boosts(self, links: np.ndarray, boost_slots: np.ndarray, *, kinds: LinkKinds) -> np.ndarray:
        beams, ranks, edges = _each_edge(*self._bounds(links))
        boosts = np.zeros((len(links), kinds.most_edges(self.coding)), np.uint32)
        boosts[beams, ranks] = self._boosts(edges, boost_slots[beams])
        return boosts

    def read_pool(self, links: np.ndarray) -> np.ndarray:
        trie = self.rows.edited.trie
        _, _, addresses = unpack_links(links)
        return trie.arrays["pool"].take(addresses - trie.outline.origin).astype(np.int32)

    def read_edge(self, links: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        begins, ends = self._bounds(links)
        # A slot that the search leaves empty has some token all the same, and its rank may lie past the row.
        return self._links_below(np.minimum(begins + ranks, ends - 1))

    def follow(
        self,
        links: np.ndarray,
        tokens: np.ndarray,
        subset_bits: np.ndarray | None = None,
        filter_slots: np.ndarray | None = None,
        boost_slots: np.ndarray | None = None,
        *,
        kinds: LinkKinds,
        with_rank: bool,
    ) -> np.ndarray:
        is_code = (tokens >= 0) & (tokens < self.coding.vocab_size)
        ranks, found = self.rows.edited.trie._find_tokens(links, self.level, np.where(is_code, tokens, 0))
        edges = self._bounds(links)[0] + np.where(found, ranks, 0)
        found &= is_code & self._passing(edges, np.arange(len(links)), subset_bits, filter_slots)
        columns = [self._links_below(edges)]
        if with_rank:
            columns.append(ranks.astype(np.uint32))
        if boost_slots is not None:
            columns.append(self._boosts(edges, boost_slots))
        return np.column_stack(columns) * found[:, None]

    def _bounds(self, links: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.edited.trie.edge_bounds(links, self.level)

    def _links_below(self, edges: np.ndarray) -> np.ndarray:
        return self.rows.edited.trie.edge_entries(LINKS, edges)[:, None].view(np.uint32)

    def _token_words(self, begins: np.ndarray, ends: np.ndarray, words: int) -> np.ndarray:
        trie = self.rows.edited.trie
        if self.level < trie.outline.dense_levels:
            header = begins[:, None] + np.arange(-self.coding.header_slots, 0)
            return trie.edge_entries(LINKS, header).view(np.uint32)[:, :words]
        tokens = np.zeros((len(begins), words * self.coding.per_word), self.coding.dtype)
        in_row = np.arange(tokens.shape[1]) < (ends - begins)[:, None]
        tokens[in_row] = trie.edge_entries(TOKENS, spans(begins, np.minimum(ends, begins + tokens.shape[1])))
        return tokens.view(np.uint32)

    def _passing(
        self,
        edges: np.ndarray,
        beams: np.ndarray,
        subset_bits: np.ndarray | None,
        filter_slots: np.ndarray | None,
    ) -> np.ndarray:
        """Whether each of `edges` passes the subset and the filter of its beam."""
        passing = np.ones(len(edges), bool)
        if subset_bits is not None:
            passing &= self.rows.edited.edge_sets(edges) >> subset_bits[beams] & 1 == 1
        if filter_slots is not None:
            slots = filter_slots[beams]
            for slot, bits in self.rows.filters.items():
                own = np.flatnonzero(slots == slot)
                word, bit = np.divmod(edges[own], WORD_BITS)
                passing[own] &= bits[word] >> bit & 1 == 1
        return passing

    def _boosts(self, edges: np.ndarray, slots: np.ndarray) -> np.ndarray:
        boosts = np.zeros(len(edges), np.float32)
        for slot, values in self.rows.boosts.items():
            own = np.flatnonzero(slots == slot)
            boosts[own] = values[edges[own]]
        return boosts.view(np.uint32)


def _each_edge(begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For every edge of these rows: its row's place among them, its rank, and its slot."""
    beams = np.repeat(np.arange(len(begins)), ends - begins)
    edges = spans(begins, ends)
    return beams, edges - begins[beams], edges
