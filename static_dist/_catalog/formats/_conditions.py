"""Gives the columns that a condition uses the types that it means, or refuses the value that has no such type.

SQL compares text letter by letter, so '30/12/2025' comes after '2026-04-01', and '9' after '15'. DuckDB's parser
tells us how a condition uses each column, and one pass over a column of text tells us what it holds.
"""

import collections
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from static_dist._base import optional
from static_dist._catalog.formats._table import Table, connect_without_files, literal, quoted

if TYPE_CHECKING:
    import duckdb

# Conditions see NaN as NULL, so this lets one that asks for NaN still find it.
DEFINE_ISNAN = "CREATE TEMP MACRO isnan(x) AS x IS NULL OR system.main.isnan(x)"

_Node = dict[str, Any]  # of DuckDB's syntax tree

_COMPARES_ROWS = re.compile(r"\bover\s*\(|\bfrom\s+catalog\b", re.IGNORECASE)
_ORDERING = re.compile(r"COMPARE_(LESS|GREATER|BETWEEN|NOT_BETWEEN).*")
_EXTREMES = re.compile(r"min|max|least|greatest|median|quantile.*")
_ARITHMETIC = re.compile(r"[-+*/%^]|//|\*\*|abs|round|floor|ceil|sqrt|ln|log\d*|avg|sum")
_DATE_FUNCTIONS = re.compile(r"year|month|day|week|age|epoch.*|date_?(part|diff|sub|trunc)|strftime")

_YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?"
_PADDED_DAY = r"\d{4}-\d\d-\d\d"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_OTHER_DATE = (
    r"(?i)(\d\d?[/.-]\d\d?[/.-](19|20)\d\d|\d\d?/\d\d?/\d\d|\d\d[.-]\d\d[.-]\d\d|\d{4}\.\d\d?\.\d\d?|"
    rf"([a-z]+,? )?(\d\d?[a-z]*[ ./-]+{_MONTH}|{_MONTH}\.? \d\d?[a-z]*)[ ,./-]+\d\d+)([ T,].*)?"
)
_MISSING = r"#?n[/.]?a\.?|null|none|nil|unknown|tbd|\\n|[-?.\x{2013}\x{2014}]+"
_THOUSANDS = re.compile(r"-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})")
_FORMATTED_NUMBER = r"[-(\x{2212}]?(\p{Sc}|usd|eur)? ?-?\d[\d.,' \x{a0}\x{202f}]*(\p{Sc}|%|usd|eur)?\)?"

# What a value, `v`, can be.
_IS_NUMBER = "TRY_CAST(v AS DOUBLE) IS NOT NULL"
_IS_ISO_DATE = f"(regexp_full_match(v, '{_YEAR_FIRST}') AND TRY_CAST(v AS TIMESTAMPTZ) IS NOT NULL)"
_IS_OTHER_DATE = f"regexp_full_match(v, {literal(_OTHER_DATE)})"
_STANDS_FOR_NUMBER = f"regexp_full_match(v, {literal(f'(?i){_MISSING}|{_FORMATTED_NUMBER}')})"


@dataclasses.dataclass
class _Use:
    """How one condition uses one column."""

    ordered: bool = False  # by <, BETWEEN, ORDER BY or max, for example
    computed: bool = False  # compared with something other than a constant, or given to a function of dates
    in_arithmetic: bool = False
    cast_to_date: bool = False
    with_number: bool = False
    strings: set[str] = dataclasses.field(default_factory=set)  # the constants that it is compared with


@dataclasses.dataclass(frozen=True)
class Counts:
    """Of the values in a column of text that are not blank."""

    filled: int
    numbers: int
    integers: int
    leading_zeros: int
    meant_as_numbers: int  # also "n/a" and "$1,200"
    iso_dates: int
    padded_days: int
    other_dates: int


def compares_rows(condition: str) -> bool:
    return _COMPARES_ROWS.search(condition) is not None


def parse(table: Table, condition: str) -> "duckdb.Expression":
    """One expression, never a statement."""
    library = optional("duckdb", "tables")
    try:
        return library.SQLExpression(condition)
    except library.Error as error:
        raise failure(table, condition, error) from None


def failure(table: Table, condition: str, error: Exception) -> ValueError:
    cause = str(error).splitlines()[0]
    return ValueError(f"the rule {condition!r} fails: {cause} (the columns are {table.listed_columns})")


def columns_used(table: Table, conditions: Sequence[str]) -> set[str]:
    return {column for condition in conditions for column in _uses(table, condition)}


@functools.lru_cache(1024)
def column_names(expression: str) -> frozenset[str]:
    """The names in an expression that may be columns, in small letters."""
    names: set[str] = set()
    with connect_without_files(f"the rule {expression!r}") as connection:
        statement = f"SELECT {optional('duckdb', 'tables').SQLExpression(expression)}"
        pending = [_syntax_tree(connection, statement)]
    while pending:
        node = pending.pop()
        names.update(name.casefold() for name in node.get("column_names", ()))
        pending += _operands(node)
    return frozenset(names)


