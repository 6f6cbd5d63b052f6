"""A regular language as a tree. Regular expressions and JSON Schemas are both turned into one."""

import dataclasses
from collections.abc import Iterable

CHARACTERS = 0x110000
SURROGATES = 0xD800, 0xE000

Span = tuple[int, int]  # code points from the first up to the second


class HostOnlyError(Exception):
    """The device path cannot take this source. The message says why."""


@dataclasses.dataclass(frozen=True)
class Chars:
    spans: tuple[Span, ...]  # ascending, and none touch

    @classmethod
    def of(cls, spans: Iterable[Span]) -> "Chars":
        merged: list[Span] = []
        for start, stop in sorted(spans):
            if merged and start <= merged[-1][1]:
                start, before = merged.pop()
                stop = max(stop, before)
            merged.append((start, stop))
        return cls(tuple(merged))

    def __and__(self, other: "Chars") -> "Chars":
        return Chars.of([*self.others().spans, *other.others().spans]).others()

    def others(self) -> "Chars":
        bounds = [0, *(bound for span in self.spans for bound in span), CHARACTERS]
        return Chars(tuple((a, b) for a, b in zip(bounds[::2], bounds[1::2], strict=True) if a < b))


@dataclasses.dataclass(frozen=True)
class Chain:
    parts: tuple["Language", ...] = ()


@dataclasses.dataclass(frozen=True)
class Either:
    parts: tuple["Language", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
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


def literal(text: str) -> Chain:
    return Chain(tuple(Chars(((ord(character), ord(character) + 1),)) for character in text))
