"""Sends an index to the devices, in shapes that stay the same for every index that replaces it."""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from static_dist._base import Layout
from static_dist._index import Contents, EditedTrie, Index, Trie
from static_dist._rules import PreparedRules, RuleKinds, closed_tables, lowered_tables
from static_dist._trie import (
    DeferredFilters,
    DeviceIndex,
    DeviceTrie,
    HostRows,
    LoweredEdges,
    RequestFilters,
    Segment,
    host_segments,
)
from static_dist.sharding import _shards
from static_dist.sharding._rule_tables import Division, RuleTables, Tables, divided
from static_dist.sharding._segment_shape import OWNED_SHAPE, SegmentShape
from static_dist.sharding._shards import Devices
from static_dist.sharding._trie_shape import TrieShape

_TINY_BYTES = 1024
_TINY_ARRAYS = 256
_MAKE_ROOM = "nothing was changed. Swap in a compacted index, or place this one with more spare"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Placement:
    layout: Layout
    devices: Devices
    built_shape: TrieShape
    added_shape: TrieShape | None = None
    spare: int | None = None  # None if the constraint is not live
    rule_bytes: int | None = None  # None for the default
    _divisions: weakref.WeakKeyDictionary[Contents, Division] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, repr=False, compare=False
    )

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled copy has the same settings, and empty caches."""
        fields = [field.name for field in dataclasses.fields(self) if field.compare]
        return functools.partial(Placement, **{name: getattr(self, name) for name in fields}), ()

    @functools.cached_property
    def rule_tables(self) -> RuleTables:
        """They serve every index that is sent, since a rule's key says for which it is."""
        shapes = [self.built_shape, *([self.added_shape] if self.added_shape else [])]
        return RuleTables(self.devices, shapes, self.rule_bytes)

    def put(self, array: np.ndarray) -> jax.Array:
        return self.devices.put(array)

    def send(self, index: Index, replacing: tuple[Index, DeviceIndex] | None = None) -> DeviceIndex:
        """Puts `index` on the devices. What it shares with the index that it is `replacing` is not sent again."""
        contents = check_index(index).contents
        self._check_pending(contents)
        shape = self.built_shape.fit(contents.outline)

        if replacing is not None and replacing[0].contents.built.trie is contents.built.trie:
            old_index, old_on_devices = replacing
            applied = old_index.contents.built
            built = old_on_devices._built
        else:
            applied = EditedTrie(contents.built.trie)
            built = self.send_trie(shape, contents.built.trie)
        built = dataclasses.replace(
            built, on_host=host_segments(shape.on_host, HostRows(contents.built), self.put)
        )
        if self.spare is None:
            return DeviceIndex((built,), RequestFilters())

        # This runs even for a new trie with no edits, so that the first update compiles nothing.
        tries = [built if applied is contents.built else self._patched(built, shape, applied, contents.built)]
        if replacing is not None and replacing[0].contents.added is contents.added:
            tries += replacing[1]._tries[1:]
        elif self.added_shape is not None:
            added = contents.tries[1].trie if contents.added else None
            tries.append(self.send_trie(self._fit_additions(self.added_shape, contents), added))
        not_removed = self.put(np.zeros((), np.int32))  # an edge's bit 0 says that some item lies below it
        return DeviceIndex(tuple(tries), RequestFilters(subset_bits=not_removed))

    def send_rules(
        self, index: Index, on_devices: DeviceIndex, requests: Sequence[PreparedRules], kinds: RuleKinds
    ) -> DeviceIndex:
        """`on_devices`, which holds `index` and has no rules, with those of one batch.

        `kinds` come from `RuleKinds.for_batch`, and decide the compiled program. `RequestFilters` describes the arrays.
        """
        contents = index.contents
        rules = [request.values for request in requests]
        arrays: dict[str, Any] = {}
        filter_tables: Tables = {}
        boost_tables: Tables = {}
        if kinds.subsets and self.built_shape.bitmaps > 0:
            arrays["subset_bits"] = np.array([request.subset_bit for request in requests], np.int32)
        if kinds.filters:
            arrays["filter_slots"], filter_tables = self.rule_tables.filters.holding(
                rules, self._division(contents)
            )
        if kinds.boosts:
            boosted = [request.values if request.kinds.boosts else () for request in requests]
            arrays["boost_slots"], boost_tables = self.rule_tables.boosts.holding(
                boosted, self._division(contents)
            )
            arrays["root_boosts"] = np.stack(
                [each.root_boosts(contents, len(on_devices._tries)) for each in requests]
            )
        lowered = None
        if kinds.exclude and (size := kinds.max_exclude):
            words = contents.outline.coding.mask_words
            arrays["closed_rows"], arrays["closed_edges"] = closed_tables(
                [each.closed for each in requests], size, words
            )
            if kinds.boosts:
                tables = lowered_tables(
                    [each.lowered for each in requests], size * self.rule_tables.capacity.row_levels
                )
                lowered = LoweredEdges(*map(self.put, tables))

        tries = []
        for number, trie in enumerate(on_devices._tries):
            segments = tuple(
                dataclasses.replace(
                    segment,
                    filters=filter_tables.get((number, place)),
                    boosts=boost_tables.get((number, place)),
                )
                for place, segment in enumerate(trie.segments)
            )
            tries.append(dataclasses.replace(trie, segments=segments))
        if kinds.filters and self.built_shape.on_host:
            rows = HostRows(
                contents.built,
                {
                    slot: rule[0].edge_bits
                    for slot, rule in zip(arrays["filter_slots"], rules, strict=True)
                    if rule
                },
                {
                    slot: rule[0].edge_boosts
                    for slot, rule in zip(arrays.get("boost_slots", ()), rules, strict=False)
                    if rule and rule[0].edge_boosts is not None
                },
            )
            tries[0] = dataclasses.replace(
                tries[0], on_host=host_segments(self.built_shape.on_host, rows, self.put)
            )
        sent: dict[str, Any] = {name: self._put_again(array) for name, array in arrays.items()}
        if kinds.deferred:
            sent["deferred"] = DeferredFilters.of(requests, self._put_again)
        return DeviceIndex(tuple(tries), dataclasses.replace(on_devices._filters, lowered=lowered, **sent))

    def _put_again(self, array: np.ndarray) -> jax.Array:
        """`put`, which keeps the latest tiny arrays: batches repeat them, and each transfer has a fixed cost."""
        if array.nbytes > _TINY_BYTES:
            return self.put(array)
        return self._put_tiny(array.tobytes(), array.dtype, array.shape)

    @functools.cached_property
    def _put_tiny(self) -> Callable[[bytes, np.dtype, tuple[int, ...]], jax.Array]:
        devices = self.devices

        @functools.lru_cache(_TINY_ARRAYS)
        def put(data: bytes, dtype: np.dtype, shape: tuple[int, ...]) -> jax.Array:
            with jax.ensure_compile_time_eval():  # a tracer must not be kept
                return devices.put(np.frombuffer(data, dtype).reshape(shape))

        return put

    def send_trie(self, shape: TrieShape, trie: Trie | None) -> DeviceTrie:
        """Without a trie, the result allows nothing."""
        segments = tuple(self._send_segment(segment, trie) for segment in shape.segments)
        root = np.array([trie.outline.root if trie else 0], np.uint64).view(np.uint32)
        return DeviceTrie(
            root=self.devices.make(root.shape, shards=1, read=lambda shard: root),
            segments=segments,
            level_kinds=shape.level_kinds,
            coding=shape.coding,
            layout=self.layout,
            dense_levels=shape.dense_levels,
        )

    def _send_segment(self, segment: SegmentShape, trie: Trie | None) -> Segment:
        arrays = OrderedDict()
        for array in segment.slot_bits:
            read = functools.partial(_shards.read_shard, trie, segment, array)
            arrays[array.name] = self.devices.make(segment.array_shape(array), segment.shards, read)
        read = functools.partial(_shards.read_owned, trie, segment)
        owned = self.devices.make(OWNED_SHAPE, segment.shards, read)
        return Segment(owned, arrays, levels=segment.levels, sharded=segment.shards > 1)

    def _division(self, contents: Contents) -> Division:
        """Which edges of `contents` each shard holds."""
        if contents not in self._divisions:
            added = [self._fit_additions(self.added_shape, contents)] if self.added_shape else []
            self._divisions[contents] = divided([self.built_shape.fit(contents.outline), *added])
        return self._divisions[contents]

    def _fit_additions(self, shape: TrieShape, contents: Contents) -> TrieShape:
        if not contents.added:
            return shape
        outline = contents.tries[1].trie.outline
        try:
            return shape.fit(outline)
        except ValueError:
            raise ValueError(
                f"the pending additions are too long for spare={self.spare}; {_MAKE_ROOM}"
            ) from None

    def _patched(
        self, trie: DeviceTrie, shape: TrieShape, applied: EditedTrie, edited: EditedTrie
    ) -> DeviceTrie:
        """`trie`, which has the edits of `applied`, with those of `edited` instead."""
        segments = []
        for segment, segment_shape in zip(trie.segments, shape.segments, strict=True):
            arrays = segment.arrays.copy()
            for array in (array for array in segment_shape.slot_bits if array.reduction):
                arrays[array.name] = _shards.patch_bitmaps(
                    segment[array],
                    devices=self.devices,
                    segment=segment_shape,
                    array=array,
                    applied=applied,
                    edited=edited,
                )
            segments.append(dataclasses.replace(segment, arrays=arrays))
        return dataclasses.replace(trie, segments=tuple(segments))

    def _check_pending(self, contents: Contents) -> None:
        if self.spare is None and contents.pending:
            raise ValueError("the constraint cannot take pending changes: place the index with spare=")
        if contents.num_added > (self.spare or 0):
            raise ValueError(
                f"{contents.num_added:,} additions would be pending, and the constraint has spare={self.spare}; "
                f"{_MAKE_ROOM}"
            )


def check_index(index: object) -> Index:
    if not isinstance(index, Index):
        raise ValueError(f"index must come from build_index or load_index, not be {type(index).__name__}")
    return index
