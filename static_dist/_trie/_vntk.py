"""The Vectorized Node Transition Kernel: what a node allows, and where a token leads.

Everything here is branch-free, has static shapes and runs on one shard. A link (see `_format`) is two
uint32 words, low then high, so that addresses pass 2**32 with x64 off. A shard answers for the rows that it
owns and gives zeros for the rest, so the sum over shards is the answer.

Shape letters, here and throughout: B requests, K beams, N = B * K links, L tokens an ID, V codes,
M the model's vocabulary, W words of a mask, C candidates a beam.
"""

import dataclasses
import math

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import U32, WORD_BITS, shifted_bits, static
from static_dist._index import (
    ADDRESS_BITS,
    COUNT_BITS,
    KIND_SHIFT,
    LIST,
    MASK,
    ONE_ID_BIT,
    POOL,
    TAIL_BIT,
    Coding,
)

_ADDRESS_HIGH = ADDRESS_BITS - WORD_BITS
_TAIL = 1 << (TAIL_BIT - WORD_BITS)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What beams can stand on at some level. It fixes how much the kernel reads there."""

    list_width: int = 0
    masks: bool = False
    tails: bool = False
    pool: bool = False

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))

    @property
    def rows(self) -> bool:
        return self.masks or self.list_width > 0

    def window_words(self, coding: Coding) -> int:
        """Words that hold any row's tokens."""
        return coding.mask_words if self.masks else math.ceil(self.list_width / coding.per_word)

    def edge_words(self, coding: Coding) -> int:
        """Words that hold a bit for each edge of any row."""
        return coding.mask_words if self.masks else math.ceil(self.list_width / WORD_BITS)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segment:
    """Consecutive levels of the CSR matrix, or the pool. If sharded, every array is split on axis 0."""

    span: jax.Array  # uint32 [3]: the first address held (low, high), and how many from there are owned
    words: jax.Array | None  # uint32 [slots / per_word]: the tokens; None for dense levels
    links: jax.Array | None  # uint32 [slots, 2]; None for the pool
    planes: jax.Array | None  # uint32 [planes * plane_words]: a bit a slot; see `Outline.planes`
    levels: range = static()
    sharded: bool = static()


def plane_words(slots: int, coding: Coding) -> int:
    """With room to read a whole row's bits from the last slot."""
    return slots // WORD_BITS + coding.mask_words + 2


def kind(links: jax.Array) -> jax.Array:
    """0 if dead, LIST, MASK, POOL, or more for a tail."""
    return links[..., 1] >> (KIND_SHIFT - WORD_BITS)


def count(links: jax.Array) -> jax.Array:
    return (links[..., 1] >> _ADDRESS_HIGH & (2**COUNT_BITS - 1)).astype(jnp.int32)


def on_tail(links: jax.Array) -> jax.Array:
    """Whether a link spells out at least one more token."""
    return (links[..., 1] > U32(_TAIL)) | (links[..., 1] == U32(_TAIL)) & (links[..., 0] > 1)


def is_spent(links: jax.Array) -> jax.Array:
    """Whether a link is a tail with no token left: its beam is whole."""
    return (links[..., 1] == U32(_TAIL)) & (links[..., 0] == 1)


def is_row(links: jax.Array) -> jax.Array:
    return (kind(links) == LIST) | (kind(links) == MASK)


def is_lone(links: jax.Array) -> jax.Array:
    return (kind(links) > POOL) | (links[..., 1] >> (ONE_ID_BIT - WORD_BITS) & 1 == 1)


def tail_token(links: jax.Array, coding: Coding) -> jax.Array:
    return (links[..., 0] & (2**coding.bits - 1)).astype(jnp.int32)


def tail_rest(links: jax.Array, coding: Coding) -> jax.Array:
    low, high = links[..., 0], links[..., 1] & (_TAIL - 1)
    return jnp.stack(
        [low >> coding.bits | high << (WORD_BITS - coding.bits), high >> coding.bits | U32(_TAIL)], -1
    )


def pool_rest(links: jax.Array) -> jax.Array:
    """One address on and one token fewer; after the last token, a finished tail."""
    low = links[..., 0] + 1
    high = links[..., 1] + (low == 0).astype(U32) - (1 << _ADDRESS_HIGH)
    more = count(links) > 1
    return jnp.stack([jnp.where(more, low, 1), jnp.where(more, high, U32(_TAIL))], -1)


def read_rows(
    segment: Segment, links: jax.Array, plane: jax.Array | None = None, *, coding: Coding, reach: Reach
) -> jax.Array:
    """uint32 [N, words]: each row's mask, or its packed list and whatever follows it; then its edges' bits."""
    slots, owned = _locate(segment, links)
    window = _window(segment, slots, coding, reach)
    if plane is not None:
        bits = _edge_bits(
            segment, plane, _first_edges(segment, slots, coding), coding, reach.edge_words(coding)
        )
        window = jnp.concatenate([window, bits], 1)
    return jnp.where(owned[:, None], window, 0)


def read_pool(segment: Segment, links: jax.Array, coding: Coding) -> jax.Array:
    """int32 [N]: the next token of each pooled tail."""
    slots, owned = _locate(segment, links)
    return jnp.where(owned, unpack(_window(segment, slots, coding, Reach(1)), coding, 1)[:, 0], 0)


