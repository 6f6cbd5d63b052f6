"""Any grammar as a constraint whose masks come from the host, through a callback."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._base import U32, static
from static_dist._constraint import ask_host, written
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._matcher import Matcher

# The words of a beam's state: its status, the count of its tokens, and those tokens.
_STATUS = 0
_COUNT = 1
_FIRST_TOKEN = 2

# The statuses.
_DEAD = 0
_WRITING = 1
_FINISHED = 2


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
