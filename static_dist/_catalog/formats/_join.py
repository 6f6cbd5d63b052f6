"""A second table, whose columns a catalog's fields and conditions use as if they were its own.

The join is made once for each catalog file, on disk: the columns that are needed are written out with one row for each
of the file's, in its order. Every later pass only streams the two side by side.
"""

import contextlib
import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from static_dist._base import optional
from static_dist._catalog.formats import _columns
from static_dist._catalog.formats._files import CatalogFile
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._readers import missing_keys_in, open_keyed_table
from static_dist._catalog.formats._table import Table, limited, read_parquet_exactly
from static_dist._catalog.formats._table_rows import select_item
from static_dist._catalog.formats._typing import cell
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import field_columns
from static_dist._sql import column_names, literal, quoted

_MEMORY_BYTES = 150 * 10**6  # for DuckDB to join and sort in; what does not fit goes to the temporary folder
_GROUP_ROWS = 2**14  # in a row group of the files that are written here


@dataclasses.dataclass(frozen=True, kw_only=True)
class _JoinedFile:
    """One file of the second table. Its `copy` has the key, the row's number and the columns that are needed."""

    table: Table  # closed: it only describes the file
    key: str
    copy: Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Aligned:
    """The second table's rows for one catalog file."""

    path: Path  # Parquet: `__n` counts the catalog's rows, and `__part` and `__row` say where each one's match is
    parts: list[_JoinedFile]
    types: dict[str, str]  # of the columns that are needed
    findings: CatalogFile  # remembers their types as fields, which follow from just these rows
    matched: int
    unmatched: int
    example: str | None  # an item id that has no row

    def row_name(self, row: int) -> str:
        read = optional("pyarrow.parquet", "tables").read_table
        [found] = read(self.path, columns=["__part", "__row"], filters=[("__n", "=", row)]).to_pylist()
        return self.parts[found["__part"]].table.row_name(found["__row"])


