"""Work out what an index needs on a mesh, before you have either."""

import itertools
import math
from collections.abc import Sequence

import jax
from absl import flags

from static_dist import sharding
from static_dist._base import MAX_LENGTH, format_size, parse_size
from static_dist._index import load_index
from static_dist._search import MAX_BEAM_SIZE
from static_dist.launch.commands.flags import _flags
from static_dist.launch.compiling import _compile, _program
from static_dist.sharding import check_placeable


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "An index's folder; or give --items for an estimate.")
    main.number("items", "The number of items, such as 1e9, taken to be uniform.")
    main.integer("length", "With --items: tokens in an ID.", 8, lower_bound=1, upper_bound=MAX_LENGTH)
    main.integer("vocab_size", "With --items: codes a level.", 2048, lower_bound=1)

    devices = _flags.Topic(values, "Devices")
    _flags.define_config(devices, "cpu-8")
    devices.string("memory_budget", "The most that the index may take of a device.", "4GB")
    devices.string(
        "device_bytes",
        "Keeps only this much of the index on each device, such as 100MB, and the rest on the host.",
    )

    search = _flags.Topic(values, "The search")
    search.integer("beam_size", "The beam width.", 70, lower_bound=1, upper_bound=MAX_BEAM_SIZE)
    search.integer(
        "batch_size", "Requests a batch; by default 2 for each device that splits them.", lower_bound=1
    )
    compiling = (
        "Compiles the search for the config's TPU topology, or for H100s, with no such device. "
        "Needs the tpu or the cuda-compiler extra."
    )
    search.switch("compile", compiling, False)
    search.string(
        "checkpoint", "With --compile: a Hugging Face checkpoint, in place of the bundled transformer."
    )
    _flags.define_dtype(search)


def _check_flags(values: flags.FlagValues) -> None:
    if (values.index is None) == (values.items is None):
        raise flags.Error("give one of --index and --items")
    if values.checkpoint is not None and not values.compile:
        raise flags.Error("--checkpoint goes with --compile; the plan itself covers only the index")
    if values["dtype"].present and values.checkpoint is None:
        raise flags.Error("--dtype goes with --checkpoint")
    if values.compile and values.device_bytes is not None:
        raise flags.Error(
            "--compile cannot go with --device_bytes: it compiles for an index that is all on devices"
        )


def run(values: flags.FlagValues) -> None:
    _check_flags(values)
    estimated = values.index is None
    config = _flags.config(values)
    limit = None if values.device_bytes is None else parse_size("--device_bytes", values.device_bytes)
    budget = parse_size("--memory_budget", values.memory_budget)
    plan = sharding.plan(
        values.items if estimated else load_index(values.index),
        config,
        length=values.length if estimated else None,
        vocab_size=values.vocab_size if estimated else None,
        beam_size=values.beam_size,
        batch_size=values.batch_size,
        memory_budget=budget,
        device_bytes=limit,
    )
    axes = " × ".join(f"{size} {axis}" for axis, size in plan.mesh_shape.items())
    exchanged = _by_level(plan.exchanged_bytes) or "nothing"
    _print("index", f"{plan.num_items:,} items" + (", estimated for uniform IDs" if estimated else ""))
    _print("mesh", f"{axes} ({config.platform})")
    _print(
        "one copy", f"{format_size(plan.total_bytes)}, {plan.total_bytes / plan.num_items:.1f} bytes an item"
    )
    _print("a device", _exact_size(plan.device_bytes))
    if plan.device_levels is not None:
        below = f"from level {plan.device_levels} down, read from the index's files"
        _print("on the host", f"{format_size(plan.host_bytes)}, {below}")
    _print("exchanged", f"{exchanged} (a device, batch {plan.batch_size}, beam {values.beam_size})")
    _print(
        "fewest shards",
        f"{plan.fewest_shards or 'no number of shards fits'}, for {format_size(budget)} a device",
    )
    check_placeable(plan)
    if values.compile:
        mesh = _compile.absent_mesh(config)
        model = None
        if values.checkpoint is not None:
            model = _compile.checkpoint_model(plan, mesh, values.checkpoint, values.dtype)
        compiled = _compile.compile_search(plan, mesh, values.beam_size, model)
        around = (
            f"{values.checkpoint or 'the bundled transformer'} and prompts of {_compile.PROMPT_TOKENS} tokens"
        )
        print(f"\nCompiled, not run, for {_compile.describe_absent(config)}, with {around}:")
        _print_compiled(compiled, on_gpu=config.platform == "gpu")


def _print_compiled(compiled: jax.stages.Compiled, *, on_gpu: bool) -> None:
    memory = compiled.memory_analysis()
    assert memory is not None
    counts = _program.count(compiled.as_text() or "")
    sorts = [
        f"{counts.sorts[shape]} of {list(shape)}"
        for shape in sorted(counts.sorts, key=math.prod, reverse=True)
    ]
    _print("arguments", _exact_size(memory.argument_size_in_bytes))
    _print("scratch", _exact_size(memory.temp_size_in_bytes))
    _print(
        "collectives", ", ".join(f"{count} {name}" for name, count in counts.collectives.items()) or "none"
    )
    _print("sorts", ", ".join(sorts) or "none")
    if on_gpu:  # a TPU runs the whole program, loops and all, without the host
        _print("kernels", f"{counts.kernels:,}")
        _print("loops", f"{counts.open_loops} whose end depends on the data")
        _print("conditionals", str(counts.conditionals))


def _print(label: str, text: str) -> None:
    print(f"{label:<17}{text}", flush=True)


def _exact_size(size: int) -> str:
    return f"{format_size(size)} ({size:,} bytes)"


def _by_level(sizes: Sequence[int]) -> str:
    parts = []
    for size, group in itertools.groupby(range(len(sizes)), sizes.__getitem__):
        first, *rest = group
        where = f"each of levels {first} to {rest[-1]}" if rest else f"level {first}"
        if size:
            parts.append(f"{format_size(size)} at {where}")
    return ", ".join(parts)
