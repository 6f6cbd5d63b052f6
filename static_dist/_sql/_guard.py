"""Checks that a stranger's text is one scalar expression of the allowed parts, and that its values are plain ones.

The check reads DuckDB's own syntax tree, from which the query that runs is made, so the two cannot disagree.
Nothing that is allowed reads a file, a setting or a random number, and nothing makes a text or a list much
longer than its arguments. That is why `concat`, `repeat`, `replace` and `range` are missing. The clock is replaced by a
constant before an expression runs.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional
from static_dist._sql._database import (
    CLOCKS,
    Node,
    Query,
    cast_target,
    clock_name,
    constant,
    filled,
    function_name,
    operands,
    parse,
    set_clock,
    walk,
    whole_columns,
)
from static_dist._sql._meaning import Scalar, Value, query

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

MAX_LIST = 10_000
MAX_TEXT = 1024
MAX_CHARACTERS = 4096
MAX_DEPTH = 32
_MAX_NODES = 4096
_LONGEST_KEPT = 2**16  # of an expression's key, for it to stay bound
_MOST_PARTS = 8  # each takes a query of its own
_MAX_WILDCARDS = 2  # LIKE backtracks at each %, and cannot be interrupted within a value
_UNICODE_SPACE = r"[\xa0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]"


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# All that an expression may contain, by the names in the syntax tree.
NODE_TYPES = _names("""
    COLUMN_REF VALUE_CONSTANT VALUE_PARAMETER FUNCTION CASE_EXPR OPERATOR_CAST ARRAY_EXTRACT
    CONJUNCTION_AND CONJUNCTION_OR OPERATOR_NOT OPERATOR_IS_NULL OPERATOR_IS_NOT_NULL OPERATOR_COALESCE
    COMPARE_EQUAL COMPARE_NOTEQUAL COMPARE_LESSTHAN COMPARE_GREATERTHAN COMPARE_LESSTHANOREQUALTO
    COMPARE_GREATERTHANOREQUALTO COMPARE_DISTINCT_FROM COMPARE_NOT_DISTINCT_FROM COMPARE_IN COMPARE_NOT_IN
    COMPARE_BETWEEN COMPARE_NOT_BETWEEN
