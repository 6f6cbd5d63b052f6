"""Answer a file of requests with constrained beam search or sampling."""

import contextlib
import os

import jax
import numpy as np
from absl import flags

from static_dist._base import Patience, progress_bar
from static_dist.launch.cluster import _cluster, _start
from static_dist.launch.commands.flags import _engine, _flags
from static_dist.retrieval import AnswerFile, RequestFile, run_requests


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string(
        "requests",
        'JSON Lines: {"id": "u1", "history": ["a", "b"]}, or with "prompt", "text" or "messages"; '
        'perhaps with "k", "exclude", "where", "boost", "candidates" and more.',
    )
    main.string("output", "JSON Lines, an answer a request. The same command resumes an interrupted run.")
    _engine.define_flags(values)


def run(values: flags.FlagValues) -> None:
    _start.start("decode", values, _read, shared_files=("requests",))


def _read(values: flags.FlagValues) -> _start.Job:
    _flags.require(values, "requests", "output")
    given = _engine.EngineFlags.read(values)
    file = RequestFile.read(values.requests, given.index)
    for written in (values.output, f"{values.output}.partial", f"{values.output}.job"):
        if os.path.exists(written) and os.path.samefile(values.requests, written):
            raise ValueError("--output would overwrite --requests")
    return _start.Job(given.config, lambda: _decode(given, file))


def _decode(given: _engine.EngineFlags, file: RequestFile) -> str | None:
    """Returns the closing message, in the process that writes the answers."""
    values = given.values
    engine = given.load()
    minute = AnswerFile.minute(values.output)
    requests = _engine.check_requests(file, engine.check, minute)
    identity = given.identity(engine)
    _engine.check_same_work(identity, requests)

    writes = jax.process_index() == 0
    # A filter that has left the cache is evaluated again, and may be slower this time.
    with Patience(has_time_limit=False).applied(), contextlib.ExitStack() as stack:
        output = stack.enter_context(AnswerFile(values.output, identity, file, minute)) if writes else None
        done = int(_cluster.gather(np.array(output.done if output else 0, np.int32))[0])
        if done:
            _engine.tell(f"Resuming after {done:,} answers.")
        bar = stack.enter_context(progress_bar(writes, "decoding", len(requests), "requests", done))
        for outcome in run_requests(engine, requests, start=done, repeatable=True):
            if output:
                output.append(outcome.answer)
                bar.update(1)
        if output:
            output.finish()
    written = "1 answer" if len(requests) == 1 else f"{len(requests):,} answers"
    return f"Wrote {written} to {values.output}." if writes else None
