"""Picks the reader for a file."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np

from static_dist._base import as_table
from static_dist._catalog.formats import _json, _lines, _table, _table_rows
from static_dist._catalog.formats._changes import Cell, NewValues, cells, changes
from static_dist._catalog.formats._files import CatalogFile, OpenFile
from static_dist._catalog.formats._options import FileLayout, ReadOptions, Rows
from static_dist._catalog.formats._table_rows import Join
from static_dist._catalog.rows._chunks import Chunk, join_chunks
from static_dist._catalog.rows._fields import field_columns
from static_dist._sql import compares_rows

_NPY_CHUNK_TOKENS = 2**21
_LONGEST_USUAL_ID = 32  # in tokens

_Kind = Literal["npy", "lines", "json value", "parquet", "csv", "json", "jsonl"]  # the last four are tables


def read_file(
    original: CatalogFile, options: ReadOptions, first_row: int, join: Join | None
) -> Iterator[Rows]:
    """`first_row` is the number of the file's first row in the whole catalog."""
    with original.opened() as file:
        kind = _kind(file, options, as_text=options.encoder is not None)
        if kind == "npy":
            yield from _with_conditions(_read_npy(file, options), file, options, first_row, join)
        elif kind == "lines":
            yield from _with_conditions(_lines.read_lines(file, options), file, options, first_row, join)
        elif kind != "json value":
            with _table.open_table(file, kind, options) as table:
                yield from _table_rows.read_rows(table, options, join)
        elif isinstance(found := _json.load(file, options), _json.Entries):
            yield from _with_conditions(found.read(options), file, options, first_row, join)
        else:
            with found.open_table(file, options) as table:
                for rows in _table_rows.read_rows(table, found.with_key_column(options), join):
                    layout = dataclasses.replace(rows.layout, keys_are_items=found.keys_are_items)
                    yield dataclasses.replace(rows, layout=layout)


def item_ids_in(original: CatalogFile, options: ReadOptions, as_text: bool) -> list[int | str]:
    """The item ids in a catalog file, or in a file that holds nothing else."""
    with original.opened() as file:
        kind = _kind(file, options, as_text)
        if kind == "npy":
            return _flat_list(_map_npy(file).tolist(), file)
        if kind == "lines":
            return _lines.item_ids(file, options, as_text)
        if kind != "json value":
            return _table_rows.item_ids_in_file(file, kind, options, as_text)
        if isinstance(found := _json.load(file, options), _json.Entries):
            return _flat_list(found.entries if found.item_ids is None else found.item_ids, file)
        with found.open_table(file, options) as table:
            return _table_rows.item_ids(table, found.with_key_column(options), as_text)


def changes_in(original: CatalogFile, options: ReadOptions, chosen: bool) -> NewValues | None:
    """The item ids in a table, with those of the fields and subsets in `options` that it has the columns for."""
    with original.opened() as file:
        if not file.head:
            return None
        kind = "csv" if file.format == "csv" else _kind(file, options, as_text=False)
        has_header = True if options.header is None else options.header  # only it can name the fields
        with _as_table(file, kind, dataclasses.replace(options, header=has_header)) as (table, options):
            return changes(table, options, chosen)


def missing_keys_in(original: CatalogFile, options: ReadOptions) -> Iterator[tuple[str, Chunk]]:
    """For each field, the item ids of the JSON records that lack a key which it is made from."""
    with original.opened() as file:
        kind = _kind(file, options, as_text=options.encoder is not None)
        if not kind.startswith("json"):
            return
        if kind == "json value" and isinstance(_json.load(file, options), _json.Entries):
            return
        with _as_table(file, kind, options) as (table, options):
            if not any(table.sample.values()):
                return
            found = cells(table, options)
    for field in options.fields:
        for column in sorted(field_columns(field) & found.cells.keys()):
            yield field.name, found.chunk.part(np.flatnonzero(found.cells[column] == Cell.MISSING))


@contextlib.contextmanager
def open_keyed_table(
    original: CatalogFile, options: ReadOptions
) -> Iterator[tuple[_table.Table, ReadOptions]]:
    """As `_as_table`, for a file that holds no IDs."""
    with original.opened() as file:
        kind = (
            "csv"
            if file.format == "csv"
            else _kind(file, dataclasses.replace(options, item_first=False), as_text=False)
        )
        with _as_table(file, kind, options) as opened:
            yield opened


