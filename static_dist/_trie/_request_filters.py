"""Each request's rules on the devices, and what they come to for each of its beams."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._trie._host_choice import DeferredFilters

NO_RULE = -1  # in place of a slot's number, for a request that has no filter or no boost


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamFilters:
    """Which edges of its row each beam may take, and whose boosts it reads. What is None costs nothing."""

    subset_bits: jax.Array | None = None  # int32 [N]: the bit of `EDGE_SETS` that an edge must have
    filter_slots: jax.Array | None = None  # int32 [N]
    boost_slots: jax.Array | None = None  # int32 [N]
    closed_edges: jax.Array | None = None  # uint32 [N, words]: by rank, the edges that exclusions have closed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoweredEdges:
    """For each request, the edges of either trie whose boost its exclusions have lowered."""

    rows: jax.Array  # uint32 [B, capacity, 2]: the link to the edge's row
    ranks: jax.Array  # int32 [B, capacity]: its place in that row
    boosts: jax.Array  # float32 [B, capacity]: -inf if no item is left below it

    def over_edges(self, links: jax.Array, ranks: jax.Array, boosts: jax.Array) -> jax.Array:
        """`boosts` [B, K], of the edges of these `ranks` in the rows `links`, with the lower ones in their place."""
        matches = _same_links(links, self.rows) & (ranks[:, :, None] == self.ranks[:, None])
        return jnp.minimum(boosts, jnp.where(matches, self.boosts[:, None], jnp.inf).min(-1))

    def over_rows(self, links: jax.Array, boosts: jax.Array) -> jax.Array:
        """The same for `boosts` [B, K, ranks] of whole rows."""

        def lower(boosts: jax.Array, beams: jax.Array, ranks: jax.Array, lowered: jax.Array) -> jax.Array:
            return boosts.at[beams, ranks].min(lowered, mode="drop", wrap_negative_indices=False)

        # Each entry is written for one beam on its row. Any other beams on that row copy from that one.
        beams = _last_match(_same_links(self.rows, links))
        boosts = jax.vmap(lower)(boosts, beams, self.ranks, self.boosts)
        twins = _last_match(_same_links(links, links))
        return jax.vmap(lambda boosts, twins: boosts.at[twins].get(mode="clip"))(boosts, twins)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RequestFilters:
    """Which edges each request may take, and what it gains by them. What is None costs nothing.

    Attributes:
      subset_bits: int32 [B], or [] for all requests alike: the bit of `EDGE_SETS` that an edge must have.
      closed_rows: uint32 [B, capacity, 2]: links to the rows in which a request's exclusions have closed edges.
      closed_edges: uint32 [B, capacity, W]: for each of those rows, a bit for each closed edge, by its rank.
      filter_slots: int32 [B]: the slot of `Segment.filters` whose bit an edge must have, or NO_RULE.
      boost_slots: int32 [B]: the slot of `Segment.boosts` that holds the request's, or NO_RULE.
      root_boosts: float32 [B, tries]: the largest boost in each trie.
      lowered: where exclusions have taken the best item from below an edge.
      deferred: the requests that have none of these, because the host chooses their beams.
    """

    subset_bits: jax.Array | None = None
    closed_rows: jax.Array | None = None
    closed_edges: jax.Array | None = None
    filter_slots: jax.Array | None = None
    boost_slots: jax.Array | None = None
    root_boosts: jax.Array | None = None
    lowered: LoweredEdges | None = None
    deferred: DeferredFilters | None = None

    @property
    def is_empty(self) -> bool:
        return not jax.tree.leaves(self)

    @property
    def batch_size(self) -> int | None:
        """None if all requests are treated alike."""
        return next((len(array) for array in jax.tree.leaves(self) if array.ndim), None)

    def only_boosts(self) -> "RequestFilters":
        """For edges that are known to be allowed."""
        return RequestFilters(
            boost_slots=self.boost_slots, root_boosts=self.root_boosts, lowered=self.lowered
        )

    def for_beams(self, links: jax.Array, words: int) -> BeamFilters:
        """The filters of each of `links`, with the first `words` words of its row's closed edges."""

        def look_up(table: jax.Array, entries: jax.Array) -> jax.Array:
            return table.at[entries, :words].get(mode="clip")

        by_request = BeamFilters(self.subset_bits, self.filter_slots, self.boost_slots)
        filters = jax.tree.map(lambda array: jnp.broadcast_to(array[..., None], links.shape[:2]), by_request)
        if self.closed_rows is None or self.closed_edges is None:
            return filters
        entries = _last_match(_same_links(links, self.closed_rows))
        closed_edges = jax.vmap(look_up)(self.closed_edges, jnp.maximum(entries, 0))
        return dataclasses.replace(filters, closed_edges=jnp.where(entries[..., None] >= 0, closed_edges, 0))


def _same_links(links: jax.Array, others: jax.Array) -> jax.Array:
    """bool [B, n, m], from links [B, n, 2] and [B, m, 2]."""
    low, high = (links[:, :, None, word] == others[:, None, :, word] for word in (0, 1))
    return low & high


def _last_match(matches: jax.Array) -> jax.Array:
    """int32 [B, n]: the last place in each row of `matches` [B, n, m] that is True, or -1."""
    return jnp.where(matches, lax.broadcasted_iota(jnp.int32, matches.shape, 2), -1).max(-1)
