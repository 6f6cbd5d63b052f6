"""What the program needs from around it: an extra's library, the disk, and a caller who waits and watches."""

import contextlib
import contextvars
import dataclasses
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
