"""One trie across the devices: what its links [B, K, 2] allow, and where tokens lead."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import Layout, Read, static
from static_dist._constraint import Candidates, Options
from static_dist._index import Coding
from static_dist._trie._local_trie import BeamFilters, LocalTrie
from static_dist._trie._segment import LinkKinds, Segment

_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RequestFilters:
    """Which edges each request may take. What is None costs nothing.

    Attributes:
      subset_bits: int32 [B], or [] for all requests alike: the bit of `EDGE_SETS` that an edge must have.
      closed_rows: uint32 [B, capacity, 2]: links to the rows in which a request's exclusions have closed edges.
      closed_edges: uint32 [B, capacity, W]: for each of those rows, a bit for each closed edge, by its rank.
    """

    subset_bits: jax.Array | None = None
    closed_rows: jax.Array | None = None
    closed_edges: jax.Array | None = None

    @property
    def is_empty(self) -> bool:
        return not jax.tree.leaves(self)

    @property
    def batch_size(self) -> int | None:
        """None if all requests are treated alike."""
        return next((len(array) for array in jax.tree.leaves(self) if array.ndim), None)

    def for_beams(self, links: jax.Array, words: int) -> BeamFilters:
        """The filters of each of `links`, with the first `words` words of its row's closed edges."""
        subset_bits = None
        if self.subset_bits is not None:
            subset_bits = jnp.broadcast_to(self.subset_bits[..., None], links.shape[:2])
        if self.closed_rows is None or self.closed_edges is None:
            return BeamFilters(subset_bits)

        def look_up(table: jax.Array, entries: jax.Array) -> jax.Array:
            return table.at[entries, :words].get(mode="clip")

        matches = (links[:, :, None] == self.closed_rows[:, None]).all(-1)
        entries = jnp.where(matches, lax.broadcasted_iota(jnp.int32, matches.shape, 2), -1).max(-1)
        closed_edges = jax.vmap(look_up)(self.closed_edges, jnp.maximum(entries, 0))
        return BeamFilters(subset_bits, jnp.where(entries[..., None] >= 0, closed_edges, 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceTrie:
    """Its steps are those of `LocalTrie`. Their `levels` are the levels at which the beams may stand."""

    root: jax.Array  # uint32 [2]: a link
    segments: tuple[Segment, ...]
    level_kinds: tuple[LinkKinds, ...] = static()
    coding: Coding = static()
    layout: Layout = static()

    @property
    def dense_levels(self) -> int:
        return max((segment.levels.stop for segment in self.segments if segment.is_dense), default=0)

    def kinds_at(self, levels: range) -> LinkKinds:
        return functools.reduce(operator.or_, (self.level_kinds[level] for level in levels))

    def options(self, links: jax.Array, levels: range, filters: RequestFilters) -> Options:
        return self._run(LocalTrie.options, levels, links, self._beam_filters(filters, links, levels))

    def masks(self, links: jax.Array, levels: range, filters: RequestFilters) -> jax.Array:
        return self._run(LocalTrie.masks, levels, links, self._beam_filters(filters, links, levels))

    def only_option(self, links: jax.Array, levels: range) -> Candidates:
        """The one token that each link allows, for links with at most one ID below them."""
        return self.for_single_ids()._run(LocalTrie.only_option, levels, links)

    def follow(
        self, links: jax.Array, tokens: jax.Array, levels: range, filters: RequestFilters
    ) -> jax.Array:
        return self._run(LocalTrie.follow, levels, links, tokens, self._beam_filters(filters, links, levels))

    def take(self, links: jax.Array, tokens: jax.Array, options: Options, levels: range) -> jax.Array:
        return self._run(LocalTrie.take, levels, links, tokens, options)

    def for_single_ids(self) -> "DeviceTrie":
        """A cheaper trie, for links with at most one ID below them. A row of theirs has one edge."""
        narrowed = tuple(
            dataclasses.replace(
                kinds, widest_list=min(1, kinds.widest_list), has_masks=level < self.dense_levels
            )
            for level, kinds in enumerate(self.level_kinds)
        )
        return dataclasses.replace(self, level_kinds=narrowed)

    def for_tails(self) -> "DeviceTrie":
        """A cheaper trie, for links that are tails or dead. It has no rows."""
        pools = tuple(segment for segment in self.segments if segment.is_pool)
        narrowed = tuple(
            dataclasses.replace(kinds, widest_list=0, has_masks=False) for kinds in self.level_kinds
        )
        return dataclasses.replace(self, segments=pools, level_kinds=narrowed)

    def _beam_filters(self, filters: RequestFilters, links: jax.Array, levels: range) -> BeamFilters:
        return filters.for_beams(links, self.kinds_at(levels).edge_bit_words(self.coding))

    def _run(self, step: Callable[..., _Result], levels: range, *per_beam: object) -> _Result:
        """Runs a step on each device, with that device's beams of the pytrees `per_beam` [B, K, ...]."""

        def on_device(read: Read, segments: tuple[Segment, ...], *own_beams: object) -> _Result:
            return step(LocalTrie(read, segments, self.coding, self.kinds_at(levels)), *own_beams)

        needed = tuple(
            segment
            for segment in self.segments
            if segment.levels.start < levels.stop and levels.start < segment.levels.stop
        )
        return self.layout.over_beams(on_device, needed, *per_beam)
