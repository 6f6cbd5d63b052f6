"""What users hold of a placed index: its side on the devices, joined with its side on the host."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._index import (
    CacheCounters,
    CatalogLike,
    FieldValues,
    Index,
    ItemIds,
    NewValues,
    flatten_ids,
)
from static_dist._trie._batch_rules import RuleCapacity
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._host_index import HostIndex
from static_dist._trie.requests import _prepared, _restriction
from static_dist._trie.requests._lookup import ItemRow, allowed_rows, fields_of
from static_dist._trie.requests._prepared import Limits, PreparedRules, RequestRules, RuleKinds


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
        prepared = _restriction.prepare_batch(host.evaluator, arguments, self._limits(max_exclude))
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
        on_devices = host.placement.send(index, replacing=(host.index, self))
        return self._joining(on_devices, host.replaced_by(index))

    def items(self, tokens: ArrayLike) -> list[Any]:
        """The item ids of each ID, as nested lists, with only the items that its request allows.

        Under a boost, an ID's items come in the order of their boosts, the largest first.

        Args:
          tokens: IDs [..., length], such as `result.tokens`. After `restrict`, the first axis is the batch.
        """
        return self._on_host().items(tokens)

    # `restrict` in two steps, for callers that take requests one at a time.

    def prepare(
        self, *, exclude: object = None, max_exclude: int | None = None, **rule: object
    ) -> PreparedRules:
        """All the checking and the slow work for one request. It is safe under threads, and touches no device.

        `rule` has any of `subset`, `where`, `boost`, `values`, `allow` and `prefix`. An error names its key.
        """
        evaluator = self._unrestricted_host("restrict").evaluator
        limits = self._limits(max_exclude)
        request = RequestRules.checked(evaluator.contents, exclude, limits.max_exclude, **rule)
        return _prepared.prepare(evaluator, [request], limits)[0]

    def count_fitting(self, prepared: Sequence[PreparedRules]) -> int:
        """How many of the first requests have few enough different rules to share a batch: one at least."""
        counts = range(len(prepared), 1, -1)
        return next((count for count in counts if _restriction.fits(prepared[:count], self.rule_capacity)), 1)

    def restrict_prepared(self, prepared: Sequence[PreparedRules], kinds: RuleKinds) -> "IndexConstraint":
        """The constraint for requests that fit one batch. It has `kinds`, and any more kinds that the requests need.

        Every process of a job must make the same calls of this, in the same order.
        """
        host = self._unrestricted_host("restrict")
        rules = _restriction.batch_rules(
            prepared, kinds, mask_words=self._built.coding.mask_words, row_levels=self._row_levels
        )
        on_devices = host.placement.send_rules(host.index, self, rules)
        return self._joining(on_devices, dataclasses.replace(host, requests=tuple(prepared)))

    def allowed_rows(self, prepared: Sequence[PreparedRules], ids: ArrayLike) -> list[list[ItemRow]]:
        """`allowed_rows` for `ids` [requests, count, length], one request after another."""
        flat, _ = flatten_ids(ids, self.length, self.end_token)
        return allowed_rows(self.index.contents, prepared, flat)

    def fields_of(self, rows: Sequence[ItemRow], names: Sequence[str]) -> list[dict[str, Any]]:
        return fields_of(self.index.contents, rows, names)

    @property
    def rule_capacity(self) -> RuleCapacity:
        return self._on_host().placement.rule_capacity

    def rule_cache(self) -> CacheCounters:
        """Of the host's cache. A rule counts once for the built items, and once more if additions are pending."""
        return self._on_host().evaluator.cache.counters()

    def _limits(self, max_exclude: int | None) -> Limits:
        return Limits(
            capacity=self.rule_capacity,
            row_levels=self._row_levels,
            max_exclude=_prepared.exclusion_limit(max_exclude),
        )

    @functools.cached_property
    def _row_levels(self) -> int:
        """The most edges on the path to an item, in any index that fits these shapes."""
        return max(sum(kinds.has_rows for kinds in trie.level_kinds) for trie in self._tries)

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
