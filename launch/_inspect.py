"""Show what an index holds, and verify its checksums."""

from absl import flags

from static_dist._index import Index, load_index
from static_dist._progress import progress_bar
from static_dist._sizes import format_size
from static_dist.launch import _flags

_VERIFY_ENTRIES = 2**22


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("index", None, "The index's folder.", flag_values=values)
    flags.DEFINE_bool("verify", True, "Read every block. --noverify skips that.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    index = load_index(values.index)
    stored = sum(len(array) * array.dtype.itemsize for array in index._arrays.values())
    if values.verify:
        _verify(index, stored)
    outline = index._outline
    item_ids = "strings" if "item_text" in index._arrays else "integers"
    print(f"items       {index.num_items:,}")
    print(f"IDs         {len(index):,} distinct, of {index.length} tokens over {index.vocab_size:,} codes")
    print(f"collisions  {index.num_items - len(index):,} items repeat an earlier item's ID")
    print(f"item ids    {item_ids if {'item_text', 'item_ids'} & set(index._arrays) else 'row numbers'}")
    for place, size in (("on devices", outline.device_bytes()), ("on disk", stored)):
        print(f"{place:11} {format_size(size)}, {size / index.num_items:.1f} bytes an item")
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


def _verify(index: Index, size: int) -> None:
    with progress_bar(True, "verifying", size, "bytes") as bar:
        for array in index._arrays.values():
            for start in range(0, len(array), _VERIFY_ENTRIES):
                bar.update(array[start : start + _VERIFY_ENTRIES].nbytes)
