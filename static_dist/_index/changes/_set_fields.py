"""Sets items' fields. A built item's new value lies beside its column; an added item's replaces the old one."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Changes, conform_item_ids, field_values, find_field
from static_dist._index._contents import Contents
from static_dist._index.changes._additions import Additions
from static_dist._index.changes._items import refuse_missing
from static_dist._index.fields._edited import replaced

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]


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
    more_places, rows = contents.added.find(item_ids)
    return np.concatenate([places, more_places]), values + contents.added.columns[name].take(rows).to_pylist()


def _with_values(contents: Contents, name: str, item_ids: np.ndarray, values: "pyarrow.Array") -> Contents:
    """Every row of an item gets the item's new value."""
    places, positions = contents.built.present(item_ids)
    column = contents.built_fields[name].with_values(positions, values.take(places))
    added = contents.added
    if added:
        places, rows = added.find(item_ids)
        if len(rows):
            rows, firsts = np.unique(rows, return_index=True)
            chunk = added.whole_with_fields
            assert chunk.fields is not None
            changed = replaced(chunk.fields[name].chunk(0), rows, values.take(places[firsts]))
            fields = chunk.fields.set_column(chunk.fields.column_names.index(name), name, changed)
            added = Additions.of(contents.outline, dataclasses.replace(chunk, fields=fields))
    return dataclasses.replace(contents, added=added, built_fields={**contents.built_fields, name: column})
