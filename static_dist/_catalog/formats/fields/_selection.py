"""How each field comes out of a table: from a column, or from an expression over the columns."""

import dataclasses
import re
from typing import TYPE_CHECKING

from static_dist._base import RowName
from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats.fields._typing import select_column
from static_dist._catalog.rows._fields import STORABLE, Field, Fields, arrow, field_values

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_UNSTORABLE = re.compile(r"(STRUCT|MAP|UNION|BLOB|INTERVAL|TIME\b).*")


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
            if (column := _column_of(table, field)) is None:
                expressions[f"field{number}"] = field.expression
            elif _UNSTORABLE.fullmatch(declared := table.declared[column]):
                raise ValueError(
                    f"{table.path}: the column {column} is {declared:.80}, but a field holds {STORABLE}. "
                    "Make the field from a part of it, or convert it, with an expression (--field=NAME=EXPRESSION)"
                )
            else:
                columns[f"field{number}"], kind = select_column(table, field, column)
                field = dataclasses.replace(field, type=kind)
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
