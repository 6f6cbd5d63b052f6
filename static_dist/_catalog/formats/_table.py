"""Opens one table in DuckDB, and finds the line that a row came from."""

import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from static_dist._catalog._options import Options, table_library
from static_dist._catalog.formats import _id_text

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "memory_limit": "400MB",
    "threads": 2,
}
_SAMPLE_ROWS = 2000
_GUESSED_FROM_TEXT = re.compile("DATE|TIME.*|UUID|JSON")
_HOLDS_AN_ID = re.compile(r"\d[\s,;|_-]+\d+[\s,;|_-]+\d|\d\|?>|\d[,;\t]\d")


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    skip: int
    header: bool
    types: dict[str, str]


@dataclasses.dataclass
class Table:
    """The view `source` has each column as it is written. Rules see it as the type in `types`."""

    connection: Any
    plain: Path
    path: Path
    kind: str
    types: dict[str, str]
    dialect: Dialect | None = None

    @property
    def named(self) -> bool:
        """Whether the file itself names its columns."""
        return self.dialect is None or self.dialect.header

    def sample(self) -> dict[str, list[str]]:
        """The first values of each column, as text."""
        rows = self.connection.sql(
            f"SELECT CAST(COLUMNS(*) AS VARCHAR) FROM source LIMIT {_SAMPLE_ROWS}"
        ).fetchall()
        return {name: [row[n] for row in rows if row[n] is not None] for n, name in enumerate(self.types)}

    def place(self, row: int) -> str:
        if self.kind not in ("csv", "jsonl"):
            return f"{self.path}, row {row}"
        with self.plain.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = (
                _record_lines(file, self.dialect)
                if self.dialect
                else (n for n, line in enumerate(file, 1) if line.strip())
            )
            return f"{self.path}, line {next(itertools.islice(lines, row, None))}"


def _record_lines(file: Iterator[str], dialect: Dialect) -> Iterator[int]:
    """DuckDB numbers rows, not lines: it passes over empty lines, and a quoted value may span several."""
    escape = dialect.escape if dialect.escape not in ("", dialect.quote) else None
    lines = itertools.islice(file, dialect.skip, None)
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote or '"',
        escapechar=escape,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
    )
    records = (dialect.skip + reader.line_num for record in reader if record or len(dialect.types) == 1)
    return itertools.islice(records, dialect.header, None)


@contextlib.contextmanager
def connect(folder: Path, path: Path) -> Iterator[Any]:
    """A database that can read only the catalog, whatever a rule says. Its errors become one line about `path`."""
    duckdb = table_library("duckdb")
    with duckdb.connect(config=_SETTINGS | {"temp_directory": str(folder)}) as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.execute("SET allowed_paths = ?", [[str(folder / "catalog"), str(path.resolve())]])
        connection.execute("SET enable_external_access = false")
        try:
            yield connection
        except (duckdb.Error, OSError) as error:  # Arrow reports DuckDB's errors as OSError
            cause = re.split(r"\n\n|\nPossible|\nThe search space", str(error))[0].replace(
                str(folder / "catalog"), str(path)
            )
            hint = " Are its line endings mixed, or a quote left open?" * ("parsing dialect" in cause)
            raise ValueError(f"{path}: {' '.join(cause.split()):.400}{hint}") from None


def open_table(connection: Any, plain: Path, path: Path, kind: str, options: Options) -> Table:
    dialect = None
    if kind == "parquet":
        relation = connection.read_parquet(str(plain), hive_partitioning=False)
        types = _types(relation)
    elif kind == "csv":
        stamp = path.stat()
        dialect = _dialect(
            _Keyed((path.resolve(), stamp.st_mtime_ns, stamp.st_size), connection, plain),
            path,
            options.header,
            options.skip_lines,
        )
        types = dialect.types
        relation = connection.read_csv(
            str(plain),
            auto_detect=False,
            delimiter=dialect.delimiter,
            quotechar=dialect.quote,
            escapechar=dialect.escape,
            skiprows=dialect.skip,
            header=dialect.header,
            columns=dict.fromkeys(types, "VARCHAR"),
            hive_partitioning=False,
        )
    else:
        read = functools.partial(
            connection.read_json,
            str(plain),
            format="newline_delimited" if kind == "jsonl" else "array",
            hive_partitioning=False,
        )
        try:
            relation = read(sample_size=-1, map_inference_threshold=-1)
            types = _types(relation)
        except table_library("duckdb").InvalidInputException:
            if kind == "jsonl":
                _refuse_malformed_line(plain, path)
            raise
        if list(types) != ["json"]:  # that is DuckDB's name for lines that are not objects
            relation = read(
                columns={n: "VARCHAR" if _GUESSED_FROM_TEXT.fullmatch(t) else t for n, t in types.items()}
            )
    relation.create_view("source")
    return Table(connection, plain, path, kind, types, dialect)


def _refuse_malformed_line(plain: Path, path: Path) -> None:
    """DuckDB's own line numbers leave out empty lines."""
    with plain.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                json.loads(line.strip() or "{}")
            except ValueError as error:
                raise ValueError(
                    f"{path}, line {number}: not valid JSON: {getattr(error, 'msg', error)}"
                ) from None


def _types(relation: Any) -> dict[str, str]:
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


@dataclasses.dataclass(frozen=True)
class _Keyed:
    """A version of a file, and the means to read it just now."""

    key: tuple[Path, int, int]
    connection: Any = dataclasses.field(compare=False)
    plain: Path = dataclasses.field(compare=False)


@functools.lru_cache(4096)
def _dialect(file: _Keyed, path: Path, header: bool | None, skip: int | None) -> Dialect:
    """DuckDB's reading of the whole file, corrected where it would lose rows. Kept, as a catalog is read twice."""

    def sniff(**given: Any) -> Dialect:
        given = {
            name: value
            for name, value in ({"header": header, "skip": skip} | given).items()
            if value is not None
        }
        settings = "".join(f", {name} = ${name}" for name in given)
        query = "SELECT Delimiter, Quote, Escape, SkipRows, HasHeader, Columns "
        query += f"FROM sniff_csv($file, comment = '', sample_size = -1{settings})"
        *marks, skipped, named, columns = file.connection.execute(
            query, given | {"file": str(file.plain)}
        ).fetchall()[0]
        delimiter, quote, escape = (mark.replace("(empty)", "") for mark in marks)
        return Dialect(
            delimiter, quote, escape, skipped, named, {column["name"]: column["type"] for column in columns}
        )

    found = None
    with contextlib.suppress(table_library("duckdb").InvalidInputException):
        found = sniff()
    # One uneven row defeats the strict guess. With the tolerant one, reading stops at that row and names it.
    tolerant = found is None or len(found.types) == 1
    found = sniff(ignore_errors=True) if found is None or tolerant else found
    if skip is None:
        with file.plain.open(errors="replace") as lines:
            if any(map(_HOLDS_AN_ID.search, itertools.islice(lines, found.skip))):
                raise ValueError(
                    f"{path}, line {found.skip + 1}: has other columns than the lines above it, which may be rows; "
                    f"mend them, or pass skip_lines={found.skip} if they are a title"
                )
    if header is None and found.header and any(len(_id_text.parse(name)) > 1 for name in found.types):
        return sniff(header=False, ignore_errors=tolerant, skip=found.skip)
    return found
