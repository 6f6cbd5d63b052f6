"""Reads a JSON Schema, walks its subschemas, and refuses what neither path enforces."""

import json
import urllib.parse
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from static_dist._base import unique_keys

MAX_DEPTH = 64
CATALOG = "x-catalog"

Keywords = dict[str, Any]  # a number with a fraction or an exponent is a Decimal, so that none is rounded
Schema = Keywords | bool

_REFUSED = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "extends", "disallow"),
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")

# Patterns for the values of `format` that the device enforces.
HEX = "[0-9a-fA-F]"
FRACTION = r"(\.[0-9]+)?"

_MULTIPLE_OF_FOUR = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_CLOCK}:[0-5][0-9]{FRACTION}(Z|[+-]{_CLOCK})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
}

# For the host. These replace llguidance's own, which allow 29 February in any year and a 61st second in any minute.
_TIME_OR_LEAP_SECOND = f"({_TIME}|23:59:60{FRACTION}(Z|[+-]00:00))"
CALENDAR_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"(?i)^{_TIME_OR_LEAP_SECOND}$",
    "date-time": f"(?i)^{_DATE}T{_TIME_OR_LEAP_SECOND}$",
}


def read_schema(text: str) -> Schema:
    """Words that are no keyword of any draft are annotations, and pass."""
    try:
        root = json.loads(text, object_pairs_hook=unique_keys, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(root, dict | bool):
        raise ValueError(f"a JSON Schema must be an object, not {text:.60}")
    layer: list[object] = [root]
    for _ in range(MAX_DEPTH):
        layer = [child for node in layer for child in _children(node) if isinstance(child, dict | list)]
    if layer:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")
    for schema in subschemas(root):
        for keyword in sorted(_REFUSED.intersection(schema)):
            if keyword != "uniqueItems":
                raise ValueError(f"the schema has the keyword {keyword!r}, which cannot be enforced")
            if schema[keyword] and not holds_names(schema, root):
                raise ValueError(
                    f"the schema has the keyword {keyword!r}, which cannot be enforced unless all items have {CATALOG}"
                )
        if not isinstance(schema.get(CATALOG, False), bool):
            raise ValueError(f"{CATALOG} must be true or false, not {schema[CATALOG]!r:.60}")
    return root


def holds_names(array: Keywords, root: Schema) -> bool:
    """Whether the schema's `items` are names from the catalog, and nothing else."""
    items = array.get("items")
    is_marked = False
    for _ in range(MAX_DEPTH):
        if (
            not isinstance(items, dict)
            or "anyOf" in items
            or items.get("type", "string") not in ("string", ["string"])
        ):
            break
        is_marked |= items.get(CATALOG) is True
        if "$ref" in items:
            items = resolve(items["$ref"], root)
        elif "allOf" in items:
            items = next(iter(_children(items["allOf"])), None)
        else:
            return is_marked
    return False


def subschemas(root: Schema) -> Iterator[Keywords]:
    """The root and each schema that it uses, once each. The caller may change their keywords meanwhile."""
    pending: list[object] = [root]
    seen = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in _HOLD_SCHEMAS:
            value = schema.get(keyword)
            pending += value if isinstance(value, list) else [value]
        for keyword in ("properties", "patternProperties"):
            pending += _children(schema.get(keyword))
        if "$ref" in schema:
            pending.append(resolve(schema["$ref"], root))


def resolve(reference: object, root: Schema) -> Schema:
    """What a `$ref` points to."""
    assert isinstance(root, dict)
    address, _, pointer = str(reference).partition("#")
    own_addresses = {"", *(str(root.get(key, "")).rstrip("#") for key in ("$id", "id"))}
    if address not in own_addresses or pointer[:1] not in ("", "/"):
        raise ValueError(
            f"$ref {reference!r:.80} is not a path within the schema, such as #/$defs/name; nothing is fetched"
        )
    node: Any = root
    for step in urllib.parse.unquote(pointer).split("/")[1:]:
        try:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            raise ValueError(f"$ref {reference!r:.80} leads nowhere") from None
    return node


def respell_bounds(schema: Keywords) -> None:
    """Replaces draft 4's form, in which `exclusiveMinimum` is a flag on `minimum`."""
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema[bound]


def as_double(number: int | str | Decimal) -> Decimal:
    """The number as a program that holds it in 64 bits would print it."""
    return Decimal(repr(float(Decimal(number))))


def _children(node: object) -> Iterable[object]:
    if isinstance(node, dict):
        return node.values()
    return node if isinstance(node, list) else ()
