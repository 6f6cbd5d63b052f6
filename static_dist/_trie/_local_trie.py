"""One step of the trie as one device runs it, on its own N links: rows from the kernel, joined with tails."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from static_dist._base import WORD_BITS, Read, count_bits_below, deposit_bits, first_bits, pack_bits
from static_dist._constraint import Candidates, Options, first_option
from static_dist._index import LIST, MASK, POOL, Coding
from static_dist._trie import _links, _vntk
from static_dist._trie._segment import LinkKinds, Segment


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamFilters:
    """Which edges of its row each beam may take. What is None costs nothing."""

    subset_bits: jax.Array | None = None  # int32 [N]: the bit of `EDGE_SETS` that an edge must have
    closed_edges: jax.Array | None = None  # uint32 [N, words]: by rank, the edges that exclusions have closed


@dataclasses.dataclass(frozen=True)
class LocalTrie:
    """The segments that beams at some levels may read, and the kinds of link that those beams may hold."""

    read: Read  # runs a kernel on a segment, and sums its answers over the shards
    segments: tuple[Segment, ...]
    coding: Coding
    kinds: LinkKinds

    def options(self, links: jax.Array, filters: BeamFilters) -> Options:
        """What each link allows: candidates if no row here is a mask, and otherwise masks."""
        coding = self.coding
        kinds = self.kinds
        tail_token, on_tail = (array[:, None] for array in self._tail_tokens(links))
        if not kinds.has_rows:
            return Candidates(tail_token, on_tail)

        token_words, open_edges = self._rows(links, filters)
        link_kind = _links.kind(links)[:, None]
        if kinds.widest_list:
            listed = _vntk.unpack_tokens(token_words, coding, kinds.widest_list)
            counts = jnp.where(link_kind == LIST, _links.count(links)[:, None], 0)
            ranks = jnp.arange(kinds.widest_list, dtype=jnp.int32)[None]
            live = ranks < counts
            if open_edges is not None:
                live &= first_bits(open_edges, kinds.widest_list)
            if not kinds.has_masks:
                return Candidates(jnp.where(on_tail, tail_token, listed), live | (on_tail & (ranks == 0)))

        is_mask = link_kind == MASK
        allowed = token_words if open_edges is None else deposit_bits(open_edges, token_words)
        masks = jnp.where(is_mask, allowed, 0)
        if kinds.widest_list:
            masks |= pack_bits(listed, live, coding.mask_words)
        if kinds.has_tails:
            masks |= pack_bits(tail_token, on_tail, coding.mask_words)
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

    def follow(self, links: jax.Array, tokens: jax.Array, filters: BeamFilters) -> jax.Array:
        """The link after each token, which is dead if the token is not allowed."""
        tail_token, on_tail = self._tail_tokens(links)
        along_tail = self._after_tail_token(links)
        below_row = jnp.zeros_like(links)
        if self.kinds.has_rows:
            below_row = self._follow_rows(links, tokens, filters)
        return jnp.where((on_tail & (tail_token == tokens))[:, None], along_tail, below_row)

    def take(self, links: jax.Array, tokens: jax.Array, options: Options) -> jax.Array:
        """`follow`, for tokens among the links' unfiltered `options`. Those give the rank, so no row is read again."""
        if not self.kinds.has_rows:
            return self._after_tail_token(links)
        if isinstance(options, Candidates):
            ranks = (options.live & (options.tokens < tokens[:, None])).sum(-1, dtype=jnp.int32)
        else:
            ranks = count_bits_below(options, tokens)
        below_row = self._ask_rows(functools.partial(_vntk.read_edge, coding=self.coding), links, ranks)
        return jnp.where(_links.is_row(links)[:, None], below_row, self._after_tail_token(links))

    # Rows.

    def _ask_rows(self, kernel: Callable[..., jax.Array], *queries: jax.Array | None) -> jax.Array:
        """At most one segment holds a beam's row, and the others give zeros."""
        given = [query for query in queries if query is not None]
        answers = (self.read(segment, kernel, *given) for segment in self.segments if not segment.is_pool)
        return jnp.asarray(sum(answers))

    def _rows(self, links: jax.Array, filters: BeamFilters) -> tuple[jax.Array, jax.Array | None]:
        """Each row's tokens and, if there are filters, a bit for each of its edges that passes them."""
        kernel = functools.partial(_vntk.read_rows, coding=self.coding, kinds=self.kinds)
        words = self._ask_rows(kernel, links, filters.subset_bits)
        token_words, in_subset = jnp.split(words, [self.kinds.token_words(self.coding)], 1)
        if filters.closed_edges is None:
            return token_words, None if filters.subset_bits is None else in_subset
        if filters.subset_bits is None:
            return token_words, ~filters.closed_edges
        return token_words, in_subset & ~filters.closed_edges

    def _follow_rows(self, links: jax.Array, tokens: jax.Array, filters: BeamFilters) -> jax.Array:
        closed_edges = filters.closed_edges
        kernel = functools.partial(
            _vntk.follow, coding=self.coding, kinds=self.kinds, with_rank=closed_edges is not None
        )
        answers = self._ask_rows(kernel, links, tokens, filters.subset_bits)
        if closed_edges is None:
            return answers
        below = answers[:, :2]
        ranks = answers[:, 2:]
        words = (ranks >> _vntk.WORD_SHIFT).astype(jnp.int32)
        closed = jnp.take_along_axis(closed_edges, words, axis=1, mode="clip")
        is_closed = closed >> (ranks & (WORD_BITS - 1)) & 1 == 1
        return jnp.where(is_closed, 0, below)

    # Tails. With an end token, a finished beam is on a tail that repeats that token.

    def _tail_tokens(self, links: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next token of the beams that are on a tail, and which beams those are."""
        tokens = _links.spelled_token(links, self.coding)
        on_tail = _links.spells_a_token(links)
        for pool in (segment for segment in self.segments if segment.is_pool):
            pooled = _links.is_pooled(links)
            from_pool = self.read(pool, functools.partial(_vntk.read_pool, coding=self.coding), links)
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
