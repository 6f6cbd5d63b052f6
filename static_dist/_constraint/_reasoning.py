"""A free span, a delimiter, and then any constraint."""

import dataclasses
import functools
from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import (
    MAX_VOCAB_SIZE,
    U32,
    WORD_BITS,
    Layout,
    TokenLayout,
    check_integer,
    first_bits,
    mask_words,
    moved_bits,
    pack_bits,
    single_bit,
    static,
)
from static_dist._constraint._adapter import check_constraint
from static_dist._constraint._interface import Constraint, State, choose_state
from static_dist._constraint._packed import Candidates, Options, PackedConstraint, Phase, Sizes, Tails

MAX_BUDGET = 2**15
MAX_DELIMITER = 64


def reason_first(
    answer: Constraint,
    *,
    delimiter: Sequence[int],
    budget: int,
    vocab_size: int | None = None,
    offsets: int | Sequence[int] = 0,
    end_token: int | None = None,
    token_map: ArrayLike | None = None,
) -> "ReasoningConstraint":
    """Lets the model write freely up to `delimiter`, and then holds it to `answer`.

    The result's tokens are in the model's vocabulary, so search it with no offsets and no token map.

    Args:
      answer: any constraint, placed and restricted as needed.
      delimiter: tokens. The model may write them at any time, and must once it has used its budget.
      budget: the most tokens before the delimiter.
      vocab_size: the model's tokens; by default, as many as the answer needs.
      offsets: where the answer's code 0 lies in the model's vocabulary: one offset, or one for each level.
      end_token: pads the results, and is forbidden in the free span. An answer that has an end token gives its own.
      token_map: in place of `offsets`, the model's token for each of the answer's codes, as in `beam_search`.
    """
    inner = check_constraint(answer)
    if isinstance(token_map, jax.core.Tracer):
        raise ValueError("reason_first needs the token map's values: call it outside jax.jit")
    placing = TokenLayout.of(offsets, token_map, inner.length, inner.vocab_size)
    least = placing.table_width or max(placing.offsets) + inner.vocab_size
    vocab_size = check_integer(
        "vocab_size", least if vocab_size is None else vocab_size, least, MAX_VOCAB_SIZE
    )
    end_token = check_integer("end_token", _end_token(inner, placing, end_token), 0, vocab_size - 1)
    if np.ndim(delimiter) != 1 or not 1 <= len(delimiter) <= MAX_DELIMITER:
        raise ValueError(f"delimiter must be a list of 1 to {MAX_DELIMITER} tokens, not {delimiter!r:.60}")
    marks = tuple(check_integer("delimiter", t, 0, vocab_size - 1) for t in np.asarray(delimiter).tolist())
    if end_token in marks:
        raise ValueError(f"delimiter must not hold the end token, {end_token}")
    return ReasoningConstraint(
        _answer=inner,
        _answer_tokens=placing,
        _delimiter=marks,
        _budget=check_integer("budget", budget, 0, MAX_BUDGET),
        _vocab_size=vocab_size,
        _end_token=end_token,
        _answer_levels=range(inner.length),
    )


