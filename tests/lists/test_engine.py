"""`items_per_answer` in the Retriever, with checkpoints on both back ends, and in `evaluate`."""

import json

import jsonschema
import numpy as np
import pytest

import static_dist as sd
from static_dist._hub import load_tokenizer
from static_dist.retrieval import Retriever, evaluate, json_schemas
from tests import checkpoints, reference
from tests.launch.models import toy, toy_logits
from tests.lists import catalogs

SLOW = pytest.mark.slow
BACKENDS = [pytest.param("jax", marks=SLOW), pytest.param("torch", marks=pytest.mark.torch)]
ROWS = catalogs.random_rows(np.random.default_rng(0), list("abcdefghij"), varying=False, several_ids=True)


@pytest.fixture(scope="module")
def retriever():
    index = sd.build_index([row.codes for row in ROWS], 3, **catalogs.columns(ROWS))
    return Retriever(index, model=toy, items_per_answer=3, beam_size=4, max_beam_size=4, batch_size=1)


@SLOW
def test_answers_are_the_best_lists_and_evaluate_scores_them(retriever):
    request = {"prompt": [1], "where": "price < 8", "exclude": ["a"], "fields": ["price"]}
    answer = retriever.answer(**request)
    jsonschema.validate(
        answer, {"$ref": "#/components/schemas/Answer", "components": {"schemas": json_schemas()}}
    )
    outputs = catalogs.spelled_lists(
        [row for row in ROWS if row.price < 8 and row.item != "a"], 3, varying=False
    )
    expected = catalogs.beam_search(outputs, toy_logits(3, [1]), 4, padding=3)
    assert len(expected) == 4
    for result, (tokens, score) in zip(answer["results"], expected, strict=True):
        assert (result["tokens"], result["score"]) == (list(tokens), pytest.approx(score, abs=1e-4))
        assert [(tuple(each["tokens"]), set(each["items"])) for each in result["list"]] == outputs[tokens]
        assert result["items"] == [item for each in result["list"] for item in each["items"]]
        assert len(result["fields"]) == len(result["items"]) and all(
            each["price"] < 8 for each in result["fields"]
        )

    first, second, _ = answer["results"][0]["list"]
    [own] = evaluate(retriever, [request | {"target": second["items"][0]}], k=[1, 2, 4])["answers"]
    assert own["metrics"]["mrr@4"] == 1 / (len(first["items"]) + 1)
    assert (own["metrics"]["id_recall@1"], own["metrics"]["id_recall@2"]) == (0, 1)
    assert retriever.answer(**request, allow=[])["results"] == []


def test_what_cannot_go_with_a_list_is_refused_by_name(retriever):
    for key, value in {"boost": "price", "max_per": {"price": 1}, "candidates": ["a"]}.items():
        with pytest.raises(ValueError, match=f"{key} cannot go with items_per_answer"):
            retriever.answer(prompt=[1], **{key: value})
    with pytest.raises(ValueError, match=r"explain .* cannot go with items_per_answer"):
        evaluate(retriever, [], explain=True)
    with pytest.raises(ValueError, match='items_per_answer cannot go with normalize="level"'):
        Retriever(retriever.engine.index, model=toy, items_per_answer=2, normalize="level")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_checkpoint_writes_a_list_as_it_reads_a_history(tmp_path, backend):
    pytest.importorskip(backend)
    ids = checkpoints.catalog()
    folder = checkpoints.write_with_numpy(tmp_path / "model")
    (tmp_path / "items.json").write_text(json.dumps(dict(enumerate(map(checkpoints.spell, ids)))))
    wording = {"id_prefix": "<|sid_begin|>", "id_separator": " next "}
    retriever = Retriever(
        tmp_path / "items.json",
        checkpoint=folder,
        backend=backend,
        items_per_answer=2,
        beam_size=8,
        **wording,
    )
    request = {"history": [3, 7], "exclude_history": True, "allow": [1, 2, 3, 4]}
    answer, again = (retriever.answer(**request) for _ in range(2))  # the second finds its prompt cached
    assert answer["certain"] == 6
    assert [each["items"] for each in answer["results"]] == [each["items"] for each in again["results"]]
    model = checkpoints.NumpyLlama(folder)
    for result in answer["results"]:
        prompt = retriever.engine.check(request).tokens.tolist()
        longer = retriever.engine.check({"history": [3, 7, *result["items"]]}).tokens.tolist()
        assert longer[:-1] == [*prompt[:-1], checkpoints.WORDS.index("next"), prompt[-1], *result["tokens"]]
        logits = checkpoints.logits_after(model, prompt, [result["tokens"]])[0]
        score = sum(
            reference.log_softmax(own)[token] for own, token in zip(logits, result["tokens"], strict=False)
        )
        assert result["score"] == pytest.approx(score, abs=1e-3)


@SLOW
def test_names_stand_on_lines_of_their_own_after_reasoning(tmp_path, tokenizer_file):
    names = ["Oslo", "Oslo, Lima", "Lima", *"abcdefghi"]
    (tmp_path / "names.txt").write_text("\n".join(names))
    index = sd.build_index(sd.read_catalog(tmp_path / "names.txt", tokenizer=tokenizer_file, end_token=0))
    options = {"model": "untrained", "tokenizer": tokenizer_file, "items_per_answer": 4}
    thinking = {"reasoning_delimiter": "<|think|>", "reasoning_budget": 2}
    answer = Retriever(index, num_samples=8, **options, **thinking).answer(text="yes", allow=names[:3])
    assert len(answer["results"]) == 8
    for result in answer["results"]:
        assert result["text"] == load_tokenizer(tokenizer_file, 0).decode(result["tokens"])
        assert result["text"].split("\n") == [each["text"] for each in result["list"]] == result["items"]
        assert sorted(result["items"]) == sorted(names[:3])
    assert Retriever(index, id_separator=",", **options).engine.withheld.items == {"Oslo, Lima"}
