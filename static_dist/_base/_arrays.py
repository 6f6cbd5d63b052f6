"""What NumPy and JAX lack: many ranges at once, and rows of bits in uint32 words, with the first bit lowest."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WORD_BITS = 32
U32 = jnp.uint32
_DISTANCES = (1, 2, 4, 8, 16)
_MOST_WORDS_FOR_PRODUCT = 128


def spans(begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`arange(begin, end)` for each pair, joined."""
    sizes = ends - begins
    return np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)


def mask_words(vocab_size: int) -> int:
    """Words that hold one bit for each of `vocab_size` tokens."""
    return -(-vocab_size // WORD_BITS)


def unpack_bits(words: jax.Array) -> jax.Array:
    """bool [..., 32]: the bits of each word."""
    return words[..., None] >> lax.broadcasted_iota(U32, (*words.shape, WORD_BITS), words.ndim) & 1 == 1


def first_bits(words: jax.Array, count: int) -> jax.Array:
    """bool [..., count]: the first bits of each row."""
    return einops.rearrange(unpack_bits(words[..., : -(-count // WORD_BITS)]), "... w bit -> ... (w bit)")[
        ..., :count
    ]


def pack_bits(places: jax.Array, live: jax.Array, words: int) -> jax.Array:
    """uint32 [N, words], with bits set at the live `places` [N, C], which differ within a row."""
    if places.shape[1] == 1:
        return jnp.where(live, single_bit(places[:, 0], words), 0)
    bits = live.astype(U32) << (places & (WORD_BITS - 1)).astype(U32)
    flat = jnp.clip(places >> 5, 0, words - 1) + words * lax.broadcasted_iota(jnp.int32, places.shape, 0)
    return jnp.zeros(len(places) * words, U32).at[flat].add(bits, mode="promise_in_bounds").reshape(-1, words)


def count_bits_below(masks: jax.Array, places: jax.Array) -> jax.Array:
    """int32 [N]: how many bits of `masks` [N, W] are set below each of `places`."""
    above = places[:, None] - WORD_BITS * jnp.arange(masks.shape[1], dtype=jnp.int32)[None]
    below = (U32(1) << jnp.clip(above, 0, WORD_BITS).astype(U32)) - 1
    return lax.population_count(masks & below).sum(-1, dtype=U32).astype(jnp.int32)


def bits_before_words(masks: jax.Array) -> jax.Array:
    """int32 [N, W]: how many bits of its row of `masks` [N, W] are set before each word."""
    counts = lax.population_count(masks).astype(jnp.int32)
    words = masks.shape[1]
    if words > _MOST_WORDS_FOR_PRODUCT:
        return counts.cumsum(1) - counts
    # For short rows this is twice as fast on a CPU. It is exact at any precision, since no count exceeds 32.
    is_before = jnp.tri(words, k=-1, dtype=jnp.float32).T
    return (counts.astype(jnp.float32) @ is_before).astype(jnp.int32)


def shifted_bits(low: jax.Array, high: jax.Array, shift: jax.Array) -> jax.Array:
    """The 32 bits that begin `shift` bits into `low`. XLA shifts by 32 to zero."""
    return low >> shift.astype(U32) | high << (WORD_BITS - shift.astype(U32))


def deposit_bits(bits: jax.Array, masks: jax.Array) -> jax.Array:
    """Keeps each row's n-th set bit of `masks` [N, W] only if its n-th of `bits` [N, W] is set."""
    starts = bits_before_words(masks)
    low, high = (jnp.take_along_axis(bits, (starts >> 5) + more, axis=1, mode="clip") for more in (0, 1))
    bits = shifted_bits(low, high, starts & (WORD_BITS - 1))
    # Packing a mask moves each set bit down by the zeros below it: one move for each binary digit of that
    # distance. The same moves, backwards, spread `bits` out.
    moves = []
    packed = masks
    gaps = ~masks << 1
    for distance in _DISTANCES:
        odd = gaps
        for span in _DISTANCES:
            odd ^= odd << span
        moves.append(odd & packed)
        packed = packed ^ moves[-1] | moves[-1] >> distance
        gaps = gaps & ~odd
    for distance, moving in reversed(list(zip(_DISTANCES, moves, strict=True))):
        bits = bits & ~moving | bits << distance & moving
    return bits & masks


def single_bit(places: jax.Array, words: int) -> jax.Array:
    """uint32 [..., words], with the one bit at each of `places` set."""
    here = lax.broadcasted_iota(jnp.int32, (*places.shape, words), places.ndim) == places[..., None] >> 5
    return jnp.where(here, U32(1) << (places[..., None] & (WORD_BITS - 1)).astype(U32), 0)


def moved_bits(masks: jax.Array, distance: int, words: int) -> jax.Array:
    """uint32 [B, K, words]: `masks` with every bit `distance` places higher."""
    whole, part = divmod(distance, WORD_BITS)
    padded = jnp.pad(masks, ((0, 0), (0, 0), (whole + 1, words)))
    return shifted_bits(padded[..., :words], padded[..., 1 : words + 1], U32(WORD_BITS - part))


def pack_flags(flags: jax.Array) -> jax.Array:
    """uint32 [..., W]: bool [..., V] as bits."""
    padding = [(0, 0)] * (flags.ndim - 1) + [(0, -flags.shape[-1] % WORD_BITS)]
    groups = einops.rearrange(jnp.pad(flags, padding), "... (w bit) -> ... w bit", bit=WORD_BITS)
    return (groups.astype(U32) << lax.broadcasted_iota(U32, groups.shape, flags.ndim)).sum(-1, dtype=U32)


def bit_at(masks: jax.Array, places: jax.Array) -> jax.Array:
    """bool [..., C]: the bits of `masks` [..., W] at `places` [..., C]; False outside the masks."""
    words = jnp.take_along_axis(masks, places >> 5, axis=-1, mode="clip")
    inside = (places >= 0) & (places < WORD_BITS * masks.shape[-1])
    return inside & (words >> (places & (WORD_BITS - 1)).astype(U32) & 1 == 1)
