"""Prompts' keys and values in a pool of pages, which a program reads through a table.

Such a program serves prompts of any length, at a cost that follows the longest in its batch. The devices that split
a batch's requests each have pages of their own, and are called lanes here. The shape letters are those of
`_layers.py`; L counts lanes, and C the pages of one.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import PAGE_TOKENS, static
from static_dist.models._attention import KeyShape, Memory
from static_dist.models._layers import Layer

_T = TypeVar("_T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    # [L, N × C, G, PAGE_TOKENS, D], as unsigned integers: to write a page of bfloat16, a CPU would convert them all.
    keys: jax.Array
    values: jax.Array
    hidden: jax.Array  # float32 [L, C, E]: the input of the output layer after each page's last token
    dtype: jnp.dtype = static()

    @classmethod
    def empty(cls, shape: KeyShape, width: int, *, lanes: int, pages: int) -> "Pool":
        size = (lanes, shape.layers * pages, shape.groups, PAGE_TOKENS, shape.head_size)
        bits = jnp.zeros(size, f"uint{8 * shape.dtype.itemsize}")
        return cls(bits, bits, jnp.zeros((lanes, pages, width), jnp.float32), shape.dtype)

    def read(self, layer: Layer, pages: jax.Array) -> Memory:
        """One layer's part of int32 `pages` [B, count]."""

        def taken(bits: jax.Array) -> jax.Array:
            found = _take(bits, layer.number * self.hidden.shape[1] + pages)
            return lax.bitcast_convert_type(einops.rearrange(found, "b n g t d -> b g (n t) d"), self.dtype)

        return Memory(taken(self.keys), taken(self.values))

    def write(self, layer: Layer, pages: jax.Array, memory: Memory) -> "Pool":
        """The reverse of `read`. Nothing is written for a page of -1."""
        rows = jnp.where(pages < 0, -1, layer.number * self.hidden.shape[1] + pages)

        def written(bits: jax.Array, new: jax.Array) -> jax.Array:
            new = einops.rearrange(new, "b g (n t) d -> b n g t d", t=PAGE_TOKENS)
            return _put(bits, rows, lax.bitcast_convert_type(new, bits.dtype))

        return dataclasses.replace(
            self, keys=written(self.keys, memory.keys), values=written(self.values, memory.values)
        )

    def with_hidden(self, pages: jax.Array, hidden: jax.Array) -> "Pool":
        """`hidden` [B, 1, E] is that of `pages` [B, 1]."""
        return dataclasses.replace(self, hidden=_put(self.hidden, pages, hidden))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedMemory:
    """Stands for a `Memory` of all layers."""

    pool: Pool
    # int32 [B, blocks, pages]: each prompt's pages in order, and then any of its own. A block is attended to at once.
    table: jax.Array
    blocks_in_use: jax.Array  # int32 []

    @property
    def shape(self) -> KeyShape:
        _, rows, groups, _, head_size = self.pool.keys.shape
        return KeyShape(rows // self.pool.hidden.shape[1], groups, head_size, self.pool.dtype)

    def fold(self, layer: Layer, add: Callable[[_T, Memory, jax.Array], _T], total: _T) -> _T:
        """As `Memory.fold`."""
        size = self.table.shape[2] * PAGE_TOKENS

        def add_block(number: jax.Array, total: _T) -> _T:
            pages = lax.dynamic_index_in_dim(self.table, number, 1, keepdims=False)
            return add(total, self.pool.read(layer, pages), number * size + jnp.arange(size, dtype=jnp.int32))

        if self.table.shape[1] == 1:
            return add_block(jnp.int32(0), total)
        return lax.fori_loop(jnp.int32(0), self.blocks_in_use, add_block, total)

    def last_hidden(self, lengths: jax.Array) -> jax.Array:
        """[B, 1, E]."""
        pages = self.table.reshape(len(lengths), -1)
        last = jnp.take_along_axis(pages, (lengths[:, None] - 1) // PAGE_TOKENS, axis=1, mode="clip")
        return _take(self.pool.hidden, last)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pieces:
    """What one pass reads: a page of a prompt in each row, or for an encoder a whole prompt."""

    tokens: jax.Array  # int32 [B, T], padded on the right
    starts: jax.Array  # int32 [B]: the first token's place in its prompt
    counts: jax.Array  # int32 [B]: of the tokens
    pages: jax.Array  # int32 [B, T / PAGE_TOKENS]: where the keys go, or -1 for nowhere


def _take(by_lane: jax.Array, rows: jax.Array) -> jax.Array:
    """[B, count, ...]: for each request, these `rows` [B, count] of its own lane's part of an array."""
    take = jax.vmap(lambda lane, own: jnp.take(lane, own, axis=0, mode="clip"))
    return take(by_lane, rows.reshape(len(by_lane), -1)).reshape(*rows.shape, *by_lane.shape[2:])


def _put(by_lane: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    """The reverse of `_take`, but for rows of -1."""
    lanes, size, *entry = by_lane.shape
    put = jax.vmap(lambda lane, own, values: lane.at[own].set(values, mode="drop"))
    return put(by_lane, jnp.where(rows < 0, size, rows).reshape(lanes, -1), new.reshape(lanes, -1, *entry))
