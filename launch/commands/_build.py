"""Build an index from catalog files."""

from absl import flags

from static_dist._index import Index, IndexSummary, build_index_on_disk
from static_dist.launch.commands.flags import _flags, _reading


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.repeated("catalog", _reading.FORMATS)
    main.string("output", "The folder for the index.")
    _reading.define_flags(values)
    sizes = _flags.Topic(values, "Sizes")
    sizes.integer("vocab_size", "Codes a level; by default the largest plus one.")
    sizes.integer("dense_levels", "Top levels kept as bit masks; by default chosen.")
    sizes.integer(
        "max_length", "Where lengths vary, room for the tokens of IDs added later; by default the longest's."
    )
    _flags.define_memory_limit(sizes)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "catalog", "output")
    catalog = _reading.catalog(values, values.catalog)
    if catalog.num_items == 0:
        raise ValueError("no row was kept, so there is nothing to build")
    index = build_index_on_disk(
        catalog,
        values.output,
        vocab_size=values.vocab_size,
        memory_limit=values.memory_limit,
        dense_levels=values.dense_levels,
        max_length=values.max_length,
        progress=True,
    )
    print(f"Built {values.output}: {index.num_items:,} items, {len(index):,} distinct IDs {shape(index)}.")


def shape(index: Index | IndexSummary) -> str:
    tokens = f"{index.length}" if index.end_token is None else f"up to {index.length - 1}"
    return f"of {tokens} tokens over {index.vocab_size:,} codes"
