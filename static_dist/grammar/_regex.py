"""From a regular expression to a language, by way of Python's own parser, so that it means what `re` means."""

import functools
import re
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from static_dist.grammar._language import CHARACTERS, SURROGATES, Chain, Chars, Either, Language, Repeat

MAX_DEPTH = 64
_MAX_SCANS = 100  # each takes some 20 ms
_LINE_ENDS = Chars.of([(0x0D, 0x0E), (0x2028, 0x202A)])  # which a dot does not match in JavaScript
_REFUSED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": r"\b, \B, or an anchor away from the pattern's ends",
}


def parse(pattern: str) -> Language:
    """The strings for which `re.fullmatch(pattern, string)` holds."""
    tree = _tree(pattern)
    return Reader().chain(tree, tree.state.flags, True, True, 0)


def parse_for_schema(pattern: str, reader: "Reader") -> Language:
    """The strings in which `pattern` is found."""
    tree, anything = _tree(pattern), Repeat(Chars(()).others(), 0, None)
    items = list(tree)
    opens, closes = (
        items[:1] == [(_parser.AT, _parser.AT_BEGINNING)],
        items[-1:] == [(_parser.AT, _parser.AT_END)],
    )
    found = reader.chain(items[opens : len(items) - closes], tree.state.flags, False, False, 0)
    return Chain((Chain() if opens else anything, found, Chain() if closes else anything))


def _tree(pattern: str) -> Any:
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the pattern is not a regular expression: {error}") from None


class Reader:
    """`first` and `last` say that nothing can come before, or after, what is being read.

    Validators of schemas differ on \\d, \\w and \\s. With `portable`, only what they all take is kept.
    """

    def __init__(self, portable: bool = False):
        self._portable = portable
        self._scanned: dict[Any, Chars] = {}

    def chain(self, tree: Any, flags: int, first: bool, last: bool, depth: int) -> Language:
        if depth > MAX_DEPTH:
            raise ValueError(f"the pattern is nested more than {MAX_DEPTH} deep")
        items = list(tree)
        while first and items and items[0][0] is _parser.AT and "BEGINNING" in items[0][1].name:
            del items[0]
        while last and items and items[-1][0] is _parser.AT and "END" in items[-1][1].name:
            del items[-1]
        return Chain(
            tuple(
                self._item(
                    kind, value, flags, first and place == 0, last and place == len(items) - 1, depth + 1
                )
                for place, (kind, value) in enumerate(items)
            )
        )

    def _item(self, kind: Any, value: Any, flags: int, first: bool, last: bool, depth: int) -> Language:
        match kind.name:
            case "BRANCH":
                return Either(tuple(self.chain(part, flags, first, last, depth) for part in value[1]))
            case "SUBPATTERN":
                _, added, removed, part = value
                flags &= ~(re.ASCII | re.UNICODE) if added & (re.ASCII | re.UNICODE) else -1
                return self.chain(part, (flags | added) & ~removed, first, last, depth)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, part = value
                inner = self.chain(part, flags, first and most == 1, last and most == 1, depth)
                return Repeat(inner, least, None if most == _parser.MAXREPEAT else most)
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                return self._characters(kind, tuple(value) if kind is _parser.IN else value, flags)
        raise ValueError(f"the pattern has {_REFUSED.get(kind.name, kind.name)}, which cannot be enforced")

    def _characters(self, kind: Any, value: Any, flags: int) -> Chars:
        members = value if kind is _parser.IN else [(kind, value)]
        if not flags & re.IGNORECASE and all(k.name in ("LITERAL", "RANGE", "NEGATE") for k, _ in members):
            ends = [v if k is _parser.RANGE else (v, v) for k, v in members if k is not _parser.NEGATE]
            listed = Chars.of((low, high + 1) for low, high in ends)
            return listed.others() if members[0][0] is _parser.NEGATE else listed
        if (key := (kind, value, flags)) not in self._scanned:
            if len(self._scanned) == _MAX_SCANS:
                raise ValueError(
                    f"the pattern has over {_MAX_SCANS} different letters or sets that need Unicode tables"
                )
            found = _scan(*key)
            if self._portable:
                found &= _scan(kind, value, flags & ~re.UNICODE | re.ASCII)
                found &= _LINE_ENDS.others() if kind is _parser.ANY else found
            self._scanned[key] = found
        return self._scanned[key]


@functools.lru_cache(1024)
def _scan(kind: Any, value: Any, flags: int) -> Chars:
    """Asks `re` which characters match, where case or a category such as \\w decides."""
    state = _parser.State()
    one = _parser.SubPattern(state, [(kind, list(value) if kind is _parser.IN else value)])
    runs = _parser.SubPattern(state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, one))])
    return Chars(tuple(match.span() for match in _compiler.compile(runs, flags).finditer(_every_character())))


@functools.cache
def _every_character() -> str:
    return np.arange(CHARACTERS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def as_lark(language: Language) -> str:
    """A grammar for the host's engine, with every set spelled out, since its own \\w and case rules differ."""
    sets: dict[Chars, str] = {}

    def spelled(part: Language) -> str:
        match part:
            case Chars():
                return sets.setdefault(part, f"SET_{len(sets)}")
            case Chain(parts):
                return f"({' '.join(map(spelled, parts))})" if parts else '""'
            case Either(parts):
                return f"({' | '.join(map(spelled, parts))})"
            case Repeat(inner, least, most):
                return '""' if most == 0 else f"({spelled(inner)}{{{least},{'' if most is None else most}}})"
        raise AssertionError(part)

    lines = ["start: TEXT", f"TEXT: {spelled(language)}"]
    for chars, name in sets.items():
        spans = (chars & Chars((SURROGATES,)).others()).spans
        listed = "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in spans)
        lines.append(f"{name}: /[{listed or 'a&&b'}]/")
    return "\n".join(lines)
