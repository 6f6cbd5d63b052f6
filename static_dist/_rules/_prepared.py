"""A request's rules with all the slow work done: what they need of the devices, and which found items they allow.

A lone subset is the number of a bit that every edge already has. Any other rule is evaluated, and takes a slot on
the devices. Exclusions are kept apart from it, so that requests which differ only in those share the slot.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from static_dist._index import Contents, ItemId, json_values
from static_dist._rules._descent import DeferredValues
from static_dist._rules._exclusions import NO_EDGES, ChangedEdges
from static_dist._rules._rule import MAX_EXCLUDE
from static_dist._rules._values import NOT_ALLOWED, TrieValues

_CAPACITIES = (128, 1024, MAX_EXCLUDE)  # of the exclusion table; few, so that few programs are compiled


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleKinds:
    """The kinds of rule that a search is compiled for."""

    subsets: bool = False
    filters: bool = False  # where, allow, prefix, or several subsets
    boosts: bool = False
    exclude: bool = False
    deferred: bool = False  # filters for which the search asks the host
    max_exclude: int | None = None  # the size of the table of exclusions, if it is not to follow the batch

    @classmethod
    def union(cls, kinds: Iterable["RuleKinds"]) -> "RuleKinds":
        distinct = set(kinds)
        return cls(
            subsets=any(each.subsets for each in distinct),
            filters=any(each.filters or each.boosts for each in distinct),
            boosts=any(each.boosts for each in distinct),
            exclude=any(each.exclude for each in distinct),
            deferred=any(each.deferred for each in distinct),
        )

    def for_batch(self, requests: Sequence["PreparedRules"]) -> "RuleKinds":
        """With any more kinds that the requests need, and with a size that holds their exclusions."""
        sizes = (self.max_exclude, *_CAPACITIES) if self.max_exclude else _CAPACITIES
        size = next(size for size in sizes if size >= max(request.exclusion_size for request in requests))
        kinds = RuleKinds.union([self, *(request.kinds for request in requests)])
        return dataclasses.replace(kinds, max_exclude=size)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PreparedRules:
    """With no arguments, a request that allows every item. Any other holds only for the index that prepared it.

    It may take an edge that has its subset's bit and its filter's, and that it has not closed. `values` must cover
    all of its rules but the exclusions, since two bits on one edge may come from different items.
    """

    subset_bit: int = 0  # 0 stands for every item
    values: tuple[TrieValues, ...] = ()  # for each trie; none if `subset_bit` says it all
    excluded: tuple[np.ndarray, ...] = ()  # the positions of the items in each trie, ascending
    closed: ChangedEdges = NO_EDGES
    lowered: ChangedEdges = NO_EDGES  # under a boost, every edge whose best item is gone
    exclusion_size: int = 0  # the least `max_exclude` that holds them
    deferred: tuple[DeferredValues, ...] = ()  # for each trie, in place of all the above

    @property
    def kinds(self) -> RuleKinds:
        """A boost takes a slot among the devices' filters too."""
        return RuleKinds(
            subsets=self.subset_bit != 0,
            filters=bool(self.values),
            boosts=any(each.edge_boosts is not None for each in self.values)
            or any(each.rule.boost for each in self.deferred),
            exclude=bool(self.excluded),
            deferred=bool(self.deferred),
        )

    @property
    def is_large(self) -> bool:
        """Whether it holds on to values for all the edges."""
        return bool(self.values) or any(each.known for each in self.deferred)

    def root_boosts(self, contents: Contents, tries: int) -> np.ndarray:
        """float32 [tries]: its largest boost in each trie, or 0 if it has none."""
        largest = np.zeros(tries, np.float32)
        for number, (edited, values) in enumerate(zip(contents.tries, self.values, strict=False)):
            if values.edge_boosts is not None:
                root = np.array([edited.trie.outline.root], np.uint64)
                (begin,), (end,) = edited.trie.edge_bounds(root, level=0)
                boosts = values.edge_boosts[begin:end].copy()
                at_root = self.lowered.rows == root
                boosts[self.lowered.ranks[at_root]] = self.lowered.values[at_root]
                largest[number] = boosts.max()
        return largest


@dataclasses.dataclass(frozen=True)
class RuleCapacity:
    """How many distinct rules the devices keep, and so how many one batch can have."""

    filters: int
    boosts: int
    row_levels: int  # the most edges on the path to an item, in any index that fits the devices' shapes

    def holds(self, requests: Sequence[PreparedRules]) -> bool:
        """Whether the devices have a slot for each different rule."""
        filters = {request.values[0].key: request.kinds.boosts for request in requests if request.values}
        return len(filters) <= self.filters and sum(filters.values()) <= self.boosts


class ItemRow(NamedTuple):
    """A row of the catalog that has passed a request's rules. An item may have several, with other fields."""

    item: ItemId
    boost: float
    trie: int  # its number in `Contents.tries`
    position: int


def allowed_rows(
    contents: Contents, requests: Sequence[PreparedRules], ids: np.ndarray
) -> list[list[ItemRow]]:
    """For each ID, a row for each allowed item: the largest boost first, and equals in catalog order.

    `ids` is int64 [count, length], with as many for each request, one request after another.
    """
    rows: list[list[ItemRow]] = [[] for _ in range(len(ids))]
    for number, owners, positions in contents.item_positions(ids):
        values = values_at(contents, number, requests, owners // (len(ids) // len(requests)), positions)
        kept = values > NOT_ALLOWED
        item_ids = contents.tries[number].trie.item_ids(positions[kept])
        columns = owners[kept], item_ids, values[kept], positions[kept]
        for owner, item, boost, position in zip(*(column.tolist() for column in columns), strict=True):
            rows[owner].append(ItemRow(item, boost, number, position))
    return [_best_of_each_item(own) if len(own) > 1 else own for own in rows]


def _best_of_each_item(rows: list[ItemRow]) -> list[ItemRow]:
    best: dict[ItemId, ItemRow] = {}
    for row in sorted(rows, key=lambda row: -row.boost):
        best.setdefault(row.item, row)
    return list(best.values())


def fields_of(contents: Contents, rows: Sequence[ItemRow], names: Sequence[str]) -> list[dict[str, Any]]:
    """Each row's values, ready for JSON."""
    fields: list[dict[str, Any]] = [{} for _ in rows]
    for trie in {row.trie for row in rows}:
        places = sorted(
            (at for at, row in enumerate(rows) if row.trie == trie), key=lambda at: rows[at].position
        )
        positions = np.array([rows[at].position for at in places])
        for name in names:
            values = json_values(contents.field(trie, name).take(positions))
            for at, value in zip(places, values, strict=True):
                fields[at][name] = value
    return fields


def values_at(
    contents: Contents,
    trie_number: int,
    requests: Sequence[PreparedRules],
    askers: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """The value of the item at each position for the request that asks for it. `askers` ascend."""
    subset_bits = np.array([request.subset_bit for request in requests])
    in_subset = contents.tries[trie_number].item_sets(positions) >> subset_bits[askers] & 1 == 1
    values = np.where(in_subset, np.float32(0), NOT_ALLOWED)
    bounds = askers.searchsorted(np.arange(len(requests) + 1))
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        request = requests[number]
        own = slice(bounds[number], bounds[number + 1])
        if request.values:
            values[own] = request.values[trie_number].items.at(positions[own])
        if request.deferred:
            values[own] = request.deferred[trie_number].at(positions[own])
        if request.excluded:
            values[own][np.isin(positions[own], request.excluded[trie_number])] = NOT_ALLOWED
    return values
