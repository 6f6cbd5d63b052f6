"""The search beside that of an earlier commit, in turns in one process: python -m benchmarks.release."""

import contextlib
import functools
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
from absl import app, flags

import static_dist.sharding
from benchmarks import report, timing, workloads

_COMMIT = flags.DEFINE_string("commit", "e4a8fcf", "The commit to compare with.")
_SCALE = flags.DEFINE_float("scale", 1, "Multiplies the catalogs' sizes.")
_SECONDS = flags.DEFINE_float("seconds", 10, "Of timing, for each setting.")
_ITEMS = {"uniform": 20_000_000, "clustered": 5_000_000}
_BATCHES_AND_BEAMS = [(2, 70), (2, 512), (32, 70)]


@contextlib.contextmanager
def earlier_package(commit: str) -> Iterator[ModuleType]:
    """Imports that commit's `static_dist` beside the present one."""

    def unload() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("static_dist")}

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        if not Path(folder, "static_dist/sharding").exists():
            Path(folder, "static_dist/sharding").symlink_to("../sharding")
        present = unload()
        sys.path.insert(0, folder)
        importlib.import_module("static_dist.retrieval")
        sys.path.remove(folder)
        earlier = unload()["static_dist"]
        sys.modules.update(present)
        yield earlier


def _rows(packages: dict[str, ModuleType], kind: str) -> Iterator[dict[str, object]]:
    ids = getattr(workloads, kind)(int(_ITEMS[kind] * _SCALE.value))
    placed = {
        name: sd.sharding.place(sd.build_index(ids, workloads.VOCAB_SIZE)) for name, sd in packages.items()
    }
    for batch, beams in _BATCHES_AND_BEAMS:
        setting = f"{kind}, batch {batch}, beam {beams}"
        table, first_logits = workloads.lookup_model(workloads.VOCAB_SIZE, batch)
        cases = []
        for name, sd in packages.items():
            search = functools.partial(sd.beam_search, workloads.lookup_step, beam_size=beams)
            cases.append(timing.Case(setting, name, search, (table, (), placed[name], first_logits)))
        np.testing.assert_array_equal(cases[0].output.tokens, cases[1].output.tokens)
        rows = timing.interleave(cases, _SECONDS.value)
        yield from (row | {"× earlier": row["ms"] / rows[0]["ms"]} for row in rows)


def main(_arguments: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    with earlier_package(_COMMIT.value) as earlier:
        packages = {_COMMIT.value: earlier, "this tree": static_dist}
        print(report.table([row for kind in _ITEMS for row in _rows(packages, kind)]))


if __name__ == "__main__":
    app.run(main)
