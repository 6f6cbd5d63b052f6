"""What leaving a few items out does to the values that a rule has given the edges."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from static_dist._base import spans
from static_dist._index import _format
from static_dist._index._host_trie import Trie
from static_dist._index.rules._evaluator import TrieValues
from static_dist._index.rules._items import NOT_ALLOWED

_BLOCK = 2**20


@dataclasses.dataclass(frozen=True)
class ChangedEdges:
    rows: np.ndarray  # uint64: the link to each edge's row
    ranks: np.ndarray  # its place in that row
    values: np.ndarray  # float32: the largest that is left below it, or -inf

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def joined(cls, parts: Sequence["ChangedEdges"]) -> "ChangedEdges":
        return cls(
            np.concatenate([np.empty(0, np.uint64), *(part.rows for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.ranks for part in parts)]),
            np.concatenate([np.empty(0, np.float32), *(part.values for part in parts)]),
        )


def without_items(trie: Trie, rule: TrieValues, positions: np.ndarray) -> tuple[ChangedEdges, ChangedEdges]:
    """Follows the loss of the items at `positions`, which ascend, up the trie for as long as it changes an edge.

    Returns the highest edges that have no item left, and all the edges whose value has fallen.
    """
    positions = positions[rule.items.at(positions) > NOT_ALLOWED]
    lost = np.full(len(positions), NOT_ALLOWED)
    rising = np.ones(len(positions), bool)
    slots_below = np.empty(0, np.int64)
    values_below = np.empty(0, np.float32)
    lowered = []
    closed_links = []
    for taken in reversed(list(trie.paths(positions))):
        moving = np.flatnonzero(rising[taken.queries])
        slots, firsts, which = np.unique(taken.slots[moving], return_index=True, return_inverse=True)
        edges = moving[firsts]
        links = taken.links[edges]
        to_row = _format.is_row(links)
        values = np.empty(len(slots), np.float32)
        begins, ends = trie.edge_bounds(links[to_row], taken.level + 1)
        values[to_row] = _largest(begins, ends, rule.at_edges, new=(slots_below, values_below))
        begins = trie.first_positions(slots[~to_row])
        values[~to_row] = _largest(begins, taken.ends[edges[~to_row]], rule.items.at, new=(positions, lost))

        fell = values < rule.at_edges(slots)
        rising[taken.queries[moving]] = fell[which]
        slots_below = slots[fell]
        values_below = values[fell]
        lowered.append(ChangedEdges(taken.parents[edges[fell]], taken.ranks[edges[fell]], values_below))
        closed_links.append(links[values == NOT_ALLOWED])

    changed = ChangedEdges.joined(lowered)
    out_of_reach = np.isin(changed.rows, np.concatenate([np.empty(0, np.uint64), *closed_links]))
    highest = (changed.values == NOT_ALLOWED) & ~out_of_reach
    return ChangedEdges(changed.rows[highest], changed.ranks[highest], changed.values[highest]), changed


def _largest(
    begins: np.ndarray,
    ends: np.ndarray,
    current: Callable[[np.ndarray], np.ndarray],
    new: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """The largest value in each range of slots or positions, which ascend. `new` has some places' new values."""
    new_places, new_values = new
    largest = np.empty(len(begins), np.float32)
    if len(begins) == 0:
        return largest
    cuts = np.flatnonzero(np.diff(np.cumsum(ends - begins) // _BLOCK)) + 1
    for start, stop in itertools.pairwise([0, *cuts.tolist(), len(begins)]):
        places = spans(begins[start:stop], ends[start:stop])
        values = current(places)
        found = np.minimum(places.searchsorted(new_places), len(places) - 1)
        is_here = places[found] == new_places
        values[found[is_here]] = new_values[is_here]
        sizes = ends[start:stop] - begins[start:stop]
        largest[start:stop] = np.maximum.reduceat(values, np.cumsum(sizes) - sizes)
    return largest
