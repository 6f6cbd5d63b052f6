"""What leaving a few items out does to the values that a rule has given the edges, and the tables that say so.

Excluding an item closes one edge: the highest below which the request has nothing left.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from static_dist._base import WORD_BITS, spans
from static_dist._index import SCOPE_SHIFT, Contents, Overlay, Trie, is_row
from static_dist._rules._rule import Rule
from static_dist._rules._values import NOT_ALLOWED, TrieValues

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


NO_EDGES = ChangedEdges.joined([])


def find_excluded(
    contents: Contents, rules: Sequence[Rule]
) -> list[tuple[tuple[np.ndarray, ...], ChangedEdges]]:
    """For each rule, its excluded items' positions in each trie; and if it `is_stored`, the edges that they close."""
    lists = {number: rule.exclude for number, rule in enumerate(rules) if rule.exclude is not None}
    owners = np.repeat(list(lists), [len(item_ids) for item_ids in lists.values()])
    is_stored = np.array([rule.is_stored for rule in rules])
    watched = np.array([1 << max(rule.subset_bits, default=0) for rule in rules], np.uint32)
    positions: list[list[np.ndarray]] = [[] for _ in rules]
    closed: list[list[ChangedEdges]] = [[] for _ in rules]
    for edited in contents.tries:
        places, found = edited.trie.positions(np.concatenate(list(lists.values())))
        keys = np.unique(owners[places] << SCOPE_SHIFT | found)  # a request's number above a position
        stored = is_stored[keys >> SCOPE_SHIFT]
        highest = np.zeros((len(keys), 2), np.uint64)
        removals = Overlay(keys[stored], np.zeros(np.count_nonzero(stored), np.uint32))
        _, highest[stored] = edited.consequences(removals, watched)
        bounds = keys.searchsorted(np.arange(len(rules) + 1) << SCOPE_SHIFT)
        for number, own in enumerate(map(slice, bounds, bounds[1:])):
            positions[number].append(keys[own] - (number << SCOPE_SHIFT))
            rows, ranks = highest[own][highest[own, 0] != 0].T
            closed[number].append(ChangedEdges(rows, ranks.astype(np.int64), np.full(len(rows), NOT_ALLOWED)))
    return list(zip(map(tuple, positions), map(ChangedEdges.joined, closed), strict=True))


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
        to_row = is_row(links)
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


def closed_tables(
    requests: Sequence[ChangedEdges], capacity: int, mask_words: int
) -> tuple[np.ndarray, np.ndarray]:
    """uint32 [B, capacity, 2] and [B, capacity, mask_words], with zeros in the entries that are not used."""
    links = np.zeros((len(requests), capacity), np.uint64)
    bits = np.zeros((len(requests), capacity, mask_words), np.uint32)
    for number, closed in enumerate(requests):
        if closed:
            rows, entries = np.unique(closed.rows, return_inverse=True)
            links[number, : len(rows)] = rows
            word, bit = np.divmod(closed.ranks, WORD_BITS)
            np.bitwise_or.at(bits[number], (entries, word), np.uint32(1) << bit.astype(np.uint32))
    return links[..., None].view(np.uint32), bits


def lowered_tables(
    requests: Sequence[ChangedEdges], capacity: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows uint32 [B, capacity, 2], and the ranks and boosts [B, capacity]. Unused entries are zeros."""
    rows, ranks, boosts = (
        np.zeros((len(requests), capacity), kind) for kind in (np.uint64, np.int32, np.float32)
    )
    for number, lowered in enumerate(requests):
        rows[number, : len(lowered)] = lowered.rows
        ranks[number, : len(lowered)] = lowered.ranks
        boosts[number, : len(lowered)] = lowered.values
    return rows[..., None].view(np.uint32), ranks, boosts
