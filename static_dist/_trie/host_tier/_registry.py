"""Lets a compiled program find what is on the host by a number, so that another index or rule compiles nothing."""

import itertools
import threading
import weakref
from typing import Any

import jax

_held: dict[int, Any] = {}
_numbers = itertools.count()
_dropped: list[int] = []  # the numbers whose tickets have gone since the last sweep
_waiting: dict[int, list[weakref.ref[jax.Array]]] = {}  # and for earlier ones, the arrays then being computed
_lock = threading.Lock()


class Ticket:
    """Keeps `held` to be found under `number`.

    It rides in a pytree's structure, so that it lasts through `jax.device_put` and `jax.tree.map`. All tickets are
    equal, since the structure is part of a compiled program's key.
    """

    def __init__(self, held: object):
        with _lock:
            _sweep()
            self.number = next(_numbers) % 2**32
            _held[self.number] = held
        weakref.finalize(self, _dropped.append, self.number)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ticket)

    def __hash__(self) -> int:
        return 0


def look_up(number: int) -> Any:
    if number not in _held:
        raise ValueError(
            "this constraint reads from the host: keep the one that place, restrict or swap returned"
        )
    return _held[number]


def _sweep() -> None:
    """A search may still be running when its constraint is dropped, so what it reads stays until it is done."""
    dropped = [_dropped.pop() for _ in range(len(_dropped))]
    if dropped:
        unfinished = [weakref.ref(array) for array in jax.live_arrays() if _is_unfinished(array)]
        _waiting.update(dict.fromkeys(dropped, unfinished))
    for number, arrays in list(_waiting.items()):
        if not any(_is_unfinished(array()) for array in arrays):
            del _waiting[number], _held[number]


def _is_unfinished(array: jax.Array | None) -> bool:
    return array is not None and not array.is_deleted() and not array.is_ready()  # type: ignore[attr-defined]
