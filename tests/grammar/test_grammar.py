"""Grammars, against `re`, `jsonschema`, and each path against the other."""

import calendar
import itertools
import json
import math
import re

import hypothesis
import jax
import jsonschema
import numpy as np
import pytest
import tokenizers
from hypothesis import strategies as st

from benchmarks import schemas
from static_dist import grammar, sharding
from static_dist.grammar._json_values import BOUNDS
from static_dist.launch import _cli
from tests import reference, support

ALPHABET = "abA1 é€😀\n"
TEXTS = ["".join(text) for size in range(4) for text in itertools.product(ALPHABET, repeat=size)]
ATOMS = [
    *"ab1é€😀.",
    r"\d",
    r"\s",
    r"\w",
    r"\W",
    "[^a]",
    "[a-é]",
    r"[^\d€]",
    "(?i:a)",
    "(?s:.)",
    r"(?a:\w)",
    "()",
]
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds(
            "({}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "{2}", "{,2}", "{2,}", "{0}"])
        ),
    ),
    max_leaves=5,
)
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
CHAIN = {"$ref": "#/0", "9000": {}} | {str(n): {"items": {"$ref": f"#/{n + 1}"}} for n in range(9000)}


@pytest.fixture(scope="module")
def tokenizer(tokenizer_file):
    return tokenizers.Tokenizer.from_file(tokenizer_file)


@pytest.fixture(scope="module")
def spellings(tokenizer):
    """Each text as the tokenizer cuts it, and one token a byte."""
    cut = [found.ids for found in tokenizer.encode_batch(TEXTS)]
    single = [[tokenizer.token_to_id(c) for t in ids for c in tokenizer.id_to_token(t)] for ids in cut]
    return list(zip(TEXTS * 2, cut + single, strict=True))


@hypothesis.given(
    pattern=PATTERNS, anchored=st.booleans(), path=st.sampled_from(["device", "device", "host"])
)
def test_patterns_agree_with_re(pattern, anchored, path, tokenizer_file, spellings):
    pattern = f"^{pattern}$" if anchored else pattern
    constraint = grammar.from_regex(pattern, tokenizer_file, path=path)
    assert [
        text for text, ids in spellings if constraint.accepts(ids) != bool(re.fullmatch(pattern, text))
    ] == []


@pytest.mark.parametrize("path", ["device", "host"])
@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("yes|yesterday", "yesterday"),
        (r"[0-9]+(\.[0-9]+)?", "1.5"),
        ("^a$|^b$", "b"),
        ("/\"'\\\\", "/\"'\\"),
        ("(?i)k", "\u212a"),
    ],
)
def test_patterns_that_compilers_get_wrong(pattern, text, path, tokenizer_file, tokenizer):
    constraint, ids = grammar.from_regex(pattern, tokenizer_file, path=path), tokenizer.encode(text).ids
    assert constraint.accepts(ids) and constraint.accepts([*ids, 0, 0])
    assert not any(map(constraint.accepts, ([*ids, 0, ids[0]], [*ids, 1], [*ids, 9999], [-1], [])))


def test_only_utf8_is_written(tokenizer_file, tokenizer):
    constraint = grammar.from_regex("(?s).", tokenizer_file)
    plain = [n for n in range(256) if 33 <= n <= 126 or n >= 161 and n != 173]  # noqa: RUF021
    names = {n: chr(n) for n in plain} | {
        n: chr(256 + at) for at, n in enumerate(sorted({*range(256)} - {*plain}))
    }
    for text in (
        b"\xc0\x80",
        b"\xe0\x9f\xbf",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
        b"\x80",
        b"\xe2\x82",
        b"\xf4\x8f\xbf\xbf",
    ):
        whole = len(text.decode(errors="ignore")) == 1
        assert constraint.accepts([tokenizer.token_to_id(names[byte]) for byte in text]) == whole


