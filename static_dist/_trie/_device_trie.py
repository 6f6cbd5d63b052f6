"""One trie across the devices: what its links [B, K, 2] allow, and where tokens lead."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from static_dist._base import Layout, Read, static
from static_dist._constraint import Candidates, Options
from static_dist._index import Coding
from static_dist._trie import _links
from static_dist._trie._local_trie import LocalTrie
from static_dist._trie._request_filters import BeamFilters, RequestFilters
from static_dist._trie._segment import LinkKinds, Segment
from static_dist._trie.host_tier._host_segment import HostSegment

_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceTrie:
    """Its steps are those of `LocalTrie`. Their `levels` are the levels at which the beams may stand."""

    root: jax.Array  # uint32 [2]: a link
    segments: tuple[Segment, ...]
    level_kinds: tuple[LinkKinds, ...] = static()
    coding: Coding = static()
    layout: Layout = static()
    dense_levels: int = static()
    on_host: tuple[HostSegment, ...] = ()  # what lies below `segments`, if the devices hold only the top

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
        self,
        links: jax.Array,
        boosts: jax.Array | None,
        tokens: jax.Array,
        levels: range,
        filters: RequestFilters,
    ) -> tuple[jax.Array, jax.Array | None]:
        """The links after `tokens` and, if the beams have `boosts` [B, K], those too: 0 for a dead link."""
        beam_filters = self._beam_filters(filters, links, levels)
        followed = self._run(LocalTrie.follow, levels, links, tokens, beam_filters)
        if boosts is None:
            return followed.links, None
        if followed.ranks is not None and followed.boosts is not None:
            of_edges = followed.boosts
            if filters.lowered is not None:
                of_edges = filters.lowered.over_edges(links, followed.ranks, of_edges)
            boosts = jnp.where(_links.is_row(links), of_edges, boosts)
        return followed.links, jnp.where(_links.is_dead(followed.links), 0, boosts)

    def boosts_by_rank(
        self, links: jax.Array, boosts: jax.Array, levels: range, filters: RequestFilters
    ) -> jax.Array:
        """float32 [B, K, edges]: the boost after each of a link's tokens in turn, whether it is allowed or not."""
        if not self.kinds_at(levels).has_rows:
            return boosts[..., None]
        beam_filters = self._beam_filters(filters.only_boosts(), links, levels)
        of_edges = self._run(LocalTrie.boosts_by_rank, levels, links, beam_filters)
        if filters.lowered is not None:
            of_edges = filters.lowered.over_rows(links, of_edges)
        return jnp.where(_links.is_row(links)[..., None], of_edges, boosts[..., None])

    def boosts_by_token(
        self, links: jax.Array, boosts: jax.Array, levels: range, filters: RequestFilters
    ) -> jax.Array:
        """float32 [B, K, 32 W]: the boost after each token, or -inf if the link has no such token."""
        by_rank = self.boosts_by_rank(links, boosts, levels, filters)
        beam_filters = self._beam_filters(filters, links, levels)
        return self._run(LocalTrie.boosts_by_token, levels, links, by_rank, beam_filters)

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

    def for_lists(self, levels: range) -> "DeviceTrie":
        """A cheaper trie, for links at these levels that are not masks."""
        narrowed = tuple(
            dataclasses.replace(kinds, has_masks=False) if level in levels else kinds
            for level, kinds in enumerate(self.level_kinds)
        )
        return dataclasses.replace(self, level_kinds=narrowed)

    def for_tails(self) -> "DeviceTrie":
        """A cheaper trie, for links that are tails or dead. It has no rows."""
        pools = tuple(segment for segment in self.segments if segment.is_pool)
        narrowed = tuple(
            dataclasses.replace(kinds, widest_list=0, has_masks=False) for kinds in self.level_kinds
        )
        on_host = tuple(segment for segment in self.on_host if segment.is_pool)
        return dataclasses.replace(
            self, segments=pools, on_host=on_host, level_kinds=narrowed, dense_levels=0
        )

    def _beam_filters(self, filters: RequestFilters, links: jax.Array, levels: range) -> BeamFilters:
        return filters.for_beams(links, self.kinds_at(levels).edge_bit_words(self.coding))

    def _run(self, step: Callable[..., _Result], levels: range, *per_beam: object) -> _Result:
        """Runs a step on each device, with that device's beams of the pytrees `per_beam` [B, K, ...]."""

        def on_device(read: Read, segments: tuple[Segment | HostSegment, ...], *own_beams: object) -> _Result:
            return step(LocalTrie(read, segments, self.coding, self.kinds_at(levels)), *own_beams)

        segments: tuple[Segment | HostSegment, ...] = (*self.segments, *self.on_host)
        needed = tuple(
            segment
            for segment in segments
            if segment.levels.start < levels.stop and levels.start < segment.levels.stop
        )
        return self.layout.over_beams(on_device, needed, *per_beam)