""")

# The second argument of these is a pattern. The operators are LIKE and ILIKE, and their negations.
LIKE_FUNCTIONS = _names("~~ !~~ ~~* !~~*")
PATTERN_FUNCTIONS = LIKE_FUNCTIONS | _names("regexp_matches regexp_full_match")

# Only these take a list in brackets, or one from `values`. Others might copy it for every item.
LIST_FUNCTIONS = _names("contains list_contains list_has_any list_has_all list_position list_extract")
LIST_OPERATORS = _names("ARRAY_EXTRACT COMPARE_EQUAL COMPARE_NOTEQUAL")

FUNCTIONS = (
    PATTERN_FUNCTIONS
    | LIST_FUNCTIONS
    | _names("""
        + - * / // % ** ^ & | if ifnull nullif least greatest
        abs sign round trunc floor ceil sqrt pow power exp ln log log2 log10 tanh isfinite isinf isnan
        sin cos tan asin acos atan atan2 radians degrees pi
        lower upper trim length len starts_with ends_with list_value
        year quarter month week day dayofweek hour minute epoch date_part date_diff date_trunc
        to_years to_months to_weeks to_days to_hours to_minutes to_seconds
    """)
)

CAST_TYPES = re.compile(
    r"bool(ean)?|u?(tiny|small|big)?int(eger)?|float|real|double|decimal|numeric|varchar|text"
    r"|date|timestamp(tz| with time zone)?|interval",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Expression:
    """A checked `where` or `boost`."""

    argument: str  # which of the two it is
    tree: str  # as JSON, which is the same wherever in a text it stands
    columns: tuple[str, ...]  # as they are written
    parameters: frozenset[str]
    scalar_parameters: frozenset[str]  # those that stand where a list may not
    like_parameters: frozenset[str]  # those that are patterns of LIKE
    reads_clock: bool  # unless a field has the clock's name
    values: Mapping[str, Value] = dataclasses.field(default_factory=dict)

    @property
    def key(self) -> str:
        """`repr` tells 1, 1.0, True and "1" apart, which `==` does not."""
        return repr((self.tree, self.values))

    @functools.cached_property
    def parts(self) -> tuple["Expression", ...]:
        """What a condition joins by AND, or else the expression itself."""
        tree = json.loads(self.tree)
        if self.argument != "where" or tree["type"] != "CONJUNCTION_AND" or len(operands(tree)) > _MOST_PARTS:
            return (self,)
        return tuple(map(self._narrowed, operands(tree)))

    def at(self, minute: int, fields: Collection[str]) -> "Expression":
        """With this time in place of the clock. `fields`, in small letters, hide a clock of the same name."""
        tree = json.loads(self.tree)
        for node in walk(tree):
            if (name := clock_name(node, fields)) and not CLOCKS[name]:
                raise ValueError(f"{self.argument}: {name} is not allowed; use now() or current_date")
        return self._narrowed(set_clock(tree, minute, fields))

    def joined(self, other: "Expression") -> "Expression":
        """The condition that both hold. Only this one may have values."""
        parts = [json.loads(part.tree) for part in (*self.parts, *other.parts)]
        tree = filled(" AND ".join(f"${number + 1}" for number in range(len(parts))), *parts)
        columns = tuple(sorted({*self.columns, *other.columns}))
        return dataclasses.replace(
            self, tree=json.dumps(tree), columns=columns, reads_clock=self.reads_clock or other.reads_clock
        )

    def only(self, parts: Sequence["Expression"]) -> "Expression":
        """The condition that joins some of its `parts`."""
        if len(parts) == len(self.parts):
            return self
        joined = " AND ".join(f"${number + 1}" for number in range(len(parts)))
        return self._narrowed(filled(joined, *(json.loads(part.tree) for part in parts)))

    def _narrowed(self, tree: Node) -> "Expression":
        nodes = list(walk(tree))
        names = {name.casefold() for node in nodes for name in node.get("column_names", ())}
        used = {node.get("identifier") for node in nodes}
        columns = tuple(name for name in self.columns if name.casefold() in names)
        values = {name: value for name, value in self.values.items() if name in used}
        return dataclasses.replace(self, tree=json.dumps(tree), columns=columns, values=values)

    def query(self, table: "pyarrow.Table", seconds: float) -> Query:
        """Over columns like those of `table`. Binding it may take `seconds`."""
        key = self.key
        kept = _bound_queries(self.argument, key, table.schema) if len(key) <= _LONGEST_KEPT else []
        if not kept:
            wants_number = self.argument == "boost"
            kept.append(
                query(json.loads(self.tree), table, self.argument, self.values, seconds, wants_number)
            )
        return kept[0]

    def with_values(self, given: Mapping[str, Value]) -> "Expression":
        """With those that it uses, each checked for the place where it stands."""
        for name in sorted(self.parameters):
            if name not in given:
                raise ValueError(f"{self.argument} uses ${name}, which is not in values")
            if isinstance(given[name], list) and name in self.scalar_parameters:
                raise ValueError(
                    f"{self.argument}: ${name} is a list, and stands where one value should; "
                    f"write, for example, field IN ${name} or list_has_any(field, ${name})"
                )
            if name in self.like_parameters:
                _check_like_pattern(self.argument, str(given[name]))
        return dataclasses.replace(self, values={name: given[name] for name in sorted(self.parameters)})


@functools.lru_cache(maxsize=512)
def _bound_queries(argument: str, key: str, schema: "pyarrow.Schema") -> list[Query]:
    """A place for one. Binding takes longer than running it on the few items that an update has changed."""
    return []


def checked(argument: str, text: object) -> Expression:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{argument} must be an SQL expression in a string, not {text!r:.60}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{argument} has {len(text):,} characters, and the most is {MAX_CHARACTERS:,}; "
            "pass long lists in values"
        )
    return _checked(argument, text)


def of_subset(condition: str) -> Expression:
    """A subset's condition that reads the clock. It is the index's and no stranger's, so it may use all of SQL."""
    tree = json.dumps(parse(condition))
    return Expression(
        "where", tree, tuple(whole_columns(condition)), frozenset(), frozenset(), frozenset(), True
    )


def _check_like_pattern(argument: str, pattern: str) -> None:
    if pattern.rstrip("%").count("%") > _MAX_WILDCARDS:
        raise ValueError(
            f"{argument}: a LIKE pattern may have {_MAX_WILDCARDS} % before its end, and {pattern!r:.60} has "
            "more; use regexp_matches"
        )


