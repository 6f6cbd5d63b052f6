"""The Vectorized Node Transition Kernel: what a node of the trie allows, and where a token leads.

A node is a *row* of consecutive slots, one for each of its edges. An edge has a token, and a *link* to what lies
below it. With no dense levels, the IDs (1, 2, 3), (1, 4, 5) and (6, 0, 7) take four slots:

    slot   token   link
    root           LIST of 2 edges at slot 0
    0      1       LIST of 2 edges at slot 2
    1      6       tail 0, 7
    2      2       tail 3
    3      4       tail 5

A beam's whole state is one link. A beam at the root reads the tokens of slots 0 and 1, so it may take 1 or 6. The
token 6 has *rank* 1 in that row, so taking it gives the beam the link of slot 0 + 1. Only one ID lies below that
edge, and the link spells out the rest of it, its *tail*. With 3 bits a token, the link's low bits are `1 111 000`:
an end marker, 7 and 0. Each step now shifts one token out and reads nothing, until the marker alone is left.

A wide row is a MASK, with one bit a code in place of its tokens, and a rank is then a count of set bits. A tail too
long for a link lies in the *pool*, an array of tokens.

Everything here is branch-free, has static shapes and runs on one shard. A shard answers for the rows that it owns
and gives zeros for the rest, so the sum over the shards is the answer.

Shape letters, here and throughout: B requests, K beams, N = B * K links, L tokens an ID, V codes,
M the model's vocabulary, W words of a mask, C candidates a beam.
"""

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import U32, WORD_BITS, shifted_bits
from static_dist._index import EDGE_SETS, LINKS, MASK, TOKENS, Coding
from static_dist._trie import _links
from static_dist._trie._request_filters import NO_RULE
from static_dist._trie._segment import LinkKinds, Segment, bitmap_words, boost_words

WORD_SHIFT = 5  # a bit's number >> WORD_SHIFT is its word's


def read_rows(
    segment: Segment,
    links: jax.Array,
    subset_bits: jax.Array | None = None,
    filter_slots: jax.Array | None = None,
    *,
    coding: Coding,
    kinds: LinkKinds,
) -> jax.Array:
    """uint32 [N, words]: each row's tokens, as a mask or as a packed list and whatever lies after it.

    With `subset_bits` or `filter_slots` [N], more words follow: a bit for each edge, set if it passes them.
    """
    slots, owned = _locate(segment, links)
    words = _token_words(segment, slots, coding, kinds)
    edges = _first_edges(segment, slots, coding)
    passing = _passing(segment, edges, subset_bits, filter_slots, coding, words=kinds.edge_bit_words(coding))
    if passing is not None:
        words = jnp.concatenate([words, passing], 1)
    return jnp.where(owned[:, None], words, 0)


def read_boosts(
    segment: Segment, links: jax.Array, boost_slots: jax.Array, *, coding: Coding, kinds: LinkKinds
) -> jax.Array:
    """uint32 [N, edges]: the bits of the boosts of each row's edges, by rank, and whatever lies after them."""
    slots, owned = _locate(segment, links)
    edges = _first_edges(segment, slots, coding)
    return jnp.where(
        owned[:, None], _boosts(segment, edges, boost_slots, coding, kinds.most_edges(coding)), 0
    )


def read_pool(segment: Segment, links: jax.Array, *, coding: Coding) -> jax.Array:
    """int32 [N]: the next token of each pooled tail."""
    slots, owned = _locate(segment, links)
    words = _token_words(segment, slots, coding, LinkKinds(widest_list=1))
    return jnp.where(owned, unpack_tokens(words, coding, 1)[:, 0], 0)


def follow(
    segment: Segment,
    links: jax.Array,
    tokens: jax.Array,
    subset_bits: jax.Array | None = None,
    filter_slots: jax.Array | None = None,
    boost_slots: jax.Array | None = None,
    *,
    coding: Coding,
    kinds: LinkKinds,
    with_rank: bool,
) -> jax.Array:
    """uint32 [N, 2]: the link of each row's edge for `tokens`.

    The link is dead where the row has no such edge, or where that does not pass the beam's subset and filter.
    `with_rank` adds a column with the edge's rank, and `boost_slots` a last one with the bits of its boost.
    """
    slots, owned = _locate(segment, links)
    words = _token_words(segment, slots, coding, kinds)
    ranks = jnp.zeros_like(tokens)
    found = jnp.zeros_like(owned)
    if kinds.widest_list and not segment.is_dense:
        ranks = _rank_in_lists(words, links, tokens, coding, kinds.widest_list)
        found = ranks >= 0
    if kinds.has_masks:
        tally = _tally_masks(words[:, : coding.mask_words], tokens)
        is_mask = _links.kind(links) == MASK
        ranks = jnp.where(is_mask, (tally >> 1).astype(jnp.int32), ranks)
        found = jnp.where(is_mask, tally & 1 == 1, found)
    edges = _first_edges(segment, slots, coding) + jnp.where(found, ranks, 0)
    passing = _passing(segment, edges, subset_bits, filter_slots, coding, words=1)
    if passing is not None:
        found &= passing[:, 0] & 1 == 1
    below = segment[LINKS].at[edges].get(mode="clip")
    if with_rank:
        below = jnp.concatenate([below, ranks.astype(U32)[:, None]], 1)
    if boost_slots is not None:
        below = jnp.concatenate([below, _boosts(segment, edges, boost_slots, coding, count=1)], 1)
    return jnp.where((owned & found)[:, None], below, 0)


