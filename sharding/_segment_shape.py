"""Decides which levels are copied and where the rest are cut. It needs an outline only, not the arrays.

Every shard runs the kernel on every beam, so only bytes need balancing: the sharded levels are cut into equal
ranges of slots. A shard owns the rows that begin in its range, and also holds enough slots to finish the last.
"""

import dataclasses
import itertools

import numpy as np

from static_dist._index import Coding, Outline
from static_dist._trie import Reach, plane_words

COPY_BYTES = 4_000_000
MAX_SHARD_SLOTS = 2**31 - 2**22  # the planes' padding must stay within int32 too


@dataclasses.dataclass(frozen=True)
class Cut:
    """The description of one `Segment`."""

    levels: range
    start: int  # the first slot, counted from the index's first
    slots: int
    overhang: int
    shards: int  # 1 if copied
    tokens: str | None  # the stored array that holds its tokens
    tokens_start: int
    has_links: bool
    room: int = 0  # slots that a device has space for, if more than it needs
    planes: int = 0

    @property
    def owned(self) -> int:
        return -(-self.slots // self.shards)

    @property
    def held(self) -> int:
        return max(self.room, self.owned + self.overhang)

    def range(self, shard: int) -> tuple[int, int]:
        """The slots that a shard holds, counted from `start`."""
        begin = min(shard * self.owned, self.slots)
        return begin, min(begin + self.held, self.slots)

    def shapes(self, coding: Coding) -> dict[str, tuple[int, ...]]:
        """The uint32 arrays on one device."""
        shapes: dict[str, tuple[int, ...]] = {"span": (3,)}
        if self.tokens:
            shapes["words"] = (-(-self.held // coding.per_word),)
        if self.has_links:
            shapes["links"] = (self.held, 2)
        if self.planes:
            shapes["planes"] = (self.planes * plane_words(self.held, coding),)
        return shapes

    def device_bytes(self, coding: Coding) -> int:
        return sum(4 * int(np.prod(shape)) for shape in self.shapes(coding).values())


def cut_index(outline: Outline, shards: int, copy_bytes: int = COPY_BYTES) -> list[Cut]:
    """The top levels are copied while they total at most `copy_bytes`, and so are the bottom ones."""
    levels = [level for level in range(outline.length) if outline.levels[level].slots]
    sizes = np.array([outline.level_bytes(level) for level in levels])
    large = (np.cumsum(sizes) > copy_bytes) & (np.cumsum(sizes[::-1])[::-1] > copy_bytes) & (shards > 1)
    cuts = []
    for (_, sharded), group in itertools.groupby(levels, lambda n: (n < outline.dense_levels, large[n])):
        members = list(group)
        cuts.append(cut_rows(outline, range(members[0], members[-1] + 1), shards if sharded else 1))
    if outline.pool_tokens:
        first = next(level for level, reach in enumerate(reaches(outline)) if reach.pool)
        sharded = outline.pool_tokens * outline.coding.dtype.itemsize > copy_bytes
        cuts.append(cut_pool(outline, range(first, outline.length), shards if sharded else 1))
    return cuts


def cut_rows(outline: Outline, levels: range, shards: int) -> Cut:
    coding, dense, start = (
        outline.coding,
        levels.start < outline.dense_levels,
        outline.slots(range(levels.start)),
    )
    widest = max(outline.levels[level].widest for level in levels) + dense * coding.header_slots
    return Cut(
        levels=levels,
        start=start,
        slots=outline.slots(levels),
        overhang=(widest if shards > 1 else 0) + read_ahead(coding),
        shards=shards,
        tokens=None if dense else "tokens",
        tokens_start=start - outline.dense_slots,
        has_links=True,
    )


def cut_pool(outline: Outline, levels: range, shards: int) -> Cut:
    return Cut(levels, 0, outline.pool_tokens, read_ahead(outline.coding), shards, "pool", 0, False)


def read_ahead(coding: Coding) -> int:
    """Slots that the kernel may read, and ignore, past a row's first."""
    return coding.mask_slots + 2 * coding.per_word


def check_cuts(cuts: list[Cut]) -> None:
    for cut in cuts:
        if cut.held > MAX_SHARD_SLOTS:
            needed = -(-cut.slots // (MAX_SHARD_SLOTS - cut.overhang))
            raise ValueError(
                f"a shard holds at most 2**31 edges, so this index needs {needed} shards or more"
            )


def reaches(outline: Outline) -> tuple[Reach, ...]:
    found = []
    tails = pool = False
    for level in outline.levels:
        found.append(Reach(level.widest_list, level.mask_rows > 0, tails, pool))
        tails, pool = tails or level.tails > 0, pool or level.pool_tokens > 0
    return tuple(found)
