"""What a grammar is compiled from. Each kind of source gives a language for the device and a matcher for the host."""

import re
from typing import Protocol

from static_dist._hub import Tokenizer
from static_dist.grammar._matcher import Matcher
from static_dist.grammar._regular import _regex
from static_dist.grammar._regular._language import (
    SURROGATES,
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Repeat,
)

# In Lark: a string, a comment, a pattern, or else a token that is named as in <think>.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*+"|//.*|#.*|/(?:\\.|[^/\\])++/|(?P<token><[^<>\s]++>)')


class GrammarSource(Protocol):
    def __init__(self, text: str, tokenizer: Tokenizer): ...

    def language(self) -> Language:
        """Raises HostOnlyError if the device cannot take this source."""

    def matcher(self) -> Matcher: ...


class PatternSource:
    def __init__(self, text: str, tokenizer: Tokenizer):
        self._language = _regex.parse(text)
        self._tokenizer = tokenizer

    def language(self) -> Language:
        return self._language

    def matcher(self) -> Matcher:
        return Matcher(_as_lark(self._language), self._tokenizer, "the pattern")


class LarkSource:
    def __init__(self, text: str, tokenizer: Tokenizer):
        self._text = text
        self._tokenizer = tokenizer

    def language(self) -> Language:
        raise HostOnlyError("a Lark grammar may be context-free")

    def matcher(self) -> Matcher:
        return Matcher(_LARK_PIECE.sub(self._by_number, self._text), self._tokenizer, "the grammar")

    def _by_number(self, piece: re.Match[str]) -> str:
        """llguidance finds only special tokens by name, but any token by its number."""
        token = self._tokenizer.added_tokens.get(piece["token"])
        return piece[0] if token is None or token in self._tokenizer.special_tokens else f"<[{token}]>"


def _as_lark(language: Language) -> str:
    """A grammar for the host's engine, with every set spelled out, since its own \\w and case rules differ."""
    set_names: dict[Chars, str] = {}

    def spelled(part: Language) -> str:
        match part:
            case Chars():
                return set_names.setdefault(part, f"SET_{len(set_names)}")
            case Chain(parts):
                return f"({' '.join(map(spelled, parts))})" if parts else '""'
            case Either(parts):
                return f"({' | '.join(map(spelled, parts))})"
            case Repeat(inner, least, most):
                return '""' if most == 0 else f"({spelled(inner)}{{{least},{'' if most is None else most}}})"
        raise AssertionError(part)

    lines = ["start: TEXT", f"TEXT: {spelled(language)}"]
    for chars, name in set_names.items():
        spans = (chars - Chars((SURROGATES,))).spans
        listed = "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in spans)
        lines.append(f"{name}: /[{listed or 'a&&b'}]/")  # "a and b" is the empty set
    return "\n".join(lines)