def _end_token(answer: Constraint, placing: TokenLayout, given: int | None) -> int:
    """The answer's own end token in the model's vocabulary, or else the one given."""
    table = placing.host_table(answer.vocab_size)
    if answer.end_token is None:
        if given is None or given in table:
            raise ValueError(
                "an answer of fixed length needs vocab_size, and an end_token that is none of its codes"
            )
        return given
    ends = np.unique(table[:, answer.end_token]).tolist()
    if len(ends) > 1 or given not in (None, ends[0]):
        raise ValueError(
            "an answer of varying length takes one offset, or one row of a token map, and brings its own end_token"
        )
    return ends[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ReasoningState:
    matched: jax.Array  # int32 [B, K]: tokens of the delimiter so far; -1 if dead
    taken: jax.Array  # int32 [B, K]: tokens in the free span or, once the delimiter is whole, in the answer
    answer: State


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReasoningConstraint(PackedConstraint):
    """Made by `reason_first`."""

    _answer: PackedConstraint
    _answer_tokens: TokenLayout
    _delimiter: tuple[int, ...] = static()
    _budget: int = static()
    _vocab_size: int = static()
    _end_token: int = static()
    _answer_levels: range = static()  # where in the answer the beams may stand
    _all_answering: bool = static(default=False)  # in a view for beams that have all left the free span

    def answers(self, tokens: ArrayLike) -> np.ndarray:
        """[..., the answer's length]: what follows the delimiter in `result.tokens`, as the answer's own codes."""
        tokens = np.asarray(tokens)
        if tokens.shape[-1:] != (self.length,):
            raise ValueError(f"tokens must have {self.length} columns, not the shape {list(tokens.shape)}")
        codes = _answer_codes(tokens.astype(np.int32), self._answer_tokens, self._delimiter)
        return np.asarray(codes).astype(tokens.dtype)

    @property
    def _sizes(self) -> Sizes:
        length = self._budget + len(self._delimiter) + self._answer.length
        return Sizes(self._vocab_size, length, self._end_token)

    @property
    def _layout(self) -> Layout:
        return self._answer._layout

    @property
    def _batch_size(self) -> int | None:
        return self._answer._batch_size

    @property
    def _has_levels(self) -> bool:
        return self._answer._has_levels

    def _start(self, batch: int, beams: int) -> _ReasoningState:
        zeros = jnp.zeros((batch, beams), jnp.int32)
        return _ReasoningState(matched=zeros, taken=zeros, answer=self._answer._start(batch, beams))

    def _finished(self, state: _ReasoningState) -> jax.Array:
        return self._answer._finished(state.answer)

    def _dead(self, state: _ReasoningState) -> jax.Array:
        return state.matched < 0

    def _keep(self, state: _ReasoningState, live: jax.Array) -> _ReasoningState:
        return _ReasoningState(
            jnp.where(live, state.matched, -1), state.taken, self._answer._keep(state.answer, live)
        )

    def _answering(self, state: _ReasoningState) -> jax.Array:
        return state.matched == len(self._delimiter)

    def _overlaps(self, matched: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The delimiter's distinct tokens, and how much of it each would leave matched; both [B, K, tokens]."""
        delimiter = self._delimiter
        marks = sorted(set(delimiter))

        def overlap(text: tuple[int, ...]) -> int:
            return max(size for size in range(len(text) + 1) if text[len(text) - size :] == delimiter[:size])

        table = [[overlap((*delimiter[:count], mark)) for mark in marks] for count in range(len(delimiter))]
        reached = jnp.array(table, jnp.int32).take(matched, 0, mode="clip")
        return jnp.broadcast_to(jnp.array(marks, jnp.int32), reached.shape), reached

    def _masks(self, state: _ReasoningState, levels: range) -> jax.Array:
        return self._whole_masks(self._answer._masks(state.answer, self._answer_levels), state)

    def _whole_masks(self, of_answer: jax.Array, state: _ReasoningState) -> jax.Array:
        words = mask_words(self.vocab_size)
        masks = in_model_tokens(of_answer, self._answer_tokens, state.taken, self._answer_levels, words)
        if not self._all_answering:
            masks = choose_state(self._answering(state), masks, self._free_masks(state))
        masks = jnp.where(self._dead(state)[..., None], 0, masks)
        return choose_state(self._finished(state), self._end_mask(state), masks)

    def _free_masks(self, state: _ReasoningState) -> jax.Array:
        """Any token but the end token; once the budget is used, only those that go on with the delimiter."""
        words = mask_words(self.vocab_size)
        tokens = np.arange(words * WORD_BITS)
        free = np.packbits((tokens < self.vocab_size) & (tokens != self.end_token), bitorder="little")
        marks, reached = self._overlaps(state.matched)
        in_time = state.taken[..., None] - reached < self._budget
        forced = jnp.where(in_time[..., None], single_bit(marks, words), 0).sum(2, dtype=U32)
        return jnp.where(state.taken[..., None] < self._budget, free.view(np.uint32)[None, None], forced)

    def _follow(self, state: _ReasoningState, tokens: jax.Array, levels: range) -> _ReasoningState:
        answering = self._answering(state)
        marks, reached = self._overlaps(state.matched)
        matched = jnp.where(tokens[..., None] == marks, reached, 0).max(-1)
        in_vocab = (tokens >= 0) & (tokens < self.vocab_size) & (tokens != self.end_token)
        free_allows = ~self._dead(state) & in_vocab & (state.taken - matched < self._budget)
        in_free = _ReasoningState(
            matched, jnp.where(matched == len(self._delimiter), 0, state.taken + 1), state.answer
        )

        codes = self._answer_tokens.codes(tokens, state.taken, self._answer_levels)
        answer = self._answer._follow(state.answer, codes, self._answer_levels)
        in_answer = _ReasoningState(state.matched, state.taken + 1, answer)

        finished = self._finished(state)
        allowed = jnp.where(answering, ~self._answer._dead(answer), free_allows)
        after = choose_state(finished, state, choose_state(answering, in_answer, in_free))
        return self._keep(after, jnp.where(finished, tokens == self.end_token, allowed))

    def _confirm(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        codes = _answer_codes(tokens, self._answer_tokens, self._delimiter)
        counted = codes >= 0
        if self._answer.end_token is not None:
            counted &= codes != self._answer.end_token
        return self._answer._confirm(codes, counted.sum(-1, dtype=jnp.int32))

    def needed_codes(self) -> int:
        placing = self._answer_tokens
        of_answer = placing.table_width or max(placing.offsets) + self._answer.needed_codes()
        return max(of_answer, self._end_token + 1, max(self._delimiter) + 1)

    # The answer's boosts. In the free span, every beam can still reach the best of them.

    @property
    def _is_boosted(self) -> bool:
        return self._answer._is_boosted

    def _boost(self, state: _ReasoningState) -> jax.Array:
        return self._answer._boost(state.answer)

    def _option_boosts(self, state: _ReasoningState, options: Options, levels: range) -> jax.Array:
        answer = self._answer
        unchanged = self._boost(state)[..., None]
        if not answer._branches(self._answer_levels):
            columns = options.tokens.shape[-1] if isinstance(options, Candidates) else self.vocab_size
            return jnp.broadcast_to(unchanged, (*state.taken.shape, columns))
        if isinstance(options, Candidates):
            listed = answer._options(state.answer, self._answer_levels)
            assert isinstance(listed, Candidates)
            boosts = answer._option_boosts(state.answer, listed, self._answer_levels)
            if self._answer_tokens.table is not None:
                _, boosts = lax.sort_key_val(self._listed_tokens(listed, state), boosts)
        else:
            masks = answer._masks(state.answer, self._answer_levels)
            by_code = answer._option_boosts(state.answer, masks, self._answer_levels)
            boosts = jnp.take_along_axis(by_code, self._code_of_each_token(state.taken), -1, mode="clip")
        return choose_state(self._answering(state) & ~self._finished(state), boosts, unchanged)

    def _code_of_each_token(self, taken: jax.Array) -> jax.Array:
        """int32 [B, K, vocab_size], at the answer's level `taken`. It is anything for a token that is no code's."""
        placing = self._answer_tokens
        if placing.table is None:
            tokens = lax.broadcasted_iota(jnp.int32, (*taken.shape, self.vocab_size), 2)
            return placing.codes(tokens, taken[..., None], self._answer_levels)
        rows, codes = jnp.indices(placing.table.shape, jnp.int32)
        tokens = jnp.where(placing.table < 0, self.vocab_size, placing.table)
        inverse = jnp.zeros((len(rows), self.vocab_size), jnp.int32).at[rows, tokens].set(codes, mode="drop")
        return inverse.take(taken, 0, mode="clip")

    # The answer's shortcuts, which apply once every beam has left the free span.

    def _options(self, state: _ReasoningState, levels: range) -> Options:
        if not self._all_answering:
            return self._masks(state, levels)
        options = self._answer._options(state.answer, self._answer_levels)
        if isinstance(options, Candidates):
            return self._whole_candidates(options, state)
        return self._whole_masks(options, state)

    def _only_option(self, state: _ReasoningState, levels: range) -> Candidates:
        return self._whole_candidates(self._answer._only_option(state.answer, self._answer_levels), state)

    def _whole_candidates(self, of_answer: Candidates, state: _ReasoningState) -> Candidates:
        tokens = self._listed_tokens(of_answer, state)
        if self._answer_tokens.table is not None:  # a map need not keep the codes' order
            tokens = jnp.sort(tokens)
        return Candidates(tokens, tokens < self.vocab_size)

    def _listed_tokens(self, of_answer: Candidates, state: _ReasoningState) -> jax.Array:
        """The model's token for each of the answer's candidates, or `vocab_size` if it is not live."""
        taken = jnp.broadcast_to(state.taken[..., None], of_answer.tokens.shape)
        tokens = self._answer_tokens.tokens(of_answer.tokens, taken, self._answer_levels)
        tokens = jnp.where(of_answer.live & (tokens >= 0), tokens, self.vocab_size)
        first = lax.broadcasted_iota(jnp.int32, tokens.shape, 2) == 0
        return choose_state(self._finished(state), jnp.where(first, self._end_token, self.vocab_size), tokens)

    def _past_free_span(self, state: _ReasoningState) -> jax.Array:
        return self._answering(state) | self._dead(state)

    def _settled(self, state: _ReasoningState) -> jax.Array:
        return self._past_free_span(state) & self._answer._settled(state.answer)

    def _branches(self, levels: range) -> bool:
        return not self._all_answering or self._answer._branches(self._answer_levels)

    def _view(self, answer: PackedConstraint, first_level: int) -> "ReasoningConstraint":
        """Beams began their answers at different times, so they may stand at any level from the first on."""
        levels = range(first_level, answer.length)
        return dataclasses.replace(self, _answer=answer, _answer_levels=levels, _all_answering=True)

    def _phases(self, levels: range) -> list[Phase]:
        def all_past(phase: Phase, state: _ReasoningState) -> jax.Array:
            past = ((state.taken >= phase.levels.stop) | self._ended(state)).all()
            if phase.until is not None:
                past |= phase.until(state.answer)
            return past & self._past_free_span(state).all()

        first, *rest = self._answer._phases(self._answer_levels)
        views = [self, *(self._view(phase.view, phase.levels.start) for phase in rest)]
        return [
            Phase(view, levels, functools.partial(all_past, phase))
            for view, phase in zip(views, [first, *rest], strict=True)
        ]

    def _tails(self, levels: range) -> Tails | None:
        tails = self._answer._tails(self._answer_levels)
        if tails is None:
            return None
        return Tails(
            self._view(tails.view, tails.levels.start),
            levels,
            lambda state: self._past_free_span(state) & tails.reached(state.answer),
        )


def in_model_tokens(
    masks: jax.Array, placing: TokenLayout, taken: jax.Array, levels: range, words: int
) -> jax.Array:
    """uint32 [B, K, words]: the `masks` of beams at the levels `taken`, with each code's bit in its token's place."""
    tokens = placing.row(taken)
    if tokens is not None:
        allowed = first_bits(masks, tokens.shape[-1]) & (tokens >= 0)
        tokens, allowed = (einops.rearrange(array, "b k v -> (b k) v") for array in (tokens, allowed))
        return pack_bits(tokens, allowed, words).reshape(*taken.shape, words)
    offset = jnp.broadcast_to(placing.offset(taken, levels), taken.shape)
    moved = jnp.zeros((*taken.shape, words), U32)
    for each in sorted({placing.offsets[level] for level in levels}):
        moved = choose_state(offset == each, moved_bits(masks, each, words), moved)
    return moved


@functools.partial(jax.jit, static_argnums=2)
def _answer_codes(tokens: jax.Array, placing: TokenLayout, delimiter: tuple[int, ...]) -> jax.Array:
    """int32 [..., the answer's length]: the codes after the first delimiter, or -1 where there is none."""
    levels = range(len(placing.offsets))
    starts = tokens.shape[-1] - len(levels) - len(delimiter) + 1
    found = functools.reduce(
        jnp.logical_and, (tokens[..., place : place + starts] == mark for place, mark in enumerate(delimiter))
    )
    positions = lax.broadcasted_iota(jnp.int32, (*tokens.shape[:-1], len(levels)), tokens.ndim - 1)
    first = found.argmax(-1, keepdims=True).astype(jnp.int32) + len(delimiter)
    codes = placing.codes(jnp.take_along_axis(tokens, first + positions, -1), positions, levels)
    return jnp.where(found.any(-1, keepdims=True), codes, -1)
