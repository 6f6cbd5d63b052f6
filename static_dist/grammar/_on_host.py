"""Any grammar as a constraint whose masks come from the host, through a callback."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._base import U32, static
from static_dist._constraint import written
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._matcher import Matcher

HEAD_WORDS = 2  # a state is its status, the count of its tokens, and those tokens
_GOING, _ENDED = 1, 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostGrammar(Grammar):
    """A step only records its token. If that was forbidden, the next mask is empty."""

    _matcher: Matcher = static()
    _reason: str = static()
    _status: Any = dataclasses.field(
        default_factory=lambda: np.uint32(_GOING)
    )  # once placed, it brings the mesh

    @property
    def host_reason(self) -> str:
        return self._reason

    def _accepts(self, tokens: list[int]) -> bool:
        return self._matcher.accepts(tokens)

    def _start(self, batch: int, beams: int) -> jax.Array:
        return jnp.zeros((batch, beams, HEAD_WORDS + self.length), U32).at[..., 0].set(self._status)

    def _finished(self, state: jax.Array) -> jax.Array:
        return state[..., 0] == _ENDED

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        def ask(_read: Any, _segments: Any, state: jax.Array) -> jax.Array:
            counts = jnp.where(state[:, 0] == 0, -1, state[:, 1].astype(jnp.int32))
            shape = jax.ShapeDtypeStruct((len(state), self._matcher.words), U32)
            return jax.pure_callback(self._matcher.masks, shape, counts, state[:, HEAD_WORDS:])

        masks = self._layout.over_beams(ask, (), state)  # each device asks about its own beams
        must_end = self._finished(state) | (state[..., 1] == self.length - 1)
        return jnp.where(must_end[..., None], masks & self._end_mask(state), masks)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        count, ends = state[..., 1], tokens == self.end_token
        goes_on = (
            (state[..., 0] == _GOING) & (count < self.length - 1) & (tokens >= 0) & (tokens < self.vocab_size)
        )
        head = jnp.stack([jnp.where(ends, U32(_ENDED), U32(_GOING)), jnp.where(ends, count, count + 1)], -1)
        history = written(state[..., HEAD_WORDS:], tokens.astype(U32), count[..., None].astype(jnp.int32))
        allowed = jnp.where(ends, state[..., 0] != 0, goes_on)
        return jnp.where(allowed[..., None], jnp.concatenate([head, history], -1), 0)
