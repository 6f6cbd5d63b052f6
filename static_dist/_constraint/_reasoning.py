"""A free span, a delimiter, and then any constraint."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._base import (
    MAX_VOCAB_SIZE,
    U32,
    WORD_BITS,
    check_integer,
    mask_words,
    moved_bits,
    per_level,
    single_bit,
    static,
)
from static_dist._constraint._interface import Constraint, Form, check_constraint

MAX_BUDGET, MAX_DELIMITER = 2**15, 64


def reason_first(
    answer: Constraint,
    *,
    delimiter: Sequence[int],
    budget: int,
    vocab_size: int | None = None,
    offsets: int | Sequence[int] = 0,
    end_token: int | None = None,
) -> "ReasoningConstraint":
    """Lets the model write freely up to `delimiter`, and then holds it to `answer`.

    The result's tokens are in the model's vocabulary, so search it with no offsets.

    Args:
      answer: any constraint, placed and restricted as needed.
      delimiter: tokens. The model may write them at any time, and must once it has used its budget.
      budget: the most tokens before the delimiter.
      vocab_size: the model's tokens; by default, the answer's.
      offsets: where the answer's code 0 lies in the model's vocabulary: one offset, or one for each level.
      end_token: pads the results, and is forbidden in the free span. An answer that has an end token gives its own.
    """
    offsets = per_level("offsets", offsets, check_constraint(answer).length, 0)
    least = max(offsets) + answer.vocab_size
    vocab_size = check_integer(
        "vocab_size", least if vocab_size is None else vocab_size, least, MAX_VOCAB_SIZE
    )
    if answer.end_token is not None:
        if len(set(offsets)) > 1 or end_token not in (None, answer.end_token + offsets[0]):
            raise ValueError("an answer of varying length takes one offset, and brings its own end_token")
        end_token = answer.end_token + offsets[0]
    elif end_token is None or any(0 <= end_token - offset < answer.vocab_size for offset in offsets):
        raise ValueError(
            "an answer of fixed length needs vocab_size, and an end_token that is none of its codes"
        )
    end_token = check_integer("end_token", end_token, 0, vocab_size - 1)
    if np.ndim(delimiter) != 1 or not 1 <= len(delimiter) <= MAX_DELIMITER:
        raise ValueError(f"delimiter must be a list of 1 to {MAX_DELIMITER} tokens, not {delimiter!r:.60}")
    marks = tuple(check_integer("delimiter", t, 0, vocab_size - 1) for t in np.asarray(delimiter).tolist())
    if end_token in marks:
        raise ValueError(f"delimiter must not hold the end token, {end_token}")
    budget = check_integer("budget", budget, 0, MAX_BUDGET)
    return ReasoningConstraint(answer, marks, budget, vocab_size, end_token, offsets)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReasoningConstraint(Constraint):
    """Made by `reason_first`."""

    # A state is one more than the delimiter's tokens matched, the tokens taken in this part, and the answer's.
    _answer: Constraint
    _delimiter: tuple[int, ...] = static()
    _budget: int = static()
    _vocab_size: int = static()
    _end_token: int = static()
    _offsets: tuple[int, ...] = static()

    def answers(self, tokens: Any) -> np.ndarray:
        """[..., the answer's length]: what follows the delimiter in `result.tokens`, as the answer's own codes."""
        tokens, size, length = np.asarray(tokens), len(self._delimiter), self._answer.length
        if tokens.shape[-1:] != (self.length,):
            raise ValueError(f"tokens must have {self.length} columns, not the shape {list(tokens.shape)}")
        windows = np.lib.stride_tricks.sliding_window_view(tokens[..., : self._budget + size], size, -1)
        found = (windows == self._delimiter).all(-1)
        codes = np.take_along_axis(tokens, found.argmax(-1, keepdims=True) + size + np.arange(length), -1)
        return np.where(found.any(-1, keepdims=True), codes - np.array(self._offsets, tokens.dtype), -1)

    @property
    def _form(self) -> Form:
        inner = self._answer._form
        length = self._budget + len(self._delimiter) + inner.length
        return Form(self._vocab_size, length, self._end_token, 2 + inner.state_words, inner.layout)

    @property
    def _requests(self) -> int | None:
        return self._answer._requests

    def _root(self) -> jax.Array:
        return jnp.concatenate([jnp.array([1, 0], U32), self._answer._root()])

    def _finished(self, state: jax.Array) -> jax.Array:
        return self._answer._finished(state[..., 2:])

    def _parts(self, state: jax.Array) -> tuple[jax.Array, ...]:
        """The delimiter's tokens matched, the tokens taken, and the answer's offset; each [B, K]."""
        matched, taken = state[..., 0].astype(jnp.int32) - 1, state[..., 1].astype(jnp.int32)
        return matched, taken, jnp.array(self._offsets, jnp.int32).take(taken, mode="clip")

    def _overlaps(self, matched: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The delimiter's distinct tokens, and how much of it each would leave matched; both [B, K, tokens]."""
        delimiter, marks = self._delimiter, sorted(set(self._delimiter))

        def overlap(text: tuple[int, ...]) -> int:
            return max(size for size in range(len(text) + 1) if text[len(text) - size :] == delimiter[:size])

        table = [[overlap((*delimiter[:count], mark)) for mark in marks] for count in range(len(delimiter))]
        reached = jnp.array(table, jnp.int32).take(matched, 0, mode="clip")
        return jnp.broadcast_to(jnp.array(marks, jnp.int32), reached.shape), reached

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        (matched, taken, offset), words = self._parts(state), mask_words(self.vocab_size)
        codes, (marks, reached) = np.arange(words * WORD_BITS), self._overlaps(matched)
        free = np.packbits((codes < self.vocab_size) & (codes != self.end_token), bitorder="little")
        in_time = taken[..., None] - reached < self._budget
        masks = jnp.where(in_time[..., None], single_bit(marks, words), 0).sum(2, dtype=U32)
        masks = jnp.where(taken[..., None] < self._budget, free.view(np.uint32)[None, None], masks)
        inner = self._answer._masks(state[..., 2:], range(self._answer.length))
        for each in sorted(set(self._offsets)):
            here = (matched == len(self._delimiter)) & (offset == each)
            masks = jnp.where(here[..., None], moved_bits(inner, each, words), masks)
        end = self._end_mask(state)
        return jnp.where(self._finished(state)[..., None], end, jnp.where(matched[..., None] < 0, 0, masks))

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        (matched, taken, offset), size = self._parts(state), len(self._delimiter)
        answering, ends, (marks, reached) = matched == size, tokens == self.end_token, self._overlaps(matched)
        reached = jnp.where(answering, size, jnp.where(tokens[..., None] == marks, reached, 0).max(-1))
        free = (
            (matched >= 0)
            & (tokens >= 0)
            & (tokens < self.vocab_size)
            & ~ends
            & (taken - reached < self._budget)
        )
        inner = self._answer._follow(state[..., 2:], tokens - offset, range(self._answer.length))
        counts = jnp.stack([reached + 1, jnp.where(~answering & (reached == size), 0, taken + 1)], -1)
        after = jnp.concatenate(
            [counts.astype(U32), jnp.where(answering[..., None], inner, state[..., 2:])], -1
        )
        finished = self._finished(state)
        allowed = jnp.where(finished, ends, jnp.where(answering, (inner != 0).any(-1), free))
        return jnp.where(allowed[..., None], jnp.where(finished[..., None], state, after), 0)
