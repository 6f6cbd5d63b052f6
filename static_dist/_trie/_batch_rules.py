"""A batch's rules as the host has worked them out, ready for `Placement.send_rules`."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from static_dist._index import Contents
from static_dist._trie._request_filters import LoweredEdges


@dataclasses.dataclass(frozen=True, eq=False)
class EdgeValues:
    """What one rule gives the edges of one trie, by slot from the trie's first. Dense rows' headers may hold anything.

    Attributes:
      key: equal only if `values` are. The devices keep recent values under their keys, also across updates.
      values: for a filter, uint32 words with a bit for each slot, the first lowest: whether an allowed item lies
        below the edge. For a boost, float32 [slots]: the largest boost of those items, or -inf if there is none.
    """

    key: Hashable
    values: np.ndarray


RuleValues = tuple[EdgeValues, ...]  # one for each of `Contents.tries`


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoweredBoosts:
    """The edges, of either trie, whose boost a request's exclusions have lowered. Unused entries are zeros."""

    rows: np.ndarray  # uint64 [B, capacity]: the link to the edge's row
    ranks: np.ndarray  # int32 [B, capacity]: its place in that row
    boosts: np.ndarray  # float32 [B, capacity]: -inf if no item is left below it

    def sent(self, put: Callable[[np.ndarray], jax.Array]) -> LoweredEdges:
        links = self.rows[..., None].view(np.uint32)
        return LoweredEdges(rows=put(links), ranks=put(self.ranks), boosts=put(self.boosts))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchRules:
    """Which fields are None, and the arrays' shapes, decide the compiled program.

    A request may take an edge that has its subset's bit and its filter's, and that it has not closed. Its filter
    and its boost must each cover all of its rules but the exclusions, since two bits on one edge may come from
    different items. `RequestFilters` describes the arrays.
    """

    subset_bits: np.ndarray | None = None
    closed_rows: np.ndarray | None = None
    closed_edges: np.ndarray | None = None
    filters: Sequence[RuleValues | None] | None = None  # for each request; None allows every edge
    boosts: Sequence[RuleValues | None] | None = None  # for each request; None gives every edge 0
    lowered: LoweredBoosts | None = None

    def root_boosts(self, contents: Contents, tries: int) -> np.ndarray:
        """float32 [B, tries]: each request's largest boost in each trie, or 0 if it has none."""
        assert self.boosts is not None
        largest = np.zeros((len(self.boosts), tries), np.float32)
        for number, edited in enumerate(contents.tries):
            root = np.array([edited.trie.outline.root], np.uint64)
            (begin,), (end,) = edited.trie.edge_bounds(root, level=0)
            for request, rule in enumerate(self.boosts):
                if rule is None:
                    continue
                boosts = rule[number].values[begin:end].copy()
                if self.lowered is not None:
                    at_root = self.lowered.rows[request] == root
                    boosts[self.lowered.ranks[request, at_root]] = self.lowered.boosts[request, at_root]
                largest[request, number] = boosts.max()
        return largest


@dataclasses.dataclass(frozen=True)
class RuleCapacity:
    """How many distinct rules the devices keep, and so how many one batch can have."""

    filters: int
    boosts: int
