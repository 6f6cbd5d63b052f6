"""What the program needs from around it: an extra's library, the disk, the clock, and a caller who waits."""

import contextlib
import contextvars
import dataclasses
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm


def optional(module: str, extra: str) -> Any:
    """Imports what only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"this needs {module}: install static-dist with the '{extra}' extra") from None


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def progress_bar(
    shown: bool, description: str, total: int | None, unit: str = "items", done: int = 0
) -> tqdm:
    """On standard error, for work that turns out to be long."""
    interval = 0.2 if sys.stderr.isatty() else 10  # a log gets fewer updates than a terminal
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=True,
        disable=not shown,
        delay=1,
        mininterval=interval,
    )


class AbandonedError(Exception):
    """Work was stopped because nobody waits for it. That is no fault of the request's, so it is no ValueError."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patience:
    """How long a caller will wait for a request's SQL, which runs many calls below it, on the same thread.

    By default, that is until an expression's own time limit.
    """

    abandoned: threading.Event = dataclasses.field(default_factory=threading.Event)  # any thread may set it
    has_time_limit: bool = True  # not for a request that has been accepted, and must now be answered
    call_for_help: Callable[[], object] = lambda: None  # before a pass that other processes could share

    @staticmethod
    def current() -> "Patience":
        return _current.get(Patience())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Patience] = contextvars.ContextVar("patience")

_stopped_minute: contextvars.ContextVar[int] = contextvars.ContextVar("minute")
system_seconds = time.time  # the one place where rules get the time, which tests replace


def clock_minute() -> int:
    """The time that `now()` stands for, in whole minutes since 1970. Within a minute, a rule's result is cached."""
    return _stopped_minute.get(int(system_seconds() // 60))


def shared_minute() -> int:
    """Process 0's `clock_minute`. Every process of a job must call this at the same point."""
    return int(multihost_utils.broadcast_one_to_all(np.int32(clock_minute())))


@contextlib.contextmanager
def stopped_clock(minute: int) -> Iterator[None]:
    """Meanwhile, on this thread, `clock_minute` gives this one."""
    token = _stopped_minute.set(minute)
    try:
        yield
    finally:
        _stopped_minute.reset(token)