@pytest.mark.parametrize(
    ("path", "shape"), [("device", None), ("device", (2, 4)), ("host", None), ("host", (2, 2))]
)
def test_beam_search_equals_a_plain_one_over_every_spelling(path, shape, tokenizer_file, tokenizer):
    texts, vocabulary = {"yes", "yesterday", "é€"}, tokenizer.get_vocab()

    def spelled(rest):
        heads = [
            (rest[size:], vocabulary[rest[:size]])
            for size in range(1, len(rest) + 1)
            if rest[:size] in vocabulary
        ]
        return [[token, *tail] for after, token in heads for tail in spelled(after)] if rest else [[]]

    ids = [row for text in texts for row in spelled("".join(tokenizer.encode(text).tokens))]
    constraint = support.place(
        grammar.from_regex("|".join(texts), tokenizer_file, max_length=12, path=path), shape
    )
    model = support.PathModel(constraint.vocab_size + 5, 4)
    result = model.search(constraint, beam_size=6)
    for request in range(4):
        support.assert_found(
            result, reference.varying_search(ids, 0, model.logits_after(request), 6), request
        )
    assert ("callback" in model.compiled(constraint, beam_size=6).as_text()) == (path == "host")


def test_the_device_always_finishes_and_the_host_says_when_it_did_not(tokenizer_file, tokenizer):
    for path in ("device", "host"):
        constraint = grammar.from_json_schema(PERSON, tokenizer_file, max_length=24, path=path)
        result = support.PathModel(constraint.vocab_size, 1).sample(constraint, key=0, num_samples=200)
        assert result.valid.any() and bool(result.valid.all()) == constraint.on_device
        for ids, _ in support.found(result):
            jsonschema.validate(json.loads(tokenizer.decode(ids)), PERSON)


def test_both_paths_give_the_same_masks(tokenizer_file, tokenizer):
    rows = [tokenizer.encode(text).ids for text in ("3.5é€😀", "12a", "b1", "1€")]
    tokens = np.array([row + [0] * (12 - len(row)) for row in rows])
    device, host = (
        grammar.from_regex(r"\d+(\.\d)?[é€😀]+", tokenizer_file, max_length=30, path=path).sequence_masks(
            tokens
        )
        for path in ("device", "host")
    )
    np.testing.assert_array_equal(device, host)
    assert device[:, -1].sum(-1).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("path", ["device", "host"])
def test_a_schema_agrees_with_jsonschema(path, tokenizer_file, tokenizer):
    constraint = grammar.from_json_schema(PERSON, tokenizer_file, path=path)
    absent, validator = object(), jsonschema.Draft202012Validator(PERSON)
    for values in itertools.product(
        [absent, "", 'é"\n', "abcd", 1],
        [absent, -3, None, 1.5],
        [absent, [], ["é", None], [1.5] * 3, [True]],
        [absent, 1],
    ):
        data = {k: v for k, v in zip(['na"me', "age", "tags", "x"], values, strict=True) if v is not absent}
        for separators in (None, ",:"):
            ids = tokenizer.encode(json.dumps(data, ensure_ascii=False, separators=separators)).ids
            assert constraint.accepts(ids) == validator.is_valid(data)


@hypothesis.given(
    st.dictionaries(
        st.sampled_from(BOUNDS), st.sampled_from([-120, -10, -1, 0, 0.5, 1, 9, 37, 100, 1001]), min_size=1
    ),
    st.sampled_from(["integer", "number"]),
)
def test_bounds_agree_with_jsonschema(tokenizer_file, tokenizer, bounds, kind):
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
    assert [
        v for v in values if constraint.accepts(tokenizer.encode(str(v)).ids) != validator.is_valid(v)
    ] == []


@pytest.mark.parametrize("pattern", ["^a.$", "b", r"^\d|€", '["\n]$', r"^[^\w]+$"])
def test_a_string_holds_its_pattern(pattern, tokenizer_file, tokenizer):
    schema = {"type": "object", "additionalProperties": {"type": "string", "pattern": pattern}}
    constraint = grammar.from_json_schema(schema, tokenizer_file)
    assert constraint.on_device == (pattern != r"^\d|€")
    for text in [*TEXTS[:91], 'a"', "\\"]:
        ids = tokenizer.encode(json.dumps({"key": text, "other": text}, ensure_ascii=False)).ids
        assert constraint.accepts(ids) == bool(re.search(pattern.replace("$", r"\Z"), text))


def test_dates_are_those_of_the_calendar(tokenizer_file, tokenizer):
    constraint = grammar.from_json_schema({"type": "string", "format": "date"}, tokenizer_file, path="device")
    for year, month, day in itertools.product(
        (0, 1900, 2000, 2023, 2024), range(14), (0, 1, 28, 29, 30, 31, 32)
    ):
        real = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert constraint.accepts(tokenizer.encode(f'"{year:04}-{month:02}-{day:02}"').ids) == real


