"""The index on the devices, as a constraint."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._base import Layout
from static_dist._constraint import Candidates, Options, PackedConstraint, Phase, Sizes, Tails
from static_dist._index import Index, flatten_ids, nested
from static_dist._trie import _restriction, _vntk
from static_dist._trie._device_trie import DeviceTrie, Filter
from static_dist._trie._vntk import Reach


@dataclasses.dataclass(frozen=True, eq=False)
class Host:
    """What a constraint keeps off the devices. It is no part of the pytree, so it never causes a compilation."""

    index: Index
    put: Callable[[np.ndarray], jax.Array]  # copies a small array to every device
    replace: Callable[["IndexConstraint", Index], "IndexConstraint"]
    restriction: _restriction.Restriction | None = None


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_tries", "_filter"], meta_fields=[], drop_fields=["_host"]
)
@dataclasses.dataclass(frozen=True)
class IndexConstraint(PackedConstraint):
    """An index placed on devices by `sharding.place`.

    `restrict`, `update`, `swap` and `items` run on the host. No call changes a constraint, so a search and the
    lookup of its results always see one set of items.
    """

    _tries: tuple[DeviceTrie, ...]  # the built one, and one for added items; a state has a link into each
    _filter: Filter
    _host: Host | None = dataclasses.field(default=None, repr=False)

    @property
    def index(self) -> Index:
        """The index that is placed, with every update so far."""
        return self._on_host().index

    def restrict(
        self,
        *,
        subsets: Sequence[str | None] | None = None,
        exclude: Sequence[Any] | None = None,
        max_exclude: int | None = None,
    ) -> "IndexConstraint":
        """The constraint for one batch, whose requests each have their own rules.

        Args:
          subsets: for each request, a subset's name, or None for every item.
          exclude: for each request, item ids. Those that the index does not have are ignored.
          max_exclude: room for each request's exclusions, which is part of the compiled shape. By default,
            the least of 128, 1,024 and 8,192 that holds them.
        """
        host = self._unrestricted("restrict")
        rules = _restriction.restrict(host.index._contents, subsets, exclude, max_exclude)
        by_plane = subsets is not None and self._tries[0].segments[0].planes is not None
        plane = host.put(rules.subset_bits) if by_plane else self._filter.plane
        return IndexConstraint(
            self._tries,
            Filter(plane, *jax.tree.map(host.put, (rules.closed_rows, rules.closed_edges))),
            dataclasses.replace(host, restriction=rules),
        )

    def update(self, **changes: Any) -> "IndexConstraint":
        """The constraint after `Index.update(**changes)`, in the same shapes. Needs `place(..., spare=)`."""
        return self.swap(self._unrestricted("update").index.update(**changes))

    def swap(self, index: Index) -> "IndexConstraint":
        """Places `index` in this constraint's shapes, so that nothing is compiled again, or says what outgrew them."""
        return self._unrestricted("swap").replace(self, index)

    def items(self, tokens: Any) -> list[Any]:
        """`Index.items_batch` of `result.tokens`, with only the items that each request allows."""
        host = self._on_host()
        if (rules := host.restriction) is None:
            return host.index.items_batch(tokens)
        ids, shape = flatten_ids(tokens, self.length, self.end_token)
        if shape[:1] != rules.subset_bits.shape:
            raise ValueError(
                f"tokens must begin with the axis [batch={len(rules.subset_bits)}], not {list(shape)}"
            )
        requests = np.repeat(np.arange(shape[0]), len(ids) // shape[0])
        return nested(
            host.index._contents.items(ids, requests, rules.subset_bits, rules.excluded_items), shape
        )

    def _on_host(self) -> Host:
        if self._host is None:
            raise ValueError(
                "this needs the index on the host, which a constraint loses in jax.jit or jax.tree.map"
            )
        return self._host

    def _unrestricted(self, call: str) -> Host:
        if self._on_host().restriction:
            raise ValueError(f"call {call} on the constraint that this restricted one was made from")
        return self._on_host()

    def _needed_codes(self) -> int:
        if self.end_token is None:
            return self.vocab_size
        if self._host is None:
            return self.end_token + 1
        return int(np.flatnonzero(self._host.index._codes_in_use().any(0)).max(initial=self.end_token)) + 1

    @property
    def _batch_size(self) -> int | None:
        return next((len(rules) for rules in jax.tree.leaves(self._filter) if rules.ndim), None)

    @property
    def _sizes(self) -> Sizes:
        trie = self._tries[0]
        return Sizes(trie.coding.vocab_size, len(trie.reach), trie.coding.end_token)

    @property
    def _layout(self) -> Layout:
        return self._tries[0].layout

    def _start(self, batch: int, beams: int) -> jax.Array:
        roots = jnp.concatenate([trie.root for trie in self._tries])
        return jnp.broadcast_to(roots, (batch, beams, len(roots)))

    def _reach_of(self, levels: range) -> Reach:
        return functools.reduce(operator.or_, (trie.reach_of(levels) for trie in self._tries))

    def _each(self, state: jax.Array) -> list[tuple[DeviceTrie, jax.Array]]:
        return [(trie, state[..., 2 * number : 2 * number + 2]) for number, trie in enumerate(self._tries)]

    def _options(self, state: jax.Array, levels: range) -> Options:
        if len(self._tries) == 1:
            return self._tries[0].options(state, levels, self._filter)
        if not self._branches(levels):
            return self._only_option(state, levels)
        (built, in_built), (added, in_added) = self._each(state)
        if self._reach_of(levels).masks:
            return self._masks(state, levels)
        listed = built.options(in_built, levels, self._filter)
        assert isinstance(listed, Candidates)
        return listed.including(added.only_option(in_added, levels))

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        masks = (trie.masks(links, levels, self._filter) for trie, links in self._each(state))
        return functools.reduce(operator.or_, masks)

    def _only_option(self, state: jax.Array, levels: range) -> Candidates:
        """The one token that each beam allows, for beams with one ID below them."""

        def either(one: Candidates, other: Candidates) -> Candidates:
            return Candidates(jnp.where(one.live, one.tokens, other.tokens), one.live | other.live)

        return functools.reduce(
            either, (trie.only_option(links, levels) for trie, links in self._each(state))
        )

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        below = [trie.follow(links, tokens, levels, self._filter) for trie, links in self._each(state)]
        return jnp.concatenate(below, axis=-1)

    def _take(self, state: jax.Array, tokens: jax.Array, options: Options, levels: range) -> jax.Array:
        if len(self._tries) > 1 or jax.tree.leaves(self._filter):
            return self._follow(state, tokens, levels)
        return self._tries[0].take(state, tokens, options, levels)

    def _settled(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams with at most one ID below them."""
        return self._single(state, _lone_or_dead)

    def _past_rows(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that are dead or on one tail, and so need only `_without_rows`."""
        return self._single(state, lambda links: ~_vntk.is_row(links))

    def _single(self, state: jax.Array, holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
        if len(self._tries) == 1:
            return holds(state)
        (_, built), (_, added) = self._each(state)
        one_way = (_vntk.kind(built) == 0) | (_vntk.kind(added) == 0) | (built == added).all(-1)
        return holds(built) & holds(added) & one_way

    def _without_rows(self) -> "IndexConstraint":
        return IndexConstraint(tuple(trie.without_rows() for trie in self._tries), Filter())

    def _finished(self, state: jax.Array) -> jax.Array:
        return functools.reduce(operator.or_, (_vntk.is_spent(links) for _, links in self._each(state)))

    def _branches(self, levels: range) -> bool:
        if len(self._tries) > 1:  # two tails may part at any level, except in the view `_without_rows`
            return self._tries[0].reach[0].rows
        reach = self._reach_of(levels)
        return reach.masks or reach.list_width > 1

    def _phases(self, levels: range) -> list[Phase]:
        """Dense levels, those down to the last mask, and the other levels with rows."""
        built, phases, view = self._tries[0], [], self

        def through(holds: Callable[[Reach], bool]) -> int:
            return max((level + 1 for level in levels if holds(built.reach[level])), default=0)

        end = through(lambda reach: reach.rows)
        if len(self._tries) > 1:
            # The added trie has room for wide rows at every level, but beams soon have one ID of it at most.
            phases.append(Phase(self, levels, lambda state: _lone_or_dead(state[..., 2:]).all()))
            view, end = IndexConstraint((built, self._tries[1].lone_only()), self._filter), levels.stop
        bounds = {
            max(levels.start, min(stop, end))
            for stop in (0, built.dense_levels, through(lambda r: r.masks), end)
        }
        phases += [Phase(view, range(*pair)) for pair in itertools.pairwise(sorted(bounds))]
        return phases

    def _tails(self, levels: range) -> Tails | None:
        with_tails = [level for level in levels if self._reach_of(range(level, level + 1)).tails]
        if not with_tails:
            return None
        return Tails(self._without_rows(), range(with_tails[0], levels.stop), self._past_rows)


def _lone_or_dead(links: jax.Array) -> jax.Array:
    return _vntk.is_lone(links) | (_vntk.kind(links) == 0)
