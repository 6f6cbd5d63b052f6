"""What users hold of a placed index: its side on the devices, joined with its side on the host."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from static_dist._index import CatalogLike, Index, ItemIds
from static_dist._trie import _restriction
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._host_index import HostIndex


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
        subsets: Sequence[str | None] | None = None,
        exclude: Sequence[ItemIds | None] | None = None,
        max_exclude: int | None = None,
    ) -> "IndexConstraint":
        """The constraint for one batch, in which each request has its own subset and exclusions.

        Args:
          subsets: for each request, a subset's name, or None for every item.
          exclude: for each request, the item ids to leave out. Those that the index does not have are ignored.
          max_exclude: the most exclusions that a request may have. A search is compiled once for each value. By
            default it is the least of 128, 1,024 and 8,192 that is enough for this batch.
        """
        host = self._unrestricted_host("restrict")
        restriction = _restriction.restrict(host.index._contents, subsets, exclude, max_exclude)
        on_devices = host.send_filters(restriction, self)
        return self._joining(on_devices, dataclasses.replace(host, restriction=restriction))

    def update(
        self,
        *,
        add: CatalogLike | None = None,
        item_ids: ItemIds | None = None,
        subsets: Mapping[str, ArrayLike] | None = None,
        remove: ItemIds = (),
        join: Mapping[str, ItemIds] | None = None,
        leave: Mapping[str, ItemIds] | None = None,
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
        """
        index = self._unrestricted_host("update").index
        return self.swap(
            index.update(add=add, item_ids=item_ids, subsets=subsets, remove=remove, join=join, leave=leave)
        )

    def swap(self, index: Index) -> "IndexConstraint":
        """Places another index in this constraint's shapes, so that no search is compiled again.

        Args:
          index: with the same length, end token, `vocab_size` and `dense_levels`. If it needs more room than
            `place` left with `headroom=`, a ValueError says what has grown.
        """
        host = self._unrestricted_host("swap")
        on_devices = host.placement.send(index, replacing=(host.index, self))
        return self._joining(on_devices, HostIndex(index, host.placement))

    def items(self, tokens: ArrayLike) -> list[Any]:
        """The item ids of each ID, as nested lists, with only the items that its request allows.

        Args:
          tokens: IDs [..., length], such as `result.tokens`. After `restrict`, the first axis is the batch.
        """
        return self._on_host().items(tokens)

    def _needed_codes(self) -> int:
        """Only the host knows which codes a catalog of text uses. Inside `jax.jit`, it may be any."""
        if self.end_token is None or self._host is None:
            return super()._needed_codes()
        return max(self._host.largest_code, self.end_token) + 1

    def _on_host(self) -> HostIndex:
        if self._host is None:
            raise ValueError(
                "this needs the index on the host, which a constraint loses in jax.jit or jax.tree.map"
            )
        return self._host

    def _unrestricted_host(self, call: str) -> HostIndex:
        host = self._on_host()
        if host.restriction is not None:
            raise ValueError(f"call {call} on the constraint that this restricted one was made from")
        return host
