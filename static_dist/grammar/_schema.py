"""Checks a JSON Schema, and turns the part of the standard that is regular into a language."""

import json
import urllib.parse
from collections.abc import Iterator
from typing import Any

from static_dist.grammar import _regex
from static_dist.grammar._language import Chain, Either, HostOnlyError, Language, Members, Repeat, literal

MAX_DEPTH = 64
_MAX_INLINED = 20_000  # schemas, once references are replaced

_ON_DEVICE = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "minLength", "maxLength"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
}
_ON_HOST = {
    *("oneOf", "pattern", "format", "prefixItems", "additionalItems", "patternProperties", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minProperties", "maxProperties"),
}
_NOWHERE = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "extends", "disallow"),
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")

# One optional space follows a comma or a colon. With free whitespace, a model can fill its length with nothing.
COMMA, COLON = ", ?", ": ?"
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"[0-9a-cA-Ce-fE-F]{_HEX}{{3}}|[dD]([0-7]{_HEX}{{2}}|[89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_CHARACTER = _regex.parse(rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u({_ESCAPE}))')
_COMMA, _COLON = _regex.parse(COMMA), _regex.parse(COLON)
_SCALARS = {
    "null": literal("null"),
    "boolean": _regex.parse("true|false"),
    "integer": _regex.parse("-?(0|[1-9][0-9]*)"),
    "number": _regex.parse(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
}
_TYPES_OF = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
}


def check(root: Any) -> None:
    """Refuses what neither path enforces. Words that are no keyword of any draft are annotations."""
    if not isinstance(root, dict | bool):
        raise ValueError(f"a JSON Schema must be an object, not {root!r:.60}")
    layer = [root]
    for _ in range(MAX_DEPTH):
        layer = [v for node in layer for v in _values(node) if isinstance(v, dict | list)]
    if layer:
        raise ValueError(f"the schema is nested more than {MAX_DEPTH} deep")
    pending, seen = [root], set()
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            for keyword in sorted(_NOWHERE.intersection(schema)):
                if keyword != "uniqueItems" or schema[keyword]:
                    raise ValueError(f"the schema has the keyword {keyword!r}, which cannot be enforced")
            pending += _within(schema, root)


def _values(node: Any) -> Any:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _within(schema: dict[str, Any], root: Any) -> Iterator[Any]:
    for keyword in _HOLD_SCHEMAS:
        yield from value if isinstance(value := schema.get(keyword), list) else [value]
    for keyword in ("properties", "patternProperties"):
        yield from _values(schema.get(keyword))
    if "$ref" in schema:
        yield _target(schema["$ref"], root)


def _target(reference: Any, root: Any) -> Any:
    address, _, pointer = str(reference).partition("#")
    own = {"", *(str(root.get(key, "")).rstrip("#") for key in ("$id", "id"))}
    if address not in own or pointer[:1] not in ("", "/"):
        raise ValueError(
            f"$ref {reference!r:.80} is not a path within the schema, such as #/$defs/name; nothing is fetched"
        )
    for step in urllib.parse.unquote(pointer).split("/")[1:]:
        try:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, ValueError, TypeError):
            raise ValueError(f"$ref {reference!r:.80} leads nowhere") from None
    return root


class Translator:
    """For a schema that has been checked, and that the host's engine has found well-formed."""

    def __init__(self, root: Any):
        self._root, self._inlined = root, 0

    def language(self, schema: Any, above: tuple[Any, ...] = ()) -> Language:
        self._inlined += 1
        if any(schema is outer for outer in above):
            raise HostOnlyError("the schema is recursive")
        if self._inlined > _MAX_INLINED or len(above) > MAX_DEPTH:
            raise HostOnlyError("the schema is too large with its references replaced")
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        if others := sorted(_ON_HOST.intersection(schema)):
            raise HostOnlyError(f"the schema has the keyword {others[0]!r}")
        used, above = _ON_DEVICE.intersection(schema), (*above, schema)
        if joining := sorted(used & {"$ref", "anyOf", "allOf"}):
            if len(used) > 1 or len(schema.get("allOf", ())) > 1:
                raise HostOnlyError(f"the schema intersects {joining[0]!r} with other rules")
            parts = [self._referred(schema["$ref"], above)] if "$ref" in used else schema[joining[0]]
            return Either(tuple(self.language(part, above) for part in parts))
        types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
        if used & {"enum", "const"}:
            return _listed(schema, types)
        if types is None:
            raise HostOnlyError("part of the schema has no 'type', and so allows JSON of any depth")
        return Either(tuple(self._typed(name, schema, above) for name in types))

    def _referred(self, reference: str, above: tuple[Any, ...]) -> Any:
        if any(not str(outer.get(key, "#")).startswith("#") for outer in above[1:] for key in ("$id", "id")):
            raise HostOnlyError("a $ref stands under an id of its own")
        return _target(reference, self._root)

    def _typed(self, name: str, schema: dict[str, Any], above: tuple[Any, ...]) -> Language:
        if name in _SCALARS:
            return _SCALARS[name]
        if name == "string":
            return _enclosed('""', Repeat(_CHARACTER, *_counts(schema, "Length")))
        if name == "array":
            if isinstance(items := schema.get("items", True), list):
                raise HostOnlyError("the schema has a list under 'items'")
            return _enclosed("[]", Repeat(self.language(items, above), *_counts(schema, "Items"), _COMMA))
        declared, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        if (
            others not in (True, False, {})
            or (others is not False and not declared)
            or set(required) - set(declared)
        ):
            raise HostOnlyError("an object needs keys that its 'properties' do not declare")
        members = tuple(
            (Chain((_written(key), _COLON, self.language(value, above))), key in required)
            for key, value in declared.items()
        )
        return _enclosed("{}", Members(members, _COMMA))


def _counts(schema: dict[str, Any], what: str) -> tuple[int, int | None]:
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _listed(schema: dict[str, Any], types: list[str] | None) -> Language:
    values = schema["enum"] if "enum" in schema else [schema["const"]]
    if {"enum", "const"} <= schema.keys() or any(type(value) not in _TYPES_OF for value in values):
        raise HostOnlyError("the schema has an 'enum' or 'const' that is not a plain list of scalars")
    least, most = _counts(schema, "Length")

    def fits(value: Any) -> bool:
        kinds = _TYPES_OF[int if isinstance(value, float) and value.is_integer() else type(value)]
        sized = not isinstance(value, str) or (least <= len(value) and (most is None or len(value) <= most))
        return sized and (types is None or not kinds.isdisjoint(types))

    return Either(tuple(map(_written, filter(fits, values))))


def _written(value: Any) -> Language:
    return literal(json.dumps(value, ensure_ascii=False))


def _enclosed(marks: str, inner: Language) -> Language:
    return Chain((literal(marks[0]), inner, literal(marks[1])))
