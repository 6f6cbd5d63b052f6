"""Meshes from YAML, and the placement of an index on them."""

from static_dist.sharding._mesh import load_mesh
from static_dist.sharding._place import place

__all__ = ["load_mesh", "place"]
