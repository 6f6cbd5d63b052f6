"""Build an index from catalog files."""

from absl import flags

from static_dist._index import Index, IndexSummary, build_index_on_disk
from static_dist.launch.commands.flags import _flags, _reading


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.repeated("catalog", _reading.FORMATS)
    main.string("output", "The folder for the index.")
    _reading.define_flags(values)
    made = _flags.Topic(values, _reading.MAKING_IDS)
    made.integer("levels", "Codes that describe an item; by default 3. One more tells items apart.")
    made.string("ids_from", "An earlier index, whose items keep their IDs; by default the one in --output.")
    made.switch("refit", "Gives every item a new ID, after which the model must be trained again.", False)
    sizes = _flags.Topic(values, "Sizes")
    sizes.integer(
        "vocab_size", "Codes a level; by default the largest plus one, or 256 for IDs that are made."
    )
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
        levels=values.levels,
        ids_from=values.ids_from,
        refit=values.refit,
        progress=True,
    )
    print_made_ids(index)
    print(f"Built {values.output}: {index.num_items:,} items, {len(index):,} distinct IDs {shape(index)}.")


def print_made_ids(index: Index) -> None:
    if (report := index.contents.provenance.id_report) is None:
        return
    print(f"The build gave IDs to {report.new_items:,} new items; any others kept theirs.")
    if not report.new_items:
        return
    moved = (
        f", and {report.moved:,} got a neighbouring prefix because theirs was full" if report.moved else ""
    )
    print(f"Collisions: {report.collisions:,} differ from an earlier item only in their last code{moved}.")
    unused = (~index.codes_in_use()).sum(1)
    for level, error in enumerate(report.errors):
        print(f"Level {level}: error {error:.3f}, {unused[level]:,} of {index.vocab_size:,} codes unused.")


def shape(index: Index | IndexSummary) -> str:
    tokens = f"{index.length}" if index.end_token is None else f"up to {index.length - 1}"
    return f"of {tokens} tokens over {index.vocab_size:,} codes"
