"""A grammar as a constraint: on the device for a regular language, and for any other through a callback to the host."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from static_dist._base import U32, Layout, static
from static_dist._constraint import PackedConstraint, Sizes, ask_host, written
from static_dist.grammar._engine import Matcher
from static_dist.grammar._regular._automaton import FINISHED, ROOT, TokenTable

# On the device: the words of a beam's state, which are zeros if it is dead.
_AUTOMATON_STATE = 0
_TOKENS_TAKEN = 1

# On the host: the words of a beam's state are its status, the count of its tokens, and those tokens.
_STATUS = 0
_COUNT = 1
_FIRST_TOKEN = 2

# The statuses.
_DEAD = 0
_WRITING = 1
_FINISHED = 2


@dataclasses.dataclass(frozen=True)
class Grammar(PackedConstraint):
    """The token sequences whose text is in a language, each followed by the end token.

    Made by `from_regex`, `from_json_schema` and `from_lark`.
    """

    _grammar_sizes: Sizes = static()
    _placement: Layout = dataclasses.field(default=Layout(), kw_only=True, metadata={"static": True})

    @property
    def on_device(self) -> bool:
        """Whether masks are made on the devices. If not, each step calls back to the host."""
        return self.host_reason is None

    @property
    @abc.abstractmethod
    def host_reason(self) -> str | None:
        """Why this constraint runs on the host, or None if it does not."""

    def accepts(self, token_ids: ArrayLike) -> bool:
        """Whether these tokens are a whole, valid output, whatever `max_length` is.

        Args:
          token_ids: one list of tokens. End tokens may follow the text.
        """
        tokens = np.asarray(token_ids)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ValueError(f"token_ids must be one list of integers, not {token_ids!r:.60}")
        text = tokens[: np.count_nonzero(tokens != self.end_token)].tolist()
        is_text = all(0 <= token < self.vocab_size and token != self.end_token for token in text)
        return is_text and self._accepts(text)

    @abc.abstractmethod
    def _accepts(self, tokens: list[int]) -> bool: ...

    @property
    def _sizes(self) -> Sizes:
        return self._grammar_sizes

    @property
    def _layout(self) -> Layout:
        return self._placement

    def needed_codes(self) -> int:
        assert self.end_token is not None
        return self.end_token + 1

    def _placed(self, layout: Layout, put: Callable[[np.ndarray], jax.Array]) -> "Grammar":
        copied = jax.tree.map(lambda table: put(np.asarray(table)), self)
        return dataclasses.replace(copied, _placement=layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceGrammar(Grammar):
    """It allows only tokens after which the output can still be finished within its length."""

    _table: TokenTable = dataclasses.field(kw_only=True)

    @property
    def host_reason(self) -> None:
        return None

    def _accepts(self, tokens: list[int]) -> bool:
        table = jax.tree.map(np.asarray, self._table)
        state = ROOT
        for token_class in table.class_of.ravel()[[*tokens, self.end_token]]:
            state = table.next[state, token_class]
        return bool(state == FINISHED)

    def _start(self, batch: int, beams: int) -> jax.Array:
        return jnp.broadcast_to(jnp.array([ROOT, 0], U32), (batch, beams, 2))

    def _finished(self, state: jax.Array) -> jax.Array:
        return state[..., _AUTOMATON_STATE] == FINISHED

    def _can_finish(self, targets: jax.Array, taken: jax.Array) -> jax.Array:
        """Whether one more token, which leads to `targets`, leaves enough of the length to finish."""
        needed = jnp.take(self._table.tokens_needed, targets, mode="clip")
        return taken.astype(jnp.int32) + needed < self.length

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        targets = jnp.take(self._table.next, state[..., _AUTOMATON_STATE], axis=0, mode="clip")
        allowed_classes = self._can_finish(targets, state[..., _TOKENS_TAKEN, None])  # [B, K, classes]
        allowed = jnp.take(allowed_classes, self._table.class_of, axis=-1, mode="clip")  # [B, K, W, 32]
        return (allowed.astype(U32) << lax.broadcasted_iota(U32, allowed.shape, 3)).sum(-1, dtype=U32)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        classes = jnp.take(self._table.class_of.ravel(), tokens, mode="clip")
        targets = jnp.asarray(self._table.next).at[state[..., _AUTOMATON_STATE], classes].get(mode="clip")
        taken = state[..., _TOKENS_TAKEN]
        allowed = self._can_finish(targets, taken) & (tokens >= 0) & (tokens < self.vocab_size)
        # A finished beam stops counting, so that it can take the end token for ever.
        after = jnp.stack([targets.astype(U32), jnp.where(targets == FINISHED, 0, taken + 1)], -1)
        return self._keep(after, allowed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostGrammar(Grammar):
    """A step only records its token. If that was forbidden, the next mask is empty, and `_confirm` fails."""

    _matcher: Matcher = static()
    _reason: str = static()
    # This constraint's only array. Once it is placed, it brings the mesh into the programs that use it.
    _first_status: jax.Array | np.uint32 = dataclasses.field(default_factory=lambda: np.uint32(_WRITING))

    @property
    def host_reason(self) -> str:
        return self._reason

    def _accepts(self, tokens: list[int]) -> bool:
        return self._matcher.accepts(tokens)

    def _start(self, batch: int, beams: int) -> jax.Array:
        state = jnp.zeros((batch, beams, _FIRST_TOKEN + self.length), U32)
        return state.at[..., _STATUS].set(self._first_status)

    def _finished(self, state: jax.Array) -> jax.Array:
        return state[..., _STATUS] == _FINISHED

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        counts = jnp.where(state[..., _STATUS] == _DEAD, -1, state[..., _COUNT].astype(jnp.int32))
        mask = jax.ShapeDtypeStruct((self._matcher.words,), U32)
        masks = self._ask_host(self._matcher.masks, mask, counts, state[..., _FIRST_TOKEN:])
        must_end = self._finished(state) | (counts == self.length - 1)
        return jnp.where(must_end[..., None], masks & self._end_mask(state), masks)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        status = state[..., _STATUS]
        count = state[..., _COUNT]
        ends = tokens == self.end_token
        is_token = (tokens >= 0) & (tokens < self.vocab_size)
        may_write = (status == _WRITING) & (count < self.length - 1) & is_token
        new_status = jnp.where(ends, U32(_FINISHED), U32(_WRITING))
        new_count = jnp.where(ends, count, count + 1)
        history = written(state[..., _FIRST_TOKEN:], tokens.astype(U32), count[..., None].astype(jnp.int32))
        after = jnp.concatenate([new_status[..., None], new_count[..., None], history], -1)
        return self._keep(after, jnp.where(ends, status != _DEAD, may_write))

    def _confirm(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        return self._ask_host(self._matcher.accepts_each, jax.ShapeDtypeStruct((), bool), lengths, tokens)

    def _ask_host(
        self,
        answer: Callable[[np.ndarray, np.ndarray], np.ndarray],
        for_one_beam: jax.ShapeDtypeStruct,
        counts: jax.Array,
        tokens: jax.Array,
    ) -> jax.Array:
        """Each device calls `answer` with the `counts` [N] and `tokens` [N, L] of its own beams."""

        def ask(_read: object, _segments: object, counts: jax.Array, tokens: jax.Array) -> jax.Array:
            result = jax.ShapeDtypeStruct((len(counts), *for_one_beam.shape), for_one_beam.dtype)
            message = jnp.column_stack([counts, tokens.astype(jnp.int32)])
            return ask_host(lambda rows: answer(rows[:, 0], rows[:, 1:]), result, message)

        return self._layout.over_beams(ask, (), counts, tokens)
