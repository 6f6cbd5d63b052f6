"""One request's rules, with all the checking and the slow work done. Nothing here touches a device.

A lone subset is the number of a bit that every edge already has. Any other rule is evaluated, and takes a slot on
the devices. Exclusions are kept apart from it, so that requests which differ only in those share the slot.
Excluding an item closes one edge: the highest below which the request has nothing left.
"""

import dataclasses
from collections.abc import Iterable, Sequence, Sized

import numpy as np

from static_dist._base import DamagedIndexError, check_integer
from static_dist._catalog import possible_item_ids
from static_dist._index import (
    NOT_ALLOWED,
    SCOPE_SHIFT,
    ChangedEdges,
    Contents,
    Index,
    Overlay,
    Rule,
    RuleEvaluator,
    TrieValues,
    without_items,
)
from static_dist._trie._batch_rules import RuleCapacity

MAX_EXCLUDE = 8192
NO_EDGES = ChangedEdges.joined([])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleKinds:
    """The kinds of rule that a search is compiled for."""

    subsets: bool = False
    filters: bool = False  # where, allow, prefix, or several subsets
    boosts: bool = False
    exclude: bool = False
    max_exclude: int | None = None  # the size of the table of exclusions, if it is not to follow the batch

    @classmethod
    def union(cls, kinds: Iterable["RuleKinds"]) -> "RuleKinds":
        distinct = set(kinds)
        return cls(
            subsets=any(each.subsets for each in distinct),
            filters=any(each.filters or each.boosts for each in distinct),
            boosts=any(each.boosts for each in distinct),
            exclude=any(each.exclude for each in distinct),
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Exclusions:
    positions: tuple[np.ndarray, ...]  # of the items in each trie, ascending
    closed: ChangedEdges
    lowered: ChangedEdges = NO_EDGES  # under a boost, every edge whose best item is gone
    size: int  # the least `max_exclude` that holds them


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PreparedRules:
    """With no arguments, a request that allows every item. Any other holds only for the index that prepared it."""

    subset_bit: int = 0  # 0 stands for every item
    values: tuple[TrieValues, ...] = ()  # for each trie; none if `subset_bit` says it all
    exclusions: Exclusions | None = None

    @property
    def is_filtered(self) -> bool:
        """Whether it takes a slot among the devices' filters, as every boost does too."""
        return bool(self.values)

    @property
    def is_boosted(self) -> bool:
        return self.is_filtered and self.values[0].edge_boosts is not None

    @property
    def kinds(self) -> RuleKinds:
        return RuleKinds(
            subsets=self.subset_bit != 0,
            filters=self.is_filtered,
            boosts=self.is_boosted,
            exclude=bool(self.exclusions),
        )

    @property
    def exclusion_size(self) -> int:
        return self.exclusions.size if self.exclusions else 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What the devices have room for."""

    capacity: RuleCapacity
    row_levels: int  # the most edges on the path to one item
    max_exclude: int = MAX_EXCLUDE


@dataclasses.dataclass(frozen=True, eq=False)
class RequestRules:
    """One request's rules, checked but not evaluated."""

    rule: Rule
    exclude: np.ndarray | None  # the item ids that the index may have
    exclude_count: int  # as it was given

    @classmethod
    def checked(cls, contents: Contents, exclude: object, limit: int, **rule: object) -> "RequestRules":
        checked_rule = Rule.checked(contents, **rule)
        if exclude is None:
            return cls(checked_rule, None, 0)
        count = len(exclude) if isinstance(exclude, Sized) and getattr(exclude, "ndim", None) != 0 else 0
        if count > limit:
            raise ValueError(f"exclude: a request can exclude at most {limit:,} items, not {count:,}")
        return cls(checked_rule, possible_item_ids("exclude", exclude, contents.item_id_dtype), count)


class RequestError(ValueError):
    """Refuses one of several requests. The message begins with the key that is at fault."""

    def __init__(self, request: int, message: str):
        super().__init__(message)
        self.request = request


def exclusion_limit(max_exclude: int | None) -> int:
    return MAX_EXCLUDE if max_exclude is None else check_integer("max_exclude", max_exclude, 1, MAX_EXCLUDE)


def check_request_rules(index: Index, subset: object, exclude: object, **rule: object) -> None:
    """Refuses one request as `restrict` would, with no device. `rule` has its other keys.

    It evaluates nothing, so it misses what depends on the items' fields, such as a boost of NaN.
    """
    contents = index.contents
    request = RequestRules.checked(contents, exclude, MAX_EXCLUDE, subset=subset, **rule)
    if request.exclude is None or not request.rule.is_stored:
        return
    excluded = _find_items(contents, [request])
    # Each of an item's IDs closes one edge at most, so the trie is walked only when they are too many.
    if sum(len(keys) for keys in excluded) > MAX_EXCLUDE:
        [closed] = _close_under_subsets(contents, excluded, [request])
        _check_size(len(np.unique(closed.rows)), MAX_EXCLUDE)


def prepare(
    evaluator: RuleEvaluator, requests: Sequence[RequestRules], limits: Limits
) -> list[PreparedRules]:
    """Each request's result is what it would be alone. Taking them together only saves time."""
    contents = evaluator.contents
    excluded = []
    closed_under_subsets = []
    if any(request.exclude is not None for request in requests):
        excluded = _find_items(contents, requests)
        closed_under_subsets = _close_under_subsets(contents, excluded, requests)

    evaluated: dict[bytes, tuple[TrieValues, ...]] = {}  # in case the cache has no room for them
    prepared = []
    for number, request in enumerate(requests):
        try:
            if request.rule.is_stored:
                rules = PreparedRules(subset_bit=max(request.rule.subset_bits, default=0))
            else:
                _check_room(request.rule, limits.capacity)
                digest = request.rule.digest()
                evaluated[digest] = evaluated.get(digest) or evaluator.values(request.rule, digest)
                rules = PreparedRules(values=evaluated[digest])
            if request.exclude is not None:
                positions = tuple(keys[_span(keys, number)] - (number << SCOPE_SHIFT) for keys in excluded)
                if rules.is_filtered:
                    closed, lowered = _close_under_rule(contents, rules, positions)
                else:
                    closed = closed_under_subsets[number]
                    lowered = NO_EDGES
                size = max(request.exclude_count, _entries_needed(closed, lowered, limits))
                exclusions = Exclusions(positions=positions, closed=closed, lowered=lowered, size=size)
                rules = dataclasses.replace(rules, exclusions=exclusions)
        except DamagedIndexError:
            raise
        except ValueError as error:
            raise RequestError(number, str(error)) from None
        prepared.append(rules)
    return prepared


def _check_room(rule: Rule, capacity: RuleCapacity) -> None:
    if capacity.filters and (capacity.boosts or not rule.boost):
        return
    given = {"boost": rule.boost, "where": rule.where, "allow": rule.allow, "prefix": rule.prefix or None}
    key = next((key for key, part in given.items() if part is not None), "subset")
    raise ValueError(f"{key}: the devices have no room for this rule; place the index with more rule_bytes")


def _entries_needed(closed: ChangedEdges, lowered: ChangedEdges, limits: Limits) -> int:
    """One entry of the table of exclusions has room for a row with closed edges, and for a path of lowered ones."""
    needed = max(len(np.unique(closed.rows)), -(-len(lowered) // limits.row_levels))
    _check_size(needed, limits.max_exclude)
    return needed


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"exclude: its items have more than {limit:,} IDs between them; exclude fewer")


def _find_items(contents: Contents, requests: Sequence[RequestRules]) -> list[np.ndarray]:
    """For each trie, the excluded items as ascending keys: a request's number above a position."""
    lists = {number: each.exclude for number, each in enumerate(requests) if each.exclude is not None}
    owners = np.repeat(list(lists), [len(item_ids) for item_ids in lists.values()])
    joined = np.concatenate(list(lists.values()))
    found = (edited.trie.positions(joined) for edited in contents.tries)
    return [np.unique(owners[places] << SCOPE_SHIFT | positions) for places, positions in found]


def _span(keys: np.ndarray, request: int) -> slice:
    return slice(*keys.searchsorted([request << SCOPE_SHIFT, request + 1 << SCOPE_SHIFT]))


def _close_under_subsets(
    contents: Contents, excluded: list[np.ndarray], requests: Sequence[RequestRules]
) -> list[ChangedEdges]:
    """The closed edges of each request that has one subset at most, and none for the others."""
    is_stored = np.array([request.rule.is_stored for request in requests])
    watched = np.array([1 << max(request.rule.subset_bits, default=0) for request in requests], np.uint32)
    parts: list[list[ChangedEdges]] = [[] for _ in requests]
    for edited, all_keys in zip(contents.tries, excluded, strict=True):
        keys = all_keys[is_stored[all_keys >> SCOPE_SHIFT]]
        if len(keys) == 0:
            continue
        _, highest = edited.consequences(Overlay(keys, np.zeros(len(keys), np.uint32)), watched)
        closes_an_edge = highest[:, 0] != 0
        for number, own in enumerate(parts):
            span = _span(keys, number)
            rows, ranks = highest[span][closes_an_edge[span]].T
            own.append(ChangedEdges(rows, ranks.astype(np.int64), np.full(len(rows), NOT_ALLOWED)))
    return [ChangedEdges.joined(own) for own in parts]


def _close_under_rule(
    contents: Contents, rules: PreparedRules, positions: tuple[np.ndarray, ...]
) -> tuple[ChangedEdges, ChangedEdges]:
    """The closed edges and, under a boost, the lowered ones."""
    tries = [edited.trie for edited in contents.tries]
    closed, lowered = zip(*map(without_items, tries, rules.values, positions), strict=True)
    return ChangedEdges.joined(closed), ChangedEdges.joined(lowered) if rules.is_boosted else NO_EDGES
