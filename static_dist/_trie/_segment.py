"""A trie's arrays as the devices hold them, and what is known of each level at compile time."""

import dataclasses
import math
from collections import OrderedDict

import jax

from static_dist._base import WORD_BITS, static
from static_dist._index import LINKS, TOKENS, Coding, EdgeArray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segment:
    """Consecutive levels of the trie, or the pool of its long tails. If sharded, every array is split on axis 0.

    Attributes:
      owned: uint32 [3]: the first address that a shard holds (low word, high word), and how many addresses from
        there it answers for. It holds a few more, to finish its last row.
      arrays: by name, the per-edge arrays of `DEVICE_ARRAYS` that these levels have, each as uint32 words in its
        `Packing`. Dense levels have no tokens, and the pool has nothing else.
      filters: in a batch with filters, the slots of their table end to end. Each is a bitmap over the edges.
      boosts: the same for boosts. Each slot has the bits of a float32 for every edge.
    """

    owned: jax.Array
    arrays: OrderedDict[str, jax.Array]
    levels: range = static()
    sharded: bool = static()
    filters: jax.Array | None = None
    boosts: jax.Array | None = None

    def __getitem__(self, array: EdgeArray) -> jax.Array:
        return self.arrays[array.name]

    def __contains__(self, array: EdgeArray) -> bool:
        return array.name in self.arrays

    @property
    def is_pool(self) -> bool:
        return LINKS not in self

    @property
    def is_dense(self) -> bool:
        """Whether every row is a mask, kept in a header of link slots before the row's edges."""
        return TOKENS not in self


def bitmap_words(slots: int, coding: Coding) -> int:
    """The words in one bitmap of a segment, with padding to read a whole row's bits from the last slot."""
    return slots // WORD_BITS + coding.mask_words + 2


def boost_words(slots: int, coding: Coding) -> int:
    """The words of one boost in a segment, with padding to read a whole row's from the last slot."""
    return slots + WORD_BITS * coding.mask_words


@dataclasses.dataclass(frozen=True)
class LinkKinds:
    """The kinds of link that beams can hold at some level. The kernel is compiled to read only those."""

    widest_list: int = 0  # the most edges in a LIST row; 0 if there is none
    has_masks: bool = False
    has_tails: bool = False  # of either kind: spelled out, or in the pool
    has_pool: bool = False

    def __or__(self, other: "LinkKinds") -> "LinkKinds":
        return LinkKinds(
            widest_list=max(self.widest_list, other.widest_list),
            has_masks=self.has_masks or other.has_masks,
            has_tails=self.has_tails or other.has_tails,
            has_pool=self.has_pool or other.has_pool,
        )

    @property
    def has_rows(self) -> bool:
        return self.has_masks or self.widest_list > 0

    def token_words(self, coding: Coding) -> int:
        """Words that hold any row's tokens, as a mask or as a packed list."""
        return coding.mask_words if self.has_masks else math.ceil(self.widest_list / coding.per_word)

    def most_edges(self, coding: Coding) -> int:
        """A bound on the edges of any row."""
        return WORD_BITS * coding.mask_words if self.has_masks else self.widest_list

    def edge_bit_words(self, coding: Coding) -> int:
        """Words that hold a bit for each edge of any row."""
        return coding.mask_words if self.has_masks else math.ceil(self.widest_list / WORD_BITS)
