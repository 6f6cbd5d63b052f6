"""Turns a JSON Schema into a regular language, where there is one whose every text is valid."""

import functools
import json
import math
from decimal import MAX_PREC, Context, Decimal

from static_dist.grammar._regular import _language
from static_dist.grammar._regular._language import (
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Members,
    Repeat,
    literal,
)
from static_dist.grammar._schema import _document, _ecma
from static_dist.grammar._schema._document import FRACTION, HEX, Keywords, Schema, as_double, resolve

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_MAX_WORK = 400_000  # in characters of literal text, once references are replaced
_WORK_PER_CHARACTER = {"enum": 1, "const": 1, "pattern": 20, **dict.fromkeys(BOUNDS, 100)}

_EXACT_DIGITS = 15  # 64 bits tell any two such numbers apart

_LENGTHS = {"minLength", "maxLength"}
_ON_DEVICE = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "pattern", "format", *_LENGTHS, *BOUNDS),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
}
_ON_HOST = {"oneOf", "prefixItems", "patternProperties", "multipleOf", "minProperties", "maxProperties"}

# One optional space follows a comma or a colon. With free whitespace, a model can fill its length with nothing.
COMMA = ", ?"
COLON = ": ?"
_COMMA = _language.parse(COMMA)
_COLON = _language.parse(COLON)
TYPES_OF = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    Decimal: {"number"},
    str: {"string"},
}

Ancestors = tuple[Keywords, ...]  # the schemas from the root down to the one being read

Scalar = str | int | Decimal | bool | None

# After "\u": a character that is no surrogate, or a whole pair of them.
_ESCAPE = rf"[0-9a-cA-Ce-fE-F]{HEX}{{3}}|[dD]([0-7]{HEX}{{2}}|[89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}})"
_CHARACTER = _language.parse(rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u({_ESCAPE}))')
_NEED_ESCAPES = Chars.of([(0, 0x20), (0x22, 0x23), (0x5C, 0x5D)])


class Translator:
    """For a schema from `read_schema` that the host's engine has found well-formed."""

    def __init__(self, root: Schema):
        self._root = root
        self._work = 0
        self._reader = _language.Reader(portable=True)

    def language(self, schema: Schema, ancestors: Ancestors = ()) -> Language:
        if any(schema is outer for outer in ancestors):
            raise HostOnlyError("the schema is recursive")
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        self._count_work(schema, depth=len(ancestors))
        if others := sorted(_ON_HOST.intersection(schema)):
            raise HostOnlyError(f"the schema has the keyword {others[0]!r}")
        used = _ON_DEVICE.intersection(schema)
        ancestors = (*ancestors, schema)
        if joining := sorted(used & {"$ref", "anyOf", "allOf"}):
            if len(used) > 1 or len(schema.get("allOf", ())) > 1:
                raise HostOnlyError(f"the schema intersects {joining[0]!r} with other keywords")
            parts = (
                [referred(schema["$ref"], ancestors, self._root)] if "$ref" in used else schema[joining[0]]
            )
            return Either(tuple(self.language(part, ancestors) for part in parts))
        types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
        if used & {"enum", "const"}:
            return _listed(schema, types)
        if not types:
            types = [name for key, name in (("properties", "object"), ("items", "array")) if key in schema]
        if not types:
            raise HostOnlyError("part of the schema has no 'type', and so allows JSON of any depth")
        return Either(tuple(self._of_type(name, schema, ancestors) for name in types))

    def _count_work(self, schema: Keywords, depth: int) -> None:
        self._work += 20 + sum(map(len, schema.get("properties", ())))
        for keyword in _WORK_PER_CHARACTER.keys() & schema.keys():
            self._work += _WORK_PER_CHARACTER[keyword] * len(str(schema[keyword]))
        if self._work > _MAX_WORK or depth > _document.MAX_DEPTH:
            raise HostOnlyError("the schema is too large for the device")

    def _of_type(self, name: str, schema: Keywords, ancestors: Ancestors) -> Language:
        match name:
            case "null":
                return as_json(None)
            case "boolean":
                return Either((as_json(True), as_json(False)))
            case "integer" | "number":
                return number(schema, whole=name == "integer")
            case "string":
                return self._string(schema)
            case "array":
                if isinstance(items := schema.get("items", True), list):
                    raise HostOnlyError("the schema has a list under 'items'")
                least, most = counts(schema, "Items")
                return enclosed("[]", Repeat(self.language(items, ancestors), least, most, separator=_COMMA))
        return enclosed("{}", self._members(schema, ancestors))

    def _string(self, schema: Keywords) -> Language:
        shapes = schema.keys() & {"pattern", "format"}
        if not shapes:
            return string(*counts(schema, "Length"))
        if len(shapes) > 1 or _LENGTHS.intersection(schema):
            raise HostOnlyError("a string has more than one of a 'pattern', a 'format' and a length")
        if "format" in shapes:
            return formatted(schema["format"])
        return matching(schema["pattern"], self._reader)

    def _members(self, schema: Keywords, ancestors: Ancestors) -> Language:
        """An object has its declared keys only. If it declares none, it has any keys, all with one schema."""

        def member(key: Language, value: Schema) -> Language:
            return Chain((key, _COLON, self.language(value, ancestors)))

        declared = schema.get("properties", {})
        required = schema.get("required", [])
        if set(required) - set(declared):
            raise HostOnlyError("an object requires keys that its 'properties' do not declare")
        if not declared:
            any_key = self._string(schema.get("propertyNames", {}))  # which only a narrowed schema has
            any_member = member(any_key, schema.get("additionalProperties", True))
            return Repeat(any_member, least=0, most=None, separator=_COMMA)
        members = tuple((member(as_json(key), value), key in required) for key, value in declared.items())
        return Members(members, separator=_COMMA)


