"""The shapes in which a trie lies on the devices, with room to grow, and whether another trie fits them."""

import dataclasses
import itertools
import math

from static_dist._index import EDGE_SETS, Coding, Outline, added_dense_levels
from static_dist._trie import HostPart, LinkKinds
from static_dist.sharding._segment_shape import (
    MAX_SHARD_SLOTS,
    SegmentShape,
    check_addressable,
    divide_trie,
    level_kinds,
    read_ahead,
    row_slot_bits,
)

_EXTRA_CHILDREN = 4  # that a short row may gain, beside its share of the headroom
_TOKENS_AN_ADDITION = 16  # on average, where lengths vary


@dataclasses.dataclass(frozen=True)
class TrieShape:
    """Everything about one trie that a compiled program depends on."""

    coding: Coding
    dense_levels: int
    segments: tuple[SegmentShape, ...]
    level_kinds: tuple[LinkKinds, ...]
    bitmaps: int  # the bits of `EDGE_SETS` that each edge has room for
    on_host: tuple[HostPart, ...] = ()  # what `segments` leave out

    @classmethod
    def for_index(
        cls,
        outline: Outline,
        shards: int,
        copy_bytes: int,
        *,
        live: bool = False,
        headroom: float = 0,
        device_bytes: int | None = None,
    ) -> "TrieShape":
        """Holds the trie of `outline`, and others that are larger by the share `headroom`."""
        whole = divide_trie(outline, shards, copy_bytes, live)
        kinds = level_kinds(outline)
        if headroom:
            whole = _down_to_last_level(outline, whole, live)
            kinds = _with_wider_rows(outline, kinds, headroom)

        def with_room(segments: list[SegmentShape]) -> list[SegmentShape]:
            return _with_more_slots(outline, segments, headroom) if headroom else segments

        segments = with_room(whole)
        if device_bytes is not None:
            tops = (
                with_room(_top_levels(outline, whole, count, live)) for count in range(outline.length, -1, -1)
            )
            choices = itertools.chain([segments], tops)
            segments = next(choice for choice in choices if _fits_a_device(choice, device_bytes))
        return cls(
            coding=outline.coding,
            dense_levels=outline.dense_levels,
            segments=tuple(segments),
            level_kinds=kinds,
            bitmaps=whole[0].slot_bits.get(EDGE_SETS, 0),
            on_host=_left_on_host(whole, segments, outline.dense_levels),
        )

    @classmethod
    def for_additions(cls, built: Outline, count: int) -> "TrieShape":
        """Holds the trie of any `count` items, on every device; if their lengths vary, of any that are not long."""
        coding = built.coding
        length = built.length
        dense_levels = added_dense_levels(coding, length)
        outline = dataclasses.replace(built, dense_levels=dense_levels)

        def rows(levels: range, slots: int) -> SegmentShape:
            slot_bits = row_slot_bits(outline, levels.start, live=True)
            return SegmentShape(
                levels=levels, coding=coding, slot_bits=slot_bits, reserved=slots + read_ahead(coding)
            )

        prefixes = [1]  # the most that there can be of each length
        for _ in range(length):
            prefixes.append(min(count, prefixes[-1] * coding.vocab_size))
        tokens = count * length
        if coding.end_token is not None:
            tokens = min(tokens, count * _TOKENS_AN_ADDITION + 2 * length)

        header_slots = coding.header_slots * sum(prefixes[:dense_levels])
        segments = [rows(range(dense_levels), header_slots + sum(prefixes[1 : dense_levels + 1]))]
        if dense_levels < length:
            segments.append(rows(range(dense_levels, length), min(tokens, sum(prefixes[dense_levels + 1 :]))))
        if _may_need_pool(outline):
            pool = SegmentShape.for_pool(coding, levels=range(1, length))
            segments.append(dataclasses.replace(pool, reserved=tokens + read_ahead(coding)))
        check_addressable(segments)
        kinds = tuple(_kinds_up_to(outline, level, widest=coding.mask_slots + 1) for level in range(length))
        return cls(coding, dense_levels, tuple(segments), kinds, bitmaps=segments[0].slot_bits[EDGE_SETS])

    def fit(self, outline: Outline) -> "TrieShape":
        """The same shapes, divided for another trie. A ValueError says what does not fit."""
        self._check_sizes(outline)
        self._check_kinds(outline)
        return dataclasses.replace(self, segments=tuple(_fit_segment(old, outline) for old in self.segments))

    def _check_sizes(self, outline: Outline) -> None:
        sizes = {
            "vocab_size": (self.coding.vocab_size, outline.vocab_size),
            "end_token": (self.coding.end_token, outline.end_token),
            "length": (len(self.level_kinds), outline.length),
            "dense_levels": (self.dense_levels, outline.dense_levels),
        }
        for name, (placed, new) in sizes.items():
            if placed != new:
                raise ValueError(
                    f"the index has {name}={new}, but the constraint was placed for {name}={placed}"
                )
        if outline.bits_per_edge > self.bitmaps:
            raise ValueError(
                f"the index has outgrown the constraint's shapes: it has {len(outline.subsets)} subsets, and there "
                f"is room for {max(0, self.bitmaps - 1)}; place it anew"
            )

    def _check_kinds(self, outline: Outline) -> None:
        for level, (placed, new) in enumerate(zip(self.level_kinds, level_kinds(outline), strict=True)):
            if placed | new != placed:
                raise _outgrown(
                    f"level {level} has {_describe(new)}, and there is room for {_describe(placed)}"
                )


