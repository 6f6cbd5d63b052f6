"""How a CSV file is laid out, and on which line each of its rows is."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from static_dist._base import optional
from static_dist._catalog.formats._files import CatalogFile, OpenFile
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.rows import _id_text

if TYPE_CHECKING:
    import duckdb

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


def find_dialect(connection: "duckdb.DuckDBPyConnection", file: OpenFile, options: ReadOptions) -> Dialect:
    """DuckDB's reading of the whole file, corrected where it would lose rows."""
    tidied = False
    tolerant = False
    delimiter = _delimiter_beside_tags(file.head)

    def sniff(header: bool | None = options.header, skip: int | None = options.skip_lines) -> Dialect:
        path = file.copy if tidied else file.plain
        return _sniff(
            connection,
            path,
            {"header": header, "skip": skip, "delim": delimiter, "ignore_errors": tolerant},
            tidied,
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
        _check_skipped(file, found)
    if options.header is None and (header := _known_header(file, found, options)) not in (None, found.header):
        return sniff(header=header, skip=found.skip)
    return found


def _delimiter_beside_tags(head: bytes) -> str | None:
    """DuckDB would take the bars in <|sid_12|> for delimiters. None leaves the choice to it."""
    if b"<|" not in head:
        return None
    first_line = re.sub(rb'<\|[^<>]*>|"[^"]*"', b"", head).partition(b"\n")[0].decode("latin-1")
    found = [mark for mark in "\t;,|" if mark in first_line]
    return "\t" if "\t" in found else max(found, key=first_line.count, default=",")


def _sniff(
    connection: "duckdb.DuckDBPyConnection",
    path: Path,
    settings: dict[str, bool | int | str | None],
    tidied: bool,
) -> Dialect:
    given = {name: value for name, value in settings.items() if value is not None}
    given |= {"buffer_size": BUFFER_BYTES}
    query = (
        "SELECT Delimiter, Quote, Escape, SkipRows, HasHeader, Columns FROM sniff_csv("
        f"$file, comment = '', sample_size = -1, {', '.join(f'{name} = ${name}' for name in given)})"
    )
    *marks, skipped, named, columns = connection.execute(query, given | {"file": str(path)}).fetchall()[0]
    delimiter, quote, escape = (mark.replace("(empty)", "") for mark in marks)
    types = {column["name"]: column["type"] for column in columns}
    return Dialect(
        delimiter=delimiter,
        quote=quote,
        escape=escape,
        skip=skipped,
        header=named,
        types=types,
        tidied=tidied,
    )


def _check_skipped(file: OpenFile, found: Dialect) -> None:
    with file.plain.open(encoding="utf-8", errors="replace") as lines:
        if any(map(_HOLDS_AN_ID.search, itertools.islice(lines, found.skip))):
            raise ValueError(
                f"{file.path}, line {found.skip + 1}: has other columns than the lines above it, which may be rows; "
                f"mend them, or pass skip_lines={found.skip} if they are a title. If IDs vary in length, "
                "put them in one column, and set end_token (--end_token)"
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
    return f"{original.path}, row {row}"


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
