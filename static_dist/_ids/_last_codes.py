"""Gives each new item an ID that no other item has, or ever had.

An ID is a prefix and a last code. Under each prefix, the last codes are given in order from 0, and an index keeps the
IDs of items that are gone. So those that have been given are always the first few, and only their number matters.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

WasGiven = Callable[[np.ndarray], np.ndarray]  # for IDs [count, levels + 1], a boolean each


def as_keys(codes: np.ndarray) -> np.ndarray:
    """A string of bytes for each row, by which rows can be sorted and searched."""
    return np.ascontiguousarray(codes, ">u4").view(f"S{4 * codes.shape[1]}")[:, 0]


def find_keys(own: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The place of each wanted key among those that ascend in `own`, or -1."""
    if len(own) == 0:
        return np.full(len(wanted), -1)
    places = np.minimum(own.searchsorted(wanted), len(own) - 1)
    return np.where(own[places] == wanted, places, -1)


def with_last_codes(
    prefixes: np.ndarray, codebooks: np.ndarray, vocab_size: int, was_given: WasGiven | None
) -> np.ndarray:
    """IDs for new items, of which earlier ones get lower last codes. Those of a full prefix get a neighbour of it."""
    keys, firsts, groups, sizes = np.unique(
        as_keys(prefixes), return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(groups, kind="stable")  # the items of each prefix lie together
    ends = sizes.cumsum()
    used = _count_given(prefixes[firsts], vocab_size, was_given)
    ids = np.empty((len(prefixes), prefixes.shape[1] + 1), prefixes.dtype)
    ids[:, :-1] = prefixes
    ids[order, -1] = np.minimum(np.arange(len(order)) + np.repeat(used - ends + sizes, sizes), vocab_size - 1)
    used += sizes
    filled: dict[
        bytes, int
    ] = {}  # the last codes that are used, under the prefixes that have taken in others' items
    for group in np.flatnonzero(used > vocab_size):
        waiting = order[ends[group] - (used[group] - vocab_size) : ends[group]]
        for neighbours in _neighbours(prefixes[firsts[group]], codebooks, vocab_size):
            own = find_keys(keys, as_keys(neighbours))
            counts = np.where(own >= 0, used[own], _count_given(neighbours, vocab_size, was_given))
            for prefix, count in zip(
                neighbours[counts < vocab_size], counts[counts < vocab_size], strict=True
            ):
                start = filled.get(prefix.tobytes(), count)
                moved, waiting = np.split(waiting, [vocab_size - start])
                ids[moved, :-1] = prefix
                ids[moved, -1] = start + np.arange(len(moved))
                filled[prefix.tobytes()] = start + len(moved)
                if len(waiting) == 0:
                    break
            if len(waiting) == 0:
                break
        else:
            raise ValueError(
                f"all {vocab_size ** ids.shape[1]:,} IDs have been given, counting those of items that are gone; "
                "build the index with more levels or a larger vocab_size, and with refit (--refit)"
            )
    return ids


def _count_given(prefixes: np.ndarray, vocab_size: int, was_given: WasGiven | None) -> np.ndarray:
    """By bisection, which tries 0 first, since most prefixes have no item."""
    low = np.zeros(len(prefixes), np.int64)
    high = np.full(len(prefixes), vocab_size)
    while was_given and len(rows := np.flatnonzero(low < high)):
        tried = np.minimum((low[rows] + high[rows]) // 2, 2 * low[rows])
        given = was_given(np.column_stack([prefixes[rows], tried]))
        low[rows[given]] = tried[given] + 1
        high[rows[~given]] = tried[~given]
    return low


def _neighbours(prefix: np.ndarray, codebooks: np.ndarray, vocab_size: int) -> Iterator[np.ndarray]:
    """Every prefix, in blocks. The deepest code changes first, and to those with the nearest centroids first."""
    orders = []
    for code, centroids in zip(prefix, codebooks, strict=True):
        distances = np.full(vocab_size, np.inf)
        distances[: len(centroids)] = np.square(centroids - centroids[code]).sum(1)
        distances[code] = -1
        orders.append(np.argsort(distances, kind="stable"))
    for upper in itertools.product(*orders[:-1]):
        yield np.column_stack([np.tile(np.array(upper, np.int64), (vocab_size, 1)), orders[-1]])
