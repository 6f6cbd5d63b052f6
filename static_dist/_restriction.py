"""Each request's subset and excluded items, turned on the host into what the devices need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from static_dist import _checks, _item_ids
from static_dist._contents import Contents
from static_dist._edits import SCOPE_SHIFT, Overlay

MAX_EXCLUDE = 8192
_ROOMS = (128, 1024, MAX_EXCLUDE)  # few sizes, so that few programs are compiled


@dataclasses.dataclass(frozen=True)
class Restriction:
    planes: np.ndarray  # int32 [B]
    excluded: tuple[Overlay, ...]  # for each trie, the excluded items
    closed: np.ndarray | None  # uint32 [B, E, 2], as in `Filter`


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
    planes = np.array([0 if name is None else contents.outline.plane(name) for name in names], np.int32)
    if exclude is None:
        return Restriction(planes, (), None)
    limit = (
        MAX_EXCLUDE
        if max_exclude is None
        else _checks.check_integer("max_exclude", max_exclude, 1, MAX_EXCLUDE)
    )
    lists = [check_exclude(f"exclude[{n}]", each, contents, limit) for n, each in enumerate(exclude)]
    item_ids = _item_ids.join(lists)
    requests = np.repeat(np.arange(len(lists)), [len(each) for each in lists])
    excluded, edges = [], []
    for part in contents.tries:
        places, positions = part.trie.positions(item_ids)
        keys = np.unique(requests[places] << SCOPE_SHIFT | positions)
        excluded.append(Overlay(keys, np.zeros(len(keys), np.uint32)))
        _, highest = part.consequences(excluded[-1], (1 << planes.astype(np.int64)).astype(np.uint32))
        edges.append(np.stack([(keys >> SCOPE_SHIFT).astype(np.uint64), highest], 1)[highest != 0])
    owners, links = np.unique(np.concatenate(edges), axis=0).T
    counts = np.bincount(owners.astype(np.int64), minlength=len(planes))
    if counts.max() > limit:
        raise ValueError(f"exclude[{counts.argmax()}]: its items have more than {limit:,} IDs between them")
    closed = np.zeros((len(planes), max_exclude or room_for(max(counts.max(), *map(len, lists)))), np.uint64)
    closed[np.arange(closed.shape[1]) < counts[:, None]] = links
    return Restriction(planes, tuple(excluded), closed[..., None].view(np.uint32))


def room_for(count: int) -> int:
    return next(room for room in _ROOMS if room >= count)


def check_exclude(name: str, item_ids: Any, contents: Contents, limit: int = MAX_EXCLUDE) -> np.ndarray:
    if hasattr(item_ids, "__len__") and len(item_ids) > limit:
        raise ValueError(f"{name}: a request can exclude at most {limit:,} items, not {len(item_ids):,}")
    return _item_ids.conform(name, () if item_ids is None else item_ids, contents.has_text_ids)


def _batch(name: str, value: Any) -> int:
    if isinstance(value, str) or not isinstance(value, Sequence | np.ndarray) or len(value) == 0:
        raise ValueError(f"{name} must be a list with one entry for each request, not {value!r:.60}")
    return len(value)
