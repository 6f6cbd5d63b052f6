"""Chooses by cost whether a filter gets a whole pass, or is deferred: evaluated only where its search's beams go.

A whole pass costs more once, and after it a search stays on the devices. So a rule gets one when it has come so
often that deferring it has cost as much, or when its search has given up. The same goes for each part of a condition.
The choice follows from the order of the calls alone, so processes that take the same requests agree on it.
"""

import collections
import functools
import hashlib
import math
import threading

import numpy as np

from static_dist import _sql
from static_dist._base import DamagedIndexError
from static_dist._rules._descent import BOOST_COST, DeferredValues, Tiers
from static_dist._rules._evaluator import RuleEvaluator
from static_dist._rules._prepared import PreparedRules
from static_dist._rules._rule import Rule
from static_dist._rules._values import Versioned, field_table, seconds_for

ITEMS_A_SEARCH = (
    2**23
)  # in a whole pass over so many, a deferred search that gave up first adds about a third
_MOST_CANDIDATES = 2**22  # of one request's step, whose scores go to the host
_REMEMBERED = 2**16


class Deferrer:
    """Serves an index and those that replace it. It is safe under threads."""

    def __init__(self, num_items: int, vocab_size: int):
        self._searches_a_pass = num_items / ITEMS_A_SEARCH
        self._widest_beam = _MOST_CANDIDATES * min(1, self._searches_a_pass / 2) // vocab_size
        self._sizes = num_items, vocab_size
        self._met: collections.OrderedDict[bytes, float] = collections.OrderedDict()  # inf after a whole pass
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        """A copy has met nothing."""
        return Deferrer, self._sizes

    @classmethod
    def of(cls, num_items: int, vocab_size: int) -> "Deferrer | None":
        """None for a catalog so small that a whole pass is always cheaper."""
        return cls(num_items, vocab_size) if BOOST_COST * num_items > ITEMS_A_SEARCH else None

    def serves(self, beam: int) -> bool:
        return beam <= self._widest_beam

    def deferred(self, evaluator: RuleEvaluator, rule: Rule, *, always: bool) -> PreparedRules | None:
        """None if the rule is to get a whole pass. With `always`, only if it must."""
        outline = evaluator.contents.outline
        # A search does not stop to choose at a root that is a list of one, and so would not ask about it.
        if (
            not rule.where
            or rule.allow is not None
            or not (outline.dense_levels or outline.levels[0].edges > 1)
        ):
            return None
        searches = self._searches_a_pass * (BOOST_COST if rule.boost else 1)
        is_due = self._count(rule.digest) > searches
        known = [part for part in rule.where.parts if self._count(_digest(part)) > max(1, searches)]
        # Only a whole pass bounds a new boost.
        if not always and (is_due or (rule.boost and self._met.get(_digest(rule.boost)) != math.inf)):
            return None
        try:
            values = _deferred_values(evaluator, rule, known)
        except (_sql.TooSlowError, DamagedIndexError):
            raise
        except ValueError:  # the whole pass either does without what failed, or says what is wrong
            return None
        return PreparedRules(deferred=values) if values else None

    def note_whole_pass(self, rule: Rule) -> None:
        """It has had one, or is about to. What that puts in the cache is used from now on."""
        digests = [rule.digest]
        if rule.allow is None:
            parts = rule.where.parts if rule.where and not rule.prefix else ()
            digests += map(_digest, filter(None, [*parts, rule.boost]))
        for digest in digests:
            self._count(digest, times=math.inf)

    def _count(self, digest: bytes, times: float = 1) -> float:
        """How often it has come, with these times."""
        with self._lock:
            count = self._met[digest] = self._met.pop(digest, 0) + times
            if len(self._met) > _REMEMBERED:
                self._met.popitem(last=False)
        return count


def _digest(expression: _sql.Expression) -> bytes:
    return hashlib.sha256(f"{expression.argument} {expression.key}".encode()).digest()


def _deferred_values(
    evaluator: RuleEvaluator, rule: Rule, known: list[_sql.Expression]
) -> tuple[DeferredValues, ...]:
    """For each trie; none if the boost fails for items that the filter may leave out."""
    assert rule.where is not None
    contents = evaluator.contents
    numbers = range(len(contents.tries))
    alone = []
    tiers = [Tiers() for _ in numbers]
    if rule.boost:
        alone.append(Rule(boost=rule.boost))
        for number in numbers:
            items = evaluator.part(number, rule.boost).items
            if items is None or items.boosts is None:
                return ()
            name, version = evaluator.part_key(number, rule.boost)
            key = Versioned((Tiers, name), version)
            tiers[number] = evaluator.cache.get(key, functools.partial(Tiers.of, items.boosts), counts=False)
    known = [part for part in known if all(evaluator.part(number, part).items for number in numbers)]
    alone += [Rule(where=part) for part in known]
    values = [evaluator.values(each) for each in alone]
    new = None
    if parts := [part for part in rule.where.parts if part not in known]:
        condition = rule.where.only(parts)
        no_rows = field_table(contents, 0, condition.columns, np.empty(0, np.int64))
        new = condition.query(no_rows, seconds_for(0)), condition.columns
    return tuple(
        DeferredValues(
            contents, number, rule, known=[each[number] for each in values], tiers=tiers[number], new=new
        )
        for number in numbers
    )
