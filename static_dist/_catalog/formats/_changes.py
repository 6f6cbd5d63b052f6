"""A table of item ids and new values: which fields and conditions it sets, and what its rows leave out."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping

import numpy as np

from static_dist._catalog.formats._columns import refuse_floats
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._table import Table, is_made_up
from static_dist._catalog.formats._table_rows import column_of_items, is_blank, item_rows
from static_dist._catalog.rows._chunks import Chunk, join_chunks
from static_dist._catalog.rows._fields import Field, Fields, field_columns, field_compares_rows
from static_dist._sql import column_names, compares_rows, literal, quoted


class Cell(enum.IntEnum):
    VALUE = 0
    NULL = 1  # written as such, in JSON or Parquet
    EMPTY = 2  # in CSV, where it may mean either of the others
    MISSING = 3  # a key that a JSON record lacks


@dataclasses.dataclass(frozen=True)
class NewValues:
    """All rows of one table."""

    chunk: Chunk  # item ids without IDs; its subsets are the conditions that the table has the columns for
    fields: Fields  # as they were made from this table
    cells: Mapping[str, np.ndarray]  # for each column but the item ids, in small letters: a `Cell` a row


def cells(table: Table, options: ReadOptions) -> NewValues:
    """As `changes`, without any values, for a table that has been read as a catalog."""
    rows = join_chunks(list(item_rows(table, column_of_items(table, options, as_text=True), ReadOptions())))
    return NewValues(rows, options.fields, _cells_in(table, table.types))


def changes(table: Table, options: ReadOptions, chosen: bool) -> NewValues | None:
    """With the fields and subsets that `_narrowed` keeps. None if the table has no rows."""
    if not any(table.sample.values()):
        return None
    item = column_of_items(table, options, as_text=True)
    refuse_floats(table, item)
    options = _narrowed(table, item, options, chosen)
    cells = _cells_in(table, (name for name in table.types if name != item))
    return NewValues(join_chunks(list(item_rows(table, item, options))), options.fields, cells)


def _narrowed(table: Table, item: str, options: ReadOptions, chosen: bool) -> ReadOptions:
    """`options` has the index's fields, and as subsets the conditions that need more than those fields.

    This keeps the ones whose columns the table has. If the caller has `chosen` the fields, the table must have them
    all, and its other columns are passed over.
    """
    original = options.stored.columns + options.stored.joined_columns
    known = {name.casefold() for name in (*original, *table.types)}
    present = {name.casefold() for name in table.types if name != item}
    available = present | {item.casefold()}
    fields = options.fields if chosen else _fields_in(table, options.fields, known, item)
    used = {name for field in fields for name in field_columns(field) & known}
    used |= {field.name.casefold() for field in fields}
    # A column with the name of a field that is set from another one is out of date.
    available -= {field.name.casefold() for field in fields if chosen and table.find(field.expression)} - {
        field.expression.casefold() for field in fields
    }
    subsets = {}
    for name, condition in options.subsets.items():
        needed = column_names(condition) & known
        changed = needed & (used if chosen else present)
        if changed and needed <= available and not compares_rows(condition):
            subsets[name] = condition
        elif changed - used:  # if they are all fields, the update itself refuses what it cannot follow
            raise _incomplete(table, "the index", condition, needed - available)
    used |= {name for condition in subsets.values() for name in column_names(condition)}
    expected = used | {name.casefold() for name in original}
    filled = [name for name in table.types if table.sample[name] or not is_made_up(name)]
    unknown = [name for name in filled if name != item and name.casefold() not in expected]
    if (unknown and not chosen) or not (fields or subsets):
        cause = f"the column {unknown[0]} is no field" if unknown else "none of its columns is a field"
        raise ValueError(
            f"{table.path}: {cause} of the index, which has {', '.join(f.name for f in options.fields) or 'none'}"
            + ("; to pass it over, name the columns to set with --fields" if fields else "")
        )
    return dataclasses.replace(options, fields=fields, subsets=subsets)


def _cells_in(table: Table, columns: Iterable[str]) -> dict[str, np.ndarray]:
    """What each row that is not blank has in these columns, which are named in small letters in the result."""
    columns = list(columns)
    if not columns:
        return {}
    if table.dialect:
        states = [f"if({is_blank(name)}, {Cell.EMPTY:d}, {Cell.VALUE:d})" for name in columns]
        filled = f"NOT ({' AND '.join(map(is_blank, table.types))})"
    else:
        states = [f"if({quoted(name)} IS NULL, {Cell.NULL:d}, {Cell.VALUE:d})" for name in columns]
        filled = "true"
    cells = _select(table, states, f"source WHERE {filled}")
    if table.dialect is None and table.file.format != "parquet":
        records = table.file.copy if table.file.copy.exists() else table.file.plain
        tests = [f"list_contains(keys, {literal(name)})" for name in columns]
        keys = f"(SELECT json_keys(json) AS keys FROM read_json_objects({literal(str(records))}))"
        has_keys = _select(table, [f"{test} IS TRUE" for test in tests], keys)
        cells = [np.where(has, states, Cell.MISSING) for has, states in zip(has_keys, cells, strict=True)]
    return {name.casefold(): states for name, states in zip(columns, cells, strict=True)}


def _select(table: Table, expressions: list[str], rows: str) -> list[np.ndarray]:
    named = ", ".join(f"{sql} AS __{number}" for number, sql in enumerate(expressions))
    return list(map(np.asarray, table.connection.sql(f"SELECT {named} FROM {rows}").fetchnumpy().values()))


def _fields_in(table: Table, fields: Fields, known: set[str], item: str) -> Fields:
    available = {name.casefold() for name in table.types}
    found = []
    for field in fields:
        needed = field_columns(field) & known if field.expression else field_columns(field)
        changed = needed & available - {item.casefold()}
        if changed and needed <= available and not field_compares_rows(field):
            found.append(field)
        elif table.find(field.name) not in (None, item) and field.name.casefold() not in needed:
            # The table has the value that the expression would give.
            found.append(Field(field.name, field.type))
        elif changed:
            raise _incomplete(table, f"the field {field.name}", field.expression, needed - available)
    return tuple(found)


def _incomplete(table: Table, what: str, sql: str, missing: frozenset[str]) -> ValueError:
    cause = (
        f"also needs the column {', '.join(sorted(missing))}"
        if missing
        else "compares the whole catalog's rows"
    )
    return ValueError(
        f"{table.path}: {what} follows {sql!r}, which {cause}, so it would be left out of date; "
        "name the columns to set with --fields, or build the index again"
    )
