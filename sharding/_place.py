"""Puts an index on devices, one shard at a time."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from jax.sharding import Mesh

from static_dist._base import Layout, check_integer
from static_dist._constraint import Constraint, check_constraint
from static_dist._index import MAX_ADDED, EditedTrie, Index, Overlay, Trie
from static_dist._trie import DeviceTrie, Filter, Host, IndexConstraint, Segment
from static_dist.sharding import _segment_shape as _cuts, _shards
from static_dist.sharding._config import has_config_axes
from static_dist.sharding._exchange import Axes, MeshLayout
from static_dist.sharding._trie_shape import Frame

AxisNames = str | Sequence[str]
MAX_HEADROOM = 10
Copied = TypeVar("Copied", bound=Constraint)


@overload
def place(index: Index, mesh: Mesh | None = None, **options: Any) -> IndexConstraint: ...


@overload
def place(index: Copied, mesh: Mesh | None = None, **options: Any) -> Copied: ...


def place(  # type: ignore[misc]
    index: Index | Constraint,
    mesh: Mesh | None = None,
    *,
    index_axes: AxisNames = "index",
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
    copy_bytes: int = _cuts.COPY_BYTES,
    spare: int | None = None,
    headroom: float = 0,
) -> Constraint:
    """Places `index` on `mesh`, or on the default device. Each process reads only its own devices' shards.

    Args:
      index: from `build_index` or `load_index`. A grammar is taken too, and is copied to every device.
      mesh: any mesh, with Auto or Explicit axes.
      index_axes: the axes that split the index. It is copied over the others.
      batch_axes: the axes that split the requests; by default, all but `beam_axes`. Leave out the axes of a
        tensor-parallel model.
      beam_axes: the axes that split one request's beams; by default "beam", if the mesh has it.
      copy_bytes: the top levels are copied to every device, and need no exchange, while they total at most
        this; so are the bottom ones. 0 shards every level.
      spare: makes the constraint live, with room for this many pending additions. With 0, `update` can only
        remove items and move them between subsets.
      headroom: by how much an index given to `swap` may be larger, such as 0.2.
    """
    if isinstance(index, Constraint):
        if spare is not None or headroom:
            raise ValueError("spare and headroom apply to an index only")
        copies = Layout() if mesh is None else mesh_layout(mesh, (), batch_axes, beam_axes)
        return check_constraint(index)._placed(copies, _shards.Devices(mesh).put)
    contents = _checked(index)._contents
    check_integer("copy_bytes", copy_bytes, 0)
    if not isinstance(headroom, numbers.Real) or not 0 <= headroom <= MAX_HEADROOM:
        raise ValueError(f"headroom must be a number from 0 to {MAX_HEADROOM}, not {headroom!r}")
    if spare is None and contents.pending:
        spare = contents.num_added
    if spare is not None:
        spare = check_integer("spare", spare, 0, MAX_ADDED)
    layout, devices, shards = Layout(), _shards.Devices(None), 1
    if mesh is not None:
        layout = spread = mesh_layout(mesh, index_axes, batch_axes, beam_axes)
        devices, shards = _shards.Devices(mesh, spread.index_axes), spread.size(spread.index_axes)
    outline, planes = contents.outline, contents.outline.bits_per_edge or int(spare is not None)
    frame = Frame.around(outline, shards, copy_bytes, planes, headroom)
    added = Frame.for_additions(outline.coding, outline.length, spare, planes) if spare else None
    return _Placement(layout, devices, frame, added, spare).replace(None, index)


@dataclasses.dataclass(frozen=True)
class _Placement:
    layout: Layout
    devices: _shards.Devices
    frame: Frame
    added: Frame | None
    spare: int | None

    def replace(self, old: IndexConstraint | None, index: Index) -> IndexConstraint:
        """Only what differs from `old` is sent to the devices."""
        contents, make = _checked(index)._contents, self.devices.make
        if self.spare is None and contents.pending:
            raise ValueError("the constraint cannot take pending changes: place the index with spare=")
        if contents.num_added > (self.spare or 0):
            raise ValueError(
                f"{contents.num_added:,} additions would be pending, and the constraint has spare={self.spare}; "
                "nothing was changed. Swap in a compacted index, or place this one with more spare"
            )
        cuts = self.frame.fit(contents.outline)
        if old is not None and (before := old.index._contents.built).trie is contents.built.trie:
            tries = [self._edited(old._tries[0], cuts, before.edges, contents.built)]
        else:
            fresh = assemble(self.frame, cuts, contents.built.trie, self.layout, make)
            tries = [self._edited(fresh, cuts, Overlay(), contents.built)]
        if self.added:
            trie = contents.tries[1].trie if contents.added else None
            try:
                cuts = self.added.fit(trie.outline) if trie else list(self.added.cuts)
            except ValueError:
                raise ValueError(
                    f"the pending additions are too long for spare={self.spare}; nothing was changed. "
                    "Swap in a compacted index, or place this one with more spare"
                ) from None
            tries.append(assemble(self.added, cuts, trie, self.layout, make))
        plane = None if self.spare is None else self.devices.put(np.zeros((), np.int32))
        return IndexConstraint(tuple(tries), Filter(plane), Host(index, self.devices.put, self.replace))

    def _edited(
        self, trie: DeviceTrie, cuts: list[_cuts.Cut], shown: Overlay, edited: EditedTrie
    ) -> DeviceTrie:
        """A live constraint is patched even with no edits, so that its first update compiles nothing."""
        segments = list(trie.segments)
        for number, (segment, cut) in enumerate(zip(trie.segments, cuts, strict=True)):
            if self.spare is not None and segment.planes is not None:
                planes = _shards.patch_planes(self.devices, segment.planes, cut, shown, edited)
                segments[number] = dataclasses.replace(segment, planes=planes)
        return dataclasses.replace(trie, segments=tuple(segments))


def assemble(
    frame: Frame, cuts: Sequence[_cuts.Cut], trie: Trie | None, layout: Layout, make: Callable[..., Any]
) -> DeviceTrie:
    """`make` is as `Devices.make`. Without a trie, nothing is allowed."""
    segments = []
    for cut in cuts:
        arrays = {
            name: make(shape, cut.shards, functools.partial(_shards.read_shard, trie, cut, name, shape))
            for name, shape in cut.shapes(frame.coding).items()
        }
        words, links, planes = map(arrays.get, ("words", "links", "planes"))
        segments.append(Segment(arrays["span"], words, links, planes, cut.levels, cut.shards > 1))
    root = np.array([trie.outline.root if trie else 0], np.uint64).view(np.uint32)
    return DeviceTrie(make((2,), 1, lambda _: root), tuple(segments), frame.reach, frame.coding, layout)


def _checked(index: Any) -> Index:
    if not isinstance(index, Index):
        raise ValueError(f"index must come from build_index or load_index, not be {type(index).__name__}")
    return index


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
        for_weights = ("model",) if has_config_axes(mesh.axis_names) else ()
        batch_axes = [axis for axis in mesh.axis_names if axis not in beam + for_weights]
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
