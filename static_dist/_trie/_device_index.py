"""The devices' side of a placed index: the pytree that a search sees."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from static_dist._base import U32, Layout
from static_dist._constraint import (
    Candidates,
    HostChoice,
    Options,
    PackedConstraint,
    Phase,
    Position,
    Shortcut,
    Sizes,
    Tails,
)
from static_dist._index import MASK
from static_dist._trie import _links
from static_dist._trie._device_trie import DeviceTrie
from static_dist._trie._request_filters import RequestFilters
from static_dist._trie._segment import LinkKinds

# With fewer codes, laying boosts out by token costs too little to be worth compiling a step twice.
_FEWEST_CODES_FOR_SHORTCUT = 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceIndex(PackedConstraint):
    """The trie that was built and, if there is room for additions, a second trie that holds them.

    A beam's state is a link into each trie, side by side: uint32 [B, K, 2] or [B, K, 4]. It allows a token if
    either link does. In a boosted batch one more word for each trie follows, with the bits of the largest boost below
    that link. So a beam on a tail knows its boost without reading the index.
    """

    _tries: tuple[DeviceTrie, ...]
    _filters: RequestFilters

    @property
    def _built(self) -> DeviceTrie:
        return self._tries[0]

    @property
    def _takes_additions(self) -> bool:
        return len(self._tries) > 1

    def _with_links(self, state: jax.Array) -> list[tuple[DeviceTrie, jax.Array]]:
        """Each trie, and the beams' links into it."""
        return [(trie, state[..., 2 * number : 2 * number + 2]) for number, trie in enumerate(self._tries)]

    def _boosts_by_trie(self, state: jax.Array) -> list[jax.Array]:
        """float32 [B, K] for each trie."""
        return list(jnp.unstack(state[..., 2 * len(self._tries) :].view(jnp.float32), axis=-1))

    def _kinds_at(self, levels: range) -> LinkKinds:
        return functools.reduce(operator.or_, (trie.kinds_at(levels) for trie in self._tries))

    # What every constraint provides.

    @property
    def _sizes(self) -> Sizes:
        coding = self._built.coding
        length = len(self._built.level_kinds)
        return Sizes(vocab_size=coding.vocab_size, length=length, end_token=coding.end_token)

    @property
    def _layout(self) -> Layout:
        return self._built.layout

    @property
    def _batch_size(self) -> int | None:
        return self._filters.batch_size

    def _start(self, batch: int, beams: int) -> jax.Array:
        roots = jnp.concatenate([trie.root for trie in self._tries])
        links = jnp.broadcast_to(roots, (batch, beams, len(roots)))
        if self._filters.root_boosts is None:
            return links
        boosts = jnp.broadcast_to(self._filters.root_boosts[:, None], (batch, beams, len(self._tries)))
        return jnp.concatenate([links, boosts.view(U32)], axis=-1)

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        masks = (trie.masks(links, levels, self._filters) for trie, links in self._with_links(state))
        return functools.reduce(operator.or_, masks)

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        boosts = self._boosts_by_trie(state) if self._is_boosted else [None] * len(self._tries)
        below = [
            trie.follow(links, boost, tokens, levels, self._filters)
            for (trie, links), boost in zip(self._with_links(state), boosts, strict=True)
        ]
        boost_words = [boost[..., None].view(U32) for _, boost in below if boost is not None]
        return jnp.concatenate([links for links, _ in below] + boost_words, axis=-1)

    def _finished(self, state: jax.Array) -> jax.Array:
        finished = (_links.is_finished(links) for _, links in self._with_links(state))
        return functools.reduce(operator.or_, finished)

    # Boosts.

    @property
    def _is_boosted(self) -> bool:
        return self._filters.root_boosts is not None

    def _boost(self, state: jax.Array) -> jax.Array:
        if not self._is_boosted:
            return super()._boost(state)
        of_live_links = (
            jnp.where(_links.is_dead(links), -jnp.inf, boosts)
            for (_, links), boosts in zip(self._with_links(state), self._boosts_by_trie(state), strict=True)
        )
        return jnp.where(self._dead(state), 0, functools.reduce(jnp.maximum, of_live_links))

    def _option_boosts(self, state: jax.Array, options: Options, levels: range) -> jax.Array:
        if not self._is_boosted:
            return super()._option_boosts(state, options, levels)
        if not self._branches(levels):
            return self._boost(state)[..., None]
        links = [own for _, own in self._with_links(state)]
        boosts = self._boosts_by_trie(state)
        if not isinstance(options, Candidates):
            by_token = (
                trie.boosts_by_token(links[number], boosts[number], levels, self._filters)
                for number, trie in enumerate(self._tries)
            )
            return functools.reduce(jnp.maximum, by_token)
        listed = self._built.boosts_by_rank(links[0], boosts[0], levels, self._filters)
        if not self._takes_additions:
            return listed
        # `_options` has put the added trie's one token among the built trie's.
        added = self._tries[1].only_option(links[1], levels)
        is_added = added.live & (options.tokens == added.tokens)
        return jnp.maximum(
            _with_gap(listed, options, added.tokens), jnp.where(is_added, boosts[1][..., None], -jnp.inf)
        )

    def _boost_shortcut(self, levels: range) -> Shortcut | None:
        """If any row may be a mask, every beam's boosts are laid out by token. But deep down, few beams are on one."""
        built = self._built
        kinds = built.kinds_at(levels)
        has_both = kinds.has_masks and kinds.widest_list > 1 and levels.start >= built.dense_levels
        if not (self._is_boosted and has_both and self.vocab_size >= _FEWEST_CODES_FOR_SHORTCUT):
            return None
        view = DeviceIndex((built.for_lists(levels), *self._tries[1:]), self._filters)
        if view._kinds_at(levels).has_masks:  # in the trie of additions
            return None
        return Shortcut(view, serves=lambda state: _links.kind(state[..., :2]) != MASK)

    # Deferred filters.

    def _host_choice(
        self,
        codes: jax.Array,
        scores: Callable[[], jax.Array],
        position: Position,
        widths: jax.Array,
        slots: int,
    ) -> HostChoice | None:
        deferred = self._filters.deferred
        return (
            None
            if deferred is None
            else deferred.choose(self._layout, codes, scores, position, widths, slots)
        )

    def _with_host_boosts(self, before: jax.Array, after: jax.Array, values: jax.Array | None) -> jax.Array:
        """Each trie gets the largest of them all, which is the only one that such a beam's score depends on."""
        if self._filters.deferred is None or not self._is_boosted:
            return after
        words = (self._boost(before) if values is None else values).view(U32)[..., None]
        is_boost = jnp.arange(after.shape[-1])[None, None] >= 2 * len(self._tries)
        return jnp.where(self._filters.deferred.is_deferred[..., None] & is_boost, words, after)

    # Shortcuts for one step.

    def _options(self, state: jax.Array, levels: range) -> Options:
        if not self._takes_additions:
            return self._built.options(state[..., :2], levels, self._filters)
        if not self._branches(levels):
            return self._only_option(state, levels)
        (built, built_links), (added, added_links) = self._with_links(state)
        if self._kinds_at(levels).has_masks:
            return self._masks(state, levels)
        # The added trie has no masks only after `_phases` has narrowed it to one ID below each beam.
        listed = built.options(built_links, levels, self._filters)
        assert isinstance(listed, Candidates)
        return listed.including(added.only_option(added_links, levels))

    def _only_option(self, state: jax.Array, levels: range) -> Candidates:
        def either(one: Candidates, other: Candidates) -> Candidates:
            return Candidates(jnp.where(one.live, one.tokens, other.tokens), one.live | other.live)

        options = (trie.only_option(links, levels) for trie, links in self._with_links(state))
        return functools.reduce(either, options)

    def _take(self, state: jax.Array, tokens: jax.Array, options: Options, levels: range) -> jax.Array:
        if self._takes_additions:  # the token may be allowed in one trie only
            return self._follow(state, tokens, levels)
        # A token's place among the options is its edge's rank only if they are one whole row.
        if self._filters.is_empty:
            return self._built.take(state, tokens, options, levels)
        return DeviceIndex(self._tries, self._filters.only_boosts())._follow(state, tokens, levels)

    def _branches(self, levels: range) -> bool:
        if self._takes_additions:
            # A beam's two links may part at any level. Only `_tails` rules that out, and its tries have no rows.
            return self._built.level_kinds[0].has_rows
        kinds = self._kinds_at(levels)
        return kinds.has_masks or kinds.widest_list > 1

    def _settled(self, state: jax.Array) -> jax.Array:
        return self._on_one_path(state, _links.has_at_most_one_id)

    def _on_tails(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that are on one tail, or dead."""
        return self._on_one_path(state, lambda links: ~_links.is_row(links))

    def _on_one_path(self, state: jax.Array, condition: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """bool [B, K]: beams whose links all meet `condition`, and cannot lead to different IDs."""
        if not self._takes_additions:
            return condition(state)
        built, added = (links for _, links in self._with_links(state))
        agree = _links.is_dead(built) | _links.is_dead(added) | (built == added).all(-1)
        return condition(built) & condition(added) & agree

    # Shortcuts for a whole search.

    def _phases(self, levels: range) -> list[Phase]:
        """A loop each for the dense levels, the levels down to the last mask, and the other levels with rows."""
        kinds = self._built.level_kinds
        masks_end = max((level + 1 for level in levels if kinds[level].has_masks), default=0)
        rows_end = max((level + 1 for level in levels if kinds[level].has_rows), default=0)
        phases = []
        narrowed = self
        if self._takes_additions:
            # The added trie has room for wide rows at every level, which is slow to read. But beams soon have at
            # most one ID of it below them, so a first loop runs only until they all do.
            phases.append(Phase(self, levels, until=_has_one_added_id_at_most))
            narrowed = DeviceIndex((self._built, self._tries[1].for_single_ids()), self._filters)
            rows_end = levels.stop
        ends = (0, self._built.dense_levels, masks_end, rows_end)
        bounds = sorted({max(levels.start, min(end, rows_end)) for end in ends})
        return phases + [Phase(narrowed, range(start, stop)) for start, stop in itertools.pairwise(bounds)]

    def _tails(self, levels: range) -> Tails | None:
        with_tails = [level for level in levels if self._kinds_at(range(level, level + 1)).has_tails]
        if not with_tails:
            return None
        narrowed = DeviceIndex(tuple(trie.for_tails() for trie in self._tries), self._filters.only_boosts())
        return Tails(narrowed, range(with_tails[0], levels.stop), self._on_tails)


def _with_gap(values: jax.Array, options: Candidates, inserted: jax.Array) -> jax.Array:
    """`values` [B, K, C - 1], with -inf at the place where `Candidates.including` gave `options` one more token."""
    columns = jnp.arange(options.tokens.shape[-1], dtype=jnp.int32)[None, None]
    place = jnp.where(options.live & (options.tokens < inserted), columns + 1, 0).max(-1, keepdims=True)
    gap = jnp.full_like(values[..., :1], -jnp.inf)
    before = jnp.concatenate([values, gap], -1)
    after = jnp.concatenate([gap, values], -1)
    return jnp.where(columns < place, before, jnp.where(columns == place, gap, after))


def _has_one_added_id_at_most(state: jax.Array) -> jax.Array:
    return _links.has_at_most_one_id(state[..., 2:]).all()
