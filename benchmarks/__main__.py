"""Runs the benchmark suite: python -m benchmarks [--quick] [--only=methods,beams] [--platform=gpu]."""

from collections.abc import Sequence
from pathlib import Path

from absl import app, flags

from benchmarks import building, report, studies

_QUICK = flags.DEFINE_bool("quick", False, "Tiny sizes: checks the results, and the times mean nothing.")
_ONLY = flags.DEFINE_list("only", studies.NAMES, "The studies to run.")
_OUTPUT = flags.DEFINE_string("output", "results", "The folder for the table, the JSON and the plots.")
_PLATFORM = flags.DEFINE_enum("platform", "cpu", ["cpu", "gpu", "tpu"], "Where the searches run.")


def main(arguments: Sequence[str]) -> None:
    if unknown := [*arguments[1:], *(name for name in _ONLY.value if name not in studies.NAMES)]:
        raise app.UsageError(f"unknown study {unknown[0]!r}; --only takes {', '.join(studies.NAMES)}")
    sizes = studies.QUICK if _QUICK.value else studies.Sizes()
    results = {}
    machine = report.use_platform(_PLATFORM.value)
    print(machine)
    for name in _ONLY.value:
        simulated = _PLATFORM.value == "cpu" and name == "shards"
        results[name] = (
            building.measure(studies.rows_on_simulated_devices, name, sizes)[0]
            if simulated
            else studies.rows(name, sizes)
        )
        print(f"\n## {name}\n\n{report.table(results[name])}", flush=True)
        report.write(Path(_OUTPUT.value), machine, results)


if __name__ == "__main__":
    app.run(main)
