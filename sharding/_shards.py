"""What each shard of each array holds, and how it gets to its devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._base import WORD_BITS
from static_dist._index import EditedTrie, Overlay, Trie
from static_dist.sharding._exchange import Axes
from static_dist.sharding._segment_shape import Cut

_PATCH_BITS = 2**15  # changed in one call, so that one program serves any update
_BLOCK_SLOTS = 2**20


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh, or the default device. Each process touches only its own devices' shards."""

    mesh: Mesh | None
    index_axes: Axes = ()

    def describe(self, shape: tuple[int, ...], shards: int, *_: Any) -> Any:
        """The global array whose shards have `shape`. They are joined on axis 0, which a TPU does not pad."""
        assert self.mesh is not None
        sharding = NamedSharding(self.mesh, PartitionSpec(self.index_axes) if shards > 1 else PartitionSpec())
        return jax.ShapeDtypeStruct((shards * shape[0], *shape[1:]), np.uint32, sharding=sharding)

    def make(self, shape: tuple[int, ...], shards: int, fill: Callable[[int], np.ndarray]) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(fill(0))
        whole = self.describe(shape, shards)
        holders = collections.defaultdict(list)
        for device, (rows, *_) in whole.sharding.addressable_devices_indices_map(whole.shape).items():
            holders[(rows.start or 0) // shape[0]].append(device)
        parts = []
        for shard, devices in holders.items():  # the host holds one shard at a time
            parts += jax.block_until_ready(jax.device_put([fill(shard)] * len(devices), devices))
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts, dtype=whole.dtype)

    def put(self, array: np.ndarray) -> jax.Array:
        if self.mesh is None:
            return jax.device_put(array)
        return jax.make_array_from_callback(
            array.shape, NamedSharding(self.mesh, PartitionSpec()), array.__getitem__
        )

    def change(self, array: jax.Array, function: Callable[[jax.Array, int], jax.Array]) -> jax.Array:
        """The array of `function(part, shard)` for each device's part."""
        if self.mesh is None:
            return function(array, 0)
        with jax.set_mesh(None):
            parts = [
                function(s.data, (s.index[0].start or 0) // len(s.data)) for s in array.addressable_shards
            ]
        return jax.make_array_from_single_device_arrays(array.shape, array.sharding, parts, dtype=array.dtype)


def read_shard(trie: Trie | None, cut: Cut, name: str, shape: tuple[int, ...], shard: int) -> np.ndarray:
    padded = np.zeros(shape, np.uint32)
    if trie is None:
        return padded
    begin, end = cut.range(shard)
    if name == "span":
        high, low = divmod(trie.outline.origin + cut.start + begin, 2**32)
        return np.array([low, high, min(cut.owned, cut.slots - begin)], np.uint32)
    if name == "planes":
        _fill_planes(padded.reshape(cut.planes, -1).view(np.uint8), trie, cut.start + begin, cut.start + end)
        return padded
    source, start = (cut.tokens, cut.tokens_start) if name == "words" else ("links", cut.start)
    assert source is not None
    entries = trie.arrays[source][start + begin : start + end]
    padded.reshape(-1).view(entries.dtype)[: len(entries)] = entries
    return padded


def _fill_planes(planes: np.ndarray, trie: Trie, begin: int, end: int) -> None:
    if "edge_sets" not in trie.arrays:
        planes[0] = 0xFF
        return
    for start in range(begin, end, _BLOCK_SLOTS):
        words = trie.arrays["edge_sets"][start : min(end, start + _BLOCK_SLOTS)]
        for number, plane in enumerate(planes[: trie.outline.bits_per_edge, (start - begin) // 8 :]):
            packed = np.packbits(words & 1 << number != 0, bitorder="little")
            plane[: len(packed)] = packed


def patch_planes(
    devices: Devices, planes: jax.Array, cut: Cut, shown: Overlay, edited: EditedTrie
) -> jax.Array:
    """A copy of `planes`, which show the edits `shown`, that shows those of `edited` instead."""
    slots = shown.updated(edited.edges.keys, edited.edges.words).keys
    built = edited.trie.sets("edge_sets", slots)
    old, new = shown.over(slots, built), edited.edges.over(slots, built)
    slots, old, new = (array[old != new] for array in (slots - cut.start, old, new))

    def patched(part: jax.Array, shard: int) -> jax.Array:
        begin, end = cut.range(shard)
        edges, numbers = np.nonzero(
            (old ^ new)[:, None] >> np.arange(cut.planes) & ((slots >= begin) & (slots < end))[:, None]
        )
        word, bit = np.divmod(slots[edges] - begin, WORD_BITS)
        # Setting a clear bit adds it and clearing a set one subtracts it, so changes to one word add up.
        changes = np.stack(
            [numbers * (len(part) // cut.planes) + word, (2 * (new[edges] >> numbers & 1) - 1) << bit]
        )
        changes = np.pad(changes.astype(np.uint32), ((0, 0), (0, _PATCH_BITS - len(edges) % _PATCH_BITS)))
        part = jnp.copy(part)
        for places, amounts in zip(*changes.reshape(2, -1, _PATCH_BITS), strict=True):
            part = _added(part, places.view(np.int32), amounts)
        return part

    return devices.change(planes, patched)


@functools.partial(jax.jit, donate_argnums=0)
def _added(array: jax.Array, places: jax.Array, amounts: jax.Array) -> jax.Array:
    return array.at[places].add(amounts, mode="promise_in_bounds")
