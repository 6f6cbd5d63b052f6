"""A JSON Schema as a source for both paths."""

import copy
import json
from decimal import Decimal

from static_dist._hub import Tokenizer
from static_dist.grammar._matcher import Matcher
from static_dist.grammar._regular._language import Language
from static_dist.grammar._schema import _ecma
from static_dist.grammar._schema._document import Keywords, as_double, read_schema, subschemas
from static_dist.grammar._schema._formats import CALENDAR_PATTERNS
from static_dist.grammar._schema._translate import COLON, COMMA, Translator
from static_dist.grammar._schema._validator import Validator

# These replace any options of the schema's own, which could tell the engine to ignore keywords.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": COMMA, "key_separator": COLON}}


class SchemaSource:
    """llguidance compiles the schema on either path, since that also checks each keyword's value."""

    def __init__(self, text: str, tokenizer: Tokenizer):
        self._schema = read_schema(text)
        self._tokenizer = tokenizer
        keywords = {"allOf": [self._schema]} if isinstance(self._schema, bool) else self._schema
        self._for_engine = copy.deepcopy(keywords)
        for schema in subschemas(self._for_engine):
            _respell_strings(schema)
        try:
            self._matcher = self._compile()
        except ValueError as error:
            raise self._pattern_error() or error from None

    def language(self) -> Language:
        return Translator(self._schema).language(self._schema)

    def matcher(self) -> Matcher:
        dropped = [number for schema in subschemas(self._for_engine) for number in _drop_rounded(schema)]
        try:
            matcher = self._compile() if dropped else self._matcher
        except ValueError:
            raise ValueError(
                f"the schema needs the number {dropped[0]} from a 'const' or an 'enum', which the host path "
                "would round to 64 bits; give it as a string"
            ) from None
        matcher.final_check = Validator(self._schema).accepts
        return matcher

    def _compile(self) -> Matcher:
        lark = f"start: %json {json.dumps(self._for_engine | _OPTIONS, default=float)}"
        return Matcher(lark, self._tokenizer, "the schema")

    def _pattern_error(self) -> ValueError | None:
        for schema in subschemas(self._schema):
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
