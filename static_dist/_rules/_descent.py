"""Chooses a request's beams on the host, and evaluates its filter only below the candidates that may be chosen.

A candidate is an edge below a beam. It ranks by its score plus its value, the largest among its items. Each value
starts as an upper bound, from what is known of the rule, and falls as items are read. Once the best candidates'
values are all exact, no other can overtake them, so they are the beams that a pass over every item would give.
"""

import contextlib
import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from static_dist import _sql
from static_dist._base import spans
from static_dist._index import Contents, NextEdges
from static_dist._rules._rule import Rule
from static_dist._rules._values import (
    NOT_ALLOWED,
    ListedItems,
    TrieValues,
    as_values,
    field_table,
    in_subsets,
)

READ_SHARE = 1 / 32  # of the items. One costs about four times as much here as in a whole pass
BOOST_COST = 4  # of a whole pass, against one with a filter alone
SECONDS = 0.5  # for the queries of one search, which the rest of its batch waits for
_TRIAL_SECONDS = 0.04  # for a few items
_FEW_ITEMS = 2**13  # reading so many costs about as much as starting a query
_GROWTH = 4  # from one round to the next
_FIRST_QUOTA = 64
_LEAST_QUOTA = 8
_TIER_RATIO = 8
_TIER_SAMPLE = 1024


