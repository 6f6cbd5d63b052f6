"""Train a recommender from an index and users' interactions."""

import ctypes
import json
import math
from pathlib import Path

import jax
import numpy as np
from absl import flags

from static_dist._base import optional
from static_dist._catalog import find_files, read_interactions
from static_dist._index import load_index
from static_dist._training import Earlier, Job, Sequences, check_output, train
from static_dist.launch.cluster import _cluster, _start
from static_dist.launch.commands.flags import _engine, _flags
from static_dist.sharding import build_mesh, describe_mesh

_COLUMNS = {"user": "the users", "item": "the item ids", "time": "the times: numbers, or dates"}
_MALLOC_SETTINGS = {-1: 2**31 - 1, -4: 0, -8: 1}  # M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "The index's folder.")
    main.repeated(
        "interactions",
        "A table with the columns user, item and time: Parquet, CSV, TSV or JSON; or a glob. May be repeated.",
    )
    main.string("output", "The folder for the model. The same command resumes an interrupted run.")
    main.number("minutes", "The longest that the steps may take. Little data needs less.", 30)
    main.string("checkpoint", "A model that train made earlier, to go on from.")
    main.string(
        "test_requests", "Holds each user's last item out of training, and writes requests for evaluate here."
    )
    main.integer("seed", "For the first weights, the validation users and the batches.", 0, lower_bound=0)
    files = _flags.Topic(values, "The layout of the files")
    for role, held in _COLUMNS.items():
        files.string(f"{role}_column", f"The column of {held}. By default detected.")
    files.string("time_format", "For dates that do not start with the year: '%d/%m/%Y %H:%M'.")
    files.integer("skip_lines", "Lines above a CSV file's header. By default detected.")
    _flags.define_config(_flags.Topic(values, "Devices"))
    _flags.define_job(values)


def run(values: flags.FlagValues) -> None:
    _keep_freed_memory()
    _start.start("train", values, _read)


def _keep_freed_memory() -> None:
    """glibc would hand a step's buffers back to the system, and fault them in again for the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in _MALLOC_SETTINGS.items():
            mallopt(setting, value)


def _read(values: flags.FlagValues) -> _start.Job:
    _flags.require(values, "index", "interactions", "output")
    if not 0 < values.minutes < math.inf:
        raise flags.Error(f"--minutes must be above 0, not {values.minutes:g}")
    optional("optax", "train")
    config = _flags.config(values)
    _check_paths(values)
    index = load_index(values.index)
    interactions = read_interactions(
        values.interactions,
        {role: values[f"{role}_column"].value for role in _COLUMNS},
        time_format=values.time_format,
        skip_lines=values.skip_lines,
    )
    sequences = Sequences.of(interactions, index)
    found = f"{len(sequences):,} interactions of {np.count_nonzero(sequences.counts()):,} users"
    found += f" with {len(sequences.item_ids):,} items."
    if unknown := len(interactions.items) - len(sequences):
        example = min(set(interactions.item_ids).difference(map(str, sequences.item_ids)))
        found += f" Left out {unknown:,} whose item is not in the index, such as {example!r:.60}."
    held_out = np.arange(len(sequences.user_ids) if values.test_requests else 0)
    sequences, requests = sequences.hold_out(held_out)
    job = Job(
        index=index,
        sequences=sequences,
        output=Path(values.output),
        minutes=values.minutes,
        seed=values.seed,
        earlier=None if values.checkpoint is None else Earlier.read(values.checkpoint, index),
    )

    def work() -> str | None:
        _cluster.check_agreement({"config": repr(config), "minutes": repr(job.minutes), "input": job.digest})
        mesh = build_mesh(config)
        _engine.tell(f"Read {found}\nThe mesh is {describe_mesh(mesh)}.")
        if values.test_requests and jax.process_index() == 0:
            with open(values.test_requests, "w", encoding="utf-8") as file:
                file.writelines(json.dumps(request) + "\n" for request in requests)
        return train(job, mesh)

    return _start.Job(config, work)


def _check_paths(values: flags.FlagValues) -> None:
    check_output(Path(values.output))
    if values.test_requests:
        path = Path(values.test_requests)
        if path.exists() and any(path.samefile(file.path) for file in find_files(values.interactions)):
            raise ValueError("--test_requests would overwrite --interactions")
        for name in ("index", "output"):
            if path.resolve().is_relative_to(Path(values[name].value).resolve()):
                raise ValueError(f"--test_requests must lie outside --{name}")
        _flags.check_writable("test_requests", path)
