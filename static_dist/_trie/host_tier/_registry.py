"""Lets a compiled program find the host's rows by a number, so that another index or rule compiles nothing."""

import itertools
import threading
import weakref

import jax

from static_dist._trie.host_tier._rows import HostRows

_rows: dict[int, HostRows] = {}
_numbers = itertools.count()
_dropped: list[int] = []  # the numbers whose tickets have gone since the last sweep
_waiting: dict[int, list[weakref.ref[jax.Array]]] = {}  # and for earlier ones, the arrays then being computed
_lock = threading.Lock()


class Ticket:
    """Keeps `rows` to be found under `number`.

    It rides in a pytree's structure, so that it lasts through `jax.device_put` and `jax.tree.map`. All tickets are
    equal, since the structure is part of a compiled program's key.
    """

    def __init__(self, rows: HostRows):
        with _lock:
            _sweep()
            self.number = next(_numbers) % 2**32
            _rows[self.number] = rows
        weakref.finalize(self, _dropped.append, self.number)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket)

    def __hash__(self) -> int:
        return 0


def look_up(number: int) -> HostRows:
    if number not in _rows:
        raise ValueError(
            "this constraint reads from the host: keep the one that place, restrict or swap returned"
        )
    return _rows[number]


def _sweep() -> None:
    """A search may still be running when its constraint is dropped, so rows stay until all such work is done."""
    dropped = [_dropped.pop() for _ in range(len(_dropped))]
    if dropped:
        unfinished = [weakref.ref(array) for array in jax.live_arrays() if _is_unfinished(array)]
        _waiting.update(dict.fromkeys(dropped, unfinished))
    for number, arrays in list(_waiting.items()):
        if not any(_is_unfinished(array()) for array in arrays):
            del _waiting[number], _rows[number]


def _is_unfinished(array: jax.Array | None) -> bool:
    return array is not None and not array.is_deleted() and not array.is_ready()  # type: ignore[attr-defined]
