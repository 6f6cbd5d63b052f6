"""Fold a stored index's pending changes in."""

from absl import flags

from static_dist._index import compact_index
from static_dist.launch.commands.flags import _flags


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("index", None, "The index's folder.", flag_values=values)
    _flags.define_memory_limit(values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    index = compact_index(values.index, memory_limit=values.memory_limit, progress=True)
    print(f"Compacted {values.index}: {index.num_items:,} items, {len(index):,} distinct IDs.")
