"""The versions of the index that a server holds, and how it takes up a new one while the old one serves."""

import dataclasses
import functools
import itertools
import json
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from static_dist._index import Index, StoredArray, StoredAs, load_again, stored_as
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import log
from static_dist.retrieval import Batch, Engine, ServedEngine

NAME_LENGTH = 16  # as `static-dist inspect` shows a digest
_VERIFY_ENTRIES = 2**20
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Version:
    """A request keeps the version that checked it, and is answered by it. The last one to let go frees it."""

    number: int  # how the processes of a job refer to it; never used twice
    digest: str
    serving: ServedEngine

    @property
    def engine(self) -> Engine:
        return self.serving.engine

    @property
    def name(self) -> str:
        return self.digest[:NAME_LENGTH]

    def names(self) -> dict[str, Any]:
        """What every answer says of it."""
        return {"version": self.name}


class Versions:
    """Process 0's account of them."""

    def __init__(self, first: Version):
        self.current = first
        self._held = [weakref.ref(first)]

    def make_current(self, version: Version) -> None:
        self._held = [held for held in self._held if held()] + [weakref.ref(version)]
        self.current = version

    def in_use(self) -> list[int]:
        """The numbers of the newest version, and of older ones that some request still has."""
        return [version.number for held in self._held if (version := held())]


class IndexFolder:
    """Where the index is. It reads the files that are new, so that no request meets a damaged one."""

    def __init__(self, path: str, *, verify: bool):
        self.path = path
        self._verifies = verify
        self._verified: set[tuple[str, str, str]] = set()

    def verify(self, index: Index) -> None:
        if not self._verifies:
            return
        stored = {
            (str(array.path), name, array.entry.checksums): array
            for name, array in index.contents.arrays().items()
            if isinstance(array, StoredArray)
        }
        for file in stored.keys() - self._verified:
            array = stored[file]
            for start in range(0, len(array), _VERIFY_ENTRIES):
                array[start : start + _VERIFY_ENTRIES]  # reading a block verifies it
                array.release_pages()
        self._verified = set(stored)


def served_index(serving: ServedEngine) -> Index:
    assert serving.engine.index is not None  # a grammar has no versions
    return serving.engine.index


def is_update(index: Index, served: Index) -> bool:
    """Whether both were loaded from the very same files, but for those of their pending changes.

    Equal contents are not enough: the files that a rebuild has replaced are deleted after a time.
    """

    def built_files(of: Index) -> object:
        trie = of.contents.built.trie
        stored = {name: array for name, array in trie.arrays.items() if isinstance(array, StoredArray)}
        return trie.outline, {name: (array.path, array.entry) for name, array in stored.items()}

    return built_files(index) == built_files(served)


def with_trie_of(served: Index, update: Index) -> Index:
    """Holding the very same trie tells the devices and the cache of rules that what they have of it is still good."""
    return Index(update.contents.sharing(served.contents), update.stored)


