"""Turns rows of figures into tables, JSON and plots."""

import json
from pathlib import Path
from typing import Any

import jax

from benchmarks.methods import FLOOR, OURS, UNCONSTRAINED
from benchmarks.workloads import LENGTH
from static_dist.launch.commands._check import describe_machine

Rows = list[dict[str, Any]]
_SWEEPS = ("items", "beams", "batches", "vocabulary", "widest_row", "shards")


def use_platform(platform: str) -> str:
    """Starts JAX on "cpu", "gpu" or "tpu", and describes the machine."""
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    return describe_machine(jax.devices(platform))


def add_ratios(rows: Rows) -> Rows:
    """Compares the rows of one group, which were timed in turns."""
    times = {row["method"]: row["ms"] for row in rows}
    for row in rows:
        if len(times) == 1:
            row["× first"] = row["ms"] / rows[0]["ms"]
        elif OURS in times:
            row["× ours"] = row["ms"] / times[OURS]
        if FLOOR in times:
            row["× floor"] = row["ms"] / times[FLOOR]
        if UNCONSTRAINED in times:
            row["extra_ms_a_step"] = (row["ms"] - times[UNCONSTRAINED]) / LENGTH
    return rows


def table(rows: Rows) -> str:
    def cell(value: Any) -> str:
        return (
            (f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}")
            if isinstance(value, float)
            else str(value)
        )

    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns), *([cell(row.get(key, "")) for key in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def write(folder: Path, machine: str, studies: dict[str, Rows]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"machine": machine, "studies": studies}, indent=1))
    tables = "".join(f"\n## {name}\n\n{table(rows)}" for name, rows in studies.items())
    (folder / "results.md").write_text(f"{machine}\n{tables}")
    if sweeps := {name: studies[name] for name in _SWEEPS if studies.get(name)}:
        _plot(sweeps, machine, folder / "sweeps.png")


def _plot(sweeps: dict[str, Rows], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogFormatter

    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(f"Whole search: median and quartiles\n{machine}", fontsize=10)
    methods = list(dict.fromkeys(row["method"] for rows in sweeps.values() for row in rows))
    for place, (name, rows) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot(2, 3, place, xlabel=name.replace("_", " "), ylabel="ms", xscale="log")
        for method in dict.fromkeys(row["method"] for row in rows):
            points = [
                (int(r["setting"]), r["ms"], r["q1_ms"], r["q3_ms"]) for r in rows if r["method"] == method
            ]
            x, median, low, high = zip(*points, strict=True)
            color = f"C{methods.index(method)}"
            axes.plot(x, median, "o-", label=method, color=color)
            axes.fill_between(x, low, high, color=color, alpha=0.2)
        if any(row["method"] == FLOOR for row in rows):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(LogFormatter())
        else:
            axes.set_ylim(bottom=0)
        ticks = sorted({int(row["setting"]) for row in rows})
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xticks([], minor=True)
        axes.legend(fontsize=8)
    figure.savefig(path, dpi=80)
