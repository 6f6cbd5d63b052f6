"""Meshes from YAML, and the placement of an index on them."""

from static_dist.sharding._config import (
    AXES as _AXES,
    PLATFORMS as _PLATFORMS,
    Config as _Config,
    read_config as _read_config,
)
from static_dist.sharding._mesh import (
    build_mesh as _build_mesh,
    load_mesh,
    mesh_over as _mesh_over,
    select_platform as _select_platform,
)
from static_dist.sharding._place import assemble as _assemble, mesh_layout as _mesh_layout, place
from static_dist.sharding._plan import (
    bytes_a_device as _bytes_a_device,
    exchanged_bytes as _exchanged_bytes,
    expected_outline as _expected_outline,
    fewest_shards as _fewest_shards,
)
from static_dist.sharding._segment_shape import (
    COPY_BYTES as _COPY_BYTES,
    check_cuts as _check_cuts,
    cut_index as _cut_index,
)
from static_dist.sharding._shards import Devices as _Devices
from static_dist.sharding._trie_shape import Frame as _Frame

__all__ = ["load_mesh", "place"]
