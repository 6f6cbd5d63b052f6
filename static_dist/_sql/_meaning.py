"""Rewrites an expression so that it means what its writer meant, on every version of DuckDB.

Left alone, DuckDB rounds the text '1.4' to compare it with an integer, drops the offset of a time, reads 20/03/26 as
the year 20, ranks NaN above every number, and types a bound value otherwise than a constant.
"""

import contextlib
import copy
import dataclasses
import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from static_dist._base import clock_minute, optional
from static_dist._sql._database import (
    TABLE,
    Node,
    Query,
    cast_target,
    connection,
    constant,
    filled,
    function_name,
    lambda_variables,
    literal,
    operands,
    parse,
    quoted,
    replace,
    set_clock,
    to_sql,
    walk,
    with_verdicts,
)
from static_dist._sql._lists import ListSearch, Match
from static_dist._sql._unicode import in_nfc

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

Scalar = bool | int | float | str | datetime.date | None
Value = Scalar | list[Scalar]
Constant = Scalar | decimal.Decimal

YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?"
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE | re.ASCII)
_EXACT_DIGITS = 9  # of a number with a point. Products of longer ones would overflow DuckDB's DECIMAL.
ARITHMETIC = frozenset(["+", "-", "*", "/", "//", "%"])
_SEARCHES = re.compile(r"contains|(list|array)_(contains|has(_any|_all)?|position|indexof)|&&|@>|<@")
_SEARCHED_APART: dict[str, Callable[[Any], bool]] = {  # for a type of column, whether it can hold a constant
    "VARCHAR[]": lambda entry: isinstance(entry, str),
    "BIGINT[]": lambda entry: type(entry) is int and abs(entry) < 2**63,
}
_LIST_MATCHES = {  # by function, and whether the column is its first argument
    ("list_has_any", True): Match.ANY,
    ("list_has_any", False): Match.ANY,
    ("list_has_all", True): Match.ALL,
    ("list_has_all", False): Match.ONLY,
    ("contains", False): Match.AMONG,
    ("list_contains", False): Match.AMONG,
}
_MOST_COMPARED = 32  # entries after IN that DuckDB compares one by one
_CHOICES = frozenset(["ifnull", "nullif", "least", "greatest"])
_PARTS = ("ARRAY_EXTRACT", "STRUCT_EXTRACT")

# Outside these bounds, DuckDB 1.5 raises an error and DuckDB 2 gives NaN. {0} is the function.
_LOGARITHM = "CASE WHEN $1 > 0 THEN {0}($1) WHEN $1 = 0 THEN CAST('-inf' AS DOUBLE) END"
_DOMAINS = {
    **dict.fromkeys(["ln", "log", "log2", "log10"], _LOGARITHM),
    **dict.fromkeys(["asin", "acos"], "CASE WHEN abs($1) <= 1 THEN {0}($1) END"),
    **dict.fromkeys(["sin", "cos", "tan"], "CASE WHEN isfinite($1) THEN {0}($1) END"),
    "sqrt": "CASE WHEN $1 >= 0 THEN sqrt($1) END",
}
_PASS_ON_NAN = frozenset(["+", "-", "*", "/", "abs", "exp", *_DOMAINS])  # so it can become NULL after them


def utc_time(text: str) -> str:
    """SQL that reads a text as a TIMESTAMP in UTC, or as NULL. A plain cast drops an offset, and guesses a year."""
    with_seconds = rf"regexp_replace({text}, '([ T]\d\d?:\d\d)(?: ?(Z|UTC|[-+]\d))', '\1:00\2')"
    joined = rf"regexp_replace({with_seconds}, ' (Z|[-+]\d[\d:]*)$', '\1')"
    year_first = rf"regexp_extract({joined}, '^\s*({YEAR_FIRST})$', 1)"
    return f"make_timestamp(epoch_us(TRY_CAST({year_first} AS TIMESTAMPTZ)))"


_AS_NUMBER = "nullif(CAST(nullif($1, '') AS DOUBLE), CAST('nan' AS DOUBLE))"
_AS_TIME = f"""CASE WHEN $1 LIKE '____-__-__' THEN CAST($1 AS TIMESTAMP) WHEN $1 <> '' THEN
    coalesce({utc_time("$1")}, error('not a date such as 2026-04-01: ' || $1)) END"""
_MOST_NODES_TO_REPEAT = 24
_LARGEST_FLOAT = 3.4e38


