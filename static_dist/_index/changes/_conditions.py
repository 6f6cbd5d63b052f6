"""Keeps the build's `where`, and the subsets that were made from a condition, true of the items that change.

A condition that reads only fields is evaluated here, on the stored values. Any other needs a file that has all of
its columns, whose verdicts come with the changes.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import (
    Changes,
    Field,
    arrow,
    arrow_type,
    conform_item_ids,
    field_columns,
    field_values,
    find_field,
    stands_for_column,
)
from static_dist._index._contents import Contents
from static_dist._index.changes._items import edited, is_present, words_of
from static_dist._sql import column_names, compares_rows, rows_meeting

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

USE_A_SUBSET = "For items that come and go, build without where, and make its condition a subset (--subset)"


@dataclasses.dataclass(frozen=True)
class Condition:
    sql: str
    subset: str | None  # None for the build's `where`
    fields: Mapping[str, str]  # for each column that it reads and that is stored as it is, that field's name
    obstacle: str | None  # why the fields are not enough to evaluate it

    @classmethod
    def of(cls, contents: Contents, sql: str, subset: str | None) -> "Condition":
        names = column_names(sql)
        stored = {
            (field.name if stands_for_column(field) else field.expression).casefold(): field
            for field in contents.provenance.fields
        }
        reading = contents.provenance.reading
        # A file that is no table shows a condition the columns `item` and `id`.
        known = reading.columns + reading.joined_columns if reading else ()
        columns = {name.casefold() for name in known} or names
        fields = {name: stored[name] for name in sorted(names & stored.keys())}
        obstacle = None
        if compares_rows(sql):
            obstacle = "compares the whole catalog's rows"
        elif missing := names & (columns | {"item", "id"}) - stored.keys():
            obstacle = f"needs the column {min(missing)}, which is not stored as it is"
        elif not fields:
            obstacle = "reads no field"
        elif not _takes_types(sql, fields):
            obstacle = "needs a column as it is written in the file, and not as its field has it"
        return cls(sql, subset, {name: field.name for name, field in fields.items()}, obstacle)

    def verdicts(self, values: Callable[[str], "pyarrow.Array"]) -> np.ndarray:
        """`values` gives some rows of the field that it is asked for."""
        return rows_meeting(
            self.sql, arrow().table({name: values(field) for name, field in self.fields.items()})
        )

    def bits(self, contents: Contents) -> tuple[np.uint32, np.uint32]:
        """What a row's word gains if it meets the condition, and what it loses if it does not."""
        if self.subset is None:
            return np.uint32(0), np.uint32(2**32 - 1)
        bit = np.uint32(1 << contents.outline.subset_bit(self.subset))
        return bit, bit


def _takes_types(sql: str, fields: Mapping[str, Field]) -> bool:
    if not any(field.expression for field in fields.values()):
        return True
    try:
        rows_meeting(
            sql, arrow().table({name: arrow().nulls(1, arrow_type(f.type)) for name, f in fields.items()})
        )
    except ValueError:
        return False
    return True


def conditions_of(contents: Contents) -> list[Condition]:
    """The subsets' conditions, and then the build's `where`."""
    named: list[tuple[str | None, str | None]] = [
        *contents.outline.subsets,
        (None, contents.provenance.where),
    ]
    return [Condition.of(contents, sql, subset) for subset, sql in named if sql]


def following_additions(contents: Contents, item_ids: np.ndarray, given: Collection[str]) -> Contents:
    """For items that were added from memory, and not from files. The caller has `given` some of the subsets."""
    if not contents.provenance.fields and not contents.provenance.where:
        return contents  # without DuckDB, which may not be installed
    for condition in conditions_of(contents):
        if not condition.obstacle and condition.subset not in given:
            contents = _evaluated(contents, condition, item_ids)
        elif condition.subset is None:
            raise ValueError(
                f"the index was built with where={condition.sql!r}, which {condition.obstacle}, so these items "
                f"cannot be checked. Add them from a file that has the catalog's columns. {USE_A_SUBSET}"
            )
    return contents


