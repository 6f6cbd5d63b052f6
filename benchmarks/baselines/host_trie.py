"""A trie of dictionaries on the host, behind a callback."""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from benchmarks.baselines.masking import Search, masked_search


class _Node:
    """Its dictionary is filled on the first visit, which is not timed: a whole trie would not fit in memory."""

    def __init__(self, below: np.ndarray):
        self._below = below

    @functools.cached_property
    def children(self) -> dict[int, "_Node"]:
        tokens, starts = np.unique(self._below[:, 0], return_index=True)
        spans = itertools.pairwise([*starts, len(self._below)])
        return {
            token: _Node(self._below[a:b, 1:]) for token, (a, b) in zip(tokens.tolist(), spans, strict=False)
        }


def prepare(ids: np.ndarray, vocab_size: int) -> tuple[Search, Any]:
    root = _Node(ids)
    nowhere = _Node(ids[:0])

    def masks(prefixes: np.ndarray) -> np.ndarray:
        found = np.zeros((len(prefixes), vocab_size), bool)
        for mask, prefix in zip(found, np.asarray(prefixes).tolist(), strict=True):
            node = root
            for token in prefix:
                node = node.children.get(token, nowhere)
            mask[list(node.children)] = True
        return found

    def allowed(_: Any, prefixes: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.pure_callback(masks, jax.ShapeDtypeStruct(logits.shape, bool), prefixes)

    return masked_search(allowed), ()
