"""The languages of JSON's scalars: literals, numbers within bounds, and strings by length or by pattern."""

import functools
import json
import math
from typing import Any

from static_dist.grammar import _regex
from static_dist.grammar._language import Chain, Chars, Either, HostOnlyError, Language, Repeat, literal

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"[0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD]([0-7]{_HEX}{{2}}|[89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_CHARACTER = _regex.parse(rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u({_ESCAPE}))')
_NEED_ESCAPES = Chars.of([(0, 0x20), (0x22, 0x23), (0x5C, 0x5D)])
_FRACTION = r"(\.[0-9]+)?"

_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_CLOCK}:[0-5][0-9]{_FRACTION}(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}


def written(value: Any) -> Language:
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
                return Either(
                    (part & _NEED_ESCAPES.others(), *(literal(json.dumps(chr(c))[1:-1]) for c in codes))
                )
            case Repeat(inner, least, most):
                return Repeat(escaped(inner), least, most)
        assert isinstance(part, Chain | Either)
        return type(part)(tuple(map(escaped, part.parts)))

    try:
        return enclosed('""', escaped(_regex.parse_for_schema(pattern, reader)))
    except ValueError as error:
        raise HostOnlyError(f"a 'pattern' is beyond the device: {error}") from None


def number(schema: dict[str, Any], whole: bool) -> Language:
    """A number with bounds has no exponent, and if it need not be whole, they must be whole and inclusive."""
    given = {key: schema[key] for key in BOUNDS if key in schema}
    if not given:
        return _regex.parse("-?(0|[1-9][0-9]*)" + ("" if whole else rf"{_FRACTION}([eE][+-]?[0-9]+)?"))
    for key, bound in given.items():
        plain = whole or (key in BOUNDS[:2] and bound % 1 == 0)
        if isinstance(bound, bool) or abs(bound) > (2**64 if whole else 2**53) or not plain:
            raise HostOnlyError(f"the schema has {key}: {json.dumps(bound)} on a number")
    lows = [
        math.ceil(b) if key == "minimum" else math.floor(b) + 1
        for key, b in given.items()
        if key in BOUNDS[::2]
    ]
    highs = [
        math.floor(b) if key == "maximum" else math.ceil(b) - 1
        for key, b in given.items()
        if key in BOUNDS[1::2]
    ]
    low, high = max(lows, default=None), min(highs, default=None)

    def sizes(low: int, high: int | None) -> list[str]:
        """Patterns for the numbers from `low`, which is not negative, to `high`."""
        if whole or high is None:
            return [digits + ("" if whole else _FRACTION) for digits in _between(low, high)]
        return [digits + _FRACTION for digits in _between(low, high - 1)] + [rf"{high}(\.0+)?"] * (
            low <= high
        )

    patterns = sizes(max(0, low or 0), high)
    if low is None or low < 0:
        patterns += ["-" + each for each in sizes(max(0, -(high or 0)), None if low is None else -low)]
    return Either(tuple(map(_regex.parse, patterns)))


def _between(low: int, high: int | None) -> list[str]:
    """Patterns for the whole numbers from `low` to `high`, each the longest run that ends in free digits."""
    if high is None:
        digits = len(str(low))
        return [*_between(low, 10**digits - 1), f"[1-9][0-9]{{{digits},}}"]
    patterns = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        patterns.append(f"{low // 10**free}[0-9]{{{free}}}")
        low += 10**free
    return patterns
