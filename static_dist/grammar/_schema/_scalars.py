"""The languages of JSON's scalars: literals, numbers within bounds, and strings by length or by pattern."""

import functools
import json
import math
from decimal import Decimal

from static_dist.grammar._regular import _regex
from static_dist.grammar._regular._language import (
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Repeat,
    literal,
)
from static_dist.grammar._schema import _ecma
from static_dist.grammar._schema._document import Keywords, as_double
from static_dist.grammar._schema._formats import FORMATS, FRACTION, HEX

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

Scalar = str | int | Decimal | bool | None

# After "\u": a character that is no surrogate, or a whole pair of them.
_ESCAPE = rf"[0-9a-cA-Ce-fE-F]{HEX}{{3}}|[dD]([0-7]{HEX}{{2}}|[89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}})"
_CHARACTER = _regex.parse(rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u({_ESCAPE}))')
_NEED_ESCAPES = Chars.of([(0, 0x20), (0x22, 0x23), (0x5C, 0x5D)])


def as_json(value: Scalar) -> Language:
    """One spelling of the value."""
    if isinstance(value, Decimal):
        return literal(repr(float(value)) if value == as_double(value) else str(value))
    return literal(json.dumps(value, ensure_ascii=False))


def enclosed(marks: str, inner: Language) -> Language:
    return Chain((literal(marks[0]), inner, literal(marks[1])))


def string(least: int = 0, most: int | None = None) -> Language:
    return enclosed('""', Repeat(_CHARACTER, least, most))


@functools.cache
def formatted(name: str) -> Language:
    if name not in FORMATS:
        raise HostOnlyError(f"the schema has the format {name!r}")
    return enclosed('""', _regex.parse(FORMATS[name]))


def matching(pattern: str, reader: _regex.Reader) -> Language:
    """The strings that hold a match, with an escape only where JSON needs one."""

    @functools.cache
    def escaped(part: Language) -> Language:
        match part:
            case Chars():
                codes = [code for span in (part & _NEED_ESCAPES).spans for code in range(*span)]
                escapes = [literal(json.dumps(chr(code))[1:-1]) for code in codes]
                return Either((part - _NEED_ESCAPES, *escapes))
            case Repeat(inner, least, most):
                return Repeat(escaped(inner), least, most)
        assert isinstance(part, Chain | Either)
        return type(part)(tuple(map(escaped, part.parts)))

    if _ecma.has_empty_set(pattern):
        raise HostOnlyError("a 'pattern' has the set [] or [^]")
    try:
        return enclosed('""', escaped(_regex.parse_for_search(pattern, reader)))
    except ValueError as error:
        raise HostOnlyError(f"a 'pattern' is beyond the device: {error}") from None


def number(schema: Keywords, *, whole: bool) -> Language:
    """A number with bounds has no exponent, and if it need not be whole, they must be whole and inclusive."""
    if schema.keys().isdisjoint(BOUNDS):
        return _regex.parse("-?(0|[1-9][0-9]*)" + ("" if whole else rf"{FRACTION}([eE][+-]?[0-9]+)?"))
    low, high = _whole_bounds(schema, whole=whole)
    patterns = _magnitudes(max(0, low or 0), high, whole=whole)
    if low is None or low < 0:
        negatives = _magnitudes(max(0, -(high or 0)), None if low is None else -low, whole=whole)
        patterns += ["-" + pattern for pattern in negatives]
    return Either(tuple(map(_regex.parse, patterns)))


def _whole_bounds(schema: Keywords, *, whole: bool) -> tuple[int | None, int | None]:
    """The least and the greatest whole number allowed, whether or not a reader rounds the bounds to 64 bits."""
    lows = []
    highs = []
    for keyword in filter(schema.__contains__, BOUNDS):
        bound = schema[keyword]
        exclusive = keyword.startswith("exclusive")
        too_large = abs(bound) > (2**64 if whole else 2**53)
        if isinstance(bound, bool) or too_large or (not whole and (exclusive or bound != int(bound))):
            raise HostOnlyError(f"the schema has {keyword}: {json.dumps(bound, default=float)} on a number")
        readings: list[float | Decimal] = [bound, float(bound)] if isinstance(bound, Decimal) else [bound]
        for reading in readings:
            if keyword in ("minimum", "exclusiveMinimum"):
                lows.append(math.floor(reading) + 1 if exclusive else math.ceil(reading))
            else:
                highs.append(math.ceil(reading) - 1 if exclusive else math.floor(reading))
    return max(lows, default=None), min(highs, default=None)


def _magnitudes(low: int, high: int | None, *, whole: bool) -> list[str]:
    """Patterns for the numbers from `low`, which is not negative, to `high`."""
    if whole:
        return _integers(low, high)
    if high is None:
        return [digits + FRACTION for digits in _integers(low, None)]
    if high < low:
        return []
    return [*(digits + FRACTION for digits in _integers(low, high - 1)), rf"{high}(\.0+)?"]


def _integers(low: int, high: int | None) -> list[str]:
    """Patterns for the whole numbers from `low` to `high`, each the longest run that ends in free digits."""
    if high is None:
        digits = len(str(low))
        return [*_integers(low, 10**digits - 1), f"[1-9][0-9]{{{digits},}}"]
    patterns = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        patterns.append(f"{low // 10**free}[0-9]{{{free}}}")
        low += 10**free
    return patterns
