"""Fold a stored index's pending changes in."""

from absl import flags

from static_dist._index import compact_index
from static_dist.launch.commands.flags import _flags


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "The index's folder.")
    _flags.define_memory_limit(main)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    index = compact_index(values.index, memory_limit=values.memory_limit, progress=True)
    print(f"Compacted {values.index}: {index.num_items:,} items, {len(index):,} distinct IDs.")
