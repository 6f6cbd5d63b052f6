"""Opens one table in DuckDB."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from static_dist import _sql
from static_dist._base import RowName, optional
from static_dist._catalog.formats import _csv
from static_dist._catalog.formats._files import OpenFile
from static_dist._catalog.formats._options import FileLayout, ReadOptions
from static_dist._sql import quoted

if TYPE_CHECKING:
    import duckdb
    import pyarrow  # type: ignore[import-untyped]

TableFormat = Literal["parquet", "csv", "json", "jsonl"]
Sample = dict[str, list[str]]  # the first values of each column, as text, without the missing ones

_MEMORY_BYTES = 400 * 10**6  # DuckDB needs this much only to sort rows, or for very large pages of Parquet
_SAMPLE_ROWS = 2000
_SAMPLE_CHARACTERS = 2**15
_READ_AS_TEXT = re.compile("(DATE|TIME|UUID).*|JSON|HUGEINT")  # in JSON, whatever DuckDB guesses
_HINTS = {
    "Out of Memory": "If this is Parquet, save it with smaller row groups.",
    "parsing dialect": "Is a quote left open?",
    "Expected Number of Columns": "If IDs vary in length, put them in one column, and set end_token (--end_token).",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The view `source` of the connection has each column as it is written."""

    connection: "duckdb.DuckDBPyConnection"
    file: OpenFile
    row_name: RowName
    types: dict[str, str]  # as the file declares them, or as DuckDB guesses them from text
    dialect: _csv.Dialect | None = None

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def has_header(self) -> bool:
        """Whether the file itself names its columns."""
        return self.dialect is None or self.dialect.header

    @property
    def listed_columns(self) -> str:
        return f"{', '.join(self.types):.400}"

    def find(self, name: str) -> str | None:
        """The column of this name, in any case of letters."""
        return next((column for column in self.types if column.casefold() == name.strip().casefold()), None)

    def column(self, name: str) -> str:
        """As `find`, for a name that the caller gave."""
        if (column := self.find(name)) is None:
            raise ValueError(f"{self.path} has no column {name!r}; its columns are {self.listed_columns}")
        return column

    def shares_names(self, other: FileLayout) -> bool:
        """Whether a name means here what it meant in another file. Without a header, it is only a position."""
        return self.has_header or other.columns == tuple(self.types)

    @functools.cached_property
    def declared(self) -> dict[str, str]:
        """The types in `source`, where text is still text."""
        return _types(self.connection.view("source"))

    @functools.cached_property
    def sample(self) -> Sample:
        # A page of Parquet may take 100 MB, so its columns are read one at a time.
        groups = [[name] for name in self.types] if self.file.format == "parquet" else [list(self.types)]
        sample: Sample = {}
        for names in groups:
            values = ", ".join(
                f"left(CAST({quoted(name)} AS VARCHAR), {_SAMPLE_CHARACTERS})" for name in names
            )
            rows = self.connection.sql(f"SELECT {values} FROM source LIMIT {_SAMPLE_ROWS}").fetchall()
            sample |= {name: [row[n] for row in rows if row[n] is not None] for n, name in enumerate(names)}
        return sample


@contextlib.contextmanager
def open_table(file: OpenFile, kind: TableFormat, options: ReadOptions) -> Iterator[Table]:
    with _connect(file) as connection:
        name: RowName = functools.partial(_row_number, file.path)
        dialect = None
        if kind == "parquet":
            connection.execute("SET threads = 1")  # each thread, and each read ahead, holds pages of its own
            connection.execute("SET disable_parquet_prefetching = true")
            # A file's least and greatest values leave NaN out, so DuckDB would conclude that there is none.
            connection.execute("SET disabled_optimizers = 'statistics_propagation'")
            relation = connection.read_parquet(str(file.plain), hive_partitioning=False)
            types = _types(relation)
        elif kind == "csv":
            question = ("dialect", options.header, options.skip_lines, options.id_columns, options.stored)
            dialect = file.original.remember(question, lambda: _find_dialect(connection, file, options))
            relation = _read_csv(connection, file, dialect)
            types = dialect.types
        else:
            relation, types = _read_json(connection, file, file.plain, options, by_line=kind == "jsonl")
        if kind in ("csv", "jsonl"):
            name = functools.partial(_csv.line_of_row, file.original, dialect)
        relation.create_view("source")
        yield Table(connection=connection, file=file, row_name=name, types=types, dialect=dialect)


@contextlib.contextmanager
def open_records(file: OpenFile, name: RowName, options: ReadOptions) -> Iterator[Table]:
    """The JSON Lines that were written to the file's copy."""
    with _connect(file) as connection:
        relation, types = _read_json(connection, file, file.copy, options, by_line=True)
        relation.create_view("source")
        yield Table(connection=connection, file=file, row_name=name, types=types)


