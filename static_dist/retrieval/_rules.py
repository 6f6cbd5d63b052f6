"""From requests' rules to the constraint of their batch."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from static_dist._constraint import Constraint
from static_dist._trie import IndexConstraint, check_request_rules
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval._requests import PreparedRules, ReadyRequest, Request

_FILTER_KEYS = ("allow", "prefix", "where", "boost")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleKinds:
    """The kinds of rules that a compiled program can apply. A request need not use them all."""

    subsets: bool = False
    exclude: bool = False
    max_exclude: int | None = None  # None lets each batch choose

    @classmethod
    def of(cls, requests: Sequence[ReadyRequest]) -> "RuleKinds":
        """Those that any of `requests` uses."""
        return cls(
            subsets=any(ready.request.subset is not None for ready in requests),
            exclude=any(ready.request.exclude is not None for ready in requests),
        )

    @classmethod
    def possible(cls, constraint: Constraint, *, boosts: bool, max_exclude: int) -> "RuleKinds":
        if not isinstance(constraint, IndexConstraint):
            return cls()
        return cls(subsets=True, exclude=True, max_exclude=max_exclude)

    def example(self) -> dict[str, Any]:
        return {"exclude": [0]} if self.exclude else {}


def has_edge_values(request: Request) -> bool:
    return bool(request.given(_FILTER_KEYS)) or isinstance(request.subset, list)


def prepare(
    constraint: Constraint, request: Request, *, max_exclude: int | None = None
) -> PreparedRules | None:
    if has_edge_values(request):
        raise ValueError("allow, prefix, where, boost and lists of subsets are not available yet")
    if isinstance(constraint, IndexConstraint) and request.exclude:
        if max_exclude is not None and len(request.exclude) > max_exclude:
            raise ValueError(f"exclude has at most {max_exclude:,} items")
        check_request_rules(constraint.index, _subset(request), request.exclude)
    return None


def _subset(request: Request) -> Any:
    return request.subset


def with_rules(constraint: Constraint, ready: ReadyRequest) -> ReadyRequest:
    return ready


def released(ready: ReadyRequest) -> ReadyRequest:
    return ready


def count_fitting(constraint: Constraint, requests: Sequence[ReadyRequest]) -> int:
    return len(requests)


def restricted(constraint: Constraint, requests: Iterable[ReadyRequest], kinds: RuleKinds) -> Constraint:
    if kinds == RuleKinds():
        return constraint
    assert isinstance(constraint, IndexConstraint)
    rows = [ready.request for ready in requests]
    return constraint.restrict(
        subsets=[_subset(request) for request in rows] if kinds.subsets else None,
        exclude=[request.exclude for request in rows] if kinds.exclude else None,
        max_exclude=kinds.max_exclude,
    )


def allowed_items(
    constraint: Constraint, ready: ReadyRequest, ids: np.ndarray
) -> tuple[list[list[ItemId]], list[list[float]]]:
    assert isinstance(constraint, IndexConstraint)
    own = constraint.restrict(subsets=[_subset(ready.request)], exclude=[ready.request.exclude])
    items = own.items(ids[None])[0] if len(ids) else []
    return items, [[0.0] * len(each) for each in items]


def cache_counts(constraint: Constraint) -> dict[str, int]:
    return {"hits": 0, "misses": 0, "bytes": 0}
