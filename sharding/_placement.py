"""Sends an index to the devices, in shapes that stay the same for every index that replaces it."""

import dataclasses
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence

import jax
import numpy as np

from static_dist._base import Layout
from static_dist._index import Contents, EditedTrie, Index, Trie
from static_dist._trie import (
    BatchRules,
    DeviceIndex,
    DeviceTrie,
    HostRows,
    RequestFilters,
    RuleCapacity,
    RuleValues,
    Segment,
    host_segments,
)
from static_dist.sharding import _shards
from static_dist.sharding._rule_tables import RuleTables, Tables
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
    _fitted_shapes: weakref.WeakKeyDictionary[Contents, list[TrieShape]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, repr=False, compare=False
    )

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled copy has the same settings, and empty caches."""
        fields = [field.name for field in dataclasses.fields(self) if field.compare]
        return functools.partial(Placement, **{name: getattr(self, name) for name in fields}), ()

    @property
    def rule_capacity(self) -> RuleCapacity:
        return self._rule_tables.capacity

    @functools.cached_property
    def _rule_tables(self) -> RuleTables:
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

        # This runs even with no edits, so that the first update compiles nothing.
        tries = [self._patched(built, shape, applied, contents.built)]
        if self.added_shape is not None:
            added = contents.tries[1].trie if contents.added else None
            tries.append(self.send_trie(self._fit_additions(self.added_shape, contents), added))
        not_removed = self.put(np.zeros((), np.int32))  # an edge's bit 0 says that some item lies below it
        return DeviceIndex(tuple(tries), RequestFilters(subset_bits=not_removed))

    def send_rules(self, index: Index, on_devices: DeviceIndex, rules: BatchRules) -> DeviceIndex:
        """`on_devices`, which holds `index` and has no rules, with those of one batch."""
        contents = index.contents
        shapes = self._fitted(contents) if rules.filters or rules.boosts else []
        filter_slots = None
        boost_slots = None
        root_boosts = None
        filter_tables: Tables = {}
        boost_tables: Tables = {}
        if rules.filters is not None:
            filter_slots, filter_tables = self._rule_tables.filters.holding(rules.filters, shapes)
        if rules.boosts is not None:
            boost_slots, boost_tables = self._rule_tables.boosts.holding(rules.boosts, shapes)
            root_boosts = rules.root_boosts(contents, len(shapes))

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
        if shapes and self.built_shape.on_host:
            rows = HostRows(
                contents.built, _by_slot(rules.filters, filter_slots), _by_slot(rules.boosts, boost_slots)
            )
            tries[0] = dataclasses.replace(
                tries[0], on_host=host_segments(self.built_shape.on_host, rows, self.put)
            )

        names_subsets = self.built_shape.bitmaps > 0 and rules.subset_bits is not None
        arrays = {
            "subset_bits": rules.subset_bits if names_subsets else None,
            "filter_slots": filter_slots,
            "closed_rows": rules.closed_rows,
            "closed_edges": rules.closed_edges,
            "boost_slots": boost_slots,
            "root_boosts": root_boosts,
        }
        filters = dataclasses.replace(
            on_devices._filters,
            lowered=None if rules.lowered is None else rules.lowered.sent(self.put),
            **{name: self._put_again(array) for name, array in arrays.items() if array is not None},
        )
        return DeviceIndex(tuple(tries), filters)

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

    def _fitted(self, contents: Contents) -> list[TrieShape]:
        """The shape of each trie on the devices, divided for `contents`."""
        if contents not in self._fitted_shapes:
            added = [self._fit_additions(self.added_shape, contents)] if self.added_shape else []
            self._fitted_shapes[contents] = [self.built_shape.fit(contents.outline), *added]
        return self._fitted_shapes[contents]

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
                    applied=applied.edge_edits(array),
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


def _by_slot(rules: Sequence[RuleValues | None] | None, slots: np.ndarray | None) -> dict[int, np.ndarray]:
    """The values that a batch's rules give the built trie."""
    if rules is None or slots is None:
        return {}
    return {
        slot: rule[0].values for slot, rule in zip(slots.tolist(), rules, strict=True) if rule is not None
    }


def check_index(index: object) -> Index:
    if not isinstance(index, Index):
        raise ValueError(f"index must come from build_index or load_index, not be {type(index).__name__}")
    return index
