"""Show what an index holds, and verify its checksums."""

from collections.abc import Iterable

import numpy as np
from absl import flags

from static_dist._base import format_size, progress_bar
from static_dist._index import Array, Contents, load_index
from static_dist.launch.commands import _build
from static_dist.launch.commands.flags import _flags

_VERIFY_ENTRIES = 2**22


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("index", None, "The index's folder.", flag_values=values)
    flags.DEFINE_bool("verify", True, "Read every block. --noverify skips that.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    index = load_index(values.index)
    contents, outline = index._contents, index._outline
    arrays = contents.built.trie.arrays
    stored = sum(len(array) * array.dtype.itemsize for array in arrays.values())
    if values.verify:
        _verify(arrays.values(), stored)
    item_ids = (
        "strings" if contents.has_text_ids else "integers" if contents.next_row is None else "row numbers"
    )
    print(f"items       {index.num_items:,}")
    print(f"IDs         {len(index):,} distinct, {_build.shape(index)}")
    if index.end_token is not None:
        print(f"end token   {index.end_token}")
    print(f"collisions  {index.num_items - len(index):,} items repeat an earlier item's ID")
    print(f"item ids    {item_ids}")
    some = np.linspace(0, outline.num_items - 1, min(3, outline.num_items), dtype=np.int64)
    some = some[contents.built.item_sets(some) != 0]
    for item, one_id in zip(
        contents.built.trie.item_ids(some).tolist(), contents.built.trie.ids(some), strict=True
    ):
        print(f"example     {item!r:.40} is {one_id[one_id != index.end_token].tolist()!s:.80}")
    for (name, rule), count in zip(outline.subsets, _subset_sizes(contents), strict=True):
        print(f"subset      {name}: {count:,} items{f' where {rule}' if rule else ''}")
    if contents.pending:
        moved = len(contents.built.items.keys) - contents.num_removed
        print(
            f"pending     {contents.num_added:,} added, {contents.num_removed:,} removed, {moved:,} with new subsets"
        )
    for place, size in (("on devices", outline.device_bytes()), ("on disk", stored)):
        print(f"{place:11} {format_size(size)}, {size / outline.num_items:.1f} bytes an item")
    print(f"checksums   {'verified' if values.verify else 'not read'}; digest {index._digest[:16]}\n")
    print(f"level  form   {'rows':>14} {'edges':>14} {'fan-out':>8} {'widest':>7} {'tails':>14} {'bytes':>9}")
    for number, level in enumerate(outline.levels):
        if level.rows:
            form = "dense" if number < outline.dense_levels else "CSR"
            sizes = f"{level.rows:14,} {level.edges:14,} {level.edges / level.rows:8.1f} {level.widest:7,}"
            print(
                f"{number:5}  {form:6} {sizes} {level.tails:14,} {format_size(outline.level_bytes(number)):>9}"
            )
    if outline.pool_tokens:
        print(f"\n{outline.pool_tokens:,} tokens of long tails are in the pool.")


def _subset_sizes(contents: Contents) -> list[int]:
    sizes = [0] * len(contents.outline.subsets)
    for part in contents.tries if sizes else ():
        count = part.trie.outline.num_items
        for start in range(0, count, _VERIFY_ENTRIES):
            words = part.item_sets(np.arange(start, min(count, start + _VERIFY_ENTRIES)))
            sizes = [size + int(np.count_nonzero(words & 2 << n)) for n, size in enumerate(sizes)]
    return sizes


def _verify(arrays: Iterable[Array], size: int) -> None:
    with progress_bar(True, "verifying", size, "bytes") as bar:
        for array in arrays:
            for start in range(0, len(array), _VERIFY_ENTRIES):
                bar.update(array[start : start + _VERIFY_ENTRIES].nbytes)
