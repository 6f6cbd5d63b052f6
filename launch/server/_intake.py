"""Admits a request, has it checked where that holds up no other, and queues it. All on the event loop's thread."""

import asyncio
import collections
import functools
import hashlib
import itertools
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any, TypeVar

from static_dist._base import DamagedIndexError
from static_dist.launch.server._body import parse_body
from static_dist.launch.server._log import log
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._scheduler import Answer, Scheduler, Ticket
from static_dist.launch.server._settings import Refusal
from static_dist.launch.server._versions import Version, Versions
from static_dist.retrieval import _ReadyRequest as ReadyRequest

_SMALL_BODY_BYTES = 2**13
_FILTER_KEYS = ("where", "boost", "allow", "prefix")
_REMEMBERED_RULES = 4096
_SLOW_CHECK_SECONDS = 0.02
_THREADS_A_POOL = 2
_CHECKS_A_TURN = 4  # of the event loop. With fewer, refusals crowd out answers; with more, refusals are slow

_Result = TypeVar("_Result")


class _Pool:
    """Threads for one kind of slow work, which may fill only so many of the queue's places."""

    def __init__(self, what: str, places: int):
        self._what = what
        self._free = places
        self._threads = ThreadPoolExecutor(_THREADS_A_POOL, "check")

    def __enter__(self) -> None:
        if not self._free:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"too many {self._what} are being checked")
        self._free -= 1

    def __exit__(self, *_: object) -> None:
        self._free += 1

    async def run(self, work: Callable[[], _Result]) -> _Result:
        with self:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)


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
        # Together these two can fill half of the queue, which leaves the rest to quick requests.
        self._large = _Pool("large requests", max(1, max_queue // 4))
        self._new_rules = _Pool("new filters and boosts", max(1, max_queue // 4))
        self._known_rules = _Pool("requests with rules", max_queue)
        self._known: collections.OrderedDict[bytes, None] = collections.OrderedDict()
        self._being_evaluated: dict[bytes, asyncio.Event] = {}
        metrics.in_flight.set_function(lambda: self._in_flight)

    def refuse_if_full(self) -> None:
        if self._in_flight >= self._max_queue:
            detail = f"the server is overloaded: it holds {self._max_queue} requests (--max_queue)"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, detail)

    async def answer(self, body: bytes, hung_up: asyncio.Future[Any]) -> Answer | None:
        """None if the client has hung up. Its request is then dropped, unless it is in a batch already."""
        self.refuse_if_full()
        self._in_flight += 1
        try:
            started = time.perf_counter()
            version = self._versions.current
            ready = await self._check(body, version)
            self._metrics.seconds["check"].observe(time.perf_counter() - started)
            if hung_up.done():
                return None
            answer: asyncio.Future[Answer | Refusal] = asyncio.get_running_loop().create_future()
            self._scheduler.submit([Ticket(ready=ready, version=version, answer=answer)])
            await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if answer.cancel():
                return None
            if isinstance(outcome := answer.result(), Refusal):
                raise Refusal(outcome.status, outcome.detail)
            return outcome
        finally:
            self._in_flight -= 1

    async def _check(self, body: bytes, version: Version) -> ReadyRequest:
        number = next(self._numbers) % 2**32
        is_large = len(body) > _SMALL_BODY_BYTES
        fields, rule = await self._large.run(lambda: _read(body)) if is_large else _read(body)
        if rule is None and not is_large:
            # A thread would only compete for Python's lock. Every few checks the loop reads its sockets, so
            # that a backlog counts against the queue, and does not grow unseen in their buffers.
            async with self._turn_to_check:
                await asyncio.sleep(0)
                return _checked(fields, number, version)

        check = functools.partial(self._check_everywhere, body, fields, number, version)
        if rule is None:
            return await self._large.run(check)
        slow_pool = self._large if is_large else self._new_rules
        while evaluated := self._being_evaluated.get(rule):
            with slow_pool:
                await evaluated.wait()
        if rule in self._known:
            self._known.move_to_end(rule)
            return await (self._large if is_large else self._known_rules).run(check)
        return await self._check_new(rule, check, slow_pool)

    async def _check_new(self, rule: bytes, check: Callable[[], ReadyRequest], pool: _Pool) -> ReadyRequest:
        """Requests with the same rule wait for this one, and take no thread meanwhile."""
        self._being_evaluated[rule] = asyncio.Event()
        try:
            ready = await pool.run(check)
        finally:
            self._being_evaluated.pop(rule).set()
        self._known[rule] = None
        if len(self._known) > _REMEMBERED_RULES:
            self._known.popitem(last=False)
        return ready

    def _check_everywhere(self, body: bytes, fields: object, number: int, version: Version) -> ReadyRequest:
        """Other processes would meet a slow rule only in its batch, and keep every request waiting."""
        started = time.perf_counter()
        ready = _checked(fields, number, version)
        if self._peers.count and time.perf_counter() - started > _SLOW_CHECK_SECONDS:
            self._peers.replies(self._peers.tell(Kind.CHECK, version.number, body))
        return ready


def _checked(fields: object, number: int, version: Version) -> ReadyRequest:
    try:
        return version.retriever._check(fields, number)
    except DamagedIndexError as error:
        log(f"A request could not be checked: {error}")
        raise Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the index is damaged; see the log") from None
    except ValueError as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error)) from None


def _read(body: bytes) -> tuple[object, bytes | None]:
    """The request, and a digest of those of its rules that take a pass over the catalog, if it has any."""
    fields = parse_body(body)
    if not isinstance(fields, dict):
        return fields, None
    if all(fields.get(key) is None for key in _FILTER_KEYS) and not isinstance(fields.get("subset"), list):
        return fields, None
    rule = [fields.get(key) for key in (*_FILTER_KEYS, "values", "subset")]
    return fields, hashlib.sha256(json.dumps(rule, sort_keys=True).encode()).digest()
