"""Attention over a prompt that a request's beams share, and over a cache that is only appended to.

A step writes beam k's keys and values into slot k of that step, where they stay. When the beams are reordered, only
the table of each beam's ancestors follows them. The shape letters are defined in `_layers.py`; J counts slots.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._constraint import Position
from static_dist.models._layers import Layer, product, soft_cap

# Finite, so that an empty prompt, which fills up a batch, gives no NaN.
_HIDDEN = -1e30
# Queries of a long prompt attend in blocks of this many, which keeps memory linear in the prompt.
_QUERY_BLOCK = 256
_STEPS_READ = (32, 64, 128, 256, 1024, 4096)

_T = TypeVar("_T")
BiasAt = Callable[[jax.Array], jax.Array]  # gives the bias for the keys, or the queries, at some int32 places


class KeyShape(NamedTuple):
    """Of one token's keys."""

    layers: int
    groups: int
    head_size: int
    dtype: jnp.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Memory:
    """Keys and values that all beams of a request share: [N, B, G, P, D], or one layer's without the N."""

    keys: jax.Array
    values: jax.Array

    @classmethod
    def of(cls, keys: jax.Array, values: jax.Array, dtype: jnp.dtype) -> "Memory":
        """From one layer's projections [B, 1, P, G, D]."""
        return cls(*(einops.rearrange(x, "b 1 p g d -> b g p d").astype(dtype) for x in (keys, values)))

    @property
    def shape(self) -> KeyShape:
        layers, _, groups, _, head_size = self.keys.shape
        return KeyShape(layers, groups, head_size, self.keys.dtype)

    def fold(self, layer: Layer, add: Callable[[_T, "Memory", jax.Array], _T], total: _T) -> _T:
        """Calls `add(total, block, places)` for each block of one layer's keys. Here they are all one block."""
        places = jnp.arange(self.keys.shape[3], dtype=jnp.int32)
        return add(total, Memory(layer.pick(self.keys), layer.pick(self.values)), places)


class Prefix(Protocol):
    """A `Memory` of all layers, or a `PagedMemory`."""

    @property
    def shape(self) -> KeyShape: ...

    def fold(self, layer: Layer, add: Callable[[_T, Memory, jax.Array], _T], total: _T) -> _T: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What the pass over the prompts leaves for the steps."""

    prefix: Prefix  # the decoder's tokens before the output: the prompt, or T5's start token
    lengths: jax.Array  # int32 [B]: the prompts'
    encoded: Prefix | None = None  # the prompt, if an encoder read it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """The keys and values of the beams' own tokens."""

    keys: jax.Array  # [N, B, G, S, J, D]
    values: jax.Array
    ancestors: jax.Array  # int32 [B, K, S]: the slot that holds each beam's token of each step

    @classmethod
    def empty(cls, shape: KeyShape, batch: int, steps: int) -> "Cache":
        """For one beam a request. It widens when the beams do."""
        zeros = jnp.zeros((shape.layers, batch, shape.groups, steps, 1, shape.head_size), shape.dtype)
        return cls(zeros, zeros, jnp.zeros((batch, 1, steps), jnp.int32))

    def follow(self, parents: jax.Array) -> "Cache":
        """The cache of beams [B, K] that continue these `parents`."""
        ancestors = jnp.take_along_axis(self.ancestors, parents[:, :, None], axis=1, mode="clip")
        more = parents.shape[1] - self.keys.shape[4]
        if more <= 0:
            return Cache(self.keys, self.values, ancestors)
        padding = [(0, 0)] * 4 + [(0, more), (0, 0)]
        return Cache(jnp.pad(self.keys, padding), jnp.pad(self.values, padding), ancestors)

    def claim(self, step: Position, count: int) -> "Cache":
        """Gives each beam its own slot in `count` steps, from `step` on."""
        own = lax.broadcasted_iota(jnp.int32, (*self.ancestors.shape[:2], count), 1)
        return Cache(self.keys, self.values, lax.dynamic_update_slice_in_dim(self.ancestors, own, step, 2))

    def write(self, layer: Layer, step: Position, keys: jax.Array, values: jax.Array) -> "Cache":
        """Stores one layer's projections [B, K, T, G, D] in the slots that the beams have claimed."""

        def written(stored: jax.Array, new: jax.Array) -> jax.Array:
            new = einops.rearrange(new, "b k t g d -> 1 b g t k d").astype(stored.dtype)
            start = [jnp.int32(at) for at in (layer.number, 0, 0, step, 0, 0)]
            return lax.dynamic_update_slice(stored, new, start, allow_negative_indices=False)

        return Cache(written(self.keys, keys), written(self.values, values), self.ancestors)

    def read(self, layer: Layer, steps: int) -> tuple[jax.Array, jax.Array]:
        """One layer's keys and values [B, G, steps, K, D] of the first steps, from each beam's ancestors' slots.

        Attending to all slots under a mask would take work that grows with the square of the beams.
        """
        keys = layer.pick(self.keys)[:, :, :steps]
        values = layer.pick(self.values)[:, :, :steps]
        if keys.shape[3] == 1:
            return keys, values
        slots = einops.rearrange(self.ancestors[..., :steps], "b k s -> b 1 s k 1")
        take = functools.partial(jnp.take_along_axis, indices=slots, axis=3, mode="clip")
        return take(keys), take(values)


def bias_for(visible: jax.Array, by_head: jax.Array | float = 0.0) -> jax.Array:
    """What to add to the scores, float32 [B, G, T, H, keys], from bool [B, T, keys]. Any axis but the last may be 1."""
    return jnp.where(visible[:, None, :, None, :], by_head, jnp.float32(_HIDDEN))


