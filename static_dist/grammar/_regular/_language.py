"""A regular language as a tree, which JSON Schemas and regular expressions are both turned into.

An expression goes by way of Python's own parser, so that it means what `re` means.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

CHARACTERS = 0x110000
SURROGATES = (0xD800, 0xE000)

Span = tuple[int, int]  # code points from the first up to the second
MAX_DEPTH = 64
_MAX_SCANS = 100  # each reads all of Unicode

Node = tuple[Any, Any]  # of the parser's tree, which has no published types: an opcode and its arguments

_REFUSED = {
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"\b, \B, or an anchor away from the pattern's ends",
}


class HostOnlyError(Exception):
    """The device path cannot take this source. The message says why."""


@dataclasses.dataclass(frozen=True)
class Chars:
    """One character from a set."""

    spans: tuple[Span, ...]  # ascending, and none touch

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Chars":
        merged: list[Span] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1]:
                start, earlier_stop = merged.pop()
                stop = max(stop, earlier_stop)
            merged.append((start, stop))
        return cls(tuple(merged))

    def __and__(self, other: "Chars") -> "Chars":
        return Chars.of([*self.complement().spans, *other.complement().spans]).complement()

    def __sub__(self, other: "Chars") -> "Chars":
        return self & other.complement()

    def complement(self) -> "Chars":
        bounds = [0, *(bound for span in self.spans for bound in span), CHARACTERS]
        return Chars(tuple((a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b))


@dataclasses.dataclass(frozen=True)
class Chain:
    """Each part in turn."""

    parts: tuple["Language", ...] = ()


@dataclasses.dataclass(frozen=True)
class Either:
    """Any one of the parts."""

    parts: tuple["Language", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    """A part from `least` to `most` times, or without limit, with a separator between."""

    part: "Language"
    least: int
    most: int | None
    separator: "Language" = Chain()


@dataclasses.dataclass(frozen=True)
class Members:
    """Parts in order, with a separator between those that are there."""

    parts: tuple[tuple["Language", bool], ...]  # each with whether it is required
    separator: "Language"


Language = Chars | Chain | Either | Repeat | Members

_ECMA_LINE_ENDS = Chars.of([(0x0D, 0x0E), (0x2028, 0x202A)])  # which only Python's dot matches
_BYTE_ORDER_MARK = Chars.of([(0xFEFF, 0xFF00)])  # a space only to ECMA-262


def literal(text: str) -> Chain:
    return Chain(tuple(Chars(((ord(character), ord(character) + 1),)) for character in text))


@dataclasses.dataclass(frozen=True)
class _Surroundings:
    flags: int
    at_start: bool  # nothing can come before what is being read, so "^" holds
    at_end: bool  # likewise for "$"
    depth: int = 0


def parse(pattern: str) -> Language:
    """The strings for which `re.fullmatch(pattern, string)` holds."""
    tree = _parse_tree(pattern)
    return Reader().chain(tree, _Surroundings(tree.state.flags, at_start=True, at_end=True))


def parse_for_search(pattern: str, reader: "Reader") -> Language:
    """The strings in which `pattern` is found."""
    tree = _parse_tree(pattern)
    nodes = list(tree)
    before: Language = Repeat(Chars(()).complement(), least=0, most=None)
    after = before
    if nodes[:1] == [(_parser.AT, _parser.AT_BEGINNING)]:
        before = Chain()
        del nodes[0]
    if nodes[-1:] == [(_parser.AT, _parser.AT_END)]:
        after = Chain()
        del nodes[-1]
    found = reader.chain(nodes, _Surroundings(tree.state.flags, at_start=False, at_end=False))
    return Chain((before, found, after))


def _parse_tree(pattern: str) -> _parser.SubPattern:
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern is not a regular expression: {error}") from None


class Reader:
    """Reads the parser's trees.

    Validators of schemas differ on the dot, \\d, \\w and \\s. With `portable`, only what they all take is kept.
    """

    def __init__(self, portable: bool = False):
        self._portable = portable
        self._scanned: dict[tuple[Node, int], Chars] = {}

    def chain(self, tree: Iterable[Node], context: _Surroundings) -> Language:
        if context.depth > MAX_DEPTH:
            raise ValueError(f"the pattern is nested more than {MAX_DEPTH} deep")
        nodes = list(tree)
        while context.at_start and nodes and _is_anchor(nodes[0], "BEGINNING"):
            del nodes[0]
        while context.at_end and nodes and _is_anchor(nodes[-1], "END"):
            del nodes[-1]
        parts = []
        for place, node in enumerate(nodes):
            inner = _Surroundings(
                context.flags,
                at_start=context.at_start and place == 0,
                at_end=context.at_end and place == len(nodes) - 1,
                depth=context.depth + 1,
            )
            parts.append(self._node(node, inner))
        return Chain(tuple(parts))

    def _node(self, node: Node, context: _Surroundings) -> Language:
        opcode, arguments = node
        match opcode.name:
            case "BRANCH":
                return Either(tuple(self.chain(part, context) for part in arguments[1]))
            case "SUBPATTERN":
                _, added, removed, part = arguments
                if added & (re.ASCII | re.UNICODE):  # each replaces the other
                    removed |= (re.ASCII | re.UNICODE) & ~added
                return self.chain(
                    part, dataclasses.replace(context, flags=(context.flags | added) & ~removed)
                )
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, part = arguments
                if most != 1:
                    context = dataclasses.replace(context, at_start=False, at_end=False)
                return Repeat(self.chain(part, context), least, None if most == _parser.MAXREPEAT else most)
            case "IN":
                return self._characters((opcode, tuple(arguments)), context.flags)
            case "LITERAL" | "NOT_LITERAL" | "ANY":
                return self._characters(node, context.flags)
            case "ASSERT" | "ASSERT_NOT":
                feature = "a lookahead" if arguments[0] > 0 else "a lookbehind"
            case _:
                feature = _REFUSED.get(opcode.name, opcode.name)
        raise ValueError(f"the pattern has {feature}, which cannot be enforced")

    def _characters(self, node: Node, flags: int) -> Chars:
        members = node[1] if node[0] is _parser.IN else [node]
        is_plain = all(opcode.name in ("LITERAL", "RANGE", "NEGATE") for opcode, _ in members)
        if is_plain and not flags & re.IGNORECASE:
            ranges = [value for opcode, value in members if opcode is _parser.RANGE]
            ranges += [(value, value) for opcode, value in members if opcode is _parser.LITERAL]
            listed = Chars.of((low, high + 1) for low, high in ranges)
            return listed.complement() if members[0][0] is _parser.NEGATE else listed
        if (node, flags) not in self._scanned:
            if len(self._scanned) == _MAX_SCANS:
                raise ValueError(
                    f"the pattern has over {_MAX_SCANS} different letters or sets that need Unicode tables"
                )
            self._scanned[node, flags] = _portable_scan(node, flags) if self._portable else _scan(node, flags)
        return self._scanned[node, flags]


def _is_anchor(node: Node, side: str) -> bool:
    opcode, anchor = node
    return opcode is _parser.AT and side in anchor.name


def _portable_scan(node: Node, flags: int) -> Chars:
    """The characters that match in Python, with Unicode and without, and in ECMA-262."""
    opcode, arguments = node
    found = _scan(node, flags) & _scan(node, (flags & ~re.UNICODE) | re.ASCII)
    if opcode is _parser.ANY:
        return found - _ECMA_LINE_ENDS
    if opcode is _parser.IN and any(kind is _parser.CATEGORY and "SPACE" in v.name for kind, v in arguments):
        return found - _BYTE_ORDER_MARK
    return found


@functools.lru_cache(1024)
def _scan(node: Node, flags: int) -> Chars:
    """Asks `re` which characters match, where case or a category such as \\w decides."""
    opcode, arguments = node
    state = _parser.State()
    one = _parser.SubPattern(state, [(opcode, list(arguments) if opcode is _parser.IN else arguments)])
    runs = _parser.SubPattern(state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one))])
    return Chars(tuple(match.span() for match in _compiler.compile(runs, flags).finditer(_every_character())))


@functools.cache
def _every_character() -> str:
    return np.arange(CHARACTERS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
