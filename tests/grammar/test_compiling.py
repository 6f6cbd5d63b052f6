"""Which path a source takes, and which sources are refused."""

import jax
import numpy as np
import pytest

from static_dist import grammar, sharding

CHAIN = {"$ref": "#/0", "9000": {}} | {str(n): {"items": {"$ref": f"#/{n + 1}"}} for n in range(9000)}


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
        (
            grammar.from_json_schema,
            {"type": "string", "pattern": "^(?!a)[a-z]$"},
            r"\(\?!a\).* has a lookahead",
        ),
        (grammar.from_json_schema, {"type": "object", "patternProperties": {"(?<=a)b": {}}}, "a lookbehind"),
        (grammar.from_json_schema, {"type": "string", "pattern": r"\ba"}, "a word boundary"),
        (grammar.from_json_schema, {"type": "string", "pattern": "a{2,1}"}, "invalid repetition count range"),
        (grammar.from_json_schema, {"propertyNames": {"pattern": "^.$"}}, "'propertyNames'"),
        (grammar.from_lark, "start: /(?!a)b/", "look-ahead"),
        (grammar.from_json_schema, {"type": "string", "pattern": "[" * 200_000}, "the schema is refused"),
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


def test_a_slow_compilation_is_stopped(tokenizer_file, monkeypatch):
    monkeypatch.setattr("static_dist.grammar._engine.MAX_COMPILE_SECONDS", 0.001)
    rules = "".join(f'\nrule{number}: "word{number}"' for number in range(20_000))
    with pytest.raises(ValueError, match="seconds to compile"):
        grammar.from_lark("start: rule0" + rules, tokenizer_file)
