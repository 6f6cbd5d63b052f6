"""Names the first cell that is not what its column seems to hold, with an expression that does read the column."""

import itertools
import re

from static_dist import _sql
from static_dist._catalog.formats._table import Table
from static_dist._sql import literal, quoted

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
