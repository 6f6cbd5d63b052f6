"""Gives a column the type that its values have, or that its field has already; or refuses a value, with its line.

Numbers, dates and lists never pass as text by accident: in text, '100' is below '30', and 'men' is in 'women'.
"""

import functools

from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats.fields import _unreadable
from static_dist._catalog.formats.fields._unreadable import NUMBER, cell, refuse_first
from static_dist._catalog.rows._fields import NO_VALUES, TEXT, TIMES, ZONED, Field
from static_dist._sql import literal, quoted, utc_time

_DAY = r"\d{4}[-/]\d\d?[-/]\d\d?"
# Digits that are a code and not a number: with a zero before them, with underscores, or too many for 64 bits.
_IS_CODE = (
    r"regexp_matches(v, '^0\d|^\d+_\d') OR (regexp_full_match(v, '-?\d{19,}') "
    "AND TRY_CAST(v AS BIGINT) IS NULL AND TRY_CAST(v AS UBIGINT) IS NULL)"
)
# What DuckDB would misread in a printed list: NumPy's lack of commas, and Python's None and escapes.
_MISREAD_LIST = r"""[^,\[\s]['"]\s+['"]|^[\[\s]*-?[\d.]+\s+-?\d|(\[|, )None[,\]]|\\[a-zU]"""
_SURELY_A_LIST = r"""\[[\[\s]*['"].*['"][\]\s]*\]|\[[-\d.\s]+(,[-\d.\s]+)+\]"""


def select_column(table: Table, field: Field, column: str, whole_file: bool = True) -> tuple[str, str]:
    """SQL for a field's values, and their type; "" if the file declares it."""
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
        _unreadable.refuse_thousands(table, column)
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
        cause = (
            f'is not a list, as other cells are. Write it as one, like ["a"]{_unreadable.advice(column, {})}'
        )
        refuse_first(table, column, f"NOT ({_fits('v', TEXT + '[]' * max(1, depth))})", cause)
    if _has_value(table, value, r"strlen(v) < 64 AND regexp_matches(v, '\d')"):
        _unreadable.refuse_near_misses(table, column, may_be_numbers="DOUBLE" in kinds)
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
