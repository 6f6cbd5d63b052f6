"""Adds and removes items, and moves them between subsets. Each step gives new contents, and changes none."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from static_dist._base import row_number
from static_dist._catalog import Chunk, check_id_tokens, conform_item_ids, id_columns, join_chunks
from static_dist._index import _format
from static_dist._index._contents import Contents


def updated(
    contents: Contents, add: Chunk | None, remove: Any, join: Mapping[str, Any], leave: Mapping[str, Any]
) -> Contents:
    contents = _edited(contents, "remove", remove, np.zeros_like)
    if add is not None and len(add.ids):
        contents = _with_added(contents, add)
    for argument, moves, change in (("join", join, np.bitwise_or), ("leave", leave, _without)):
        if not isinstance(moves, Mapping):
            raise ValueError(f"{argument} must map subset names to lists of item ids, not {moves!r:.60}")
        for name, item_ids in moves.items():
            bit = np.uint32(1 << contents.outline.subset_bit(name))
            contents = _edited(
                contents, f"{argument}[{name!r}]", item_ids, lambda w, c=change, b=bit: c(w, b)
            )
    return contents


def _without(words: np.ndarray, bit: np.uint32) -> np.ndarray:
    return words & ~bit


def _edited(
    contents: Contents, name: str, item_ids: Any, change: Callable[..., np.ndarray], required: bool = True
) -> Contents:
    """Applies `change` to these items' words. Added items whose word becomes 0 are dropped."""
    item_ids = conform_item_ids(name, item_ids, contents.has_text_ids)
    if len(item_ids) == 0:
        return contents
    places, positions = contents.built.present(item_ids)
    built, added = (
        contents.built.with_sets(positions, change(contents.built.item_sets(positions))),
        contents.added,
    )
    missing = set(np.delete(item_ids, places).tolist())
    if added is not None:
        assert added.item_ids is not None and added.sets is not None
        wanted = set(item_ids.tolist())
        named = np.fromiter((item in wanted for item in added.item_ids.tolist()), bool, len(added.ids))
        missing -= set(added.item_ids[named].tolist())
        sets = np.where(named, change(added.sets), added.sets)
        added = dataclasses.replace(added, sets=sets).part(np.flatnonzero(sets)) if sets.any() else None
    if missing and required:
        others = f", nor are {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise ValueError(
            f"{name}: the item {min(missing)!r:.60} is not in the index{others}; nothing was changed"
        )
    return Contents(built, added, contents.next_row)


def _with_added(contents: Contents, add: Chunk) -> Contents:
    outline, count, next_row = contents.outline, len(add.ids), contents.next_row
    if outline.end_token is not None and add.ids.shape[1] > outline.length:
        row = int(add.ids.sizes.argmax())
        raise ValueError(
            f"{add.name(row)}: has {add.ids.sizes[row]} tokens, and the index has room for "
            f"{outline.length - 1}; build it with a larger max_length"
        )
    if outline.end_token is None and add.ids.shape[1] != outline.length:
        raise ValueError(
            f"{add.name(0)}: has {add.ids.shape[1]} tokens, but the index's IDs have {outline.length}"
        )
    check_id_tokens(add.ids, outline.vocab_size, add.name)
    if add.item_ids is not None:
        item_ids = conform_item_ids("item_ids", add.item_ids, contents.has_text_ids)
        contents = _edited(contents, "item_ids", item_ids, np.zeros_like, required=False)
    elif next_row is not None:
        item_ids = np.arange(next_row, next_row + count)
    else:
        raise ValueError("the index has item ids of its own, so added items need them too")
    if contents.num_added + count > _format.MAX_ADDED:
        raise ValueError(
            f"at most {_format.MAX_ADDED:,} additions can be pending; compact or rebuild the index"
        )
    sets = np.ones(count, np.uint32)
    for plane, (name, _) in enumerate(add.subsets, 1):
        assert add.sets is not None
        sets |= (add.sets >> plane & 1).astype(np.uint32) << outline.subset_bit(name)
    ids = id_columns(add.ids.astype(outline.coding.dtype), 0, outline.length)
    new = Chunk(ids, item_ids, subsets=outline.subsets, sets=sets)
    if next_row is not None:  # numbers are never used again, and stay within int64
        next_row = min(2**62, max(next_row, int(item_ids.max()) + 1))
    added = join_chunks([contents.added, new] if contents.added else [new])
    return Contents(contents.built, dataclasses.replace(added, name=row_number), next_row)
