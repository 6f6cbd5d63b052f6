"""A pass over many items, shared among the processes of a job through the key-value store of JAX's coordinator.

The items are cut into shares. A process claims one that nobody has, evaluates it, publishes the result, and goes on to
the next. It waits only for shares that another is evaluating at that moment, and holds no claim meanwhile. So the
processes need not meet rules in the same order, or meet the same ones at all. A claim is given up if its share fails,
and the next process that wants it finds its own result or error.
"""

import collections
import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import distributed

from static_dist._base import AbandonedError, Patience

FEWEST_SHARED = 2**18  # items: fewer are evaluated about as quickly as they are fetched
_MOST_IN_A_SHARE = 2**21
_STORE_BYTES = (
    2**30
)  # of results, for the whole job. One that has made way is evaluated again by whoever needs it
_ENTRY_BYTES = 2**10
_POLL_SECONDS = 0.005
_PREFIX = "static_dist/shares"

_published: collections.OrderedDict[str, int] = collections.OrderedDict()  # by this process, with their sizes
_lock = threading.Lock()


def has_peers() -> bool:
    return _store() is not None and jax.process_count() > 1


def shared_pass(name: str, count: int, evaluate: Callable[[slice], np.ndarray], seconds: float) -> np.ndarray:
    """What `evaluate` gives for all `count` items: bool or float64.

    Args:
      name: equal in two processes only if their results are.
      count: of the items.
      evaluate: gives the results of some.
      seconds: after which this process no longer waits for another's share, and evaluates it too.
    """
    patience = Patience.current()
    patience.call_for_help()
    processes = jax.process_count()
    size = min(_MOST_IN_A_SHARE, -(-count // processes))
    folder = f"{_PREFIX}/{hashlib.sha256(name.encode()).hexdigest()}"
    starts = range(0, count, size)
    first = len(starts) * jax.process_index() // processes
    missing = [*starts[first:], *starts[:first]]
    results: dict[int, np.ndarray] = {}
    deadline = time.monotonic() + seconds
    while missing:
        for start in missing:
            key = f"{folder}/{start}"
            share = slice(start, min(count, start + size))
            if _claim(key):
                results[start] = _evaluated_and_published(key, evaluate, share)
            elif (found := _fetched(key, share.stop - start)) is not None:
                results[start] = found
            elif time.monotonic() > deadline:
                results[start] = evaluate(share)
        missing = [start for start in missing if start not in results]
        if missing and patience.abandoned.wait(_POLL_SECONDS):
            raise AbandonedError
    return np.concatenate([results[start] for start in starts])


def _claim(key: str) -> bool:
    try:
        _store().key_value_set(f"{key}/claim", str(jax.process_index()))
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        return False
    return True


def _evaluated_and_published(key: str, evaluate: Callable[[slice], np.ndarray], share: slice) -> np.ndarray:
    with contextlib.ExitStack() as unless_published:
        unless_published.callback(_store().key_value_delete, f"{key}/")
        results = evaluate(share)
        data = (np.packbits(results) if results.dtype == bool else results).tobytes()
        _store().key_value_set_bytes(f"{key}/results", data, allow_overwrite=True)
        unless_published.pop_all()
    with _lock:
        _published[key] = len(data) + _ENTRY_BYTES
        excess = sum(_published.values()) - _STORE_BYTES // jax.process_count()
        while excess > 0:
            oldest, size = _published.popitem(last=False)
            _store().key_value_delete(f"{oldest}/")
            excess -= size
    return results


def _fetched(key: str, count: int) -> np.ndarray | None:
    try:
        data = _store().key_value_try_get_bytes(f"{key}/results")
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None
    if len(data) == 8 * count:
        return np.frombuffer(data, np.float64)
    return np.unpackbits(np.frombuffer(data, np.uint8), count=count).view(bool)


def _store() -> Any:
    """JAX has no public name for it. It is None in a job of one process."""
    return distributed.global_state.client
