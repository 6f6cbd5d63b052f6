"""Keeps the subsets that were made from a condition in step with the fields that the condition uses."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from static_dist._base import DamagedIndexError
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
    """`set_fields` has been applied. A subset that cannot follow is refused, unless it is among the `moved`."""
    for subset, condition in contents.outline.subsets:
        changed = [
            name
            for name, new_values in set_fields.items()
            if condition
            and new_values
            and field_columns(find_field(contents.provenance.fields, name)) & column_names(condition)
        ]
        if not changed:
            continue
        keys = [item_id for name in changed for item_id in set_fields[name]]
        item_ids = conform_item_ids("set_fields", keys, contents.has_text_ids)
        try:
            contents = _reassigned(
                contents, subset, condition, _fields_read_by(contents, condition), item_ids
            )
        except DamagedIndexError:
            raise
        except ValueError as error:
            if subset not in moved:
                raise ValueError(
                    f"setting {changed[0]} may move items in or out of the subset {subset}, but {error}. Name the "
                    "subset in join or leave (--join, --leave), with the items that move or with none; "
                    "nothing was changed"
                ) from None
    return contents


def _fields_read_by(contents: Contents, condition: str) -> list[str]:
    """Refuses a condition that needs more than some items' fields."""
    plain = {
        field.name.casefold(): field.name for field in contents.provenance.fields if not field.expression
    }
    reading = contents.provenance.reading
    columns = {name.casefold() for name in (reading.columns if reading else ())}
    if compares_rows(condition):
        raise ValueError(f"its condition, {condition!r}, compares the whole catalog's rows")
    if missing := column_names(condition) & columns - set(plain):
        raise ValueError(
            f"its condition, {condition!r}, needs the column {min(missing)}, which is not stored as it is"
        )
    return [plain[name] for name in sorted(column_names(condition) & set(plain))]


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
