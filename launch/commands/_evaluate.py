"""Measure the answers to a file of requests against their targets."""

import itertools
import json
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from absl import flags

from static_dist._base import Patience, clock_minute
from static_dist.launch.cluster import _start
from static_dist.launch.commands.flags import _engine, _flags
from static_dist.retrieval import (
    Evaluation,
    RequestFile,
    check_ks,
    check_target,
)


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("requests", 'JSON Lines, as for decode, each with a "target": the right item id, or a list.')
    main.string("k", "How many leading items count; or several numbers, such as 1,5,10.", "10")
    report = _flags.Topic(values, "The report")
    report.switch(
        "search_error",
        "Search again with wider beams for the model's true top k, and compare. "
        "It is done wherever --exact is possible; --nosearch_error saves the time.",
    )
    report.switch("explain", "Find out why each missed target is missing.", False)
    report.string("output", "JSON Lines: each answer, with its own metrics and misses.")
    report.string("report", "JSON: the figures that are printed.")
    _engine.define_flags(values)


def run(values: flags.FlagValues) -> None:
    _start.start("evaluate", values, _read, shared_files=("requests",))


def _read(values: flags.FlagValues) -> _start.Job:
    _flags.require(values, "requests")
    ks = check_ks([int(part) if part.strip().isdecimal() else part for part in values.k.split(",")])
    _check_paths(values)
    given = _engine.EngineFlags.read(values)
    if given.index is None:
        raise ValueError("evaluate compares items with targets, so it needs --index and not a grammar")
    file = RequestFile.read(values.requests, given.index, need_ids=False)
    if not file.requests:
        raise ValueError(f"{values.requests} has no requests to evaluate")
    for line, request in zip(file.lines, file.requests, strict=True):
        with file.naming(line):
            check_target(request)
    return _start.Job(given.config, lambda: _evaluate(given, file, ks))


def _check_paths(values: flags.FlagValues) -> None:
    paths = {name: Path(path) for name, path in _flags.given(values, "requests", "output", "report").items()}
    for (name, path), (later_name, later) in itertools.combinations(paths.items(), 2):
        if path.resolve() == later.resolve() or (path.exists() and later.exists() and path.samefile(later)):
            raise ValueError(f"--{later_name} would overwrite --{name}")
    for name, path in paths.items():
        if name != "requests":
            _flags.check_writable(name, path)


def _evaluate(given: _engine.EngineFlags, file: RequestFile, ks: list[int]) -> str | None:
    """Returns the printed report, in the process that writes the files."""
    values = given.values
    engine = given.load()
    evaluation = Evaluation.plan(engine, k=ks, search_error=values.search_error, explain=values.explain)
    requests = _engine.check_requests(file, evaluation.check, clock_minute())
    if jax.process_count() > 1:
        asked = repr((ks, values.search_error, values.explain))
        _engine.check_same_work(given.identity(engine) | {"evaluation": asked}, requests)

    writes = jax.process_index() == 0
    with Patience(has_time_limit=False).applied():  # as in `decode`
        report = evaluation.run(requests, progress=writes)
    if not writes:
        return None
    answers = report.pop("answers")
    if values.output:
        with Path(values.output).open("w", encoding="utf-8") as output:
            output.writelines(json.dumps(answer) + "\n" for answer in answers)
    if values.report:
        Path(values.report).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return "\n".join(_describe(report))


def _describe(report: Mapping[str, Any]) -> Iterator[str]:
    search_error = dict(report.get("search_error", {}))
    true_top = search_error.pop("true_top_metrics", {})
    unproved = search_error.pop("unproved", 0)
    yield f"Requests: {report['requests']:,}. Means, with 95% intervals:\n"
    if missing := report["targets_not_in_index"]:
        yield f"Targets that are not in the index, and so count as missed: {missing:,}.\n"
    yield _row("", "these answers", "the model's true top k" if true_top else "")
    for name, estimate in report["metrics"].items():
        yield _row(name, _interval(estimate), _interval(true_top[name]) if true_top else "")
    for name, share in report["coverage"].items():
        yield _row(name, f"{share:.4f}")
    for name, estimate in search_error.items():
        yield _row(name, _interval(estimate), "(the share of the true top k)")
    if unproved:
        yield f"\nThe widest beam did not prove the true top k of {unproved:,} of the requests, and stands in for it."
    if "misses" in report:
        misses = dict(report["misses"])
        by_level = ", ".join(
            f"{n:,} at level {level}" for level, n in enumerate(misses.pop("dropped by level")) if n
        )
        yield "\nMissed targets:"
        for reason, count in misses.items():
            yield _row(reason, f"{count:,}" + (f" ({by_level})" if reason == "dropped" and count else ""))
    yield "\n" + textwrap.fill(report["shared_ids"], 90)


def _row(name: str, first: str, second: str = "") -> str:
    return f"{name:18}{first:28}{second}".rstrip()


def _interval(estimate: Mapping[str, float]) -> str:
    return "{mean:.4f} ({low:.4f} to {high:.4f})".format_map(estimate)
