"""Divides a trie into segments, each copied to every device or split into shards. It needs sizes, not arrays.

Every shard runs the kernel on every beam, so only bytes need balancing: a sharded segment is split into equal
ranges of slots. A shard *owns* the rows that begin in its range, and also *holds* enough slots to finish the last.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from static_dist._base import WORD_BITS
from static_dist._index import DEVICE_ARRAYS, EDGE_SETS, LINKS, TOKENS, Coding, EdgeArray, Outline, Packing
from static_dist._trie import LinkKinds, bitmap_words

COPY_BYTES = 4_000_000
MAX_SHARD_SLOTS = 2**31 - 2**22  # the bitmaps' padding must stay within int32 too
WORD_BYTES = WORD_BITS // 8
OWNED_SHAPE = (3,)  # of `Segment.owned`


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentShape:
    """The description of one `Segment`."""

    levels: range
    coding: Coding
    slot_bits: Mapping[EdgeArray, int]  # the arrays that it has, and the bits that a slot takes in each
    start: int = 0  # its first slot, counted from the trie's first
    slots: int = 0
    shards: int = 1  # 1 if it is copied
    overlap: int = 0  # slots that a shard holds beyond those that it owns
    reserved: int = 0  # slots that a device has space for, if that is more than it needs

    @classmethod
    def for_rows(cls, outline: Outline, levels: range, shards: int, live: bool = False) -> "SegmentShape":
        """`levels` are all dense, or none of them is."""
        coding = outline.coding
        widest_row = max(outline.levels[level].widest for level in levels)
        if levels.start < outline.dense_levels:
            widest_row += coding.header_slots
        return cls(
            levels=levels,
            coding=coding,
            slot_bits=row_slot_bits(outline, levels.start, live),
            start=outline.slots(range(levels.start)),
            slots=outline.slots(levels),
            shards=shards,
            overlap=(widest_row if shards > 1 else 0) + read_ahead(coding),
        )

    @classmethod
    def for_pool(cls, coding: Coding, levels: range, tokens: int = 0, shards: int = 1) -> "SegmentShape":
        return cls(
            levels=levels,
            coding=coding,
            slot_bits={TOKENS: 8 * coding.dtype.itemsize},
            slots=tokens,
            shards=shards,
            overlap=read_ahead(coding),
        )

    @property
    def is_pool(self) -> bool:
        return LINKS not in self.slot_bits

    @property
    def owned_slots(self) -> int:
        return -(-self.slots // self.shards)

    @property
    def capacity(self) -> int:
        """The slots in one device's arrays."""
        return max(self.reserved, self.owned_slots + self.overlap)

    def held_slots(self, shard: int) -> range:
        """Counted from `start`."""
        begin = min(shard * self.owned_slots, self.slots)
        return range(begin, min(begin + self.capacity, self.slots))

    def array_shape(self, array: EdgeArray) -> tuple[int, ...]:
        """The uint32 words of `array` on one device."""
        bits = self.slot_bits[array]
        shapes = {
            Packing.PACKED: (-(-self.capacity * bits // WORD_BITS),),
            Packing.WORDS: (self.capacity, bits // WORD_BITS),
            Packing.BITMAPS: (bits * bitmap_words(self.capacity, self.coding),),
        }
        return shapes[array.packing]

    def device_bytes(self) -> int:
        shapes = [OWNED_SHAPE, *map(self.array_shape, self.slot_bits)]
        return WORD_BYTES * sum(map(math.prod, shapes))


def row_slot_bits(outline: Outline, level: int, live: bool) -> dict[EdgeArray, int]:
    """The arrays that the rows of `level` have on the devices, and the bits that a slot takes in each."""
    bits = {array: array.device_bits(outline, level) for array in DEVICE_ARRAYS}
    if live:  # even without subsets, one bitmap says which edges still have an item below them
        bits[EDGE_SETS] = max(1, bits[EDGE_SETS])
    return {array: count for array, count in bits.items() if count}


def read_ahead(coding: Coding) -> int:
    """Slots that the kernel may read, and ignore, past a row's first."""
    return coding.mask_slots + 2 * coding.per_word


def divide_trie(
    outline: Outline, shards: int, copy_bytes: int = COPY_BYTES, live: bool = False
) -> list[SegmentShape]:
    """The top levels are copied while they total at most `copy_bytes`, and so are the bottom ones."""
    levels = [level for level in range(outline.length) if outline.levels[level].slots]
    sizes = np.array([outline.level_bytes(level) for level in levels])
    bytes_from_top = np.cumsum(sizes)
    bytes_from_bottom = np.cumsum(sizes[::-1])[::-1]
    level_shards = np.where(np.minimum(bytes_from_top, bytes_from_bottom) > copy_bytes, shards, 1).tolist()

    def treatment(level: int) -> tuple[bool, int]:
        return level < outline.dense_levels, level_shards[level]

    segments = []
    for (_, segment_shards), group in itertools.groupby(levels, treatment):
        members = list(group)
        segments.append(
            SegmentShape.for_rows(outline, range(members[0], members[-1] + 1), segment_shards, live)
        )
    if outline.pool_tokens:
        first = next(level for level, kinds in enumerate(level_kinds(outline)) if kinds.has_pool)
        is_large = outline.pool_tokens * outline.coding.dtype.itemsize > copy_bytes
        pool = SegmentShape.for_pool(
            outline.coding,
            range(first, outline.length),
            outline.pool_tokens,
            shards=shards if is_large else 1,
        )
        segments.append(pool)
    return segments


def check_addressable(segments: Iterable[SegmentShape]) -> None:
    """A device numbers its slots with int32."""
    too_large = [segment for segment in segments if segment.capacity > MAX_SHARD_SLOTS]
    if too_large:
        needed = max(-(-segment.slots // (MAX_SHARD_SLOTS - segment.overlap)) for segment in too_large)
        raise ValueError(f"a shard holds at most 2**31 edges, so this index needs {needed} shards or more")


def level_kinds(outline: Outline) -> tuple[LinkKinds, ...]:
    """At each level a beam is on one of its rows, or on a tail that began above it."""
    kinds = []
    has_tails = False
    has_pool = False
    for level in outline.levels:
        kinds.append(
            LinkKinds(
                level.widest_list, has_masks=level.mask_rows > 0, has_tails=has_tails, has_pool=has_pool
            )
        )
        has_tails |= level.tails > 0
        has_pool |= level.pool_tokens > 0
    return tuple(kinds)
