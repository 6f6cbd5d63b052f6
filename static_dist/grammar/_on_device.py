"""A regular language as a constraint that never leaves the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import U32
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._regular._states import FINISHED, ROOT
from static_dist.grammar._regular._token_table import TokenTable

# The words of a beam's state, which are zeros if it is dead.
_AUTOMATON_STATE = 0
_TOKENS_TAKEN = 1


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
