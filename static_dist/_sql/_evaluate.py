"""An expression's result for each row of some fields. Their text must be in NFC, as `in_nfc` gives it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional
from static_dist._sql._constants import Value
from static_dist._sql._database import connection
from static_dist._sql._meaning import bind, is_number
from static_dist._sql._tree import TABLE, parse
from static_dist._sql._unicode import in_nfc

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_BLOCK_ROWS = 2**23  # in one query, so that its result stays within DuckDB's memory limit


def rows_meeting(condition: str, columns: "pyarrow.Table") -> np.ndarray:
    """As `conditions`, for the condition of a build or a subset. The text may be in any form."""
    arrow = optional("pyarrow", "tables")
    composed = {name: in_nfc(columns[name].combine_chunks()) for name in columns.column_names}
    return conditions(condition, arrow.table(composed) if composed else columns, f"the rule {condition!r}")


def conditions(
    text: str,
    table: "pyarrow.Table",
    subject: str,
    values: Mapping[str, Value] | None = None,
    seconds: float | None = None,
) -> np.ndarray:
    """bool [rows]: where it is true. NULL is not. Errors are about `subject`."""
    return _evaluate(text, table, subject, values, seconds, wants_number=False)


def numbers(
    text: str, table: "pyarrow.Table", subject: str, values: Mapping[str, Value], seconds: float
) -> np.ndarray:
    """float64 [rows], with 0 for NULL."""
    found = _evaluate(text, table, subject, values, seconds, wants_number=True)
    return np.where(is_nan, 0, found) if (is_nan := np.isnan(found)).any() else found


def _evaluate(
    text: str,
    table: "pyarrow.Table",
    subject: str,
    values: Mapping[str, Value] | None,
    seconds: float | None,
    wants_number: bool,
) -> np.ndarray:
    with connection(subject, seconds) as database:
        database.register(TABLE, table.slice(0, 0))
        types = {row[0]: row[1] for row in database.execute(f"DESCRIBE {TABLE}").fetchall()}
        sql, lists = bind(parse(text, subject), types, subject, values)
        source = f"(SELECT {sql} FROM {TABLE}) AS evaluated(result)"
        [(kind,)] = database.execute(f"SELECT typeof(any_value(result)) FROM {source}", lists).fetchall()
        if kind != '"NULL"' and not (is_number(kind) if wants_number else kind == "BOOLEAN"):
            meaning = "a number" if wants_number else "true or false"
            raise ValueError(f"{subject} must give {meaning} for each item, not {kind}")
        output = "coalesce(CAST(result AS DOUBLE), 0)" if wants_number else "coalesce(result, false)"
        blocks = []
        for start in range(0, max(1, len(table)), _BLOCK_ROWS):
            database.register(TABLE, table.slice(start, _BLOCK_ROWS))
            result = database.execute(f"SELECT {output} AS output FROM {source}", lists)
            blocks.append(np.asarray(result.fetchnumpy()["output"]))
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
