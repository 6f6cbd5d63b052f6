"""A bitmap with one bit set for the hash of every prefix. It lets false positives through."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.baselines.masking import Search, masked_search

_BITS_A_PREFIX = 8  # at least; 2**30 bits at 20M items, as in the paper


def prepare(ids: np.ndarray, vocab_size: int) -> tuple[Search, Any]:
    size = 1 << min(30, (_BITS_A_PREFIX * ids.size).bit_length())
    bits = np.zeros(size, bool)
    hashes = np.ones(len(ids), np.uint32)
    for column in ids.T:
        hashes = _mix(hashes, column)
        bits[hashes & (size - 1)] = True

    def allowed(words: jax.Array, prefixes: jax.Array, logits: jax.Array) -> jax.Array:
        hashes = jnp.ones((len(prefixes), 1), jnp.uint32)
        for column in [*prefixes.T[..., None], jnp.arange(vocab_size)[None]]:
            hashes = _mix(hashes, column)
        return words[(hashes & (size - 1)) >> 5] >> (hashes & 31) & 1 == 1

    return masked_search(allowed), np.packbits(bits, bitorder="little").view(np.uint32)


def false_positive_rate(words: np.ndarray) -> float:
    """The chance that a prefix which is not in the catalog passes: the share of bits that are set."""
    return float(np.bitwise_count(words).mean() / 32)


def _mix(hashes: Any, tokens: Any) -> Any:
    hashes = hashes * np.uint32(0x9E3779B1) + tokens.astype(np.uint32)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        hashes = (hashes ^ hashes >> 15) * np.uint32(factor)
    return hashes ^ hashes >> 16
