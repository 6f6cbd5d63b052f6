"""The fields of a link, read on the devices. `_index/_format.py` defines them, and `_vntk` has an example.

Here a link is uint32 [..., 2], its low word and then its high one, so that addresses pass 2**32 with x64 off.
"""

import jax
import jax.numpy as jnp

from static_dist._base import U32, WORD_BITS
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

# Where the fields lie in the high word.
_COUNT_SHIFT = ADDRESS_BITS - WORD_BITS
_TAIL_FLAG = 1 << (TAIL_BIT - WORD_BITS)

_NO_TOKENS = 1  # the low word of a tail that has only its end marker left


def kind(links: jax.Array) -> jax.Array:
    """0 if dead, LIST, MASK, POOL, or more than POOL for a tail that is spelled out."""
    return links[..., 1] >> (KIND_SHIFT - WORD_BITS)


def count(links: jax.Array) -> jax.Array:
    """The edges of a row, or the tokens left of a tail in the pool."""
    return (links[..., 1] >> _COUNT_SHIFT & (2**COUNT_BITS - 1)).astype(jnp.int32)


def address(links: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The low and the high word of where a row begins, or a tail in the pool."""
    return links[..., 0], links[..., 1] & (2**_COUNT_SHIFT - 1)


def is_dead(links: jax.Array) -> jax.Array:
    return kind(links) == 0


def is_row(links: jax.Array) -> jax.Array:
    return (kind(links) == LIST) | (kind(links) == MASK)


def is_pooled(links: jax.Array) -> jax.Array:
    return kind(links) == POOL


def is_finished(links: jax.Array) -> jax.Array:
    """Whether a link is a tail with no token left, so that its beam holds a whole ID."""
    return (links[..., 1] == U32(_TAIL_FLAG)) & (links[..., 0] == _NO_TOKENS)


def spells_a_token(links: jax.Array) -> jax.Array:
    """Whether a link is a spelled-out tail with at least one token left."""
    in_high_word = links[..., 1] > U32(_TAIL_FLAG)
    in_low_word = (links[..., 1] == U32(_TAIL_FLAG)) & (links[..., 0] > _NO_TOKENS)
    return in_high_word | in_low_word


def has_at_most_one_id(links: jax.Array) -> jax.Array:
    is_spelled_out = kind(links) > POOL
    one_id = links[..., 1] >> (ONE_ID_BIT - WORD_BITS) & 1 == 1
    return is_spelled_out | one_id | is_dead(links)


def spelled_token(links: jax.Array, coding: Coding) -> jax.Array:
    """The first token of each spelled-out tail."""
    return (links[..., 0] & (2**coding.bits - 1)).astype(jnp.int32)


def after_spelled_token(links: jax.Array, coding: Coding) -> jax.Array:
    """Each spelled-out tail without its first token: a shift across both words."""
    low = links[..., 0]
    high = links[..., 1] & (_TAIL_FLAG - 1)
    new_low = low >> coding.bits | high << (WORD_BITS - coding.bits)
    new_high = high >> coding.bits | U32(_TAIL_FLAG)
    return jnp.stack([new_low, new_high], -1)


def after_pooled_token(links: jax.Array) -> jax.Array:
    """Each pooled tail one address on, with one token fewer; after its last token, a finished link."""
    low = links[..., 0] + 1
    high = links[..., 1] + carry(low == 0) - (1 << _COUNT_SHIFT)
    has_more = count(links) > 1
    return jnp.stack([jnp.where(has_more, low, _NO_TOKENS), jnp.where(has_more, high, U32(_TAIL_FLAG))], -1)


def carry(wrapped: jax.Array) -> jax.Array:
    """What passes between the two words of a 64-bit sum or difference whose low word has wrapped around."""
    return wrapped.astype(U32)