class Watcher(threading.Thread):
    """Notices that the index's folder has changed. `between_batches` is the scheduler's, `catch_up` the compiler's."""

    def __init__(
        self,
        *,
        folder: IndexFolder,
        poll_seconds: float,
        versions: Versions,
        between_batches: Callable[[Callable[[], None]], None],
        catch_up: Callable[[Version, ServedEngine], int],
        peers: Peers,
        metrics: Metrics,
    ):
        super().__init__(name="index", daemon=True)
        self.stopping = threading.Event()
        self._folder = folder
        self._poll_seconds = poll_seconds
        self._versions = versions
        self._between_batches = between_batches
        self._catch_up = catch_up
        self._peers = peers
        self._metrics = metrics
        self._numbers = itertools.count(1)
        self._problem: str | None = None
        self._tried: StoredAs | None = None  # in the last attempt
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._retry_at = 0.0

    def run(self) -> None:
        while not self.stopping.wait(self._poll_seconds):
            try:
                self._poll()
            except CancelledError:  # the scheduler has stopped
                return
            except Exception as error:  # whatever it is, the version that is served still works
                self._report(describe_failure(error))

    def _poll(self) -> None:
        stored = stored_as(self._folder.path)
        if stored == served_index(self._versions.current.serving).loaded_as:
            self._tried = None
            self._report(None)
            return
        # A version that was refused is tried again, ever less often, since its files may be repaired.
        if stored != self._tried:
            self._tried = stored
            self._retry_seconds = _FIRST_RETRY_SECONDS
        elif time.monotonic() < self._retry_at:
            return
        try:
            self._take_up(load_again(served_index(self._versions.current.serving), self._folder.path))
        finally:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)

    def _take_up(self, index: Index) -> None:
        """The files are mapped from here on, so a later change of the folder waits for the next poll."""
        started = time.monotonic()
        served = self._versions.current
        # Decided here for all processes, which must agree although each may have its own copy of the files.
        keeps_trie = is_update(index, served_index(served.serving))
        if keeps_trie:
            index = with_trie_of(served_index(served.serving), index)
        opening = self._peers.tell(
            Kind.OPEN, served.number, json.dumps([*index.loaded_as, keeps_trie]).encode()
        )
        if problem := self._peers_problem(opening):
            if stored_as(self._folder.path) != index.loaded_as:
                return  # it changed again before they had opened it
            raise ValueError(problem)

        number = next(self._numbers)
        placing = self._peers.tell(Kind.PLACE, number)
        try:
            self._folder.verify(index)
            with self._metrics.compiling_for("index"):
                serving, batches = place_and_compile(served.serving, index, self.stopping)
        finally:
            problem = self._peers_problem(placing)
        if problem:
            raise ValueError(problem)
        version = Version(number=number, digest=index.loaded_as.digest, serving=serving)
        for place, batch in enumerate(batches):
            self._between_batches(functools.partial(self._warm_up, version, place, batch))
        programs = len(batches) + self._catch_up(version, served.serving)

        self._metrics.index_updates.labels("compiled" if batches else "applied").inc()
        self._versions.make_current(version)
        report_version(self._metrics, version)
        self._report(None)
        if serving.engine.withheld.items - served.engine.withheld.items:
            log(str(serving.engine.withheld))
        compiled = f", and {programs} programs were compiled for it" if batches else ""
        seconds = time.monotonic() - started
        log(f"Serving version {version.name}: {index.num_items:,} items. It took {seconds:.2f} s{compiled}.")

    def _warm_up(self, version: Version, place: int, batch: Batch) -> None:
        self._peers.tell(Kind.WARM_UP, version.number, str(place).encode())
        with self._metrics.compiling_for("index"):
            version.serving.dispatch(batch).wait()

    def _peers_problem(self, message_place: str) -> str | None:
        problem = self._peers.problem(message_place)
        return None if problem is None else "process {}: {}".format(*problem)

    def _report(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            self._metrics.index_updates.labels("refused").inc()
            served = self._versions.current.name
            log(f"The index in the folder cannot be taken up, so version {served} keeps serving: {problem}")
        self._problem = problem
        self._metrics.index_stale.set(problem is not None)


def place_and_compile(
    served: ServedEngine, index: Index, stopping: threading.Event | None = None
) -> tuple[ServedEngine, list[Batch]]:
    """An engine for `index`, and the batches that it has yet to run once. Nothing here searches.

    There are no such batches if the index fits the room that `served` has left on the devices.
    """
    serving = served.with_index(index)
    batches = serving.warm_up_batches()
    for batch in batches:
        if stopping and stopping.is_set():
            raise CancelledError
        serving.engine.compile(batch)
    return serving, batches


def report_version(metrics: Metrics, version: Version) -> None:
    metrics.index.info({"version": version.name})
    if version.engine.index is not None:
        metrics.index_items.set(version.engine.index.num_items)
        metrics.withheld_items.set(len(version.engine.withheld.items))


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
