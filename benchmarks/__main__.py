"""Runs the benchmark suite: python -m benchmarks [--quick] [--only=methods,beams] [--platform=gpu]."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags

from benchmarks import building, report, studies, timing

_STUDIES = ["build", *studies.STUDIES]
_QUICK = flags.DEFINE_bool("quick", False, "Tiny sizes: checks the results, and the times mean nothing.")
_ONLY = flags.DEFINE_list("only", _STUDIES, "The studies to run.")
_OUTPUT = flags.DEFINE_string("output", "results", "The folder for the table, the JSON and the plots.")
_PLATFORM = flags.DEFINE_enum("platform", "cpu", ["cpu", "gpu", "tpu"], "A CPU gets 8 simulated devices.")


def main(arguments: Sequence[str]) -> None:
    if unknown := [*arguments[1:], *(name for name in _ONLY.value if name not in _STUDIES)]:
        raise app.UsageError(f"unknown study {unknown[0]!r}; --only takes {', '.join(_STUDIES)}")
    if _PLATFORM.value == "cpu":
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
    device = jax.devices(_PLATFORM.value)[0]
    machine = f"{device.device_kind}, {os.cpu_count()} cores on the host, jax {jax.__version__}"
    sizes, results = studies.QUICK if _QUICK.value else studies.Sizes(), {}
    for name in _ONLY.value:
        if name == "build":
            rows = building.build_rows(sizes.uniform)
        else:
            groups = studies.STUDIES[name](sizes)
            rows = [
                row for cases in groups for row in report.add_ratios(timing.interleave(cases, sizes.seconds))
            ]
        results[name] = rows
        print(f"\n## {name}\n\n{report.table(rows)}", flush=True)
        report.write(Path(_OUTPUT.value), machine, results)


if __name__ == "__main__":
    app.run(main)
