"""Meshes from YAML, the placement of an index on them, and plans of what that will cost.

`_segment_shape` and `_trie_shape` decide, from sizes alone, how an index is divided among the devices. `_shards`
reads each shard, `_placement` sends them, and `_exchange` combines their answers during a search.
`_rule_tables` keeps recent filters and boosts beside the shards.
"""

from static_dist.sharding._mesh import (
    AXES,
    PLATFORMS,
    MeshConfig,
    build_mesh,
    describe_mesh,
    load_mesh,
    read_config,
    select_platform,
)
from static_dist.sharding._place import place
from static_dist.sharding._plan import Plan, check_placeable, plan, planned_shapes

__all__ = ["Plan", "load_mesh", "place", "plan"]