class GaveUpError(ValueError):
    """A whole pass would now be the cheaper way."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tiers:
    """The order in which an edge's items are read: the largest boosts first, so that the rest need not be."""

    members: Sequence[np.ndarray] = ()  # the positions in each tier, ascending. After them comes every item
    ceilings: Sequence[float] = (0,)  # the largest boost in each, and then among the items that are in none

    @property
    def nbytes(self) -> int:
        return sum(positions.nbytes for positions in self.members)

    @classmethod
    def of(cls, boosts: np.ndarray) -> "Tiers":
        members: list[np.ndarray] = []
        ceilings: list[float] = []
        while len(boosts) > _TIER_SAMPLE:
            sample = np.sort(boosts[:: len(boosts) // _TIER_SAMPLE])
            # Equal boosts stay together, and a crowd of them at the top becomes a tier.
            cut = sample[
                max(0, min(-len(sample) // _TIER_RATIO % len(sample), sample.searchsorted(sample[-1]) - 1))
            ]
            is_above = boosts > cut
            if not is_above.any():
                break
            if members:
                members[:1] = members[0][is_above], members[0][~is_above]
            else:
                members = [np.flatnonzero(is_above).astype(np.min_scalar_type(len(boosts)))]
            ceilings.insert(0, cut)
            boosts = boosts[is_above]
        return cls(members, [boosts.max(), *ceilings])


class DeferredValues:
    """What a rule gives the items of one trie, worked out only for those that are asked about."""

    def __init__(
        self,
        contents: Contents,
        trie_number: int,
        rule: Rule,
        *,
        known: Sequence[TrieValues],
        tiers: Tiers,
        new: tuple[_sql.Query, Sequence[str]] | None,
    ):
        """`known` are the boost's values, if there is one, and then some parts'. `new` is the rest, and its fields."""
        self.edited = contents.tries[trie_number]
        self.known = known
        self._contents = contents
        self._trie_number = trie_number
        self.rule = rule
        self._tiers = tiers
        self._new = new
        self._under_prefix = self.edited.trie.under_prefix(rule.prefix)
        self._excluded = () if rule.exclude is None else self.edited.trie.positions(rule.exclude)[1]
        self._latest = ListedItems(np.empty(0, np.int64), np.empty(0, np.float32))

    def at(self, positions: np.ndarray, seconds: float | None = None) -> np.ndarray:
        """The last few are kept, since deeper levels ask about the same."""
        latest = self._latest
        if len(positions) <= len(latest.positions):
            places = np.minimum(latest.positions.searchsorted(positions), len(latest.positions) - 1)
            if (latest.positions[places] == positions).all():
                return latest.values[places]
        values = as_values(in_subsets(self.edited, positions, self.rule.subset_bits))
        for known in self.known:
            values += known.items.at(positions)
        values[(positions < self._under_prefix.start) | (positions >= self._under_prefix.stop)] = NOT_ALLOWED
        if len(self._excluded):
            values[np.isin(positions, self._excluded)] = NOT_ALLOWED
        if self._new and len(left := np.flatnonzero(values > NOT_ALLOWED)):
            query, fields = self._new
            table = field_table(self._contents, self._trie_number, fields, positions[left])
            values[left[~query.run(table, SECONDS if seconds is None else seconds)]] = NOT_ALLOWED
        if len(positions) <= _FEW_ITEMS:
            order = np.argsort(positions)
            self._latest = ListedItems(positions[order], values[order])
        return values

    def is_slow(self) -> bool:
        """Whether the filter fails, or takes too long, on a few items. A busy machine gets a second try."""
        if self._new is None:
            return False
        query, fields = self._new
        first = np.arange(min(_FEW_ITEMS, self.edited.trie.outline.num_items))
        for _ in range(2):
            with contextlib.suppress(ValueError):
                query.run(field_table(self._contents, self._trie_number, fields, first), _TRIAL_SECONDS)
                return False
        return True

    def bounds(self, edges: NextEdges, level: int) -> np.ndarray:
        """float32: no item below each edge has a larger value."""
        bounds = np.zeros(len(edges.slots), np.float32)
        for known in self.known:
            bounds += known.at_edges(edges.slots)
        if self.rule.subset_bits:
            wanted = sum(1 << bit for bit in self.rule.subset_bits)
            bounds[self.edited.edge_sets(edges.slots) & wanted != wanted] = NOT_ALLOWED
        if level < len(self.rule.prefix):
            bounds[edges.tokens != self.rule.prefix[level]] = NOT_ALLOWED
        return bounds

    def item_ranges(self, edges: NextEdges, chosen: np.ndarray) -> np.ndarray:
        """[2, chosen]: where their items under the rule's prefix begin and end."""
        return np.clip(edges.item_ranges(chosen), self._under_prefix.start, self._under_prefix.stop)

    def first_items(
        self, ranges: np.ndarray, quotas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Up to each range's quota of its items, by tier, as its number and a position. And a bound on its others."""
        begins, ends = ranges
        is_short = ends - begins <= quotas
        owners = [np.repeat(np.flatnonzero(is_short), (ends - begins)[is_short])]
        positions = [spans(begins[is_short], ends[is_short])]
        bounds = np.full(len(quotas), NOT_ALLOWED)
        going = np.flatnonzero(~is_short)
        room = quotas[going]
        lists = [known.items.positions for known in self.known if isinstance(known.items, ListedItems)]
        tiers = [*self._tiers.members, min(lists, key=len, default=None)]  # only listed items can pass
        for members, ceiling in zip(tiers, self._tiers.ceilings, strict=True):
            own = ranges[:, going]
            first, last = own if members is None else members.searchsorted(own.astype(members.dtype))
            counts = np.minimum(last - first, room)
            places = spans(first, first + counts)
            owners.append(np.repeat(going, counts))
            positions.append(places if members is None else members[places].astype(np.int64))
            has_more = counts < last - first
            bounds[going[has_more]] = ceiling
            going = going[~has_more]
            room = (room - counts)[~has_more]
        return np.concatenate(owners), np.concatenate(positions), bounds


class Descent:
    """One search for one request. What it has read so far sets the size of its rounds, and when it gives up."""

    def __init__(self, tries: Sequence[DeferredValues]):
        self._tries = tries
        items = sum(each.edited.trie.outline.num_items for each in tries)
        self._most_read = max(_FEW_ITEMS, READ_SHARE * items * (BOOST_COST if tries[0].rule.boost else 1))
        self._seconds_left = SECONDS
        self._read = 0
        self._passed = 0
        self._quota = _FIRST_QUOTA  # of a candidate's items, among which one is likely to pass

    def choose(
        self, prefixes: np.ndarray, scores: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The beams, codes and values of the best `width` candidates or fewer, in ID order. Ties go to the first.

        `prefixes` are the beams' codes [K, level], and `scores` float32 [K, V] those of their continuations.
        Any ValueError means that the rule needs a whole pass, which will also say what is wrong with it.
        """
        live = np.flatnonzero(scores.max(1) > -np.inf)
        found = [self._best_in(trie, prefixes, live, scores, width) for trie in self._tries]
        # Each of the best overall is among the best of the trie that gives it its value.
        places, which = np.unique(np.concatenate([places for places, _ in found]), return_inverse=True)
        values = np.full(len(places), NOT_ALLOWED)
        np.maximum.at(values, which, np.concatenate([values for _, values in found]))
        best = _best(scores.ravel()[places] + values, width)
        beams, codes = np.divmod(places[best], scores.shape[1])
        return beams, codes, values[best]

    def _best_in(
        self, trie: DeferredValues, prefixes: np.ndarray, live: np.ndarray, scores: np.ndarray, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """As flat places in `scores`, and values."""
        edges = trie.edited.trie.edges_after(prefixes[live])
        places = np.repeat(live * scores.shape[1], edges.counts) + edges.tokens
        own = scores.ravel()[places]
        upper = trie.bounds(edges, level=prefixes.shape[1])
        lower = np.full(len(places), NOT_ALLOWED)
        read = np.zeros(len(places), np.int64)
        below = int((edges.ends - edges.begins).sum())
        allowance = 0
        while True:
            ranks = own + upper
            best = _best(ranks, width)
            if (lower[best] == upper[best]).all():
                return places[best], upper[best]

            # A round goes down the candidates that are still in doubt, until it has its allowance of items.
            sure = np.flatnonzero(lower > NOT_ALLOWED)
            if len(sure) >= width:
                ranks[ranks < np.partition(own[sure] + lower[sure], -width)[-width]] = -np.inf
            ranks[lower == upper] = -np.inf
            quota = below if below <= _FEW_ITEMS else self._quota
            allowance = max(2 * width * quota, _GROWTH * allowance)
            visited = _best(ranks, allowance // min(quota, below // len(places)))
            visited = visited[np.argsort(-ranks[visited])]
            ranges = trie.item_ranges(edges, visited)
            quotas = np.minimum(np.maximum(quota, _GROWTH * read[visited]), ranges[1] - ranges[0])
            count = quotas.cumsum().searchsorted(allowance) + 1
            visited = visited[:count]
            read[visited] = quotas[:count]
            found, unread = self._read_first(trie, ranges[:, :count], quotas[:count])
            lower[visited] = np.maximum(lower[visited], found)
            upper[visited] = np.minimum(upper[visited], np.maximum(lower[visited], unread))

    def _read_first(
        self, trie: DeferredValues, ranges: np.ndarray, quotas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each range, the largest value among its first items, and a bound on those of its others."""
        if self._read + quotas.sum() > self._most_read or self._seconds_left <= 0:
            raise GaveUpError
        owners, positions, unread = trie.first_items(ranges, quotas)
        started = time.monotonic()
        values = trie.at(positions, self._seconds_left)
        self._seconds_left -= time.monotonic() - started
        passing = np.flatnonzero(values > NOT_ALLOWED)
        self._read += len(positions)
        self._passed += len(passing)
        likely_enough = _GROWTH * self._read // (self._passed + 1)
        self._quota = min(max(_LEAST_QUOTA, likely_enough), 2 * _GROWTH * self._quota)
        found = np.full(len(quotas), NOT_ALLOWED)
        np.maximum.at(found, owners[passing], values[passing])
        return found, unread


def _best(ranks: np.ndarray, count: int) -> np.ndarray:
    """The places of the best `count` that are finite, ascending. Ties go to the first."""
    is_finite = ranks > -np.inf
    finite = np.count_nonzero(is_finite)
    if finite <= count:
        return np.flatnonzero(is_finite)
    worst = np.partition(ranks if finite == len(ranks) else ranks[is_finite], -count)[-count]
    places = np.flatnonzero(ranks >= worst)
    ties = np.flatnonzero(ranks[places] == worst)
    return np.delete(places, ties[len(ties) - (len(places) - count) :])