def _fit_segment(placed: SegmentShape, outline: Outline) -> SegmentShape:
    if placed.is_pool:
        part = "its long tails"
        new = SegmentShape.for_pool(outline.coding, placed.levels, outline.pool_tokens, placed.shards)
    else:
        part = f"levels {placed.levels[0]} to {placed.levels[-1]}"
        new = SegmentShape.for_rows(outline, placed.levels, placed.shards)
    if new.capacity > placed.capacity:
        raise _outgrown(
            f"{part} need {new.capacity:,} slots a device, and there is room for {placed.capacity:,}"
        )
    return dataclasses.replace(new, reserved=placed.capacity, slot_bits=placed.slot_bits)


def _top_levels(outline: Outline, segments: list[SegmentShape], count: int, live: bool) -> list[SegmentShape]:
    """`segments`, with only the rows of the first `count` levels."""
    return [
        SegmentShape.for_rows(
            outline, range(each.levels.start, min(each.levels.stop, count)), each.shards, live
        )
        for each in segments
        if not each.is_pool and each.levels.start < count
    ]


def _fits_a_device(segments: list[SegmentShape], device_bytes: int) -> bool:
    is_addressable = all(segment.capacity <= MAX_SHARD_SLOTS for segment in segments)
    return is_addressable and sum(segment.device_bytes() for segment in segments) <= device_bytes


def _left_on_host(
    whole: list[SegmentShape], kept: list[SegmentShape], dense_levels: int
) -> tuple[HostPart, ...]:
    start, stop = (
        max((each.levels.stop for each in side if not each.is_pool), default=0) for side in (kept, whole)
    )
    rows = (range(start, min(stop, dense_levels)), range(max(start, dense_levels), stop))
    parts = [HostPart(levels) for levels in rows if levels]
    if whole[-1].is_pool and not any(each.is_pool for each in kept):
        parts.append(HostPart(whole[-1].levels, is_pool=True))
    return tuple(parts)


def _down_to_last_level(outline: Outline, segments: list[SegmentShape], live: bool) -> list[SegmentShape]:
    """Segments for every level and for the pool, since a larger trie may have rows where this one has none."""
    *extended, deepest = (segment for segment in segments if not segment.is_pool)
    start = deepest.levels.start
    stop = outline.dense_levels if start < outline.dense_levels else outline.length
    extended.append(SegmentShape.for_rows(outline, range(start, stop), deepest.shards, live))
    if stop < outline.length:
        extended.append(SegmentShape.for_rows(outline, range(stop, outline.length), shards=1, live=live))
    if _may_need_pool(outline):
        shards = segments[-1].shards if segments[-1].is_pool else 1
        extended.append(
            SegmentShape.for_pool(outline.coding, range(1, outline.length), outline.pool_tokens, shards)
        )
    return extended


def _with_more_slots(outline: Outline, segments: list[SegmentShape], headroom: float) -> list[SegmentShape]:
    # A small segment gets a share of the whole index's growth, since a few new IDs may multiply it.
    least = math.ceil(headroom * outline.num_items / 100) + outline.vocab_size
    grown = []
    for segment in segments:
        extra = max(least, math.ceil(headroom * segment.capacity))
        grown.append(dataclasses.replace(segment, reserved=segment.capacity + extra))
    return grown


def _with_wider_rows(
    outline: Outline, kinds: tuple[LinkKinds, ...], headroom: float
) -> tuple[LinkKinds, ...]:
    widened = []
    for level, present in enumerate(kinds):
        if present.has_masks:
            widest = outline.coding.mask_slots + 1
        else:
            widest = math.ceil(present.widest_list * (1 + headroom)) + _EXTRA_CHILDREN
        widened.append(_kinds_up_to(outline, level, widest))
    return tuple(widened)


def _kinds_up_to(outline: Outline, level: int, widest: int) -> LinkKinds:
    """Every kind of link that `level` can have, if no row has more than `widest` edges."""
    widest_list = 0 if level < outline.dense_levels else min(widest, outline.coding.mask_slots)
    return LinkKinds(
        widest_list,
        has_masks=widest > widest_list,
        has_tails=level > 0,
        has_pool=level > 0 and _may_need_pool(outline),
    )


def _may_need_pool(outline: Outline) -> bool:
    return outline.coding.kept_tail(outline.length - 1) > outline.coding.tail_capacity


def _describe(kinds: LinkKinds) -> str:
    descriptions = {
        f"rows of {kinds.widest_list} children": kinds.widest_list > 0,
        "wide rows": kinds.has_masks,
        "tails": kinds.has_tails,
        "long tails": kinds.has_pool,
    }
    return " and ".join(description for description, present in descriptions.items() if present)


def _outgrown(cause: str) -> ValueError:
    return ValueError(
        f"the index has outgrown the constraint's shapes: {cause}; place it anew, with more headroom"
    )