@contextlib.contextmanager
def _as_table(
    file: OpenFile, kind: _Kind, options: ReadOptions
) -> Iterator[tuple[_table.Table, ReadOptions]]:
    """For a file that must have columns. In a JSON map, the options come to name the keys as one."""
    if kind == "npy" or kind == "lines":
        raise _no_columns(file, options)
    if kind != "json value":
        with _table.open_table(file, kind, options) as table:
            yield table, options
    elif isinstance(found := _json.load(file, options), _json.Entries):
        raise _no_columns(file, options)
    else:
        with found.open_table(file, options) as table:
            yield table, found.with_key_column(options)


def _no_columns(file: OpenFile, options: ReadOptions) -> ValueError:
    names = ", ".join(field.name for field in options.fields)
    return ValueError(
        f"{file.path} has no columns, so it cannot give fields{f' ({names})' if names else ''}; "
        "save it as Parquet, CSV with a header, or JSON records, or name such a table with fields_from"
    )


def _kind(file: OpenFile, options: ReadOptions, as_text: bool) -> _Kind:
    """With `as_text`, a file that is not named as a table holds one text a line, unless the options say otherwise."""
    may_be_json = file.format == "text" and not as_text
    if file.format == "json" or (may_be_json and file.head.startswith(b"{")):
        return _json.table_format(file) or "json value"
    if may_be_json and file.head.startswith(b"[") and (kind := _json.table_format(file)):
        return kind
    if file.format not in ("csv", "text"):
        return file.format
    if options.id_columns or options.item_column or options.content_columns:
        return "csv"
    if as_text and file.format == "text":
        was_table = len(options.stored.columns) > 1 and options.item_first is None
        return "csv" if was_table and _lines.has_columns(file, options) else "lines"
    return "lines" if not as_text and _lines.holds_items_and_ids(file, options) else "csv"


def _with_conditions(
    parts: Iterator[Rows], file: OpenFile, options: ReadOptions, first_row: int, join: Join | None
) -> Iterator[Rows]:
    """Applies the options that a table's reader applies by itself."""
    if options.content_columns:
        raise ValueError(
            f"{file.path} has no columns, so it cannot give {', '.join(options.content_columns)}; "
            "save it as Parquet, CSV with a header, or JSON records"
        )
    if options.id_columns or options.item_column:
        raise ValueError(f"{file.path} has no columns to choose from: leave out id_columns and item_column")
    if join:
        yield from _table_rows.read_joined(parts, file, options, join)
        return
    if options.fields:
        raise _no_columns(file, options)
    if any(map(compares_rows, options.conditions)):
        parts = _joined(list(parts))
    for rows in parts:
        if options.conditions and len(rows.kept):
            rows = _table_rows.apply_conditions(rows, file, options, first_row)
        first_row += len(rows.kept)
        yield rows


def _joined(parts: list[Rows]) -> Iterator[Rows]:
    if parts:
        yield dataclasses.replace(
            parts[0],
            chunk=join_chunks([rows.chunk for rows in parts]),
            kept=np.concatenate([rows.kept for rows in parts]),
            tags=frozenset().union(*(rows.tags for rows in parts)),
        )


def _flat_list(values: object, file: OpenFile) -> list[int | str]:
    if not isinstance(values, list) or any(type(value) not in (int, str) for value in values):
        raise ValueError(f"{file.path} must hold item ids, as a flat list or as the keys of a map")
    return values


def _map_npy(file: OpenFile) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file.plain, "r")
    except ValueError as error:
        raise ValueError(f"{file.path}: cannot be read as a .npy array: {error}") from None


def _read_npy(file: OpenFile, options: ReadOptions) -> Iterator[Rows]:
    if not options.takes_numbers:
        raise ValueError(f"{file.path} holds tokens already: leave out tokenizer")

    def mapped() -> Chunk:
        array = _map_npy(file)
        try:
            table = as_table(array[:, None] if options.packed and array.ndim == 1 else array)
        except ValueError as error:
            raise ValueError(f"{file.path}: {error}") from None
        return Chunk(table, None, file.original.row_name)

    count, length = mapped().ids.shape
    is_first_catalog = options.stored == FileLayout()  # an index checks the length of added IDs itself
    if is_first_catalog and options.end_token is None and length > max(count, _LONGEST_USUAL_ID):
        raise ValueError(
            f"{file.path} has the shape [{count}, {length}], which would be {count} items of {length} tokens. If it "
            "has a row for each level, save its transpose: np.save(path, ids.T). If the IDs are that long, save "
            "them as JSON or Parquet"
        )
    size = _NPY_CHUNK_TOKENS // max(1, length)
    for start in range(0, count, size):
        chunk = mapped().part(range(start, start + size))  # anew, so that pages already read leave memory
        yield Rows(
            chunk=chunk.ending_in(options.end_token),
            kept=np.ones(len(chunk.ids), bool),
            description="items numbered by row",
            layout=FileLayout(item_column=options.item_column),
        )
