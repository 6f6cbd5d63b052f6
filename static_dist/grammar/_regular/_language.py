"""A regular language as a tree. Regular expressions and JSON Schemas are both turned into one."""

import dataclasses
from collections.abc import Iterable

CHARACTERS = 0x110000
SURROGATES = (0xD800, 0xE000)

Span = tuple[int, int]  # code points from the first up to the second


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


def literal(text: str) -> Chain:
    return Chain(tuple(Chars(((ord(character), ord(character) + 1),)) for character in text))