def referred(reference: str, ancestors: Ancestors, root: Schema) -> Schema:
    ids = [str(outer.get(key, "#")) for outer in ancestors[1:] for key in ("$id", "id")]
    if not all(name.startswith("#") for name in ids):
        raise HostOnlyError("a $ref stands under an id of its own")
    return resolve(reference, root)


def counts(schema: Keywords, what: str) -> tuple[int, int | None]:
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _listed(schema: Keywords, types: list[str] | None) -> Language:
    """The values of an `enum` or a `const` that the schema's other keywords allow."""
    values: list[Scalar] = schema["enum"] if "enum" in schema else [schema["const"]]
    if others := sorted(schema.keys() & {"pattern", "format", *BOUNDS}):
        raise HostOnlyError(f"the schema intersects an 'enum' or 'const' with {others[0]!r}")
    if {"enum", "const"} <= schema.keys() or any(type(value) not in TYPES_OF for value in values):
        raise HostOnlyError("the schema has an 'enum' or 'const' that is not a plain list of scalars")
    if types is not None and "number" not in types:  # to draft 4, 1.0 is no integer
        values = [int(v) if isinstance(v, Decimal) and v == int(v) else v for v in values]
    least, most = counts(schema, "Length")

    def fits(value: Scalar) -> bool:
        if isinstance(value, str) and (len(value) < least or (most is not None and len(value) > most)):
            return False
        return types is None or not TYPES_OF[type(value)].isdisjoint(types)

    return Either(tuple(map(as_json, filter(fits, values))))


def as_json(value: Scalar) -> Language:
    """One spelling of the value."""
    if isinstance(value, Decimal):
        return literal(repr(float(value)) if value == as_double(value) else str(value))
    return literal(json.dumps(value, ensure_ascii=False))


def enclosed(marks: str, inner: Language) -> Language:
    return Chain((literal(marks[0]), inner, literal(marks[1])))


def separated(part: Language) -> Language:
    return Chain((_COMMA, part))


def string(least: int = 0, most: int | None = None) -> Language:
    return enclosed('""', Repeat(_CHARACTER, least, most))


@functools.cache
def formatted(name: str) -> Language:
    if name not in _document.FORMATS:
        raise HostOnlyError(f"the schema has the format {name!r}")
    return enclosed('""', _language.parse(_document.FORMATS[name]))


def matching(pattern: str, reader: _language.Reader) -> Language:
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
        return enclosed('""', escaped(_language.parse_for_search(pattern, reader)))
    except ValueError as error:
        raise HostOnlyError(f"a 'pattern' is beyond the device: {error}") from None


def number(schema: Keywords, *, whole: bool) -> Language:
    """A number with bounds has no exponent, and if it need not be whole, they must be whole and inclusive."""
    if schema.keys().isdisjoint(BOUNDS):
        return _language.parse("-?(0|[1-9][0-9]*)" + ("" if whole else rf"{FRACTION}([eE][+-]?[0-9]+)?"))
    low, high = _whole_bounds(schema, whole=whole)
    patterns = _magnitudes(max(0, low or 0), high, whole=whole)
    if low is None or low < 0:
        negatives = _magnitudes(max(0, -(high or 0)), None if low is None else -low, whole=whole)
        patterns += ["-" + pattern for pattern in negatives]
    return Either(tuple(map(_language.parse, patterns)))


def short_number(schema: Keywords, *, whole: bool) -> Language:
    """`number` for any bounds. Near a bound it has few enough digits that no reader rounds it past."""
    lows = [
        (Decimal(schema[key]), key != "minimum") for key in ("minimum", "exclusiveMinimum") if key in schema
    ]
    highs = [
        (Decimal(schema[key]).copy_negate(), key != "maximum")
        for key in ("maximum", "exclusiveMaximum")
        if key in schema
    ]

    def least(bounds: list[tuple[Decimal, bool]], places: int) -> float:
        """The least multiple of 10 ** -places that meets these lower bounds, in that unit."""
        units = [-math.inf]
        for bound, exclusive in bounds:
            if bound >= 10**_EXACT_DIGITS:
                raise HostOnlyError(f"a number must have over {_EXACT_DIGITS} digits to meet its bounds")
            bound = max(bound, Decimal(-(10**_EXACT_DIGITS)))
            for reading in (each.scaleb(places, Context(MAX_PREC)) for each in (bound, as_double(bound))):
                units.append(math.floor(reading) + 1 if exclusive else math.ceil(reading))
        return max(units)

    inner = {"minimum": least(lows, 0), "maximum": -least(highs, 0)}
    inner = {keyword: bound for keyword, bound in inner.items() if math.isfinite(bound)}
    patterns = []
    # Outside the whole bounds there are fractions, between `unit` and the whole number after it.
    for unit in () if whole else {int(bound) - (key == "minimum") for key, bound in inner.items()}:
        head = str(unit) if unit >= 0 else f"-{-unit - 1}"
        finest = max(-int(bound.as_tuple().exponent) for bound, _ in lows + highs)
        for places in range(1, 1 + min(max(6, finest + 1), _EXACT_DIGITS - len(head))):
            one = 10**places
            low = int(max(least(lows, places), unit * one)) - unit * one
            high = int(min(-least(highs, places), (unit + 1) * one)) - unit * one
            low, high = (low, high) if unit >= 0 else (one - high, one - low)
            # The leading 1 keeps a fraction's zeros.
            patterns += [
                rf"{head}\.{digits[1:]}" for digits in _integers(one + low, one + min(high, one - 1))
            ]
    is_empty = inner.get("minimum", -math.inf) > inner.get("maximum", math.inf)
    return Either((*(() if is_empty else [number(inner, whole=whole)]), *map(_language.parse, patterns)))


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
