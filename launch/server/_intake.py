"""Admits a request, has it checked where that holds up no other, and queues it. All on the event loop's thread."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from static_dist._base import AbandonedError, Patience, clock_minute, stopped_clock
from static_dist.launch.server._body import parse_body
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import Refusal
from static_dist.launch.server._scheduler import QueuedRequest, Reply, Scheduler
from static_dist.launch.server._versions import Version, Versions
from static_dist.retrieval import Answer, Engine, ReadyRequest

_SMALL_BODY_BYTES = 2**13
_FILTER_KEYS = ("where", "boost", "allow", "prefix")
_REMEMBERED_RULES = 4096
_SLOW_CHECK_SECONDS = 0.02
_THREADS_A_POOL = 2
_STANDBY_SECONDS = 10
_CHECKS_A_TURN = 4  # of the event loop. With fewer, refusals crowd out answers; with more, refusals are slow

_Result = TypeVar("_Result")
_Check = Callable[[], Coroutine[Any, Any, ReadyRequest]]
Translate = Callable[[object, Engine], object]  # from a body's JSON to a request


def as_sent(sent: object, engine: Engine) -> object:
    return sent


class Answered(NamedTuple):
    sent: Any  # the body's JSON
    ready: ReadyRequest
    answer: Answer


class _CheckingPool:
    """Threads for one kind of slow work, which is sure of only so many of the queue's places.

    Further requests stand by. So a burst of quick ones is answered, and a flood of slow ones crowds out no other.
    """

    def __init__(self, what: str, places: int, *, interrupts: bool = True):
        self._what = what
        self._interrupts = interrupts
        self._places = asyncio.Semaphore(places)
        self._threads = ThreadPoolExecutor(_THREADS_A_POOL, "check")
        self.standing_by: list[asyncio.Timeout] = []  # the newest is last

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(_STANDBY_SECONDS) as wait:
                self.standing_by.append(wait)
                await self._places.acquire()
        except TimeoutError:
            raise Refusal(
                HTTPStatus.SERVICE_UNAVAILABLE, f"too many {self._what} are being checked"
            ) from None
        finally:
            with contextlib.suppress(ValueError):  # it was turned away
                self.standing_by.remove(wait)
        try:
            yield
        finally:
            self._places.release()

    def turn_away_newest(self) -> None:
        wait = self.standing_by.pop()
        if not wait.expired():
            wait.reschedule(0)

    async def run(self, work: Callable[[], _Result]) -> _Result:
        """If this is cancelled, work that has not begun is dropped, and SQL that is running may be interrupted."""
        patience = Patience()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, patience.applied()(work))
        finally:
            if self._interrupts:
                patience.abandoned.set()


@dataclasses.dataclass
class _FirstCheck:
    """That of the first request with a new rule. It goes on for as long as any request with the rule waits."""

    task: asyncio.Task[ReadyRequest]
    waiting: int = 0

    async def wait(self) -> None:
        self.waiting += 1
        try:
            await asyncio.wait([self.task])
        finally:
            self.waiting -= 1
            if not self.waiting:
                self.task.cancel()


class Intake:
    def __init__(
        self, *, versions: Versions, scheduler: Scheduler, peers: Peers, metrics: Metrics, max_queue: int
    ):
        self._versions = versions
        self._scheduler = scheduler
        self._peers = peers
        self._metrics = metrics
        self._max_queue = max_queue
        self._in_flight = 0
        self._numbers = itertools.count()
        self._turn_to_check = asyncio.Semaphore(_CHECKS_A_TURN)
        # Together these two are sure of half of the queue. In the rest, quick requests come first.
        self._large = _CheckingPool("large requests", max(1, max_queue // 4))
        self._new_rules = _CheckingPool("new filters and boosts", max(1, max_queue // 4))
        # A rule that came again will come yet again. Impatient clients must not keep it out of the cache for ever.
        self._known_rules = _CheckingPool("requests with rules", max_queue, interrupts=False)
        self._known: collections.OrderedDict[bytes, None] = collections.OrderedDict()
        self._first_checks: dict[bytes, _FirstCheck] = {}  # by rule
        metrics.in_flight.set_function(lambda: self._in_flight)

    @property
    def version(self) -> Version:
        """The one that a request would get now."""
        return self._versions.current

    def refuse_if_full(self) -> None:
        if self._in_flight >= self._max_queue and not (
            self._large.standing_by or self._new_rules.standing_by
        ):
            detail = f"the server is overloaded: it holds {self._max_queue} requests (--max_queue)"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, detail)

    async def answer(self, body: bytes, translate: Translate = as_sent) -> Answered:
        """Cancel this if the client hangs up. The request's work is then dropped, unless it is in a batch already."""
        self.refuse_if_full()
        if self._in_flight >= self._max_queue:
            max(self._large, self._new_rules, key=lambda pool: len(pool.standing_by)).turn_away_newest()
        self._in_flight += 1
        try:
            while True:
                started = time.perf_counter()
                version = self._versions.current
                sent, ready = await self._check(body, translate, version)
                self._metrics.seconds["check"].observe(time.perf_counter() - started)
                answer: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
                self._scheduler.submit([QueuedRequest(ready=ready, version=version, answer=answer)])
                if isinstance(outcome := await answer, Refusal):
                    raise Refusal(outcome.status, outcome.detail)
                if outcome is not None:
                    return Answered(sent, ready, outcome)
                # Its filter was deferred, and the search gave up. The whole pass waits with those of new rules.
                self._known.pop(_rule_digest(translate(sent, version.engine)) or b"", None)
        finally:
            self._in_flight -= 1

    async def _check(
        self, body: bytes, translate: Translate, version: Version
    ) -> tuple[object, ReadyRequest]:
        number = next(self._numbers) % 2**32

        def read() -> tuple[object, object, bytes | None]:
            sent = parse_body(body)
            fields = translate(sent, version.engine)
            return sent, fields, _rule_digest(fields)

        if len(body) > _SMALL_BODY_BYTES:
            async with self._large.place():
                sent, fields, rule = await self._large.run(read)
                check = functools.partial(self._check_everywhere, fields, number, version, self._large)
                return sent, await (check() if rule is None else self._check_after_first(rule, check, check))
        sent, fields, rule = read()
        if rule is None:
            # A thread would only compete for Python's lock. Every few checks the loop reads its sockets, so
            # that a backlog counts against the queue, and does not grow unseen in their buffers.
            async with self._turn_to_check:
                await asyncio.sleep(0)
                return sent, _checked(fields, number, version)

        check_in = functools.partial(self._check_everywhere, fields, number, version)
        async with contextlib.nullcontext() if rule in self._known else self._new_rules.place():
            return sent, await self._check_after_first(
                rule, lambda: check_in(self._new_rules), lambda: check_in(self._known_rules)
            )

    async def _check_after_first(self, rule: bytes, check_new: _Check, check_known: _Check) -> ReadyRequest:
        """Requests with the same new rule wait for the first of them, and take no thread meanwhile."""
        while first := self._first_checks.get(rule):
            await first.wait()
        if rule in self._known:
            self._known.move_to_end(rule)
            return await check_known()
        first = self._first_checks[rule] = _FirstCheck(asyncio.create_task(check_new()))
        first.task.add_done_callback(functools.partial(self._end_first_check, rule))
        await first.wait()
        return first.task.result()

    def _end_first_check(self, rule: bytes, task: asyncio.Task[ReadyRequest]) -> None:
        del self._first_checks[rule]
        if not task.cancelled() and task.exception() is None:
            self._known[rule] = None
            if len(self._known) > _REMEMBERED_RULES:
                self._known.popitem(last=False)

    async def _check_everywhere(
        self, fields: object, number: int, version: Version, pool: _CheckingPool
    ) -> ReadyRequest:
        """Other processes would meet a slow rule only in its batch, and keep every request waiting.

        They are told as soon as a pass over the catalog begins, so that they take their shares of it.
        """

        minute = clock_minute()
        told: list[str] = []  # the place of the message, once it has been sent

        def tell() -> None:
            if not told:
                payload = f"{number} {minute} {json.dumps(fields)}".encode()
                told.append(self._peers.tell(Kind.CHECK, version.number, payload))
                if Patience.current().abandoned.is_set():  # and so the message below may have come too early
                    abandon()

        def check() -> ReadyRequest:
            started = time.perf_counter()
            try:
                with (
                    dataclasses.replace(Patience.current(), call_for_help=tell).applied(),
                    stopped_clock(minute),
                ):
                    ready = _checked(fields, number, version)
            except Exception:
                if told:
                    abandon()
                    self._peers.replies(told[0])  # or they would stay in the store
                raise
            is_slow = time.perf_counter() - started > _SLOW_CHECK_SECONDS
            if self._peers.count and is_slow and not ready.rule_kinds.deferred:
                tell()
            if told and (problem := self._peers.problem(told[0])):
                process, text = problem
                raise Refusal.from_text(f"{text} (in process {process})")
            return ready

        def abandon() -> None:
            self._peers.tell(Kind.ABANDON, payload=b"%d" % number)

        try:
            return await pool.run(check)
        except asyncio.CancelledError:
            abandon()
            raise


def _checked(fields: object, number: int, version: Version) -> ReadyRequest:
    try:
        return version.engine.check(fields, number)
    except AbandonedError:
        raise
    except Exception as error:
        raise Refusal.of_error(error) from None


def _rule_digest(fields: object) -> bytes | None:
    """Of those of a request's rules that take a pass over the catalog, if it has any."""
    if not isinstance(fields, dict):
        return None
    if all(fields.get(key) is None for key in _FILTER_KEYS) and not isinstance(fields.get("subset"), list):
        return None
    rule = [fields.get(key) for key in (*_FILTER_KEYS, "values", "subset")]
    return hashlib.sha256(json.dumps(rule, sort_keys=True).encode()).digest()
