"""Item ids as callers give them: strings or 64-bit integers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from static_dist._base import as_item_ids

INTEGER = r"0|-?[1-9]\d*"  # text that an integer would be written as


def conform_item_ids(name: str, item_ids: Any, text: bool) -> np.ndarray:
    """A caller's item ids as the kind that an index holds. 7 and "7" name the same item; "007" does not."""
    if isinstance(item_ids, set | frozenset):
        item_ids = sorted(item_ids, key=str)
    if isinstance(item_ids, str) or not hasattr(item_ids, "__len__"):
        raise ValueError(f"{name} must be a list of item ids, not {item_ids!r:.60}")
    if isinstance(item_ids, list | tuple) and {str, int} <= set(map(type, item_ids)):
        item_ids = [str(item) if type(item) is int else item for item in item_ids]
    values = as_item_ids(item_ids, len(item_ids), lambda place: f"{name}[{place}]")
    if text or values.dtype != object:
        return values.astype(str).astype(object) if text and values.dtype != object else values
    for value in values:
        if not re.fullmatch(INTEGER, value, re.ASCII):
            raise ValueError(f"{name}: the index's item ids are integers, and {value!r:.60} is not one")
    return as_item_ids([int(value) for value in values], len(values))


def item_id_dtype(parts: Iterator[np.ndarray] | Sequence[np.ndarray]) -> np.dtype:
    """The type that holds all these item ids. NumPy would join int64 and uint64 as floats."""
    dtype, negative = np.dtype(np.int64), False
    for part in parts:
        if part.dtype == np.int64:
            negative |= bool(part.min(initial=0) < 0)
        else:
            dtype = part.dtype
    if negative and dtype == np.uint64:
        raise ValueError(
            "item ids include negative ones and ones of 2**63 or more, so they do not fit 64 bits"
        )
    return dtype


def join_item_ids(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, dtype=item_id_dtype(parts), casting="unsafe")
