"""How a catalog spells its codes as tokens, such as <a_12>."""

import re

from static_dist._catalog.rows._id_text import LevelTags

_NUMBERED_TOKEN = re.compile(r"(.*?)(\d+)(\|?>)", re.ASCII)
_NUMBER_FIELD = re.compile(r"\{.*\}")


class Spelling:
    """Collects the distinct tokens at each level."""

    def __init__(self) -> None:
        self._tokens: set[tuple[int, str]] = set()

    def add(self, tokens: LevelTags) -> None:
        self._tokens.update(tokens)

    def formats(self) -> tuple[str, ...] | None:
        """A template for each level; None if there are no tokens, or if no template fits some level."""
        levels: dict[int, list[str]] = {}
        for level, token in sorted(self._tokens):
            levels.setdefault(level, []).append(token)
        formats = [_format_of(level, tokens) for level, tokens in levels.items()]
        return tuple(filter(None, formats)) if formats and all(formats) else None

    def check_like(self, formats: tuple[str, ...]) -> None:
        """Refuses tokens that are not spelled in an index's way. Zeros before a number make no difference."""
        for level, token in sorted(self._tokens):
            if level >= len(formats):
                return
            before, digits, after = _split(token)
            if _NUMBER_FIELD.split(formats[level]) != [before, after]:
                raise ValueError(
                    f"the catalog spells a code at level {level} as {token}, but the index was built from codes "
                    f"such as {formats[level].format(int(digits))}; are these another model's IDs?"
                )


def _split(token: str) -> tuple[str, str, str]:
    match = _NUMBERED_TOKEN.fullmatch(token)
    assert match is not None
    return match[1], match[2], match[3]


def _format_of(level: int, tokens: list[str]) -> str | None:
    parts = [_split(token) for token in tokens]
    first_with_code: dict[int, str] = {}
    for token, (before, digits, _) in zip(tokens, parts, strict=True):
        other = first_with_code.setdefault(int(digits), token)
        if _split(other)[0] != before:
            raise ValueError(
                f"the tokens {other} and {token} would both be the code {int(digits)} at level {level}; "
                "spell each level in one way, or set tokenizer to one that has these tokens"
            )
    before, _, after = parts[0]
    width = min(len(digits) for _, digits, _ in parts)
    for field in ("{}", f"{{:0{width}d}}"):
        template = before + field + after
        if [template.format(int(digits)) for _, digits, _ in parts] == tokens:
            return template
    return None
