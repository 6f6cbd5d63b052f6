"""Answer a file of requests with constrained beam search or sampling."""

import contextlib
import dataclasses
import functools
import os

import jax
import numpy as np
from absl import flags

from static_dist._base import Patience, progress_bar
from static_dist.launch.cluster import _cluster, _start
from static_dist.launch.commands.flags import _cache, _flags, _retriever
from static_dist.retrieval import _AnswerFile as AnswerFile, _RequestFile as RequestFile
from static_dist.sharding import _Config as Config


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    string(
        "requests",
        help='JSON Lines: {"id": "u1", "history": ["a", "b"]}, or with "prompt", "text" or "messages"; '
        'perhaps with "k", "exclude", "where", "boost", "candidates" and more.',
    )
    string("output", help="JSON Lines, an answer a request. The same command resumes an interrupted run.")
    _retriever.define_flags(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job:
    """All that can be read and checked before JAX starts."""

    settings: _retriever.RetrieverFlags
    requests: RequestFile

    @classmethod
    def read(cls, values: flags.FlagValues) -> "_Job":
        _flags.require(values, "requests", "output")
        settings = _retriever.RetrieverFlags.read(values)
        requests = RequestFile.read(values.requests, settings.source.index)
        for written in (values.output, f"{values.output}.partial", f"{values.output}.job"):
            if os.path.exists(written) and os.path.samefile(values.requests, written):
                raise ValueError("--output would overwrite --requests")
        return cls(settings=settings, requests=requests)

    @property
    def config(self) -> Config:
        return self.settings.config


def run(values: flags.FlagValues) -> None:
    _cache.enable(values)
    _start.start("decode", values, read=_Job.read, work=_decode, shared_files=("requests",))


def _decode(job: _Job) -> str | None:
    """Returns the closing message, in the process that writes the answers."""
    values = job.settings.values
    retriever = job.settings.retriever()
    requests = _retriever.check_requests(job.requests, retriever._make_ready)
    identity = job.settings.identity(retriever)
    _retriever.check_same_work(identity, requests)

    writes = jax.process_index() == 0
    # A filter that has left the cache is evaluated again, and may be slower this time.
    with Patience(has_time_limit=False).applied(), contextlib.ExitStack() as stack:
        output = stack.enter_context(AnswerFile(values.output, identity, job.requests)) if writes else None
        done = int(_cluster.gather(np.array(output.done if output else 0, np.int32))[0])
        if done:
            _retriever.tell(f"Resuming after {done:,} answers.")
        bar = stack.enter_context(progress_bar(writes, "decoding", len(requests), "requests", done))
        for outcome in retriever._outcomes(requests, start=done):
            if output:
                output.append(outcome.answer)
                bar.update(1)
        if output:
            output.finish()
    written = "1 answer" if len(requests) == 1 else f"{len(requests):,} answers"
    return f"Wrote {written} to {values.output}." if writes else None
