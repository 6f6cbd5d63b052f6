"""Follows a constraint along rows of a model's tokens, one column at a time."""

import jax
import numpy as np

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint, State, advance_state, packed_masks


class Walk:
    """The rows are shared evenly among `requests`, in order.

    Attributes:
      position: how many tokens each row has taken.
      state: the constraint's, with axes [requests, rows of a request].
      finished: bool [rows]: those that hold a whole ID.
      dead: bool [rows]: those that took a token that was not allowed.
    """

    state: State
    finished: np.ndarray
    dead: np.ndarray

    def __init__(self, constraint: PackedConstraint, layout: TokenLayout, requests: int, rows: int):
        if rows % requests:
            raise ValueError(
                f"the constraint is restricted for {requests} requests, and there are {rows} rows"
            )
        self._constraint = constraint
        self._table = layout.host_table(constraint.vocab_size)
        self.shape = (requests, rows // requests)
        self.position = 0
        self._set(constraint.start(*self.shape))

    def masks(self) -> np.ndarray:
        """uint32 [rows, words]: the codes that each row may take next."""
        masks = np.asarray(packed_masks(self._constraint, self.state, self._levels()))
        return masks.reshape(-1, masks.shape[-1])

    def code_tokens(self) -> np.ndarray:
        """int64 [vocab_size]: the model's token for each code at this position, or -1."""
        return self._table.take(self.position, 0, mode="clip").astype(np.int64)

    def codes(self, tokens: np.ndarray) -> np.ndarray:
        """int32 [rows]: the code that each of `tokens` stands for at this position, or -1."""
        table = self.code_tokens()
        order = table.argsort(kind="stable")
        codes = order.take(table.searchsorted(tokens, sorter=order), mode="clip")
        return np.where((table[codes] == tokens) & (tokens >= 0), codes, -1).astype(np.int32)

    def reorder(self, parents: np.ndarray) -> None:
        """Row `n` becomes what row `parents[n]` was."""
        places = np.unravel_index(parents.reshape(self.shape), self.shape)

        def moved(leaf: jax.Array) -> jax.Array:
            return jax.device_put(jax.device_get(leaf)[places], leaf.sharding if leaf.committed else None)

        self.state = jax.tree.map(moved, self.state)

    def advance(self, codes: np.ndarray) -> None:
        self._set(advance_state(self._constraint, self.state, codes.reshape(self.shape), self._levels()))
        self.position += 1

    def _set(self, state: State) -> None:
        self.state = state
        finished, dead = _status(self._constraint, self.state)
        self.finished = np.asarray(finished).ravel()
        self.dead = np.asarray(dead).ravel()

    def _levels(self) -> range:
        """The first levels have the widest rows, so they get programs of their own; the rest share one."""
        start = min(self.position, 2, self._constraint.length - 1)
        return range(start, start + 1 if start < 2 else self._constraint.length)


@jax.jit
def _status(constraint: PackedConstraint, state: State) -> tuple[jax.Array, jax.Array]:
    return constraint._finished(state), constraint._dead(state)