class SecondTable:
    """The files of `fields_from`. `key` names their column of item ids, unless that is to be detected."""

    def __init__(self, files: list[CatalogFile], key: str | None):
        self._files = files
        self._key = key
        self._folder = tempfile.TemporaryDirectory()  # which goes when this object does
        self._copies: dict[object, list[_JoinedFile]] = {}
        self._latest: dict[Path, _Aligned] = {}  # for each catalog file

    def join(self, table: Table, item: str, options: ReadOptions) -> Table:
        """`table`, with the columns of this one that `options` uses. `item` is its column of item ids."""
        names = {name for field in options.fields for name in field_columns(field)}
        names |= {name for condition in options.conditions for name in column_names(condition)}
        question = (item, frozenset(names), options.fields)
        if question not in self._copies:
            copied = (
                self._copy(file, item, names, options) for file in self._files if file.path.stat().st_size
            )
            self._copies[question] = list(filter(None, copied))
        align = functools.partial(self._align, table, item, self._copies[question], names)
        aligned = self._latest[table.path] = table.file.original.remember((self, question), align)
        all_columns = dict.fromkeys(name for part in aligned.parts for name in part.table.types)
        joined = _side_by_side(table, aligned) if aligned.types else table
        return dataclasses.replace(joined, joined_columns=tuple(all_columns))

    def summary(self) -> str:
        """Once every catalog file has been joined. It refuses a join that found no item."""
        joins = list(self._latest.values())
        if not joins:
            return ""
        first = joins[0].parts[0]
        matched = sum(aligned.matched for aligned in joins)
        unmatched = sum(aligned.unmatched for aligned in joins)
        example = next((aligned.example for aligned in joins if aligned.example is not None), None)
        if unmatched and not matched:
            keys = "".join(f", such as {value!r:.60}" for value in first.table.sample[first.key][:1])
            raise ValueError(
                f"{first.table.path}: none of the values of its column {first.key}{keys}, is an item id of the "
                f"catalog, such as {example!r:.60}. Write them alike, or set fields_key (--fields_key) to the "
                f"one of {first.table.listed_columns} that holds the item ids"
            )
        lacking = f"; {unmatched:,} have none and get NULLs, such as {example!r:.60}" if unmatched else ""
        return f"Joined {first.table.path} by {first.key}: {matched:,} items have a row there{lacking}."

    def missing_keys(self, options: ReadOptions) -> Iterator[tuple[str, Chunk]]:
        """For each field that is made from this table, the items that have no row in it, or lack a JSON key."""
        read = optional("pyarrow.parquet", "tables").read_table
        no_row = optional("pyarrow.compute", "tables").field("__row").is_null()
        no_row_name = f"the row that is missing from {self._files[0].path}"
        for aligned in self._latest.values():
            joined = {name.casefold() for name in aligned.types}
            items = read(aligned.path, columns=["__key"], filters=no_row)["__key"].drop_null().to_numpy()
            chunk = Chunk(np.empty((len(items), 0), np.int64), items, lambda _: no_row_name)
            yield from ((field.name, chunk) for field in options.fields if field_columns(field) & joined)
        for part in next(iter(self._latest.values())).parts if self._latest else ():
            keyed = ReadOptions(item_column=part.key, item_first=True, fields=options.fields)
            yield from missing_keys_in(part.table.file.original, keyed)

    def _new_path(self) -> Path:
        handle, path = tempfile.mkstemp(dir=self._folder.name)
        os.close(handle)
        return Path(path)

    def _copy(
        self, file: CatalogFile, item: str, names: set[str], options: ReadOptions
    ) -> _JoinedFile | None:
        """None if the file has no rows."""
        keyed = ReadOptions(
            item_column=self._key, item_first=True, header=True, fields=options.fields, is_second=True
        )
        with open_keyed_table(file, keyed) as (table, keyed):
            if not any(table.sample.values()):
                return None
            key = table.column(keyed.item_column) if keyed.item_column else _key_column(table, item)
            _columns.refuse_floats(table, key)
            columns = "".join(f", {quoted(name)}" for name in table.types if name.casefold() in names)
            rows = f"SELECT {_key_text(table, key)} AS __key, row_number() OVER () - 1 AS __row{columns} FROM source"
            return _JoinedFile(
                table=table, key=key, copy=_write_columns(table, rows)[0].replace(self._new_path())
            )

    def _align(self, table: Table, item: str, parts: list[_JoinedFile], names: set[str]) -> _Aligned:
        if not parts:
            raise ValueError(f"{self._files[0].path}: the table of fields_from has no rows")
        types = _needed_columns(table, parts, names)
        numbered = f"SELECT row_number() OVER () - 1 AS __n, {_key_text(table, item)} AS __key FROM source"
        keys, count = _write_columns(table, numbered)
        second = " UNION ALL BY NAME ".join(
            f"SELECT {number} AS __part, * FROM {_linked(table, part.copy)}"
            for number, part in enumerate(parts)
        )
        columns = ", ".join(["__n", "__key", "__part", "__row", *map(quoted, types)])
        joined = f"SELECT {columns} FROM {_scan(keys)} LEFT JOIN ({second}) USING (__key)"
        with limited(table.connection, _MEMORY_BYTES):
            path, rows = _write(table, f"{joined} ORDER BY __n, __part, __row", "joined")
            if rows > count:
                path = _without_repeats(table, path, parts, list(types))
        counts = "count(__row), count(__key) - count(__row), first(__key) FILTER (__row IS NULL AND __key NOT NULL)"
        [(matched, unmatched, example)] = table.connection.sql(
            f"SELECT {counts} FROM {_scan(path)}"
        ).fetchall()
        return _Aligned(
            path=path.replace(self._new_path()),
            parts=parts,
            types=types,
            findings=CatalogFile(parts[0].table.path),
            matched=matched,
            unmatched=unmatched,
            example=example,
        )


def _key_column(table: Table, item: str) -> str:
    """The column with the name of the catalog's item column; else the only one that is named as item ids are."""
    named = [name for name in table.types if _columns.names_items(name)]
    varied = [name for name in named if 2 * len(set(table.sample[name])) > len(table.sample[name])]
    same = [name for name in table.types if name.casefold() == item.casefold()]
    for choices in (same, [name for name in named if _columns.is_named_item(name)], named, varied):
        if len(choices) == 1:
            return choices[0]
    raise ValueError(
        f"{table.path}: it is unclear which column holds the item ids; set fields_key (--fields_key) to one of "
        f"{' or '.join(varied) or table.listed_columns}"
        + (
            ". Its first line must name the columns: remove any title above that"
            if table.dialect and not named
            else ""
        )
    )