def read_edge(segment: Segment, links: jax.Array, ranks: jax.Array, *, coding: Coding) -> jax.Array:
    """uint32 [N, 2]: the link of each row's edge of this rank, which the row is known to have."""
    slots, owned = _locate(segment, links)
    owned = owned[:, None]
    edges = _first_edges(segment, slots, coding) + ranks
    return jnp.where(owned, segment[LINKS].at[edges].get(mode="clip"), 0)


def unpack_tokens(words: jax.Array, coding: Coding, count: int) -> jax.Array:
    """int32 [N, count]: the first tokens that are packed in `words`."""
    return words.view(coding.dtype)[:, :count].astype(jnp.int32)


def _rank_in_lists(
    words: jax.Array, links: jax.Array, tokens: jax.Array, coding: Coding, widest: int
) -> jax.Array:
    """int32 [N]: each token's place in its row's list, or -1."""
    places = jnp.arange(widest, dtype=jnp.int32)[None]
    matches = unpack_tokens(words, coding, widest) == tokens[:, None]
    in_row = places < _links.count(links)[:, None]
    return jnp.where(matches & in_row, places, -1).max(-1)


def _tally_masks(masks: jax.Array, tokens: jax.Array) -> jax.Array:
    """uint32 [N]: twice the set bits below each token's, plus its own. So one sum gives its rank and its presence."""
    place_in_word = tokens[:, None] - WORD_BITS * jnp.arange(masks.shape[1], dtype=jnp.int32)[None]
    # In the words before the token's, this shifts by 32 to zero, and `bit - 1` then selects the whole word.
    bit = U32(1) << jnp.clip(place_in_word, 0, WORD_BITS).astype(U32)
    own = (masks & bit != 0) & (place_in_word >= 0)
    below = lax.population_count(masks & (bit - 1))
    return (2 * below + own.astype(U32)).sum(-1, dtype=U32)


def _locate(segment: Segment, links: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each link's slot in this shard, and whether the shard owns it: a 64-bit subtraction in two words."""
    low, high = _links.address(links)
    slots = low - segment.owned[0]
    no_high_difference = high == segment.owned[1] + _links.carry(low < segment.owned[0])
    in_range = no_high_difference & (slots < segment.owned[2])
    owned = in_range & (_links.is_pooled(links) if segment.is_pool else _links.is_row(links))
    return jnp.where(owned, slots, 0).astype(jnp.int32), owned


def _token_words(segment: Segment, slots: jax.Array, coding: Coding, kinds: LinkKinds) -> jax.Array:
    """uint32 [N, words]: the tokens of the rows that begin at `slots`."""
    if segment.is_dense:
        header = _gather(segment[LINKS], slots, coding.header_slots)
        return einops.rearrange(header, "n slot word -> n (slot word)")[:, : coding.mask_words]
    # A row may begin within a word, so read one word more and shift.
    first_words = slots >> (coding.per_word.bit_length() - 1)
    words = _gather(segment[TOKENS], first_words, kinds.token_words(coding) + 1)
    place_in_word = slots & (coding.per_word - 1)
    shift = (place_in_word * (WORD_BITS // coding.per_word))[:, None]
    return shifted_bits(words[:, :-1], words[:, 1:], shift)


def _first_edges(segment: Segment, slots: jax.Array, coding: Coding) -> jax.Array:
    return slots + coding.header_slots if segment.is_dense else slots


def _passing(
    segment: Segment,
    edges: jax.Array,
    subset_bits: jax.Array | None,
    filter_slots: jax.Array | None,
    coding: Coding,
    words: int,
) -> jax.Array | None:
    """uint32 [N, words]: from these edges on, a bit for each that is in the link's subset and passes its filter."""

    def read(bitmaps: jax.Array, numbers: jax.Array) -> jax.Array:
        starts = numbers * bitmap_words(len(segment[LINKS]), coding) + (edges >> WORD_SHIFT)
        unshifted = _gather(bitmaps, starts, words + 1)
        return shifted_bits(unshifted[:, :-1], unshifted[:, 1:], edges[:, None] & (WORD_BITS - 1))

    in_subset = None if subset_bits is None else read(segment[EDGE_SETS], subset_bits)
    if filter_slots is None:
        return in_subset
    assert segment.filters is not None
    in_filter = read(segment.filters, jnp.maximum(filter_slots, 0))
    in_filter = jnp.where(filter_slots[:, None] == NO_RULE, ~U32(0), in_filter)
    return in_filter if in_subset is None else in_filter & in_subset


def _boosts(
    segment: Segment, edges: jax.Array, boost_slots: jax.Array, coding: Coding, count: int
) -> jax.Array:
    """uint32 [N, count]: the bits of each link's boosts, from these edges on. Those of 0.0 are zeros."""
    assert segment.boosts is not None
    starts = jnp.maximum(boost_slots, 0) * boost_words(len(segment[LINKS]), coding) + edges
    return jnp.where(boost_slots[:, None] == NO_RULE, 0, _gather(segment.boosts, starts, count))


def _gather(table: jax.Array, starts: jax.Array, count: int) -> jax.Array:
    """`count` entries from each start. Slices are the faster way, but become a serial loop on TPU."""

    def slice_from(start: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(table, start, count, allow_negative_indices=False)

    def by_slices() -> jax.Array:
        return jax.vmap(slice_from)(starts)

    def by_entries() -> jax.Array:
        return table.at[starts[:, None] + jnp.arange(count, dtype=jnp.int32)[None]].get(mode="clip")

    return lax.platform_dependent(tpu=by_entries, default=by_slices)
