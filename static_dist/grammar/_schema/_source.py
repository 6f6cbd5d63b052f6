"""A JSON Schema as a source for both paths, and the host path's check of a finished output.

Masks cannot see that a key is there twice or is spelled with an escape, and llguidance compares numbers in 64 bits.
So the check is the `jsonschema` library's, with the keywords that it reads otherwise.
"""

import copy
import decimal
import functools
import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from static_dist._base import optional, unique_keys
from static_dist._hub import Tokenizer
from static_dist.grammar._engine import Matcher, Recognizer, byte_tokenizer
from static_dist.grammar._regular._language import Language
from static_dist.grammar._schema import _ecma
from static_dist.grammar._schema._document import (
    CALENDAR_PATTERNS,
    CATALOG,
    Keywords,
    Schema,
    as_double,
    read_schema,
    respell_bounds,
    subschemas,
)
from static_dist.grammar._schema._translate import BOUNDS, COLON, COMMA, Translator

# These replace any options of the schema's own, which could tell the engine to ignore keywords.
_OPTIONS = {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}
# The library's own types for these are private, and it is imported only when a schema needs it.
Checker = Any
Errors = Iterator[Exception]

_EXACT = decimal.Context(prec=10_000)  # a longer quotient raises, and the output is not valid
_MAX_HOSTNAME = 253
_MAX_MAILBOX = 64  # the part of an address before the "@"
_ENGINE_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")


class SchemaSource:
    """llguidance compiles the schema on either path, since that also checks each keyword's value."""

    def __init__(self, text: str, tokenizer: Tokenizer, with_names: bool = False):
        self.schema = read_schema(text)
        if any(schema.get(CATALOG) for schema in subschemas(self.schema)) != with_names:
            raise ValueError(
                f'no string of the schema has "{CATALOG}": true, so the index would not be used'
                if with_names
                else f"the schema has {CATALOG}, which needs an index: give catalog=, or --index with --json_schema"
            )
        self._tokenizer = tokenizer
        # With names the engine makes no masks, and a `oneOf` is judged when the schema is narrowed.
        self._options = {"x-guidance": _OPTIONS | {"coerce_one_of": with_names}}
        keywords = {"allOf": [self.schema]} if isinstance(self.schema, bool) else self.schema
        self._for_engine = copy.deepcopy(keywords)
        for schema in subschemas(self._for_engine):
            _respell_strings(schema)
            schema.pop("uniqueItems", None)  # which is false, or on names
        try:
            self._matcher = self._compile()
        except ValueError as error:
            raise self._pattern_error() or error from None

    def language(self) -> Language:
        return Translator(self.schema).language(self.schema)

    def matcher(self) -> Matcher:
        dropped = [number for schema in subschemas(self._for_engine) for number in _drop_rounded(schema)]
        try:
            matcher = self._compile() if dropped else self._matcher
        except ValueError:
            raise ValueError(
                f"the schema needs the number {dropped[0]} from a 'const' or an 'enum', which the host path "
                "would round to 64 bits; give it as a string"
            ) from None
        matcher.final_check = Validator(self.schema).accepts
        return matcher

    def _compile(self) -> Matcher:
        lark = f"start: %json {json.dumps(self._for_engine | self._options, default=float)}"
        return Matcher(lark, self._tokenizer, "the schema")

    def _pattern_error(self) -> ValueError | None:
        for schema in subschemas(self.schema):
            keys = schema.get("patternProperties")
            for pattern in [schema.get("pattern"), *(keys if isinstance(keys, dict) else ())]:
                if isinstance(pattern, str) and (feature := _ecma.unsupported_feature(pattern)):
                    return ValueError(
                        f"the schema's pattern {pattern!r:.80} has {feature}, which cannot be enforced"
                    )
        return None


def _respell_strings(schema: Keywords) -> None:
    """Makes the masks follow the standard. The keys of `patternProperties` stay, since a `$ref` may name them."""
    if isinstance(schema.get("pattern"), str):
        schema["pattern"] = _ecma.for_masks(schema["pattern"])
    elif "pattern" not in schema and str(schema.get("format")) in CALENDAR_PATTERNS:
        schema["pattern"] = CALENDAR_PATTERNS[schema.pop("format")]


def _drop_rounded(schema: Keywords) -> list[object]:
    """Removes, and returns, the listed numbers in place of which llguidance would write a neighbour."""
    if "const" in schema and _is_rounded(schema["const"]):
        schema["enum"] = []
        return [schema.pop("const")]
    if not isinstance(values := schema.get("enum"), list):
        return []
    schema["enum"] = [value for value in values if not _is_rounded(value)]
    return list(filter(_is_rounded, values))


def _is_rounded(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | Decimal):
        return False
    return value != as_double(value) and value != float(value)


