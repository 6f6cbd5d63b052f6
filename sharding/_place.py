"""`place`: checks its arguments, and chooses the axes and shapes in which an index lies on a mesh."""

import numbers
from collections.abc import Sequence
from typing import TypeVar, overload

from jax.sharding import Mesh

from static_dist._base import Layout, check_integer, parse_size
from static_dist._constraint import Constraint, PackedConstraint, check_constraint
from static_dist._index import MAX_ADDED, Index, Outline
from static_dist._rules import Deferrer, RuleEvaluator
from static_dist._trie import DeviceIndex, HostIndex, IndexConstraint, RequestFilters
from static_dist.sharding._exchange import Axes, MeshLayout
from static_dist.sharding._mesh import has_config_axes
from static_dist.sharding._placement import Placement, check_index
from static_dist.sharding._segment_shape import COPY_BYTES, check_addressable
from static_dist.sharding._shards import AbsentDevices, Devices
from static_dist.sharding._trie_shape import TrieShape

MAX_HEADROOM = 10

AxisNames = str | Sequence[str]
_BuiltIn = TypeVar("_BuiltIn", bound=PackedConstraint)


@overload
def place(
    index: Index,
    mesh: Mesh | None = None,
    *,
    index_axes: AxisNames = "index",
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
    copy_bytes: int = COPY_BYTES,
    spare: int | None = None,
    headroom: float = 0,
    rule_bytes: int | str | None = None,
    device_bytes: int | str | None = None,
) -> IndexConstraint: ...


@overload
def place(
    index: _BuiltIn,
    mesh: Mesh | None = None,
    *,
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
) -> _BuiltIn: ...


@overload
def place(
    index: Constraint,
    mesh: Mesh | None = None,
    *,
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
) -> Constraint: ...


def place(
    index: Index | Constraint,
    mesh: Mesh | None = None,
    *,
    index_axes: AxisNames = "index",
    batch_axes: AxisNames | None = None,
    beam_axes: AxisNames | None = None,
    copy_bytes: int = COPY_BYTES,
    spare: int | None = None,
    headroom: float = 0,
    rule_bytes: int | str | None = None,
    device_bytes: int | str | None = None,
) -> Constraint:
    """Puts an index on devices, and returns it as a constraint to search with.

    Each process reads only its own devices' shards.

    Args:
      index: from `build_index` or `load_index`. A grammar, or a constraint of your own, is taken too, and is
        copied to every device.
      mesh: any mesh, with Auto or Explicit axes; by default, JAX's default device alone.
      index_axes: the axes that split the index. It is copied over the others.
      batch_axes: the axes that split the requests; by default, all but `beam_axes` and a config's "model" axis.
        On a mesh of your own, leave out the axes of a tensor-parallel model.
      beam_axes: the axes that split one request's beams; by default "beam", if the mesh has it.
      copy_bytes: the top levels are copied to every device, and need no exchange, while they total at most
        this; so are the bottom ones. 0 shards every level.
      spare: lets `update` change the constraint, with room for this many added items. With 0, `update` can only
        remove items and move them between subsets.
      headroom: by how much an index given to `swap` may be larger, such as 0.2 for a fifth.
      rule_bytes: the most that each device spends on recent filters and boosts, in bytes or as text such as
        "256MB". It limits how many different ones a batch can have. By default there is room for at least 16
        filters and 8 boosts, where that takes at most 1GB for each kind. Nothing is spent until one is used.
      device_bytes: the most that the index takes of each device, beside `rule_bytes` and `spare`. As many of its
        top levels as fit go to the devices, and the search reads the rest from the index's files as it needs
        them. The results are the same. By default all of it goes to the devices.
    """
    if isinstance(index, Constraint):
        if spare is not None or headroom:
            raise ValueError("spare and headroom apply to an index only")
        if rule_bytes is not None or device_bytes is not None:
            raise ValueError("rule_bytes and device_bytes apply to an index only")
        layout = Layout() if mesh is None else _mesh_layout(mesh, (), batch_axes, beam_axes)
        return check_constraint(index)._placed(layout, Devices(mesh).put)

    contents = check_index(index).contents
    check_integer("copy_bytes", copy_bytes, 0)
    if not isinstance(headroom, numbers.Real) or not 0 <= headroom <= MAX_HEADROOM:
        raise ValueError(f"headroom must be a number from 0 to {MAX_HEADROOM}, not {headroom!r}")
    if spare is None and contents.pending:
        spare = contents.num_added
    if spare is not None:
        spare = check_integer("spare", spare, 0, MAX_ADDED)

    if mesh is None:
        layout = Layout()
        devices = Devices(None)
        shards = 1
    else:
        layout = _mesh_layout(mesh, index_axes, batch_axes, beam_axes)
        devices = Devices(mesh, layout.index_axes)
        shards = layout.size(layout.index_axes)
    outline = contents.outline
    built_shape = TrieShape.for_index(
        outline,
        shards,
        copy_bytes,
        live=spare is not None,
        headroom=headroom,
        device_bytes=None if device_bytes is None else parse_size("device_bytes", device_bytes),
    )
    check_addressable(built_shape.segments)
    placement = Placement(
        layout=layout,
        devices=devices,
        built_shape=built_shape,
        added_shape=TrieShape.for_additions(outline, spare) if spare else None,
        spare=spare,
        rule_bytes=None if rule_bytes is None else parse_size("rule_bytes", rule_bytes),
    )
    evaluator = RuleEvaluator.of(contents, placement.rule_bytes)
    deferrer = Deferrer.of(outline.num_items, outline.vocab_size)
    on_host = HostIndex(index, placement, placement.rule_tables.capacity, evaluator, deferrer)
    return IndexConstraint._joining(placement.send(index), on_host)


