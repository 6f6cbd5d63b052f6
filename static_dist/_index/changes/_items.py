"""Finds items among the built and the added ones alike, and changes the words that say which subsets they are in."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Chunk
from static_dist._index._contents import Contents
from static_dist._index.changes._additions import Additions

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

# Takes some rows' words, the places of their items among those asked for, and a way to read a field of those rows.
Change = Callable[[np.ndarray, np.ndarray, Callable[[str], "pyarrow.Array"]], np.ndarray]


def words_of(contents: Contents, item_ids: np.ndarray) -> np.ndarray:
    """For each item, the union of its rows' words; 0 if it is not in the index."""
    words = np.zeros(len(item_ids), np.uint32)
    if len(item_ids) == 0:
        return words
    places, positions = contents.built.present(item_ids)
    np.bitwise_or.at(words, places, contents.built.item_sets(positions))
    if contents.added:
        places, rows = contents.added.find(item_ids)
        np.bitwise_or.at(words, places, contents.added.arrays["sets"].take(rows))
    return words


def is_present(contents: Contents, item_ids: np.ndarray) -> np.ndarray:
    return words_of(contents, item_ids) != 0


def refuse_missing(contents: Contents, argument: str, item_ids: np.ndarray) -> None:
    """Feeds go on naming the items that the build's `where` left out, so an index that has one lets those pass."""
    missing = item_ids[~is_present(contents, item_ids)]
    if contents.provenance.where and len(missing):
        missing = missing[~contents.remembers(missing)]
    if missing_ids := set(missing.tolist()):
        others = f", nor are {len(missing_ids) - 1:,} more" if len(missing_ids) > 1 else ""
        raise ValueError(
            f"{argument}: the item {min(missing_ids)!r:.60} is not in the index{others}; nothing was changed"
        )


def edited(contents: Contents, item_ids: np.ndarray, change: Change) -> Contents:
    """Gives the rows of these items new words. A row whose word becomes 0 is removed."""
    if len(item_ids) == 0:
        return contents
    built = contents.built
    places, positions = built.present(item_ids)
    if len(positions):
        before = built.item_sets(positions)
        after = change(before, places, lambda name: contents.built_fields[name].take(positions))
        if (moving := before != after).any():
            built = built.with_sets(positions[moving], after[moving])
    result = dataclasses.replace(contents, built=built)
    if (added := contents.added) is None:
        return result
    places, rows = added.find(item_ids)
    if len(rows) == 0:
        return result
    sets = added.arrays["sets"][:].copy()
    sets[rows] = change(sets[rows], places, lambda name: added.columns[name].take(rows))
    if sets.all():
        return dataclasses.replace(
            result, added=dataclasses.replace(added, arrays={**added.arrays, "sets": sets})
        )
    kept = dataclasses.replace(added.whole_with_fields, sets=sets).part(np.flatnonzero(sets))
    result = dataclasses.replace(result, added=Additions.of(contents.outline, kept) if sets.any() else None)
    return with_last_ids(result, added.whole.part(np.flatnonzero(sets == 0)))


def without_items(contents: Contents, item_ids: np.ndarray) -> Contents:
    return edited(contents, item_ids, lambda words, *_: np.zeros_like(words))


def with_last_ids(contents: Contents, gone: Chunk) -> Contents:
    """Keeps the IDs of items that are not in the index, for histories."""
    return dataclasses.replace(contents, newly_removed=contents.newly_removed.updated(gone, contents.outline))