class Validator:
    def __init__(self, schema: Schema):
        self._schema = schema
        self._checker = _make_checker(schema)

    def __reduce__(self) -> tuple[object, ...]:
        """jsonschema makes the checker's class as it runs, which pickle cannot name."""
        return Validator, (self._schema,)

    def accepts(self, text: str) -> bool:
        """Whether the text is valid, both with its numbers as written and as a reader rounds them to 64 bits."""
        try:
            exact = json.loads(text, object_pairs_hook=unique_keys, parse_float=Decimal)
            rounded = json.loads(text, parse_float=as_double)
            json.dumps(exact, ensure_ascii=False, default=str).encode()  # half a surrogate pair raises
            return self._checker.is_valid(exact) and (rounded == exact or self._checker.is_valid(rounded))
        except Exception:  # a callback must not raise, and what cannot be checked is not valid
            return False


def _make_checker(root: Schema) -> Checker:
    validators = optional("jsonschema.validators", "grammar")
    newest = validators.Draft202012Validator
    schema = copy.deepcopy(root)
    draft = validators.validator_for(schema, default=newest)
    for subschema in subschemas(schema):
        _normalize(subschema)
    types = draft.TYPE_CHECKER
    if types.is_type(1.0, "integer"):  # as from draft 6 on
        types = types.redefine("integer", _is_integer)
    keywords = _KEYWORDS | {keyword: newest.VALIDATORS[keyword] for keyword in BOUNDS}
    extended = validators.extend(draft, keywords, type_checker=types)
    return extended(schema, registry=optional("referencing", "grammar").Registry())  # fetches nothing


def _normalize(schema: Keywords) -> None:
    """llguidance takes the forms of several drafts in one schema, and so must the check."""
    schema.pop("$schema", None)  # or a `$ref` to here would bring back the library's own keywords
    for key in ("$id", "id"):
        if key in schema and not isinstance(schema[key], str):
            del schema[key]
    respell_bounds(schema)


def _is_integer(_types: object, value: object) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and value == value.to_integral_value()
    return isinstance(value, int) and not isinstance(value, bool)


@functools.cache
def _format_recognizer(name: str) -> Recognizer:
    return Recognizer(f"start: %json {json.dumps({'type': 'string', 'format': name})}", byte_tokenizer())


def _has_format(text: str, name: str) -> bool:
    if name in CALENDAR_PATTERNS:
        return _ecma.search(CALENDAR_PATTERNS[name], text)
    if name in _ENGINE_FORMATS and not _format_recognizer(name).accepts(json.dumps(text).encode()):
        return False
    if name == "email":
        mailbox, _, host = text.rpartition("@")
        return len(mailbox) <= _MAX_MAILBOX and (host.startswith("[") or _has_format(host, "hostname"))
    if name == "hostname":  # an internationalized label has rules of its own, which nothing here checks
        return len(text) <= _MAX_HOSTNAME and ".xn--" not in f".{text.lower()}"
    return True


def _unless(valid: bool) -> Errors:
    if not valid:
        yield optional("jsonschema", "grammar").ValidationError("not valid")


def _pattern(_: Checker, pattern: str, instance: object, _schema: Keywords) -> Errors:
    return _unless(not isinstance(instance, str) or _ecma.search(pattern, instance))


def _format(_: Checker, name: str, instance: object, _schema: Keywords) -> Errors:
    return _unless(not isinstance(instance, str) or _has_format(instance, name))


def _multiple_of(checker: Checker, divisor: int | Decimal, instance: Any, _schema: Keywords) -> Errors:
    return _unless(not checker.is_type(instance, "number") or _EXACT.remainder(instance, divisor) == 0)


def _pattern_properties(checker: Checker, patterns: Keywords, instance: object, _schema: Keywords) -> Errors:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, subschema in patterns.items():
            if _ecma.search(pattern, key):
                yield from checker.descend(value, subschema)


def _additional_properties(checker: Checker, subschema: Schema, instance: object, schema: Keywords) -> Errors:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        declared = key in schema.get("properties", ())
        if not declared and not any(_ecma.search(each, key) for each in schema.get("patternProperties", ())):
            yield from checker.descend(value, subschema)


def _items(checker: Checker, items: Schema | list[Schema], instance: object, schema: Keywords) -> Errors:
    """In any draft, `items` may be a list, which `additionalItems` continues."""
    if isinstance(items, list):
        leading = items
        rest = schema.get("additionalItems", True)
    else:
        leading = schema.get("prefixItems", []) if "prefixItems" in checker.VALIDATORS else []
        rest = items
    for place, value in enumerate(instance if isinstance(instance, list) else ()):
        yield from checker.descend(value, leading[place] if place < len(leading) else rest)


def _passes(checker: Checker, instance: object, branches: list[Schema]) -> Iterator[bool]:
    """Leaves a branch at its first error. The library lists all, in a time exponential in a document's depth."""
    return (next(checker.descend(instance, branch), None) is None for branch in branches)


_KEYWORDS = {
    "pattern": _pattern,
    "format": _format,
    "multipleOf": _multiple_of,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "items": _items,
    "additionalItems": lambda *_: (),
    "anyOf": lambda checker, branches, instance, _: _unless(any(_passes(checker, instance, branches))),
    "oneOf": lambda checker, branches, instance, _: _unless(sum(_passes(checker, instance, branches)) == 1),
}
