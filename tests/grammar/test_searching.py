"""Grammars in a search, against a plain Python search."""

import json

import jsonschema
import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist import grammar
from static_dist.launch import _cli
from tests import reference, support
from tests.grammar.test_schemas import PERSON
from tests.grammar.walking import walk_texts


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("device", None),
        pytest.param("host", None, marks=pytest.mark.slow),
        pytest.param("device", (2, 4), marks=pytest.mark.slow),
        pytest.param("host", (2, 2), marks=pytest.mark.slow),
    ],
)
@pytest.mark.exact
def test_beam_search_equals_a_plain_one_over_every_spelling(path, shape, tokenizer_file, tokenizer):
    texts = ["yes", "yesterday", "é€"]
    vocabulary = tokenizer.get_vocab()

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


@pytest.mark.parametrize("path", ["device", pytest.param("host", marks=pytest.mark.slow)])
def test_the_device_always_finishes_and_the_host_says_when_it_did_not(path, tokenizer_file, tokenizer):
    constraint = grammar.from_json_schema(PERSON, tokenizer_file, max_length=24, path=path)
    result = support.PathModel(constraint.vocab_size, 1).sample(constraint, key=0, num_samples=200)
    assert result.valid.any() and bool(result.valid.all()) == constraint.on_device
    validator = jsonschema.Draft202012Validator(PERSON)
    for ids, _ in support.found(result):
        validator.validate(json.loads(tokenizer.decode(ids)))


# The masks allow 2**53, which llguidance cannot tell from the bound, and so the final check must catch it.
BIG = {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 2}


def texts_found(result, tokenizer):
    return {tokenizer.decode(list(ids)) for ids, _ in support.found(result)}


@pytest.mark.parametrize("shape", [None, pytest.param((2, 2), marks=pytest.mark.slow)])
def test_a_search_marks_what_fails_the_final_check(shape, tokenizer_file, tokenizer):
    constraint = support.place(
        grammar.from_json_schema(BIG, tokenizer_file, max_length=16, path="host"), shape
    )
    assert walk_texts(
        grammar.from_json_schema(BIG, tokenizer_file, path="host"), tokenizer_file, [str(2**53)]
    ) == [True]
    result = support.PathModel(constraint.vocab_size, 2).search(constraint, beam_size=8)
    assert texts_found(result, tokenizer) == {str(2**53 + 1), str(2**53 + 2)}


@pytest.mark.slow
def test_sampling_after_reasoning_marks_it_too(tokenizer_file, tokenizer):
    answer = grammar.from_json_schema(BIG, tokenizer_file, max_length=16, path="host")
    constraint = sd.reason_first(answer, delimiter=[1], budget=2)
    result = support.PathModel(constraint.vocab_size, 1).sample(constraint, key=0, num_samples=64)
    answers = constraint.answers(result.tokens)[np.asarray(result.valid)]
    assert {tokenizer.decode(row) for row in answers.tolist()} == {str(2**53 + 1), str(2**53 + 2)}
    assert not result.valid.all()


@pytest.mark.parametrize("path", ["device", pytest.param("host", marks=pytest.mark.slow)])
def test_the_tokenizer_may_have_more_tokens_than_the_model(path, tokenizer_file, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    model = support.PathModel(tokenizer.get_vocab_size(), 1)
    expected = model.search(
        grammar.from_regex("yes|no", tokenizer_file, max_length=4, path=path), beam_size=8
    )
    tokenizer.add_tokens(["no", *(f"<unused{number}>" for number in range(40))])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    result = model.search(grammar.from_regex("yes|no", tmp_path, max_length=4, path=path), beam_size=8)
    support.assert_found(result, support.found(expected))
    assert texts_found(result, tokenizer) == {"yes", "no"}


@pytest.mark.slow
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
        assert _cli.run([*command, "--model=untrained", *flags]) == 0
        assert {result["text"] for result in support.read_answers("out")[0]["results"]} == {"12", "35"}
    assert _cli.run([*command, "--regex=a", "--index=index"]) == 2


@pytest.mark.slow
def test_many_beams_on_eight_devices_ask_the_host_without_a_deadlock(tokenizer_file):
    def search(path, shape):
        constraint = grammar.from_regex("[a-c]{4}", tokenizer_file, max_length=256, path=path)
        model = support.PathModel(constraint.vocab_size, 8)
        return model.search(support.place(constraint, shape), beam_size=200).tokens

    np.testing.assert_array_equal(search("host", (8, 1)), search("device", None))
