"""Connections to DuckDB. Each is in UTC, fetches no extension, and can read only the files that it was given."""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from static_dist._base import AbandonedError, Patience, optional

if TYPE_CHECKING:
    import duckdb

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
    "preserve_insertion_order": True,  # a result's rows are matched to items by their order alone
}
_INTERRUPT_SECONDS = 0.05

_lock = threading.Lock()
_raise_if_stopped = contextvars.ContextVar[Callable[[], None]]("raise_if_stopped", default=lambda: None)


class TooSlowError(ValueError):
    """An expression has used up its time."""


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def connect(files: Sequence[str] = (), **settings: str | int) -> "duckdb.DuckDBPyConnection":
    """A database of its own, for the caller to close."""
    database = optional("duckdb", "tables").connect(":memory:", config=_SETTINGS | settings)
    database.execute("SET enable_progress_bar = false")
    database.execute("SET GLOBAL python_enable_replacements = false")
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    database.execute("SET GLOBAL Calendar = 'gregorian'")  # or it would follow the machine's locale
    database.execute(f"SET allowed_paths = [{', '.join(map(literal, files))}]")
    database.execute("SET enable_external_access = false")
    return database


@functools.cache
def _shared() -> "duckdb.DuckDBPyConnection":
    database = connect(memory_limit="2GB", temp_directory="")
    database.execute("SET lock_configuration = true")
    return database


@contextlib.contextmanager
def connection(subject: str, seconds: float | None = None) -> Iterator["duckdb.DuckDBPyConnection"]:
    """For one thread, into the process's database, which has no files and whose settings are locked.

    Its errors, and running for over `seconds`, are ValueErrors about `subject`. Without `seconds`, it is not watched.
    """
    library = optional("duckdb", "tables")
    outer = _raise_if_stopped.get()
    outer()  # binding takes many small queries, which the time of the connection around them must cover
    with _lock:
        cursor = _shared().cursor()
    finished = threading.Event()
    timed_out = threading.Event()
    patience = Patience.current()
    deadline = time.monotonic() + (seconds or 0)

    def watch() -> None:
        while not finished.wait(_INTERRUPT_SECONDS):
            if patience.has_time_limit and time.monotonic() > deadline:
                timed_out.set()
            if timed_out.is_set() or patience.abandoned.is_set():
                cursor.interrupt()  # again and again, since an interrupt between two queries is lost

    def raise_if_stopped() -> None:
        if patience.abandoned.is_set():
            raise AbandonedError from None
        if timed_out.is_set():
            raise TooSlowError(f"{subject} ran for more than {seconds:.3g} s; use a simpler one") from None

    watchdog = threading.Thread(target=watch, daemon=True)
    if seconds is not None:
        watchdog.start()
        _raise_if_stopped.set(raise_if_stopped)
    try:
        yield cursor
    except library.Error as error:
        raise_if_stopped()
        raise ValueError(f"{subject} fails: {str(error).splitlines()[0]:.300}") from None
    finally:
        _raise_if_stopped.set(outer)
        finished.set()
        if seconds is not None:
            watchdog.join()
        cursor.close()