def needs_types(table: Table, expression: str) -> bool:
    """Whether an expression compares a column, sorts by one or computes with one."""
    return compares_rows(expression) or any(use != _Use() for use in _uses(table, expression).values())


def typed_columns(table: Table, conditions: Sequence[str]) -> dict[str, str]:
    """SQL for each column, as the conditions see it. NaN becomes NULL, since SQL takes it for the largest number."""
    source = table.connection.view("source")
    is_text = {name: str(kind) == "VARCHAR" for name, kind in zip(table.types, source.types, strict=True)}
    counts: dict[str, Counts] = {}
    types = dict(table.types)
    retyped = {}
    for condition in conditions:
        for name, use in _uses(table, condition).items():
            _check_numbers(table, name, use, condition)
            guessed_date = re.fullmatch("DATE|TIMESTAMP.*", table.types[name])
            if not is_text[name] or not (
                guessed_date or (types[name] in ("VARCHAR", "JSON") and use != _Use())
            ):
                continue
            counts[name] = counts.get(name) or count_values(table, name)
            if guessed_date and counts[name].iso_dates == counts[name].filled:
                continue
            types[name] = "VARCHAR" if guessed_date else types[name]
            if kind := _type_meant(table, name, counts[name], use, condition):
                retyped[name] = kind
    columns = {}
    for name, kind in (types | retyped).items():
        cast = f"CAST({cell(name) if name in retyped else quoted(name)} AS {kind})"
        without_nan = f"CASE WHEN NOT system.main.isnan({cast}) THEN {cast} END"
        columns[name] = without_nan if kind in ("FLOAT", "DOUBLE") else cast
    return columns


def _check_numbers(table: Table, column: str, use: _Use, condition: str) -> None:
    """Refuses a column that DuckDB takes for plain numbers, if they may be dates or have points between thousands."""
    values = [value.strip() for value in table.sample[column]]
    if not values or not re.fullmatch(r"DOUBLE|\w*INT(EGER)?", table.types[column]):
        return
    if any(re.fullmatch(_YEAR_FIRST, text) for text in use.strings):
        raise ValueError(
            f"{table.path}: the rule {condition!r} compares the column {column} with a date, but it holds numbers, "
            f"such as {values[0]}; write them as dates, such as 2026-04-01"
        )
    if use.ordered or use.with_number or use.in_arithmetic:
        cure = f"if they are decimal points, write CAST({quoted(column)} AS DOUBLE) in the rule {condition!r}"
        refuse_thousands(table, column, cure)


def refuse_thousands(table: Table, column: str, cure: str) -> None:
    """Refuses a CSV file's column of numbers, if its points may stand between thousands."""
    if table.dialect is None:
        return
    values = [value.strip() for value in table.sample[column]]
    pointed = [value for value in values if "." in value]
    if not 0 < len(pointed) < len(values) or not all(map(_THOUSANDS.fullmatch, values)):
        return
    # A program that writes 3 for 3.0 does not write 1.500 for 1.5. Semicolons go with decimal commas.
    if table.dialect.delimiter == ";" or any(value.endswith("0") for value in pointed):
        cause = f"may have a point between thousands. Remove such points, or {cure}"
        refuse_first(table, column, "contains(v, '.')", cause)


def _type_meant(table: Table, column: str, counts: Counts, use: _Use, condition: str) -> str | None:
    """The type that this condition takes a column of text for. None if it can stay text."""
    dates = [text for text in use.strings if re.fullmatch(_YEAR_FIRST, text)]
    holds_dates = 2 * (counts.iso_dates + counts.other_dates) > counts.filled
    needs_value = use.ordered or use.computed or use.in_arithmetic
    tested_for = " OR ".join(["false", *(f"v = {literal(text)}" for text in sorted(use.strings))])

    if dates or (holds_dates and (needs_value or use.cast_to_date)):
        if counts.iso_dates < counts.filled:
            wrong = f"NOT {_IS_ISO_DATE}" if needs_value else _IS_OTHER_DATE
            cause = (
                f"is not a date such as 2026-04-01, which the rule {condition!r} needs. Write the dates in that way, "
                f"or give their format in the rule, as in try_strptime({quoted(column)}, '%d/%m/%Y')"
            )
            refuse_first(table, column, f"{wrong} AND NOT ({tested_for})", cause)
            return None
        sorts_as_text = counts.padded_days == counts.filled and all(
            re.fullmatch(_PADDED_DAY, d) for d in dates
        )
        if use.computed or use.in_arithmetic or ((dates or use.ordered) and not sorts_as_text):
            return "DATE" if counts.padded_days == counts.filled else "TIMESTAMPTZ"
        return None

    meant_as_numbers = use.ordered and counts.meant_as_numbers == counts.filled
    if not (use.with_number or use.in_arithmetic or meant_as_numbers):
        return None
    if counts.numbers < counts.filled:
        cause = (
            f"is not a number, which the rule {condition!r} needs. Mend it or leave it empty, or "
            f"write TRY_CAST({quoted(column)} AS DOUBLE) in the rule to count such values as missing"
        )
        refuse_first(table, column, f"NOT {_IS_NUMBER} AND NOT ({tested_for})", cause)
        return None
    # A file with types has made these numbers text on purpose, and so has a CSV file with zeros before them.
    text_by_accident = table.dialect is not None and counts.leading_zeros == 0
    if use.in_arithmetic or (use.ordered and (use.with_number or text_by_accident)):
        return "HUGEINT" if counts.integers == counts.filled else "DOUBLE"
    return None


