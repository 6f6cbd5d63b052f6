"""Makes arrays on a mesh, or on the default device. Each process touches only its own devices' shards."""

import collections
import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist.sharding._exchange import Axes

Shape = tuple[int, ...]
ReadShard = Callable[[int], np.ndarray]  # from a shard's number to its contents


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None  # None for the default device
    index_axes: Axes = ()

    def put(self, array: np.ndarray) -> jax.Array:
        """Copies a small array to every device."""
        if self.mesh is None:
            return jax.device_put(array)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return jax.make_array_from_callback(array.shape, everywhere, array.__getitem__)

    def make(self, shard_shape: Shape, shards: int, read: ReadShard) -> jax.Array:
        """A uint32 array, split over the index axes or, if it has one shard, copied."""
        if self.mesh is None:
            return jax.device_put(read(0))
        shape, sharding = self._whole(shard_shape, shards)
        holders = collections.defaultdict(list)
        for device, slices in sharding.addressable_devices_indices_map(shape).items():
            holders[_shard_number(slices, shard_shape)].append(device)
        parts = []
        for shard, devices in holders.items():
            # Waiting for each shard to arrive keeps only one at a time on the host.
            parts += jax.block_until_ready(jax.device_put([read(shard)] * len(devices), devices))
        return jax.make_array_from_single_device_arrays(shape, sharding, parts, dtype=np.uint32)

    def map_shards(self, function: Callable[[jax.Array, int], jax.Array], array: jax.Array) -> jax.Array:
        """The array whose part on each device is `function(part, shard)`."""
        if self.mesh is None:
            return function(array, 0)
        with jax.set_mesh(None):
            parts = [
                function(part.data, _shard_number(part.index, part.data.shape))
                for part in array.addressable_shards
            ]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts, dtype=array.dtype)

    def _whole(self, shard_shape: Shape, shards: int) -> tuple[Shape, NamedSharding]:
        """Shards are joined on axis 0. A TPU would pad an axis of their own."""
        assert self.mesh is not None
        spec = PartitionSpec(self.index_axes) if shards > 1 else PartitionSpec()
        return (shards * shard_shape[0], *shard_shape[1:]), NamedSharding(self.mesh, spec)


class AbsentDevices(Devices):
    """Devices to compile for. Their arrays are shapes, with no contents."""

    def make(self, shard_shape: Shape, shards: int, read: ReadShard) -> jax.Array:
        shape, sharding = self._whole(shard_shape, shards)
        return cast(jax.Array, jax.ShapeDtypeStruct(shape, np.uint32, sharding=sharding))


def _shard_number(slices: tuple[slice, ...] | None, shard_shape: Shape) -> int:
    assert slices is not None
    return (slices[0].start or 0) // shard_shape[0]
