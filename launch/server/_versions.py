"""The versions of the index and the model that a server holds, and how it takes up new ones while the old serve."""

import ctypes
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

from static_dist._hub import forget_files
from static_dist._index import Index, StoredArray, StoredAs, load_again, stored_as
from static_dist.launch.cluster import _hangup
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._model_files import NAME_LENGTH, ModelVersion
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import log
from static_dist.retrieval import Batch, Engine, ServedEngine

_SIGNAL_SECONDS = 0.25  # between looks for SIGHUP
_REST_SECONDS = 0.15  # after a new version: each splits batches and has every filter patched
_VERIFY_ENTRIES = 2**20
_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Version:
    """A request keeps the version that checked it, and is answered by it. The last one to let go frees it."""

    number: int  # how the processes of a job refer to it; never used twice
    digest: str  # of the index or the grammar
    model: ModelVersion
    serving: ServedEngine

    @property
    def engine(self) -> Engine:
        return self.serving.engine

    @property
    def name(self) -> str:
        return self.digest[:NAME_LENGTH]

    def names(self) -> dict[str, Any]:
        """What every answer says of it."""
        return {"version": self.name, "model_version": self.model.name}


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
    """Acts on a change of the index's folder, and on SIGHUP.

    `between_batches` is the scheduler's, and `catch_up` the compiler's.
    """

    def __init__(
        self,
        *,
        folder: IndexFolder | None,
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
        self._has_old_model = False

    def run(self) -> None:
        polls = self._folder is not None and self._poll_seconds > 0
        pause = min(self._poll_seconds, _SIGNAL_SECONDS) if polls else _SIGNAL_SECONDS
        poll_at = time.monotonic() + self._poll_seconds
        while not self.stopping.wait(pause):
            if self._has_old_model and len(self._versions.in_use()) == 1:
                self._has_old_model = False
                return_free_memory()
            is_signalled = _hangup.requested.is_set()
            try:
                if is_signalled:
                    _hangup.requested.clear()
                    self._reload()
                elif polls and time.monotonic() >= poll_at:
                    poll_at = time.monotonic() + self._poll_seconds
                    self._poll()
            except CancelledError:  # the scheduler has stopped
                return
            except Exception as error:  # whatever it is, the version that is served still works
                (self._report_model if is_signalled else self._report)(describe_failure(error))

    def _reload(self) -> None:
        served = self._versions.current
        self._has_old_model = True  # or one that was loaded and refused
        model = None
        if served.model.files is None:
            log("SIGHUP: a --model of your own is loaded only once, so only the index is read anew.")
        else:
            forget_files()
            if (found := served.model.files.version()).name == served.model.name:
                log("SIGHUP: the checkpoint has not changed.")
            else:
                log(f"SIGHUP: loading model {found.name}.")
                model = found
        index = None if self._folder is None else load_again(served_index(served.serving), self._folder.path)
        has_new_index = index is not None and index.loaded_as != served_index(served.serving).loaded_as
        if (model or has_new_index) and not self._take_up(index, model):
            _hangup.requested.set()
        else:
            self._metrics.model_stale.set(0)

    def _poll(self) -> None:
        assert self._folder is not None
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
        self.stopping.wait(min(_REST_SECONDS, self._poll_seconds))

    def _open_everywhere(self, index: Index | None) -> Index | None:
        """The index to place. Its files are mapped, so a later change of the folder waits for the next poll."""
        served = self._versions.current
        opened = None
        if index is not None:
            # Decided here for all processes, which must agree although each may have its own copy of the files.
            keeps_trie = is_update(index, served_index(served.serving))
            opened = [*index.loaded_as, keeps_trie]
            if keeps_trie:
                index = with_trie_of(served_index(served.serving), index)
        if problem := self._peers_problem(
            self._peers.tell(Kind.OPEN, served.number, json.dumps(opened).encode())
        ):
            raise ValueError(problem)
        return index

    def _take_up(self, index: Index | None, model: ModelVersion | None = None) -> bool:
        """False if the folder changed again before every process had opened it. A grammar has no `index`."""
        started = time.monotonic()
        served = self._versions.current
        try:
            index = self._open_everywhere(index)
        except ValueError:
            if self._folder and index is not None and stored_as(self._folder.path) != index.loaded_as:
                return False
            raise

        number = next(self._numbers)
        placing = self._peers.tell(Kind.PLACE, number, model.name.encode() if model else b"")
        try:
            same_weights = model is None or model.weights == served.model.weights
            with self._metrics.compiling_for("index"):
                serving = place(served.serving, self._folder, index, model, same_weights=same_weights)
                batches = compile_warm_up(serving, self.stopping)
        finally:
            problem = self._peers_problem(placing)
        if problem:
            raise ValueError(problem)
        digest = served.digest if index is None else index.loaded_as.digest
        version = Version(number=number, digest=digest, model=model or served.model, serving=serving)
        for count, batch in enumerate(batches):
            self._between_batches(functools.partial(self._warm_up, version, count, batch))
        programs = len(batches) + self._catch_up(version, served.serving)

        self._metrics.index_updates.labels("compiled" if batches else "applied").inc()
        self._versions.make_current(version)
        report_version(self._metrics, version)
        self._report(None)
        if not model and serving.engine.withheld.items - served.engine.withheld.items:
            log(str(serving.engine.withheld))  # loading a model says so itself
        compiled = f", and {programs} programs were compiled for it" if batches else ""
        seconds = time.monotonic() - started
        items = "" if index is None else f": {index.num_items:,} items"
        log(
            f"Serving version {version.name} with model {version.model.name}{items}. It took {seconds:.2f} s{compiled}."
        )
        return True

    def _warm_up(self, version: Version, count: int, batch: Batch) -> None:
        self._peers.tell(Kind.WARM_UP, version.number, str(count).encode())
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

    def _report_model(self, problem: str) -> None:
        self._metrics.model_stale.set(1)
        served = self._versions.current
        log(
            f"SIGHUP is refused, so version {served.name} and model {served.model.name} keep serving: {problem}"
        )


def place(
    served: ServedEngine,
    folder: IndexFolder | None,
    index: Index | None,
    model: ModelVersion | None,
    *,
    same_weights: bool = False,
) -> ServedEngine:
    """An engine for `index`, and with a `model` for the checkpoint as it is now. Nothing here searches."""
    if folder is not None and index is not None:
        folder.verify(index)
    if model is None:
        assert index is not None
        return served.with_index(index)
    try:
        return served.reloaded(index, same_weights=same_weights)
    finally:
        model.check_unchanged()  # which is also the likelier cause of any error


def compile_warm_up(serving: ServedEngine, stopping: threading.Event | None = None) -> list[Batch]:
    """The batches that it has yet to run once. There are none if it has the programs of the engine before it."""
    batches = serving.warm_up_batches()
    for batch in batches:
        if stopping and stopping.is_set():
            raise CancelledError
        serving.engine.compile(batch)
    return batches


def return_free_memory() -> None:
    """glibc would keep much of the memory that an old model's weights have left."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def report_version(metrics: Metrics, version: Version) -> None:
    metrics.index.info({"version": version.name})
    metrics.model.info({"version": version.model.name})
    if version.engine.index is not None:
        metrics.index_items.set(version.engine.index.num_items)
        metrics.withheld_items.set(len(version.engine.withheld.items))


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
