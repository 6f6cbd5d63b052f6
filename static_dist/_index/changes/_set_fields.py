"""Sets items' fields. A built item's new value lies beside its column; an added item's replaces the old one."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import conform_item_ids, field_values, find_field
from static_dist._index._contents import Contents, ItemId
from static_dist._index.changes._additions import Additions
from static_dist._index.fields._edited import replaced

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]


def with_new_values(contents: Contents, set_fields: object) -> Contents:
    if not isinstance(set_fields, Mapping):
        raise ValueError(f"set_fields must be like {{'price': {{item_id: 9.5}}}}, not {set_fields!r:.60}")
    for name, by_item in set_fields.items():
        field = find_field(contents.provenance.fields, name)
        argument = f"set_fields[{name!r}]"
        if not isinstance(by_item, Mapping):
            raise ValueError(f"{argument} must map item ids to their new values, not {by_item!r:.60}")
        if by_item:
            keys = list(by_item)
            item_ids = conform_item_ids(argument, keys, contents.has_text_ids)
            values = field_values(field, list(by_item.values()), lambda row: f"item {keys[row]!r:.60}")  # noqa: B023
            contents = _with_values(contents, field.name, item_ids, values, argument)
    return contents


def _with_values(
    contents: Contents, name: str, item_ids: np.ndarray, values: "pyarrow.Array", argument: str
) -> Contents:
    """Every row of an item gets the item's new value."""
    places, positions = contents.built.present(item_ids)
    column = contents.built_fields[name].with_values(positions, values.take(places))
    others = np.delete(np.arange(len(item_ids)), places)
    wanted = dict(zip(item_ids[others].tolist(), others.tolist(), strict=True))
    missing = set(wanted)
    added = contents.added
    if added and wanted:
        chunk = added.whole_with_fields
        assert chunk.item_ids is not None and chunk.fields is not None
        sources = np.array([wanted.get(item_id, -1) for item_id in chunk.item_ids.tolist()])
        rows = np.flatnonzero(sources >= 0)
        missing -= set(chunk.item_ids[rows].tolist())
        changed = replaced(chunk.fields[name].chunk(0), rows, values.take(sources[rows]))
        fields = chunk.fields.set_column(chunk.fields.column_names.index(name), name, changed)
        added = Additions.of(contents.outline, dataclasses.replace(chunk, fields=fields))
    refuse_missing(argument, missing)
    return dataclasses.replace(contents, added=added, built_fields={**contents.built_fields, name: column})


def refuse_missing(argument: str, missing: set[ItemId]) -> None:
    if missing:
        others = f", nor are {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise ValueError(
            f"{argument}: the item {min(missing)!r:.60} is not in the index{others}; nothing was changed"
        )
