"""Puts an index on devices, one shard at a time."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist import _checks
from static_dist._constraint import Constraint
from static_dist._format import Outline
from static_dist._index import Index
from static_dist._layout import Layout
from static_dist._vntk import Segment
from static_dist.sharding import _cuts
from static_dist.sharding._cuts import Cut
from static_dist.sharding._exchange import Axes, MeshLayout

AxisNames = str | Sequence[str]
# make(shape of one shard, shards, fill) is a device array; fill(index, shard) is what a shard of it holds.
Fill = Callable[[Index, int], np.ndarray]
Make = Callable[[tuple[int, ...], int, Fill], Any]


def place(
    index: Index,
    mesh: Mesh | None = None,
    *,
    index_axes: AxisNames = "index",
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
    copy_bytes: int = _cuts.COPY_BYTES,
) -> Constraint:
    """Places `index` on `mesh`, or on the default device. Each process reads only its own devices' shards.

    Args:
      index: from `build_index` or `load_index`.
      mesh: any mesh, with Auto or Explicit axes.
      index_axes: the axes that split the index. It is copied over the others.
      batch_axes: the axes that split the requests; by default, all but `beam_axes`. Leave out the axes of a
        tensor-parallel model.
      beam_axes: the axes that split one request's beams; by default "beam", if the mesh has it.
      copy_bytes: the top levels are copied to every device, and need no exchange, while they total at most
        this; so are the bottom ones. 0 shards every level.
    """
    if not isinstance(index, Index):
        raise ValueError(f"index must come from build_index or load_index, not be {type(index).__name__}")
    _checks.check_integer("copy_bytes", copy_bytes, 0)
    if mesh is None:
        return assemble(
            index._outline, Layout(), 1, copy_bytes, lambda _, __, fill: jax.device_put(fill(index, 0))
        )
    layout = mesh_layout(mesh, index_axes, batch_axes, beam_axes)

    def make(shape: tuple[int, ...], shards: int, fill: Fill) -> jax.Array:
        whole = describe(mesh, layout, shape, shards)
        holders = collections.defaultdict(list)
        for device, (rows, *_) in whole.sharding.addressable_devices_indices_map(whole.shape).items():
            holders[(rows.start or 0) // shape[0]].append(device)
        parts = []
        for shard, devices in holders.items():  # the host holds one shard at a time
            parts += jax.block_until_ready(jax.device_put([fill(index, shard)] * len(devices), devices))
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, parts, dtype=whole.dtype)

    return assemble(index._outline, layout, layout.size(layout.index_axes), copy_bytes, make)


def describe(mesh: Mesh, layout: MeshLayout, shape: tuple[int, ...], shards: int, *_: Any) -> Any:
    """The global array whose shards have `shape`. They are joined on axis 0, which a TPU does not pad."""
    sharding = NamedSharding(mesh, PartitionSpec(layout.index_axes) if shards > 1 else PartitionSpec())
    return jax.ShapeDtypeStruct((shards * shape[0], *shape[1:]), np.uint32, sharding=sharding)


def assemble(outline: Outline, layout: Layout, shards: int, copy_bytes: int, make: Make) -> Constraint:
    cuts = _cuts.cut_index(outline, shards, copy_bytes)
    _cuts.check_cuts(cuts)
    segments = []
    for cut in cuts:
        arrays = {
            name: make(shape, cut.shards, functools.partial(_read_shard, cut, name, shape))
            for name, shape in cut.shapes(outline.coding).items()
        }
        segments.append(
            Segment(arrays["span"], arrays.get("words"), arrays.get("links"), cut.levels, cut.shards > 1)
        )
    root = make((2,), 1, lambda *_: np.array([outline.root], np.uint64).view(np.uint32))
    return Constraint(root, tuple(segments), _cuts.reaches(outline), outline.coding, layout)


def _read_shard(cut: Cut, name: str, shape: tuple[int, ...], index: Index, shard: int) -> np.ndarray:
    begin = min(shard * cut.owned, cut.slots)
    if name == "span":
        high, low = divmod(index._outline.origin + cut.start + begin, 2**32)
        return np.array([low, high, min(cut.owned, cut.slots - begin)], np.uint32)
    source, start = (cut.tokens, cut.tokens_start) if name == "words" else ("links", cut.start)
    assert source is not None
    entries = index._arrays[source][start + begin : start + min(begin + cut.held, cut.slots)]
    padded = np.zeros(shape, np.uint32)
    padded.reshape(-1).view(entries.dtype)[: len(entries)] = entries
    return padded


def mesh_layout(
    mesh: Mesh,
    index_axes: AxisNames = "index",
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
) -> MeshLayout:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as load_mesh returns, not {mesh!r:.60}")
    if beam_axes is None:
        beam_axes = [axis for axis in mesh.axis_names if axis == "beam" and axis not in _names(batch_axes)]
    beam = _axes(mesh, "beam_axes", beam_axes)
    if batch_axes is None:
        batch_axes = [axis for axis in mesh.axis_names if axis not in beam]
    batch = _axes(mesh, "batch_axes", batch_axes)
    if both := set(batch) & set(beam):
        raise ValueError(f"the axis {both.pop()!r} cannot be in both batch_axes and beam_axes")
    return MeshLayout(mesh.abstract_mesh, _axes(mesh, "index_axes", index_axes), batch, beam)


def _names(axes: AxisNames | None) -> Axes:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _axes(mesh: Mesh, argument: str, axes: AxisNames) -> Axes:
    names = _names(axes)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(f"{argument} names {name!r}, but the mesh's axes are {mesh.axis_names}")
        if names.count(name) > 1:
            raise ValueError(f"{argument} names {name!r} twice")
    return names
