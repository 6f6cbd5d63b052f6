"""Item ids on the host: from a row to its item id, and back.

  item_ids                each row's item id, if they are integers
  item_text, item_ends    the same for strings: their UTF-8 bytes, and where each one ends
  item_lookup             a hash of the item id above the row, sorted within blocks of rows

The blocks have one size, so the lookup needs no global sort and is the same for any memory limit.
"""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist import _checks
from static_dist._arrays import Array, search, spans

_BLOCK_ROWS = 2**22
INTEGER = r"0|-?[1-9]\d*"  # text that an integer would be written as


def encode(item_ids: np.ndarray | None) -> dict[str, np.ndarray]:
    """The arrays that hold checked item ids."""
    if item_ids is None:
        return {}
    if item_ids.dtype != object:
        return {"item_ids": item_ids.copy()}
    encoded = [item_id.encode() for item_id in item_ids]
    ends = np.cumsum([len(item_id) for item_id in encoded], dtype=np.int64)
    return {"item_text": np.frombuffer(b"".join(encoded), np.uint8), "item_ends": ends}


def decode(arrays: Mapping[str, Array], rows: np.ndarray) -> np.ndarray:
    if "item_ids" in arrays:
        return arrays["item_ids"].take(rows)
    ends = arrays["item_ends"].take(rows)
    begins = np.where(rows > 0, arrays["item_ends"].take(np.maximum(rows - 1, 0)), 0)
    text = arrays["item_text"].take(spans(begins, ends)).tobytes()
    bounds = itertools.pairwise([0, *np.cumsum(ends - begins).tolist()])
    return np.array([text[a:b].decode() for a, b in bounds], object)


def hashes(item_ids: np.ndarray) -> np.ndarray:
    if item_ids.dtype == object:
        return np.fromiter((zlib.crc32(item_id.encode()) for item_id in item_ids), np.uint32, len(item_ids))
    return (item_ids.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> 32).astype(np.uint32)


def lookup_blocks(read_hashes: Callable[[int, int], np.ndarray], count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _BLOCK_ROWS):
        keys = read_hashes(start, start + _BLOCK_ROWS).astype(np.uint64) << 32
        keys |= np.arange(len(keys), dtype=np.uint64)
        keys.sort()
        yield keys


def find_rows(arrays: Mapping[str, Array], item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every match, as a place in `item_ids` and a row. An item may have several rows."""
    lookup, keys = arrays["item_lookup"], hashes(item_ids).astype(np.uint64) << 32
    places, rows = [], []
    for start in range(0, len(lookup), _BLOCK_ROWS):
        block = start, min(len(lookup), start + _BLOCK_ROWS)
        begins, ends = search(lookup, keys, *block, "left"), search(lookup, keys | 2**32 - 1, *block, "right")
        places.append(np.repeat(np.arange(len(keys)), ends - begins))
        rows.append(start + lookup.take(spans(begins, ends)).astype(np.uint32).astype(np.int64))
    place, row = np.concatenate(places), np.concatenate(rows)
    same = decode(arrays, row) == item_ids[place]
    return place[same], row[same]


def conform(name: str, item_ids: Any, text: bool) -> np.ndarray:
    """A caller's item ids as the kind that an index holds. 7 and "7" name the same item; "007" does not."""
    if isinstance(item_ids, set | frozenset):
        item_ids = sorted(item_ids, key=str)
    if isinstance(item_ids, str) or not hasattr(item_ids, "__len__"):
        raise ValueError(f"{name} must be a list of item ids, not {item_ids!r:.60}")
    if isinstance(item_ids, list | tuple) and {str, int} <= set(map(type, item_ids)):
        item_ids = [str(item) if type(item) is int else item for item in item_ids]
    values = _checks.as_item_ids(item_ids, len(item_ids), lambda place: f"{name}[{place}]")
    if text or values.dtype != object:
        return values.astype(str).astype(object) if text and values.dtype != object else values
    for value in values:
        if not re.fullmatch(INTEGER, value, re.ASCII):
            raise ValueError(f"{name}: the index's item ids are integers, and {value!r:.60} is not one")
    return _checks.as_item_ids([int(value) for value in values], len(values))


def common_dtype(parts: Iterator[np.ndarray] | Sequence[np.ndarray]) -> np.dtype:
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


def join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, dtype=common_dtype(parts), casting="unsafe")