@functools.lru_cache(maxsize=1024)
def _checked(argument: str, text: str) -> Expression:
    check_text(argument, text)
    text = _with_plain_spaces(argument, text)
    _check_tokens(argument, text)
    checker = _Checker(argument)
    try:
        tree = parse(text, argument)
        checker.visit(tree, depth=1)
    except RecursionError:
        raise _too_deep(argument) from None
    return Expression(
        argument=argument,
        tree=json.dumps(tree),
        columns=tuple(sorted(checker.columns)),
        parameters=frozenset(checker.parameters),
        scalar_parameters=frozenset(checker.scalar_parameters),
        like_parameters=frozenset(checker.like_parameters),
        reads_clock=any(clock_name(node, ()) for node in walk(tree)),
    )


def _with_plain_spaces(argument: str, text: str) -> str:
    """Outside quotes, DuckDB's parser takes a Unicode space for a space, but its tokenizer takes it for a letter.

    That would hide keywords from `_check_tokens`. The two agree once all such spaces are within quotes or comments.
    """
    plain = re.sub(f"""('[^']*'|"[^"]*")|{_UNICODE_SPACE}""", lambda found: found[1] or " ", text)
    blanked = re.sub(_UNICODE_SPACE, lambda found: " " * len(found[0].encode()), plain)
    tokenize = optional("duckdb", "tables").tokenize
    if tokenize(plain) != tokenize(blanked):
        raise ValueError(f"{argument} has a no-break space or another Unicode space; use plain spaces")
    return plain


def _check_tokens(argument: str, text: str) -> None:
    """In `CASE operand WHEN`, the parser copies the operand for each WHEN. Nested, that would never end."""
    words = _token_words(text)
    depth = 0
    operand_depth = None  # of the CASE whose operand is being read
    for before, word, after in zip([b"", *words], words, [*words[1:], b""], strict=False):
        depth += (word in (b"(", b"[", b"{")) - (word in (b")", b"]", b"}"))
        if depth > MAX_DEPTH:
            raise _too_deep(argument)
        if before in (b".", b"$"):  # then even a keyword is a name
            continue
        if word == b"case" and operand_depth is not None:
            raise ValueError(f"{argument}: a CASE cannot stand between another CASE and its first WHEN")
        if word == b"case" and after != b"when":
            operand_depth = depth
        elif word == b"when" and depth == operand_depth:
            operand_depth = None


def _token_words(text: str) -> list[bytes]:
    """The first character of each token but comments, with the letters and digits that follow it, in lower case."""
    library = optional("duckdb", "tables")
    encoded = text.encode().lower()
    tokens = library.tokenize(text)
    stops = [*(start for start, _ in tokens[1:]), len(encoded)]
    return [
        re.split(rb"(?s)(?<=.)[^\w$\x80-\xff]", encoded[start:stop], maxsplit=1)[0]
        for (start, kind), stop in zip(tokens, stops, strict=False)
        if kind != library.token_type.comment
    ]


def _too_deep(argument: str) -> ValueError:
    return ValueError(f"{argument} is nested more than {MAX_DEPTH} deep")