def as_constant(value: Constant) -> Constant:
    """One form for a value and for the constant that spells it."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, float | decimal.Decimal):
        written = repr(float(value))
        is_short = "e" not in written and "." in written and len(written.lstrip("-")) <= _EXACT_DIGITS + 1
        return decimal.Decimal(written) if is_short else None if math.isnan(value) else float(value)
    return value


def as_number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    return int(text) if text.lstrip("-+").isdigit() and len(text) < 39 else float(text)


def as_times(texts: list[str]) -> list[datetime.date | None]:
    """A date for each midnight, and a datetime for other times."""
    with connection("a date") as database:
        rows = database.execute(f"SELECT {utc_time('given')} FROM unnest(?) AS _(given)", [texts]).fetchall()
    return [time.date() if time and time.time() == datetime.time() else time for (time,) in rows]


def constant_sql(value: Constant, kind: str = "") -> str:
    """`kind` is a type to give it in place of its own."""
    if value is None:
        return "NULL"
    kind = kind or ("" if isinstance(value, str | int | decimal.Decimal) else type_of_constants([value]))
    if kind:
        return f"CAST({literal(str(value))} AS {kind})"
    return literal(value) if isinstance(value, str) else str(value)


def type_of_constants(values: Sequence[Constant]) -> str:
    """The type that holds them all; "" if they are all NULL."""
    if any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
        return "HUGEINT" if all(isinstance(value, int | None) for value in values) else "DOUBLE"
    kinds = (
        (str, "VARCHAR"),
        (bool, "BOOLEAN"),
        (float | decimal.Decimal, "DOUBLE"),
        (int, "BIGINT"),
        (datetime.datetime, "TIMESTAMP"),
        (datetime.date, "DATE"),
    )
    return next((name for kind, name in kinds if any(isinstance(value, kind) for value in values)), "")


def is_number(kind: str) -> bool:
    return re.fullmatch(r"\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*", kind) is not None


def is_time(kind: str) -> bool:
    return kind.startswith(("DATE", "TIMESTAMP")) and not kind.endswith("]")


def is_ordering(node: Node) -> bool:
    return str(node.get("type")).startswith(
        ("COMPARE_LESS", "COMPARE_GREATER", "COMPARE_BET", "COMPARE_NOT_BET")
    )


def _type_of(node: Node, types: Mapping[str, str], lists: Mapping[str, Any] | None = None) -> str:
    """Over columns of these types, by their names in small letters. It is "" if DuckDB cannot tell."""
    if len(names := node.get("column_names", ())) == 1:
        return types.get(names[0].casefold(), "")
    nodes = list(walk(node))
    used = {name: name.casefold() for each in nodes for name in each.get("column_names", ())}
    columns = [
        f"CAST(NULL AS {types[key]}) AS {quoted(name)}" for name, key in used.items() if types.get(key)
    ]
    empty = {each["identifier"]: None for each in nodes if each.get("identifier") in (lists or {})}
    table = f"WITH {TABLE} AS (SELECT {', '.join(columns) or 1})"
    with contextlib.suppress(ValueError), connection("the expression") as database:
        query = f"DESCRIBE {table} SELECT {to_sql(node)} FROM {TABLE}"
        return ", ".join(row[1] for row in database.execute(query, empty).fetchall())
    return ""


def bind(
    tree: Node,
    types: Mapping[str, str],
    subject: str,
    values: Mapping[str, Value] | None = None,
    searches: dict[str, ListSearch] | None = None,
) -> tuple[str, dict[str, Any]]:
    """The SQL to run over columns of these `types`, and the lists to run it with. It uses up `tree`.

    The columns must have NULL for NaN, and text in NFC. The result itself may be NaN, which counts as NULL.
    If `searches` is given, it gets those of lists that are quicker outside DuckDB, and the SQL reads their verdicts.
    """
    binder = _Binder(tree, types, subject, values or {}, searches)
    binder.visit(tree, keep_nan=True)
    used = {node.get("identifier") for node in walk(tree)}
    return to_sql(tree, subject), {name: entries for name, entries in binder.lists.items() if name in used}


def query(
    tree: Node,
    table: "pyarrow.Table",
    subject: str,
    values: Mapping[str, Value] | None = None,
    seconds: float | None = None,
    wants_number: bool = False,
) -> Query:
    """A condition, or else a number, over columns like those of `table`, whose rows are not read."""
    with connection(subject, seconds) as database:
        database.register(TABLE, table.slice(0, 0))
        types = {row[0]: row[1] for row in database.execute(f"DESCRIBE {TABLE}").fetchall()}
        searches: dict[str, ListSearch] = {}
        sql, lists = bind(tree, types, subject, values, searches)
        if searches:
            database.register(TABLE, with_verdicts(table.slice(0, 0), searches))
        source = f"(SELECT {sql} FROM {TABLE}) AS evaluated(result)"
        [(kind,)] = database.execute(f"SELECT typeof(any_value(result)) FROM {source}", lists).fetchall()
        if kind != '"NULL"' and not (is_number(kind) if wants_number else kind == "BOOLEAN"):
            meaning = "a number" if wants_number else "true or false"
            raise ValueError(f"{subject} must give {meaning} for each item, not {kind}")
    output = "coalesce(CAST(result AS DOUBLE), 0)" if wants_number else "coalesce(result, false)"
    return Query(f"SELECT {output} AS output FROM {source}", lists, subject, searches)


def rows_meeting(condition: str, columns: "pyarrow.Table") -> np.ndarray:
    """bool [rows]: where the condition of a build or a subset is true. NULL is not. The text may be in any form."""
    composed = {name: in_nfc(columns[name].combine_chunks()) for name in columns.column_names}
    table = optional("pyarrow", "tables").table(composed) if composed else columns
    subject = f"the rule {condition!r}"
    tree = set_clock(parse(condition, subject), clock_minute(), set(map(str.casefold, table.column_names)))
    return query(tree, table, subject).run(table)


def result_type(tree: Node, types: Mapping[str, str]) -> str:
    """That of what `bind` would give; "" if it cannot be bound."""
    tree = copy.deepcopy(tree)
    binder = _Binder(tree, types, "", {})
    with contextlib.suppress(ValueError):
        binder.visit(tree, keep_nan=True)
        return binder.type_of(tree)
    return ""


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A node has this under the key "fixed" if it is a constant, or a list from the values."""

    entries: list[Constant]
    is_list: bool = False


