"""The host's side of a placed index: its items, its cache of rules, a batch's rules, and the way to the devices."""

import dataclasses
import functools
from typing import Any, Protocol

import numpy as np
from jax.typing import ArrayLike

from static_dist._index import Index, RuleEvaluator, flatten_ids, nested
from static_dist._trie._batch_rules import BatchRules, RuleCapacity
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie.requests._lookup import allowed_rows
from static_dist._trie.requests._prepared import PreparedRules


class Placement(Protocol):
    """The devices and the shapes that `sharding.place` chose."""

    @property
    def rule_bytes(self) -> int | None:
        """The budget of each cache of rules, if the user has set one."""

    @property
    def rule_capacity(self) -> RuleCapacity: ...

    def send(self, index: Index, replacing: tuple[Index, DeviceIndex] | None = None) -> DeviceIndex:
        """Puts `index` on the devices. What it shares with the index that it is `replacing` is not sent again."""

    def send_rules(self, index: Index, on_devices: DeviceIndex, rules: BatchRules) -> DeviceIndex:
        """`on_devices`, which holds `index` and has no rules, with those of one batch."""


@dataclasses.dataclass(frozen=True, eq=False)
class HostIndex:
    """It is no part of any pytree, so a change in it never causes a compilation."""

    index: Index
    placement: Placement
    evaluator: RuleEvaluator
    requests: tuple[PreparedRules, ...] | None = None  # after `restrict`

    @classmethod
    def of(cls, index: Index, placement: Placement) -> "HostIndex":
        return cls(index, placement, RuleEvaluator.of(index.contents, placement.rule_bytes))

    def replaced_by(self, index: Index) -> "HostIndex":
        return HostIndex(index, self.placement, self.evaluator.replaced_by(index.contents))

    def items(self, tokens: ArrayLike) -> list[Any]:
        if self.requests is None:
            return self.index.items_batch(tokens)
        batch = len(self.requests)
        ids, shape = flatten_ids(tokens, self.index.length, self.index.end_token)
        if shape[:1] != (batch,):
            raise ValueError(f"tokens must begin with the axis [batch={batch}], not {list(shape)}")
        found = allowed_rows(self.index.contents, self.requests, ids)
        return nested([[row.item for row in rows] for rows in found], shape)

    @functools.cached_property
    def largest_code(self) -> int:
        """The largest code that any item uses."""
        return int(np.flatnonzero(self.index.codes_in_use().any(axis=0)).max(initial=0))