def following_fields(contents: Contents, changes: Changes, moved: Collection[str]) -> Contents:
    """The new values have been set. A subset that cannot follow is refused, unless it is among the `moved`."""
    if not changes.fields and not changes.verdicts:
        return contents
    for condition in conditions_of(contents):
        changed = {
            field.name: by_item.values
            for name, by_item in changes.fields.items()
            if by_item.values
            and field_columns(field := find_field(contents.provenance.fields, name))
            & column_names(condition.sql)
        }
        if condition.sql in changes.verdicts:
            contents = _judged(contents, condition, changes)
        elif changed and not condition.obstacle:
            keys = list(dict.fromkeys(key for values in changed.values() for key in values))
            item_ids = conform_item_ids("set_fields", keys, contents.has_text_ids)
            if condition.subset is None:
                gone = item_ids[~is_present(contents, item_ids)]
                _refuse_returns(condition, gone, _stay_out(contents, condition, gone, changed))
            contents = _evaluated(contents, condition, item_ids)
        elif changed and condition.subset is None:
            raise ValueError(
                f"setting {min(changed)} may change which items meet the build's where, {condition.sql!r}, but that "
                f"{condition.obstacle}. Give all of its columns in one file for --set, or build the index again; "
                f"nothing was changed. {USE_A_SUBSET}"
            )
        elif changed and condition.subset not in moved:
            raise ValueError(
                f"setting {min(changed)} may move items in or out of the subset {condition.subset}, but its "
                f"condition, {condition.sql!r}, {condition.obstacle}. Name the subset in join or leave (--join, "
                "--leave), with the items that move or with none; nothing was changed"
            )
    return contents


def _evaluated(contents: Contents, condition: Condition, item_ids: np.ndarray) -> Contents:
    """Row by row, since the rows of one item may differ in the fields that were not set."""
    gained, lost = condition.bits(contents)

    def change(words: np.ndarray, places: np.ndarray, values: Callable[[str], "pyarrow.Array"]) -> np.ndarray:
        return np.where(condition.verdicts(values), words | gained, words & ~lost)

    return edited(contents, item_ids, change)


def _judged(contents: Contents, condition: Condition, changes: Changes) -> Contents:
    """Applies the verdicts that came from files."""
    found = changes.verdicts[condition.sql]
    gained, lost = condition.bits(contents)
    item_ids = conform_item_ids("set_fields", list(found.values), contents.has_text_ids)
    verdicts = np.array(list(found.values.values()), bool)
    words = words_of(contents, item_ids)
    unsure = np.array([key in found.unsure for key in found.values], bool)
    if condition.subset is None:
        found.refuse_unsure("the verdict of the build's where", item_ids[unsure], words[unsure] != 0)
        _refuse_returns(condition, item_ids[words == 0], ~verdicts[words == 0])
    else:
        unsure &= words != 0
        found.refuse_unsure(f"the subset {condition.subset}", item_ids[unsure], words[unsure] & lost != 0)
    return edited(
        contents, item_ids, lambda words, places, _: np.where(verdicts[places], words | gained, words & ~lost)
    )


def _stay_out(
    contents: Contents, condition: Condition, gone: np.ndarray, changed: Mapping[str, Mapping]
) -> np.ndarray:
    """For items that are not in the index, whether their new values alone show that they fail the condition."""
    keys = list(map(str, gone.tolist()))
    new = {name: {str(key): value for key, value in values.items()} for name, values in changed.items()}
    complete = np.array(
        [all(key in new.get(name, ()) for name in condition.fields.values()) for key in keys], bool
    )
    if not complete.any():
        return complete

    def values(name: str) -> "pyarrow.Array":
        field = find_field(contents.provenance.fields, name)
        return field_values(
            field, [new[name].get(key) for key in keys], lambda row: f"item {keys[row]!r:.60}"
        )

    return complete & ~condition.verdicts(values)


def _refuse_returns(condition: Condition, gone: np.ndarray, stay_out: np.ndarray) -> None:
    if not stay_out.all():
        raise ValueError(
            f"the item {gone[~stay_out].tolist()[0]!r:.60} was removed, or left out by the build's where, "
            f"{condition.sql!r}, which it may meet with its new values. The index has kept only its ID, so add its "
            f"whole row (--add); nothing was changed. {USE_A_SUBSET}"
        )
