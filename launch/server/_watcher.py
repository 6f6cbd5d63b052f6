"""Notices that the index's folder has changed, and takes the new version up while the old one serves."""

import functools
import itertools
import json
import threading
import time
from concurrent.futures import CancelledError

from static_dist._index import Index, StoredAs, stored_as
from static_dist.launch.server._log import log
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._scheduler import Scheduler
from static_dist.launch.server._versions import (
    IndexOpener,
    Version,
    Versions,
    is_update,
    served_index,
    with_trie_of,
)
from static_dist.retrieval import _Batch as Batch, _ServingRetriever as ServingRetriever

_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 60


class Watcher(threading.Thread):
    def __init__(
        self,
        *,
        opener: IndexOpener,
        poll_seconds: float,
        versions: Versions,
        scheduler: Scheduler,
        peers: Peers,
        metrics: Metrics,
    ):
        super().__init__(name="index", daemon=True)
        self.stopping = threading.Event()
        self._opener = opener
        self._poll_seconds = poll_seconds
        self._versions = versions
        self._scheduler = scheduler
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
        stored = stored_as(self._opener.folder)
        if stored == served_index(self._versions.current.retriever)._stored_as:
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
            self._take_up(self._opener.open())
        finally:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)

    def _take_up(self, index: Index) -> None:
        """The files are mapped from here on, so a later change of the folder waits for the next poll."""
        started = time.monotonic()
        served = self._versions.current
        # Decided here for all processes, which must agree although each may have its own copy of the files.
        keeps_trie = is_update(index, served_index(served.retriever))
        if keeps_trie:
            index = with_trie_of(served_index(served.retriever), index)
        opening = self._peers.tell(Kind.OPEN, served.number, json.dumps([index._digest, keeps_trie]).encode())
        if problem := self._peers_problem(opening):
            if stored_as(self._opener.folder) != index._stored_as:
                return  # it changed again before they had opened it
            raise ValueError(problem)

        number = next(self._numbers)
        placing = self._peers.tell(Kind.PLACE, number)
        try:
            self._opener.verify(index)
            with self._metrics.for_new_index():
                retriever, batches = place_and_compile(served.retriever, index, self.stopping)
        finally:
            problem = self._peers_problem(placing)
        if problem:
            raise ValueError(problem)
        version = Version(number=number, digest=index._digest, retriever=retriever)
        for place, batch in enumerate(batches):
            self._scheduler.between_batches(functools.partial(self._warm_up, version, place, batch))

        self._metrics.index_updates.labels("compiled" if batches else "applied").inc()
        self._versions.make_current(version)
        report_version(self._metrics, version)
        self._report(None)
        if retriever._withheld.items - served.retriever._withheld.items:
            log(str(retriever._withheld))
        compiled = f", and {len(batches)} programs were compiled for it" if batches else ""
        seconds = time.monotonic() - started
        log(f"Serving version {version.name}: {index.num_items:,} items. It took {seconds:.2f} s{compiled}.")

    def _warm_up(self, version: Version, place: int, batch: Batch) -> None:
        self._peers.tell(Kind.WARM_UP, version.number, str(place).encode())
        with self._metrics.for_new_index():
            version.retriever._dispatch(batch).wait()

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
    served: ServingRetriever, index: Index, stopping: threading.Event | None = None
) -> tuple[ServingRetriever, list[Batch]]:
    """A Retriever for `index`, and the batches that it has yet to run once. Nothing here searches.

    There are no such batches if the index fits the room that `served` has left on the devices.
    """
    retriever = served._with_index(index)
    batches = retriever._warm_up_batches()
    for batch in batches:
        if stopping and stopping.is_set():
            raise CancelledError
        retriever._compile(batch)
    return retriever, batches


def report_version(metrics: Metrics, version: Version) -> None:
    metrics.index.info({"version": version.name})
    if version.retriever._index is not None:
        metrics.index_items.set(version.retriever._index.num_items)
        metrics.withheld_items.set(len(version.retriever._withheld.items))


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