def attend(queries: jax.Array, memory: Memory, bias: jax.Array, cap: float | None = None) -> jax.Array:
    """[B, K, T, G × H × D], from scaled queries [B, K, T, G, H, D]. A `cap` bounds the scores."""
    weights = jax.nn.softmax(_scores(queries, memory, bias, cap))
    return _merge_heads(product("bgkthp,bgpd->bgkthd", weights, memory.values))


def attend_in_blocks(
    queries: jax.Array, memory: Memory, bias_at: BiasAt, cap: float | None = None
) -> jax.Array:
    """`attend` for a whole prompt. `bias_at(places)` gives the bias for the queries at int32 `places` [T]."""
    count = queries.shape[2]
    if count <= _QUERY_BLOCK:
        return attend(queries, memory, bias_at(jnp.arange(count, dtype=jnp.int32)), cap)
    blocks = -(-count // _QUERY_BLOCK)
    size = -(-count // blocks)
    padded = jnp.pad(queries, [(0, 0), (0, 0), (0, blocks * size - count), (0, 0), (0, 0), (0, 0)])

    @jax.checkpoint  # or a gradient would keep the scores of all blocks
    def block(start: jax.Array) -> jax.Array:
        places = start + jnp.arange(size, dtype=jnp.int32)
        return attend(lax.dynamic_slice_in_dim(padded, start, size, 2), memory, bias_at(places), cap)

    attended = lax.map(block, jnp.arange(blocks, dtype=jnp.int32) * size)
    return einops.rearrange(attended, "block b k t e -> b k (block t) e")[:, :, :count]


class _Softmax(NamedTuple):
    """Attention over the keys so far, before its division. Each array is [B, G, K, T, H, 1 or D]."""

    peak: jax.Array
    total: jax.Array
    attended: jax.Array


def attend_to_prefix(
    queries: jax.Array, layer: Layer, prefix: Prefix, bias_at: BiasAt, cap: float | None = None
) -> jax.Array:
    """`attend` over one layer of `prefix`. `bias_at(places)` gives the bias for the keys at those places."""
    attended = jnp.zeros_like(einops.rearrange(queries, "b k t g h d -> b g k t h d"))
    nothing = _Softmax(attended[..., :1] + _HIDDEN, attended[..., :1], attended)
    return _with_prefix(nothing, queries, layer, prefix, bias_at, cap)


def attend_with_cache(
    queries: jax.Array,
    layer: Layer,
    *,
    prefix: Prefix,
    prefix_bias_at: BiasAt,
    cache: Cache,
    cache_bias: jax.Array,
    written: Position,
    cap: float | None = None,
) -> jax.Array:
    """`attend` over each beam's own tokens, whose bias is by step, and over the shared `prefix`.

    The cache has room for the longest output, and most are far shorter. So it is read only a little beyond the steps
    that are `written`, except on a GPU, which would have to wait for the host to choose how far.
    """

    def over_first(steps: int) -> _Softmax:
        keys, values = cache.read(layer, steps)
        scores = soft_cap(product("bktghd,bgskd->bgkths", queries, keys), cap)
        scores += cache_bias[:, :, None, ..., :steps]
        peak = lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        return _Softmax(
            peak, weights.sum(-1, keepdims=True), product("bgkths,bgskd->bgkthd", weights, values)
        )

    def as_far_as_needed() -> _Softmax:
        too_short = (jnp.array(stops, jnp.int32) < written).sum()
        return lax.switch(too_short, [functools.partial(over_first, steps) for steps in (*stops, room)])

    room = cache.ancestors.shape[2]
    stops = [steps for steps in _STEPS_READ if 2 * steps <= room]
    whole = functools.partial(over_first, room)
    own = lax.platform_dependent(cuda=whole, rocm=whole, default=as_far_as_needed) if stops else whole()
    return _with_prefix(own, queries, layer, prefix, prefix_bias_at, cap)


def _with_prefix(
    so_far: _Softmax, queries: jax.Array, layer: Layer, prefix: Prefix, bias_at: BiasAt, cap: float | None
) -> jax.Array:
    def add(so_far: _Softmax, block: Memory, places: jax.Array) -> _Softmax:
        scores = _scores(queries, block, bias_at(places), cap)
        peak = lax.stop_gradient(jnp.maximum(so_far.peak, scores.max(-1, keepdims=True)))
        weights = jnp.exp(scores - peak)
        kept = jnp.exp(so_far.peak - peak)
        attended = so_far.attended * kept + product("bgkthp,bgpd->bgkthd", weights, block.values)
        return _Softmax(peak, so_far.total * kept + weights.sum(-1, keepdims=True), attended)

    whole = prefix.fold(layer, add, so_far)
    return _merge_heads(whole.attended / whole.total)


def _scores(queries: jax.Array, memory: Memory, bias: jax.Array, cap: float | None) -> jax.Array:
    # One matrix product for each request and group, whose rows are all the beams' queries.
    rows = einops.rearrange(queries, "b k t g h d -> b g (k t h) d")
    scores = soft_cap(product("bgrd,bgpd->bgrp", rows, memory.keys), cap)
    _, beams, count, *_ = queries.shape
    return einops.rearrange(scores, "b g (k t h) p -> b g k t h p", k=beams, t=count) + bias[:, :, None]


def _merge_heads(attended: jax.Array) -> jax.Array:
    return einops.rearrange(attended, "b g k t h d -> b k t (g h d)")
