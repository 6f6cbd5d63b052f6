"""Times several programs in turns, so that a change in the machine's speed touches them all alike."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_LEAST_ROUNDS = 3
_TURN_SECONDS = 0.03


@dataclasses.dataclass
class Case:
    """One method in one setting, compiled and run once."""

    setting: str
    method: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.arguments = jax.block_until_ready(jax.device_put(self.arguments))
        started = time.perf_counter()
        self.function = jax.jit(self.function).lower(*self.arguments).compile()
        self.notes["compile_s"] = time.perf_counter() - started
        self.output = jax.device_get(self.function(*self.arguments))

    def turn(self) -> list[float]:
        """The times of a few calls. Only if a call is long does the first count: it refills the CPU's caches."""
        times: list[float] = []
        while sum(times) < _TURN_SECONDS:
            started = time.perf_counter()
            jax.block_until_ready(self.function(*self.arguments))
            times.append(time.perf_counter() - started)
        return times[1:] or times


def interleave(cases: Sequence[Case], seconds: float) -> list[dict[str, Any]]:
    """One row of figures a case, after taking turns for about `seconds`."""
    times: list[list[float]] = [[] for _ in cases]
    rounds = 0
    deadline = time.perf_counter() + seconds
    while rounds < _LEAST_ROUNDS or time.perf_counter() < deadline:
        for case, taken in zip(cases, times, strict=True):
            taken += case.turn()
        rounds += 1
    rows = []
    for case, taken in zip(cases, times, strict=True):
        low, median, high = 1000 * np.percentile(taken, [25, 50, 75])
        figures = {"ms": median, "q1_ms": low, "q3_ms": high, "calls": len(taken)}
        rows.append({"setting": case.setting, "method": case.method} | figures | case.notes)
    return rows
