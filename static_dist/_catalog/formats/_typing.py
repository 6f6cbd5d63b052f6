"""Gives a column the type that its values have, or that its field has already; or refuses a value, with its line.

Numbers, dates and lists never pass as text by accident: in text, '100' is below '30', and 'men' is in 'women'.
"""

import dataclasses
import functools
import itertools
import re
from typing import TYPE_CHECKING

from static_dist import _sql
from static_dist._base import RowName
from static_dist._catalog.formats._table import Table
from static_dist._catalog.rows._fields import (
    NO_VALUES,
    STORABLE,
    TEXT,
    TIMES,
    ZONED,
    Field,
    Fields,
    arrow,
    field_values,
)
from static_dist._sql import literal, quoted, utc_time

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_DAY = r"\d{4}[-/]\d\d?[-/]\d\d?"
# Digits that are a code and not a number: with a zero before them, with underscores, or too many for 64 bits.
_IS_CODE = (
    r"regexp_matches(v, '^0\d|^\d+_\d') OR (regexp_full_match(v, '-?\d{19,}') "
    "AND TRY_CAST(v AS BIGINT) IS NULL AND TRY_CAST(v AS UBIGINT) IS NULL)"
)
# What DuckDB would misread in a printed list: NumPy's lack of commas, and Python's None and escapes.
_MISREAD_LIST = r"""[^,\[\s]['"]\s+['"]|^[\[\s]*-?[\d.]+\s+-?\d|(\[|, )None[,\]]|\\[a-zU]"""
_SURELY_A_LIST = r"""\[[\[\s]*['"].*['"][\]\s]*\]|\[[-\d.\s]+(,[-\d.\s]+)+\]"""
NUMBER = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)"

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_ANY_DATE = (
    r"(?i)(\d\d?[/.-]\d\d?[/.-](19|20)\d\d|\d\d?/\d\d?/\d\d|\d\d[.-]\d\d[.-]\d\d|\d{4}[/.-]\d\d?[/.-]\d\d?|"
    rf"([a-z]+,? )?(\d\d?[a-z]*[ ./-]+{_MONTH}|{_MONTH}\.? \d\d?[a-z]*)[ ,./-]+\d\d+)([ T,].*)?"
)
_MISSING = r"(?i)#?n[/.]?a\.?|null|none|nil|unknown|tbd|\\n|[-?.\x{2013}\x{2014}]+"
_FORMATTED_NUMBER = (
    r"(?i)[-(\x{2212}]?(\p{Sc}|usd|eur)?\p{Z}?-?\d([\d.,']|\p{Z}\d{3})*\p{Z}?(\p{Sc}|%|usd|eur)?[-)]?"
    r"|[\x{ff0c}-\x{ff19}]+"  # in full width
)
_THOUSANDS = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})")
_TIMES_OF_DAY = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_PLAIN_DAYS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d")
_NAMED_MONTHS = ("%b %d, %Y", "%b %d %Y", "%b. %d, %Y", "%d %b %Y", "%d-%b-%y", "%d-%b-%Y", "%A, %b %d, %Y")
_UNSTORABLE = re.compile(r"(STRUCT|MAP|UNION|BLOB|INTERVAL|TIME\b).*")


def select_column(table: Table, field: Field, column: str, whole_file: bool = True) -> tuple[str, str]:
    """SQL for a field's values, and their type; "" if the file declares it."""
    table = table.holder(column)
    find = functools.partial(_select_column, table, field, column)
    return (
        table.file.original.remember((field, column, *table.declared.items()), find) if whole_file else find()
    )


def _select_column(table: Table, field: Field, column: str) -> tuple[str, str]:
    declared = table.declared[column]
    if declared == "JSON[]":  # its lists are all empty, or mix numbers and text
        has_entries = _has_value(table, f"flatten([{quoted(column)}])[1]", "true")
        kind = field.type or f"{TEXT if has_entries else NO_VALUES}[]"
        return f"list_transform({quoted(column)}, lambda entry: entry ->> '$')", kind
    if declared != TEXT:
        is_typed = table.file.format == "parquet" or _has_value(table, quoted(column), "true")
        return quoted(column), field.type or ("" if is_typed else NO_VALUES)
    if field.type and field.type != TEXT:
        _check_values(table, column, field)
    kind = field.type or _type_of_text(table, column)
    if kind in ("BIGINT", "UBIGINT", "FLOAT", "DOUBLE"):
        refuse_thousands(table, column)
    if kind == TEXT and table.dialect is None:
        return quoted(column), kind
    return _cast(cell(column), kind), kind


