"""Schemas that the device takes only in part: all that it writes is valid, and the usual values are among it."""

import itertools
import json
import operator
from decimal import Decimal

import jsonschema
import numpy as np
import pytest

from static_dist.grammar._names._narrow import Reach, narrowed
from static_dist.grammar._names._schema import _NameTranslator
from static_dist.grammar._regular._automaton import ROOT, byte_automaton, distances, token_moves
from static_dist.grammar._regular._language import HostOnlyError
from static_dist.grammar._schema._document import read_schema

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, NULL = {"type": "integer"}, {"type": "null"}
TREE = {"type": "array", "items": {"$ref": "#"}}
KINDS = [{"properties": {"kind": {"const": kind}}} for kind in "ab"]
BESIDE_REFS = {"oneOf": [kind | {"$ref": "#/$defs/any"} for kind in KINDS], "$defs": {"any": {}}}


def automaton_of(schema):
    plain = narrowed(read_schema(json.dumps(schema)), Reach(3, 2))
    return byte_automaton(_NameTranslator(plain).language(plain))


def accepts(automaton, text):
    state = ROOT
    for byte in text.encode():
        state = automaton.moves[state, byte]
    return state in automaton.accepting


def walks(automaton, count):
    rng = np.random.default_rng(0)
    moves = automaton.moves
    needed = distances(token_moves(moves), dict.fromkeys(automaton.accepting.tolist(), 0), len(moves))
    for _ in range(count):
        state, text = ROOT, bytearray()
        while True:
            targets = np.unique(moves[state][needed[moves[state]] < max(needed[state], 60 - len(text))])
            if state in automaton.accepting and (not len(targets) or rng.random() < 0.2):
                break
            text.append(rng.choice(np.flatnonzero(moves[state] == rng.choice(targets))))
            state = moves[state, text[-1]]
        yield text.decode()


@pytest.mark.parametrize(
    ("schema", "usual"),
    [
        ({}, [1.5, "a", None, {"a": [True]}]),
        ({"type": "object"}, [{}, {"a": {"b": [1]}}]),
        (TREE, [[], [[[]], []]]),
        ({"oneOf": [INTEGER, NULL, {"enum": ["a", True]}]}, [1, None, True]),
        ({"oneOf": KINDS}, [{"kind": "a"}, {"kind": "b"}]),
        (BESIDE_REFS, [{"kind": "b"}]),
        ({"oneOf": [{"type": "object", "required": [key]} for key in "ab"]}, [{"a": 1}, {"b": []}]),
        ({"allOf": [{"enum": [1, 2, "a"]}, {"enum": [True, 2, "a"]}, {"type": "number"}]}, [2]),
        ({"type": "number", "maximum": 9, "anyOf": [INTEGER | {"minimum": 7, "maximum": 20}, NULL]}, [7, 9]),
        (DRAFT_4 | INTEGER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1e300}, [1, 10**14]),
        (
            {
                "allOf": [
                    {"properties": {"a": NULL}},
                    {"properties": {"b": {}}, "additionalProperties": False},
                ]
            },
            [{"b": 1}],
        ),
        ({"properties": {"ab": {}}, "patternProperties": {"^a": NULL}}, [{"ab": None}]),
        (
            {"type": "object", "patternProperties": {"^a+$": NULL}, "additionalProperties": False},
            [{"aa": None}],
        ),
        ({"prefixItems": [INTEGER, NULL], "items": False, "minItems": 1}, [[1], [1, None]]),
        ({"prefixItems": [INTEGER], "items": NULL, "minItems": 2, "maxItems": 3}, [[1, None, None]]),
        (DRAFT_7 | {"items": [INTEGER, NULL], "additionalItems": INTEGER}, [[], [1, None, 2]]),
        (DRAFT_7 | {"prefixItems": [{}], "items": NULL}, [[None, None]]),
        ({"type": "string", "format": "email"}, ["jo.ng@mail.example.com"]),
        ({"type": "string", "format": "uri"}, ["https://example.com/a%20b?c=1#d"]),
    ],
)
def test_what_is_written_is_valid(schema, usual):
    automaton = automaton_of(schema)
    assert all(accepts(automaton, json.dumps(value)) for value in usual)
    draft = jsonschema.validators.validator_for(schema)
    for text in walks(automaton, 30):
        draft(schema, format_checker=draft.FORMAT_CHECKER).validate(json.loads(text))


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [INTEGER, {"type": "number"}]},
        {"oneOf": [INTEGER, {"const": 1.0}]},
        {"oneOf": [NULL, {"type": "object"} | KINDS[0], KINDS[1]]},  # the last allows null too
        DRAFT_4 | {"oneOf": KINDS},  # which has no const
        DRAFT_7 | BESIDE_REFS,
    ],
)
def test_branches_that_may_overlap_are_refused(schema):
    with pytest.raises(HostOnlyError, match="'oneOf'"):
        automaton_of(schema)


def test_a_discriminator_is_written_though_other_keys_tell_the_branches_apart():
    branches = [kind | {"required": [key]} for kind, key in zip(KINDS, "xy", strict=True)]
    automaton = automaton_of({"oneOf": branches, "discriminator": {"propertyName": "kind"}})
    assert accepts(automaton, '{"kind": "a", "x": 1}') and not accepts(automaton, '{"x": 1}')


def test_numbers_meet_their_bounds_exactly():
    rng = np.random.default_rng(0)
    tests = {"minimum": operator.ge, "exclusiveMinimum": operator.gt}
    tests |= {"maximum": operator.le, "exclusiveMaximum": operator.lt}
    texts = [f"{value / 100:.{places}f}" for value in range(-330, 330) for places in (0, 1, 2)]
    for keywords in [*itertools.product([*tests][:2], [*tests][2:]), *zip(tests)] * 2:
        values = sorted(round(rng.uniform(-3, 3), rng.integers(3)) for _ in keywords)
        bounds = dict(zip(keywords, values, strict=True))
        automaton = automaton_of({"type": "number"} | bounds)
        for text in [*texts, *(f"{value + step:.5f}" for value in values for step in (-1e-5, 1e-5))]:
            meets = all(tests[keyword](float(text), bound) for keyword, bound in bounds.items())
            assert accepts(automaton, text) == meets or (meets and not Decimal(text)), (bounds, text)  # "-0"
    assert not accepts(automaton_of({"type": "number", "exclusiveMaximum": 1}), "0." + "9" * 20)
