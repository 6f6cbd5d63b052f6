"""Which of a model's tokens stands for each code: a run of tokens from an offset on, or any by a table."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from static_dist._base._checks import per_level
from static_dist._base._pytrees import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenLayout:
    """The checked form of the `offsets` and `token_map` arguments."""

    table: jax.Array | np.ndarray | None  # int32 [L or 1, V]; -1 for a code with no token
    offsets: tuple[int, ...] = static()  # one for each level; zeros if there is a table
    table_width: int = static(default=0)  # one more than the table's largest token; 0 if it is traced

    @classmethod
    def of(
        cls, offsets: int | Sequence[int], token_map: ArrayLike | None, length: int, vocab_size: int
    ) -> "TokenLayout":
        checked = per_level("offsets", offsets, length, 0)
        if token_map is None:
            return cls(None, checked)
        if any(checked):
            raise ValueError("give offsets or token_map, not both")
        traced = isinstance(token_map, jax.core.Tracer)
        table = jnp.asarray(token_map) if traced else np.asarray(token_map)
        if table.shape not in ((length, vocab_size), (1, vocab_size)) or table.dtype.kind not in "iu":
            raise ValueError(
                f"token_map must be integers [length={length}, vocab_size={vocab_size}], or one such row for "
                f"every level, not {table.dtype}{list(table.shape)}"
            )
        return cls(table.astype(np.int32), checked, 0 if traced else _check_table(np.asarray(table)))

    def host_table(self, vocab_size: int, model_size: int | None = None) -> np.ndarray:
        """int [L or 1, V]: the table, or the one that the offsets stand for, with -1 from `model_size` on."""
        if self.table is not None:
            return np.asarray(self.table)
        offsets = self.offsets if len(set(self.offsets)) > 1 else self.offsets[:1]
        table = np.add.outer(offsets, np.arange(vocab_size))
        return table if model_size is None else np.where(table < model_size, table, -1)

    def offset(self, position: int | jax.Array, levels: range) -> int | jax.Array:
        """The offset at `position`, which is among `levels`. It is an int if they all have the same."""
        if len({self.offsets[level] for level in levels}) == 1:
            return self.offsets[levels.start]
        return jnp.asarray(self.offsets, jnp.int32).take(position, mode="clip")

    def row(self, position: int | jax.Array) -> jax.Array | None:
        """int32 [..., V]: the table's tokens at `position`, one for all beams or one for each."""
        return None if self.table is None else jnp.asarray(self.table).take(position, 0, mode="clip")

    def tokens(self, codes: jax.Array, position: int | jax.Array, levels: range) -> jax.Array:
        """The token of each code, or -1. `position` is one for all the codes, or one for each."""
        if self.table is None:
            return codes + self.offset(position, levels)
        rows = jnp.broadcast_to(jnp.asarray(position, jnp.int32), codes.shape)
        return jnp.asarray(self.table).at[rows, codes].get(mode="clip")

    def codes(self, tokens: jax.Array, position: int | jax.Array, levels: range) -> jax.Array:
        """The reverse of `tokens`. A token that is no code's gives a number outside the codes."""
        rows = self.row(jnp.broadcast_to(jnp.asarray(position, jnp.int32), tokens.shape))
        if rows is None:
            return tokens - self.offset(position, levels)
        same = (rows == tokens[..., None]) & (rows >= 0)
        return jnp.where(same.any(-1), same.argmax(-1).astype(jnp.int32), -1)


def _check_table(table: np.ndarray) -> int:
    if table.min() < -1 or table.max() >= 2**31 - 1:
        raise ValueError("token_map must hold the model's tokens, and -1 for a code that has none")
    ordered = np.sort(table)
    repeats = np.argwhere((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0))
    if len(repeats):
        level, place = repeats[0]
        raise ValueError(f"token_map gives two codes of level {level} the token {ordered[level, place]}")
    return int(table.max()) + 1
