"""Many ranges of integers at once."""

import numpy as np


def spans(begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`arange(begin, end)` for each pair, joined."""
    sizes = ends - begins
    return np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)