def _type_of_text(table: Table, column: str) -> str:
    value = cell(column)
    if not _has_value(table, value, "true"):
        return TEXT if table.file.format == "parquet" else NO_VALUES
    kinds = [*TIMES, "BOOLEAN"]
    if not _has_value(table, value, _IS_CODE):
        kinds += ["BIGINT", "UBIGINT", "DOUBLE"]
    depth = max(
        (len(text) - len(text.lstrip("[")) for text in map(str.strip, table.sample[column])), default=0
    )
    if depth or not table.sample[column]:
        entries = (NO_VALUES, *TIMES, "BOOLEAN", "BIGINT", "DOUBLE", TEXT)
        kinds += [entry + "[]" * max(1, depth) for entry in entries]
    for kind in kinds:
        if not _has_value(table, value, f"NOT ({_fits('v', kind, strictly=True)})"):
            if kind.endswith("[]"):
                _refuse_misread_lists(table, column)
            return kind
    if _has_value(table, value, f"regexp_full_match(v, {literal(_SURELY_A_LIST)})"):
        cause = f'is not a list, as other cells are. Write it as one, like ["a"]{advice(column, {})}'
        refuse_first(table, column, f"NOT ({_fits('v', TEXT + '[]' * max(1, depth))})", cause)
    if _has_value(table, value, r"strlen(v) < 64 AND regexp_matches(v, '\d')"):
        refuse_near_misses(table, column, may_be_numbers="DOUBLE" in kinds)
    return TEXT


def _check_values(table: Table, column: str, field: Field) -> None:
    cause = f"does not fit the field {field.name}, which is {field.type}"
    if field.type in TIMES:
        cause += ", written as 2026-04-01" + ("" if field.type == "DATE" else " 12:30:00")
    cause += ". Mend it or leave it empty; to change a field's type, build the index again"
    refuse_first(table, column, f"NOT ({_fits('v', field.type)})", cause)
    if field.type.endswith("[]"):
        _refuse_misread_lists(table, column)


def _refuse_misread_lists(table: Table, column: str) -> None:
    cause = (
        'is a list that cannot be read safely; write lists as JSON, like ["a", "b"], or save them as Parquet'
    )
    test = f"regexp_matches(v, {literal(_MISREAD_LIST)}) AND NOT json_valid(v)"
    refuse_first(table, column, test, cause)


def _has_value(table: Table, value: str, test: str) -> bool:
    """Whether some `value` that is not NULL passes the `test` of `v`. It reads no further than the first."""
    query = f"SELECT 1 FROM (SELECT {value} AS v FROM source) WHERE v IS NOT NULL AND ({test}) LIMIT 1"
    return bool(table.connection.sql(query).fetchall())


def _fits(text: str, kind: str, strictly: bool = False) -> str:
    """SQL that says whether `_cast` keeps the meaning of a text that is not NULL. DuckDB's casts round and guess.

    With `strictly`, how a value is written counts too: 3.0 is no integer, 1 no boolean, and ['1'] no list of numbers.
    """
    if kind.endswith("[]"):
        entry = f"entry{kind.count('[')}"
        each = f"lambda {entry}: {entry} IS NULL OR ({_fits(entry, kind.removesuffix('[]'), strictly)})"
        entries = _entries(text)
        fits = f"{entries} IS NOT NULL AND coalesce(list_bool_and(list_transform({entries}, {each})), true)"
        is_bare = strictly and kind.startswith(("BIGINT", "DOUBLE", "BOOLEAN"))
        return rf"""NOT regexp_matches({text}, '["'']|[\[ ,]0\d') AND {fits}""" if is_bare else fits
    if kind in (TEXT, NO_VALUES):
        return "true" if kind == TEXT else "false"
    if kind in ("FLOAT", "DOUBLE"):
        return f"regexp_full_match({text}, '{NUMBER}')"
    shapes = {
        "BOOLEAN": "(?i)true|false" if strictly else ".*",
        "DATE": _DAY if strictly else rf"{_DAY}([ T]00:00(:00(\.0+)?)?)?",
        "TIMESTAMP": rf"{_DAY}([ T]\d[\d:.]*)?" if strictly else rf"{_DAY}([ T]\d.*)?",
        ZONED: rf"{_DAY}([ T]\d.*)?",
    }
    shape = shapes.get(kind, r"[-+]?\d+" if strictly else r"[-+]?\d+(\.0*)?")
    return f"regexp_full_match({text}, '{shape}') AND {_cast(text, kind)} IS NOT NULL"


