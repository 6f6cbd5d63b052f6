"""The caller's SQL around fields: the expressions that make them, and the conditions that read them."""

from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional
from static_dist._catalog.formats._conditions import DEFINE_ISNAN, column_names, needs_types, parse
from static_dist._catalog.formats._table import Table, connect_without_files, quoted
from static_dist._catalog.rows._fields import Field

if TYPE_CHECKING:
    import duckdb
    import pyarrow  # type: ignore[import-untyped]


def field_columns(field: Field) -> frozenset[str]:
    """As `column_names`, for what a field is made from."""
    return column_names(field.expression) if field.expression else frozenset([field.name.casefold()])


def rows_meeting(condition: str, columns: "pyarrow.Table") -> np.ndarray:
    """A boolean for each row of columns that have their types already."""
    with connect_without_files(f"the rule {condition!r}") as connection:
        connection.execute(DEFINE_ISNAN)
        rows = connection.from_arrow(columns).select(optional("duckdb", "tables").SQLExpression(condition))
        return rows.to_arrow_table().column(0).fill_null(False).to_numpy()


def works_on_text(table: Table, expression: str) -> bool:
    """Whether an expression should get a CSV file's cells as they are written, though they look like numbers.

    `string_split(tags, '|')` should, in a file whose only tag is 12; and so should `CAST(size AS VARCHAR)`.
    """
    if table.dialect is None or needs_types(table, expression):
        return False
    source = table.connection.view("source")
    typed = source.select(
        ", ".join(f"CAST({quoted(name)} AS {kind}) AS {quoted(name)}" for name, kind in table.types.items())
    )

    def type_over(rows: "duckdb.DuckDBPyRelation") -> str | None:
        try:
            return ", ".join(map(str, rows.select(parse(table, expression)).types))
        except optional("duckdb", "tables").Error:
            return None

    as_text = type_over(source)
    as_typed = type_over(typed)
    return as_text is not None and "," not in as_text and (as_typed is None or as_typed.startswith("VARCHAR"))
