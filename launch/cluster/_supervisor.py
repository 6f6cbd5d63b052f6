"""Runs workers as child processes, and reports why one ended.

JAX aborts a process whose peer is lost, and a process blocked in a collective runs no signal handler. A parent
that does neither can always name the cause, and stop everything.
"""

import contextlib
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
from typing import IO, NoReturn

import jax

from static_dist.launch.cluster import _hangup
from static_dist.launch.cluster._cluster import Member

_VARIABLE = "STATIC_DIST_WORKER"
_JOINED = "joined"
_POLL_SECONDS = 0.05
_PEER_LOST = 75  # a worker's exit status when the fault may be a peer's


@dataclasses.dataclass(frozen=True)
class _Worker:
    member: Member
    process: subprocess.Popen[bytes]
    report: IO[str]  # where it writes how far it came, or its error

    @classmethod
    def start(cls, member: Member, arguments: Sequence[str], stack: contextlib.ExitStack) -> "_Worker":
        # A file with no name, so that even a killed supervisor leaves nothing behind.
        report = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        assignment = {"member": dataclasses.asdict(member), "report": report.fileno()}
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "static_dist.launch", *arguments],
            stdin=subprocess.PIPE,
            env=os.environ | {_VARIABLE: json.dumps(assignment)},
            pass_fds=[report.fileno()],
        )
        stack.callback(process.communicate)
        return cls(member, process, report)

    def cause(self) -> tuple[int, str]:
        """Why it failed: a rank, lowest for what is surest to be the first cause, and a message."""
        self.report.seek(0)
        report = self.report.read()
        status = self.process.returncode
        name = "the worker" if self.member.process_id is None else f"worker {self.member.process_id}"
        if status < 0 and status != -signal.SIGABRT:
            return 0, f"{name} was killed by {signal.Signals(-status).name}"
        if status not in (_PEER_LOST, -signal.SIGABRT):
            return 1, f"{name}: {report if report not in ('', _JOINED) else f'exit status {status}'}"
        if not report:
            absent = "not every process arrived within --start_timeout, or the coordinator cannot be reached"
            return 2, f"{name}: {absent}"
        detail = "JAX aborted it" if report == _JOINED else report
        return (
            3,
            f"{name} stopped, most likely because another process died or failed; see its log ({detail})",
        )


def supervise(arguments: Sequence[str], members: Sequence[Member], *, stop_seconds: float = 0) -> None:
    """Runs `static-dist <arguments>` once for each member, until all succeed or one fails.

    After SIGTERM or Ctrl-C, workers are sent SIGTERM and get `stop_seconds` to finish. If all do, that is success.
    """
    workers: list[_Worker] = []
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminated))
        try:
            workers.extend(_Worker.start(member, arguments, stack) for member in members)
            _wait(workers)
        except (KeyboardInterrupt, SystemExit):
            if not (stop_seconds and _stop_gently(workers, stop_seconds)):
                raise
        finally:
            for worker in workers:
                worker.process.kill()


def _wait(workers: Sequence[_Worker]) -> None:
    while not any(statuses := [worker.process.poll() for worker in workers]) and None in statuses:
        if _hangup.requested.wait(_POLL_SECONDS):
            _hangup.requested.clear()
            for worker in workers:
                worker.process.send_signal(signal.SIGHUP)
    if any(statuses):
        time.sleep(10 * _POLL_SECONDS)  # the worker at fault may be seen to end after its peers
        _, message = min(worker.cause() for worker in workers if worker.process.poll())
        _end_progress_line()
        raise ValueError(message)


def _stop_gently(workers: Sequence[_Worker], seconds: float) -> bool:
    """Whether every worker finished well, and in time."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm may send it twice
    for worker in workers:
        worker.process.terminate()
    deadline = time.monotonic() + seconds
    while not any(statuses := [worker.process.poll() for worker in workers]) and None in statuses:
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return not any(statuses)


def _end_progress_line() -> None:
    """A worker that is killed leaves its progress bar open, and our message would run on from it."""
    print(file=sys.stderr)


def _terminated(*_: object) -> NoReturn:
    _end_progress_line()
    print("static-dist: stopped by SIGTERM", file=sys.stderr)
    sys.exit(128 + signal.SIGTERM)


def assigned_member() -> Member | None:
    """Who this process is, if a supervisor started it."""
    return Member(**json.loads(os.environ[_VARIABLE])["member"]) if _VARIABLE in os.environ else None


def run_worker(join: Callable[[], None], work: Callable[[], str | None]) -> NoReturn:
    """A worker's life. What `work` returns is printed once every process has finished.

    It ends with `os._exit`, since a normal exit would wait for its peers.
    """
    descriptor = json.loads(os.environ.pop(_VARIABLE))["report"]

    def report(text: str) -> None:
        os.ftruncate(descriptor, 0)
        os.pwrite(descriptor, text.encode(errors="backslashreplace"), 0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the supervisor's to handle
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    status = 1
    joined = False
    last_line = None
    try:
        join()
        joined = True
        report(_JOINED)
        last_line = work()
        jax.distributed.shutdown()
        status = 0
    except BaseException as error:
        summary = " ".join(str(error).split())
        if isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in summary:
            status = _PEER_LOST
            summary = summary[:300] if joined else ""
        elif not isinstance(error, ValueError | OSError):
            traceback.print_exc()
            summary = f"{type(error).__name__}: {summary}"
        report(summary)
    finally:
        with contextlib.suppress(OSError):  # nobody may be reading any more
            if last_line:
                print(last_line)
            sys.stdout.flush()
        os._exit(status)


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # nothing is sent: this returns when the supervisor is gone
    os._exit(1)
