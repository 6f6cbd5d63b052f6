"""Work out what an index needs on a mesh, before you have either."""

import functools
import itertools
import math
from collections.abc import Sequence

from absl import flags

from static_dist._base import MAX_LENGTH, check_vocab_size, format_size, parse_size
from static_dist._index import Outline, load_index
from static_dist._search import MAX_BEAM_SIZE
from static_dist.launch import _compile
from static_dist.launch.commands.flags import _flags
from static_dist.sharding import (
    _bytes_a_device as bytes_a_device,
    _check_cuts as check_cuts,
    _cut_index as cut_index,
    _exchanged_bytes as exchanged_bytes,
    _expected_outline as expected_outline,
    _fewest_shards as fewest_shards,
)

MAX_ITEMS = 10**11


def define_flags(values: flags.FlagValues) -> None:
    integer = functools.partial(flags.DEFINE_integer, lower_bound=1, flag_values=values)
    flags.DEFINE_string(
        "index", None, "An index's folder; or give --items for an estimate.", flag_values=values
    )
    flags.DEFINE_float(
        "items", None, "The number of items, such as 1e9, taken to be uniform.", flag_values=values
    )
    integer("length", 8, "With --items: tokens in an ID.", upper_bound=MAX_LENGTH)
    integer("vocab_size", 2048, "With --items: codes a level.")
    integer("beam_size", 70, "The beam width.", upper_bound=MAX_BEAM_SIZE)
    integer("batch_size", None, "Requests a batch; by default 2 for each device that splits them.")
    flags.DEFINE_string(
        "memory_budget", "4GB", "The most that the index may take of a device.", flag_values=values
    )
    compiling = "Compiles the search for the config's TPU topology, with no TPU. Needs the tpu extra."
    flags.DEFINE_bool("compile", False, compiling, flag_values=values)
    _flags.define_config(values, "cpu-8")


def run(values: flags.FlagValues) -> None:
    outline, config = _outline(values), _flags.config(values)
    budget = parse_size("--memory_budget", values.memory_budget)
    shape = config.shape(config.planned_devices)
    shards = shape["index"]
    batch = values.batch_size or 2 * shape["data"] * shards
    total, held = outline.device_bytes(), bytes_a_device(outline, shards)
    requests = math.ceil(batch / shape["data"])
    exchanged = exchanged_bytes(outline, shards, math.ceil(values.beam_size / shape.get("beam", 1)), requests)
    fewest = fewest_shards(outline, budget)
    source = "" if values.index else ", estimated for uniform IDs"
    print(f"index            {outline.num_items:,} items{source}")
    print(
        f"mesh             {' × '.join(f'{size} {axis}' for axis, size in shape.items())} ({config.platform})"
    )
    print(f"one copy         {format_size(total)}, {total / outline.num_items:.1f} bytes an item")
    print(f"a device         {format_size(held)} ({held:,} bytes)")
    print(
        f"exchanged        {_by_level(exchanged) or 'nothing'} (a device, batch {batch}, beam {values.beam_size})"
    )
    print(
        f"fewest shards    {fewest or 'no number of shards fits'}, for {format_size(budget)} a device",
        flush=True,
    )
    check_cuts(cut_index(outline, shards))
    if values.compile:
        compiled = _compile.compile_search(outline, config, batch, values.beam_size)
        memory = compiled.memory_analysis()
        counts = ", ".join(
            f"{count} {name}" for name, count in _compile.collectives(compiled.as_text()).items()
        )
        print(f"\nCompiled, not run, for {config.slices} × {config.topology}, with the bundled transformer:")
        print(
            f"arguments        {format_size(memory.argument_size_in_bytes)} ({memory.argument_size_in_bytes:,} bytes)"
        )
        print(
            f"scratch          {format_size(memory.temp_size_in_bytes)} ({memory.temp_size_in_bytes:,} bytes)"
        )
        print(f"collectives      {counts or 'none'}")


def _by_level(sizes: Sequence[int]) -> str:
    parts = []
    for size, group in itertools.groupby(range(len(sizes)), sizes.__getitem__):
        first, *rest = group
        where = f"each of levels {first} to {rest[-1]}" if rest else f"level {first}"
        parts += [f"{format_size(size)} at {where}"] * (size > 0)
    return ", ".join(parts)


def _outline(values: flags.FlagValues) -> Outline:
    if (values.index is None) == (values.items is None):
        raise flags.Error("give one of --index and --items")
    if values.index is not None:
        return load_index(values.index)._outline
    if not 1 <= values.items <= MAX_ITEMS:
        raise ValueError(f"--items must be from 1 to {MAX_ITEMS:,}, not {values.items:g}")
    return expected_outline(int(values.items), values.length, check_vocab_size(values.vocab_size))
