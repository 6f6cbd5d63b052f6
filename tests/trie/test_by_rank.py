"""Bits and numbers that lie by rank reach the tokens of a mask, however long and however full it is."""

import jax
import numpy as np
import pytest

from static_dist._base import deposit_bits
from static_dist._trie._by_token import of_masks


def packed(flags):
    return np.packbits(flags, axis=1, bitorder="little").view(np.uint32)


@pytest.mark.parametrize("words", [1, 128, 129])
def test_the_nth_value_goes_to_the_nth_token(words):
    rng = np.random.default_rng(words)
    is_token = rng.random((5, 32 * words)) < np.array([0, 0.01, 0.5, 0.99, 1])[:, None]
    values = rng.standard_normal(is_token.shape, np.float32)
    expected = np.full_like(values, -np.inf)
    for row, tokens in enumerate(is_token):
        expected[row, tokens] = values[row, : tokens.sum()]
    np.testing.assert_array_equal(jax.jit(of_masks)(values, packed(is_token)), expected)
    kept = jax.jit(deposit_bits)(packed(values > 0), packed(is_token))
    np.testing.assert_array_equal(kept, packed(expected > 0))
