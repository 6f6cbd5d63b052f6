"""Keeps the subsets that were made from a condition in step with the fields that the condition uses."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from static_dist._catalog import (
    arrow,
    column_names,
    compares_rows,
    conform_item_ids,
    field_columns,
    find_field,
    rows_meeting,
)
from static_dist._index._contents import Contents
from static_dist._index.changes._additions import Additions


def following_fields(
    contents: Contents, set_fields: Mapping[str, Collection], moved: Collection[str]
) -> Contents:
    """`set_fields` has been applied. The subsets in which the caller has `moved` items are left to the caller."""
    conditions = {name: sql for name, sql in contents.outline.subsets if sql and name not in moved}
    if not conditions or not any(set_fields.values()):
        return contents
    fields = contents.provenance.fields
    plain = {field.name.casefold(): field.name for field in fields if not field.expression}
    reading = contents.provenance.reading
    columns = {name.casefold() for name in (reading.columns if reading else ())} | set(plain)
    for name, condition in conditions.items():
        needed = column_names(condition) & columns
        changed = [
            key for key in set_fields if set_fields[key] and field_columns(find_field(fields, key)) & needed
        ]
        if not changed:
            continue
        if needed - set(plain) or compares_rows(condition):
            raise ValueError(
                f"setting {changed[0]} may move items in or out of the subset {name}, but its condition, "
                f"{condition!r}, needs more than those items' fields. Name the subset in join or leave "
                "(--join, --leave), with the items that move or with none; nothing was changed"
            )
        keys = [item_id for key in changed for item_id in set_fields[key]]
        item_ids = conform_item_ids("set_fields", keys, contents.has_text_ids)
        contents = _reassigned(contents, name, condition, [plain[column] for column in needed], item_ids)
    return contents


def _reassigned(
    contents: Contents, subset: str, condition: str, names: list[str], item_ids: np.ndarray
) -> Contents:
    bit = np.uint32(1 << contents.outline.subset_bit(subset))
    built = contents.built
    _, positions = built.present(item_ids)
    if len(positions):
        values = arrow().table({name: contents.built_fields[name].take(positions) for name in names})
        before = built.item_sets(positions)
        after = np.where(rows_meeting(condition, values), before | bit, before & ~bit)
        if (moving := before != after).any():
            built = built.with_sets(positions[moving], after[moving])
    added = contents.added
    if added and len(rows := added.rows_of(item_ids)):
        values = arrow().table({name: added.columns[name].take(rows) for name in names})
        sets = added.arrays["sets"][:].copy()
        sets[rows] = np.where(rows_meeting(condition, values), sets[rows] | bit, sets[rows] & ~bit)
        added = Additions(added.outline, {**added.arrays, "sets": sets}, added.fields)
    return dataclasses.replace(contents, built=built, added=added)
