"""Reads the vectors or the texts of a table's rows, from which the index makes their IDs."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import RowName
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._table import Table
from static_dist._catalog.rows._content import check_content, check_lengths
from static_dist._sql import quoted

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]


def content_columns(table: Table, options: ReadOptions) -> tuple[str, ...]:
    """Added rows need only some of the index's columns of text, since an empty one adds nothing to the text."""
    if options.embedding_column:
        return (table.column(options.embedding_column),)
    present = tuple(filter(None, map(table.find, options.embed)))
    return present if present and options.embed_is_stored else tuple(map(table.column, options.embed))


def select_content(table: Table, columns: tuple[str, ...], options: ReadOptions) -> dict[str, str]:
    """SQL for "vector", or for "text0", "text1" and so on."""
    if not options.embedding_column:
        return {f"text{number}": _as_text(table, column) for number, column in enumerate(columns)}
    numbers = quoted(columns[0])
    if not table.declared[columns[0]].endswith("]"):
        bare = f"trim(CAST({numbers} AS VARCHAR), '[]{{}}() ')"
        spaced = rf"regexp_extract_all({bare}, '\S+')"
        numbers = f"CASE WHEN contains({bare}, ',') THEN string_split({bare}, ',') ELSE {spaced} END"
    elif table.declared[columns[0]].count("[") > 1:
        raise ValueError(
            f"{table.path}: the column {columns[0]} holds lists of lists, and not a vector a row"
        )
    return {"vector": f"TRY_CAST({numbers} AS FLOAT[])"}


def _as_text(table: Table, column: str) -> str:
    if table.declared[column] == "BLOB":
        return f"decode({quoted(column)})"
    is_list = table.declared[column].endswith("]")
    return f"CAST({'to_json' if is_list else ''}({quoted(column)}) AS VARCHAR)"


def content_of(batch: "pyarrow.RecordBatch", name: RowName, options: ReadOptions) -> np.ndarray:
    """From the columns of `select_content`. If `options` are lenient, a bad row is only not usable."""
    if options.embedding_column:
        content = _vectors(batch["vector"], name, options)
    else:
        cells = [batch[column].to_pylist() for column in batch.schema.names if column.startswith("text")]
        rows = zip(*cells, strict=True)
        content = np.array([", ".join(_parts([_parsed(cell) for cell in row])) for row in rows], object)
    if not options.lenient:
        check_content(content, name)
    return content


def _vectors(lists: "pyarrow.Array", name: RowName, options: ReadOptions) -> np.ndarray:
    lengths = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    if not options.lenient:
        return numbers.reshape(len(lengths), check_lengths(lengths, options.dimensions, name))
    vectors = np.full((len(lengths), options.dimensions or 1), np.nan, np.float32)
    whole = lengths == vectors.shape[1]
    vectors[whole] = numbers[np.repeat(whole, lengths)].reshape(-1, vectors.shape[1])
    return vectors


def _parsed(cell: str | None) -> object:
    """A list is the same in every format: in CSV, it is written as JSON, or as Python or NumPy print it."""
    if cell and cell.lstrip().startswith("["):
        with_commas = re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell.strip())
        for parse, text in ((json.loads, cell), (ast.literal_eval, with_commas)):
            with (
                contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),  # of what would be doubtful in Python's source
            ):
                if isinstance(entries := parse(text), list):
                    return entries
    return cell


def _parts(value: object) -> Iterator[str]:
    """Those that are not empty."""
    if isinstance(value, list):
        for entry in value:
            yield from _parts(entry)
    elif value is not None and (text := str(value).strip()):
        yield text
