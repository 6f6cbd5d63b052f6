"""The index on the devices, and the three pure steps that walk it: start, mask and advance."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from static_dist import _checks, _format, _vntk
from static_dist._format import Coding
from static_dist._layout import Layout, Read
from static_dist._vntk import Reach, Segment, static

Position = int | jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """Each beam's allowed tokens, ascending, as a short list."""

    tokens: jax.Array  # int32 [B, K, C]
    live: jax.Array  # bool [B, K, C]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constraint:
    """An index placed on devices by `sharding.place`. It is a pytree: pass it to `jax.jit` as an argument.

    A state is a pytree of [batch, beams, ...] arrays whose meaning is private. Reorder it as you do a cache.
    `position` is how many tokens the beams have taken. It is optional, but as a Python int it lets the kernel
    read no more than that level needs.
    """

    _root: jax.Array  # uint32 [2]
    _segments: tuple[Segment, ...]
    _reach: tuple[Reach, ...] = static()
    _coding: Coding = static()
    _layout: Layout = static()

    @property
    def length(self) -> int:
        """Tokens in an ID."""
        return len(self._reach)

    @property
    def vocab_size(self) -> int:
        return self._coding.vocab_size

    def start(self, batch_size: int, beams: int = 1) -> Any:
        """The state of beams that have no token yet."""
        shape = _checks.check_integer("batch_size", batch_size, 1), _checks.check_integer("beams", beams, 1)
        return _start(self, shape)

    def mask(self, state: Any, *, position: Position | None = None) -> jax.Array:
        """bool [batch, beams, vocab_size]: the codes that each beam may take next. None, once it is whole."""
        return _mask(self, _checked(state), self._levels(position))

    def advance(self, state: Any, tokens: Any, *, position: Position | None = None) -> Any:
        """The state after `tokens`, codes [batch, beams]. A beam given a forbidden code allows nothing more."""
        tokens, shape = jnp.asarray(tokens), _checked(state).shape[:2]
        if tokens.shape != shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers {list(shape)}, not {tokens.dtype}{list(tokens.shape)}")
        return _advance(self, state, tokens.astype(jnp.int32), self._levels(position))

    def _levels(self, position: Position | None) -> range:
        """The levels at which beams at `position` may stand."""
        if position is None or isinstance(position, jax.Array):
            return range(self.length)
        position = _checks.check_integer("position", position, 0, self.length - 1)
        return range(position, position + 1)

    def _reach_of(self, levels: range) -> Reach:
        return functools.reduce(operator.or_, (self._reach[level] for level in levels))

    def _options(self, state: jax.Array, levels: range) -> Candidates | jax.Array:
        """What each beam allows: candidates if every row here is short, or else masks, uint32 [B, K, W]."""
        return self._run(_options, levels, self._reach_of(levels), state)

    def _only_option(self, state: jax.Array, levels: range) -> Candidates:
        """The one token that each beam allows, for beams with one ID below them."""
        dense = any(segment.words is None for segment in self._segments_at(levels))
        reach = self._reach_of(levels)
        reach = dataclasses.replace(reach, list_width=min(1, reach.list_width), masks=dense)
        return self._run(_only_option, levels, reach, state)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        return self._run(_follow, levels, self._reach_of(levels), state, tokens)

    def _lone(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams with at most one ID below them."""
        return _vntk.is_lone(state) | (_vntk.kind(state) == 0)

    def _past_rows(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that will read no more rows, being on a tail or dead."""
        return ~_vntk.is_row(state)

    def _without_rows(self) -> "Constraint":
        """All that beams past the rows need."""
        return dataclasses.replace(
            self,
            _segments=tuple(segment for segment in self._segments if segment.links is None),
            _reach=tuple(Reach(tails=reach.tails, pool=reach.pool) for reach in self._reach),
        )

    def _segments_at(self, levels: range) -> tuple[Segment, ...]:
        return tuple(
            s for s in self._segments if s.levels.start < levels.stop and levels.start < s.levels.stop
        )

    def _run(self, step: Callable[..., Any], levels: range, reach: Reach, *arrays: jax.Array) -> Any:
        step = functools.partial(step, coding=self._coding, reach=reach)
        return self._layout.over_beams(step, self._segments_at(levels), *arrays)


def _checked(state: Any) -> jax.Array:
    if np.ndim(state) != 3 or state.shape[2] != 2 or state.dtype != jnp.uint32:
        raise ValueError("state must come from this constraint's start or advance, with axes [batch, beams]")
    return state


@functools.partial(jax.jit, static_argnums=1)
def _start(constraint: Constraint, shape: tuple[int, int]) -> jax.Array:
    return constraint._layout.partition(lambda root: jnp.broadcast_to(root, (*shape, 2)), *shape)(
        constraint._root
    )


@functools.partial(jax.jit, static_argnums=2)
def _mask(constraint: Constraint, state: jax.Array, levels: range) -> jax.Array:
    def allowed(constraint: Constraint, state: jax.Array) -> jax.Array:
        return constraint._run(_allowed, levels, constraint._reach_of(levels), state)

    return constraint._layout.partition(allowed, *state.shape[:2])(constraint, state)


@functools.partial(jax.jit, static_argnums=3)
def _advance(constraint: Constraint, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
    follow = functools.partial(Constraint._follow, levels=levels)
    return constraint._layout.partition(follow, *tokens.shape)(constraint, state, tokens)


def _forced(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, coding: Coding
) -> tuple[jax.Array, jax.Array]:
    """The next token of beams on a tail, spelled out or pooled, and which beams those are."""
    tokens, forced = _vntk.tail_token(links, coding), _vntk.on_tail(links)
    for pool in (segment for segment in segments if segment.links is None):
        pooled = _vntk.kind(links) == _format.POOL
        tokens = jnp.where(
            pooled, read(pool, functools.partial(_vntk.read_pool, coding=coding), links), tokens
        )
        forced |= pooled
    return tokens, forced


def _read_rows(read: Read, segments: tuple[Segment, ...], kernel: Any, *queries: jax.Array) -> Any:
    """At most one segment holds a beam's row; the others give zeros."""
    return sum(read(segment, kernel, *queries) for segment in segments if segment.links is not None)


def _options(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, *, coding: Coding, reach: Reach
) -> Candidates | jax.Array:
    token, forced = (x[:, None] for x in _forced(read, segments, links, coding))
    if not reach.list_width and not reach.masks:
        return Candidates(token, forced)
    window = _read_rows(read, segments, functools.partial(_vntk.read_rows, coding=coding, reach=reach), links)
    kinds = _vntk.kind(links)[:, None]
    tokens, live = token, forced
    if reach.list_width:
        counts = jnp.where(kinds == _format.LIST, _vntk.count(links)[:, None], forced.astype(jnp.int32))
        tokens = jnp.where(forced, token, _vntk.unpack(window, coding, reach.list_width))
        live = jnp.arange(reach.list_width, dtype=jnp.int32)[None] < counts
    if not reach.masks:
        return Candidates(tokens, live)
    if reach == Reach(masks=True):
        return window
    return jnp.where(kinds == _format.MASK, window, _vntk.pack_bits(tokens, live, coding))


def _only_option(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, *, coding: Coding, reach: Reach
) -> Candidates:
    options = _options(read, segments, links, coding=coding, reach=reach)
    if isinstance(options, Candidates):
        return options
    allowed = bits_to_codes(options, coding.vocab_size)
    return Candidates(allowed.argmax(-1, keepdims=True).astype(jnp.int32), allowed.any(-1, keepdims=True))


def _allowed(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, *, coding: Coding, reach: Reach
) -> jax.Array:
    options = _options(read, segments, links, coding=coding, reach=reach)
    if isinstance(options, Candidates):
        options = _vntk.pack_bits(options.tokens, options.live, coding)
    return bits_to_codes(options, coding.vocab_size)


def _follow(
    read: Read,
    segments: tuple[Segment, ...],
    links: jax.Array,
    tokens: jax.Array,
    *,
    coding: Coding,
    reach: Reach,
) -> jax.Array:
    token, forced = _forced(read, segments, links, coding)
    rest = _vntk.tail_rest(links, coding)
    if reach.pool:
        rest = jnp.where(_vntk.kind(links)[:, None] == _format.POOL, _vntk.pool_rest(links), rest)
    kernel = functools.partial(_vntk.follow, coding=coding, reach=reach)
    return jnp.where(
        (forced & (token == tokens))[:, None], rest, _read_rows(read, segments, kernel, links, tokens)
    )


def bits_to_codes(masks: jax.Array, vocab_size: int) -> jax.Array:
    """bool [..., V] from uint32 [..., W]."""
    return einops.rearrange(_vntk.unpack_bits(masks), "... w bit -> ... (w bit)")[..., :vocab_size]
