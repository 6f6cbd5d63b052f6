"""The layout on a mesh: runs the kernel on each shard and combines the answers with collectives.

A device's beams may need a row of any shard. So the devices along the index axes gather one another's links, each
answers for the rows that it owns and gives zeros for the rest, and a sum returns each device the answers for its
own beams. Logits and caches never enter this exchange.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from static_dist._base import Layout, flatten_beams
from static_dist._trie import Segment

Axes = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class MeshLayout(Layout):
    """The axes are those of `place`."""

    mesh: AbstractMesh
    index_axes: Axes
    batch_axes: Axes
    beam_axes: Axes

    @property
    def on_gpu(self) -> bool:
        device = self.mesh.abstract_device
        return device is not None and device.platform in ("gpu", "cuda", "rocm")

    def splits_like(self, other: Layout) -> bool:
        if not isinstance(other, MeshLayout):
            return False
        return self == dataclasses.replace(other, index_axes=self.index_axes)

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def split(self, batch: int, beams: int) -> tuple[Axes, Axes]:
        """The axes that split [batch, beams]. Those that do not divide it hold copies, so nothing is padded."""
        return self._dividing(self.batch_axes, batch), self._dividing(self.beam_axes, beams)

    def _dividing(self, axes: Axes, count: int) -> Axes:
        """Those of `axes` that split `count` into the most equal parts."""
        sizes = range(len(axes), -1, -1)
        choices = (choice for size in sizes for choice in itertools.combinations(axes, size))
        return max((choice for choice in choices if count % self.size(choice) == 0), key=self.size)

    def over_beams(self, function: Callable[..., Any], segments: tuple[Segment, ...], *arrays: Any) -> Any:
        batch_axes, beam_axes = self.split(*arrays[0].shape[:2])
        read = functools.partial(self._read, batch_axes + beam_axes)
        by_beam = _spec(batch_axes, beam_axes)
        segment_specs = tuple(_spec(self.index_axes if segment.sharded else ()) for segment in segments)
        on_device = functools.partial(flatten_beams, function, read)
        return _shard_map(on_device, (segment_specs, *[by_beam] * len(arrays)), by_beam)(segments, *arrays)

    def once_a_request(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        batch_axes = self._dividing(self.batch_axes, len(arrays[0]))
        copies = tuple(axis for axis, size in self.mesh.shape.items() if size > 1 and axis not in batch_axes)

        def on_device(first: jax.Array, *others: jax.Array) -> jax.Array:
            if not copies:
                return function(first, *others)
            return lax.psum(function(jnp.where(lax.axis_index(copies) == 0, first, 0), *others), copies)

        return _shard_map(on_device, _spec(batch_axes), _spec(batch_axes))(*arrays)

    def _read(
        self, split_axes: Axes, segment: Segment, kernel: Callable[..., jax.Array], *queries: jax.Array
    ) -> jax.Array:
        """`kernel`'s answer for this device's `queries`, from whichever shards own their rows."""
        if not segment.sharded:
            return kernel(segment, *queries)
        # Along some index axes the devices hold other beams; along the rest they hold the same ones.
        axes = [axis for axis in self.index_axes if self.mesh.shape[axis] > 1]
        with_other_beams = tuple(axis for axis in axes if axis in split_axes)
        with_same_beams = tuple(axis for axis in axes if axis not in split_axes)
        if with_other_beams:
            queries = _gather_together(queries, with_other_beams)
        answer = kernel(segment, *queries)
        if with_other_beams:
            answer = lax.psum_scatter(answer, with_other_beams, tiled=True)
        return lax.psum(answer, with_same_beams) if with_same_beams else answer

    def best(self, scores: jax.Array, count: int) -> jax.Array:
        batch_axes, beam_axes = self.split(*scores.shape[:2])

        def on_device(scores: jax.Array) -> jax.Array:
            if self.size(beam_axes) == 1:
                return Layout.best(self, scores, count)
            # Each device's best, in device order: equal scores stay in ID order, so the merge is exact.
            flat = einops.rearrange(scores, "b k c -> b (k c)")
            places = Layout.best(self, scores, min(count, flat.shape[1]))
            values = jnp.take_along_axis(flat, places, axis=1)
            places += lax.axis_index(beam_axes) * flat.shape[1]
            values = lax.all_gather(values, beam_axes, axis=1, tiled=True)
            places = lax.all_gather(places, beam_axes, axis=1, tiled=True)
            return jnp.take_along_axis(places, Layout.best(self, values[:, None], count), axis=1)

        return _shard_map(on_device, _spec(batch_axes, beam_axes), _spec(batch_axes))(scores)

    def partition(self, function: Callable[..., Any], batch: int, beams: int) -> Callable[..., Any]:
        groups = self.split(batch, beams)
        explicit = self.mesh.explicit_axes

        def constrained(*args: object) -> object:
            return lax.with_sharding_constraint(function(*args), _spec(*groups))

        def run(*args: object) -> object:
            with jax.sharding.use_abstract_mesh(self.mesh):
                if not explicit:
                    return constrained(*args)
                # Explicit axes are Auto inside, and are part of the results' types again afterwards.
                typed = _spec(*(tuple(axis for axis in group if axis in explicit) for group in groups))
                return jax.sharding.auto_axes(constrained, axes=explicit, out_sharding=typed)(*args)

        return run


def _spec(*axes: Axes) -> PartitionSpec:
    return PartitionSpec(*(group or None for group in axes))


def _shard_map(
    function: Callable[..., Any], in_specs: object, out_specs: PartitionSpec
) -> Callable[..., Any]:
    """On the mesh that `partition` has set, where every axis is Auto."""
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _gather_together(queries: tuple[jax.Array, ...], axes: Axes) -> tuple[jax.Array, ...]:
    """All-gathers arrays of 32-bit entries in one collective."""
    packed, shapes = einops.pack([query.view(jnp.uint32) for query in queries], "n *")
    parts = einops.unpack(lax.all_gather(packed, axes, tiled=True), shapes, "n *")
    return tuple(part.view(query.dtype) for part, query in zip(parts, queries, strict=True))