class _Binder:
    def __init__(
        self,
        tree: Node,
        types: Mapping[str, str],
        subject: str,
        values: Mapping[str, Value],
        searches: dict[str, ListSearch] | None = None,
    ):
        hidden = lambda_variables(tree)
        self._types = {name.casefold(): kind for name, kind in types.items() if name.casefold() not in hidden}
        self._subject = subject
        self._values = values
        self._columns = {name.casefold(): name for name in types}
        self._searches = searches
        self.lists: dict[str, list[Any]] = {}

    def visit(self, node: Node, keep_nan: bool = False) -> None:
        """Rewrites the node where it stands, after those below it."""
        function = function_name(node) if node.get("class") == "FUNCTION" else ""
        below = operands(node)
        for operand in below:
            self.visit(operand, keep_nan=function in _PASS_ON_NAN)
        if node.get("identifier") in self._values:
            value = self._values[node["identifier"]]
            entries = value if isinstance(value, list) else [value]
            self._fix(node, _Fixed(list(map(as_constant, entries)), isinstance(value, list)))
        elif (written := constant(node)) is not None:
            node["fixed"] = _Fixed([as_constant(written)])
            if not isinstance(written, int | str) or node["fixed"].entries != [written]:
                self._fix(node, node["fixed"])
        elif function == "-" and len(below) == 1 and _is_number_constant(below[0]):
            self._fix(node, _Fixed([-below[0]["fixed"].entries[0]]))
        elif node.get("class") == "CAST" and is_time(cast_target(node)[0]):
            self._cast_to_time(node)
        elif len(node.get("column_names", ())) > 1 and self.type_of(node) == "VARCHAR":  # a part of a struct
            _wrap(node, "nfc_normalize($1)")
        else:
            if node.get("is_in") and self.type_of(below[0]) == "VARCHAR":
                raise self._refusal(
                    f"IN needs a list after it, and {to_sql(below[0]):.60} is a text. "
                    "Give a list, or use = for the whole text, or contains(text, part) for a part of it"
                )
            self._match(node, _peers(node, function, below))
            if self._search_apart(node, function, below):
                return
            is_made = node.get("class") in ("FUNCTION", "CAST") or node.get("type") in _PARTS
            is_made = is_made or len(node.get("column_names", ())) > 1
            may_be_nan = is_made and not keep_nan and self.type_of(node) in ("FLOAT", "DOUBLE")
            _keep_in_domain(node, function, below)
            if may_be_nan:
                _wrap(node, "CASE WHEN NOT isnan($1) THEN $1 END")

    def type_of(self, node: Node) -> str:
        if "fixed" in node:
            return type_of_constants(node["fixed"].entries) + "[]" * node["fixed"].is_list
        return _type_of(node, self._types, self.lists)

    def _fix(self, node: Node, fixed: _Fixed, kind: str = "") -> None:
        """Makes the node this constant; with `kind`, one of that type."""
        if fixed.is_list:
            entries = [float(each) if isinstance(each, decimal.Decimal) else each for each in fixed.entries]
            name = next(
                (name for name, known in self.lists.items() if known == entries), f"list{len(self.lists)}"
            )
            self.lists[name] = entries
            kind = kind or type_of_constants(entries)
            sql = f"CAST(${name} AS {kind}[])" if kind else f"${name}"
        else:
            sql = constant_sql(fixed.entries[0], kind)
        replace(node, parse(sql) | {"fixed": fixed})

    def _search_apart(self, node: Node, function: str, below: list[Node]) -> bool:
        """Makes the node a column of verdicts, if it looks up a column of texts or integers in a fixed list."""
        columns = [each for each in below if len(each.get("column_names", ())) == 1]
        if self._searches is None or len(columns) != 1:
            return False
        column_is_first = columns[0] is below[0]
        parts = [each for each in below if each is not columns[0]]
        if node.get("type") in ("COMPARE_IN", "COMPARE_NOT_IN") and column_is_first:
            match, is_list = Match.AMONG, False
        elif len(parts) == 1 and (found := _LIST_MATCHES.get((function, column_is_first))):
            match, is_list = found, function_name(parts[0]) != "list_value"
            parts = parts if is_list else operands(parts[0])
        else:
            return False
        if not all("fixed" in part and part["fixed"].is_list == is_list for part in parts):
            return False
        entries = [entry for part in parts for entry in part["fixed"].entries]
        if match is not Match.AMONG:
            entries = [entry for entry in entries if entry is not None]
        elif len(entries) <= _MOST_COMPARED:
            return False
        fits = _SEARCHED_APART.get(self.type_of(columns[0]) + "[]" * (match is Match.AMONG))
        if fits is None or not all(map(fits, entries)):
            return False
        name = f"search{len(self._searches)}"
        while name in self._columns:
            name += "_"
        column = self._columns[columns[0]["column_names"][0].casefold()]
        self._searches[name] = ListSearch(column, tuple(dict.fromkeys(entries)), match)
        self._types[name] = "BOOLEAN"
        replace(node, parse(f"NOT {name}" if node.get("type") == "COMPARE_NOT_IN" else name))
        return True

    def _cast_to_time(self, node: Node) -> None:
        text = node["child"]
        if self.type_of(text) != "VARCHAR":
            return
        if "fixed" in text and not node["try_cast"]:
            self._convert(text, "TIMESTAMP", "a date")
        elif node["try_cast"]:
            replace(text, filled(utc_time("$1"), dict(text)))
        else:
            _wrap(text, _AS_TIME)

    def _match(self, node: Node, peers: list[Node]) -> None:
        """Gives the constants among `peers` the type of the others."""
        peers = [entry for peer in peers for entry in _entries(peer)]
        constants = [peer for peer in peers if "fixed" in peer]
        compares = node.get("class") != "FUNCTION" or function_name(node) not in ARITHMETIC
        if not constants and not (compares and str(node.get("type")).startswith("COMPARE_")):
            return
        others = [peer for peer in peers if "fixed" not in peer]
        others = others or [peer for peer in constants if not self.type_of(peer).startswith("VARCHAR")]
        typed = {re.sub(r"\[\d*\]", "", self.type_of(peer)): peer for peer in others}
        kind = "DOUBLE" if "DOUBLE" in typed else next(filter(None, typed), "")
        if not kind or not (compares or is_number(kind)):
            return
        other = typed[kind]
        numeric = next((peer for each, peer in typed.items() if is_number(each)), None)
        if compares and numeric and (any(map(is_time, typed)) or any(map(_is_date_constant, constants))):
            raise self._serial_dates(numeric)
        # As text, '100' would be below '30', and '30/12/2025' after '2026-04-01'.
        if kind == "VARCHAR" and is_ordering(node) and "column_names" in other and constants:
            if _all_numbers(constants):
                _wrap(other, _AS_NUMBER)
                kind = "DOUBLE"
            elif all(map(_is_date_constant, constants)):
                _wrap(other, _AS_TIME)
                kind = "TIMESTAMP"
        for peer in constants:
            self._convert(peer, kind, other, exact=node.get("class") in ("COMPARISON", "BETWEEN"))

    def _convert(self, node: Node, kind: str, other: Node | str, exact: bool = False) -> None:
        """With `exact`, only a constant's place among the values of `kind` matters, and not its own type."""
        fixed: _Fixed = node["fixed"]
        entries = fixed.entries
        texts = [entry for entry in entries if isinstance(entry, str)]
        if texts and (is_number(kind) or (is_time(kind) and texts not in (["infinity"], ["-infinity"]))):
            found = list(map(as_number, texts)) if is_number(kind) else as_times(texts)
            read: dict[Constant, Constant] = dict(zip(texts, found, strict=True))
            for text in (text for text in texts if read[text] is None):
                wanted = (
                    "a number" if is_number(kind) else "a date such as 2026-04-01 or 2026-04-01T12:30:00Z"
                )
                place = "" if isinstance(other, str) else f", which {to_sql(other):.60} is"
                raise self._refusal(f"{text!r:.60} is not {wanted}{place}")
            entries = [as_constant(read.get(entry)) for entry in entries]
        own = type_of_constants(entries)
        numbers: list[Any] = [entry for entry in entries if entry is not None]
        cast = ""
        if kind == "FLOAT" and is_number(own) and all(abs(number) < _LARGEST_FLOAT for number in numbers):
            cast = kind
        elif "INT" in kind and own == "DOUBLE" and exact and not fixed.is_list:  # DECIMAL would be slow
            is_whole = abs(numbers[0]) < 2**64 and numbers[0] == int(numbers[0])
            entries = [int(numbers[0]) if is_whole else float(numbers[0])]
        elif (is_time(own) and kind.endswith("ZONE")) or (fixed.is_list and own in ("", "VARCHAR")):
            cast = kind
        if cast or entries is not fixed.entries:
            self._fix(node, _Fixed(entries, fixed.is_list), cast)

    def _serial_dates(self, number: Node) -> ValueError:
        name = to_sql(number)[:60]
        return self._refusal(
            f"it compares {name} with a date, but that holds numbers. Save the dates as 2026-04-01; or, if they are "
            f"a spreadsheet's serial numbers, write DATE '1899-12-30' + floor({name}::DOUBLE)::INTEGER in its place"
        )

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._subject}: {cause}")


