"""`"x-catalog": true`: what is drawn, against `jsonschema` with the allowed names as an `enum`."""

import itertools
import json

import jsonschema
import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist import grammar
from static_dist._hub import load_tokenizer
from static_dist.grammar._names._escapes import escapes_of
from static_dist.retrieval import Retriever
from tests import checkpoints, reference, support

SLOW = pytest.mark.slow
NAME = {"type": "string", "x-catalog": True}
NAMES = [
    "TV",
    'TV 32"',
    'TV 32", black',
    'a "b"',
    "a\\",
    "a\\n",
    "a\nb\t\x01",
    "é€😀",
    '""',
    "none",
    "Oslo",
    "Lima",
]
ITEMS = [*NAMES[:-2], "city", "city"]  # the last two are one item


def unique(least=0, most=None):
    sizes = {"minItems": least} | ({} if most is None else {"maxItems": most})
    return {"type": "array", "items": {"$ref": "#/$defs/name"}, "uniqueItems": True, **sizes}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "$defs": {"name": NAME}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Some of its tokens hold a quote or a backslash among other characters, and some cross a string's ends."""
    library = tokenizers.ByteLevelBPETokenizer()
    library.train_from_iterator(
        [*NAMES, json.dumps({"a": NAMES, "b": ["", ""]}), '","'], 310, 1, False, ["</s>"]
    )
    library.save(path := str(tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path


def index_of(tokenizer, folder, **options):
    rows = [{"item": item, "name": name} for item, name in zip(ITEMS, NAMES, strict=True)]
    (folder / "names.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return sd.build_index(
        sd.read_catalog(folder / "names.jsonl", tokenizer=tokenizer, item_column="item", **options)
    )


@pytest.fixture(scope="module")
def index(tokenizer, tmp_path_factory):
    return index_of(tokenizer, tmp_path_factory.mktemp("catalog"))


def even(params, cache, tokens, position):
    return np.zeros((*tokens.shape, params), np.float32), cache


def drawn(constraint, tokenizer, batch, count):
    """For each request, the values that a model with no preference writes. It checks each one's `items`."""
    size = constraint.vocab_size
    result = sd.sample(
        even, size, (), constraint, np.zeros((batch, size), np.float32), key=0, num_samples=count
    )
    item_of = dict(zip(NAMES, ITEMS, strict=True))
    values = []
    for outputs, lengths, valid, items in zip(
        *map(np.asarray, (result.tokens, result.lengths, result.valid)),
        constraint.items(result.tokens),
        strict=True,
    ):
        assert valid.all() or not valid.any()  # no dead ends
        values.append([])
        for tokens, length, own in itertools.compress(zip(outputs, lengths, items, strict=True), valid):
            value = json.loads(load_tokenizer(tokenizer, None).decode(tokens[:length]))
            assert json.loads(constraint.text(tokens)) == value
            assert [item for [item] in own if item != "none"] == [
                item_of.get(name, name) for name in names_in(value) if name != "none"
            ]
            values[-1].append(value)
    return values


def names_in(value):
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in ("note", "n")]
    if isinstance(value, list):
        return [name for each in value for name in names_in(each)]
    return [value] if isinstance(value, str) else []


def with_enum(schema, names):
    if isinstance(schema, list):
        return [with_enum(each, names) for each in schema]
    if not isinstance(schema, dict):
        return schema
    only = {"if": {"type": "string"}, "then": {"enum": names}} if schema.get("x-catalog") else {}
    return {key: with_enum(value, names) for key, value in schema.items()} | only


def test_every_name_is_written_as_valid_json(index, tokenizer):
    constraint = grammar.from_json_schema(NAME, tokenizer, catalog=support.place(index, None))
    [values] = drawn(constraint, tokenizer, 1, 400)
    assert set(values) == set(NAMES)


@SLOW
def test_any_place_in_a_schema_under_any_rules_and_changes(index, tokenizer):
    schema = record(
        ["maybe", "rows", "either"],
        one=NAME,
        maybe={"anyOf": [{"type": "string"}, {"type": "null"}], "x-catalog": True},
        three=unique(3),
        rows={"type": "array", "items": unique(0, 3), "minItems": 2},
        repeats={"type": "array", "items": {"x-catalog": True}, "minItems": 2},
        either={"anyOf": [NAME, {"const": "none"}]},
        note={"type": "string"},
    )
    added = load_tokenizer(tokenizer, None).encode(['TV "'])
    placed = support.place(index, (2, 4), spare=4).update(remove=["TV"], add=added, item_ids=['TV "'])
    rows = [*list(zip(NAMES, ITEMS, strict=True))[1:], ('TV "', 'TV "')]
    allows = [[item for _, item in rows], [], ["city", "a\\"], ["city", 'TV 32"', 'TV "', "TV"]]
    constraint = grammar.from_json_schema(
        schema, tokenizer, catalog=placed.restrict(allow=allows), max_length=60
    )
    for values, allow in zip(drawn(constraint, tokenizer, 4, 96), allows, strict=True):
        names = [name for name, item in rows if item in allow]
        validator = jsonschema.Draft202012Validator(with_enum(schema, names))
        assert len(values) == 96
        for value in values:
            validator.validate(value)
            assert not any({"Oslo", "Lima"} <= set(row) for row in [*value["rows"], value.get("three", [])])
        assert {*names, "none"} == set(names_in(values))
        assert any("three" in value for value in values) == (len(allow) >= 3)


@SLOW
def test_a_tool_call_with_choices_free_values_and_a_tree(index, tokenizer):
    price = {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}
    calls = {
        "buy": record(["item", "price"], item=NAME | {"type": ["string", "null"]}, price=price),
        "compare": record(["both"], both=unique(2, 2), note={"type": "object"}),
        "browse": record(["tree"], tree={"$ref": "#/$defs/tree"}),
    }
    tree = record(["item"], item=NAME, parts={"type": "array", "items": {"$ref": "#/$defs/tree"}})
    schema = {
        "oneOf": [{"$ref": f"#/$defs/{tool}"} for tool in calls],
        "$defs": {"name": NAME, "tree": tree}
        | {tool: {"allOf": [record(n={"const": tool[1]}), call]} for tool, call in calls.items()},
    }
    allows = [ITEMS, ["TV"]]
    catalog = support.place(index, (2, 4)).restrict(allow=allows)
    constraint = grammar.from_json_schema(schema, tokenizer, catalog=catalog, max_length=120)
    every, one = drawn(constraint, tokenizer, 2, 96)
    for values, names in ((every, NAMES), (one, ["TV"])):
        assert len(values) == 96
        for value in values:
            jsonschema.Draft202012Validator(with_enum(schema, names)).validate(value)
    assert {"price", "both", "note", "tree"} <= {key for value in every for key in value}
    assert any(value.get("tree", {}).get("parts") for value in one)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (NAME | {"pattern": "a"}, "cannot be combined with 'pattern'"),
        (
            {"$ref": "#/$defs/a", "x-catalog": True, "$defs": {"a": {"maxLength": 3}}},
            "combined with 'maxLength'",
        ),
        ({"type": "array", "items": {"type": "string"}, "x-catalog": True}, "belongs on a string"),
        ({"type": "integer", "x-catalog": True}, "belongs on a string"),
        ({"x-catalog": "yes"}, "true or false"),
        ({"oneOf": [NAME, {"const": "none"}]}, "tells the branches of a 'oneOf' apart"),
        (record(a=NAME, b={"type": "integer", "multipleOf": 3}), "cannot go with this schema.*'multipleOf'"),
        (record(["a", "b"], a=NAME, b={"$ref": "#"}), "no text that this tokenizer can write"),
        ({"items": NAME | {"type": ["string", "null"]}, "uniqueItems": True}, "'uniqueItems'"),
        ({"type": "string"}, "the index would not be used"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(index, tokenizer, schema, message):
    with pytest.raises(ValueError, match=message):
        Retriever(index, model="untrained", tokenizer=tokenizer, json_schema=schema)


@SLOW
def test_a_schema_that_is_too_large_is_cut_further_with_a_warning(index, tokenizer, caplog):
    schema = record(["a", "note"], a=NAME, note={"type": "string", "maxLength": 100_000})
    constraint = grammar.from_json_schema(schema, tokenizer, catalog=support.place(index, None))
    assert "a maxLength of 256" in caplog.text
    assert len(drawn(constraint, tokenizer, 1, 8)[0]) == 8


def test_a_schema_with_names_needs_an_index_of_text(tokenizer):
    with pytest.raises(ValueError, match="x-catalog, which needs an index"):
        grammar.from_json_schema(NAME, tokenizer)
    with pytest.raises(ValueError, match="needs an index of text"):
        grammar.from_json_schema(NAME, tokenizer, catalog=support.place(sd.build_index([[1, 2]]), None))


@SLOW
def test_every_token_of_a_real_tokenizer_has_an_escape_that_reads_back():
    tokenizer = load_tokenizer(support.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), None)
    escapes = escapes_of(tokenizer)
    assert set(escapes.unwritable) <= tokenizer.special_tokens
    for escape, token in escapes.stands_for.items():
        written = b"".join(map(tokenizer.spelling, escape)).decode(errors="surrogateescape")
        assert json.loads(f'"{written}"').encode(errors="surrogateescape") == tokenizer.spelling(token)
        assert not any(escape[:size] in escapes.stands_for for size in range(len(escape)))


@pytest.mark.torch
def test_a_pytorch_models_beams_are_scored_as_it_wrote_them(tokenizer, tmp_path):
    pytest.importorskip("torch")
    folder = checkpoints.write_with_numpy(tmp_path / "model", words=tokenizer, eos_token_id=0)
    schema = record(["picks"], picks=unique(2, 2))
    index = index_of(folder, tmp_path, text_prefix=" ")
    retriever = Retriever(
        index, checkpoint=folder, backend="torch", json_schema=schema, max_length=24, beam_size=6
    )
    results = retriever.answer(prompt=[5, 6], exclude=["TV"])["results"]
    assert len({result["text"] for result in results}) == len(results) > 1
    for result in results:
        value = json.loads(result["text"])
        jsonschema.validate(value, with_enum(schema, NAMES[1:]))
        assert [each["items"] for each in result["list"]] == [
            [ITEMS[NAMES.index(name)]] for name in value["picks"]
        ]
        tokens = [*result["tokens"], 0]
        logits = checkpoints.logits_after(checkpoints.NumpyLlama(folder), [5, 6], [tokens])[0]
        score = sum(reference.log_softmax(own)[token] for own, token in zip(logits, tokens, strict=False))
        assert result["score"] == pytest.approx(score, abs=1e-2)
