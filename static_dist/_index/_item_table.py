"""Item ids on the host: from a row to its item id, and back.

  item_ids                each row's item id, if they are integers
  item_text, item_ends    the same for strings: their UTF-8 bytes, and where each one ends
  item_lookup             a hash of the item id above the row, sorted within blocks of rows

The blocks have one size, so the lookup needs no global sort and is the same for any memory limit.
"""

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from static_dist._base import spans
from static_dist._catalog import join_item_ids, possible_item_ids
from static_dist._index._provenance import IdRange, joined_range
from static_dist._index.store._arrays import Array, Sliceable, search, take_texts

BLOCK_ROWS = 2**22
_TEXT_BYTES_AT_ONCE = 2**23


def encode(item_ids: np.ndarray | None) -> dict[str, np.ndarray]:
    """The arrays that hold checked item ids. Integers are unsigned only if one of them needs it."""
    if item_ids is None:
        return {}
    if item_ids.dtype != object:
        return {"item_ids": item_ids.astype(np.uint64 if item_ids.max(initial=0) >= 2**63 else np.int64)}
    encoded = [item_id.encode() for item_id in item_ids]
    ends = np.fromiter(map(len, encoded), np.int64, len(encoded)).cumsum()
    return {"item_text": np.frombuffer(b"".join(encoded), np.uint8), "item_ends": ends}


def join_encoded(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """What `encode` gives for the item ids of all the parts."""
    if "item_ids" in parts[0]:
        return {"item_ids": join_item_ids([part["item_ids"] for part in parts])}
    if "item_text" not in parts[0]:
        return {}
    texts = [part["item_text"] for part in parts]
    offsets = itertools.accumulate(map(len, texts), initial=0)
    ends = [part["item_ends"] + offset for part, offset in zip(parts, offsets, strict=False)]
    return {"item_text": np.concatenate(texts), "item_ends": np.concatenate(ends)}


def decode(arrays: Mapping[str, Array], rows: np.ndarray) -> np.ndarray:
    if "item_ids" in arrays:
        return arrays["item_ids"].take(rows)
    return take_texts(arrays["item_text"], *_text_bounds(arrays, rows))


def _text_bounds(arrays: Mapping[str, Array], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    before, ends = arrays["item_ends"].take(np.stack([np.maximum(rows - 1, 0), rows]))
    return np.where(rows > 0, before, 0), ends


def text_bytes(arrays: Mapping[str, Array], rows: np.ndarray) -> np.ndarray:
    """The length of each row's item id; 0 for an integer."""
    if "item_text" not in arrays:
        return np.zeros(len(rows), np.int64)
    begins, ends = _text_bounds(arrays, rows)
    return ends - begins


def bounded_groups(arrays: Mapping[str, Array], rows: np.ndarray) -> list[slice]:
    """Splits `rows` so that the item ids of each group take little memory, however long they are."""
    groups = np.cumsum(text_bytes(arrays, rows)) // _TEXT_BYTES_AT_ONCE
    bounds = [0, *np.flatnonzero(np.diff(groups)) + 1, len(rows)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def id_range(item_ids: Sliceable) -> IdRange | None:
    """The range of integer item ids, read a block at a time; None if there are none."""
    blocks = (item_ids[start : start + BLOCK_ROWS] for start in range(0, len(item_ids), BLOCK_ROWS))
    return joined_range(*((int(block.min()), int(block.max())) for block in blocks))


def hashes(encoded: Mapping[str, np.ndarray]) -> np.ndarray:
    """uint32: the hash of each item id, from what `encode` gives."""
    if "item_ids" in encoded:
        return (encoded["item_ids"].view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> 32).astype(np.uint32)
    text = encoded["item_text"].data
    bounds = itertools.pairwise(itertools.chain([0], encoded["item_ends"].data))
    return np.fromiter(
        (zlib.crc32(text[begin:end]) for begin, end in bounds), np.uint32, len(encoded["item_ends"])
    )


def lookup_blocks(read_hashes: Callable[[int, int], np.ndarray], count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, BLOCK_ROWS):
        keys = read_hashes(start, start + BLOCK_ROWS).astype(np.uint64)
        keys <<= 32
        keys |= np.arange(len(keys), dtype=np.uint32)
        keys.sort()
        yield keys


def find_rows(arrays: Mapping[str, Array], item_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every match, as a place in `item_ids` and a row. An item may have several rows."""
    lookup = arrays["item_lookup"]
    keys = hashes(encode(item_ids)).astype(np.uint64) << 32
    place_blocks = []
    row_blocks = []
    for start in range(0, len(lookup), BLOCK_ROWS):
        stop = min(len(lookup), start + BLOCK_ROWS)
        begins = search(lookup, keys, start, stop, "left")
        ends = search(lookup, keys | 2**32 - 1, start, stop, "right")
        place_blocks.append(np.repeat(np.arange(len(keys)), ends - begins))
        row_blocks.append(start + lookup.take(spans(begins, ends)).astype(np.uint32).astype(np.int64))
    places = np.concatenate(place_blocks)
    rows = np.concatenate(row_blocks)
    same = decode(arrays, rows) == item_ids[places]
    return places[same], rows[same]


def has_repeats(arrays: Mapping[str, Array]) -> bool:
    """Whether two rows have one item id. It takes a range of the hashes at a time, about as large as a block."""
    lookup = arrays["item_lookup"]
    starts = range(0, len(lookup), BLOCK_ROWS)
    cuts = np.linspace(0, 2**32, len(starts), endpoint=False).astype(np.uint64) << 32
    stops = [min(len(lookup), start + BLOCK_ROWS) for start in starts]
    bounds = [[*search(lookup, cuts, *block, "left"), block[1]] for block in zip(starts, stops, strict=True)]
    for part in range(len(starts)):
        keys = np.concatenate([lookup[own[part] : own[part + 1]] for own in bounds])
        offsets = np.repeat(starts, [own[part + 1] - own[part] for own in bounds])
        _, which, counts = np.unique(keys >> 32, return_inverse=True, return_counts=True)
        suspects = decode(arrays, (offsets + keys.astype(np.uint32))[counts[which] > 1]).tolist()
        if len(set(suspects)) < len(suspects):
            return True
    return False


def found_among(
    item_ids: np.ndarray, dtype: DTypeLike, find: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """A boolean for each item id, of any kind. `find` takes item ids of `dtype`, and gives the places of its own."""
    possible = possible_item_ids("item_ids", item_ids, dtype)
    found = set(map(str, possible[find(possible)].tolist()))
    return np.fromiter((str(item_id) in found for item_id in item_ids.tolist()), bool, len(item_ids))
