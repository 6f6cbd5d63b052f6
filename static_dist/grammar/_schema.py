"""Checks a JSON Schema, and turns the part of the standard that is regular into a language."""

import urllib.parse
from collections.abc import Iterator
from typing import Any

from static_dist.grammar import _json_values, _regex
from static_dist.grammar._json_values import BOUNDS, enclosed, written
from static_dist.grammar._language import Chain, Either, HostOnlyError, Language, Members, Repeat

MAX_DEPTH = 64
_MAX_WORK = 400_000  # in characters of literal text, once references are replaced
_WORK_A_CHARACTER = {"enum": 1, "const": 1, "pattern": 20, **dict.fromkeys(BOUNDS, 100)}

_LENGTHS = {"minLength", "maxLength"}
_ON_DEVICE = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "pattern", "format", *_LENGTHS, *BOUNDS),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
}
_ON_HOST = {"oneOf", "prefixItems", "patternProperties", "multipleOf", "minProperties", "maxProperties"}
_NOWHERE = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "extends", "disallow"),
}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")

# One optional space follows a comma or a colon. With free whitespace, a model can fill its length with nothing.
COMMA, COLON = ", ?", ": ?"
_COMMA, _COLON = _regex.parse(COMMA), _regex.parse(COLON)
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
    layer: list[Any] = [root]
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
        self._root, self._work, self._reader = root, 0, _regex.Reader(portable=True)

    def language(self, schema: Any, above: tuple[Any, ...] = ()) -> Language:
        if any(schema is outer for outer in above):
            raise HostOnlyError("the schema is recursive")
        if isinstance(schema, bool):
            schema = {} if schema else {"enum": []}
        self._work += 20 + sum(map(len, schema.get("properties", ())))
        self._work += sum(
            work * len(repr(schema[key])) for key, work in _WORK_A_CHARACTER.items() if key in schema
        )
        if self._work > _MAX_WORK or len(above) > MAX_DEPTH:
            raise HostOnlyError("the schema is too large for the device")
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
        types = types or [
            name for key, name in (("properties", "object"), ("items", "array")) if key in schema
        ]
        if not types:
            raise HostOnlyError("part of the schema has no 'type', and so allows JSON of any depth")
        return Either(tuple(self._typed(name, schema, above) for name in types))

    def _referred(self, reference: str, above: tuple[Any, ...]) -> Any:
        if any(not str(outer.get(key, "#")).startswith("#") for outer in above[1:] for key in ("$id", "id")):
            raise HostOnlyError("a $ref stands under an id of its own")
        return _target(reference, self._root)

    def _typed(self, name: str, schema: dict[str, Any], above: tuple[Any, ...]) -> Language:
        match name:
            case "null":
                return written(None)
            case "boolean":
                return Either((written(True), written(False)))
            case "integer" | "number":
                return _json_values.number(schema, name == "integer")
            case "string":
                if not (shapes := schema.keys() & {"pattern", "format"}):
                    return _json_values.string(*_counts(schema, "Length"))
                if len(shapes) > 1 or _LENGTHS.intersection(schema):
                    raise HostOnlyError("a string has more than one of a 'pattern', a 'format' and a length")
                if "format" in shapes:
                    return _json_values.formatted(schema["format"])
                return _json_values.matching(schema["pattern"], self._reader)
            case "array":
                if isinstance(items := schema.get("items", True), list):
                    raise HostOnlyError("the schema has a list under 'items'")
                return enclosed("[]", Repeat(self.language(items, above), *_counts(schema, "Items"), _COMMA))
        return enclosed("{}", self._members(schema, above))

    def _members(self, schema: dict[str, Any], above: tuple[Any, ...]) -> Language:
        """An object has its declared keys only; if it declares none, any keys."""

        def member(key: Language, value: Any) -> Language:
            return Chain((key, _COLON, self.language(value, above)))

        declared, required = schema.get("properties", {}), schema.get("required", [])
        if set(required) - set(declared):
            raise HostOnlyError("an object requires keys that its 'properties' do not declare")
        if not declared:
            return Repeat(
                member(_json_values.string(), schema.get("additionalProperties", True)), 0, None, _COMMA
            )
        return Members(
            tuple((member(written(key), value), key in required) for key, value in declared.items()), _COMMA
        )


def _counts(schema: dict[str, Any], what: str) -> tuple[int, int | None]:
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _listed(schema: dict[str, Any], types: list[str] | None) -> Language:
    values = schema["enum"] if "enum" in schema else [schema["const"]]
    if others := sorted(schema.keys() & {"pattern", "format", *BOUNDS}):
        raise HostOnlyError(f"the schema intersects an 'enum' or 'const' with {others[0]!r}")
    if {"enum", "const"} <= schema.keys() or any(type(value) not in _TYPES_OF for value in values):
        raise HostOnlyError("the schema has an 'enum' or 'const' that is not a plain list of scalars")
    least, most = _counts(schema, "Length")

    def fits(value: Any) -> bool:
        kinds = _TYPES_OF[int if isinstance(value, float) and value.is_integer() else type(value)]
        sized = not isinstance(value, str) or (least <= len(value) and (most is None or len(value) <= most))
        return sized and (types is None or not kinds.isdisjoint(types))

    return Either(tuple(map(written, filter(fits, values))))
