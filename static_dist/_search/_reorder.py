"""Makes a cache follow its beams."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from static_dist._base import is_integer
from static_dist._search._logits import take_beams

Reorder = Callable[[Any, jax.Array], Any]


def make_reorder(batch_axes: Any) -> Reorder:
    """A `reorder` for a cache whose leaves hold the beams flattened into their batch axis.

    `batch_axes` is that axis, as an int or a pytree prefix of the cache, like `jax.vmap`'s `in_axes`; None
    leaves a leaf alone. The axis holds batch × beams rows, a request's beams together. It may begin with one
    row a request, and then grows to the beam width.
    """
    axes, structure = jax.tree.flatten(batch_axes, is_leaf=lambda axis: axis is None)
    for axis in axes:
        if axis is not None and not is_integer(axis):
            raise ValueError(f"a batch axis must be an integer or None, not {axis!r}")
    return _FlatReorder(tuple(axes), structure)


@dataclasses.dataclass(frozen=True)
class _FlatReorder:
    """Equal for equal axes, so that making it anew for each search does not recompile."""

    axes: tuple[int | None, ...]
    structure: jax.tree_util.PyTreeDef

    def __call__(self, cache: Any, parents: jax.Array) -> Any:
        def reorder(axis: int | None, part: Any) -> Any:
            return part if axis is None else jax.tree.map(lambda x: _take_flat(x, parents, axis), part)

        parts = self.structure.flatten_up_to(cache)
        return self.structure.unflatten(map(reorder, self.axes, parts))


def add_beam_axis(cache: Any, batch: int) -> Any:
    """The default cache as the search holds it: [B, ...] becomes [B, 1, ...]."""
    for path, leaf in jax.tree.leaves_with_path(cache):
        if jnp.shape(leaf)[:1] != (batch,):
            raise ValueError(
                f"cache{jax.tree_util.keystr(path)} has the shape {list(jnp.shape(leaf))}, not [batch={batch}, "
                "...]; for another layout pass reorder=make_reorder(...)"
            )
    return jax.tree.map(lambda leaf: leaf[:, None], cache)


def reorder_default(cache: Any, parents: jax.Array) -> Any:
    return jax.tree.map(lambda leaf: _keeping_sharding(take_beams, leaf, parents, {0: 0, 1: 1}), cache)


def _take_flat(leaf: jax.Array, parents: jax.Array, axis: int) -> jax.Array:
    batch = len(parents)
    shape = jnp.shape(leaf)
    if not -len(shape) <= axis < len(shape) or shape[axis] % batch:
        raise ValueError(
            f"axis {axis} of a cache leaf of shape {list(shape)} is not batch={batch} × beams long"
        )
    axis %= len(shape)

    def take(leaf: jax.Array, parents: jax.Array) -> jax.Array:
        # A flat gather would make XLA all-gather the cache; this one is batched over the requests.
        split = leaf.reshape(*shape[:axis], batch, shape[axis] // batch, *shape[axis + 1 :])
        taken = jax.vmap(lambda x, chosen: jnp.take(x, chosen, axis, mode="clip"), (axis, 0), axis)(
            split, parents
        )
        return taken.reshape(*shape[:axis], parents.size, *shape[axis + 1 :])

    return _keeping_sharding(take, leaf, parents, {axis: 0})


def _keeping_sharding(
    take: Callable[..., jax.Array], leaf: jax.Array, parents: jax.Array, follows: dict[int, int]
) -> jax.Array:
    """Under Explicit axes a gather must be told its sharding: the leaf's, and else that of `parents`."""
    beams = jax.typeof(parents).sharding
    if not beams.mesh.explicit_axes:
        return take(leaf, parents)
    spec = list(jax.typeof(leaf).sharding.spec)
    for axis, source in follows.items():
        if spec[axis] is None and set(jax.tree.leaves(spec)).isdisjoint(jax.tree.leaves(beams.spec[source])):
            spec[axis] = beams.spec[source]
    with jax.sharding.use_abstract_mesh(beams.mesh):
        explicit = beams.mesh.explicit_axes
        return jax.sharding.auto_axes(take, axes=explicit, out_sharding=PartitionSpec(*spec))(leaf, parents)