def _cast(text: str, kind: str) -> str:
    if kind.endswith("[]"):
        entry = f"entry{kind.count('[')}"
        return f"list_transform({_entries(text)}, lambda {entry}: {_cast(entry, kind.removesuffix('[]'))})"
    if kind in ("TIMESTAMP", ZONED):  # the plain cast is quicker, and right for a time without a zone
        is_plain = rf"regexp_full_match({text}, '{_DAY}([ T][\d:.]*)?')"
        return f"if({is_plain}, TRY_CAST({text} AS TIMESTAMP), {utc_time(text)})"
    return text if kind in (TEXT, NO_VALUES) else f"TRY_CAST({text} AS {kind})"


def _entries(text: str) -> str:
    """The entries of a list that is written as JSON, or as Python or DuckDB print one. NULL for other text."""
    from_json = f"json_extract_string({text}, '$[*]')"
    printed = f"TRY_CAST({text} AS VARCHAR[])"
    return f"CASE WHEN starts_with({text}, '[') THEN if(json_valid({text}), {from_json}, {printed}) END"


class UnreadableError(ValueError):
    """A cell is not what its column holds."""


def cell(column: str) -> str:
    """SQL for a column of text without the spaces around it, and with NULL for a blank."""
    return f"nullif(trim({quoted(column)}), '')"


def refuse_first(table: Table, column: str, test: str, cause: str) -> None:
    """`test` is SQL over the cell, `v`."""
    numbered = f"SELECT {cell(column)} AS v, row_number() OVER () - 1 AS n FROM source"
    query = f"SELECT n, v FROM ({numbered}) WHERE v IS NOT NULL AND {test} ORDER BY n LIMIT 1"
    for row, value in table.connection.sql(query).fetchall():
        raise UnreadableError(f"{table.row_name(row)}: {value!r:.60} in the column {column} {cause}")


def refuse_near_misses(table: Table, column: str, may_be_numbers: bool) -> None:
    """Refuses a column of dates or numbers, some of which cannot be read."""
    patterns = (_ANY_DATE, f"{NUMBER}|{_FORMATTED_NUMBER}", _MISSING)
    counts = ", ".join(f"count(v) FILTER (regexp_full_match(v, {literal(each)}))" for each in patterns)
    query = f"SELECT count(v), {counts} FROM (SELECT {cell(column)} AS v FROM source)"
    [(filled, dates, numbers, missing)] = table.connection.sql(query).fetchall()
    if dates and 2 * dates > filled - missing:
        refuse_as_dates(table, column)
    if may_be_numbers and numbers and 2 * numbers > filled - missing:
        refuse_as_numbers(table, column)


def refuse_as_numbers(table: Table, column: str) -> None:
    test = f"NOT regexp_full_match(v, '{NUMBER}')"
    values = _examples(table, column, test)
    name = _sql.plain_name(column)
    signed = name
    if any(re.search(r"^[(\u2212]|\d-$", value) for value in values):
        signed = rf"regexp_replace({name}, '^[(\x{{2212}}](.*?)\)?\z|^(.*)-\z', '-\1\2')"

    def without(mark: str) -> str:
        return rf"regexp_replace({signed}, '(?i)[\p{{Sc}}\p{{Z}}%{mark}]|usd|eur', '', 'g')"

    plain = f"TRY_CAST({name} AS DOUBLE)"
    ways = {}
    if not any(re.search(r"\d,(\d\d?(?!\d)|\d{4})|\.\d+[,.]\d", value) for value in values):
        ways["with a decimal point"] = f"TRY_CAST({without(',')} AS DOUBLE)"
    has_marks = any(re.search(r"\d[.,]\d", value) for value in values)
    if has_marks and not any(re.search(r"\d\.(\d\d?(?!\d)|\d{4})|,\d+[,.]\d", value) for value in values):
        ways["with a decimal comma"] = f"TRY_CAST(replace({without('.')}, ',', '.') AS DOUBLE)"
    read_plainly = _count_read(table, column, values, plain)
    ways = {way: sql for way, sql in ways.items() if _count_read(table, column, values, sql) > read_plainly}
    if read_plainly and not ways:
        ways["to count such values as missing"] = plain
    refuse_first(table, column, test, f"is not a number. Mend it or leave it empty{advice(column, ways)}")