def place_shapes(outline: Outline, mesh: Mesh) -> tuple[DeviceIndex, MeshLayout]:
    """What `place` gives by default, with shapes in place of arrays. The mesh's devices need not be present."""
    layout = _mesh_layout(mesh, "index", batch_axes=None, beam_axes=None)
    shape = TrieShape.for_index(outline, layout.size(layout.index_axes), COPY_BYTES)
    check_addressable(shape.segments)
    placement = Placement(layout=layout, devices=AbsentDevices(mesh, layout.index_axes), built_shape=shape)
    return DeviceIndex((placement.send_trie(shape, None),), RequestFilters()), layout


def _mesh_layout(
    mesh: Mesh, index_axes: AxisNames, batch_axes: AxisNames | None, beam_axes: AxisNames | None
) -> MeshLayout:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, such as load_mesh returns, not {mesh!r:.60}")
    if beam_axes is None:
        is_free = "beam" in mesh.axis_names and "beam" not in _as_tuple(batch_axes)
        beam_axes = "beam" if is_free else ()
    beam_axes = _check_axes(mesh, "beam_axes", beam_axes)
    if batch_axes is None:
        # On a caller's own mesh, the name "model" says nothing to us.
        for_weights = ("model",) if has_config_axes(mesh.axis_names) else ()
        batch_axes = [axis for axis in mesh.axis_names if axis not in beam_axes + for_weights]
    batch_axes = _check_axes(mesh, "batch_axes", batch_axes)
    if both := set(batch_axes) & set(beam_axes):
        raise ValueError(f"the axis {both.pop()!r} cannot be in both batch_axes and beam_axes")
    return MeshLayout(
        mesh.abstract_mesh,
        index_axes=_check_axes(mesh, "index_axes", index_axes),
        batch_axes=batch_axes,
        beam_axes=beam_axes,
    )


def _as_tuple(axes: AxisNames | None) -> Axes:
    return (axes,) if isinstance(axes, str) else tuple(axes or ())


def _check_axes(mesh: Mesh, argument: str, axes: AxisNames) -> Axes:
    names = _as_tuple(axes)
    for name in names:
        if name not in mesh.axis_names:
            raise ValueError(f"{argument} names {name!r}, but the mesh's axes are {mesh.axis_names}")
        if names.count(name) > 1:
            raise ValueError(f"{argument} names {name!r} twice")
    return names
