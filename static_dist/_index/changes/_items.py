"""Finds items among the built and the added ones alike, and changes their subsets and their fields."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Changes, Chunk, conform_item_ids, field_values, find_field
from static_dist._index._contents import Contents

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
        places, keys = contents.added.find(item_ids)
        np.bitwise_or.at(words, places, contents.added.sets(keys))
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
    places, keys = added.find(item_ids)
    if len(keys) == 0:
        return result
    keys, firsts = np.unique(keys, return_index=True)
    before = added.sets(keys)
    after = change(before, places[firsts], lambda name: added.values(name, keys))
    if not (moving := before != after).any():
        return result
    rows = dataclasses.replace(added.rows(keys[moving]), sets=after[moving])
    result = dataclasses.replace(result, added=added.with_rows(rows, keys[moving]))
    return with_last_ids(result, rows.part(np.flatnonzero(after[moving] == 0)))


def without_items(contents: Contents, item_ids: np.ndarray) -> Contents:
    return edited(contents, item_ids, lambda words, *_: np.zeros_like(words))


def with_last_ids(contents: Contents, gone: Chunk) -> Contents:
    """Keeps the IDs of items that are not in the index, for histories."""
    return dataclasses.replace(contents, newly_removed=contents.newly_removed.updated(gone, contents.outline))


def with_new_values(contents: Contents, changes: Changes) -> Contents:
    for found in changes.verdicts.values():
        refuse_missing(contents, "set", conform_item_ids("set", list(found.values), contents.has_text_ids))
    for name, found in changes.fields.items():
        field = find_field(contents.provenance.fields, name)
        argument = f"set_fields[{name!r}]"
        if not (keys := list(found.values)):
            continue
        item_ids = conform_item_ids(argument, keys, contents.has_text_ids)
        values = field_values(field, list(found.values.values()), lambda row: f"item {keys[row]!r:.60}")
        refuse_missing(contents, argument, item_ids)
        if found.unsure:
            unsure = conform_item_ids(argument, list(found.unsure), contents.has_text_ids)
            places, current = current_values(contents, field.name, unsure)
            found.refuse_unsure(f"the field {field.name}", unsure[places], current)
            stated = np.flatnonzero([key not in found.unsure for key in keys])
            item_ids, values = item_ids[stated], values.take(stated)
        contents = _with_values(contents, field.name, item_ids, values)
    return contents


def current_values(contents: Contents, name: str, item_ids: np.ndarray) -> tuple[np.ndarray, list[object]]:
    """For each row of these items, its place in `item_ids` and its value of the field."""
    places, positions = contents.built.present(item_ids)
    values = contents.built_fields[name].take(positions).to_pylist()
    if contents.added is None:
        return places, values
    more_places, keys = contents.added.find(item_ids)
    return np.concatenate([places, more_places]), values + contents.added.values(name, keys).to_pylist()


def _with_values(contents: Contents, name: str, item_ids: np.ndarray, values: "pyarrow.Array") -> Contents:
    """Every row of an item gets the item's new value."""
    places, positions = contents.built.present(item_ids)
    column = contents.built_fields[name].with_values(positions, values.take(places))
    added = contents.added
    if added:
        places, keys = added.find(item_ids)
        if len(keys):
            keys, firsts = np.unique(keys, return_index=True)
            rows = added.rows(keys)
            assert rows.fields is not None
            fields = rows.fields.set_column(
                rows.fields.column_names.index(name), name, values.take(places[firsts])
            )
            added = added.with_rows(dataclasses.replace(rows, fields=fields), keys)
    return dataclasses.replace(contents, added=added, built_fields={**contents.built_fields, name: column})
