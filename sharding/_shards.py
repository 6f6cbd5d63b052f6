"""Arrays on a mesh: what each shard holds, in its `Packing`, and how an update changes it on the devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._base import WORD_BITS
from static_dist._index import EDGE_SETS, EdgeArray, EditedTrie, Packing, Trie
from static_dist.sharding._exchange import Axes
from static_dist.sharding._segment_shape import OWNED_SHAPE, SegmentShape

Shape = tuple[int, ...]
ReadShard = Callable[[int], np.ndarray]  # from a shard's number to its contents
_BLOCK_SLOTS = 2**20  # turned into bitmaps at a time
_BITS_A_PATCH = 2**15  # fixed, so that one compiled program serves any update


@dataclasses.dataclass(frozen=True)
class Devices:
    """Makes arrays on a mesh, or on the default device. Each process touches only its own devices' shards."""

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


def read_owned(trie: Trie | None, segment: SegmentShape, shard: int) -> np.ndarray:
    """One shard's `Segment.owned`. Without a trie, it owns nothing."""
    if trie is None:
        return np.zeros(OWNED_SHAPE, np.uint32)
    begin = segment.held_slots(shard).start
    high, low = divmod(trie.outline.origin + segment.start + begin, 2**WORD_BITS)
    return np.array([low, high, min(segment.owned_slots, segment.slots - begin)], np.uint32)


def read_shard(trie: Trie | None, segment: SegmentShape, array: EdgeArray, shard: int) -> np.ndarray:
    """One shard of `array`, padded with zeros to the segment's capacity."""
    words = np.zeros(segment.array_shape(array), np.uint32)
    if trie is None:
        return words
    held = segment.held_slots(shard)
    begin = segment.start + held.start
    end = segment.start + held.stop
    if array.packing is Packing.BITMAPS:
        _fill_bitmaps(words.reshape(segment.slot_bits[array], -1).view(np.uint8), trie, array, begin, end)
    else:
        entries = trie.arrays["pool"][begin:end] if segment.is_pool else trie.edge_range(array, begin, end)
        words.reshape(-1).view(entries.dtype)[: len(entries)] = entries
    return words


def _fill_bitmaps(bitmaps: np.ndarray, trie: Trie, array: EdgeArray, begin: int, end: int) -> None:
    """Row n of `bitmaps`, uint8 [bitmaps, bytes], gets bit n of each entry."""
    for start in range(begin, end, _BLOCK_SLOTS):
        entries = trie.edge_range(array, start, min(end, start + _BLOCK_SLOTS))
        first_byte = (start - begin) // 8
        for bit in range(min(len(bitmaps), 8 * entries.itemsize)):
            packed = np.packbits(entries & (1 << bit) != 0, bitorder="little")
            bitmaps[bit, first_byte : first_byte + len(packed)] = packed


def patch_bitmaps(
    bitmaps: jax.Array,
    *,
    devices: Devices,
    segment: SegmentShape,
    array: EdgeArray,
    applied: EditedTrie,
    edited: EditedTrie,
) -> jax.Array:
    """A copy of `bitmaps`, which have the edits of `applied`, that has those of `edited` instead."""
    assert array is EDGE_SETS
    slots = edited.edges_edited_since(applied)
    new = edited.edge_sets(slots)
    differences = applied.edge_sets(slots) ^ new
    count = segment.slot_bits[array]

    def patched(part: jax.Array, shard: int) -> jax.Array:
        held = segment.held_slots(shard)
        places = slots - segment.start - held.start
        changed = np.flatnonzero((differences != 0) & (places >= 0) & (places < len(held)))
        which, bitmap_numbers = np.nonzero(differences[changed, None] >> np.arange(count) & 1)
        edges = changed[which]
        words, bits = np.divmod(places[edges], WORD_BITS)
        # Setting a clear bit adds it and clearing a set one subtracts it, so the changes to one word add up.
        is_set = new[edges] >> bitmap_numbers & 1 == 1
        amounts = np.where(is_set, 1, -1) << bits
        return plus(part, bitmap_numbers * (len(part) // count) + words, amounts)

    return devices.map_shards(patched, bitmaps)


def plus(array: jax.Array, places: np.ndarray, amounts: np.ndarray) -> jax.Array:
    """A copy of `array`, with `amounts` added at `places`. It makes one call even for none, to compile it."""
    padding = (0, _BITS_A_PATCH - len(places) % _BITS_A_PATCH)
    places = np.pad(places.astype(np.int32), padding)
    amounts = np.pad(amounts.astype(np.uint32), padding)
    array = jnp.copy(array)
    for start in range(0, len(places), _BITS_A_PATCH):
        patch = slice(start, start + _BITS_A_PATCH)
        array = _add_in_place(array, places[patch], amounts[patch])
    return array


@functools.partial(jax.jit, donate_argnums=0)
def _add_in_place(array: jax.Array, places: jax.Array, amounts: jax.Array) -> jax.Array:
    return array.at[places].add(amounts, mode="promise_in_bounds")
