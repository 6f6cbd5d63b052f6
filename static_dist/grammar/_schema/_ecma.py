"""A schema's patterns mean what they do in ECMA-262. This respells them for llguidance, which reads Rust's.

The same engine searches finished strings, since it does not backtrack: a pattern can keep Python's `re` busy for ever.
"""

import functools
import re

from static_dist.grammar._engine import Recognizer, byte_tokenizer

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

_CHARACTER = r"\\[pPxu]\{[^}]{0,64}\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|."
_SET_MEMBER = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
# A set ends at its first "]". But "[^]]" is no pattern in ECMA-262's Unicode mode, and means what it does in Python.
_SET = r"\[\^?+(?:\](?=(?:\\.|[^\[\]\\])*+\]))?(?:\\.|[^\]\\])*+\]"
# A set that is never closed takes the rest as one piece, which keeps the time linear. The engine then refuses it.
_PIECE = re.compile(rf"\\.|{_SET}|\[.*|\(\?<?[=!]|\(\?[a-zA-Z-]*[:)]|.", re.DOTALL)
_FLAGS = re.compile(r"\(\?(?P<on>[a-zA-Z]*)-?(?P<off>[a-zA-Z]*)(?P<end>[:)])")

# To search a text, bytes that no UTF-8 has are put around it, and the anchors match those.
_TEXT_START = b"\xfe"
_TEXT_END = b"\xfd"
_ANCHORS = {**dict.fromkeys(["^", r"\A"], r"(?-u:\xfe)"), **dict.fromkeys(["$", r"\z"], r"(?-u:\xfd)")}
_ANY_BYTES = "(?s-u:.)*"
_LARK_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r"}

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


def for_masks(pattern: str) -> str:
    """llguidance lets `\\"` and `\\\\` into any set that has every control character, so `[^"]` must lose one."""

    def guarded(piece: str) -> str:
        is_negated_set = piece.startswith("[^") and piece.endswith("]")
        lacks_a_mark = is_negated_set and ('"' in piece or "\\\\" in piece)
        return rf"[{piece}--\x00]" if lacks_a_mark else piece

    return "".join(map(guarded, _respelled_pieces(pattern)))


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches anywhere in the text."""
    recognizer, anchors = _searcher(pattern)
    return recognizer.accepts(_TEXT_START * anchors + text.encode() + _TEXT_END * anchors)


@functools.lru_cache(1024)
def _searcher(pattern: str) -> tuple[Recognizer, int]:
    """Also counts the anchors, each of which takes a byte of its own."""
    pieces = _respelled_pieces(pattern)
    body = "".join(_ANCHORS.get(piece, piece) for piece in pieces)
    body = re.sub(r"\\.|[/\n\r]", lambda found: _LARK_ESCAPES.get(found[0], found[0]), body)
    lark = f'%llguidance {{"allow_invalid_utf8": true}}\nstart: /{_ANY_BYTES}(?u:{body}){_ANY_BYTES}/'
    return Recognizer(lark, byte_tokenizer()), sum(piece in _ANCHORS for piece in pieces)


def _respelled_pieces(pattern: str) -> list[str]:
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
        elif re.fullmatch(_SET, piece, re.DOTALL):
            piece = _set_for_engine(piece)
        pieces.append(_SHORTHANDS.get(piece, piece))
    return pieces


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
