"""Process 0's loop over batches. It is the only thread that has the devices search."""

import asyncio
import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from http import HTTPStatus

from static_dist.launch.cluster import _cluster
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import Refusal, log_failure
from static_dist.launch.server._versions import Version
from static_dist.retrieval import (
    Answer,
    Batch,
    ReadyRequest,
    RunningBatch,
)

Reply = Answer | Refusal | None  # None if its filter needs a whole pass after all, and so another check


@dataclasses.dataclass(eq=False, kw_only=True)
class QueuedRequest:
    """A checked request, on its way to an answer."""

    ready: ReadyRequest
    version: Version
    answer: asyncio.Future[Reply]  # cancelled if the client hangs up
    queued_at: float = dataclasses.field(default_factory=time.perf_counter)
    runs_alone: bool = False  # since a batch that it was in has failed

    def awaited_program(self) -> int | None:
        return self.version.serving.awaited_program(self.ready)


class Scheduler:
    """Starts a batch as soon as the devices are free, with whatever requests are waiting then."""

    def __init__(self, peers: Peers, metrics: Metrics):
        self._peers = peers
        self._metrics = metrics
        self._changed = threading.Condition()
        self._waiting: collections.deque[QueuedRequest] = collections.deque()
        self._chores: collections.deque[tuple[Callable[[], None], Future[None]]] = collections.deque()
        self._closed = False
        self._failure: BaseException | None = None
        self._collector = ThreadPoolExecutor(1, "collect")
        metrics.queue_depth.set_function(lambda: len(self._waiting))

    def submit(self, requests: Sequence[QueuedRequest], *, at_front: bool = False) -> None:
        with self._changed:
            if self._closed:
                _refuse(requests, _stopping())
            elif at_front:
                self._waiting.extendleft(reversed(requests))
            else:
                self._waiting.extend(requests)
            self._changed.notify()

    def between_batches(self, chore: Callable[[], None]) -> None:
        """Has the loop do other work with the devices, and waits for that. It takes turns with the batches."""
        done: Future[None] = Future()
        with self._changed:
            if self._closed:
                done.cancel()
            self._chores.append((chore, done))
            self._changed.notify()
        done.result()

    def awaited_program(self) -> tuple[Version, int] | None:
        """The first that a waiting request needs, and that is not compiled yet."""
        with self._changed:
            awaiting = (queued for queued in self._waiting if not queued.answer.done())
            needs = ((queued.version, queued.awaited_program()) for queued in awaiting)
            return next(((version, program) for version, program in needs if program is not None), None)

    def refuse_awaiting(self, version: Version, program: int) -> None:
        """The requests that need a program which could not be compiled."""
        with self._changed:
            lost = [
                each
                for each in self._waiting
                if each.version is version and each.awaited_program() == program
            ]
            for queued in lost:
                self._waiting.remove(queued)
        _refuse(
            lost, Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the search could not be compiled; see the log")
        )

    def wake(self) -> None:
        """Has the loop look again at the requests that wait for a program."""
        with self._changed:
            self._changed.notify()

    def close(self, failure: BaseException | None = None) -> None:
        """Ends `run` after the present batch. It then raises `failure`, if there is one."""
        with self._changed:
            self._closed = True
            self._failure = self._failure or failure
            _refuse(self._waiting, _stopping())
            self._waiting.clear()
            for _, done in self._chores:
                done.cancel()
            self._chores.clear()
            self._changed.notify()

    def run(self) -> None:
        try:
            while self._wait_for_work():
                self._do_next_chore()
                self._search_next_batch()
        finally:
            self.close()
            self._collector.shutdown()
        if self._failure:
            raise self._failure

    def _wait_for_work(self) -> bool:
        with self._changed:
            while not (self._oldest_that_can_run() or self._chores or self._closed):
                self._changed.wait(1)  # Python runs a signal's handler only when this thread wakes
            return not self._closed

    def _oldest_that_can_run(self) -> QueuedRequest | None:
        """It also drops the requests whose clients have hung up."""
        self._waiting = collections.deque(queued for queued in self._waiting if not queued.answer.done())
        return next((queued for queued in self._waiting if queued.awaited_program() is None), None)

    def _do_next_chore(self) -> None:
        with self._changed:
            if not self._chores:
                return
            chore, done = self._chores.popleft()
        try:
            chore()
        except Exception as error:
            done.set_exception(error)
            if self._peers.count:  # they may be in a collective that this process never entered
                raise
        else:
            done.set_result(None)

    def _take(self) -> tuple[Batch, list[QueuedRequest]] | None:
        """The oldest request, and those of the same version that can share its batch."""
        with self._changed:
            if (first := self._oldest_that_can_run()) is None:
                return None
            waiting = list(self._waiting)
            self._waiting.clear()
            mates = [first]
            if not first.runs_alone:
                mates += [each for each in waiting if each.version is first.version and each is not first]
            batch = first.version.serving.take([queued.ready for queued in mates])
            by_identity = {id(queued.ready): queued for queued in waiting}
            taken = [by_identity.pop(id(ready)) for ready in batch.requests]
            self._waiting.extend(by_identity.values())
            return batch, taken

    def _search_next_batch(self) -> None:
        if (taken := self._take()) is None:
            return
        batch, requests = taken
        version = requests[0].version
        started = time.perf_counter()
        try:
            if self._peers.count:
                self._peers.tell(Kind.SEARCH, version.number, version.serving.pack(batch))
                if problem := _cluster.first_problem(None):  # another process has refused one of them
                    self._refuse_or_separate(requests, Refusal.from_text(problem))
                    return
            running = version.serving.dispatch(batch)
            running.wait()
        except Exception as error:
            if self._peers.count:  # the processes are no longer in step
                _refuse(requests, _stopping())
                raise
            self._recover(requests, error)
        else:
            self._collector.submit(self._collect, running, requests, started, time.perf_counter())

    def _collect(
        self, running: RunningBatch, requests: list[QueuedRequest], started: float, searched: float
    ) -> None:
        """Looks up the items, while the devices search the next batch."""
        version = requests[0].version
        try:
            outcomes = version.engine.collect(running)
        except Exception as error:
            self._recover(requests, error)
            return
        answered: list[tuple[QueuedRequest, Reply]] = []
        unproven = []
        for queued, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, ReadyRequest) and outcome.rules is None:
                answered.append((queued, None))
                continue
            if isinstance(outcome, ReadyRequest):  # an exact search needs a wider beam
                unproven.append(dataclasses.replace(queued, ready=outcome, queued_at=time.perf_counter()))
                continue
            if outcome.is_short:
                self._metrics.short_answers.inc()
            answered.append((queued, outcome.answer | version.names()))
        if unproven:
            self.submit(unproven, at_front=True)
        collected = time.perf_counter()
        self._metrics.batch_size.observe(len(requests))
        for queued in requests:
            self._metrics.seconds["queue"].observe(started - queued.queued_at)
            self._metrics.seconds["search"].observe(searched - started)
            self._metrics.seconds["collect"].observe(collected - searched)
        _deliver(answered)

    def _recover(self, requests: list[QueuedRequest], error: Exception) -> None:
        log_failure(f"A batch of {len(requests)}", error)
        self._refuse_or_separate(
            requests, Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the search failed; see the log")
        )

    def _refuse_or_separate(self, requests: list[QueuedRequest], refusal: Refusal) -> None:
        """A checked request should not fail. If one does, it and its batch mates are run again, each alone."""
        if len(requests) == 1:
            _refuse(requests, refusal)
        else:
            self.submit([dataclasses.replace(queued, runs_alone=True) for queued in requests], at_front=True)


def _stopping() -> Refusal:
    return Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")


def _refuse(requests: Sequence[QueuedRequest], refusal: Refusal) -> None:
    _deliver([(queued, refusal) for queued in requests])


def _deliver(outcomes: Sequence[tuple[QueuedRequest, Reply]]) -> None:
    """Wakes the event loop once for a whole batch."""

    def settle() -> None:
        for queued, outcome in outcomes:
            if not queued.answer.done():
                queued.answer.set_result(outcome)

    if outcomes:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            outcomes[0][0].answer.get_loop().call_soon_threadsafe(settle)
