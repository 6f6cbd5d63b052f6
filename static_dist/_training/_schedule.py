"""How large a model, and how many steps, the data and the time allow."""

import dataclasses
import math
import time

import jax
import numpy as np

from static_dist._training._network import Shape
from static_dist._training._sequences import ROW_ITEMS

_SHAPES = (Shape(64, 2), Shape(128, 2), Shape(192, 3), Shape(256, 4), Shape(384, 6), Shape(512, 8))
_WEIGHTS_PER_TOKEN = 1.0  # of the data. A larger model learns it by heart
_TOKENS_PER_WEIGHT = 5  # that the time must allow. Otherwise a smaller model gets further
_SHARE_OF_PEAK = 0.4  # of a large product's speed, that a step reaches
_ROWS = 32  # of a batch, up to a width of 128
_EPOCHS = 20
_EPOCHS_TO_GO_ON = 5
_FEWEST_STEPS = 300
_WARM_UP = 0.02
_IN_ORDER_FROM = 0.7  # of the schedule
_ROUND_SECONDS = 5


def choose_shape(tokens: int, operations: float) -> Shape:
    """For data of so many tokens, and time for so many operations of a large product."""

    def fits(shape: Shape) -> bool:
        tokens_in_time = _SHARE_OF_PEAK * operations / (6 * shape.layer_weights)
        return shape.layer_weights <= min(_WEIGHTS_PER_TOKEN * tokens, tokens_in_time / _TOKENS_PER_WEIGHT)

    return [_SHAPES[0], *filter(fits, _SHAPES)][-1]


def operations_per_second(device: jax.Device) -> float:
    size = 1024 if device.platform == "cpu" else 4096
    matrix = jax.device_put(np.ones((size, size), np.float32), device)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def batch_rows(shape: Shape, devices: int) -> int:
    return math.ceil(_ROWS * max(1, shape.width / 128) ** 2 / devices) * devices


@dataclasses.dataclass(frozen=True)
class Progress:
    share: float = 0  # of the schedule
    steps: int = 0
    seconds: float = 0  # in steps, without compiling and validating


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate falls to zero at the last step or the last second, whichever comes first."""

    steps: int
    seconds: float
    peak_rate: float

    @classmethod
    def of(cls, shape: Shape, *, items: int, rows: int, minutes: float, goes_on: bool) -> "Schedule":
        epochs = _EPOCHS_TO_GO_ON if goes_on else _EPOCHS
        return cls(
            steps=max(_FEWEST_STEPS, epochs * items // (rows * ROW_ITEMS)),
            seconds=60 * minutes,
            peak_rate=0.006 * min(1, 128 / shape.width) * (0.5 if goes_on else 1),
        )

    def next_round(self, done: Progress, step_seconds: float | None) -> np.ndarray:
        """The share that will be done after each step of the next few seconds, if the speed stays as it was."""
        stride = 1 / self.steps
        count = 2
        if step_seconds is not None:
            steps_in_time = max(1, (self.seconds - done.seconds) / step_seconds)
            stride = max(stride, (1 - done.share) / steps_in_time)
            count = math.ceil(min(_ROUND_SECONDS, self.seconds / 10) / step_seconds)
        shares = done.share + stride * np.arange(1, count + 1)
        return np.minimum(1, shares[: np.searchsorted(shares, 1) + 1])

    def rate(self, share: float) -> float:
        return self.peak_rate * min(share / _WARM_UP, (1 - share) / (1 - _WARM_UP))

    def disorder(self, share: float) -> float:
        """It fades, so that the model ends on the true order."""
        return max(0, 1 - share / _IN_ORDER_FROM)
