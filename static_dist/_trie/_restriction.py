"""Each request's subset and excluded items, turned on the host into what the devices need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from static_dist._base import WORD_BITS, check_integer
from static_dist._catalog import conform_item_ids, join_item_ids
from static_dist._index import SCOPE_SHIFT, Contents, Overlay

MAX_EXCLUDE = 8192
_ROOMS = (128, 1024, MAX_EXCLUDE)  # few sizes, so that few programs are compiled


@dataclasses.dataclass(frozen=True)
class Restriction:
    planes: np.ndarray  # int32 [B]
    excluded: tuple[Overlay, ...]  # for each trie, the excluded items
    tables: tuple[np.ndarray, ...]  # `Filter`'s rows and closed, if there are exclusions


def restrict(contents: Contents, subsets: Any, exclude: Any, max_exclude: int | None) -> Restriction:
    sizes = {
        _batch(name, value)
        for name, value in (("subsets", subsets), ("exclude", exclude))
        if value is not None
    }
    if len(sizes) != 1:
        raise ValueError(
            "restrict takes subsets, exclude or both, with one entry for each request of the batch"
        )
    names = [None] * sizes.pop() if subsets is None else subsets
    planes = np.array([0 if name is None else contents.outline.subset_bit(name) for name in names], np.int32)
    if exclude is None:
        return Restriction(planes, (), ())
    limit = MAX_EXCLUDE if max_exclude is None else check_integer("max_exclude", max_exclude, 1, MAX_EXCLUDE)
    lists = [check_exclude(f"exclude[{n}]", each, contents, limit) for n, each in enumerate(exclude)]
    item_ids = join_item_ids(lists)
    requests = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    excluded, edges = [], []
    for part in contents.tries:
        places, positions = part.trie.positions(item_ids)
        keys = np.unique(requests[places] << SCOPE_SHIFT | positions)
        excluded.append(Overlay(keys, np.zeros(len(keys), np.uint32)))
        _, highest = part.consequences(excluded[-1], (1 << planes.astype(np.int64)).astype(np.uint32))
        edges.append(np.column_stack([(keys >> SCOPE_SHIFT).astype(np.uint64), highest])[highest[:, 0] != 0])
    closed = np.concatenate(edges)
    rows, which = np.unique(closed[:, :2], axis=0, return_inverse=True)
    counts = np.bincount(rows[:, 0].astype(np.int64), minlength=len(planes))
    if counts.max() > limit:
        raise ValueError(f"exclude[{counts.argmax()}]: its items have more than {limit:,} IDs between them")
    used = np.arange(max_exclude or _room_for(max(counts.max(), *map(len, lists)))) < counts[:, None]
    links, bits = (
        np.zeros(used.shape, np.uint64),
        np.zeros((used.size, contents.outline.coding.mask_words), np.uint32),
    )
    links[used] = rows[:, 1]
    word, bit = np.divmod(closed[:, 2].astype(np.uint32), WORD_BITS)
    np.bitwise_or.at(bits, (np.flatnonzero(used)[which.ravel()], word), 1 << bit)
    return Restriction(
        planes, tuple(excluded), (links[..., None].view(np.uint32), bits.reshape(*used.shape, -1))
    )


def _room_for(count: int) -> int:
    return next(room for room in _ROOMS if room >= count)


def check_exclude(name: str, item_ids: Any, contents: Contents, limit: int = MAX_EXCLUDE) -> np.ndarray:
    if hasattr(item_ids, "__len__") and len(item_ids) > limit:
        raise ValueError(f"{name}: a request can exclude at most {limit:,} items, not {len(item_ids):,}")
    return conform_item_ids(name, () if item_ids is None else item_ids, contents.has_text_ids)


def _batch(name: str, value: Any) -> int:
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray) or len(value) == 0:
        raise ValueError(f"{name} must be a list with one entry for each request, not {value!r:.60}")
    return len(value)
