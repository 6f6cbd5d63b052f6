"""Gives a column the type that its values have, or that its field has already; or refuses a value, with its line.

A request's condition cannot mend a column, as a build's can. So numbers and dates never pass as text by accident.
"""

import re

from static_dist._catalog.formats import _conditions
from static_dist._catalog.formats._table import Table, literal, quoted
from static_dist._catalog.rows._fields import NO_VALUES, STORABLE, TEXT, TIMES, ZONED, Field

_NUMBER = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)"
_DAY = r"\d{4}[-/]\d\d?[-/]\d\d?"
_OFFSET = r":\d\d(\.\d+)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)$"
# Digits that are a code and not a number: with a zero before them, with underscores, or too many for 64 bits.
_IS_CODE = (
    r"regexp_matches(v, '^0\d|^\d+_\d') OR (regexp_full_match(v, '-?\d{19,}') "
    "AND TRY_CAST(v AS BIGINT) IS NULL AND TRY_CAST(v AS UBIGINT) IS NULL)"
)
# What DuckDB would misread in a printed list: NumPy's lack of commas, and Python's None and escapes.
_MISREAD_LIST = r"""[^,\[\s]['"]\s+['"]|^[\[\s]*-?[\d.]+\s+-?\d|(\[|, )None[,\]]|\\[a-zU]"""
_UNSTORABLE = re.compile(r"(STRUCT|MAP|UNION|BLOB|INTERVAL|TIME\b).*")


def select_column(table: Table, field: Field, column: str) -> tuple[str, str]:
    """SQL for a field's values, and their type; "" if the file declares it."""
    declared = str(table.connection.view("source").select(quoted(column)).types[0])
    if _UNSTORABLE.fullmatch(declared):
        raise ValueError(
            f"{table.path}: the column {column} is {declared:.80}, but a field holds {STORABLE}. "
            "Make the field from a part of it, or convert it, with an expression (--field=NAME=EXPRESSION)"
        )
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
        cure = _advice(column, f"CAST({quoted(column)} AS DOUBLE)")
        _conditions.refuse_thousands(table, column, f"if they are decimal points, {cure}")
    if kind == TEXT and table.dialect is None:
        return quoted(column), kind
    return _cast(_conditions.cell(column), kind), kind


def _type_of_text(table: Table, column: str) -> str:
    """Text in Parquet can only turn out to be dates, and text in JSON dates or numbers, as databases export them."""
    value = _conditions.cell(column)
    if not _has_value(table, value, "true"):
        return TEXT if table.file.format == "parquet" else NO_VALUES
    untyped = table.dialect is not None or table.types[column] == "JSON"
    kinds = list(TIMES)
    if untyped:
        kinds.append("BOOLEAN")
    if table.file.format != "parquet" and not _has_value(table, value, _IS_CODE):
        kinds += ["BIGINT", "UBIGINT", "DOUBLE"]
    depth = max(
        (len(text) - len(text.lstrip("[")) for text in map(str.strip, table.sample[column])), default=0
    )
    if untyped and depth:
        kinds += [entry + "[]" * depth for entry in (NO_VALUES, "BIGINT", "DOUBLE", TEXT)]
    for kind in kinds:
        if not _has_value(table, value, f"NOT ({_is_written_as('v', kind)})"):
            if kind.endswith("[]"):
                _refuse_misread_lists(table, column)
            return kind
    _refuse_near_misses(table, column, may_be_numbers="DOUBLE" in kinds)
    return TEXT


def _refuse_near_misses(table: Table, column: str, may_be_numbers: bool) -> None:
    """Refuses a column of dates or numbers, some of which cannot be read."""
    if not _has_value(table, quoted(column), r"strlen(v) < 64 AND regexp_matches(v, '\d')"):
        return
    counts = _conditions.count_values(table, column)
    as_text = f"To keep it as text, write CAST({quoted(column)} AS VARCHAR)"
    if 2 * (counts.iso_dates + counts.other_dates) > counts.filled:
        cure = _advice(column, f"try_strptime({quoted(column)}, '%d/%m/%Y')")
        cause = f"is not a date such as 2026-04-01. Write the dates in that way, or give their format: {cure}"
        _conditions.refuse_first(table, column, f"NOT ({_fits('v', ZONED)})", f"{cause}. {as_text}")
    mostly_numbers = 2 * counts.numbers > counts.filled or counts.meant_as_numbers == counts.filled
    if may_be_numbers and mostly_numbers:
        cure = _advice(column, f"TRY_CAST({quoted(column)} AS DOUBLE)")
        cause = f"is not a number. Mend it or leave it empty; or, to count such values as missing, {cure}"
        _conditions.refuse_first(table, column, f"NOT ({_fits('v', 'DOUBLE')})", f"{cause}. {as_text}")


