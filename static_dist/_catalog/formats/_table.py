"""Opens one table in DuckDB. For a CSV file, that is to find how it is laid out, and on which line each row is."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from static_dist import _sql
from static_dist._base import RowName, optional
from static_dist._catalog.formats._files import CatalogFile, OpenFile
from static_dist._catalog.formats._options import FileLayout, ReadOptions
from static_dist._catalog.rows import _id_text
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
# DuckDB holds several buffers at once, and by default each is 16 times its longest line, of 2 MB.
BUFFER_BYTES = 2**22
_HOLDS_AN_ID = re.compile(r"\d[\s,;|_-]+\d+[\s,;|_-]+\d|\d\|?>|\d[,;\t]\d")
_MADE_UP_NAME = re.compile(r"column\d+")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    skip: int
    header: bool
    types: dict[str, str]
    tidied: bool  # these describe the copy that `write_tidy_copy` makes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The view `source` of the connection has each column as it is written."""

    connection: "duckdb.DuckDBPyConnection"
    file: OpenFile
    row_name: RowName
    types: dict[str, str]  # as the file declares them, or as DuckDB guesses them from text
    dialect: Dialect | None = None
    # With a second table: all of its columns, and the two tables that `source` shows side by side.
    joined_columns: tuple[str, ...] = ()
    holders: tuple["Table", ...] = ()

    def holder(self, column: str) -> "Table":
        """The table that this column comes from, which says how its cells are written and where they are."""
        return next((table for table in self.holders if column in table.types), self)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def has_header(self) -> bool:
        """Whether the file itself names its columns."""
        return self.dialect is None or self.dialect.header

    @property
    def listed_columns(self) -> str:
        return f"{', '.join(dict.fromkeys([*self.types, *self.joined_columns])):.400}"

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
def open_table(
    file: OpenFile, kind: TableFormat, options: ReadOptions, records: RowName | None = None
) -> Iterator[Table]:
    """With `records`, which names them, the rows are the JSON Lines that were written to the file's copy."""
    with _connect(file) as connection:
        name = records or file.original.row_name
        dialect = None
        if kind == "parquet":
            read_parquet_exactly(connection)
            relation = connection.read_parquet(str(file.plain), hive_partitioning=False)
            types = _types(relation)
        elif kind == "csv":
            columns = (options.id_columns, options.content_columns)
            question = ("dialect", options.header, options.skip_lines, columns, options.stored)
            dialect = file.original.remember(question, lambda: _find_dialect(connection, file, options))
            relation = _read_csv(connection, file, dialect)
            types = dialect.types
        else:
            path = file.copy if records else file.plain
            relation, types = _read_json(connection, file, path, options, by_line=kind == "jsonl")
        if kind in ("csv", "jsonl") and not records:
            name = functools.partial(line_of_row, file.original, dialect)
        relation.create_view("source")
        yield Table(connection=connection, file=file, row_name=name, types=types, dialect=dialect)


def read_parquet_exactly(connection: "duckdb.DuckDBPyConnection") -> None:
    """And in little memory."""
    connection.execute("SET threads = 1")  # each thread, and each read ahead, holds pages of its own
    connection.execute("SET disable_parquet_prefetching = true")
    # A file's least and greatest values leave NaN out, so DuckDB would conclude that there is none.
    connection.execute("SET disabled_optimizers = 'statistics_propagation'")


@contextlib.contextmanager
def limited(connection: "duckdb.DuckDBPyConnection", memory_bytes: int) -> Iterator[None]:
    """With less memory than usual."""
    connection.execute(f"SET memory_limit = '{min(_MEMORY_BYTES, memory_bytes)}B'")
    yield
    connection.execute(f"SET memory_limit = '{_MEMORY_BYTES}B'")


@contextlib.contextmanager
def open_rows(file: OpenFile, rows: "pyarrow.Table | None", name: RowName) -> Iterator[Table]:
    """Rows that have been read from the file already. With None, they were written to its copy, as Parquet."""
    with _connect(file) as connection:
        if rows is None:
            read_parquet_exactly(connection)
            relation = connection.read_parquet(str(file.copy), hive_partitioning=False)
        else:
            relation = connection.from_arrow(rows)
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


