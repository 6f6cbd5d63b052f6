"""The catalogs and the model that figures are stated on."""

from typing import Any

import jax
import numpy as np

LENGTH = 8
VOCAB_SIZE = 2048
_ZIPF_EXPONENTS = (0.6, 1.1, 1.3, 1.3, 1.2, 1.0, 0.8, 0.5)
_TABLE_ROWS = 2048


def uniform(count: int, seed: int = 0, vocab_size: int = VOCAB_SIZE) -> np.ndarray:
    """Independent uniform tokens, as in the paper's benchmark."""
    return np.random.default_rng(seed).integers(0, vocab_size, (count, LENGTH), dtype=np.uint16)


def clustered(count: int, seed: int = 0) -> np.ndarray:
    """Zipf tokens, shuffled by their prefix, so that some rows stay wide deep in the trie, as learned IDs do."""
    rng = np.random.default_rng(seed)
    ids = np.empty((count, LENGTH), np.uint16)
    prefix = np.zeros(count, np.uint32)
    for level, exponent in enumerate(_ZIPF_EXPONENTS):
        weights = np.arange(1, VOCAB_SIZE + 1) ** -exponent
        rank = np.searchsorted(np.cumsum(weights / weights.sum()), rng.random(count))
        rank = np.minimum(rank, VOCAB_SIZE - 1).astype(np.uint32)
        ids[:, level] = (rank * (prefix >> 8 | 1) + (prefix >> 20)) % VOCAB_SIZE
        prefix = (prefix ^ ids[:, level]) * np.uint32(2654435761) + np.uint32(level + 1)
        prefix ^= prefix >> 15
    return ids


def with_wide_row(count: int, width: int, vocab_size: int) -> np.ndarray:
    """Uniform IDs, but for one node at level 2 that has `width` children."""
    ids = uniform(count, vocab_size=vocab_size)
    ids[:width, :2] = 0
    ids[:width, 2] = np.arange(width)
    return ids


def lookup_model(vocab_size: int, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """A table of logits for `lookup_step`, and each request's first logits."""
    rng = np.random.default_rng(1)
    return tuple(rng.standard_normal((rows, vocab_size), np.float32) for rows in (_TABLE_ROWS, batch))


def lookup_step(table: jax.Array, cache: Any, tokens: jax.Array, position: Any) -> tuple[jax.Array, Any]:
    """The cheapest model there is, so that the search is all of the time."""
    return table[tokens % _TABLE_ROWS], cache


def lookup_steps(table: jax.Array, cache: Any, tokens: jax.Array, position: Any) -> tuple[jax.Array, Any]:
    """`lookup_step` as a `step_many`."""
    return lookup_step(
        table, cache, tokens, position + np.arange(tokens.shape[-1], dtype=np.int32)[None, None]
    )
