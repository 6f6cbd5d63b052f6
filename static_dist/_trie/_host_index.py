"""The host's side of a placed index: its items, a batch's restriction, and the way to the devices."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from static_dist._index import EDGE_SETS, Index, flatten_ids, nested
from static_dist._trie._device_index import DeviceIndex
from static_dist._trie._device_trie import RequestFilters
from static_dist._trie._restriction import Restriction


class Placement(Protocol):
    """The devices and the shapes that `sharding.place` chose."""

    def put(self, array: np.ndarray) -> jax.Array:
        """Copies a small array to every device."""

    def send(self, index: Index, replacing: tuple[Index, DeviceIndex] | None = None) -> DeviceIndex:
        """Puts `index` on the devices. What it shares with the index that it is `replacing` is not sent again."""


@dataclasses.dataclass(frozen=True, eq=False)
class HostIndex:
    """It is no part of any pytree, so a change in it never causes a compilation."""

    index: Index
    placement: Placement
    restriction: Restriction | None = None

    def send_filters(self, restriction: Restriction, on_devices: DeviceIndex) -> DeviceIndex:
        """`on_devices`, with the filters of `restriction`."""
        subset_bits = on_devices._filters.subset_bits
        if restriction.names_subsets and EDGE_SETS in on_devices._built.segments[0]:
            subset_bits = self.placement.put(restriction.subset_bits)
        tables = jax.tree.map(self.placement.put, (restriction.closed_rows, restriction.closed_edges))
        return DeviceIndex(on_devices._tries, RequestFilters(subset_bits, *tables))

    def items(self, tokens: ArrayLike) -> list[Any]:
        if self.restriction is None:
            return self.index.items_batch(tokens)
        subset_bits = self.restriction.subset_bits
        batch = len(subset_bits)
        ids, shape = flatten_ids(tokens, self.index.length, self.index.end_token)
        if shape[:1] != (batch,):
            raise ValueError(f"tokens must begin with the axis [batch={batch}], not {list(shape)}")
        requests = np.repeat(np.arange(batch), len(ids) // batch)
        found = self.index._contents.items(ids, requests, subset_bits, self.restriction.excluded_items)
        return nested(found, shape)

    @functools.cached_property
    def largest_code(self) -> int:
        """The largest code that any item uses."""
        return int(np.flatnonzero(self.index._codes_in_use().any(axis=0)).max(initial=0))
