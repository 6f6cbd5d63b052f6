"""An index of which the device holds only the top: how soon it answers, and how fast.

python -m benchmarks.tiers --start_index=billion --speed_index=hundred-million

Each is a stored index of uniform IDs, such as `benchmarks.scale.build` writes. One that is not given is built
first, in --folder. The memory is the process's own, without the mapped files, and is read from Linux's /proc.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags, logging

import static_dist as sd
from benchmarks import methods, report, scale, timing, workloads
from static_dist import models, sharding
from static_dist.launch.commands._references import RandomLlama

_BATCH = 2
_BEAMS = 70
_MODEL_BEAMS = 50
_PROMPT_TOKENS = 128
_QUICK_ITEMS = 300_000


def first_answer(folder: str, device_bytes: str, platform: str) -> None:
    """Runs in a new process. Prints a line as soon as it has an answer's items, and then its figures."""
    started = time.perf_counter()
    report.use_platform(platform)
    constraint = sharding.place(sd.load_index(folder), device_bytes=device_bytes)
    placed = time.perf_counter()
    model = workloads.lookup_model(constraint.vocab_size, 1)
    (items,) = constraint.items(methods.ours(constraint, *model, beam_size=_BEAMS).tokens)
    if len(items) != _BEAMS or not all(items):
        raise AssertionError("a result is not in the index")
    print("answered", flush=True)
    (kilobytes,) = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
    figures = {
        "items": f"{constraint.index.num_items:,}",
        "open_and_place_s": placed - started,
        "device_MB": sum(leaf.nbytes for leaf in jax.tree.leaves(constraint)) / 1e6,
        "own_memory_MB": int(kilobytes) * 1024 / 1e6,
    }
    print(json.dumps(figures))


def start_rows(folder: str, device_bytes: str) -> report.Rows:
    """From before Python starts, and so with the imports and the compilation."""
    program = "import sys; from benchmarks import tiers; tiers.first_answer(*sys.argv[1:])"
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", program, folder, device_bytes, jax.default_backend()], stdout=subprocess.PIPE
    ) as child:
        assert child.stdout is not None
        if not child.stdout.readline():
            raise RuntimeError("the process ended without an answer")
        seconds = time.perf_counter() - started
        return [json.loads(child.stdout.read()) | {"first_answer_s": seconds}]


def lookup_search(constraint: sd.Constraint) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A search, and its arguments after the constraint."""
    search = functools.partial(methods.ours, beam_size=_BEAMS)
    return search, workloads.lookup_model(constraint.vocab_size, _BATCH)


def checkpoint_search(name: str, constraint: sd.Constraint) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The same with a language model, some of whose ordinary tokens stand for the codes."""
    token_map = 1000 + np.arange(constraint.length * constraint.vocab_size).reshape(constraint.length, -1)
    with tempfile.TemporaryDirectory() as folder:
        if name == "random":
            RandomLlama().write(Path(folder))
        model = models.load_checkpoint(folder if name == "random" else name).model(
            constraint, token_map=token_map
        )

    def search(constraint: sd.Constraint, params: Any, prompts: jax.Array, lengths: jax.Array) -> Any:
        logits, shared, cache = model.prefill(params, prompts, lengths)
        options = {"token_map": model.token_map, "reorder": model.reorder, "step_many": model.step_many}
        return sd.beam_search(
            model.step, shared, cache, constraint, logits, beam_size=_MODEL_BEAMS, **options
        )

    prompts = np.random.default_rng(0).choice(token_map.ravel(), (1, _PROMPT_TOKENS)).astype(np.int32)
    return search, (model.params, prompts, np.full(1, _PROMPT_TOKENS, np.int32))


def speed_rows(folder: str, device_bytes: str, checkpoint: str, seconds: float) -> report.Rows:
    """Each search is repeated, so the pages that it reads are cached and their checksums verified."""
    index = sd.load_index(folder)
    resident = sharding.place(index)
    tiered = sharding.place(index, device_bytes=device_bytes)
    if not tiered._built.on_host:
        raise app.UsageError(f"the whole of {folder} fits in --device_bytes={device_bytes}")
    searches = {"lookup": lookup_search(resident)}
    if checkpoint:
        searches[checkpoint] = checkpoint_search(checkpoint, resident)
    rows = []
    for name, (search, arguments) in searches.items():
        arguments = jax.device_put(arguments)
        cases = [timing.Case(name, "", search, (placed, *arguments)) for placed in (resident, tiered)]
        np.testing.assert_array_equal(cases[1].output.tokens, cases[0].output.tokens)
        np.testing.assert_allclose(cases[1].output.scores, cases[0].output.scores, rtol=1e-6)
        is_slow = name != "lookup" and jax.default_backend() == "cpu"
        whole, top = (row["ms"] for row in timing.interleave(cases, 15 * seconds if is_slow else seconds))
        row = {"items": f"{index.num_items:,}", "model": name, "resident_ms": whole, "tiered_ms": top}
        rows.append(row | {"× resident": top / whole})
    return rows


def _define_flags() -> None:
    flags.DEFINE_string(
        "start_index", None, "The index for the time to the first answer; by default 1e9 IDs."
    )
    flags.DEFINE_string("speed_index", None, "The index to search both ways; by default 1e8 IDs.")
    flags.DEFINE_string("device_bytes", "100MB", "What the device may hold.")
    flags.DEFINE_string(
        "checkpoint",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Llama-like model, 'random' for random weights in SmolLM2-135M's shape, or '' for none.",
    )
    flags.DEFINE_enum("platform", "cpu", ["cpu", "gpu", "tpu"], "Where the searches run.")
    flags.DEFINE_bool("quick", False, "A small index, and no checkpoint.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    given = flags.FLAGS
    print(report.use_platform(given.platform))
    device_bytes = "100kB" if given.quick else given.device_bytes
    with tempfile.TemporaryDirectory(prefix="index-", dir=given.folder) as scratch:

        @functools.cache
        def built(count: int) -> str:
            folder = f"{scratch}/{count}"
            scale.build(count, folder, memory_limit="4GB")
            return folder

        folder = given.start_index or built(_QUICK_ITEMS if given.quick else 10**9)
        print(f"## The first answer, with device_bytes={device_bytes}\n")
        print(report.table(start_rows(folder, device_bytes)), flush=True)
        folder = given.speed_index or built(_QUICK_ITEMS if given.quick else 10**8)
        rows = speed_rows(folder, device_bytes, *(("", 0) if given.quick else (given.checkpoint, 4)))
        print(f"## A search, beside one of the whole index on the device\n\n{report.table(rows)}")


if __name__ == "__main__":
    _define_flags()
    app.run(main)
