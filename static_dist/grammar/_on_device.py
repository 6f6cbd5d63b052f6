"""A regular language as a constraint that never leaves the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import U32
from static_dist.grammar._automaton import FINISHED, ROOT
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._token_table import TokenTable

STATE_WORDS = 2  # the automaton's state, and the tokens taken


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceGrammar(Grammar):
    """It allows only tokens after which the output can still be finished within its length."""

    _table: TokenTable = dataclasses.field(kw_only=True)

    @property
    def host_reason(self) -> None:
        return None

    def _accepts(self, tokens: list[int]) -> bool:
        state, table = ROOT, jax.tree.map(np.asarray, self._table)
        for kind in table.class_of.ravel()[[*tokens, self.end_token]]:
            state = table.next[state, kind]
        return bool(state == FINISHED)

    def _start(self, batch: int, beams: int) -> jax.Array:
        return jnp.broadcast_to(jnp.array([ROOT, 0], U32), (batch, beams, STATE_WORDS))

    def _finished(self, state: jax.Array) -> jax.Array:
        return state[..., 0] == FINISHED

    def _in_time(self, targets: jax.Array, taken: jax.Array) -> jax.Array:
        return jnp.take(self._table.needs, targets, mode="clip") + taken.astype(jnp.int32) < self.length

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        targets = jnp.take(self._table.next, state[..., 0], axis=0, mode="clip")
        allowed = jnp.take(self._in_time(targets, state[..., 1:]), self._table.class_of, axis=-1, mode="clip")
        return (allowed.astype(U32) << lax.broadcasted_iota(U32, allowed.shape, 3)).sum(-1, dtype=U32)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        kinds = jnp.take(self._table.class_of.ravel(), tokens, mode="clip")
        targets = jnp.asarray(self._table.next).at[state[..., 0], kinds].get(mode="clip").astype(U32)
        allowed = self._in_time(targets, state[..., 1]) & (tokens >= 0) & (tokens < self.vocab_size)
        taken = jnp.where(targets == FINISHED, 0, state[..., 1] + 1)
        return jnp.where(allowed[..., None], jnp.stack([targets, taken], -1), 0)
