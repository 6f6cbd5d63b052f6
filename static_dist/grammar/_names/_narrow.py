"""Rewrites a schema as a plainer one that the device can take, and whose every value is valid under the first.

The result has no `$ref`, `allOf` or `oneOf`. Each of its schemas is false, a bare `anyOf`, an `enum`, or of one type.
What no automaton can hold, such as a tree of any depth, is cut to a `Reach`.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from static_dist.grammar._regular._automaton import too_large
from static_dist.grammar._regular._language import HostOnlyError
from static_dist.grammar._schema import _ecma
from static_dist.grammar._schema._document import CATALOG, HEX, Keywords, Schema, resolve, respell_bounds
from static_dist.grammar._schema._translate import BOUNDS, TYPES_OF, Ancestors, referred

NAME: Keywords = {"type": "string", CATALOG: True}

_MAX_WORK = 50_000  # schemas read
_NOT_ON_NAMES = ("enum", "const", "pattern", "format", "minLength", "maxLength")
_SCALARS = ("null", "boolean", "number", "string")
_CONTAINERS = ("array", "object")
_LEASTS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_MOSTS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")

# The usual forms of some formats whose every form only the host knows.
_LABEL = "[a-z0-9](-?[a-z0-9]){0,23}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,3}}"
_IN_URL = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*"
_USUAL_FORMS = {
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_+-]{{1,20}}(\.[A-Za-z0-9_+-]{{1,20}}){{0,2}}@{_HOST}",
    "uri": f"https?://[a-z0-9.-]+(:[0-9]+)?([/?]{_IN_URL})?(#{_IN_URL})?",
}


class Reach(NamedTuple):
    recursion: int  # how often a schema may stand on one path from the root
    nesting: int  # of the arrays and objects in a value of any type
    characters: int | None = None  # a larger `maxLength` is lowered to this
    items: int | None = None  # and a larger `maxItems` to this


class _Part(NamedTuple):
    """One of the schemas that a value must meet."""

    schema: Any
    ancestors: Ancestors

    def inner(self, schema: Schema) -> "_Part":
        return _Part(schema, (*self.ancestors, self.schema))


def narrowed(root: Schema, reach: Reach) -> Schema:
    """Raises HostOnlyError for what it cannot narrow, or leaves that for the translator to refuse."""
    try:
        return _Narrower(root, reach).all_of([_Part(root, ())], reach.nesting)
    except RecursionError:
        raise too_large() from None


class _Narrower:
    def __init__(self, root: Schema, reach: Reach):
        self._root = root
        self._reach = reach
        self._work = 0
        draft = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._knows_const = not re.search("draft-0[34]", draft)
        self._reads_only_refs = "draft-0" in draft  # and not the keywords beside one
        self._knows_prefix_items = not re.search("draft-0|2019", draft)

    def _count_work(self) -> None:
        self._work += 1
        if self._work > _MAX_WORK:
            raise too_large()

    def all_of(self, pending: Sequence[_Part], nesting: int, opened: Sequence[_Part] = ()) -> Schema:
        """Opens each part's references and choices in turn. Then only their other keywords are left to join."""
        self._count_work()
        if not pending:
            return self._joined(opened, nesting)
        part, *rest = pending
        schema = part.schema
        if isinstance(schema, bool):
            return schema and self.all_of(rest, nesting, opened)
        if sum(schema is outer for outer in part.ancestors) >= self._reach.recursion:
            return False
        also = list(schema.get("allOf", ()))
        if "$ref" in schema:
            also.append(referred(schema["$ref"], (*part.ancestors, schema), self._root))
        match schema:
            case {
                "discriminator": {"propertyName": str(key)}
            }:  # OpenAPI's, without which Pydantic reads no branch
                also.append({"required": [key]})
        one_of = schema.get("oneOf", [True])
        branches: list[Schema] = []
        for any_branch, place in itertools.product(schema.get("anyOf", [True]), range(len(one_of))):
            inner = [part.inner(each) for each in (*also, any_branch, one_of[place]) if each is not True]
            for branch in _branches(self.all_of([*inner, *rest], nesting, [*opened, part])):
                branches.append(self._apart_from(branch, one_of[:place] + one_of[place + 1 :]))
        return _either(branches)

    # Joining the keywords of several parts.

    def _joined(self, parts: Sequence[_Part], nesting: int) -> Schema:
        schemas = [dict(part.schema) for part in parts]
        for schema in schemas:
            respell_bounds(schema)
        used = set(itertools.chain(*schemas))
        if is_name := any(schema.get(CATALOG) for schema in schemas):
            _check_name(schemas)
        types = [
            name
            for name in (*_SCALARS, "integer", *_CONTAINERS)
            if all(name in _types(schema) for schema in schemas if "type" in schema)
        ]
        keywords: Keywords = {}
        for keyword in used.intersection((*_LEASTS, *_MOSTS, "pattern", "format", "multipleOf")):
            values = [schema[keyword] for schema in schemas if keyword in schema]
            if keyword not in _LEASTS + _MOSTS and len(set(values)) > 1:
                raise HostOnlyError(f"one value has two different {keyword!r}")
            keywords[keyword] = max(values) if keyword in _LEASTS else min(values)
        if listings := [listed for schema in schemas for listed in _listings(schema)]:
            values = [value for value in listings[0] if all(_is_among(value, each) for each in listings[1:])]
            return keywords | {"type": types, "enum": values}
        if "type" not in used:
            hints = [name for key, name in (("properties", "object"), ("items", "array")) if key in used]
            types = ["string"] if is_name else hints or [*_SCALARS, *(_CONTAINERS if nesting else ())]
            nesting -= bool(nesting and not hints)
        return _either(
            NAME if is_name and name == "string" else self._of_type(name, keywords, parts, nesting)
            for name in types
            if name != "integer" or "number" not in types
        )

    def _of_type(self, name: str, keywords: Keywords, parts: Sequence[_Part], nesting: int) -> Schema:
        def only(*names: str) -> Keywords:
            return {"type": name} | {key: keywords[key] for key in names if key in keywords}

        counted = {"string": "Length", "array": "Items"}.get(name)
        if counted and keywords.get(f"min{counted}", 0) > keywords.get(f"max{counted}", math.inf):
            return False
        match name:
            case "integer" | "number":
                return only(*BOUNDS, "multipleOf")
            case "string":
                string = _lowered(
                    only("minLength", "maxLength", "pattern", "format"), "Length", self._reach.characters
                )
                if string.get("format") in _USUAL_FORMS and "pattern" not in string:
                    string["pattern"] = f"^{_USUAL_FORMS[string.pop('format')]}$"
                return string
            case "array":
                return _lowered(only("minItems", "maxItems"), "Items", self._reach.items) | self._items(
                    parts, nesting
                )
            case "object":
                return only("minProperties", "maxProperties") | self._members(parts, nesting)
        return only()

    def _items(self, parts: Sequence[_Part], nesting: int) -> Keywords:
        def at(place: int) -> Schema:
            inner = [part.inner(each) for part in parts for each in self._for_item(part.schema, place)]
            return self.all_of(inner, nesting)

        lists = [part.schema.get(keyword) for part in parts for keyword in ("items", "prefixItems")]
        count = max((len(each) for each in lists if isinstance(each, list)), default=0)
        *leading, rest = map(at, range(count + 1))
        if not any(part.schema.get("uniqueItems") for part in parts):
            return {"items": rest} | ({"items": leading, "additionalItems": rest} if leading else {})
        if leading or rest != NAME:
            raise HostOnlyError(f"an array has 'uniqueItems', and items that are not just {CATALOG} strings")
        return {"items": rest, "uniqueItems": True}

    def _for_item(self, schema: Keywords, place: int) -> list[Schema]:
        items = schema.get("items", True)
        if isinstance(items, list):
            items = items[place] if place < len(items) else schema.get("additionalItems", True)
        own = schema.get("prefixItems", [])[place : place + 1]
        return own if own and self._knows_prefix_items else [*own, items]

    def _members(self, parts: Sequence[_Part], nesting: int) -> Keywords:
        """As on the device path, an object that names any keys has only those."""
        required = [key for part in parts for key in part.schema.get("required", ())]
        keys = dict.fromkeys(
            [*(key for part in parts for key in part.schema.get("properties", ())), *required]
        )
        if keys:
            inner = {
                key: [part.inner(each) for part in parts for each in _for_key(part.schema, key)]
                for key in keys
            }
            return {
                "properties": {key: self.all_of(inner[key], nesting) for key in keys},
                "required": required,
            }
        patterns = [pattern for part in parts for pattern in part.schema.get("patternProperties", ())]
        if len(set(patterns)) > 1:
            raise HostOnlyError("an object has several 'patternProperties' and no 'properties'")
        values = [part.inner(each) for part in parts for each in _for_any_key(part.schema)]
        names = {"pattern": patterns[0]} if patterns else {}
        return {"propertyNames": names, "additionalProperties": self.all_of(values, nesting)}

    # A `oneOf` is an `anyOf` once no branch can write what another allows.

    def _apart_from(self, plain: Keywords, others: list[Schema]) -> Keywords:
        """A key that tells two branches apart becomes required, if nothing else does."""
        for other in others:
            stricter = (
                plain | {"required": [*plain["required"], key]} for key in plain.get("properties", ())
            )
            found = next(
                (each for each in itertools.chain([plain], stricter) if self._excludes(each, other)), None
            )
            if found is None:
                raise HostOnlyError("no type, constant or required key tells the branches of a 'oneOf' apart")
            plain = found
        return plain

    def _excludes(self, plain: Keywords, other: Schema) -> bool:
        """True only if nothing that `plain` writes is valid under `other`, a part of the user's schema."""
        self._count_work()
        if isinstance(other, bool):
            return not other
        if "$ref" in other:
            by_reference = self._excludes(plain, resolve(other["$ref"], self._root))
            if by_reference or self._reads_only_refs:
                return by_reference
        if any(self._excludes(plain, each) for each in other.get("allOf", ())) or any(
            all(self._excludes(plain, each) for each in other[key])
            for key in ("anyOf", "oneOf")
            if key in other
        ):
            return True
        own_types = _types_of(plain["enum"]) if "enum" in plain else _types(plain)
        if "type" in other and own_types.isdisjoint(_types(other)):
            return True
        for listed in _listings(other, with_const=self._knows_const):
            differs = "enum" in plain and not any(_is_among(value, listed) for value in plain["enum"])
            if differs or own_types.isdisjoint(_types_of(listed)):
                return True
        if "properties" not in plain:
            return False
        members = plain["properties"]
        return any(not members.get(key) for key in other.get("required", ())) or any(
            all(self._excludes(branch, each) for branch in _branches(members[key]))
            for key in plain["required"]
            for each in _for_key(other, key)
        )


