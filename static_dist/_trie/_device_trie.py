"""One trie on the devices: what its links allow and where tokens lead, over all its segments."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import Layout, Read, count_bits_below, deposit_bits, first_bits, pack_bits, static
from static_dist._constraint import Candidates, Options
from static_dist._index import LIST, MASK, POOL, Coding
from static_dist._trie import _vntk
from static_dist._trie._vntk import Reach, Segment


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Filter:
    """Which edges each request may take. What is None costs nothing."""

    plane: jax.Array | None = None  # int32 [B], or [] for all alike: an edge needs its bit in this plane
    rows: jax.Array | None = None  # uint32 [B, E, 2]: links to the rows that have excluded edges
    closed: jax.Array | None = None  # uint32 [B, E, W]: a bit for each of those edges, by its rank

    def for_beams(self, links: jax.Array, words: int) -> tuple[jax.Array | None, jax.Array | None]:
        """Each link's plane [B, K], and its row's excluded edges [B, K, words]."""
        plane = None if self.plane is None else jnp.broadcast_to(self.plane[..., None], links.shape[:2])
        if self.rows is None or self.closed is None:
            return plane, None
        same = (links[:, :, None] == self.rows[:, None]).all(-1)
        places = jnp.where(same, lax.broadcasted_iota(jnp.int32, same.shape, 2), -1).max(-1)
        closed = jax.vmap(lambda table, at: table.at[at, :words].get(mode="clip"))(
            self.closed, jnp.maximum(places, 0)
        )
        return plane, jnp.where(places[..., None] >= 0, closed, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceTrie:
    root: jax.Array  # uint32 [2]
    segments: tuple[Segment, ...]
    reach: tuple[Reach, ...] = static()
    coding: Coding = static()
    layout: Layout = static()

    @property
    def dense_levels(self) -> int:
        return max((s.levels.stop for s in self.segments if s.words is None), default=0)

    def reach_of(self, levels: range) -> Reach:
        return functools.reduce(operator.or_, (self.reach[level] for level in levels))

    def options(self, links: jax.Array, levels: range, rules: Filter) -> Options:
        """What each link allows: candidates if every row here is short, or else masks."""
        return self._filtered(_options, levels, rules, links)

    def masks(self, links: jax.Array, levels: range, rules: Filter) -> jax.Array:
        return self._filtered(_masks, levels, rules, links)

    def only_option(self, links: jax.Array, levels: range) -> Candidates:
        """The one token that each link allows, for links with one ID below them."""
        return self._run(_only_option, levels, self.lone_only().reach_of(levels), links)

    def follow(self, links: jax.Array, tokens: jax.Array, levels: range, rules: Filter) -> jax.Array:
        return self._filtered(_follow, levels, rules, links, tokens)

    def take(self, links: jax.Array, tokens: jax.Array, options: Options, levels: range) -> jax.Array:
        """`follow`, for tokens among the links' unfiltered `options`. Those give the rank, so no row is read again."""
        return self._run(_take, levels, self.reach_of(levels), links, tokens, options)

    def lone_only(self) -> "DeviceTrie":
        """All that links with at most one ID below them need: a row of theirs has one child."""
        narrowed = (
            dataclasses.replace(reach, list_width=min(1, reach.list_width), masks=level < self.dense_levels)
            for level, reach in enumerate(self.reach)
        )
        return dataclasses.replace(self, reach=tuple(narrowed))

    def without_rows(self) -> "DeviceTrie":
        """All that links past the rows need."""
        return dataclasses.replace(
            self,
            segments=tuple(segment for segment in self.segments if segment.links is None),
            reach=tuple(Reach(tails=reach.tails, pool=reach.pool) for reach in self.reach),
        )

    def _segments_at(self, levels: range) -> tuple[Segment, ...]:
        return tuple(
            s for s in self.segments if s.levels.start < levels.stop and levels.start < s.levels.stop
        )

    def _filtered(self, step: Callable[..., Any], levels: range, rules: Filter, *arrays: jax.Array) -> Any:
        reach = self.reach_of(levels)
        return self._run(
            step, levels, reach, *arrays, *rules.for_beams(arrays[0], reach.edge_words(self.coding))
        )

    def _run(self, step: Callable[..., Any], levels: range, reach: Reach, *arrays: Any) -> Any:
        step = functools.partial(step, coding=self.coding, reach=reach)
        return self.layout.over_beams(step, self._segments_at(levels), *arrays)


# The functions below run on each device, on its own N links.


def _forced(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, coding: Coding
) -> tuple[jax.Array, jax.Array]:
    """The next token of beams on a tail, spelled out or pooled, and which beams those are."""
    tokens, forced = _vntk.tail_token(links, coding), _vntk.on_tail(links)
    for pool in (segment for segment in segments if segment.links is None):
        pooled = _vntk.kind(links) == POOL
        tokens = jnp.where(
            pooled, read(pool, functools.partial(_vntk.read_pool, coding=coding), links), tokens
        )
        forced |= pooled
    if coding.end_token is not None:
        spent = _vntk.is_spent(links)
        tokens, forced = jnp.where(spent, coding.end_token, tokens), forced | spent
    return tokens, forced


