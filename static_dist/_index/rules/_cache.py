"""Keeps the rules that were used last, within a budget of bytes."""

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

from static_dist._base import AbandonedError

_ENTRY_BYTES = 1024  # for the key and the objects around the arrays


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Entry = TypeVar("_Entry", bound=_Sized)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheCounters:
    hits: int
    misses: int
    bytes: int
    entries: int
    budget: int


class RuleCache(Generic[_Entry]):
    """Safe under threads. Those that ask for one key at the same time wait for one evaluation."""

    def __init__(self, budget: int):
        self._budget = budget
        self._entries: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._running: dict[Hashable, Future[_Entry]] = {}
        self._lock = threading.Lock()
        self._bytes = 0
        self._hits = 0
        self._misses = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A copy starts empty."""
        return RuleCache, (self._budget,)

    def counters(self) -> CacheCounters:
        with self._lock:
            return CacheCounters(
                hits=self._hits,
                misses=self._misses,
                bytes=self._bytes,
                entries=len(self._entries),
                budget=self._budget,
            )

    def get(self, key: Hashable, evaluate: Callable[[], _Entry]) -> _Entry:
        with self._lock:
            if key in self._entries:
                self._hits += 1
                self._entries.move_to_end(key)
                return self._entries[key]
            running = self._running.get(key)
            if running is None:
                self._misses += 1
                self._running[key] = Future()
            else:
                self._hits += 1
        if running is not None:
            if isinstance(running.exception(), AbandonedError):  # by the one that began it
                return self.get(key, evaluate)
            return running.result()

        try:
            entry = evaluate()
        except BaseException as error:
            with self._lock:
                self._running.pop(key).set_exception(error)
            raise
        with self._lock:
            self._keep(key, entry)
            self._running.pop(key).set_result(entry)
        return entry

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        if _size(entry) > self._budget:
            return
        self._entries[key] = entry
        self._bytes += _size(entry)
        while self._bytes > self._budget:
            self._bytes -= _size(self._entries.popitem(last=False)[1])


def _size(entry: _Sized) -> int:
    return entry.nbytes + _ENTRY_BYTES
