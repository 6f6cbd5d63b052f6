"""A list of distinct items: the index, a separator, and the index again."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import (
    MAX_VOCAB_SIZE,
    TokenLayout,
    bit_at,
    check_integer,
    mask_words,
    single_bit,
    static,
)
from static_dist._constraint import Sizes, choose_state, in_model_tokens
from static_dist._index import Index
from static_dist._lists._distinct import DistinctIds, IdsSoFar, ManyItems, WrittenId, check_catalog
from static_dist._trie import IndexConstraint

MAX_ITEMS = 256
MAX_SEPARATOR = 64
MAX_LIST_TOKENS = 2**15

# In place of the count of IDs that a beam has yet to write.
_FINISHED = 0
_DEAD = -1


def list_of(
    index: IndexConstraint,
    count: int,
    *,
    separator: Sequence[int] = (),
    offsets: int | Sequence[int] = 0,
    token_map: ArrayLike | None = None,
    end_token: int | None = None,
) -> "ListConstraint":
    """Holds an output to `count` IDs with no item twice, or to fewer if the request's rules leave no more.

    An ID uses up all its allowed items, and may be written if it has one that is not used yet. The result's tokens
    are in the model's vocabulary, so search it with no offsets and no token map. Call this outside `jax.jit`.

    Args:
      index: placed, and restricted as needed, but with no boost.
      count: of the IDs in an output.
      separator: the model's tokens between two IDs. Where lengths vary, they take the place of the end token of
        every ID but the last, so no ID may hold the first of them.
      offsets: where code 0 lies in the model's vocabulary: one offset, or one for each level.
      token_map: in place of `offsets`, the model's token for each code, as in `beam_search`.
      end_token: pads the results, and is not scored. By default the lowest token that no list has, which the model
        may lack. IDs of varying length that have a separator bring their own, which ends the list and is scored.
    """
    placing = TokenLayout.of(offsets, token_map, check_catalog("index", index).length, index.vocab_size)
    constraint = ListConstraint.of(index, count, separator, placing, end_token)
    if constraint._replaces_end:
        is_separator = placing.host_table(index.vocab_size) == separator[0]
        if (is_separator & index.index.codes_in_use()).any():
            raise ValueError(
                f"some IDs hold the separator's first token, {separator[0]}, so a list could be read in two ways; "
                "choose another separator, such as a new line"
            )
    return constraint


def list_length(index: Index | IndexConstraint, count: int, separator: Sequence[int]) -> int:
    """The most tokens in a list."""
    between = len(separator) if index.end_token is None else max(0, len(separator) - 1)
    length = count * index.length + (count - 1) * between
    if length > MAX_LIST_TOKENS:
        raise ValueError(
            f"a list of {count} IDs may have {length:,} tokens, and the most is {MAX_LIST_TOKENS:,}"
        )
    return length


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ListState:
    left: jax.Array  # int32 [B, K]: the IDs to write, with this one
    gap: jax.Array  # int32 [B, K]: the tokens of the separator that must come first
    ids: IdsSoFar


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ListConstraint(ManyItems):
    """Made by `list_of`."""

    _placing: TokenLayout
    _count: int = static()
    _separator: tuple[int, ...] = static()
    _list_sizes: Sizes = static()
    _replaces_end: bool = static()  # whether the separator stands for the end token of the ID before it

    @classmethod
    def of(
        cls,
        index: IndexConstraint,
        count: int,
        separator: Sequence[int],
        placing: TokenLayout,
        end_token: int | None,
    ) -> "ListConstraint":
        """`list_of`, for a caller who knows that no allowed ID holds the separator."""
        count = check_integer("count", count, 1, MAX_ITEMS)
        if np.ndim(separator) != 1 or len(separator) > MAX_SEPARATOR:
            raise ValueError(
                f"separator must be a list of at most {MAX_SEPARATOR} tokens, not {separator!r:.60}"
            )
        marks = tuple(
            check_integer("separator", t, 0, MAX_VOCAB_SIZE - 1) for t in np.asarray(separator).tolist()
        )
        table = placing.host_table(index.vocab_size)
        if (table == np.arange(index.vocab_size)).all():  # as the map of a text is, and offsets are quicker
            placing = TokenLayout.of(0, None, index.length, index.vocab_size)
        in_lists = np.union1d(table[table >= 0], marks)
        replaces_end = index.end_token is not None and bool(marks)
        if replaces_end:
            own, *others = np.unique(table[:, index.end_token]).tolist()
            if others or own in marks or end_token not in (None, own):
                raise ValueError(
                    "with a separator, IDs of varying length take one offset or one row of a token map, and bring "
                    "their own end_token, which the separator must not hold"
                )
            end_token = own
        elif end_token is None:
            end_token = int(np.setdiff1d(np.arange(len(in_lists) + 1), in_lists)[0])
        elif end_token in in_lists:
            raise ValueError(
                f"end_token must be no code's token, and not in the separator, as {end_token} is"
            )
        end_token = check_integer("end_token", end_token, 0, MAX_VOCAB_SIZE - 1)
        sizes = Sizes(int(max(in_lists[-1], end_token)) + 1, list_length(index, count, marks), end_token)
        return cls(DistinctIds.of(index, count * index.length), placing, count, marks, sizes, replaces_end)

    @property
    def _sizes(self) -> Sizes:
        return self._list_sizes

    @property
    def _has_levels(self) -> bool:
        return False

    def needed_codes(self) -> int:
        placing = self._placing
        of_ids = placing.table_width or max(placing.offsets) + self._ids.index.needed_codes()
        return max(of_ids, max(self._separator, default=0) + 1)

    def _start(self, batch: int, beams: int) -> _ListState:
        zeros = jnp.zeros((batch, beams), jnp.int32)
        return _ListState(left=zeros + self._count, gap=zeros, ids=self._ids.start(batch, beams))

    def _finished(self, state: _ListState) -> jax.Array:
        return state.left == _FINISHED

    def _dead(self, state: _ListState) -> jax.Array:
        return state.left == _DEAD

    def _keep(self, state: _ListState, live: jax.Array) -> _ListState:
        return dataclasses.replace(state, left=jnp.where(live, state.left, _DEAD))

    def _masks(self, state: _ListState, levels: range) -> jax.Array:
        ids = state.ids
        words = mask_words(self.vocab_size)
        masks = in_model_tokens(ids.allowed, self._placing, ids.depth, range(self._ids.index.length), words)
        if self._separator:
            marks = jnp.array(self._separator, jnp.int32)
            next_mark = single_bit(marks[-state.gap], words)
            if self._replaces_end:
                goes_on = self._ids.may_end(ids) & (state.left > 1) & self._ids.leaves_more(ids)
                masks = choose_state(goes_on, masks & ~self._end_mask(state) | next_mark, masks)
            masks = choose_state(state.gap > 0, next_mark, masks)
        masks = choose_state(self._finished(state), self._end_mask(state), masks)
        return jnp.where(self._dead(state)[..., None], 0, masks)

    def _follow(self, state: _ListState, tokens: jax.Array, levels: range) -> _ListState:
        allowed = bit_at(self._masks(state, levels), tokens[..., None])[..., 0]
        index = self._ids.index
        codes = self._placing.codes(tokens, state.ids.depth, range(index.length))
        if self._replaces_end:
            assert index.end_token is not None
            codes = jnp.where(tokens == self._separator[0], index.end_token, codes)
        moves = allowed & (state.gap == 0) & ~self._finished(state)
        ids = self._ids.step(state.ids, codes, moves)
        is_whole = moves & (ids.depth == 0)
        left = jnp.where(ids.allowed.any(-1), state.left - 1, _FINISHED)
        after = _ListState(
            left=jnp.where(is_whole, left, state.left),
            gap=jnp.where(is_whole, len(self._separator) - self._replaces_end, jnp.maximum(state.gap - 1, 0)),
            ids=ids,
        )
        return self._keep(after, allowed)

    def _split(self, tokens: Sequence[int]) -> list[WrittenId]:
        index = self._ids.index
        table = self._placing.table
        ids = []
        codes: list[int] = []
        rest = iter([*tokens, *self._separator[:1]] if self._replaces_end and tokens else tokens)
        for token in rest:
            if self._replaces_end and token == self._separator[0]:
                code = index.end_token
            elif table is None:
                code = token - self._placing.offsets[len(codes)]
            else:
                code = int(np.argmax(table[len(codes) % len(table)] == token))
            if code is not None and code != index.end_token:
                codes.append(code)
            if code == index.end_token or len(codes) == index.length:
                ids.append(WrittenId(codes, continues=True))
                codes = []
                for _ in self._separator[self._replaces_end :]:
                    next(rest, None)
        return ids
