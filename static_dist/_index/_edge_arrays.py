"""The table of the arrays that have one entry for each edge of the trie.

Building, storing, sizes, updates, sharding and planning all follow from `EDGE_ARRAYS`. To give each edge the
largest boost below it, say, add a row whose `Reduction` combines the items' boosts with `np.maximum`.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Chunk, sets_dtype

if TYPE_CHECKING:
    from static_dist._index._format import Outline


class Packing(enum.Enum):
    """How an array lies on the devices, which hold only uint32 words."""

    HOST_ONLY = enum.auto()
    PACKED = enum.auto()  # [words]: the entries end to end, one or more to a word
    WORDS = enum.auto()  # [slots, words]: each entry fills whole words, the low one first
    BITMAPS = enum.auto()  # for each bit in use, a bitmap with that bit of every entry


@dataclasses.dataclass(frozen=True)
class Reduction:
    """How an edge's entry follows from the values of the items below it."""

    item_array: str  # the stored array of those values, in ID order
    values_of: Callable[[Chunk], np.ndarray | None]  # those values for some rows, if their catalog has them
    combine: np.ufunc
    empty: float  # the entry of an edge with no item left below it, and the value of a removed item
    default: float  # every item's value, and so every edge's, in an index that does not store the array


@dataclasses.dataclass(frozen=True)
class EdgeArray:
    """One row of the table. The array is indexed by slot, counted from `first_slot`."""

    name: str
    dtype: Callable[["Outline"], np.dtype]
    packing: Packing
    reduction: Reduction | None = None  # None for the trie's own structure
    in_dense_levels: bool = True
    is_stored: Callable[["Outline"], bool] = lambda outline: True
    bits_in_use: Callable[["Outline"], int] | None = None  # for BITMAPS

    def __reduce__(self) -> str:
        """It is pickled as the name of its constant below, since its functions cannot be."""
        return self.name.upper()

    def first_slot(self, outline: "Outline") -> int:
        return 0 if self.in_dense_levels else outline.dense_slots

    def device_bits(self, outline: "Outline", level: int) -> int:
        """The bits that one slot of `level` takes on a device."""
        if self.packing is Packing.HOST_ONLY or not self.is_stored(outline):
            return 0
        if level < outline.dense_levels and not self.in_dense_levels:
            return 0
        return self.bits_in_use(outline) if self.bits_in_use else 8 * self.dtype(outline).itemsize


def position_dtype(end: int) -> np.dtype:
    """The type of item numbers below `end`."""
    return np.dtype(np.uint32 if end <= 2**32 else np.uint64)


def _subset_bits(chunk: Chunk) -> np.ndarray | None:
    return (
        chunk.sets.astype(sets_dtype(len(chunk.subsets)))
        if chunk.subsets and chunk.sets is not None
        else None
    )


# The edge's token.
TOKENS = EdgeArray("tokens", lambda outline: outline.coding.dtype, Packing.PACKED, in_dense_levels=False)

# What lies below the edge, as `_format` defines.
LINKS = EdgeArray("links", lambda outline: np.dtype(np.uint64), Packing.WORDS)

# The position, in ID order, of the first item below the edge.
FIRST = EdgeArray(
    "first", lambda outline: position_dtype(outline.origin + outline.num_items), Packing.HOST_ONLY
)

# Bit 0 says that some item lies below the edge, and bit n that one of the n-th subset does.
SETS_REDUCTION = Reduction(
    item_array="item_sets", values_of=_subset_bits, combine=np.bitwise_or, empty=0, default=1
)
EDGE_SETS = EdgeArray(
    "edge_sets",
    lambda outline: sets_dtype(len(outline.subsets)),
    Packing.BITMAPS,
    reduction=SETS_REDUCTION,
    is_stored=lambda outline: bool(outline.subsets),
    bits_in_use=lambda outline: len(outline.subsets) + 1,
)

EDGE_ARRAYS = (TOKENS, LINKS, FIRST, EDGE_SETS)
DEVICE_ARRAYS = tuple(array for array in EDGE_ARRAYS if array.packing is not Packing.HOST_ONLY)
REDUCTIONS = {array.name: array.reduction for array in EDGE_ARRAYS if array.reduction}


def item_values(chunk: Chunk) -> dict[str, np.ndarray]:
    """By the name of its item array, each value of these rows that is reduced to the edges."""
    found = {reduction.item_array: reduction.values_of(chunk) for reduction in REDUCTIONS.values()}
    return {name: values for name, values in found.items() if values is not None}