def _check_values(table: Table, column: str, field: Field) -> None:
    cause = f"does not fit the field {field.name}, which is {field.type}"
    if field.type in TIMES:
        cause += ", written as 2026-04-01" + ("" if field.type == "DATE" else " 12:30:00")
    cause += ". Mend it or leave it empty; to change a field's type, build the index again"
    _conditions.refuse_first(table, column, f"NOT ({_fits('v', field.type)})", cause)
    if field.type.endswith("[]"):
        _refuse_misread_lists(table, column)


def _refuse_misread_lists(table: Table, column: str) -> None:
    cause = (
        'is a list that cannot be read safely; write lists as JSON, like ["a", "b"], or save them as Parquet'
    )
    test = f"regexp_matches(v, {literal(_MISREAD_LIST)}) AND NOT json_valid(v)"
    _conditions.refuse_first(table, column, test, cause)


def _advice(column: str, expression: str) -> str:
    return f"make the field from an expression (--field={column}=EXPRESSION), such as {expression}"


def _has_value(table: Table, value: str, test: str) -> bool:
    """Whether some `value` that is not NULL passes the `test` of `v`. It reads no further than the first."""
    query = f"SELECT 1 FROM (SELECT {value} AS v FROM source) WHERE v IS NOT NULL AND ({test}) LIMIT 1"
    return bool(table.connection.sql(query).fetchall())


def _is_written_as(text: str, kind: str) -> str:
    """As `_fits`, but how a value is written counts too: 3.0 is no integer, and 1 no boolean."""
    written = "true"
    if kind.startswith(("BIGINT", "UBIGINT")):
        written = f"NOT regexp_matches({text}, '[.eE]')"
    if kind.endswith("[]") and not kind.startswith(TEXT):
        written += rf""" AND NOT regexp_matches({text}, '["'']|[\[ ,]0\d')"""
    if kind == "BOOLEAN":
        written = f"lower({text}) IN ('true', 'false')"
    if kind == "DATE":
        written = f"regexp_full_match({text}, '{_DAY}')"
    if kind == "TIMESTAMP":
        written = f"NOT regexp_matches({text}, '{_OFFSET}')"
    return f"{written} AND {_fits(text, kind)}"


def _fits(text: str, kind: str) -> str:
    """SQL that says whether `_cast` keeps the meaning of a text that is not NULL. DuckDB's casts round and guess."""
    if kind.endswith("[]"):
        entry = f"entry{kind.count('[')}"
        each = f"lambda {entry}: {entry} IS NULL OR ({_fits(entry, kind.removesuffix('[]'))})"
        entries = _entries(text)
        return f"{entries} IS NOT NULL AND coalesce(list_bool_and(list_transform({entries}, {each})), true)"
    if kind in (TEXT, NO_VALUES):
        return "true" if kind == TEXT else "false"
    readable = f"{_cast(text, kind)} IS NOT NULL"
    if kind in ("BIGINT", "UBIGINT"):
        return rf"regexp_full_match({text}, '[-+]?\d+(\.0*)?') AND {readable}"
    if kind in ("FLOAT", "DOUBLE"):
        return f"regexp_full_match({text}, '{_NUMBER}')"
    if kind in TIMES:
        time = r"([ T]00:00(:00(\.0+)?)?)?" if kind == "DATE" else r"([ T]\d.*)?"
        return f"regexp_full_match({text}, '{_DAY}{time}') AND {readable}"
    return readable


def _cast(text: str, kind: str) -> str:
    if kind.endswith("[]"):
        entry = f"entry{kind.count('[')}"
        return f"list_transform({_entries(text)}, lambda {entry}: {_cast(entry, kind.removesuffix('[]'))})"
    if kind in ("TIMESTAMP", ZONED):  # a time without an offset is in UTC, wherever the build runs
        with_offset = f"make_timestamp(epoch_us(TRY_CAST({text} AS TIMESTAMPTZ)))"
        return f"if(regexp_matches({text}, '{_OFFSET}'), {with_offset}, TRY_CAST({text} AS TIMESTAMP))"
    return text if kind in (TEXT, NO_VALUES) else f"TRY_CAST({text} AS {kind})"


def _entries(text: str) -> str:
    """The entries of a list that is written as JSON, or as Python or DuckDB print one. NULL for other text."""
    from_json = f"json_extract_string({text}, '$[*]')"
    printed = f"TRY_CAST({text} AS VARCHAR[])"
    return f"CASE WHEN starts_with({text}, '[') THEN if(json_valid({text}), {from_json}, {printed}) END"
