"""Feeds texts through a grammar's `start`, `mask` and `advance`, as a decoding loop would."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._hub import load_tokenizer

ROWS = 256
STATES = 4096
CLASSES = 512


def with_shared_shapes(constraint):
    """Pads a device grammar with dead states and unused classes, so that all share one compiled walk."""
    if not constraint.on_device:
        return constraint
    table = constraint._table
    states, classes = table.next.shape
    more = max(0, STATES - states)
    padded = dataclasses.replace(
        table,
        next=np.pad(table.next, [(0, more), (0, max(0, CLASSES - classes))]),
        tokens_needed=np.pad(table.tokens_needed, (0, more), mode="edge"),
    )
    return jax.device_put(dataclasses.replace(constraint, _table=padded))


@jax.jit
def _step(constraint, state, tokens):
    mask = constraint.mask(state)[:, 0]
    allowed = jnp.take_along_axis(mask, tokens[:, None], axis=1)[:, 0]
    return constraint.advance(state, tokens[:, None]), allowed, mask.any(-1)


def walk(constraint, rows):
    """For each list of tokens, whether the masks allow each in turn and then the end token.

    It also checks that a beam has some way on exactly as long as all its tokens were allowed.
    """
    constraint = with_shared_shapes(constraint)
    verdicts = []
    for first in range(0, len(rows), ROWS):
        block = rows[first : first + ROWS]
        tokens = np.full((ROWS, max(map(len, block)) + 2), constraint.end_token, np.int32)
        for padded, row in zip(tokens, block, strict=False):
            padded[: len(row)] = row
        state = constraint.start(ROWS)
        alive = np.ones(ROWS, bool)
        for column in tokens.T:
            state, allowed, goes_on = _step(constraint, state, column)
            np.testing.assert_array_equal(goes_on, alive)
            alive &= np.asarray(allowed)
        verdicts += alive[: len(block)].tolist()
    return verdicts


def walk_texts(constraint, tokenizer_file, texts):
    return walk(constraint, load_tokenizer(tokenizer_file, None).encode(texts))