def follow(
    segment: Segment,
    links: jax.Array,
    tokens: jax.Array,
    plane: jax.Array | None = None,
    *,
    coding: Coding,
    reach: Reach,
    with_rank: bool,
) -> jax.Array:
    """uint32 [N, 2]: the link below each row's edge for `tokens`, and then its rank if asked for.

    The link is dead where the row has no such edge, or the edge's bit in `plane` is clear.
    """
    assert segment.links is not None
    slots, owned = _locate(segment, links)
    window = _window(segment, slots, coding, reach)
    ranks, found = jnp.zeros_like(tokens), jnp.zeros_like(owned)
    if reach.list_width and segment.words is not None:
        steps = jnp.arange(reach.list_width, dtype=jnp.int32)[None]
        hits = (unpack(window, coding, reach.list_width) == tokens[:, None]) & (steps < count(links)[:, None])
        ranks = jnp.where(hits, steps, -1).max(-1)
        found = ranks >= 0
    if reach.masks:
        # Twice the bits below the token's, plus its own: one reduction gives both rank and presence.
        masks = window[:, : coding.mask_words]
        above = tokens[:, None] - WORD_BITS * jnp.arange(coding.mask_words, dtype=jnp.int32)[None]
        bit = U32(1) << jnp.clip(above, 0, WORD_BITS).astype(U32)
        own = (masks & bit != 0) & (above >= 0)
        tally = (2 * lax.population_count(masks & (bit - 1)) + own.astype(U32)).sum(-1, dtype=U32)
        masked = kind(links) == MASK
        ranks = jnp.where(masked, (tally >> 1).astype(jnp.int32), ranks)
        found = jnp.where(masked, tally & 1 == 1, found)
    edges = _first_edges(segment, slots, coding) + jnp.where(found, ranks, 0)
    if plane is not None:
        found &= _edge_bits(segment, plane, edges, coding, 1)[:, 0] & 1 == 1
    below = segment.links.at[edges].get(mode="clip")
    if with_rank:
        below = jnp.concatenate([below, ranks.astype(U32)[:, None]], 1)
    return jnp.where((owned & found)[:, None], below, 0)


def read_edge(segment: Segment, links: jax.Array, ranks: jax.Array, *, coding: Coding) -> jax.Array:
    """uint32 [N, 2]: the link below each row's edge of this rank, which it is known to have."""
    assert segment.links is not None
    slots, owned = _locate(segment, links)
    return jnp.where(
        owned[:, None], segment.links.at[_first_edges(segment, slots, coding) + ranks].get(mode="clip"), 0
    )


def unpack(words: jax.Array, coding: Coding, width: int) -> jax.Array:
    """int32 [N, width]: the first tokens packed in `words`."""
    return words.view(coding.dtype)[:, :width].astype(jnp.int32)


def _locate(segment: Segment, links: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each link's slot in this shard, and whether the shard owns it: a 64-bit subtraction in two words."""
    low, high = links[:, 0], links[:, 1] & (2**_ADDRESS_HIGH - 1)
    slots = low - segment.span[0]
    inside = (high == segment.span[1] + (low < segment.span[0]).astype(U32)) & (slots < segment.span[2])
    owned = inside & (kind(links) == POOL if segment.links is None else is_row(links))
    return jnp.where(owned, slots, 0).astype(jnp.int32), owned


def _window(segment: Segment, slots: jax.Array, coding: Coding, reach: Reach) -> jax.Array:
    if segment.words is None:
        assert segment.links is not None
        header = _gather(segment.links, slots, coding.header_slots)
        return einops.rearrange(header, "n slot word -> n (slot word)")[:, : coding.mask_words]
    # A row may begin within a word, so read one word more and shift.
    words = _gather(segment.words, slots >> (coding.per_word // 2), reach.window_words(coding) + 1)
    shift = ((slots & (coding.per_word - 1)) * (WORD_BITS // coding.per_word))[:, None]
    return shifted_bits(words[:, :-1], words[:, 1:], shift)


def _first_edges(segment: Segment, slots: jax.Array, coding: Coding) -> jax.Array:
    return slots + coding.header_slots if segment.words is None else slots


def _edge_bits(segment: Segment, plane: jax.Array, edges: jax.Array, coding: Coding, width: int) -> jax.Array:
    """uint32 [N, width]: each link's plane, from these edges on."""
    assert segment.planes is not None and segment.links is not None
    words = _gather(segment.planes, plane * plane_words(len(segment.links), coding) + (edges >> 5), width + 1)
    return shifted_bits(words[:, :-1], words[:, 1:], edges[:, None] & (WORD_BITS - 1))


def _gather(table: jax.Array, starts: jax.Array, width: int) -> jax.Array:
    """`width` entries from each start. Slices are the faster form, but become a serial loop on TPU."""

    def slices() -> jax.Array:
        return jax.vmap(
            lambda start: lax.dynamic_slice_in_dim(table, start, width, allow_negative_indices=False)
        )(starts)

    def entries() -> jax.Array:
        return table.at[starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None]].get(mode="clip")

    return lax.platform_dependent(tpu=entries, default=slices)