def _read_rows(read: Read, segments: tuple[Segment, ...], kernel: Any, *queries: jax.Array | None) -> Any:
    """At most one segment holds a beam's row; the others give zeros."""
    given = [query for query in queries if query is not None]
    return sum(read(segment, kernel, *given) for segment in segments if segment.links is not None)


def _options(
    read: Read,
    segments: tuple[Segment, ...],
    links: jax.Array,
    plane: jax.Array | None,
    closed: jax.Array | None,
    *,
    coding: Coding,
    reach: Reach,
) -> Options:
    token, forced = (x[:, None] for x in _forced(read, segments, links, coding))
    if not reach.rows:
        return Candidates(token, forced)
    kernel = functools.partial(_vntk.read_rows, coding=coding, reach=reach)
    window, opened = jnp.split(
        _read_rows(read, segments, kernel, links, plane), [reach.window_words(coding)], 1
    )
    if closed is not None:
        opened = ~closed if plane is None else opened & ~closed
    kinds = _vntk.kind(links)[:, None]
    if reach.list_width:
        tokens = _vntk.unpack(window, coding, reach.list_width)
        counts = jnp.where(kinds == LIST, _vntk.count(links)[:, None], 0)
        steps = jnp.arange(reach.list_width, dtype=jnp.int32)[None]
        live = (steps < counts) & first_bits(opened, reach.list_width) if opened.size else steps < counts
        if not reach.masks:
            return Candidates(jnp.where(forced, token, tokens), live | forced & (steps == 0))
    masks = jnp.where(kinds == MASK, deposit_bits(opened, window) if opened.size else window, 0)
    if reach.list_width:
        masks |= pack_bits(tokens, live, coding.mask_words)
    return masks | pack_bits(token, forced, coding.mask_words) if reach.tails else masks


def _masks(*arguments: Any, coding: Coding, reach: Reach) -> jax.Array:
    options = _options(*arguments, coding=coding, reach=reach)
    return (
        pack_bits(options.tokens, options.live, coding.mask_words)
        if isinstance(options, Candidates)
        else options
    )


def _only_option(
    read: Read, segments: tuple[Segment, ...], links: jax.Array, *, coding: Coding, reach: Reach
) -> Candidates:
    options = _options(read, segments, links, None, None, coding=coding, reach=reach)
    if isinstance(options, Candidates):
        return options
    allowed = first_bits(options, coding.vocab_size)
    return Candidates(allowed.argmax(-1, keepdims=True).astype(jnp.int32), allowed.any(-1, keepdims=True))


def _follow(
    read: Read,
    segments: tuple[Segment, ...],
    links: jax.Array,
    tokens: jax.Array,
    plane: jax.Array | None,
    closed: jax.Array | None,
    *,
    coding: Coding,
    reach: Reach,
) -> jax.Array:
    token, forced = _forced(read, segments, links, coding)
    rest, below = _rest(links, coding, reach), jnp.zeros_like(links)
    if reach.rows:
        kernel = functools.partial(_vntk.follow, coding=coding, reach=reach, with_rank=closed is not None)
        below = _read_rows(read, segments, kernel, links, tokens, plane)
    if reach.rows and closed is not None:
        below, rank = below[:, :2], below[:, 2:]
        word = jnp.take_along_axis(closed, (rank >> 5).astype(jnp.int32), axis=1, mode="clip")
        below = jnp.where(word >> (rank & 31) & 1 == 1, 0, below)
    return jnp.where((forced & (token == tokens))[:, None], rest, below)


def _take(
    read: Read,
    segments: tuple[Segment, ...],
    links: jax.Array,
    tokens: jax.Array,
    options: Options,
    *,
    coding: Coding,
    reach: Reach,
) -> jax.Array:
    if not reach.rows:
        return _rest(links, coding, reach)
    if isinstance(options, Candidates):
        ranks = (options.live & (options.tokens < tokens[:, None])).sum(-1, dtype=jnp.int32)
    else:
        ranks = count_bits_below(options, tokens)
    below = _read_rows(read, segments, functools.partial(_vntk.read_edge, coding=coding), links, ranks)
    return jnp.where(_vntk.is_row(links)[:, None], below, _rest(links, coding, reach))


def _rest(links: jax.Array, coding: Coding, reach: Reach) -> jax.Array:
    """Each tail without its first token."""
    rest = _vntk.tail_rest(links, coding)
    if reach.pool:
        rest = jnp.where(_vntk.kind(links)[:, None] == POOL, _vntk.pool_rest(links), rest)
    return rest if coding.end_token is None else jnp.where(_vntk.is_spent(links)[:, None], links, rest)