def _find_dialect(connection: "duckdb.DuckDBPyConnection", file: OpenFile, options: ReadOptions) -> Dialect:
    """While it guesses, DuckDB keeps as much of the file as it may. What it needs grows only with the columns."""
    with file.plain.open("rb") as lines:
        widest = max(len(re.findall(rb"[,;|\t]", lines.readline(2**20))) for _ in range(20))
    with limited(connection, 2**26 + widest * 2**18):
        return _corrected_dialect(connection, file, options)


def _read_csv(
    connection: "duckdb.DuckDBPyConnection", file: OpenFile, dialect: Dialect
) -> "duckdb.DuckDBPyRelation":
    if dialect.tidied and not file.copy.exists():
        write_tidy_copy(file)
    return connection.read_csv(
        str(file.copy if dialect.tidied else file.plain),
        auto_detect=False,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        escapechar=dialect.escape,
        skiprows=dialect.skip,
        header=dialect.header,
        columns=dict.fromkeys(dialect.types, "VARCHAR"),
        buffer_size=BUFFER_BYTES,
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


def is_made_up(column: str) -> bool:
    """Whether this is a name that DuckDB gives to a column that has none."""
    return _MADE_UP_NAME.fullmatch(column) is not None


def write_tidy_copy(file: OpenFile) -> bool:
    """Writes the file with one kind of line ending, and no lines of spaces. Says whether there were such faults."""
    had_spaces = False
    with (
        file.plain.open(encoding="latin-1") as lines,  # which passes every byte through
        file.copy.open("w", encoding="latin-1", newline="\n") as copy,
    ):
        for line in lines:
            tidy = _emptied(line)
            had_spaces |= tidy != line
            copy.write(tidy)
        return had_spaces or isinstance(lines.newlines, tuple)


def _emptied(line: str) -> str:
    return line if line.strip(" \t\n") else "\n"


def _corrected_dialect(
    connection: "duckdb.DuckDBPyConnection", file: OpenFile, options: ReadOptions
) -> Dialect:
    """DuckDB's reading of the whole file, corrected where it would lose rows."""
    tidied = False
    tolerant = False
    if delimiter := _delimiter_of_header(file.head, options.content_columns):
        options = dataclasses.replace(options, header=True)
    delimiter = delimiter or _delimiter_beside_tags(file.head)

    def sniff(header: bool | None = options.header, skip: int | None = options.skip_lines) -> Dialect:
        settings = {"header": header, "skip": skip, "delim": delimiter, "ignore_errors": tolerant}
        given = {name: value for name, value in settings.items() if value is not None}
        given |= {"buffer_size": BUFFER_BYTES}
        query = (
            "SELECT Delimiter, Quote, Escape, SkipRows, HasHeader, Columns FROM sniff_csv("
            f"$file, comment = '', sample_size = -1, {', '.join(f'{name} = ${name}' for name in given)})"
        )
        given["file"] = str(file.copy if tidied else file.plain)
        *marks, skipped, named, columns = connection.execute(query, given).fetchall()[0]
        mark, quote, escape = (mark.replace("(empty)", "") for mark in marks)
        types = {column["name"]: column["type"] for column in columns}
        return Dialect(
            delimiter=mark, quote=quote, escape=escape, skip=skipped, header=named, types=types, tidied=tidied
        )

    def strict_guess() -> Dialect | None:
        with contextlib.suppress(optional("duckdb", "tables").InvalidInputException):
            return sniff()
        return None

    found = strict_guess()
    if found is None or len(found.types) == 1 or found.skip > (options.skip_lines or 0):
        tidied = write_tidy_copy(file)
        found = strict_guess() if tidied else found
    if found is None or len(found.types) == 1:
        # One uneven row defeats the strict guess. With the tolerant one, reading stops at that row and names it.
        tolerant = True
        found = sniff()
    if options.skip_lines is None:
        _check_skipped(file, found, options.is_second)
    if options.header is None and (header := _known_header(file, found, options)) not in (None, found.header):
        return sniff(header=header, skip=found.skip)
    return found


def _delimiter_of_header(head: bytes, names: tuple[str, ...]) -> str | None:
    """If the first line has one of these columns. DuckDB would take the commas in vectors for delimiters."""
    line = head.partition(b"\n")[0].decode(errors="replace").casefold()
    for mark in filter(line.__contains__, "\t;,|"):
        if {cell.strip(' "\r') for cell in line.split(mark)} & set(map(str.casefold, names)):
            return mark
    return None


def _delimiter_beside_tags(head: bytes) -> str | None:
    """DuckDB would take the bars in <|sid_12|> for delimiters. None leaves the choice to it."""
    if b"<|" not in head:
        return None
    first_line = re.sub(rb'<\|[^<>]*>|"[^"]*"', b"", head).partition(b"\n")[0].decode("latin-1")
    found = [mark for mark in "\t;,|" if mark in first_line]
    return "\t" if "\t" in found else max(found, key=first_line.count, default=",")


def _check_skipped(file: OpenFile, found: Dialect, is_second: bool) -> None:
    with file.plain.open(encoding="utf-8", errors="replace") as lines:
        if any(map(_HOLDS_AN_ID.search, itertools.islice(lines, found.skip))):
            advice = (
                f"or pass skip_lines={found.skip} if they are a title. If IDs vary in length, "
                "put them in one column, and set end_token (--end_token)"
            )
            raise ValueError(
                f"{file.path}, line {found.skip + 1}: has other columns than the lines above it, which may be rows; "
                f"mend them, {'or remove them if they are a title' if is_second else advice}"
            )


def _known_header(file: OpenFile, found: Dialect, options: ReadOptions) -> bool | None:
    """Whether the first row is a header, if we know better than DuckDB, which goes by the columns' types."""
    stored = options.stored
    if not found.header:
        with file.plain.open(encoding="utf-8-sig", errors="replace") as lines:
            first = next(itertools.islice(lines, found.skip, None), "")
        cells = tuple(cell.strip(' "\n') for cell in first.split(found.delimiter))
        return True if cells == stored.columns else None
    if any(len(_id_text.parse(name)) > 1 or _id_text.numbered_tags(name) for name in found.types):
        return False
    if any(is_made_up(name) and name not in found.types for name in options.id_columns):
        return False
    had_none = len(stored.columns) == len(found.types) and all(map(is_made_up, stored.columns))
    return False if had_none and options.encoder and set(found.types.values()) == {"VARCHAR"} else None


def line_of_row(original: CatalogFile, dialect: Dialect | None, row: int) -> str:
    """Names a row of a CSV file, or without a dialect, of JSON Lines. It reads the file again to do so."""
    with (
        contextlib.suppress(OSError, csv.Error, StopIteration),  # the error that needs this name matters more
        io.TextIOWrapper(original.open_bytes(), encoding="utf-8-sig", errors="replace") as lines,
    ):
        filled = (number for number, line in enumerate(lines, 1) if line.strip())
        numbers = filled if dialect is None else _record_lines(lines, dialect)
        return f"{original.path}, line {next(itertools.islice(numbers, row, None))}"
    return original.row_name(row)


def _record_lines(lines: Iterable[str], dialect: Dialect) -> Iterator[int]:
    """DuckDB numbers rows, not lines: it passes over empty lines, and a quoted value may span several."""
    reader = csv.reader(
        itertools.islice(map(_emptied, lines) if dialect.tidied else lines, dialect.skip, None),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote or '"',
        escapechar=dialect.escape if dialect.escape not in ("", dialect.quote) else None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
    )
    numbers = (dialect.skip + reader.line_num for record in reader if record or len(dialect.types) == 1)
    return itertools.islice(numbers, dialect.header, None)
