"""Build an index from catalog files."""

import functools

from absl import flags

from static_dist._index import Index, IndexSummary, build_index_on_disk
from static_dist.launch.commands.flags import _flags, _reading


def define_flags(values: flags.FlagValues) -> None:
    integer = functools.partial(flags.DEFINE_integer, default=None, flag_values=values)
    flags.DEFINE_multi_string("catalog", None, _reading.FORMATS, flag_values=values)
    flags.DEFINE_string("output", None, "The folder for the index.", flag_values=values)
    integer("vocab_size", help="Codes a level; by default the largest plus one.")
    integer("dense_levels", help="Top levels kept as bit masks; by default chosen.")
    integer(
        "max_length",
        help="Where lengths vary, room for the tokens of IDs added later; by default the longest's.",
    )
    _flags.define_memory_limit(values)
    _reading.define_flags(values)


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
