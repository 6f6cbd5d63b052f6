"""Build an index from catalog files."""

from absl import flags

from static_dist import _catalog
from static_dist._disk_build import build_index_on_disk
from static_dist.launch import _flags


def define_flags(values: flags.FlagValues) -> None:
    catalog = 'A .npy array [items, length], JSON {"item": [codes]}, or a glob of them. May be repeated.'
    flags.DEFINE_multi_string("catalog", None, catalog, flag_values=values)
    flags.DEFINE_string("output", None, "The folder for the index.", flag_values=values)
    flags.DEFINE_integer(
        "vocab_size", None, "Codes a level; by default the largest plus one.", flag_values=values
    )
    flags.DEFINE_integer(
        "dense_levels", None, "Top levels kept as bit masks; by default chosen.", flag_values=values
    )
    flags.DEFINE_string("memory_limit", "4GB", "The most memory that the build may use.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "catalog", "output")
    files = _catalog.find_files(values.catalog)
    rows, vocab_size = _catalog.survey(files, values.vocab_size)
    index = build_index_on_disk(
        _catalog.read_catalog(files),
        values.output,
        vocab_size=vocab_size,
        memory_limit=values.memory_limit,
        num_items=rows,
        dense_levels=values.dense_levels,
        progress=True,
    )
    print(
        f"Built {values.output}: {index.num_items:,} items, {len(index):,} distinct IDs "
        f"of {index.length} tokens over {index.vocab_size:,} codes."
    )
