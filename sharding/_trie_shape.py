"""The shapes in which an index lies on the devices, and whether another index fits them."""

import dataclasses
import itertools
import math

from static_dist._index import Coding, Outline, added_dense_levels
from static_dist._trie import Reach
from static_dist.sharding import _segment_shape as _cuts
from static_dist.sharding._segment_shape import Cut

_SPARE_WIDTH = 4  # children that a short row may gain, beside its share of the headroom
_SPARE_TOKENS = 16  # for each addition, on average, where lengths vary


@dataclasses.dataclass(frozen=True)
class Frame:
    """Everything about one trie that a compiled program depends on."""

    coding: Coding
    dense_levels: int
    cuts: tuple[Cut, ...]
    reach: tuple[Reach, ...]

    @classmethod
    def around(
        cls, outline: Outline, shards: int, copy_bytes: int, planes: int, headroom: float = 0
    ) -> "Frame":
        cuts, reach = _cuts.cut_index(outline, shards, copy_bytes), _cuts.reaches(outline)
        if headroom:
            cuts, reach = _with_headroom(outline, cuts, reach, headroom)
        cuts = [dataclasses.replace(cut, room=cut.held, planes=planes * cut.has_links) for cut in cuts]
        _cuts.check_cuts(cuts)
        return cls(outline.coding, outline.dense_levels, tuple(cuts), reach)

    @classmethod
    def for_additions(cls, coding: Coding, length: int, count: int, planes: int) -> "Frame":
        """Holds the trie of any `count` items, on every device; if their lengths vary, of any that are not long."""
        dense_levels, spare = added_dense_levels(coding, length), _cuts.read_ahead(coding)
        prefixes = list(
            itertools.accumulate([1, *[coding.vocab_size] * length], lambda a, b: min(count, a * b))
        )
        headers = coding.header_slots * sum(prefixes[:dense_levels])
        room = headers + sum(prefixes[1 : dense_levels + 1]) + spare
        cuts = [Cut(range(dense_levels), 0, 0, spare, 1, None, 0, True, room, planes)]
        tokens = count * length
        if coding.end_token is not None:
            tokens = min(tokens, count * _SPARE_TOKENS + 2 * length)
        if dense_levels < length:
            room = min(tokens, sum(prefixes[dense_levels + 1 :])) + spare
            cuts.append(Cut(range(dense_levels, length), 0, 0, spare, 1, "tokens", 0, True, room, planes))
        if pool := _may_pool(coding, length):
            cuts.append(Cut(range(1, length), 0, 0, spare, 1, "pool", 0, False, tokens + spare))
        _cuts.check_cuts(cuts)
        widths = [0 if level < dense_levels else coding.mask_slots for level in range(length)]
        reach = tuple(Reach(width, True, level > 0, pool and level > 0) for level, width in enumerate(widths))
        return cls(coding, dense_levels, tuple(cuts), reach)

    def fit(self, outline: Outline) -> list[Cut]:
        """Where another index is cut to lie in these shapes."""
        same = {
            "vocab_size": (self.coding.vocab_size, outline.vocab_size),
            "end_token": (self.coding.end_token, outline.end_token),
            "length": (len(self.reach), outline.length),
            "dense_levels": (self.dense_levels, outline.dense_levels),
        }
        for name, (placed, new) in same.items():
            if placed != new:
                raise ValueError(
                    f"the index has {name}={new}, but the constraint was placed for {name}={placed}"
                )
        if outline.bits_per_edge > (planes := self.cuts[0].planes):
            raise _outgrown(
                f"it has {len(outline.subsets)} subsets, and there is room for {max(0, planes - 1)}"
            )
        for level, (placed_reach, reach) in enumerate(zip(self.reach, _cuts.reaches(outline), strict=True)):
            if placed_reach | reach != placed_reach:
                raise _outgrown(
                    f"level {level} has {_describe(reach)}, and there is room for {_describe(placed_reach)}"
                )
        cuts = []
        for old in self.cuts:
            cut = (
                _cuts.cut_rows(outline, old.levels, old.shards)
                if old.has_links
                else _cuts.cut_pool(outline, old.levels, old.shards)
            )
            if cut.held > old.room:
                part = f"levels {old.levels[0]} to {old.levels[-1]}" if old.has_links else "its long tails"
                raise _outgrown(
                    f"{part} need {cut.held:,} slots a device, and there is room for {old.room:,}"
                )
            cuts.append(dataclasses.replace(cut, room=old.room, planes=old.planes))
        return cuts


def _with_headroom(
    outline: Outline, cuts: list[Cut], reach: tuple[Reach, ...], headroom: float
) -> tuple[list[Cut], tuple[Reach, ...]]:
    """More slots, wider rows, and rows and tails at levels that have none yet."""
    coding, length = outline.coding, outline.length
    rows = [cut for cut in cuts if cut.has_links]
    last = rows.pop()
    rows.append(
        _cuts.cut_rows(
            outline, range(last.levels.start, length if last.tokens else outline.dense_levels), last.shards
        )
    )
    if rows[-1].levels.stop < length:
        rows.append(_cuts.cut_rows(outline, range(rows[-1].levels.stop, length), 1))
    if pool := _may_pool(coding, length):
        rows.append(_cuts.cut_pool(outline, range(1, length), 1 if cuts[-1].has_links else cuts[-1].shards))
    # A small segment gets a share of the whole index's growth, since a few new IDs may multiply it.
    least = math.ceil(headroom * outline.num_items / 100) + coding.vocab_size
    grown = [
        dataclasses.replace(cut, room=cut.held + max(least, math.ceil(headroom * cut.held))) for cut in rows
    ]
    widened = []
    for level, old in enumerate(reach):
        width = (
            coding.mask_slots + 1 if old.masks else math.ceil(old.list_width * (1 + headroom)) + _SPARE_WIDTH
        )
        listed = 0 if level < outline.dense_levels else min(width, coding.mask_slots)
        widened.append(
            Reach(listed, width > listed or level < outline.dense_levels, level > 0, pool and level > 0)
        )
    return grown, tuple(widened)


def _may_pool(coding: Coding, length: int) -> bool:
    return coding.kept_tail(length - 1) > coding.tail_capacity


def _describe(reach: Reach) -> str:
    kinds = {
        f"rows of {reach.list_width} children": reach.list_width,
        "wide rows": reach.masks,
        "tails": reach.tails,
        "long tails": reach.pool,
    }
    return " and ".join(kind for kind, present in kinds.items() if present)


def _outgrown(cause: str) -> ValueError:
    return ValueError(
        f"the index has outgrown the constraint's shapes: {cause}; place it anew, with more headroom"
    )
