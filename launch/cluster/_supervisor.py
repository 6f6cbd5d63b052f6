"""Runs workers as child processes, and reports why one ended.

JAX aborts a process whose peer is lost, and a process blocked in a collective runs no signal handler. A parent
that does neither can always name the cause, and stop everything.
"""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax

from static_dist.launch.cluster._cluster import Member

_VARIABLE = "STATIC_DIST_WORKER"
_JOINED = "joined"
_POLL_SECONDS = 0.05
_LOST = 75  # a worker's exit status when the fault may be a peer's


def supervise(arguments: Sequence[str], members: Sequence[Member]) -> None:
    """Runs `static-dist <arguments>` once for each member, until all succeed or one fails."""
    workers: list[subprocess.Popen[bytes]] = []
    previous = signal.signal(signal.SIGTERM, _terminated)
    with tempfile.TemporaryDirectory() as folder:
        reports = [Path(folder, str(number)) for number in range(len(members))]
        try:
            for member, report in zip(members, reports, strict=True):
                report.touch()
                environment = os.environ | {_VARIABLE: json.dumps([dataclasses.asdict(member), str(report)])}
                command = [sys.executable, "-P", "-m", "static_dist.launch", *arguments]
                workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
            while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
                time.sleep(_POLL_SECONDS)
            if any(statuses):
                time.sleep(10 * _POLL_SECONDS)  # the worker at fault may be seen to end after its peers
                ends = zip(members, workers, reports, strict=True)
                causes = [_cause(m, w.returncode, r.read_text()) for m, w, r in ends if w.poll()]
                raise ValueError(min(causes)[1])
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
            signal.signal(signal.SIGTERM, previous)


def _terminated(*_: Any) -> NoReturn:
    print("static-dist: stopped by SIGTERM", file=sys.stderr)
    sys.exit(128 + signal.SIGTERM)


def _cause(member: Member, status: int, report: str) -> tuple[int, str]:
    """A rank, lowest for what is surest to be the first cause, and a message."""
    name = "the worker" if member.process_id is None else f"worker {member.process_id}"
    if status < 0 and status != -signal.SIGABRT:
        return 0, f"{name} was killed by {signal.Signals(-status).name}"
    if status not in (_LOST, -signal.SIGABRT):
        return 1, f"{name}: {report if report not in ('', _JOINED) else f'exit status {status}'}"
    if not report:
        return (
            2,
            f"{name}: not every process arrived within --start_timeout, or the coordinator cannot be reached",
        )
    detail = "JAX aborted it" if report == _JOINED else report
    return 3, f"{name} stopped, most likely because another process died or failed; see its log ({detail})"


def assigned_member() -> Member | None:
    """Who this process is, if a supervisor started it."""
    return Member(**json.loads(os.environ[_VARIABLE])[0]) if _VARIABLE in os.environ else None


def serve(join: Callable[[], None], work: Callable[[], None]) -> NoReturn:
    """A worker's life. It ends with `os._exit`, since a normal exit would wait for its peers."""
    report = Path(json.loads(os.environ.pop(_VARIABLE))[1])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    status = 1
    try:
        join()
        report.write_text(_JOINED)
        work()
        jax.distributed.shutdown()
        status = 0
    except BaseException as error:
        summary = " ".join(str(error).split())
        if isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in summary:
            status, summary = _LOST, summary[:300] if report.read_text() else ""
        elif not isinstance(error, ValueError | OSError):
            traceback.print_exc()
            summary = f"{type(error).__name__}: {summary}"
        report.write_text(summary)
    finally:
        sys.stdout.flush()
        os._exit(status)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is sent: this returns when the supervisor is gone
    os._exit(1)
