"""The index on the host, and the way from an ID back to its items.

Beside the trie (see `_format`) it holds:
  rows                    every item's row in the catalog, in ID order
  first                   for each slot, where in `rows` the items below that edge begin
  item_ids                each row's item id, if they are integers
  item_text, item_ends    the same for strings: their UTF-8 bytes, and where each one ends
"""

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist import _format, _store
from static_dist._arrays import StoredArray
from static_dist._format import Outline

_WINDOW_SLOTS = 2**21  # read at a time, in a batched lookup


class Index:
    """A set of IDs, and the items that have them. Made by `build_index` or `load_index`."""

    def __init__(self, outline: Outline, arrays: Mapping[str, np.ndarray | StoredArray], digest: str = ""):
        self._outline = outline
        self._arrays = arrays
        self._digest = digest  # of the stored form, for an index that was loaded

    @property
    def length(self) -> int:
        """Tokens in an ID."""
        return self._outline.length

    @property
    def vocab_size(self) -> int:
        return self._outline.vocab_size

    @property
    def num_items(self) -> int:
        return self._outline.num_items

    def __len__(self) -> int:
        """The number of distinct IDs."""
        return self._outline.num_ids

    def __repr__(self) -> str:
        sizes = f"{len(self):,} IDs, {self.num_items:,} items"
        return f"Index({sizes}, length={self.length}, vocab_size={self.vocab_size})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the index in the folder `path`. An index already there stays whole until this one is."""
        with _store.Writer(path) as writer:
            for name, array in self._arrays.items():
                writer.copy(name, array)
            writer.commit(self._outline)

    def items(self, one_id: Any) -> list[Any]:
        """The item ids with this ID, in catalog order; empty if the ID is not in the index."""
        if np.ndim(one_id) != 1:
            raise ValueError(f"items takes one ID, not shape {np.shape(one_id)}; items_batch takes many")
        return self.items_batch(one_id)

    def items_batch(self, ids: Any) -> list[Any]:
        """`items` for each ID of [..., length], as nested lists. Takes `result.tokens` as it is."""
        ids = np.asarray(ids)
        if ids.shape[-1:] != (self.length,) or ids.dtype.kind not in "iu":
            raise ValueError(f"an ID is {self.length} integers; got {ids.dtype} of shape {list(ids.shape)}")
        flat = ids.reshape(-1, self.length).astype(np.int64)
        found = np.empty(len(flat), object)
        size = max(1, _WINDOW_SLOTS // self._outline.coding.mask_slots)
        for start in range(0, len(flat), size):
            begins, ends = self._item_ranges(flat[start : start + size])
            items = iter(self._item_ids(self._arrays["rows"].take(_ranges(begins, ends))))
            for number, count in enumerate(ends - begins, start):
                found[number] = list(itertools.islice(items, count))
        return found.reshape(ids.shape[:-1]).tolist()

    def _item_ranges(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Walks all IDs down the trie at once, narrowing each one's range of `rows`."""
        outline, coding, origin = self._outline, self._outline.coding, self._outline.origin
        begins, ends = np.zeros((2, len(ids)), np.int64)
        walking = np.flatnonzero(((ids >= 0) & (ids < self.vocab_size)).all(axis=1))
        links = np.full(len(walking), outline.root, np.uint64)
        limits = np.full(len(walking), self.num_items, np.int64)
        for level in range(self.length):
            kinds, counts, addresses = _format.unpack_links(links)
            slots, tokens = addresses - origin, ids[walking, level]
            if level < outline.dense_levels:
                masks = self._arrays["links"].take(slots[:, None] + np.arange(coding.header_slots))
                slots, (ranks, found) = slots + coding.header_slots, _find_in_masks(masks, tokens)
            else:
                ranks, found = self._find(kinds, counts, slots - outline.dense_slots, tokens)
            slots, last = (slots + ranks)[found], (ranks + 1 == counts)[found]
            walking, limits, links = walking[found], limits[found], self._arrays["links"].take(slots)
            limits[~last] = self._arrays["first"].take(slots[~last] + 1) - origin

            kinds, _, addresses = _format.unpack_links(links)
            rest = ids[walking, level + 1 :]
            if rest.shape[1] <= coding.tail_capacity:
                arrived = links == _format.pack_tails(rest.T.astype(np.uint64), coding)
            else:
                arrived = kinds == _format.POOL
                places = addresses[arrived, None] - origin + np.arange(rest.shape[1])
                arrived[arrived.copy()] = (self._arrays["pool"].take(places) == rest[arrived]).all(axis=1)
            begins[walking[arrived]] = self._arrays["first"].take(slots[arrived]) - origin
            ends[walking[arrived]] = limits[arrived]
            walking, links, limits = (array[kinds < _format.POOL] for array in (walking, links, limits))
            if len(walking) == 0:
                break
        return begins, ends

    def _find(
        self, kinds: np.ndarray, counts: np.ndarray, slots: np.ndarray, tokens: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each token's place in its row, and whether it is there at all."""
        masked = kinds == _format.MASK
        sizes = np.where(masked, self._outline.coding.mask_slots, counts)[:, None]
        steps = np.arange(sizes.max(initial=1))
        window = self._arrays["tokens"].take(slots[:, None] + np.minimum(steps, sizes - 1))
        hits = window == tokens[:, None]
        ranks, found = hits.argmax(axis=1), hits.any(axis=1)
        if masked.any():
            ranks[masked], found[masked] = _find_in_masks(window[masked], tokens[masked])
        return ranks, found

    def _item_ids(self, rows: np.ndarray) -> list[Any]:
        places = rows.astype(np.int64) - self._outline.origin
        if "item_ids" in self._arrays:
            return self._arrays["item_ids"].take(places).tolist()
        if "item_text" not in self._arrays:
            return rows.tolist()
        ends = self._arrays["item_ends"].take(places)
        begins = np.where(places > 0, self._arrays["item_ends"].take(np.maximum(places - 1, 0)), 0)
        text = self._arrays["item_text"].take(_ranges(begins, ends)).tobytes()
        return [text[a:b].decode() for a, b in itertools.pairwise([0, *np.cumsum(ends - begins).tolist()])]


def load_index(path: str | os.PathLike[str]) -> Index:
    """Opens a stored index. Its arrays are memory-mapped, and each block is verified when first read."""
    return Index(*_store.read(path))


def encode_item_ids(item_ids: np.ndarray) -> dict[str, np.ndarray]:
    """The arrays that hold checked item ids."""
    if item_ids.dtype != object:
        return {"item_ids": item_ids.copy()}
    encoded = [item_id.encode() for item_id in item_ids]
    ends = np.cumsum([len(item_id) for item_id in encoded], dtype=np.int64)
    return {"item_text": np.frombuffer(b"".join(encoded), np.uint8), "item_ends": ends}


def _find_in_masks(masks: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = masks.view(np.uint32)
    place, bit = np.divmod(tokens, _format.WORD_BITS)
    word = words[np.arange(len(words)), place]
    earlier = np.bitwise_count(words).sum(1, np.int64, where=np.arange(words.shape[1]) < place[:, None])
    return earlier + np.bitwise_count(word & ((1 << bit) - 1)), word >> bit & 1 == 1


def _ranges(begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """`arange(begin, end)` for each pair, joined."""
    sizes = ends - begins
    return np.arange(sizes.sum()) + np.repeat(ends - np.cumsum(sizes), sizes)
