"""Checks that a stranger's text is one scalar expression, made only of what `_allowed` lists.

The check reads DuckDB's own syntax tree of the very query that will run, so the two cannot disagree on its meaning.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from static_dist._base import optional
from static_dist._index.rules import _allowed, _engine

MAX_CHARACTERS = 4096
MAX_DEPTH = 32
TABLE = "items"
_MAX_NODES = 4096
_MAX_WILDCARDS = 2  # LIKE backtracks at each %, and cannot be interrupted within a value
_PARSE_SECONDS = 10.0
_UNICODE_SPACE = r"[\xa0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]"

_Node = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Expression:
    """A checked `where` or `boost`."""

    argument: str  # which of the two it is
    query: str  # selects it from `TABLE`
    columns: tuple[str, ...]  # as they are written
    parameters: frozenset[str]
    scalar_parameters: frozenset[str]  # those that stand where a list may not
    like_parameters: frozenset[str]  # those that are patterns of LIKE


def parse(argument: str, text: object) -> Expression:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"{argument} must be an SQL expression in a string, not {text!r:.60}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"{argument} has {len(text):,} characters, and the most is {MAX_CHARACTERS:,}; "
            "pass long lists in values"
        )
    return _parse(argument, text)


def check_text(argument: str, text: str) -> None:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError(f"{argument} has a NUL or a lone surrogate in {text!a:.60}")


def check_like_pattern(argument: str, pattern: str) -> None:
    if pattern.rstrip("%").count("%") > _MAX_WILDCARDS:
        raise ValueError(
            f"{argument}: a LIKE pattern may have {_MAX_WILDCARDS} % before its end, and {pattern!r:.60} has "
            "more; use regexp_matches"
        )


@functools.lru_cache(maxsize=1024)
def _parse(argument: str, text: str) -> Expression:
    check_text(argument, text)
    text = _with_plain_spaces(argument, text)
    _check_tokens(argument, text)
    query = f"SELECT {text}\nFROM {TABLE}"
    clauses, selected = _syntax_tree(argument, query)
    if clauses != _plain_clauses() or len(selected) != 1:
        raise ValueError(f"{argument} must be one expression, with no other clause or statement")
    checker = _Checker(argument)
    checker.visit(selected[0], depth=1)
    return Expression(
        argument=argument,
        query=query,
        columns=tuple(sorted(checker.columns)),
        parameters=frozenset(checker.parameters),
        scalar_parameters=frozenset(checker.scalar_parameters),
        like_parameters=frozenset(checker.like_parameters),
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


def _syntax_tree(argument: str, query: str) -> tuple[list[_Node], list[_Node]]:
    """Each statement of `query` without what it selects, and what the first one selects."""

    def without_locations(node: _Node) -> _Node:
        return {key: value for key, value in node.items() if not key.startswith("query_location")}

    with _engine.connection(argument, _PARSE_SECONDS) as connection:
        [(serialized,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    try:
        tree = json.loads(serialized, object_hook=without_locations)
    except RecursionError:
        raise _too_deep(argument) from None
    if tree["error"]:
        raise ValueError(f"{argument} is not one SQL expression: {tree['error_message']:.200}")
    statements = [statement["node"] for statement in tree["statements"]]
    selected = [statement.pop("select_list", []) for statement in statements]
    return statements, selected[0]


@functools.cache
def _plain_clauses() -> list[_Node]:
    return _syntax_tree("an expression", f"SELECT 1 FROM {TABLE}")[0]


class _Checker:
    """Walks one expression, and collects the names that it uses."""

    def __init__(self, argument: str):
        self._argument = argument
        self.columns: set[str] = set()
        self.parameters: set[str] = set()
        self.scalar_parameters: set[str] = set()
        self.like_parameters: set[str] = set()

    def visit(self, node: _Node, depth: int, may_be_list: bool = False) -> int:
        """Returns how many nodes this one may become when DuckDB rewrites it."""
        kind = node["type"]
        if depth > MAX_DEPTH:
            raise _too_deep(self._argument)
        if kind not in _allowed.NODE_TYPES:
            raise self._refusal(f"{kind.lower().replace('_', ' ')} is not allowed in an expression")
        if node.get("alias"):
            raise self._refusal(f"unexpected name {node['alias']!r:.60}; is an operator missing before it?")
        operands = [node["child"]] if kind == "OPERATOR_CAST" else list(_operands(node))
        function = node.get("function_name", "").lower()
        if kind == "COLUMN_REF":
            self._column(node["column_names"])
        elif kind == "VALUE_PARAMETER":
            self._parameter(node["identifier"], may_be_list)
        elif kind == "OPERATOR_CAST":
            self._cast(node)
        elif kind == "FUNCTION":
            self._function(function, node, operands)
        if function == "list_value" and operands and not may_be_list:
            raise self._refusal("a list in brackets may only be compared, or searched as by list_has_any")

        takes_lists = function in _allowed.LIST_FUNCTIONS or kind in _allowed.LIST_OPERATORS
        sizes = [self.visit(operand, depth + 1, takes_lists) for operand in operands]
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

    def _cast(self, node: _Node) -> None:
        target = node.get("type_expr") or node["cast_type"]  # the second is from before DuckDB 2
        target = (target.get("type_info") or {}).get("expr") or target
        name = target.get("type_name") or target["id"]
        has_plain_sizes = all(size["type"] == "VALUE_CONSTANT" for size in _operands(target))
        if not _allowed.CAST_TYPES.fullmatch(name) or not has_plain_sizes:
            raise self._refusal(f"a cast to {name:.60} is not allowed")

    def _function(self, name: str, node: _Node, operands: list[_Node]) -> None:
        if name in _allowed.CLOCKS:
            raise clock_refusal(self._argument, f"{name}()")
        if name not in _allowed.FUNCTIONS:
            named = ", ".join(sorted(filter(str.isidentifier, _allowed.FUNCTIONS)))
            raise self._refusal(f"{name!r:.60} is not allowed; the functions are {named}")
        if node["catalog"] or node["schema"] not in ("", "main"):
            raise self._refusal(f"write {name}(...) with nothing before its name")
        if name == "list_value" and not all(map(_is_fixed, operands)):
            raise self._refusal("a list in brackets may hold only constants and values")
        if name in _allowed.PATTERN_FUNCTIONS and len(operands) > 1:
            self._pattern(operands[1], is_like=name in _allowed.LIKE_FUNCTIONS)

    def _pattern(self, node: _Node, is_like: bool) -> None:
        if node["type"] not in ("VALUE_CONSTANT", "VALUE_PARAMETER"):
            raise self._refusal("a pattern must be a constant or one of values")
        if is_like and node["type"] == "VALUE_PARAMETER":
            self.like_parameters.add(node["identifier"])
        elif is_like:
            text = node["literal"]["text"] if "literal" in node else node["value"].get("value")
            check_like_pattern(self._argument, str(text))

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(f"{self._argument}: {cause}")


def clock_refusal(argument: str, name: str) -> ValueError:
    return ValueError(
        f"{argument}: {name} is not allowed, because a rule's result is cached and would go stale; "
        "pass the time in values, as in released > $since"
    )


def _is_fixed(node: _Node) -> bool:
    """Whether a node is a constant or a value, perhaps with a sign or a type."""
    if node["type"] == "OPERATOR_CAST":
        return _is_fixed(node["child"])
    if node.get("function_name") == "-":
        return all(map(_is_fixed, _operands(node)))
    return node["type"] in ("VALUE_CONSTANT", "VALUE_PARAMETER")


def _operands(value: object) -> Iterator[_Node]:
    """The nearest expressions below a node, whatever holds them, so that none can be overlooked."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for child in children:
        if isinstance(child, dict) and "class" in child:
            yield child
        else:
            yield from _operands(child)
