"""How the trie is encoded. The builder, the host lookup and the kernel all follow this file.

The trie is a CSR matrix in level order. Slot `e` holds one edge: `tokens[e]` is its token and `links[e]`
says what lies below it. A link is 64 bits, and is also all the state that a beam needs:

    0                                                dead: nothing is allowed
    1 | 1 above the tokens | tokens, first lowest    a tail: the one remaining ID, spelled out
    0 | kind:2 | one_id:1 | count:22 | address:38      `count` entries from `address` on

A LIST row keeps its tokens in order. A MASK row keeps one bit a code, in the slots where its tokens would
be; its n-th set bit is its n-th edge. A POOL link is a tail too long to spell out, kept in the `pool` array.
`one_id` says that exactly one ID lies below.

In the dense top levels every row is a MASK, kept in a header of link slots before the row's edges. Those
levels need no tokens, so the `tokens` array begins at the first slot after them.

Building, storing, sizes, updates, sharding and planning all follow from `EDGE_ARRAYS`, the table of the arrays that
have one entry for each edge. To give each edge the largest boost below it, say, add a row whose `Reduction` combines
the items' boosts with `np.maximum`.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence

import numpy as np

from static_dist._base import WORD_BITS
from static_dist._catalog import Chunk, Subsets, sets_dtype

MAX_ADDED = 2**22
ADDED_ORIGIN = 2**37  # the trie of added items has addresses of its own

ADDRESS_BITS = 38
COUNT_BITS = 22
ONE_ID_BIT = 60
KIND_SHIFT = 61
TAIL_BIT = 63
LIST = 1
MASK = 2
POOL = 3

LINK_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Coding:
    """The sizes that follow from the vocabulary."""

    vocab_size: int
    end_token: int | None = None  # with one, an ID is stored up to and including it

    @property
    def bits(self) -> int:
        return max(1, (self.vocab_size - 1).bit_length())

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.vocab_size - 1)

    @property
    def per_word(self) -> int:
        """Token slots in one 32-bit word."""
        return 4 // self.dtype.itemsize

    @property
    def mask_words(self) -> int:
        return -(-self.vocab_size // WORD_BITS)

    @property
    def mask_slots(self) -> int:
        """Slots that a mask fills. A row with more children than this is a mask, at no extra cost."""
        return self.mask_words * self.per_word

    @property
    def header_slots(self) -> int:
        """Link slots that the mask of a dense row fills."""
        return -(-self.mask_words // 2)

    @property
    def tail_capacity(self) -> int:
        """Tokens that a link can spell out, beside its tail bit and the 1 that marks their end."""
        return (TAIL_BIT - 1) // self.bits

    def kept_tail(self, remaining: int) -> int:
        """How many of an ID's last `remaining` tokens go in a tail. The rest become one-child rows."""
        if self.end_token is not None:
            return remaining
        chained = max(0, remaining - self.tail_capacity) * (LINK_BYTES + self.dtype.itemsize)
        pooled = remaining * self.dtype.itemsize
        return min(remaining, self.tail_capacity) if chained <= pooled else remaining


@dataclasses.dataclass(frozen=True)
class Level:
    """What one token position holds."""

    rows: int  # the nodes, each with a row of children
    edges: int
    slots: int  # the edges, and the headers of dense rows
    widest: int  # the most children in a row
    widest_list: int  # the same, among LIST rows
    mask_rows: int
    tails: int  # edges with one ID below
    pool_tokens: int


