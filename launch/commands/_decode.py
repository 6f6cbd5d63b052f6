"""Answer a file of requests with constrained beam search or sampling."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from absl import flags

from static_dist._base import optional, progress_bar
from static_dist._index import Index
from static_dist.launch.cluster import _cluster, _supervisor
from static_dist.launch.commands.flags import _cache, _flags, _model, _source, _strategy
from static_dist.retrieval import (
    Retriever,
    _AnswerFile as AnswerFile,
    _RequestFile as RequestFile,
    _untrained_model as untrained_model,
)
from static_dist.sharding import (
    _build_mesh as build_mesh,
    _Config as Config,
    _select_platform as select_platform,
)


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    _source.define_flags(values)
    string(
        "requests",
        help='JSON Lines: {"id": "u1", "history": ["a", "b"]}, or with "prompt", "text" or "messages"; '
        'perhaps with "subset", "exclude" and "k".',
    )
    string("output", help="JSON Lines, an answer a request. The same command resumes an interrupted run.")
    _model.define_flags(values)
    _strategy.define_flags(values)
    batch = "Requests a batch, rounded up to a multiple of the devices that split them; by default 2 each."
    flags.DEFINE_integer("batch_size", None, batch, lower_bound=1, flag_values=values)
    _flags.define_config(values, "cpu-1")
    _cache.define_flags(values)
    _cluster.define_flags(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job:
    """All that can be read and checked before JAX starts."""

    values: flags.FlagValues
    config: Config
    source: _source.Source
    requests: RequestFile
    keywords: dict[str, Any]  # for the Retriever

    @classmethod
    def read(cls, values: flags.FlagValues) -> "_Job":
        _flags.require(values, "requests", "output")
        config = _flags.config(values)
        keywords = _model.keywords(values) | _strategy.keywords(values)
        source = _source.read(values)
        requests = RequestFile.read(values.requests, source.index)
        for written in (values.output, f"{values.output}.partial", f"{values.output}.job"):
            if os.path.exists(written) and os.path.samefile(values.requests, written):
                raise ValueError("--output would overwrite --requests")
        return cls(values=values, config=config, source=source, requests=requests, keywords=keywords)


def run(values: flags.FlagValues) -> None:
    _cache.enable(values)
    if member := _supervisor.assigned_member():
        _supervisor.run_worker(
            join=functools.partial(_cluster.join, member, values.start_timeout),
            work=lambda: _decode(_Job.read(values), member.num_processes or 1),
        )
    job = _Job.read(values)
    members = _cluster.members(values, job.config)
    if not members:
        if values.backend == "torch" and values.checkpoint is not None:
            optional("static_dist.hf", "torch")  # before JAX starts, since it keeps JAX from filling the GPU
        print(_decode(job, 1))
        return
    if values.backend == "torch" and any(member.num_processes != 1 for member in members):
        raise ValueError("--backend=torch runs in one process; for several, use --backend=jax")
    if not os.path.isfile(values.requests):
        raise ValueError("--requests must be a regular file, since every process reads it")
    given = [values[name].serialize() for name in values if values[name].present]
    _supervisor.supervise(["decode", *given], members)


def _decode(job: _Job, processes: int) -> str | None:
    """Returns the closing message, in the process that writes the answers."""
    values = job.values
    select_platform(job.config, processes)
    source = {"index" if values.index else "grammar": job.source.digest}
    _cluster.check_agreement(source | {"config": repr(job.config), "batch size": str(values.batch_size)})
    retriever = _make_retriever(job)
    requests = []
    for number, (line, request) in enumerate(zip(job.requests.lines, job.requests.requests, strict=True)):
        with job.requests.naming(line):
            requests.append(retriever._make_ready(request, number))
    # This fixes the answers. The mesh and the batch size do not, so a run may be resumed with others.
    identity = source | {"model": repr(values.model)} | retriever._identity()
    if jax.process_count() > 1:
        digest = _digest(ready.request.digest() + ready.tokens.tobytes() for ready in requests)
        _cluster.check_agreement(identity | {"requests": digest})

    writes = jax.process_index() == 0
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(AnswerFile(values.output, identity, job.requests)) if writes else None
        done = int(_cluster.gather(np.array(output.done if output else 0, np.int32))[0])
        if done:
            _tell(f"Resuming after {done:,} answers.")
        bar = stack.enter_context(progress_bar(writes, "decoding", len(requests), "requests", done))
        for answers in retriever._answer_in_order(requests, start=done):
            if output:
                output.append(answers)
                bar.update(len(answers))
        if output:
            output.finish()
    written = "1 answer" if len(requests) == 1 else f"{len(requests):,} answers"
    return f"Wrote {written} to {values.output}." if writes else None


def _make_retriever(job: _Job) -> Retriever:
    values = job.values
    allowed = job.source.allowed
    mesh = build_mesh(job.config)
    if not isinstance(allowed, Index) and not allowed.on_device:
        _tell(f"Masks are made on the host: {allowed.host_reason}.")
    keywords = dict(job.keywords)
    if values.model:
        keywords["model"] = _model.import_factory(values.model)
    elif values.checkpoint is None:
        _tell("No --checkpoint or --model: using the bundled transformer, with seeded, untrained weights.")
        keywords["model"] = lambda sizes, _mesh: untrained_model(sizes.length, sizes.vocab_size)
    return Retriever(allowed, config=mesh, batch_size=values.batch_size, **keywords)


def _digest(parts: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part)
    return total.hexdigest()


def _tell(message: str) -> None:
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
