"""How each field comes out of a table: from a column, or from an expression over the columns."""

import dataclasses
import functools
import re
from typing import TYPE_CHECKING

from static_dist._base import RowName
from static_dist._catalog.formats import _conditions
from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats.fields._expressions import works_on_text
from static_dist._catalog.formats.fields._typing import select_column
from static_dist._catalog.rows._fields import Field, Fields, arrow, field_values

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_MAKES_ROWS = re.compile(r"\bunnest\s*\(", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Selection:
    """The n-th field comes in the column `field<n>` of a batch."""

    fields: Fields  # with their types, where the file does not declare them
    columns: dict[str, str]  # SQL over the cells as they are written
    expressions: dict[str, str]  # SQL over the columns as conditions see them

    @classmethod
    def of(cls, table: Table, fields: Fields) -> "Selection":
        typed = []
        columns = {}
        expressions = {}
        for number, field in enumerate(fields):
            if (column := _column_of(table, field)) is not None:
                find = functools.partial(select_column, table, field, column)
                columns[f"field{number}"], kind = table.file.original.remember((field, *table.types), find)
                field = dataclasses.replace(field, type=kind)
            elif _MAKES_ROWS.search(field.expression):
                raise ValueError(f"the expression {field.expression!r} must give one value for each row")
            elif works_on_text(table, field.expression):
                columns[f"field{number}"] = f"({_conditions.parse(table, field.expression)})"
            else:
                expressions[f"field{number}"] = field.expression
            typed.append(field)
        return cls(tuple(typed), columns, expressions)

    def values(self, batch: "pyarrow.RecordBatch", name: RowName) -> "pyarrow.Table | None":
        columns = {
            field.name: field_values(field, batch[f"field{number}"], name)
            for number, field in enumerate(self.fields)
        }
        return arrow().table(columns) if columns else None


def _column_of(table: Table, field: Field) -> str | None:
    """None if the field is computed."""
    if field.expression:
        return table.find(field.expression)
    if (column := table.find(field.name)) is None:
        hint = f". If these rows have no value for it, set the field to NULL (--field={field.name}=NULL)"
        raise ValueError(
            f"{table.path} has no column for the field {field.name!r}; its columns are {table.listed_columns}"
            + (hint if field.type else "")
        )
    return column
