"""Turns a JSON Schema into a regular language, where there is one whose every text is valid."""

from decimal import Decimal

from static_dist.grammar._regular import _regex
from static_dist.grammar._regular._language import Chain, Either, HostOnlyError, Language, Members, Repeat
from static_dist.grammar._schema import _scalars
from static_dist.grammar._schema._document import MAX_DEPTH, Keywords, Schema, resolve
from static_dist.grammar._schema._scalars import BOUNDS, Scalar, as_json, enclosed

_MAX_WORK = 400_000  # in characters of literal text, once references are replaced
_WORK_PER_CHARACTER = {"enum": 1, "const": 1, "pattern": 20, **dict.fromkeys(BOUNDS, 100)}

_LENGTHS = {"minLength", "maxLength"}
_ON_DEVICE = {
    *("type", "enum", "const", "$ref", "anyOf", "allOf", "pattern", "format", *_LENGTHS, *BOUNDS),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
}
_ON_HOST = {"oneOf", "prefixItems", "patternProperties", "multipleOf", "minProperties", "maxProperties"}

# One optional space follows a comma or a colon. With free whitespace, a model can fill its length with nothing.
COMMA = ", ?"
COLON = ": ?"
_COMMA = _regex.parse(COMMA)
_COLON = _regex.parse(COLON)
_TYPES_OF = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    Decimal: {"number"},
    str: {"string"},
}

Ancestors = tuple[Keywords, ...]  # the schemas from the root down to the one being read


class Translator:
    """For a schema from `read_schema` that the host's engine has found well-formed."""

    def __init__(self, root: Schema):
        self._root = root
        self._work = 0
        self._reader = _regex.Reader(portable=True)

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
            parts = [self._referred(schema["$ref"], ancestors)] if "$ref" in used else schema[joining[0]]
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
        if self._work > _MAX_WORK or depth > MAX_DEPTH:
            raise HostOnlyError("the schema is too large for the device")

    def _referred(self, reference: str, ancestors: Ancestors) -> Schema:
        ids = [str(outer.get(key, "#")) for outer in ancestors[1:] for key in ("$id", "id")]
        if not all(name.startswith("#") for name in ids):
            raise HostOnlyError("a $ref stands under an id of its own")
        return resolve(reference, self._root)

    def _of_type(self, name: str, schema: Keywords, ancestors: Ancestors) -> Language:
        match name:
            case "null":
                return as_json(None)
            case "boolean":
                return Either((as_json(True), as_json(False)))
            case "integer" | "number":
                return _scalars.number(schema, whole=name == "integer")
            case "string":
                return self._string(schema)
            case "array":
                if isinstance(items := schema.get("items", True), list):
                    raise HostOnlyError("the schema has a list under 'items'")
                least, most = _counts(schema, "Items")
                return enclosed("[]", Repeat(self.language(items, ancestors), least, most, separator=_COMMA))
        return enclosed("{}", self._members(schema, ancestors))

    def _string(self, schema: Keywords) -> Language:
        shapes = schema.keys() & {"pattern", "format"}
        if not shapes:
            return _scalars.string(*_counts(schema, "Length"))
        if len(shapes) > 1 or _LENGTHS.intersection(schema):
            raise HostOnlyError("a string has more than one of a 'pattern', a 'format' and a length")
        if "format" in shapes:
            return _scalars.formatted(schema["format"])
        return _scalars.matching(schema["pattern"], self._reader)

    def _members(self, schema: Keywords, ancestors: Ancestors) -> Language:
        """An object has its declared keys only. If it declares none, it has any keys, all with one schema."""

        def member(key: Language, value: Schema) -> Language:
            return Chain((key, _COLON, self.language(value, ancestors)))

        declared = schema.get("properties", {})
        required = schema.get("required", [])
        if set(required) - set(declared):
            raise HostOnlyError("an object requires keys that its 'properties' do not declare")
        if not declared:
            any_member = member(_scalars.string(), schema.get("additionalProperties", True))
            return Repeat(any_member, least=0, most=None, separator=_COMMA)
        members = tuple((member(as_json(key), value), key in required) for key, value in declared.items())
        return Members(members, separator=_COMMA)


def _counts(schema: Keywords, what: str) -> tuple[int, int | None]:
    most = schema.get(f"max{what}")
    return int(schema.get(f"min{what}", 0)), None if most is None else int(most)


def _listed(schema: Keywords, types: list[str] | None) -> Language:
    """The values of an `enum` or a `const` that the schema's other keywords allow."""
    values: list[Scalar] = schema["enum"] if "enum" in schema else [schema["const"]]
    if others := sorted(schema.keys() & {"pattern", "format", *BOUNDS}):
        raise HostOnlyError(f"the schema intersects an 'enum' or 'const' with {others[0]!r}")
    if {"enum", "const"} <= schema.keys() or any(type(value) not in _TYPES_OF for value in values):
        raise HostOnlyError("the schema has an 'enum' or 'const' that is not a plain list of scalars")
    if types is not None and "number" not in types:  # to draft 4, 1.0 is no integer
        values = [int(v) if isinstance(v, Decimal) and v == int(v) else v for v in values]
    least, most = _counts(schema, "Length")

    def fits(value: Scalar) -> bool:
        if isinstance(value, str) and (len(value) < least or (most is not None and len(value) > most)):
            return False
        return types is None or not _TYPES_OF[type(value)].isdisjoint(types)

    return Either(tuple(map(as_json, filter(fits, values))))
