"""Show what an index holds, and verify its checksums."""

from absl import flags

from static_dist._base import format_size
from static_dist._index import IndexSummary, load_index
from static_dist.launch.commands import _build
from static_dist.launch.commands.flags import _flags


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "The index's folder.")
    main.switch("verify", "Read every block. --noverify skips that.", True)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    index = load_index(values.index)
    summary = index.summary(verify=values.verify, progress=True)
    _print_items(summary)
    built_items = summary.num_items - summary.num_added + summary.num_removed
    for place, size in (("on devices", summary.device_bytes), ("on disk", summary.disk_bytes)):
        print(f"{place:11} {format_size(size)}, {size / built_items:.1f} bytes an item")
    print(f"format      version {summary.format_version}")
    print(f"checksums   {'verified' if values.verify else 'not read'}; digest {summary.digest[:16]}\n")
    _print_levels(summary)
    if summary.id_report:
        print()
        _build.print_made_ids(index)


def _print_items(summary: IndexSummary) -> None:
    print(f"items       {summary.num_items:,}")
    print(f"IDs         {summary.num_ids:,} distinct, {_build.shape(summary)}")
    if summary.end_token is not None:
        print(f"end token   {summary.end_token}")
    print(f"collisions  {summary.num_items - summary.num_ids:,} items repeat an earlier item's ID")
    print(f"item ids    {summary.item_id_type}")
    if summary.reading:
        print(f"read with   {', '.join(f'{name}={value!r}' for name, value in summary.reading.items())}")
    for item_id, one_id in summary.examples:
        print(f"example     {item_id!r:.40} is {one_id!s:.80}")
    for name, size in summary.subset_sizes.items():
        condition = summary.subset_conditions.get(name)
        print(f"subset      {name}: {size:,} items{f' where {condition}' if condition else ''}")
    for name, kind in summary.field_types.items():
        expression = summary.field_expressions.get(name)
        print(f"field       {name}: {kind}{f' from {expression}' if expression else ''}")
    if summary.num_added or summary.num_removed or summary.num_moved or summary.num_set:
        new_values = f", {summary.num_set:,} new values of fields" if summary.field_types else ""
        print(
            f"pending     {summary.num_added:,} added, {summary.num_removed:,} removed, "
            f"{summary.num_moved:,} with new subsets{new_values}"
        )


def _print_levels(summary: IndexSummary) -> None:
    print(f"level  form   {'rows':>14} {'edges':>14} {'fan-out':>8} {'widest':>7} {'tails':>14} {'bytes':>9}")
    for number, level in enumerate(summary.levels):
        if level.nodes:
            print(
                f"{number:5}  {'dense' if level.dense else 'CSR':6} {level.nodes:14,} {level.edges:14,} "
                f"{level.edges / level.nodes:8.1f} {level.widest:7,} {level.tails:14,} "
                f"{format_size(level.device_bytes):>9}"
            )
    if summary.long_tail_tokens:
        print(f"\n{summary.long_tail_tokens:,} tokens of long tails are in the pool.")
