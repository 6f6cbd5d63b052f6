"""A table of item ids and new values: which of an index's fields and subsets it sets."""

import dataclasses

from static_dist._catalog.formats import _csv
from static_dist._catalog.formats._options import Options
from static_dist._catalog.formats._table import Table
from static_dist._catalog.rows._fields import Field, Fields, field_columns
from static_dist._sql import column_names, compares_rows


def narrowed(table: Table, item: str, options: Options, chosen: bool) -> Options:
    """`options` has the index's fields and subsets. This keeps those whose columns the table has.

    If the caller has `chosen` the fields, the table must have them all, and its other columns are passed over.
    """
    known = {name.casefold() for name in (*options.stored.columns, *table.types)}
    present = {name.casefold() for name in table.types if name != item}
    available = present | {item.casefold()}
    fields = options.fields if chosen else _fields_in(table, options.fields, known, item)
    used = {name for field in fields for name in field_columns(field) & known}
    used |= {field.name.casefold() for field in fields}
    subsets = {}
    for name, condition in options.subsets.items():
        needed = column_names(condition) & known
        changed = needed & (used if chosen else present)
        if changed and needed <= available and not compares_rows(condition):
            subsets[name] = condition
        elif changed - used:  # if they are all fields, the update goes by the index's values of the others
            raise _incomplete(table, f"the subset {name}", condition, needed - available)
    used |= {name for condition in subsets.values() for name in column_names(condition)}
    expected = used | {name.casefold() for name in options.stored.columns}
    filled = [name for name in table.types if table.sample[name] or not _csv.is_made_up(name)]
    unknown = [name for name in filled if name != item and name.casefold() not in expected]
    if (unknown and not chosen) or not (fields or subsets):
        cause = f"the column {unknown[0]} is no field" if unknown else "none of its columns is a field"
        raise ValueError(
            f"{table.path}: {cause} of the index, which has {', '.join(f.name for f in options.fields) or 'none'}"
            + ("; to pass it over, name the columns to set with --fields" if fields else "")
        )
    return dataclasses.replace(options, fields=fields, subsets=subsets)


def _fields_in(table: Table, fields: Fields, known: set[str], item: str) -> Fields:
    available = {name.casefold() for name in table.types}
    found = []
    for field in fields:
        needed = field_columns(field) & (known | {field.name.casefold()})
        changed = needed & available - {item.casefold()}
        if changed and needed <= available and not compares_rows(field.expression):
            found.append(field)
        elif table.find(field.name) not in (None, item) and field.name.casefold() not in needed:
            found.append(
                Field(field.name, field.type)
            )  # the table has the value that the expression would give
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
        f"{table.path}: {what} follows from {sql!r}, which {cause}, so it would be left out of date; "
        "name the columns to set with --fields, or build the index again"
    )
