"""Item ids as callers give them: strings or 64-bit integers."""

import re
from collections.abc import Iterable, Sequence, Sized

import numpy as np
from numpy.typing import DTypeLike

from static_dist._base import RowName, as_item_ids, is_integer

_INTEGER = re.compile(r"0|-?[1-9]\d{0,19}", re.ASCII)  # text that a 64-bit integer could be written as
_INTEGER_LINES = re.compile(rf"(?:(?:{_INTEGER.pattern})\n)*+", re.ASCII)
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def check_item_ids(item_ids: object, count: int, name: RowName) -> np.ndarray:
    """`item_ids` as 64-bit integers, or as an object array of strings that can be stored."""
    values = as_item_ids(item_ids, count, name)
    if values.dtype == object:
        check_unicode(values, name, "the item id")
    return values


def check_unicode(texts: Iterable[str], name: RowName, what: str) -> None:
    """Python and JSON allow half of a surrogate pair in a string, but UTF-8 cannot hold it."""
    for row, text in enumerate(texts):
        if not text.isascii() and _SURROGATE.search(text):
            raise ValueError(
                f"{name(row)}: {what} {text!a:.60} is not valid Unicode: it has a lone surrogate"
            )


def conform_item_ids(name: str, item_ids: object, text: bool) -> np.ndarray:
    """A caller's item ids as the kind that an index holds. 7 and "7" name the same item; "007" does not."""
    entries = _as_list(name, item_ids)
    if isinstance(entries, list | tuple) and {str, int} <= set(map(type, entries)):
        entries = [str(item) if type(item) is int else item for item in entries]
    values = check_item_ids(entries, len(entries), lambda place: f"{name}[{place}]")
    if values.dtype != object:
        return values.astype(str).astype(object) if text else values
    if text:
        return values
    for value in values:
        if not _INTEGER.fullmatch(value):
            raise ValueError(f"{name}: the index's item ids are integers, and {value!r:.60} is not one")
    return as_item_ids([int(value) for value in values], len(values))


def possible_item_ids(name: str, item_ids: object, dtype: DTypeLike) -> np.ndarray:
    """As `conform_item_ids`, but it drops the ids that an index cannot have, such as "x" among integers.

    `dtype` is that of the index's item ids and of the result: object (for strings), int64 or uint64.
    """
    entries = _as_list(name, item_ids)
    values = np.asarray(entries).tolist() if hasattr(entries, "__array__") else entries
    if not isinstance(values, Sequence):
        raise ValueError(f"{name} must be a list of item ids, not {item_ids!r:.60}")
    held = range(2**64) if np.dtype(dtype) == np.uint64 else range(-(2**63), 2**63)
    if np.dtype(dtype) != object and set(map(type, values)) <= {int}:
        return np.array([value for value in values if value in held], dtype)
    for place, value in enumerate(values):
        if type(value) is not int and not isinstance(value, str) and not is_integer(value):
            raise ValueError(f"{name}[{place}]: item id {value!r:.60}: use only strings or integers")
    texts = [str(value) for value in values]
    check_unicode(texts, lambda place: f"{name}[{place}]", "the item id")
    if np.dtype(dtype) == object:
        return np.array(texts, object)
    return np.array([int(text) for text in texts if _INTEGER.fullmatch(text) and int(text) in held], dtype)


def _as_list(name: str, item_ids: object) -> Sized:
    if isinstance(item_ids, set | frozenset):
        return sorted(item_ids, key=str)
    if (
        isinstance(item_ids, str | bytes)
        or not isinstance(item_ids, Sized)
        or getattr(item_ids, "ndim", 1) != 1
    ):
        raise ValueError(f"{name} must be a list of item ids, not {item_ids!r:.60}")
    return item_ids


def as_integers(texts: np.ndarray) -> np.ndarray | None:
    """None unless each one is written exactly as a 64-bit integer would be."""
    lines = "\n".join([*texts, ""])
    if lines.count("\n") == len(texts) and _INTEGER_LINES.fullmatch(lines):
        for dtype in (np.int64, np.uint64):
            try:
                return texts.astype(dtype)
            except (OverflowError, ValueError):
                continue
    return None


def item_id_dtype(parts: Iterable[np.ndarray]) -> np.dtype:
    """The type that holds all these item ids. NumPy would join int64 and uint64 as floats."""
    dtype = np.dtype(np.int64)
    negative = False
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