def _key_text(table: Table, column: str) -> str:
    """7 and "7" name the same item; "007" does not."""
    item = select_item(table, column)
    return f"decode({item})" if table.types[column] == "BLOB" else f"nullif(CAST({item} AS VARCHAR), '')"


def _needed_columns(table: Table, parts: list[_JoinedFile], names: set[str]) -> dict[str, str]:
    """With their types. The key is left to the catalog, if that has a column of its name."""
    types: dict[str, str] = {}
    for part in parts:
        if bool(part.table.dialect) != bool(parts[0].table.dialect):
            raise ValueError(f"{part.table.path}: the files of fields_from must all be CSV, or none of them")
        for name, kind in part.table.types.items():
            if name.casefold() not in names or name.casefold() in map(str.casefold, types):
                continue
            if not table.find(name):
                types[name] = kind
            elif name != part.key:
                raise ValueError(
                    f"both {table.path} and {part.table.path} have the column {name}, so it is unclear which is "
                    "meant; rename or drop one of them"
                )
    return types


def _without_repeats(table: Table, path: Path, parts: list[_JoinedFile], columns: list[str]) -> Path:
    """Rows with one key lie together. They must agree, and then the first stands for all."""
    values = f"row(0{''.join(f', {(cell if parts[0].table.dialect else quoted)(name)}' for name in columns)})"
    earlier = ", ".join(f"lag({name}) OVER () AS {name}_before" for name in ("__n", "__part", "__row"))
    rows = f"SELECT *, {earlier}, {values} IS DISTINCT FROM lag({values}) OVER () AS __differs FROM {_scan(path)}"
    first = f"SELECT __key, __part, __row, __part_before, __row_before FROM ({rows})"
    for key, part, row, other_part, other_row in table.connection.sql(
        f"{first} WHERE __n = __n_before AND __differs LIMIT 1"
    ).fetchall():
        raise ValueError(
            f"{parts[part].table.row_name(row)}: repeats the item {key!r:.60} of "
            f"{parts[other_part].table.row_name(other_row)} with other values of {', '.join(columns)}; keep one of them"
        )
    kept = f"SELECT * FROM {_scan(path)} QUALIFY __n IS DISTINCT FROM lag(__n) OVER ()"
    return _write(table, kept, "distinct")[0]


def _side_by_side(table: Table, aligned: _Aligned) -> Table:
    """Makes the view `source` show both tables."""
    columns = ", ".join(map(quoted, aligned.types))
    table.connection.execute("ALTER VIEW source RENAME TO __own")
    table.connection.execute(
        "CREATE VIEW source AS SELECT * FROM __own "
        f"POSITIONAL JOIN (SELECT {columns} FROM {_linked(table, aligned.path)})"
    )
    read_parquet_exactly(table.connection)
    first = aligned.parts[0].table
    second = Table(
        connection=table.connection,
        file=dataclasses.replace(first.file, original=aligned.findings),
        row_name=aligned.row_name,
        types=aligned.types,
        dialect=first.dialect,
    )
    return dataclasses.replace(table, types=table.types | aligned.types, holders=(table, second))


def _write(table: Table, query: str, name: str) -> tuple[Path, int]:
    """Saves a query's rows in the table's temporary folder, the only one that its database may use, and counts them."""
    path = table.file.plain.with_name(name)
    command = f"COPY ({query}) TO {literal(str(path))} (FORMAT parquet, ROW_GROUP_SIZE {_GROUP_ROWS})"
    return path, table.connection.execute(command).fetchall()[0][0]


def _write_columns(table: Table, query: str) -> tuple[Path, int]:
    """As `_write`, from the user's file. DuckDB would keep as much of a text as it may, but Parquet needs its pages."""
    read_parquet_exactly(table.connection)
    with (
        contextlib.nullcontext()
        if table.file.format == "parquet"
        else limited(table.connection, _MEMORY_BYTES)
    ):
        return _write(table, query, "columns")


def _linked(table: Table, path: Path) -> str:
    """As `_scan`, for a file outside that folder."""
    link = table.file.plain.with_name(path.name)
    link.hardlink_to(path)
    return _scan(link)


def _scan(path: Path) -> str:
    return f"read_parquet({literal(str(path))}, hive_partitioning = false)"