def refuse_as_dates(table: Table, column: str) -> None:
    test = f"{_sql.utc_time('v')} IS NULL"
    values = _examples(table, column, test)
    named = [*_NAMED_MONTHS, *(each.replace("%b", "%B") for each in _NAMED_MONTHS)]
    found = {}
    for way, order in (("with the day first", "%d/%m/"), ("with the month first", "%m/%d/")):
        numeric = [order.replace("/", mark) + year for mark in "/.-" for year in ("%y", "%Y")]
        formats = [
            "".join(parts) for parts in itertools.product([*numeric, *named, *_PLAIN_DAYS], _TIMES_OF_DAY)
        ]
        read = ", ".join(f"list(v) FILTER (year(try_strptime(v, '{each}')) > 999)" for each in formats)
        [fitting] = table.connection.execute(
            f"SELECT {read} FROM unnest(?::VARCHAR[]) AS _(v)", [values]
        ).fetchall()
        used = {each: fits for each, fits in zip(formats, fitting, strict=True) if fits}
        expression = f"try_strptime({_sql.plain_name(column)}, {list(used)})" + "::DATE" * (
            ":" not in str([*used])
        )
        found[way] = (len({value for fits in used.values() for value in fits}), expression)
    most = max(count for count, _ in found.values())
    ways = {way: expression for way, (count, expression) in found.items() if count == most > 0}
    if len(set(ways.values())) == 1:
        ways = {"to read them as they are": ways.popitem()[1]}
    cause = f"is not a date such as 2026-04-01. Write the dates in that way{advice(column, ways)}"
    refuse_first(table, column, test, cause)


def refuse_thousands(table: Table, column: str) -> None:
    """Refuses a CSV file's column of numbers, if its points may stand between thousands."""
    if table.dialect is None:
        return
    values = [value.strip() for value in table.sample[column]]
    pointed = [value for value in values if "." in value]
    if not 0 < len(pointed) < len(values) or not all(map(_THOUSANDS.fullmatch, values)):
        return
    # A program that writes 3 for 3.0 does not write 1.500 for 1.5. Semicolons go with decimal commas.
    if table.dialect.delimiter == ";" or any(value.endswith("0") for value in pointed):
        name = _sql.plain_name(column)
        ways = {
            "to drop them": f"CAST(replace({name}, '.', '') AS BIGINT)",
            "if they are decimal points": f"CAST({name} AS DOUBLE)",
        }
        cause = f"may have a point between thousands. Remove such points{advice(column, ways)}"
        refuse_first(table, column, "contains(v, '.')", cause)


def advice(column: str, ways: dict[str, str]) -> str:
    """For each way to read the column, and for keeping it as text, a flag that can be pasted into a shell."""
    ways = ways | {"to keep it as text": f"CAST({_sql.plain_name(column)} AS VARCHAR)"}
    flags = {way: re.sub(r'["$`]', r"\\\g<0>", f"{column}={expression}") for way, expression in ways.items()}
    return "".join(f'; or, {way}, give --field="{flag}"' for way, flag in flags.items())


def _count_read(table: Table, column: str, values: list[str], expression: str) -> int:
    query = f"SELECT count({expression}) FROM unnest(?::VARCHAR[]) AS _({quoted(column)})"
    return table.connection.execute(query, [values]).fetchall()[0][0]


def _examples(table: Table, column: str, test: str) -> list[str]:
    """The first values, and the first that pass `test`."""
    query = f"SELECT left(v, 99) FROM (SELECT {cell(column)} AS v FROM source) WHERE v IS NOT NULL AND {test}"
    failing = [value for (value,) in table.connection.sql(f"{query} LIMIT 2000").fetchall()]
    return sorted({*failing, *(value.strip()[:99] for value in table.sample[column])})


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
                    f"{table.holder(column).path}: the column {column} is {declared:.80}, but a field holds "
                    f"{STORABLE}. Make the field from a part of it, or convert it, with an expression "
                    "(--field=NAME=EXPRESSION)"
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
        hint += "; if they are in another table, name that with fields_from" * (not table.joined_columns)
        raise ValueError(
            f"{table.path} has no column for the field {field.name!r}; its columns are {table.listed_columns}"
            + (hint if field.type else "")
        )
    return column