def cell(column: str) -> str:
    """SQL for a column of text without the spaces around it, and with NULL for a blank."""
    return f"nullif(trim({quoted(column)}), '')"


def count_values(table: Table, column: str) -> Counts:
    tests = {
        "filled": "true",
        "numbers": _IS_NUMBER,
        "integers": r"regexp_full_match(v, '-?\d{1,38}')",
        "leading_zeros": r"regexp_matches(v, '^0\d')",
        "meant_as_numbers": f"{_IS_NUMBER} OR ({_STANDS_FOR_NUMBER} AND NOT regexp_matches(v, '\\d \\d'))",
        "iso_dates": _IS_ISO_DATE,
        "padded_days": f"regexp_full_match(v, '{_PADDED_DAY}')",
        "other_dates": _IS_OTHER_DATE,
    }
    counts = ", ".join(f"count(v) FILTER ({test})" for test in tests.values())
    [row] = table.connection.sql(f"SELECT {counts} FROM (SELECT {cell(column)} AS v FROM source)").fetchall()
    return Counts(**dict(zip(tests, row, strict=True)))


def refuse_first(table: Table, column: str, test: str, cause: str) -> None:
    numbered = f"SELECT {cell(column)} AS v, row_number() OVER () - 1 AS n FROM source"
    query = f"SELECT n, v FROM ({numbered}) WHERE v IS NOT NULL AND {test} ORDER BY n LIMIT 1"
    for row, value in table.connection.sql(query).fetchall():
        raise ValueError(f"{table.row_name(row)}: {value!r:.60} in the column {column} {cause}")


def _syntax_tree(connection: "duckdb.DuckDBPyConnection", statement: str) -> _Node:
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [statement]).fetchall()
    return json.loads(tree)


def _uses(table: Table, condition: str) -> dict[str, _Use]:
    uses: dict[str, _Use] = collections.defaultdict(_Use)
    pending = [_syntax_tree(table.connection, f"SELECT {parse(table, condition)}")]
    while pending:
        node = pending.pop()
        operands = list(_operands(node))
        pending += operands
        for operand in operands:
            if column := _column_of(table, operand):
                _note(uses[column], node, [other for other in operands if other is not operand])
    return dict(uses)


def _operands(value: object) -> Iterator[_Node]:
    """The nearest expressions and sort keys below a node. What lies between them varies with DuckDB's version."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for child in children:
        if isinstance(child, dict) and ("class" in child or "null_order" in child):
            yield child
        else:
            yield from _operands(child)


def _column_of(table: Table, node: _Node) -> str | None:
    columns = {column.casefold(): column for column in table.types}
    names = [name.casefold() for name in node.get("column_names", ())]
    is_field_of_struct = len(names) > 1 and names[-2] in columns
    return columns.get(names[-1]) if names and not is_field_of_struct else None


def _note(use: _Use, parent: _Node, siblings: list[_Node]) -> None:
    kind = str(parent.get("type"))
    function = parent.get("function_name", "").lower()
    use.ordered |= "null_order" in parent or bool(_ORDERING.fullmatch(kind) or _EXTREMES.fullmatch(function))
    use.in_arithmetic |= bool(_ARITHMETIC.fullmatch(function))
    use.computed |= bool(_DATE_FUNCTIONS.fullmatch(function))
    if kind == "OPERATOR_CAST":
        target = json.dumps({key: value for key, value in parent.items() if key != "child"})
        use.cast_to_date |= re.search('"(date|timestamp)', target, re.IGNORECASE) is not None
    for sibling in siblings if kind.startswith("COMPARE_") else ():
        if sibling.get("class") != "CONSTANT":
            use.computed = True
        elif (text := _string_constant(sibling)) is not None:
            use.strings.add(text)
        else:
            use.with_number |= re.search("INT|DECIMAL|DOUBLE|NUMERIC", json.dumps(sibling)) is not None


def _string_constant(node: _Node) -> str | None:
    if "literal" in node:  # since DuckDB 2
        return node["literal"]["text"] if node["literal"]["kind"] == "STRING" else None
    return node["value"]["value"] if node["value"]["type"]["id"] == "VARCHAR" else None
