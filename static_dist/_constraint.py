"""The index on the devices, and the three pure steps that walk it: start, mask and advance."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from static_dist import _bits, _checks, _restriction, _vntk
from static_dist._device_trie import Candidates, DeviceTrie, Filter, Options
from static_dist._index import Index, flatten_ids, nested
from static_dist._layout import Layout
from static_dist._vntk import Reach

Position = int | jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Host:
    """What a constraint keeps off the devices. It is no part of the pytree, so it never causes a compilation."""

    index: Index
    put: Callable[[np.ndarray], jax.Array]  # copies a small array to every device
    replace: Callable[["Constraint", Index], "Constraint"]
    restriction: _restriction.Restriction | None = None


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["_tries", "_filter"], meta_fields=[], drop_fields=["_host"]
)
@dataclasses.dataclass(frozen=True)
class Constraint:
    """An index placed on devices by `sharding.place`. It is a pytree: pass it to `jax.jit` as an argument.

    A state is a pytree of [batch, beams, ...] arrays whose meaning is private. Reorder it as you do a cache.
    `position` is how many tokens the beams have taken. It is optional, but as a Python int it lets the kernel
    read no more than that level needs.

    `restrict`, `update`, `swap` and `items` run on the host. No call changes a constraint, so a search and the
    lookup of its results always see one set of items.
    """

    _tries: tuple[DeviceTrie, ...]  # the built one, and one for added items; a state has a link into each
    _filter: Filter
    _host: Host | None = dataclasses.field(default=None, repr=False)

    @property
    def length(self) -> int:
        """Tokens in an ID."""
        return len(self._tries[0].reach)

    @property
    def vocab_size(self) -> int:
        return self._tries[0].coding.vocab_size

    @property
    def index(self) -> Index:
        """The index that is placed, with every update so far."""
        return self._on_host().index

    def start(self, batch_size: int, beams: int = 1) -> Any:
        """The state of beams that have no token yet."""
        shape = _checks.check_integer("batch_size", batch_size, 1), _checks.check_integer("beams", beams, 1)
        self._check_batch(batch_size)
        return _start(self, shape)

    def mask(self, state: Any, *, position: Position | None = None) -> jax.Array:
        """bool [batch, beams, vocab_size]: the codes that each beam may take next. None, once it is whole."""
        return _mask(self, self._checked(state), self._levels(position))

    def advance(self, state: Any, tokens: Any, *, position: Position | None = None) -> Any:
        """The state after `tokens`, codes [batch, beams]. A beam given a forbidden code allows nothing more."""
        tokens, shape = jnp.asarray(tokens), self._checked(state).shape[:2]
        if tokens.shape != shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers {list(shape)}, not {tokens.dtype}{list(tokens.shape)}")
        return _advance(self, state, tokens.astype(jnp.int32), self._levels(position))

    def restrict(
        self,
        *,
        subsets: Sequence[str | None] | None = None,
        exclude: Sequence[Any] | None = None,
        max_exclude: int | None = None,
    ) -> "Constraint":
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
        plane = host.put(rules.planes) if by_plane else self._filter.plane
        return Constraint(
            self._tries,
            Filter(plane, *map(host.put, rules.tables)),
            dataclasses.replace(host, restriction=rules),
        )

    def update(self, **changes: Any) -> "Constraint":
        """The constraint after `Index.update(**changes)`, in the same shapes. Needs `place(..., spare=)`."""
        return self.swap(self._unrestricted("update").index.update(**changes))

    def swap(self, index: Index) -> "Constraint":
        """Places `index` in this constraint's shapes, so that nothing is compiled again, or says what outgrew them."""
        return self._unrestricted("swap").replace(self, index)

    def items(self, tokens: Any) -> list[Any]:
        """`Index.items_batch` of `result.tokens`, with only the items that each request allows."""
        host = self._on_host()
        if (rules := host.restriction) is None:
            return host.index.items_batch(tokens)
        ids, shape = flatten_ids(tokens, self.length)
        if shape[:1] != rules.planes.shape:
            raise ValueError(
                f"tokens must begin with the axis [batch={len(rules.planes)}], not {list(shape)}"
            )
        requests = np.repeat(np.arange(shape[0]), len(ids) // shape[0])
        return nested(host.index._contents.items(ids, requests, rules.planes, rules.excluded), shape)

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

    def _check_batch(self, batch: int) -> None:
        for rules in jax.tree.leaves(self._filter):
            if rules.shape[:1] not in ((), (batch,)):
                raise ValueError(f"the constraint is restricted for a batch of {len(rules)}, not of {batch}")

    def _checked(self, state: Any) -> jax.Array:
        if np.shape(state)[2:] != (2 * len(self._tries),) or state.dtype != jnp.uint32:
            raise ValueError(
                "state must come from this constraint's start or advance, with axes [batch, beams]"
            )
        self._check_batch(len(state))
        return state

    @property
    def _layout(self) -> Layout:
        return self._tries[0].layout

    @property
    def _dense_levels(self) -> int:
        return max((s.levels.stop for s in self._tries[0].segments if s.words is None), default=0)

    def _levels(self, position: Position | None) -> range:
        """The levels at which beams at `position` may stand."""
        if position is None or isinstance(position, jax.Array):
            return range(self.length)
        position = _checks.check_integer("position", position, 0, self.length - 1)
        return range(position, position + 1)

    def _reach_of(self, levels: range) -> Reach:
        return functools.reduce(operator.or_, (trie.reach_of(levels) for trie in self._tries))

    def _each(self, state: jax.Array) -> list[tuple[DeviceTrie, jax.Array]]:
        return [(trie, state[..., 2 * number : 2 * number + 2]) for number, trie in enumerate(self._tries)]

    def _options(self, state: jax.Array, levels: range) -> Options:
        if len(self._tries) == 1:
            return self._tries[0].options(state, levels, self._filter)
        return self._masks(state, levels) if self._reach_of(levels).rows else self._only_option(state, levels)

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

    def _lone(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams with at most one ID below them."""
        return self._single(state, lambda links: _vntk.is_lone(links) | (_vntk.kind(links) == 0))

    def _past_rows(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that are dead or on one tail, and so need only `_without_rows`."""
        return self._single(state, lambda links: ~_vntk.is_row(links))

    def _single(self, state: jax.Array, holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
        if len(self._tries) == 1:
            return holds(state)
        (_, built), (_, added) = self._each(state)
        one_way = (_vntk.kind(built) == 0) | (_vntk.kind(added) == 0) | (built == added).all(-1)
        return holds(built) & holds(added) & one_way

    def _without_rows(self) -> "Constraint":
        return Constraint(tuple(trie.without_rows() for trie in self._tries), Filter())


@functools.partial(jax.jit, static_argnums=1)
def _start(constraint: Constraint, shape: tuple[int, int]) -> jax.Array:
    def at_roots(roots: list[jax.Array]) -> jax.Array:
        return jnp.broadcast_to(jnp.concatenate(roots), (*shape, 2 * len(roots)))

    return constraint._layout.partition(at_roots, *shape)([trie.root for trie in constraint._tries])


@functools.partial(jax.jit, static_argnums=2)
def _mask(constraint: Constraint, state: jax.Array, levels: range) -> jax.Array:
    def allowed(constraint: Constraint, state: jax.Array) -> jax.Array:
        return _bits.first(constraint._masks(state, levels), constraint.vocab_size)

    return constraint._layout.partition(allowed, *state.shape[:2])(constraint, state)


@functools.partial(jax.jit, static_argnums=3)
def _advance(constraint: Constraint, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
    follow = functools.partial(Constraint._follow, levels=levels)
    return constraint._layout.partition(follow, *tokens.shape)(constraint, state, tokens)
