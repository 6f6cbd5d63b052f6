"""Turns what `generate` returned into a `SearchResult`, trusting only a fresh walk of the constraint."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint
from static_dist._search import Beams, SearchResult, finish_beams
from static_dist.hf._walk import Walk

# transformers scores a slot that it could not fill -1e9, and may then divide that by a power of the length.
_LOWEST_REAL_SCORE = -1e5


def checked_result(
    constraint: PackedConstraint,
    layout: TokenLayout,
    answers: np.ndarray,
    scores: np.ndarray | None,
    *,
    requests: int,
    keep_repeats: bool,
) -> SearchResult:
    """`answers` [rows, tokens] are the generated tokens alone, and `scores` [rows] theirs, if known."""
    walk = Walk(constraint, layout, requests, len(answers))
    codes = np.full((len(answers), constraint.length), -1, np.int32)
    for position, tokens in enumerate(answers.T[: constraint.length]):
        codes[:, position] = walk.codes(tokens)
        if constraint.end_token is not None:  # whatever pads a finished row is not part of it
            codes[walk.finished, position] = constraint.end_token
        walk.advance(codes[:, position])

    known = np.zeros(len(answers), np.float32) if scores is None else scores
    kept = walk.finished & (known > _LOWEST_REAL_SCORE)
    if not keep_repeats:
        rows = np.flatnonzero(kept)
        _, firsts = np.unique(
            np.column_stack([rows // walk.shape[1], codes[rows]]), axis=0, return_index=True
        )
        kept = np.isin(np.arange(len(answers)), rows[firsts])
    unused = jnp.zeros(walk.shape, jnp.int32)
    beams = Beams(
        tokens=unused,
        parents=unused,
        scores=jnp.asarray(np.where(kept, known, -np.inf).reshape(walk.shape), jnp.float32),
        _codes=jnp.asarray(codes.reshape(*walk.shape, -1)),
        _state=walk.state,
        _saw_nan=jnp.asarray(np.isnan(known).reshape(walk.shape)),
    )
    result = finish_beams(constraint, beams)
    if scores is not None:
        return result
    return dataclasses.replace(result, scores=jnp.where(result.valid, jnp.nan, result.scores))
