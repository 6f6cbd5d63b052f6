"""The one DuckDB database in which requests' expressions run. It can reach no file, and its settings are locked."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from static_dist._base import AbandonedError, Patience, optional

if TYPE_CHECKING:
    import duckdb

_SETTINGS = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "preserve_insertion_order": True,  # a result's rows are matched to items by their order alone
    "memory_limit": "2GB",
    "temp_directory": "",
}
_INTERRUPT_SECONDS = 0.05

_lock = threading.Lock()


@functools.cache
def _database() -> "duckdb.DuckDBPyConnection":
    database = optional("duckdb", "tables").connect(":memory:", config=_SETTINGS)
    database.execute("SET GLOBAL python_enable_replacements = false")
    database.execute("SET GLOBAL TimeZone = 'UTC'")  # so that every machine gives one answer
    database.execute("SET lock_configuration = true")
    return database


@contextlib.contextmanager
def connection(argument: str, seconds: float) -> Iterator["duckdb.DuckDBPyConnection"]:
    """A connection for one thread. Its errors, and running for over `seconds`, are ValueErrors about `argument`."""
    library = optional("duckdb", "tables")
    with _lock:
        cursor = _database().cursor()
    finished = threading.Event()
    timed_out = threading.Event()
    patience = Patience.current()
    deadline = time.monotonic() + seconds

    def watch() -> None:
        while not finished.wait(_INTERRUPT_SECONDS):
            if patience.has_time_limit and time.monotonic() > deadline:
                timed_out.set()
            if timed_out.is_set() or patience.abandoned.is_set():
                cursor.interrupt()  # again and again, since an interrupt between two queries is lost

    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        yield cursor
    except library.Error as error:
        if patience.abandoned.is_set():
            raise AbandonedError from None
        if timed_out.is_set():
            raise TooSlowError(f"{argument} ran for more than {seconds:.3g} s; use a simpler one") from None
        raise ValueError(f"{argument} fails: {str(error).splitlines()[0]:.300}") from None
    finally:
        finished.set()
        watchdog.join()
        cursor.close()


class TooSlowError(ValueError):
    """An expression has used up its time."""