class _Checker:
    """Walks one expression, and collects the names that it uses."""

    def __init__(self, argument: str):
        self._argument = argument
        self.columns: set[str] = set()
        self.parameters: set[str] = set()
        self.scalar_parameters: set[str] = set()
        self.like_parameters: set[str] = set()

    def visit(self, node: Node, depth: int, may_be_list: bool = False) -> int:
        """Returns how many nodes this one may become when DuckDB rewrites it."""
        kind = node["type"]
        if depth > MAX_DEPTH:
            raise _too_deep(self._argument)
        if kind not in NODE_TYPES:
            raise self._refusal(f"{kind.lower().replace('_', ' ')} is not allowed in an expression")
        if node.get("alias"):
            raise self._refusal(f"unexpected name {node['alias']!r:.60}; is an operator missing before it?")
        below = operands(node)
        function = function_name(node)
        if kind == "COLUMN_REF":
            self._column(node["column_names"])
        elif kind == "VALUE_PARAMETER":
            self._parameter(node["identifier"], may_be_list)
        elif kind == "OPERATOR_CAST":
            self._cast(node)
        elif kind == "FUNCTION":
            self._function(function, node, below)
        if function == "list_value" and below and not may_be_list:
            raise self._refusal("a list in brackets may only be compared, or searched as by list_has_any")

        takes_lists = function in LIST_FUNCTIONS or kind in LIST_OPERATORS
        sizes = [self.visit(operand, depth + 1, takes_lists) for operand in below]
        size = 1 + sum(sizes)
        if kind.endswith(("_BETWEEN", "_IN")) or function == "nullif":  # these repeat their first operand
            size += (sizes[0] - 1) * (len(sizes) - 1) if sizes else 0
        if size > _MAX_NODES:
            raise self._refusal("it is too large; use a simpler one, and pass long lists in values")
        return size

    def _column(self, names: list[str]) -> None:
        if len(names) > 1:
            raise self._refusal(f"write a field's name alone, or in double quotes, not {'.'.join(names):.60}")
        self.columns.add(names[0])

    def _parameter(self, name: str, may_be_list: bool) -> None:
        if name.isdigit():
            raise self._refusal("give each value a name, such as $most, in place of ? or $1")
        self.parameters.add(name)
        if not may_be_list:
            self.scalar_parameters.add(name)

    def _cast(self, node: Node) -> None:
        name, sizes = cast_target(node)
        has_plain_sizes = all(size["type"] == "VALUE_CONSTANT" for size in sizes)
        if not CAST_TYPES.fullmatch(name) or not has_plain_sizes:
            raise self._refusal(f"a cast to {name:.60} is not allowed")

    def _function(self, name: str, node: Node, below: list[Node]) -> None:
        if clock_name(node, ()):
            return
        if name not in FUNCTIONS:
            named = ", ".join(sorted(filter(str.isidentifier, FUNCTIONS)))
            raise self._refusal(f"{name!r:.60} is not allowed; the functions are {named}")
        if node["catalog"] or node["schema"] not in ("", "main"):
            raise self._refusal(f"write {name}(...) with nothing before its name")
        if name == "list_value" and not all(map(_is_fixed, below)):
            raise self._refusal("a list in brackets may hold only constants and values")
        if name in PATTERN_FUNCTIONS and len(below) > 1:
            self._pattern(below[1], is_like=name in LIKE_FUNCTIONS)

    def _pattern(self, node: Node, is_like: bool) -> None:
        if node["type"] not in ("VALUE_CONSTANT", "VALUE_PARAMETER"):
            raise self._refusal("a pattern must be a constant or one of values")
        if is_like and node["type"] == "VALUE_PARAMETER":
            self.like_parameters.add(node["identifier"])
        elif is_like:
            _check_like_pattern(self._argument, str(constant(node)))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._argument}: {cause}")


def _is_fixed(node: Node) -> bool:
    """Whether a node is a constant or a value, perhaps with a sign or a type."""
    if node["type"] == "OPERATOR_CAST":
        return _is_fixed(node["child"])
    if node.get("function_name") == "-":
        return all(map(_is_fixed, operands(node)))
    return node["type"] in ("VALUE_CONSTANT", "VALUE_PARAMETER")


def check_text(subject: str, text: str) -> None:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError(f"{subject} has a NUL or a lone surrogate in {text!a:.60}")


def checked_values(values: object) -> dict[str, Value]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ValueError(f"values must map names to values, such as {{'most': 30}}, not {values!r:.60}")
    return {name: _checked_value(f"values[{name!r:.60}]", value) for name, value in values.items()}


def _checked_value(name: str, value: object) -> Value:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = list(value[: MAX_LIST + 1])
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return _checked_scalar(name, value)
    if len(value) > MAX_LIST:
        raise ValueError(f"{name} has more than {MAX_LIST:,} entries; to name many items, use allow")
    entries = [_checked_scalar(name, entry) for entry in value]
    kinds = {type(entry) for entry in entries if entry is not None}
    if len(kinds) > 1 and kinds != {int, float}:
        raise ValueError(f"{name} mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    return entries


def _checked_scalar(name: str, value: object) -> Scalar:
    if isinstance(value, np.datetime64) and value.dtype != "datetime64[D]":
        value = value.astype("datetime64[us]")  # finer units would become integers
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, Scalar):
        raise ValueError(
            f"{name} must be a number, a text, a boolean, a date or a list of these, not {value!r:.60}"
        )
    if isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise ValueError(f"{name} has a text of {len(value):,} characters, and the most is {MAX_TEXT:,}")
        check_text(name, value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} has an integer that does not fit 64 bits")
    return None if isinstance(value, float) and math.isnan(value) else value
