"""Measure the answers to a file of requests against their targets."""

import dataclasses
import functools
import itertools
import json
import os
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from absl import flags

from static_dist._base import Patience
from static_dist.launch.cluster import _start
from static_dist.launch.commands.flags import _cache, _flags, _retriever
from static_dist.retrieval import (
    _check_ks as check_ks,
    _check_target as check_target,
    _Evaluation as Evaluation,
    _RequestFile as RequestFile,
)
from static_dist.sharding import _Config as Config


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    string("requests", help='JSON Lines, as for decode, each with a "target": the right item id, or a list.')
    string("k", default="10", help="How many leading items count; or several numbers, such as 1,5,10.")
    boolean(
        "search_error",
        default=None,
        help="Search again with wider beams for the model's true top k, and compare. "
        "It is done wherever --exact is possible; --nosearch_error saves the time.",
    )
    boolean("explain", default=False, help="Find out why each missed target is missing.")
    string("output", help="JSON Lines: each answer, with its own metrics and misses.")
    string("report", help="JSON: the figures that are printed.")
    _retriever.define_flags(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job:
    """All that can be read and checked before JAX starts."""

    settings: _retriever.RetrieverFlags
    requests: RequestFile
    ks: list[int]

    @property
    def config(self) -> Config:
        return self.settings.config

    @classmethod
    def read(cls, values: flags.FlagValues) -> "_Job":
        _flags.require(values, "requests")
        ks = check_ks([int(part) if part.strip().isdecimal() else part for part in values.k.split(",")])
        _check_paths(values)
        settings = _retriever.RetrieverFlags.read(values)
        if settings.source.index is None:
            raise ValueError("evaluate compares items with targets, so it needs --index and not a grammar")
        requests = RequestFile.read(values.requests, settings.source.index, need_ids=False)
        if not requests.requests:
            raise ValueError(f"{values.requests} has no requests to evaluate")
        for line, request in zip(requests.lines, requests.requests, strict=True):
            with requests.naming(line):
                check_target(request)
        return cls(settings=settings, requests=requests, ks=ks)


def _check_paths(values: flags.FlagValues) -> None:
    """The files are written last, so a mistake in their names would otherwise cost the whole run."""
    paths = {name: Path(path) for name, path in _flags.given(values, "requests", "output", "report").items()}
    for (name, path), (later_name, later) in itertools.combinations(paths.items(), 2):
        if path.resolve() == later.resolve() or (path.exists() and later.exists() and path.samefile(later)):
            raise ValueError(f"--{later_name} would overwrite --{name}")
    for name, path in paths.items():
        if name != "requests" and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(
                f"--{name} must be a file that can be written, in a folder that exists, not {path}"
            )


def run(values: flags.FlagValues) -> None:
    _cache.enable(values)
    _start.start("evaluate", values, read=_Job.read, work=_evaluate, shared_files=("requests",))


def _evaluate(job: _Job) -> str | None:
    """Returns the printed report, in the process that writes the files."""
    values = job.settings.values
    retriever = job.settings.retriever()
    evaluation = Evaluation.plan(
        retriever, k=job.ks, search_error=values.search_error, explain=values.explain
    )
    requests = _retriever.check_requests(
        job.requests, lambda request, number: evaluation.check(retriever._make_ready(request, number))
    )
    if jax.process_count() > 1:
        asked = repr((job.ks, values.search_error, values.explain))
        _retriever.check_same_work(job.settings.identity(retriever) | {"evaluation": asked}, requests)

    writes = jax.process_index() == 0
    with Patience(has_time_limit=False).applied():  # as in `decode`
        report = evaluation.run(requests, progress=writes)
    if not writes:
        return None
    answers = report.pop("answers")
    if values.output:
        with Path(values.output).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(answer) + "\n" for answer in answers)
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