def _peers(node: Node, function: str, below: list[Node]) -> list[Node]:
    """The operands that must have one type, or be lists of it."""
    if node.get("class") == "CASE":
        return [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]
    if function in ("if", "date_diff", "datediff", "date_sub", "datesub"):
        return below[1:]
    is_operator = str(node.get("type")).startswith(("COMPARE_", "OPERATOR_COALESCE"))
    return below if is_operator or function in ARITHMETIC | _CHOICES or _SEARCHES.fullmatch(function) else []


def _entries(node: Node) -> list[Node]:
    """Those of a list in brackets, or else the node itself."""
    if function_name(node) != "list_value":
        return [node]
    return [entry for operand in operands(node) for entry in _entries(operand)]


def _is_number_constant(node: Node) -> bool:
    fixed = node.get("fixed")
    return bool(fixed and not fixed.is_list and is_number(type_of_constants(fixed.entries)))


def _is_date_constant(node: Node) -> bool:
    return any(re.fullmatch(YEAR_FIRST, str(entry)) for entry in node["fixed"].entries[:1])


def _all_numbers(constants: list[Node]) -> bool:
    """Whether they are numbers, perhaps in quotes, and not codes such as 007."""
    texts = [str(entry) for node in constants for entry in node["fixed"].entries]
    return all(as_number(text) is not None and not re.match(r"0\d|\d{16}", text) for text in texts)


def _keep_in_domain(node: Node, function: str, below: list[Node]) -> None:
    """What has no result is NULL."""
    if function in ("//", "%", "divide", "mod") and len(below) == 2:
        _wrap(below[1], "nullif($1, 0)")
    elif function == "log" and len(below) == 2:
        for operand in below:
            _wrap(operand, _LOGARITHM.format("log10"))
        replace(node, filled("$2 / $1", *below))
    elif function in (*_DOMAINS, "isnan") and len(below) == 1:
        _wrap(below[0], _DOMAINS.get(function, "$1 IS NULL").format(function))
        replace(node, below[0])


def _wrap(node: Node, template: str) -> None:
    """Puts the node into the places of $1. A large one is evaluated once, or nesting would multiply its size."""
    if sum(1 for _ in walk(node)) > _MOST_NODES_TO_REPEAT:
        template = f"list_transform([$1], lambda __x: {template.replace('$1', '__x')})[1]"
    replace(node, filled(template, dict(node)))