def test_part_of_the_corpus():
    cases = [
        json.loads(line) for line in support.shared_file("data/json_schemas.jsonl").read_bytes().splitlines()
    ]
    figures = schemas.check(cases[::10], support.hub_model("openai-community/gpt2"), "auto", 3)
    assert figures["invalid_accepted"] == figures["invalid_walks"] == 0 < figures["on_device"]


@pytest.mark.parametrize(
    ("make", "source", "reason", "text"),
    [
        (grammar.from_regex, "(a|b)*a(a|b){20}", "too large", "a" * 21),
        (grammar.from_json_schema, {"type": "array", "items": {"$ref": "#"}}, "recursive", "[[], [[]]]"),
        (grammar.from_json_schema, {"type": "integer", "multipleOf": 3}, "'multipleOf'", "12"),
        (grammar.from_json_schema, True, "any depth", '{"a": [1]}'),
        (grammar.from_lark, 'start: "(" start* ")"', "context-free", "(()())"),
    ],
)
def test_the_host_takes_the_rest_and_says_why(make, source, reason, text, tokenizer_file, tokenizer):
    constraint = make(source, tokenizer_file)
    assert (
        not constraint.on_device
        and reason in constraint.host_reason
        and make(source, tokenizer_file) is constraint
    )
    assert constraint.accepts(tokenizer.encode(text).ids) and not constraint.accepts(
        tokenizer.encode(text[:-1]).ids
    )
    with pytest.raises(ValueError, match=reason):
        make(source, tokenizer_file, path="device")


@pytest.mark.parametrize(
    ("make", "source", "message"),
    [
        (grammar.from_regex, "(a", "not a regular expression"),
        (grammar.from_regex, "(?=a)a", "lookahead"),
        (grammar.from_regex, r"(a)\1", "backreference"),
        (grammar.from_regex, "a$b", "anchor"),
        (grammar.from_regex, "(^a)+", "anchor"),
        (grammar.from_regex, "(" * 100 + ")" * 100, "nested"),
        (grammar.from_regex, "a" * 50_001, "at most 50,000"),
        (grammar.from_regex, "x{300}", "shortest output has 300 tokens"),
        (grammar.from_regex, r"[^\s\S]", "no text"),
        (grammar.from_json_schema, {"properties": {"a": {"not": {}}}}, "'not'"),
        (
            grammar.from_json_schema,
            {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
            "uniqueItems",
        ),
        (
            grammar.from_json_schema,
            {"type": "string", "format": "colour", "x-guidance": {"lenient": True}},
            "colour",
        ),
        (grammar.from_json_schema, {"$ref": "other.json"}, "nothing is fetched"),
        (grammar.from_json_schema, {"$ref": "#/$defs/a"}, "leads nowhere"),
        (grammar.from_json_schema, {"type": "string", "maxLength": "3"}, "maxLength"),
        (grammar.from_json_schema, '{"items": ' * 100 + "{}" + "}" * 100, "nested"),
        (grammar.from_json_schema, "{'type': 'string'}", "not JSON"),
        (grammar.from_lark, "start: missing", "missing"),
        (grammar.from_json_schema, CHAIN, "too deep"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:30],
)
def test_refusals(make, source, message, tokenizer_file):
    with pytest.raises(ValueError, match=message):
        make(source, tokenizer_file)


def test_grammars_of_like_size_share_a_program(tokenizer_file):
    one, other = (sharding.place(grammar.from_regex(pattern, tokenizer_file)) for pattern in ("xyz", "qrs"))
    assert jax.tree.structure(one) == jax.tree.structure(other)
    assert jax.tree.map(np.shape, one) == jax.tree.map(np.shape, other)


def test_decode_takes_each_kind(tokenizer_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schema").write_text('\ufeff{"enum": [12, 35]}\r\n')
    (tmp_path / "lark").write_text('start: "12" | "35"\r\n')
    support.write_requests("in", [[3]])
    command = ["decode", "--requests=in", "--output=out", f"--tokenizer={tokenizer_file}", "--max_length=4"]
    for flags in (
        ["--regex=12|35"],
        ["--json_schema=schema"],
        ["--grammar=lark", "--num_samples=9", "--distinct"],
    ):
        assert _cli.run(command + flags) == 0
        assert {result["text"] for result in support.read_answers("out")[0]["results"]} == {"12", "35"}
    assert _cli.run([*command, "--regex=a", "--index=index"]) == 2
