"""The Vectorized Node Transition Kernel: what a node allows, and where a token leads.

Everything here is branch-free, has static shapes and runs on one shard. A link (see `_format`) is two
uint32 words, low then high, so that addresses pass 2**32 with x64 off. A shard answers for the rows that it
owns and gives zeros for the rest, so the sum over shards is the answer.

Shape letters, here and throughout: B requests, K beams, N = B * K links, L tokens an ID, V codes,
M the model's vocabulary, W words of a mask, C candidates a beam.
"""

import dataclasses
import math
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist import _format
from static_dist._format import WORD_BITS, Coding

_ADDRESS_HIGH = _format.ADDRESS_BITS - WORD_BITS
_TAIL = 1 << (_format.TAIL_BIT - WORD_BITS)
U32 = jnp.uint32


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


@dataclasses.dataclass(frozen=True)
class Reach:
    """What beams can stand on at some level. It fixes how much the kernel reads there."""

    list_width: int = 0
    masks: bool = False
    tails: bool = False
    pool: bool = False

    def __or__(self, other: "Reach") -> "Reach":
        return Reach(*map(max, dataclasses.astuple(self), dataclasses.astuple(other)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Segment:
    """Consecutive levels of the CSR matrix, or the pool. If sharded, every array is split on axis 0."""

    span: jax.Array  # uint32 [3]: the first address held (low, high), and how many from there are owned
    words: jax.Array | None  # uint32 [slots / per_word]: the tokens; None for dense levels
    links: jax.Array | None  # uint32 [slots, 2]; None for the pool
    levels: range = static()
    sharded: bool = static()


def kind(links: jax.Array) -> jax.Array:
    """0 if dead, LIST, MASK, POOL, or more for a tail."""
    return links[..., 1] >> (_format.KIND_SHIFT - WORD_BITS)


def count(links: jax.Array) -> jax.Array:
    return (links[..., 1] >> _ADDRESS_HIGH & (2**_format.COUNT_BITS - 1)).astype(jnp.int32)


def on_tail(links: jax.Array) -> jax.Array:
    """Whether a link spells out at least one more token."""
    return (links[..., 1] > U32(_TAIL)) | (links[..., 1] == U32(_TAIL)) & (links[..., 0] > 1)


def is_row(links: jax.Array) -> jax.Array:
    return (kind(links) == _format.LIST) | (kind(links) == _format.MASK)


def is_lone(links: jax.Array) -> jax.Array:
    return (kind(links) > _format.POOL) | (links[..., 1] >> (_format.LONE_BIT - WORD_BITS) & 1 == 1)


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


def read_rows(segment: Segment, links: jax.Array, coding: Coding, reach: Reach) -> jax.Array:
    """uint32 [N, words]: each row's mask, or its packed list and whatever follows it."""
    slots, owned = _locate(segment, links)
    return jnp.where(owned[:, None], _window(segment, slots, coding, reach), 0)


def read_pool(segment: Segment, links: jax.Array, coding: Coding) -> jax.Array:
    """int32 [N]: the next token of each pooled tail."""
    slots, owned = _locate(segment, links)
    return jnp.where(owned, unpack(_window(segment, slots, coding, Reach(1)), coding, 1)[:, 0], 0)


def follow(segment: Segment, links: jax.Array, tokens: jax.Array, coding: Coding, reach: Reach) -> jax.Array:
    """uint32 [N, 2]: the link below each row's edge for `tokens`; dead where the row has no such edge."""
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
        masked = kind(links) == _format.MASK
        ranks = jnp.where(masked, (tally >> 1).astype(jnp.int32), ranks)
        found = jnp.where(masked, tally & 1 == 1, found)
    header = coding.header_slots if segment.words is None else 0
    return jnp.where((owned & found)[:, None], segment.links.at[slots + header + ranks].get(mode="clip"), 0)


def unpack(words: jax.Array, coding: Coding, width: int) -> jax.Array:
    """int32 [N, width]: the first tokens packed in `words`."""
    return words.view(coding.dtype)[:, :width].astype(jnp.int32)


def unpack_bits(words: jax.Array) -> jax.Array:
    """bool [..., 32]: the bits of each word."""
    return words[..., None] >> lax.broadcasted_iota(U32, (*words.shape, WORD_BITS), words.ndim) & 1 == 1


def pack_bits(tokens: jax.Array, live: jax.Array, coding: Coding) -> jax.Array:
    """uint32 [N, W]: masks with the bits of the live `tokens` [N, C] set."""
    bits = live.astype(U32) << (tokens & (WORD_BITS - 1)).astype(U32)
    places = tokens >> 5
    if tokens.shape[1] == 1:
        return jnp.where(places == jnp.arange(coding.mask_words, dtype=jnp.int32)[None], bits, 0)
    places = jnp.where(live, places, 0) + coding.mask_words * lax.broadcasted_iota(jnp.int32, tokens.shape, 0)
    masks = jnp.zeros(len(tokens) * coding.mask_words, U32).at[places].add(bits, mode="promise_in_bounds")
    return masks.reshape(len(tokens), -1)


def window_words(coding: Coding, reach: Reach) -> int:
    return coding.mask_words if reach.masks else math.ceil(reach.list_width / coding.per_word)


def _locate(segment: Segment, links: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each link's slot in this shard, and whether the shard owns it: a 64-bit subtraction in two words."""
    low, high = links[:, 0], links[:, 1] & (2**_ADDRESS_HIGH - 1)
    slots = low - segment.span[0]
    inside = (high == segment.span[1] + (low < segment.span[0]).astype(U32)) & (slots < segment.span[2])
    owned = inside & (kind(links) == _format.POOL if segment.links is None else is_row(links))
    return jnp.where(owned, slots, 0).astype(jnp.int32), owned


def _window(segment: Segment, slots: jax.Array, coding: Coding, reach: Reach) -> jax.Array:
    if segment.words is None:
        assert segment.links is not None
        header = _gather(segment.links, slots, coding.header_slots)
        return einops.rearrange(header, "n slot word -> n (slot word)")[:, : coding.mask_words]
    # A row may begin within a word, so read one word more and shift. XLA shifts by 32 to zero.
    words = _gather(segment.words, slots >> (coding.per_word // 2), window_words(coding, reach) + 1)
    shift = ((slots & (coding.per_word - 1)) * (WORD_BITS // coding.per_word)).astype(U32)[:, None]
    return words[:, :-1] >> shift | words[:, 1:] << (WORD_BITS - shift)


def _gather(table: jax.Array, starts: jax.Array, width: int) -> jax.Array:
    """`width` entries from each start. Slices are the faster form, but become a serial loop on TPU."""

    def slices() -> jax.Array:
        return jax.vmap(
            lambda start: lax.dynamic_slice_in_dim(table, start, width, allow_negative_indices=False)
        )(starts)

    def entries() -> jax.Array:
        return table.at[starts[:, None] + jnp.arange(width, dtype=jnp.int32)[None]].get(mode="clip")

    return lax.platform_dependent(tpu=entries, default=slices)
