"""Item ids on the host: from a row to its item id, and back.

  item_ids                each row's item id, if they are integers
  item_text, item_ends    the same for strings: their UTF-8 bytes, and where each one ends
  item_lookup             a hash of the item id above the row, sorted within blocks of rows

The blocks have one size, so the lookup needs no global sort and is the same for any memory limit.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from static_dist._base import spans
from static_dist._index.store._arrays import Array, search

_BLOCK_ROWS = 2**22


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
