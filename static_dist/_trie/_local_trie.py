"""One step of the trie as one device runs it, on its own N links: rows from the kernel, joined with tails."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import (
    U32,
    WORD_BITS,
    Read,
    count_bits_below,
    deposit_bits,
    first_bits,
    pack_bits,
)
from static_dist._constraint import Candidates, Options, first_option
from static_dist._index import LIST, MASK, POOL, Coding
from static_dist._trie import _by_token, _links, _vntk
from static_dist._trie._request_filters import BeamFilters
from static_dist._trie._segment import LinkKinds, Segment
from static_dist._trie.host_tier._host_segment import HostSegment


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed:
    """Where tokens lead. The last two fields are for boosted beams, and mean something only below a row."""

    links: jax.Array  # uint32 [N, 2]
    ranks: jax.Array | None = None  # int32 [N]: of the edges that were taken
    boosts: jax.Array | None = None  # float32 [N]: of those edges, before any exclusions


@dataclasses.dataclass(frozen=True)
class LocalTrie:
    """The segments that beams at some levels may read, and the kinds of link that those beams may hold."""

    read: Read  # runs a kernel on a segment, and sums its answers over the shards
    segments: tuple[Segment | HostSegment, ...]
    coding: Coding
    kinds: LinkKinds

    def options(self, links: jax.Array, filters: BeamFilters) -> Options:
        """What each link allows: candidates if no row here is a mask, and otherwise masks."""
        kinds = self.kinds
        tail_token, on_tail = (array[:, None] for array in self._tail_tokens(links))
        if not kinds.has_rows:
            return Candidates(tail_token, on_tail)

        token_words, open_edges = self._rows(links, filters)
        if not kinds.has_masks:
            listed = self._lists(links, token_words)
            live = listed.live
            if open_edges is not None:
                live &= first_bits(open_edges, kinds.widest_list)
            is_first = jnp.arange(kinds.widest_list, dtype=jnp.int32)[None] == 0
            return Candidates(jnp.where(on_tail, tail_token, listed.tokens), live | (on_tail & is_first))

        masks = self._row_masks(links, token_words)
        if open_edges is not None:
            masks = _only_open(masks, open_edges, links)
        if kinds.has_tails:
            masks |= pack_bits(tail_token, on_tail, self.coding.mask_words)
        return masks

    def masks(self, links: jax.Array, filters: BeamFilters) -> jax.Array:
        options = self.options(links, filters)
        if isinstance(options, Candidates):
            return pack_bits(options.tokens, options.live, self.coding.mask_words)
        return options

    def only_option(self, links: jax.Array) -> Candidates:
        """Needs no filters: a beam with one ID below it has passed them on its way there."""
        options = self.options(links, BeamFilters())
        return options if isinstance(options, Candidates) else first_option(options, self.coding.vocab_size)

    def follow(self, links: jax.Array, tokens: jax.Array, filters: BeamFilters) -> Followed:
        """The link after each token, which is dead if the token is not allowed."""
        tail_token, on_tail = self._tail_tokens(links)
        along_tail = self._after_tail_token(links)
        below_row = Followed(jnp.zeros_like(links))
        if self.kinds.has_rows:
            below_row = self._follow_rows(links, tokens, filters)
        below = jnp.where((on_tail & (tail_token == tokens))[:, None], along_tail, below_row.links)
        return dataclasses.replace(below_row, links=below)

    def take(self, links: jax.Array, tokens: jax.Array, options: Options) -> jax.Array:
        """`follow`, for tokens among the links' unfiltered `options`. Those give the rank, so no row is read again."""
        if not self.kinds.has_rows:
            return self._after_tail_token(links)
        if isinstance(options, Candidates):
            ranks = (options.live & (options.tokens < tokens[:, None])).sum(-1, dtype=jnp.int32)
        else:
            ranks = count_bits_below(options, tokens)
        below_row = self._ask_rows(_vntk.read_edge, {"links": links, "ranks": ranks})
        return jnp.where(_links.is_row(links)[:, None], below_row, self._after_tail_token(links))

    # Boosts.

    def boosts_by_rank(self, links: jax.Array, filters: BeamFilters) -> jax.Array:
        """float32 [N, edges]: the boosts of each row's edges, and anything after them."""
        queries = {"links": links, "boost_slots": filters.boost_slots}
        return self._ask_rows(_vntk.read_boosts, queries, kinds=self.kinds).view(jnp.float32)

    def boosts_by_token(self, links: jax.Array, by_rank: jax.Array, filters: BeamFilters) -> jax.Array:
        """float32 [N, 32 W]: each link's n-th of `by_rank` at its n-th token, and -inf at the tokens that it lacks."""
        if not self.kinds.has_masks:
            lists = self.options(links, BeamFilters())
            assert isinstance(lists, Candidates)
            return _by_token.of_lists(by_rank, lists, columns=WORD_BITS * self.coding.mask_words)
        # The filters change nothing here, but with them this is the very read of `options`, so XLA makes only one.
        token_words, _ = self._rows(links, filters)
        tail_token, on_tail = (array[:, None] for array in self._tail_tokens(links))
        masks = self._row_masks(links, token_words) | pack_bits(tail_token, on_tail, self.coding.mask_words)
        return _by_token.of_masks(by_rank, masks)

    # Rows.

    def _ask_rows(
        self, kernel: Callable[..., jax.Array], queries: dict[str, jax.Array | None], **settings: object
    ) -> jax.Array:
        """`kernel`, with the `queries` that are not None. At most one segment holds a beam's row; others give zeros."""
        given = {name: query for name, query in queries.items() if query is not None}
        rows = (segment for segment in self.segments if not segment.is_pool)
        return jnp.asarray(sum(self._ask(segment, kernel, given, **settings) for segment in rows))

    def _ask(
        self,
        segment: Segment | HostSegment,
        kernel: Callable[..., jax.Array],
        queries: dict[str, jax.Array],
        **settings: object,
    ) -> jax.Array:
        def by_name(segment: Segment, *arrays: jax.Array) -> jax.Array:
            return kernel(segment, **dict(zip(queries, arrays, strict=True)), coding=self.coding, **settings)

        if isinstance(segment, HostSegment):
            return segment.ask(kernel, queries, self.coding, **settings)
        return self.read(segment, by_name, *queries.values())

    def _rows(self, links: jax.Array, filters: BeamFilters) -> tuple[jax.Array, jax.Array | None]:
        """Each row's tokens and, if there are filters, a bit for each of its edges that passes them."""
        queries = {"links": links, "subset_bits": filters.subset_bits, "filter_slots": filters.filter_slots}
        words = self._ask_rows(_vntk.read_rows, queries, kinds=self.kinds)
        token_words, passing = jnp.split(words, [self.kinds.token_words(self.coding)], 1)
        if filters.closed_edges is None:
            return token_words, passing if passing.size else None
        return token_words, passing & ~filters.closed_edges if passing.size else ~filters.closed_edges

    def _lists(self, links: jax.Array, token_words: jax.Array) -> Candidates:
        """All the tokens of the rows that are lists."""
        counts = jnp.where(_links.kind(links) == LIST, _links.count(links), 0)
        ranks = jnp.arange(self.kinds.widest_list, dtype=jnp.int32)
        tokens = _vntk.unpack_tokens(token_words, self.coding, self.kinds.widest_list)
        return Candidates(tokens, ranks[None] < counts[:, None])

    def _row_masks(self, links: jax.Array, token_words: jax.Array) -> jax.Array:
        """uint32 [N, W]: all the tokens of the rows of either kind."""
        masks = jnp.zeros((len(links), self.coding.mask_words), U32)
        if self.kinds.has_masks:
            masks = jnp.where(_links.kind(links)[:, None] == MASK, token_words, 0)
        if self.kinds.widest_list:
            listed = self._lists(links, token_words)
            masks |= pack_bits(listed.tokens, listed.live, self.coding.mask_words)
        return masks

    def _follow_rows(self, links: jax.Array, tokens: jax.Array, filters: BeamFilters) -> Followed:
        closed_edges = filters.closed_edges
        with_rank = closed_edges is not None or filters.boost_slots is not None
        queries = {
            "links": links,
            "tokens": tokens,
            "subset_bits": filters.subset_bits,
            "filter_slots": filters.filter_slots,
            "boost_slots": filters.boost_slots,
        }
        answers = self._ask_rows(_vntk.follow, queries, kinds=self.kinds, with_rank=with_rank)
        below = answers[:, :2]
        if closed_edges is not None:
            ranks = answers[:, 2:3]
            words = (ranks >> _vntk.WORD_SHIFT).astype(jnp.int32)
            closed = jnp.take_along_axis(closed_edges, words, axis=1, mode="clip")
            below = jnp.where(closed >> (ranks & (WORD_BITS - 1)) & 1 == 1, 0, below)
        if filters.boost_slots is None:
            return Followed(below)
        return Followed(below, ranks=answers[:, 2].astype(jnp.int32), boosts=answers[:, 3].view(jnp.float32))

    # Tails. With an end token, a finished beam is on a tail that repeats that token.

    def _tail_tokens(self, links: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next token of the beams that are on a tail, and which beams those are."""
        tokens = _links.spelled_token(links, self.coding)
        on_tail = _links.spells_a_token(links)
        for pool in (segment for segment in self.segments if segment.is_pool):
            pooled = _links.is_pooled(links)
            from_pool = self._ask(pool, _vntk.read_pool, {"links": links})
            tokens = jnp.where(pooled, from_pool, tokens)
            on_tail |= pooled
        if self.coding.end_token is not None:
            finished = _links.is_finished(links)
            tokens = jnp.where(finished, self.coding.end_token, tokens)
            on_tail |= finished
        return tokens, on_tail

    def _after_tail_token(self, links: jax.Array) -> jax.Array:
        rest = _links.after_spelled_token(links, self.coding)
        if self.kinds.has_pool:
            rest = jnp.where(_links.kind(links)[:, None] == POOL, _links.after_pooled_token(links), rest)
        if self.coding.end_token is not None:
            rest = jnp.where(_links.is_finished(links)[:, None], links, rest)
        return rest


def _only_open(masks: jax.Array, open_edges: jax.Array, links: jax.Array) -> jax.Array:
    """The `masks` [N, W] of these links' rows, without the edges whose bit of `open_edges`, by rank, is clear."""

    def if_any_is_closed() -> jax.Array:
        """The branch also keeps XLA from copying this into every use of the masks, which is slow to compile."""
        edges = jnp.where(_links.is_row(links), _links.count(links), 0)
        any_closed = (count_bits_below(open_edges, edges) < edges).any()
        return lax.cond(any_closed, deposit_bits, lambda _, masks: masks, open_edges, masks)

    return lax.platform_dependent(cpu=if_any_is_closed, default=lambda: deposit_bits(open_edges, masks))