@dataclasses.dataclass(frozen=True)
class Outline:
    """An index without its arrays. Placement, `inspect` and `plan` all derive their figures from this."""

    vocab_size: int
    num_ids: int
    num_items: int
    dense_levels: int
    levels: tuple[Level, ...]
    origin: int = 0  # the first slot's address and the first item's number; tests start past 2**32
    subsets: Subsets = ()
    end_token: int | None = None

    @property
    def coding(self) -> Coding:
        return Coding(self.vocab_size, self.end_token)

    @property
    def length(self) -> int:
        return len(self.levels)

    @property
    def pool_tokens(self) -> int:
        return sum(level.pool_tokens for level in self.levels)

    @property
    def dense_slots(self) -> int:
        return self.slots(range(self.dense_levels))

    @property
    def root(self) -> int:
        top = self.levels[0]
        kind = MASK if top.mask_rows else LIST
        return (
            kind << KIND_SHIFT | (self.num_ids == 1) << ONE_ID_BIT | top.edges << ADDRESS_BITS | self.origin
        )

    @property
    def bits_per_edge(self) -> int:
        """Bits on each edge: whether any item lies below it, and whether any of each subset does."""
        return EDGE_SETS.device_bits(self, level=0)

    def subset_bit(self, subset: str) -> int:
        names = [name for name, _ in self.subsets]
        if not isinstance(subset, str) or subset not in names:
            raise ValueError(f"unknown subset {subset!r:.60}; the index has {', '.join(names) or 'none'}")
        return names.index(subset) + 1

    def slots(self, levels: Sequence[int]) -> int:
        return sum(self.levels[level].slots for level in levels)

    def level_bytes(self, level: int) -> int:
        """Bytes that one level takes on the devices."""
        return self.levels[level].slots * sum(array.device_bits(self, level) for array in EDGE_ARRAYS) // 8

    def device_bytes(self) -> int:
        """Bytes of one whole copy of the arrays that the search reads."""
        return sum(map(self.level_bytes, range(self.length))) + self.pool_tokens * self.coding.dtype.itemsize


def choose_dense_levels(coding: Coding, length: int, num_items: int) -> int:
    """The most levels whose masks, were every prefix in use, would take less room than a token an item."""
    levels = 1
    while levels < length and coding.vocab_size**levels * coding.mask_slots <= num_items:
        levels += 1
    return levels


def added_dense_levels(coding: Coding, length: int) -> int:
    """For the trie of added items, whose shapes cannot follow the data: the levels whose masks are always small."""
    return choose_dense_levels(coding, length, 2**19)


def is_row(links: np.ndarray) -> np.ndarray:
    return (links >> KIND_SHIFT == LIST) | (links >> KIND_SHIFT == MASK)


def pack_links(kind: np.ndarray | int, count: np.ndarray | int, address: np.ndarray | int) -> np.ndarray:
    return (
        np.asarray(kind, np.uint64) << KIND_SHIFT
        | np.asarray(count, np.uint64) << ADDRESS_BITS
        | np.asarray(address, np.uint64)
    )


def unpack_links(links: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Kind, count and address. A tail's kind is above POOL, and its other fields mean nothing."""
    count = (links >> ADDRESS_BITS) & (2**COUNT_BITS - 1)
    return links >> KIND_SHIFT, count.view(np.int64), (links & (2**ADDRESS_BITS - 1)).view(np.int64)


def pack_tails(columns: np.ndarray, coding: Coding, sizes: np.ndarray | None = None) -> np.ndarray:
    """Links that spell out `columns`, [tokens, IDs], or the first `sizes` tokens of each."""
    links = np.ones(columns.shape[1], np.uint64)
    for place, column in reversed(list(enumerate(columns))):
        links <<= coding.bits
        links |= column
        if sizes is not None:
            links[place >= sizes] = 1
    links |= 1 << TAIL_BIT
    return links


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
    dtype: Callable[[Outline], np.dtype]
    packing: Packing
    reduction: Reduction | None = None  # None for the trie's own structure
    in_dense_levels: bool = True
    is_stored: Callable[[Outline], bool] = lambda outline: True
    bits_in_use: Callable[[Outline], int] | None = None  # for BITMAPS

    def __reduce__(self) -> str:
        """It is pickled as the name of its constant below, since its functions cannot be."""
        return self.name.upper()

    def first_slot(self, outline: Outline) -> int:
        return 0 if self.in_dense_levels else outline.dense_slots

    def device_bits(self, outline: Outline, level: int) -> int:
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

# What lies below the edge, as defined above.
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