def _check_name(schemas: list[Keywords]) -> None:
    for schema in schemas:
        if others := [keyword for keyword in _NOT_ON_NAMES if keyword in schema]:
            raise ValueError(
                f"{CATALOG} cannot be combined with {others[0]!r}; choose the names with a request's where or allow"
            )
        types = _types(schema)
        if not types.isdisjoint(_CONTAINERS) or "items" in schema:
            raise ValueError(f"{CATALOG} belongs on a string, and not on the array or object that holds it")
        if schema.get(CATALOG) and types and "string" not in types:
            raise ValueError(f"{CATALOG} belongs on a string, and not on the type {schema['type']!r}")


def _types(schema: Keywords) -> set[str]:
    stated = schema.get("type", ())
    types = {stated} if isinstance(stated, str) else set(stated)
    return types | {"integer"} if "number" in types else types


def _types_of(values: list[Any]) -> set[str]:
    """Those that the values may have. To most drafts, 1.0 is an integer."""
    return _types({"type": [name for value in values for name in TYPES_OF.get(type(value), _CONTAINERS)]})


def _listings(schema: Keywords, *, with_const: bool = True) -> Iterator[list[Any]]:
    if "enum" in schema:
        yield schema["enum"]
    if "const" in schema and with_const:
        yield [schema["const"]]


def _is_among(value: object, listed: list[Any]) -> bool:
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in listed)


def _for_key(schema: Keywords, key: str) -> list[Schema]:
    own = [
        each for pattern, each in schema.get("patternProperties", {}).items() if _ecma.search(pattern, key)
    ]
    if key in schema.get("properties", ()):
        own.append(schema["properties"][key])
    return own or [schema.get("additionalProperties", True)]


def _for_any_key(schema: Keywords) -> list[Schema]:
    """For keys that match the schema's one pattern, if it has one."""
    return [*schema.get("patternProperties", {}).values()] or [schema.get("additionalProperties", True)]


def _lowered(schema: Keywords, what: str, limit: int | None) -> Keywords:
    if limit is None or f"max{what}" not in schema:
        return schema
    return schema | {f"max{what}": min(schema[f"max{what}"], max(limit, schema.get(f"min{what}", 0)))}


def _branches(plain: Schema) -> list[Keywords]:
    return [] if isinstance(plain, bool) else plain.get("anyOf", [plain])


def _either(options: Iterable[Schema]) -> Schema:
    branches = [branch for option in options for branch in _branches(option)]
    return {"anyOf": branches} if len(branches) > 1 else next(iter(branches), False)
