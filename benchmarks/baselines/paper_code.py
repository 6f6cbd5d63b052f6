"""Calls the paper's own code, youtube/static-constraint-decoding, if it can be imported."""

import importlib
import importlib.util
from typing import Any

import jax
import numpy as np

from benchmarks.baselines.masking import Search
from benchmarks.workloads import LENGTH, lookup_step


def available() -> bool:
    return importlib.util.find_spec("static_decoding") is not None


def build(ids: np.ndarray, vocab_size: int) -> tuple[Any, ...]:
    builder = importlib.import_module("static_decoding.csr_utils")
    return builder.build_static_index(ids.astype(np.int32, copy=False), vocab_size, 2)


def prepare(ids: np.ndarray, vocab_size: int) -> tuple[Search, Any]:
    decode = importlib.import_module("static_decoding.decoding_jax").sparse_transition_jax
    entries, pointers, widest, *dense = build(ids, vocab_size)

    def search(data: Any, table: jax.Array, first: jax.Array, beam_size: int) -> tuple[jax.Array, None]:
        # Each beam offers as many tokens as there are beams, which makes the search exact.
        sizes = len(first), beam_size, beam_size, 0, LENGTH, vocab_size, tuple(widest)
        return decode(_model, (table, first), *sizes, *data, 2), None

    return search, (entries, pointers, *dense)


def _model(tokens: jax.Array, weights: Any) -> tuple[jax.Array, Any]:
    """The weights travel in place of its random key, so that they are not compiled into the program."""
    table, first = weights
    return first[:, None] if len(tokens) == len(first) else lookup_step(table, (), tokens, 0)[0], weights
