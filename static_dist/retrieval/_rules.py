"""From requests' rules to the constraint of their batch. Under a grammar, no request has any."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from static_dist._constraint import Constraint
from static_dist._trie import IndexConstraint, ItemRow, PreparedRules, RuleKinds
from static_dist.retrieval._requests import RULE_KEYS, ReadyRequest, Request

NO_RULES = RuleKinds()
_ALLOWS_ALL = PreparedRules()


def kinds_used(requests: Sequence[ReadyRequest]) -> RuleKinds:
    """The kinds of rule that any of `requests` has."""
    given = [ready.request for ready in requests]
    return RuleKinds(
        subsets=any(request.subset is not None for request in given),
        filters=any(map(_has_filter, given)),
        boosts=any(request.boost is not None for request in given),
        exclude=any(request.exclude is not None for request in given),
    )


def _has_filter(request: Request) -> bool:
    joins_subsets = isinstance(request.subset, list) and len(request.subset) > 1
    return joins_subsets or bool(request.given(("allow", "prefix", "where", "boost")))


def kinds_possible(constraint: Constraint, *, boosts: bool, max_exclude: int) -> RuleKinds:
    """Every kind that the devices have room for, but boosts only if `boosts`."""
    if not isinstance(constraint, IndexConstraint):
        return NO_RULES
    capacity = constraint._limits(max_exclude).capacity
    return RuleKinds(
        subsets=True,
        filters=capacity.filters > 0,
        boosts=boosts and capacity.filters > 0 and capacity.boosts > 0,
        exclude=True,
        max_exclude=max_exclude,
    )


def request_using(kinds: RuleKinds) -> Request:
    """A request whose rules take every path to the devices that rules of these kinds can."""
    return Request(
        exclude=[0] if kinds.exclude else None,
        prefix=[0] if kinds.filters else None,
        boost="1" if kinds.boosts else None,
    )


def prepared(constraint: Constraint, ready: ReadyRequest, max_exclude: int | None = None) -> ReadyRequest:
    """The request with its `rules`. That checks them, and is slow for a filter or a boost that is not cached."""
    if ready.rules is not None:
        return ready
    given = ready.request.given(RULE_KEYS)
    rules = _placed_index(constraint)._prepare(**given, max_exclude=max_exclude) if given else _ALLOWS_ALL
    return dataclasses.replace(ready, rules=rules)


def released(ready: ReadyRequest) -> ReadyRequest:
    """The request without a filter's or a boost's values, which are as large as the index has edges."""
    is_large = ready.rules is not None and ready.rules.is_filtered
    return dataclasses.replace(ready, rules=None) if is_large else ready


def count_fitting(constraint: Constraint, requests: Sequence[ReadyRequest]) -> int:
    """How many of the first requests can share a batch, given the devices' room for different rules."""
    count = len(requests)
    if isinstance(constraint, IndexConstraint):
        rules = [_rules_of(constraint, ready) for ready in requests]
        while count > 1 and not constraint._fits(rules[:count]):
            count -= 1
    return count


def restricted(constraint: Constraint, requests: Sequence[ReadyRequest], kinds: RuleKinds) -> Constraint:
    """The constraint for a batch with these rows."""
    if kinds == NO_RULES:
        return constraint
    rules = [_rules_of(constraint, ready) for ready in requests]
    return _placed_index(constraint)._restrict_prepared(rules, kinds)


def allowed_rows(
    constraint: Constraint, requests: Sequence[ReadyRequest], ids: np.ndarray
) -> list[list[ItemRow]]:
    """For each of `ids` [requests, count, length], one request after another, the items that its request allows."""
    return _placed_index(constraint)._allowed_rows([_rules_of(constraint, ready) for ready in requests], ids)


def cache_counts(constraint: Constraint) -> dict[str, int]:
    if not isinstance(constraint, IndexConstraint):
        return {"hits": 0, "misses": 0, "bytes": 0}
    return dataclasses.asdict(constraint._rule_cache())


def _rules_of(constraint: Constraint, ready: ReadyRequest) -> PreparedRules:
    rules = prepared(constraint, ready).rules
    assert rules is not None
    return rules


def _placed_index(constraint: Constraint) -> IndexConstraint:
    assert isinstance(constraint, IndexConstraint)
    return constraint
