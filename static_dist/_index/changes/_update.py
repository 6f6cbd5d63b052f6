"""Removes items, sets their fields, and moves them between subsets. Each step gives new contents."""

from collections.abc import Mapping

import numpy as np

from static_dist._catalog import Changes, conform_item_ids
from static_dist._index._contents import Contents
from static_dist._index.changes._conditions import following_fields
from static_dist._index.changes._items import edited, refuse_missing, without_items
from static_dist._index.changes._set_fields import with_new_values


def removed(contents: Contents, remove: object) -> Contents:
    return without_items(contents, _known(contents, "remove", remove))


def changed(
    contents: Contents, set_fields: object, *, join: Mapping[str, object], leave: Mapping[str, object]
) -> Contents:
    for argument, moves in (("join", join), ("leave", leave)):
        if not isinstance(moves, Mapping):
            raise ValueError(f"{argument} must map subset names to lists of item ids, not {moves!r:.60}")
    changes = Changes.of(set_fields)
    contents = following_fields(with_new_values(contents, changes), changes, moved={*join, *leave})
    for name, item_ids in join.items():
        contents = _moved(contents, "join", name, item_ids)
    for name, item_ids in leave.items():
        contents = _moved(contents, "leave", name, item_ids)
    return contents


def _moved(contents: Contents, verb: str, subset: str, given: object) -> Contents:
    bit = np.uint32(1 << contents.outline.subset_bit(subset))
    item_ids = _known(contents, f"{verb}[{subset!r}]", given)
    return edited(contents, item_ids, lambda words, *_: words | bit if verb == "join" else words & ~bit)


def _known(contents: Contents, argument: str, given: object) -> np.ndarray:
    item_ids = conform_item_ids(argument, given, contents.has_text_ids)
    refuse_missing(contents, argument, item_ids)
    return item_ids
