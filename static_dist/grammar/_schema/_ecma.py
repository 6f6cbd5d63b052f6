"""A schema's patterns mean what they do in ECMA-262. This respells them for llguidance, which reads Rust's."""

import functools
import re

_SPACES = r"\t-\r\x20\u00a0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_MEMBERS = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACES}
_SHORTHANDS = {
    **{rf"\{letter}": f"[{members}]" for letter, members in _MEMBERS.items()},
    **{rf"\{letter.upper()}": f"[^{members}]" for letter, members in _MEMBERS.items()},
}
_DOT = r"[^\n\r\u2028\u2029]"
_EMPTY_SETS = {"[]": r"[^\x00-\U0010ffff]", "[^]": r"[\x00-\U0010ffff]"}
# Within a set, Rust gives these characters a meaning: sets nest, and "&&", "--" and "~~" combine them.
_IN_SETS = _SHORTHANDS | {character: "\\" + character for character in "[]&~-^"} | {r"\b": r"\x08"}

_CHARACTER = r"\\[pPxu]\{[^}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|."
_SET_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
# A set ends at its first "]". But "[^]]" is no pattern in ECMA-262's Unicode mode, and means what it does in Python.
_SET = r"\[\^?+(?:\](?=(?:\\.|[^\[\]\\])*+\]))?(?:\\.|[^\]\\])*+\]"
_PIECE = re.compile(rf"\\.|{_SET}|\(\?<?[=!]|\(\?[a-zA-Z-]*[:)]|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?(?P<on>[a-zA-Z]*)-?(?P<off>[a-zA-Z]*)(?P<end>[:)])")

_UNSUPPORTED = {
    **dict.fromkeys(["(?=", "(?!"], "a lookahead"),
    **dict.fromkeys(["(?<=", "(?<!"], "a lookbehind"),
    **dict.fromkeys([r"\b", r"\B"], "a word boundary"),
    **dict.fromkeys([rf"\{name}" for name in "123456789k"], "a backreference"),
}


def unsupported_feature(pattern: str) -> str | None:
    """The first thing in the pattern that neither path enforces."""
    return next((_UNSUPPORTED[piece] for piece in _PIECE.findall(pattern) if piece in _UNSUPPORTED), None)


def has_empty_set(pattern: str) -> bool:
    """Whether it has `[]` or `[^]`, which Python would read as the start of a longer set."""
    return not _EMPTY_SETS.keys().isdisjoint(_PIECE.findall(pattern))


@functools.lru_cache(1024)
def for_engine(pattern: str) -> str:
    pieces = []
    dot_matches_all = [False]  # the flag "s", for each group that is open
    for piece in _PIECE.findall(pattern):
        if flags := _FLAGS.fullmatch(piece):
            setting = "s" in flags["on"] or (dot_matches_all[-1] and "s" not in flags["off"])
            if flags["end"] == ")":
                dot_matches_all.pop()
            dot_matches_all.append(setting)
        elif piece.startswith("("):
            dot_matches_all.append(dot_matches_all[-1])
        elif piece == ")" and len(dot_matches_all) > 1:
            dot_matches_all.pop()
        elif piece == "." and not dot_matches_all[-1]:
            piece = _DOT
        elif piece.startswith("[") and len(piece) > 1:
            piece = _set_for_engine(piece)
        pieces.append(_SHORTHANDS.get(piece, piece))
    return "".join(pieces)


def _set_for_engine(piece: str) -> str:
    if piece in _EMPTY_SETS:
        return _EMPTY_SETS[piece]
    opening = "[^" if piece.startswith("[^") else "["
    members = []
    for first, last in _SET_MEMBER.findall(piece[len(opening) : -1]):
        members.append(_IN_SETS.get(first, first))
        if last:
            is_range = first not in _SHORTHANDS and last not in _SHORTHANDS
            members += ["-" if is_range else r"\-", _IN_SETS.get(last, last)]
    return f"{opening}{''.join(members)}]"
