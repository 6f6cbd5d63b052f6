"""What users hold of a placed index: its side on the devices, joined with its side on the host."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist import _rules
from static_dist._index import CatalogLike, FieldValues, Index, ItemIds, NewValues, flatten_ids, nested
from static_dist._rules import (
    CacheCounters,
    Deferrer,
    ItemRow,
    PreparedRules,
    Rule,
    RuleCapacity,
    RuleEvaluator,
    RuleKinds,
)
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._other_ids import OtherIds


class Sender(Protocol):
    """The way to the devices, in the shapes that `sharding.place` chose."""

    def put(self, array: np.ndarray) -> jax.Array:
        """A copy on every device."""

    def send(self, index: Index, replacing: tuple[Index, DeviceIndex] | None = None) -> DeviceIndex:
        """Puts `index` on the devices. What it shares with the index that it is `replacing` is not sent again."""

    def send_rules(
        self, index: Index, on_devices: DeviceIndex, requests: Sequence[PreparedRules], kinds: RuleKinds
    ) -> DeviceIndex:
        """`on_devices`, which holds `index` and has no rules, with those of one batch."""


@dataclasses.dataclass(frozen=True, eq=False)
class HostIndex:
    """The host's side of a placed index. It is no part of any pytree, so a change in it never causes a compilation."""

    index: Index
    sender: Sender
    rule_capacity: RuleCapacity
    evaluator: RuleEvaluator
    deferrer: Deferrer | None
    requests: tuple[PreparedRules, ...] | None = None  # after `restrict`

    @functools.cached_property
    def largest_code(self) -> int:
        """The largest code that any item uses."""
        return int(np.flatnonzero(self.index.codes_in_use().any(axis=0)).max(initial=0))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_tries", "_filters"],
    meta_fields=[],
    drop_fields=["_host"],
)
@dataclasses.dataclass(frozen=True)
class IndexConstraint(DeviceIndex):
    """An index that `sharding.place` has put on devices, as a `Constraint`.

    It is a pytree, so pass it to your jitted functions as an argument. `index`, `restrict`, `update`, `swap` and
    `items` work on the host, and so only outside `jax.jit`. No call changes a constraint, so a search and the lookup
    of its results always see one set of items.
    """

    _host: HostIndex | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def _joining(cls, on_devices: DeviceIndex, on_host: HostIndex) -> "IndexConstraint":
        return cls(on_devices._tries, on_devices._filters, on_host)

    @property
    def index(self) -> Index:
        """The index that is placed, with every update so far."""
        return self._on_host().index

    def restrict(
        self,
        *,
        subsets: Sequence[str | Sequence[str] | None] | None = None,
        exclude: Sequence[ItemIds | None] | None = None,
        max_exclude: int | None = None,
        where: Sequence[str | None] | None = None,
        boost: Sequence[str | None] | None = None,
        values: Sequence[Mapping[str, object] | None] | None = None,
        allow: Sequence[ItemIds | None] | None = None,
        prefix: Sequence[Sequence[int] | np.ndarray | None] | None = None,
    ) -> "IndexConstraint":
        """The constraint for one batch, in which each request has its own rules.

        Each kind of rule is a list with an entry for each request, or None for a request that has no such rule. An
        item must pass all of its request's rules. A search is compiled for the kinds that are given, and not again
        for other entries.

        Args:
          subsets: a subset's name, or a list of names for the items that are in all of them. To the compiler, a
            list is a rule of the same kind as `where`.
          exclude: the item ids to leave out. Those that the index does not have are ignored.
          max_exclude: the most exclusions that a request may have. A search is compiled once for each value. By
            default it is the least of 128, 1,024 and 8,192 that is enough for this batch.
          where: an SQL condition over the index's fields, such as "price < $most".
          boost: an SQL expression over the fields, whose number is added to each item's log-probability. NULL
            counts as 0, and -inf rules the item out.
          values: what the `$names` in the request's `where` and `boost` stand for, such as {"most": 30}.
          allow: the only item ids that may be found. Those that the index does not have are ignored.
          prefix: the codes with which an ID must begin.
        """
        host = self._unrestricted_host("restrict")
        filters = {"where": where, "allow": allow, "prefix": prefix}
        arguments = {"subsets": subsets, "exclude": exclude, "boost": boost, "values": values, **filters}
        limit = _rules.exclusion_limit(max_exclude)
        is_shared = not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(self))
        rules = _rules.checked_batch(host.index.contents, arguments, limit, is_shared)
        prepared = _rules.numbered(host.evaluator.prepare(rules, host.rule_capacity, limit))
        joins_subsets = subsets is not None and any(isinstance(entry, list | tuple) for entry in subsets)
        kinds = RuleKinds(
            subsets=subsets is not None,
            filters=joins_subsets or any(entries is not None for entries in filters.values()),
            boosts=boost is not None,
            exclude=exclude is not None,
            max_exclude=max_exclude,
        )
        return self.restrict_prepared(prepared, kinds)

    def update(
        self,
        *,
        add: CatalogLike | None = None,
        item_ids: ItemIds | None = None,
        subsets: Mapping[str, ArrayLike] | None = None,
        remove: ItemIds = (),
        join: Mapping[str, ItemIds] | None = None,
        leave: Mapping[str, ItemIds] | None = None,
        fields: FieldValues | None = None,
        set_fields: NewValues | None = None,
    ) -> "IndexConstraint":
        """The constraint after some changes. It has the same shapes, so no search is compiled again.

        The index must have been placed with `spare=`. The changes apply in the order `remove`, `add`, `join`,
        `leave`, as in `Index.update`.

        Args:
          add: the IDs to add, in any form that `Index.update` takes.
          item_ids: the item id of each added ID. An item that is in the index already loses its old ID and
            subsets. Items that are numbered by row get the next numbers.
          subsets: for a subset's name, booleans that say which of the added items are in it.
          remove: the item ids to remove, which must be in the index.
          join: for a subset's name, the item ids that enter it.
          leave: for a subset's name, the item ids that leave it.
          fields: for each of the index's fields, the added items' values.
          set_fields: for a field's name, the new value of each item id that changes. IDs stay as they are, and no
            spare room is used.
        """
        index = self._unrestricted_host("update").index.update(
            add=add,
            item_ids=item_ids,
            subsets=subsets,
            remove=remove,
            join=join,
            leave=leave,
            fields=fields,
            set_fields=set_fields,
        )
        return self.swap(index)

    def swap(self, index: Index) -> "IndexConstraint":
        """Places another index in this constraint's shapes, so that no search is compiled again.

        Args:
          index: with the same length, end token, `vocab_size` and `dense_levels`. If it needs more room than
            `place` left with `headroom=`, a ValueError says what has grown.
        """
        host = self._unrestricted_host("swap")
        on_devices = host.sender.send(index, replacing=(host.index, self))
        evaluator = host.evaluator.replaced_by(index.contents)
        return self._joining(on_devices, dataclasses.replace(host, index=index, evaluator=evaluator))

    def items(self, tokens: ArrayLike) -> list[Any]:
        """The item ids of each ID, as nested lists, with only the items that its request allows.

        Under a boost, an ID's items come in the order of their boosts, the largest first.

        Args:
          tokens: IDs [..., length], such as `result.tokens`. After `restrict`, the first axis is the batch.
        """
        host = self._on_host()
        if host.requests is None:
            return host.index.items_batch(tokens)
        batch = len(host.requests)
        ids, shape = flatten_ids(tokens, self.length, self.end_token)
        if shape[:1] != (batch,):
            raise ValueError(f"tokens must begin with the axis [batch={batch}], not {list(shape)}")
        found = _rules.allowed_rows(host.index.contents, host.requests, ids)
        return nested([[row.item for row in rows] for rows in found], shape)

    # `restrict` in two steps, for callers that take requests one at a time.

    def prepare(
        self, *, max_exclude: int | None = None, defers: bool | None = False, **given: object
    ) -> PreparedRules:
        """All the checking and the slow work for one request. It is safe under threads, and touches no device.

        `given` has any keys of `Rule.checked`. An error names its key. With `defers`, a filter is left to the
        search if it can be, and with None if that is cheaper too. See `can_defer` for the searches that take one.
        """
        host = self._unrestricted_host("restrict")
        limit = _rules.exclusion_limit(max_exclude)
        rule = Rule.checked(host.index.contents, **given, max_exclude=limit)
        room = host.rule_capacity
        may_defer = defers is not False and room.filters and (room.boosts or not rule.boost)
        deferrer = host.deferrer if may_defer else None
        if deferrer and (deferred := deferrer.deferred(host.evaluator, rule, always=bool(defers))):
            return deferred
        prepared = next(host.evaluator.prepare([rule], room, limit))
        if host.deferrer and prepared.values:
            host.deferrer.note_whole_pass(rule)
        return prepared

    def can_defer(self, beam: int) -> bool:
        """Whether a deferred filter can pay in a beam search this wide, with scores that do not depend on the masks.

        If the host gives up on it, the request has no results, and a cutoff of +inf.
        """
        deferrer = self._on_host().deferrer
        return deferrer is not None and deferrer.serves(beam)

    def stop_deferring(self, prepared: PreparedRules) -> None:
        """From now on, `prepare` gives these rules a whole pass."""
        if (deferrer := self._on_host().deferrer) and prepared.deferred:
            deferrer.note_whole_pass(prepared.deferred[0].rule)

    def count_fitting(self, prepared: Sequence[PreparedRules]) -> int:
        """How many of the first requests have few enough different rules to share a batch: one at least."""
        counts = range(len(prepared), 1, -1)
        return next((count for count in counts if self.rule_capacity.holds(prepared[:count])), 1)

    def restrict_prepared(self, prepared: Sequence[PreparedRules], kinds: RuleKinds) -> "IndexConstraint":
        """The constraint for requests that fit one batch. It has `kinds`, and any more kinds that the requests need.

        Every process of a job must make the same calls of this, in the same order.
        """
        host = self._unrestricted_host("restrict")
        on_devices = host.sender.send_rules(host.index, self, prepared, kinds.for_batch(prepared))
        return self._joining(on_devices, dataclasses.replace(host, requests=tuple(prepared)))

    def allowed_rows(self, prepared: Sequence[PreparedRules], ids: ArrayLike) -> list[list[ItemRow]]:
        """`allowed_rows` for `ids` [requests, count, length], one request after another."""
        flat, _ = flatten_ids(ids, self.index.length, self.index.end_token)
        return _rules.allowed_rows(self.index.contents, prepared, flat)

    def other_ids(self) -> OtherIds | None:
        """What a list asks about items that have several IDs. None if there are none, and no update can add any."""
        host = self._on_host()
        assert self._filters.deferred is None  # its masks allow too much
        contents = host.index.contents
        has_any = any(edited.trie.repeats_items for edited in contents.tries)
        if not has_any and not self._takes_additions:
            return None
        return OtherIds.of(contents, host.requests or [PreparedRules()], has_any, host.sender.put)

    def fields_of(self, rows: Sequence[ItemRow], names: Sequence[str]) -> list[dict[str, Any]]:
        return _rules.fields_of(self.index.contents, rows, names)

    @property
    def rule_capacity(self) -> RuleCapacity:
        return self._on_host().rule_capacity

    def rule_cache(self) -> CacheCounters:
        """Of the host's cache. A rule counts once for the built items, and once more if additions are pending."""
        return self._on_host().evaluator.cache.counters()

    def needed_codes(self) -> int:
        """Only the host knows which codes a catalog of text uses. Inside `jax.jit`, it may be any."""
        if self.end_token is None or self._host is None:
            return super().needed_codes()
        return max(self._host.largest_code, self.end_token) + 1

    def _on_host(self) -> HostIndex:
        if self._host is None:
            raise ValueError(
                "this needs the index on the host, which a constraint loses in jax.jit or jax.tree.map"
            )
        return self._host

    def _unrestricted_host(self, call: str) -> HostIndex:
        host = self._on_host()
        if host.requests is not None:
            raise ValueError(f"call {call} on the constraint that this restricted one was made from")
        return host
