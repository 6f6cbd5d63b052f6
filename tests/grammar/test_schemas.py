"""Schemas, against `jsonschema` and against cases from the standards."""

import calendar
import itertools
import json
import math
import re

import hypothesis
import jsonschema
import numpy as np
import pytest
from hypothesis import strategies as st

from benchmarks import schemas
from static_dist import grammar
from static_dist._hub import load_tokenizer
from static_dist.grammar._schema import _ecma
from static_dist.grammar._schema._translate import BOUNDS
from tests import support
from tests.grammar.walking import walk_texts

PERSON = {
    "type": "object",
    "properties": {
        'na"me': {"type": "string", "minLength": 1, "maxLength": 3},
        "age": {"type": ["integer", "null"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["age"],
    "additionalProperties": False,
    "$defs": {"tag": {"anyOf": [{"enum": ["é", 1.5, True], "type": ["string", "number"]}, {"const": None}]}},
}
ABSENT = object()
DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.fixture(autouse=True)
def no_trial_compilation(monkeypatch):
    """Starting a child process for each of these small schemas would be most of the time."""
    monkeypatch.setattr("static_dist.grammar._engine._try_in_child_process", lambda lark, what: None)


def verdicts(constraint, tokenizer_file, texts):
    """The device is judged by its masks alone. The host has a final check too, which `accepts` includes."""
    if constraint.on_device:
        return walk_texts(constraint, tokenizer_file, texts)
    return [constraint.accepts(row) for row in load_tokenizer(tokenizer_file, None).encode(texts)]


def as_json(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("path", ["device", "host"])
def test_a_schema_agrees_with_jsonschema(path, tokenizer_file):
    constraint = grammar.from_json_schema(PERSON, tokenizer_file, path=path)
    validator = jsonschema.Draft202012Validator(PERSON)
    choices = itertools.product(
        [ABSENT, "", 'é"\n', "abcd", 1],
        [ABSENT, -3, None, 1.5],
        [ABSENT, [], ["é", None], [1.5] * 3, [True]],
        [ABSENT, 1],
    )
    keys = ['na"me', "age", "tags", "x"]
    documents = [{k: v for k, v in zip(keys, values, strict=True) if v is not ABSENT} for values in choices]
    for separators in (None, ",:"):
        texts = [json.dumps(document, ensure_ascii=False, separators=separators) for document in documents]
        assert verdicts(constraint, tokenizer_file, texts) == list(map(validator.is_valid, documents))


@hypothesis.given(
    st.dictionaries(
        st.sampled_from(BOUNDS), st.sampled_from([-120, -10, -1, 0, 0.5, 1, 9, 37, 100, 1001]), min_size=1
    ),
    st.sampled_from(["integer", "number"]),
)
def test_bounds_agree_with_jsonschema(tokenizer_file, bounds, kind):
    schema = {"type": kind, **bounds}
    validator = jsonschema.Draft202012Validator(schema)
    near = {math.floor(bound) + step for bound in bounds.values() for step in (-1, 0, 1)} | {
        *range(-130, 1100, 7),
        10**6,
    }
    values = [*near, *(n + 0.25 for n in near)]
    try:
        constraint = grammar.from_json_schema(schema, tokenizer_file, path="device")
    except ValueError as error:
        assert (kind == "number" and "forbidden" in str(error)) or not any(map(validator.is_valid, values))
        return
    assert walk_texts(constraint, tokenizer_file, list(map(str, values))) == list(
        map(validator.is_valid, values)
    )


@pytest.mark.parametrize("pattern", ["^a.$", "b", r"^\d|€", '["\n]$', r"^[^\w]+$"])
def test_a_string_holds_its_pattern(pattern, tokenizer_file):
    schema = {"type": "object", "additionalProperties": {"type": "string", "pattern": pattern}}
    constraint = grammar.from_json_schema(schema, tokenizer_file)
    assert constraint.on_device == (pattern != r"^\d|€")
    strings = [
        "".join(text) for size in range(3) for text in itertools.product('abA1 é€😀\n"\\', repeat=size)
    ]
    texts = [as_json({"key": string, "other": string}) for string in strings]
    expected = [bool(re.search(pattern.replace("$", r"\Z"), string)) for string in strings]
    assert verdicts(constraint, tokenizer_file, texts) == expected


@pytest.mark.parametrize("path", ["device", "host"])
def test_dates_are_those_of_the_calendar(path, tokenizer_file):
    constraint = grammar.from_json_schema({"type": "string", "format": "date"}, tokenizer_file, path=path)
    dates = list(itertools.product((0, 1900, 2000, 2023, 2024), range(14), (0, 1, 28, 29, 30, 31, 32)))
    real = [y > 0 and 1 <= m <= 12 and 1 <= d <= calendar.monthrange(y, m)[1] for y, m, d in dates]
    assert walk_texts(constraint, tokenizer_file, [f'"{y:04}-{m:02}-{d:02}"' for y, m, d in dates]) == real


def string(**keywords):
    return {"type": "string", **keywords}


def with_key_a(schema, **keywords):
    return {"type": "object", "properties": {"a": schema}, **keywords}


# A pattern, strings that hold it as ECMA-262 reads it, and strings that do not.
ECMA_CASES = [
    ("^.$", ["a", "\x85", "😀"], ["\r", "\n", "\u2028", "\u2029"]),
    (r"^\S$", ["a"], ["\ufeff", "\xa0", " "]),
    (r"^\s$", [" ", "\v"], ["\x85", "\x1c", "a"]),
    (r"^[^\s]$", ["a"], ["\ufeff", "\u3000"]),
    (r"^[^\S]$", ["\t"], ["\x85"]),
    (r"^\d\w$", ["1_"], ["\u0661a", "1é"]),
    (r"^[^\D][^\W]$", ["1a"], ["\u0661a", "1é"]),
    ("^a$", ["a"], ["a\n"]),
    (r"^[.]\.$", [".."], ["a.", ".a"]),
    ("^[^a&&b]$", ["c"], ["a", "&", "b"]),
    ("^[^+--]$", ["a"], ["+", ",", "-"]),
    (r"^[\w-.]$", ["a", "-", "."], [","]),
    ('^[^"]+$', ["a\\", "\n"], ['"']),
    (r"^[^\\/]+$", ['a"'], ["\\", "/"]),
    (r"^[\x00-\x1f]$", ["\0", "\n"], ['"', "\\"]),
    ("(^a|b)(c|d$)", ["acx", "xbd"], ["xac", "adx"]),
    ("^[^]]$", ["a"], ["]", "a]"]),
    ("^[^]a[b]$", ["\nab"], ["c"]),
    (r"^\p{Lu}(?<name>.)$", ["Éa"], ["éa", "É\r"]),
]


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
@pytest.mark.parametrize("path", ["auto", "host"])
@pytest.mark.parametrize(("pattern", "valid", "invalid"), ECMA_CASES)
def test_a_pattern_is_read_as_ecma_262_reads_it(pattern, valid, invalid, path, tokenizer_file):
    constraint = grammar.from_json_schema(string(pattern=pattern), tokenizer_file, path=path)
    texts = list(map(as_json, valid + invalid))
    assert verdicts(constraint, tokenizer_file, texts) == [True] * len(valid) + [False] * len(invalid)


def test_the_masks_of_the_host_read_a_pattern_so_too(tokenizer_file):
    constraint = grammar.from_json_schema(
        string(pattern=r'^(.\S\s|(?s:.)|[^"]{2})$'), tokenizer_file, path="host"
    )
    strings = ["aa\ufeff", "\r", 'a"', "\ra ", "a\ufeff ", "aa\x85"]
    assert walk_texts(constraint, tokenizer_file, list(map(as_json, strings))) == [
        True,
        True,
        False,
        False,
        False,
        False,
    ]


LONG_HOST = ".".join(["a" * 63] * 4)
# A schema, texts that are valid under it, and texts that are not.
CASES = [
    (
        string(format="date-time"),
        ['"2024-02-29T00:00:00Z"'],
        ['"2023-02-29T00:00:00Z"', '"2024-01-01T10:00:60Z"'],
    ),
    (string(format="time"), ['"23:59:59+01:00"'], ['"12:00:60Z"', '"12:00:00"']),
    (string(format="date", pattern="^20"), ['"2024-02-29"'], ['"2023-02-29"']),
    (string(format="ipv4"), ['"1.2.3.255"'], ['"1.2.3.256"', '"01.2.3.4"']),
    (string(format="hostname"), [f'"{LONG_HOST[2:]}"'], [f'"{LONG_HOST}"', '"a.XN--X"']),
    (string(format="email"), ['"a@b.c"'], [f'"a@{"b" * 64}.c"', f'"{"a" * 65}@b.c"']),
    (string(), ['"😀"'], [r'"\ud800"', r'"\udc00\ud800"']),
    (
        string(minLength=2, maxLength=2),
        ['"😀é"', r'"\n\\"'],
        ['"😀"', r'"\ud83d\ude00"', r'"\u0000"', '"abc"'],
    ),
    (
        {"type": "object", "minProperties": 2},
        ['{"a": 1, "b": 2}'],
        ['{"a": 1, "a": 2}', r'{"\n": 1, "\u000a": 2}'],
    ),
    ({"type": "object", "maxProperties": 1}, ['{"a": 1}'], ['{"a": 1, "b": 2}']),
    (with_key_a({"type": "integer"}), ['{"a": 1}'], [r'{"\u0061": "x"}', '{"a": 1, "a": "x"}']),
    (
        {"type": "object", "properties": {"\n": string(format="uri")}},
        [r'{"\n": "a:b"}', r'{"\u000a": "a:b"}'],
        [r'{"\u000a": "a b"}', r'{"\u000A": 1}'],
    ),
    (
        {"type": "object", "patternProperties": {"^.$": {"type": "integer"}}, "additionalProperties": False},
        ['{"a": 1}'],
        [r'{"\r": 1}', '{"\u2028": 1}', '{"a": "x"}'],
    ),
    (
        {"type": "object", "patternProperties": {r"^\s$": {"type": "integer"}}},
        ['{" ": 1}', '{"a": "x"}'],
        ['{"\ufeff": "x"}'],
    ),
    (
        {
            "$schema": DRAFT_7,
            "type": ["array", "string"],
            "format": "date",
            "pattern": "-",
            "items": {"$ref": "#"},
        },
        ['[["2024-02-29"]]'],
        ['[["2023-02-29"]]'],
    ),
    ({"type": "integer", "minimum": 2**53 + 1}, [str(2**53 + 1)], [str(2**53)]),
    ({"type": "integer", "maximum": 2**53 + 3}, [str(2**53 + 3)], [str(2**53 + 4)]),
    ({"type": "integer", "exclusiveMinimum": 2**53}, [str(2**53 + 2)], [str(2**53)]),
    ('{"type": "integer", "minimum": 9007199254740993.0}', [str(2**53 + 1)], [str(2**53)]),
    ({"enum": [1, 2**53 + 1]}, ["1"], [str(2**53)]),
    ({"enum": [[1], [2**53 + 1]]}, ["[1]"], [f"[{2**53}]"]),
    ('{"enum": [0.5, 0.10000000000000000001]}', ["0.5"], ["0.1"]),
    ({"type": "number", "exclusiveMaximum": 1}, ["0.999"], ["1.0", "0.99999999999999999999"]),
    ({"type": "number", "exclusiveMinimum": 0}, ["0.001"], ["0.0", "-0", f"0.{'0' * 400}1"]),
    ({"type": "number", "multipleOf": 0.1}, ["0.3", "7"], ["0.35"]),
    ({"type": "integer", "multipleOf": 3}, [str(3 * 2**60)], [str(3 * 2**60 + 1)]),
    ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
    ({"$schema": DRAFT_4, "type": "integer", "maximum": 1, "exclusiveMaximum": False}, ["1"], ["2"]),
    ({"$schema": DRAFT_4, "type": "integer", "enum": [1.0]}, ["1"], ["1.0"]),
    ({"type": "array", "items": [{"const": 1}], "additionalItems": {"const": 2}}, ["[1, 2]"], ["[1, 1]"]),
    ({"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}}, ["[1, 2]"], ["[2]"]),
]


@pytest.mark.parametrize("path", ["auto", "host"])
@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES, ids=[str(case[0])[-60:] for case in CASES])
def test_only_valid_instances_are_accepted(schema, valid, invalid, path, tokenizer_file):
    constraint = grammar.from_json_schema(schema, tokenizer_file, path=path)
    assert verdicts(constraint, tokenizer_file, valid + invalid) == [True] * len(valid) + [False] * len(
        invalid
    )


@pytest.mark.filterwarnings("ignore:Possible:FutureWarning")
def test_the_final_check_searches_as_re_does_in_ascii():
    rng = np.random.default_rng(0)
    pieces = [*'ab-&~^."/|*\n[[[]]]', "[^", r"\d", r"\W", r"\S", r"\]", r"\-", r"\\"]
    texts = [a + b for a in ["", *'ab-&~[]^."/1 \\\n'] for b in ["", "a", "]"]]
    compared = 0
    for _ in range(300):
        pattern = "^" + "".join(rng.choice(pieces, rng.integers(2, 7)))
        try:
            expected = [bool(re.search(pattern, text, re.ASCII)) for text in texts]
        except re.error:
            continue
        if not _ecma.has_empty_set(pattern):
            assert [_ecma.search(pattern, text) for text in texts] == expected, pattern
            compared += 1
    assert compared > 100


def test_the_host_keeps_leap_seconds_and_small_letters(tokenizer_file):
    constraint = grammar.from_json_schema(string(format="date-time"), tokenizer_file, path="host")
    texts = ['"1998-12-31t23:59:60z"', '"1998-12-31T23:58:60Z"', '"1998-12-31T23:59:60+01:00"']
    assert verdicts(constraint, tokenizer_file, texts) == [True, False, False]


def test_a_constant_past_64_bits_is_exact_or_refused(tokenizer_file):
    constraint = grammar.from_json_schema({"const": 2**53 + 1}, tokenizer_file)
    assert walk_texts(constraint, tokenizer_file, [str(2**53 + 1), str(2**53)]) == [True, False]
    with pytest.raises(ValueError, match="9007199254740993 from a 'const'"):
        grammar.from_json_schema({"const": 2**53 + 1}, tokenizer_file, path="host")


def test_the_final_check_does_not_take_exponential_time(tokenizer_file):
    def operation(name):
        return {
            "type": "object",
            "properties": {"op": {"const": name}, "of": {"$ref": "#"}},
            "required": ["op"],
        }

    schema = {"anyOf": [*map(operation, "abc"), string(pattern="^(a+)+$|!")]}
    text = '{"op": "c", "of": ' * 30 + as_json("a" * 60 + "!") + "}" * 30
    assert verdicts(grammar.from_json_schema(schema, tokenizer_file), tokenizer_file, [text]) == [True]


@pytest.mark.slow
def test_part_of_the_corpus():
    cases = [
        json.loads(line) for line in support.shared_file("data/json_schemas.jsonl").read_bytes().splitlines()
    ]
    figures = schemas.check(cases[::10], support.hub_model("openai-community/gpt2"), "auto", 3)
    assert figures["invalid_accepted"] == figures["invalid_walks"] == 0 < figures["on_device"]