@contextlib.contextmanager
def open_arrow(file: OpenFile, columns: "pyarrow.Table", name: RowName) -> Iterator[Table]:
    """Rows that have been read from the file already."""
    with _connect(file) as connection:
        relation = connection.from_arrow(columns)
        relation.create_view("source")
        yield Table(connection=connection, file=file, row_name=name, types=_types(relation))


@contextlib.contextmanager
def _connect(file: OpenFile) -> Iterator["duckdb.DuckDBPyConnection"]:
    """A database that can read only the catalog, whatever a condition says. Its errors become one line."""
    library = optional("duckdb", "tables")
    files = list(map(str, [file.plain, file.copy, file.path.resolve()]))
    folder = str(file.plain.parent)
    with _sql.connect(
        files, memory_limit=f"{_MEMORY_BYTES}B", threads=2, temp_directory=folder
    ) as connection:
        try:
            yield connection
        except (library.Error, OSError) as error:  # Arrow reports DuckDB's errors as OSError
            cause = re.split(r"\n\n|\nPossible|\nThe search space", str(error))[0]
            cause = cause.replace(str(file.plain), str(file.path)).replace(str(file.copy), str(file.path))
            hints = [hint for sign, hint in _HINTS.items() if sign in cause]
            raise ValueError(" ".join([f"{file.path}: {' '.join(cause.split()):.400}", *hints])) from None


def _find_dialect(
    connection: "duckdb.DuckDBPyConnection", file: OpenFile, options: ReadOptions
) -> _csv.Dialect:
    """While it guesses, DuckDB keeps as much of the file as it may. What it needs grows only with the columns."""
    with file.plain.open("rb") as lines:
        widest = max(len(re.findall(rb"[,;|\t]", lines.readline(2**20))) for _ in range(20))
    connection.execute(f"SET memory_limit = '{min(_MEMORY_BYTES, 2**26 + widest * 2**18)}B'")
    dialect = _csv.find_dialect(connection, file, options)
    connection.execute(f"SET memory_limit = '{_MEMORY_BYTES}B'")
    return dialect


def _read_csv(
    connection: "duckdb.DuckDBPyConnection", file: OpenFile, dialect: _csv.Dialect
) -> "duckdb.DuckDBPyRelation":
    if dialect.tidied and not file.copy.exists():
        _csv.write_tidy_copy(file)
    return connection.read_csv(
        str(file.copy if dialect.tidied else file.plain),
        auto_detect=False,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        escapechar=dialect.escape,
        skiprows=dialect.skip,
        header=dialect.header,
        columns=dict.fromkeys(dialect.types, "VARCHAR"),
        buffer_size=_csv.BUFFER_BYTES,
        hive_partitioning=False,
    )


def _read_json(
    connection: "duckdb.DuckDBPyConnection", file: OpenFile, path: Path, options: ReadOptions, by_line: bool
) -> tuple["duckdb.DuckDBPyRelation", dict[str, str]]:
    """The rows, in which strings stay strings, and the types that DuckDB guesses from all of them."""
    layout: Literal["newline_delimited", "array"] = "newline_delimited" if by_line else "array"
    read = functools.partial(connection.read_json, str(path), format=layout, hive_partitioning=False)
    try:
        types = file.original.remember(
            "types", lambda: _types(read(sample_size=-1, map_inference_threshold=-1))
        )
    except optional("duckdb", "tables").InvalidInputException:
        if by_line and path == file.plain:
            _refuse_malformed_line(file)
        raise
    if list(types) == ["json"]:  # that is DuckDB's name for values that are not objects
        return read(sample_size=-1, map_inference_threshold=-1), types
    stored = {field.name.casefold(): field.type for field in (*options.stored_fields, *options.fields)}
    columns = {}
    for name, kind in types.items():
        as_text = re.sub(r"^(\w*INT|DOUBLE|BOOLEAN)", "VARCHAR", kind)  # as a field of text takes them
        plain = as_text if stored.get(name.casefold()) == as_text else kind
        columns[name] = "VARCHAR" if _READ_AS_TEXT.fullmatch(kind) else plain
    return read(columns=columns), types


def _refuse_malformed_line(file: OpenFile) -> None:
    """DuckDB's own line numbers leave out empty lines."""
    with file.plain.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                json.dumps(json.loads(line.strip() or "{}"), ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise ValueError(
                    f"{file.path}, line {number}: is not valid Unicode: it has a lone surrogate"
                ) from None
            except ValueError as error:
                cause = getattr(error, "msg", error)
                raise ValueError(f"{file.path}, line {number}: not valid JSON: {cause}") from None


def _types(relation: "duckdb.DuckDBPyRelation") -> dict[str, str]:
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def _row_number(path: Path, row: int) -> str:
    return f"{path}, row {row}"
