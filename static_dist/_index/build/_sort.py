"""A stable lexicographic sort of IDs, on NumPy's vectorized sort of plain integers."""

import itertools

import numpy as np

from static_dist._catalog import Ids, id_columns, take_ids
from static_dist._index._format import Coding, position_dtype

_BLOCK = 2**16


def sort_order(ids: Ids, coding: Coding) -> np.ndarray:
    """The row numbers of `ids` in ID order, and in their own order within one ID.

    A key is a row's next few tokens above its place, so sorting keys sorts rows. Rows that tie go round
    again, in batches, on their following tokens.
    """
    order, tied, groups, depth = _sort_round(ids, None, 0, coding)
    pending = _tied_groups(tied, groups, depth)
    while pending:
        places, groups, depth = pending.pop()
        rows = order[places]
        moves, tied, groups, depth = _sort_round(take_ids(ids, rows), groups, depth, coding)
        order[places] = rows[moves]
        pending += _tied_groups(places[tied], groups, depth)
    return order


def _sort_round(
    ids: Ids, groups: np.ndarray | None, depth: int, coding: Coding
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Sorts within groups from token `depth` on: the order, the places still tied, their groups and depth."""
    count, length = ids.shape
    place_bits = (count - 1).bit_length()
    group_bits = 0 if groups is None else int(groups[-1]).bit_length()
    end = min(length, depth + (64 - place_bits - group_bits) // coding.bits)
    keys = np.zeros(count, np.uint64) if groups is None else groups.astype(np.uint64)
    for start in range(0, count, _BLOCK):
        block = keys[start : start + _BLOCK]
        for column in id_columns(ids[start : start + _BLOCK], depth, end).T:
            block <<= coding.bits
            block |= column
        block <<= place_bits
        block |= np.arange(start, start + len(block), dtype=np.uint64)
    keys.sort()
    order = keys.astype(position_dtype(count))
    order &= 2**place_bits - 1
    keys >>= place_bits
    repeats = np.zeros(count + 1, bool)
    if end < length:
        np.equal(keys[1:], keys[:-1], out=repeats[1:-1])
    del keys, block
    tied = np.flatnonzero(repeats[:-1] | repeats[1:])
    return order, tied, np.cumsum(~repeats[tied], dtype=order.dtype), end


def _tied_groups(
    places: np.ndarray, groups: np.ndarray, depth: int
) -> list[tuple[np.ndarray, np.ndarray, int]]:
    """Splits ties into one large group or a block of small ones, so that a key always has room for a token."""
    if len(places) == 0:
        return []
    marks = groups[::_BLOCK]
    bounds = np.unique(
        [*groups.searchsorted(marks, "left"), *groups.searchsorted(marks, "right"), len(groups)]
    )
    return [
        (places[start:stop], groups[start:stop] - groups[start], depth)
        for start, stop in itertools.pairwise(bounds)
    ]


def inverse(order: np.ndarray, start: int, dtype: np.dtype) -> np.ndarray:
    """Each row's place in `order`, counted from `start`."""
    places = np.empty(len(order), dtype)
    for at in range(0, len(order), _BLOCK):
        rows = order[at : at + _BLOCK]
        places[rows] = np.arange(start + at, start + at + len(rows), dtype=dtype)
    return places
