"""Files of item ids and new values, as the argument of an update."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from static_dist._base import RowName
from static_dist._catalog._reading import HasReading
from static_dist._catalog.formats import (
    Cell,
    FileLayout,
    NewValues,
    Paths,
    ReadOptions,
    changes_in,
    find_files,
)
from static_dist._catalog.rows._fields import as_fields, field_columns, like_fields
from static_dist._sql import column_names

EmptyCells = Literal["clear", "keep"] | None


@dataclasses.dataclass
class ByItem:
    """What files say of one field, or of one condition. Item ids are text, since 7 and "7" name the same item."""

    values: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # The row of each value that comes from an empty cell, if the caller has not said what one means.
    unsure: dict[str, tuple[RowName, int]] = dataclasses.field(default_factory=dict)

    def refuse_unsure(self, what: str, item_ids: Iterable[object], current: Iterable[object]) -> None:
        """An empty cell may mean "no value" or "no change". Refuses the items for which that matters."""
        for item_id, value in zip(map(str, item_ids), current, strict=True):
            if self.values[item_id] != (None if value == "" else value):
                name, row = self.unsure[item_id]
                raise ValueError(
                    f"{name(row)}: an empty cell would change {what} for the item {item_id!r:.60}. Pass "
                    "--empty=clear if empty cells erase values, or --empty=keep if they leave them as they are; "
                    "nothing was changed"
                )


@dataclasses.dataclass
class Changes:
    fields: dict[str, ByItem] = dataclasses.field(default_factory=dict)  # by name
    verdicts: dict[str, ByItem] = dataclasses.field(default_factory=dict)  # by the text of the condition

    @classmethod
    def of(cls, set_fields: object) -> "Changes":
        """From what a caller gave as `set_fields`."""
        if isinstance(set_fields, Changes):
            return set_fields
        if not isinstance(set_fields, Mapping):
            raise ValueError(f"set_fields must be like {{'price': {{item_id: 9.5}}}}, not {set_fields!r:.60}")
        for name, by_item in set_fields.items():
            if not isinstance(by_item, Mapping):
                raise ValueError(
                    f"set_fields[{name!r}] must map item ids to their new values, not {by_item!r:.60}"
                )
        return cls({name: ByItem(dict(by_item)) for name, by_item in set_fields.items()})


def read_changes(
    paths: Paths,
    like: HasReading,
    conditions: Sequence[str],
    *,
    empty: EmptyCells = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    **layout: Any,
) -> Changes:
    """Reads the index's fields that the files have, and the verdicts of the `conditions` whose columns they have.

    A key that a record lacks changes nothing, and NULL clears. `empty` says which of the two an empty cell is, and
    "keep" makes NULL change nothing either. `layout` is as for `read_item_ids`. With `fields`, just those are read.
    """
    given = as_fields(fields or ())
    names = {field.name.casefold() for field in given}
    wanted = like_fields(given, like.stored_fields)
    options = ReadOptions(
        **layout,
        subsets={f"c{number}": condition for number, condition in enumerate(dict.fromkeys(conditions))},
        fields=tuple(field for field in wanted if not given or field.name.casefold() in names),
        stored_fields=wanted,
        stored=like.reading or FileLayout(),
    )
    changes = Changes()
    unjudged: dict[str, set[str]] = {condition: set() for condition in conditions}
    for file in find_files(paths):
        if (table := changes_in(file, options, chosen=bool(given))) is None:
            continue
        judged = {}
        for bit, (_, condition) in enumerate(table.chunk.subsets, 1):
            verdicts = (np.asarray(table.chunk.sets) >> bit & 1 == 1).tolist()
            found = changes.verdicts.setdefault(condition, ByItem())
            what = f"verdict of {condition!r}"
            judged[condition] = _note(found, table, verdicts, column_names(condition), what, empty)
        for field in table.fields:
            assert table.chunk.fields is not None
            values = table.chunk.fields[field.name].to_pylist()
            found = changes.fields.setdefault(field.name, ByItem())
            noted = _note(found, table, values, field_columns(field), f"value of {field.name}", empty)
            for condition, item_ids in unjudged.items():
                if (field_columns(field) | {field.name.casefold()}) & column_names(condition):
                    item_ids |= noted - judged.get(condition, set())
    for condition in changes.verdicts:
        if unjudged[condition]:
            raise ValueError(
                f"only some of the files that set a column of {condition!r} have all of its columns; "
                "apply them in separate updates"
            )
    return changes


def _note(
    found: ByItem, table: NewValues, values: list[Any], columns: frozenset[str], what: str, empty: EmptyCells
) -> set[str]:
    """Adds the `values` of the rows that give the `columns` which they are made from. Returns those rows' items."""
    name = table.chunk.name
    inputs = sorted(columns & table.cells.keys())
    cells = np.array([table.cells[column] for column in inputs], int).reshape(len(inputs), len(values))
    lacking = cells != Cell.VALUE if empty == "keep" else cells == Cell.MISSING
    skipped = lacking.any(0)
    if (partial := skipped & ~lacking.all(0)).any():
        row = int(partial.argmax())
        raise ValueError(
            f"{name(row)}: the {what} needs {', '.join(inputs)}, and this row has no "
            f"{inputs[lacking[:, row].argmax()]}; give all of them, or none"
        )
    # No value, though the row does not say NULL: from "" or NaN, or from a nested key that is missing.
    vanished = (
        np.array([value is None for value in values], bool) & (cells == Cell.VALUE).all(0) & bool(inputs)
    )
    skipped |= vanished & (empty == "keep")
    unsure = ((vanished | (cells == Cell.EMPTY).any(0)) & (empty is None)).tolist()
    item_ids = list(map(str, np.asarray(table.chunk.item_ids).tolist()))
    rows = np.flatnonzero(~skipped).tolist()
    for row in rows:
        item_id = item_ids[row]
        if item_id not in found.values or (item_id in found.unsure and not unsure[row]):
            found.values[item_id] = values[row]
            found.unsure.pop(item_id, None)
            if unsure[row]:
                found.unsure[item_id] = (name, row)
        elif found.values[item_id] != values[row] and not unsure[row]:
            raise ValueError(
                f"{name(row)}: gives the item {item_id!r:.60} another {what} than an earlier row does; keep one of them"
            )
    return {item_ids[row] for row in rows}
