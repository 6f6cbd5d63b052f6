"""What one search does on H100s, by the compiler's text. Nothing runs, so it needs no GPU.

It needs the cuda-compiler extra. The model is one lookup in a table, so nearly all that is counted is the search.
"""

import argparse
import math
from pathlib import Path

import jax

from benchmarks import workloads
from static_dist import sharding
from static_dist.launch import Model
from static_dist.launch.compiling import _compile, _program

BEAM_SIZE = 70


def lookup_prefill(
    table: jax.Array, prompts: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    return table[prompts[:, 0]], table, None


def compiled_text(config: str, items: float, beam_size: int = BEAM_SIZE) -> str:
    """For two requests a device."""
    sizes = {"length": workloads.LENGTH, "vocab_size": workloads.VOCAB_SIZE}
    plan = sharding.plan(items, config, beam_size=beam_size, **sizes)
    table, _ = workloads.lookup_model(workloads.VOCAB_SIZE, 1)
    model = Model(params=table, prefill=lookup_prefill, step=workloads.lookup_step, vocab_size=len(table))
    mesh = _compile.absent_mesh(sharding.read_config(config))
    return _compile.compile_search(plan, mesh, beam_size, model).as_text() or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=float, default=2e7)
    parser.add_argument("--quick", action="store_true", help="One GPU only.")
    parser.add_argument("--dump", type=Path, help="A folder for each program's text.")
    arguments = parser.parse_args()
    print(f"Compiled, not run: {arguments.items:,.0f} uniform IDs, two requests a GPU, beam {BEAM_SIZE}.\n")
    print(
        "| Config | Kernels | Sorts | Largest sort | Loops that depend on the data | Conditionals | Collectives |"
    )
    print("|---|---|---|---|---|---|---|")
    for config in ["gpu-1"] if arguments.quick else ["gpu-1", "gpu-8"]:
        text = compiled_text(config, arguments.items)
        if arguments.dump:
            arguments.dump.mkdir(parents=True, exist_ok=True)
            (arguments.dump / f"{config}.txt").write_text(text)
        counts = _program.count(text)
        largest = " × ".join(f"{size:,}" for size in max(counts.sorts, key=math.prod))
        cells = [
            config,
            counts.kernels,
            counts.sorts.total(),
            largest,
            counts.open_loops,
            counts.conditionals,
        ]
        print("|", " | ".join(map(str, [*cells, counts.collectives.total()])), "|", flush=True)


if __name__ == "__main__":
    main()
