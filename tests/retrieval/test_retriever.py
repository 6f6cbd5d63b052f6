"""The Retriever with a toy model, against a plain Python search."""

import dataclasses
import json
import re
from unittest.mock import ANY

import jax
import numpy as np
import pytest
import tokenizers
from jax.sharding import AxisType

import static_dist as sd
from static_dist import grammar
from static_dist.retrieval import Retriever, run_requests, untrained_model
from tests import reference, support
from tests.launch.models import toy, toy_logits

IDS = support.catalog("skewed", 3, 40, 300)
ITEMS = [f"item-{row}" for row in range(len(IDS))]
INDEX = sd.build_index(IDS, 40, item_ids=ITEMS, subsets={"even": np.arange(len(IDS)) % 2 == 0})


def mixed_requests(count):
    rng = np.random.default_rng(0)
    requests = []
    for number in range(count):
        request = {"id": number}
        if number % 3:
            request["prompt"] = rng.integers(0, 999, rng.choice([0, 5, 20])).tolist()
        else:
            request["history"] = rng.choice(ITEMS, 2).tolist()
        if rng.random() < 0.4:
            request["subset"] = "even"
        if rng.random() < 0.4:
            request["exclude"] = [*rng.choice(ITEMS, 100).tolist(), "unknown"]
        if rng.random() < 0.4:
            request["k"] = 2
        requests.append(request)
    return requests


def expected_results(request, beam_size):
    prompt = request.get("prompt", [IDS[ITEMS.index(item)] for item in request.get("history", ())])
    rows = [
        row
        for row in range(0, len(IDS), 2 if "subset" in request else 1)
        if ITEMS[row] not in request.get("exclude", ())
    ]
    items = reference.items_by_id(IDS[rows], [ITEMS[row] for row in rows])
    found = reference.beam_search(IDS[rows], toy_logits(40, np.ravel(prompt)), beam_size)
    return [
        {"tokens": list(one_id), "score": pytest.approx(score, abs=1e-4), "items": items[one_id]}
        for one_id, score in found[: request.get("k")]
    ]


@pytest.mark.exact
@pytest.mark.parametrize(
    "config",
    [
        None,
        pytest.param("cpu-2x4", marks=pytest.mark.slow),
        pytest.param("explicit", marks=pytest.mark.slow),
    ],
)
def test_each_request_gets_its_own_answer_in_order(config):
    if config == "explicit":
        config = support.make_mesh(2, 2, names=("index", "model"), types=(AxisType.Explicit,) * 2)
    requests = mixed_requests(19)
    answers = Retriever(INDEX, model=toy, config=config, beam_size=4, batch_size=4).retrieve(requests)
    assert answers == [
        {"id": request["id"], "results": expected_results(request, 4), "certain": ANY} for request in requests
    ]


def test_a_folder_a_model_and_arrays(tmp_path):
    INDEX.save(tmp_path / "index")
    retriever = Retriever(tmp_path / "index", model=toy(INDEX, None), beam_size=4)
    assert retriever.retrieve([]) == []
    answers = retriever.retrieve(iter([{"prompt": np.array([4, 5]), "text": None, "k": 3.0}]))
    assert answers == [{"results": expected_results({"prompt": [4, 5], "k": 3}, 4), "certain": ANY}]


def test_the_short_way(tmp_path):
    (tmp_path / "items.json").write_text(json.dumps(dict(zip(ITEMS, IDS.tolist(), strict=True))))
    retriever = Retriever(tmp_path / "items.json", model=toy(INDEX, None), beam_size=4)
    request = {"history": ["item-1", "item-2"], "k": 3}
    assert retriever.answer(**request)["results"] == expected_results(request, 4)
    with pytest.raises(TypeError, match="unknown option 'beam'"):
        Retriever(INDEX, model=toy, beam=4)


def test_exclude_history_adds_to_exclude():
    engine = Retriever(INDEX, model=toy).engine
    request = {"history": ["item-1", "item-2", "item-1"], "exclude": {"item-3"}}
    for is_set, excluded in ((True, ["item-3", "item-1", "item-2"]), (False, ["item-3"])):
        assert engine.check(request | {"exclude_history": is_set}).request.rules() == {"exclude": excluded}


def test_another_model_shares_the_placed_index():
    engine = Retriever(INDEX, model="untrained", beam_size=4).engine
    other = engine.with_model(dataclasses.replace(engine.options.model, model=toy))
    (outcome,) = run_requests(other, [other.check({"prompt": [4, 5]})])
    assert outcome.answer["results"] == expected_results({"prompt": [4, 5]}, 4)
    assert max(jax.tree.leaves(other.constraint), key=np.size) is max(
        jax.tree.leaves(engine.constraint), key=np.size
    )


@pytest.mark.exact
@pytest.mark.parametrize(
    "config", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu-2x4", "cpu-beam"))]
)
def test_each_request_has_a_beam_of_its_own(config):
    widths = [1, 7, 20, 33, 150] * 2
    requests = [{"prompt": [number], "beam_size": width} for number, width in enumerate(widths)]
    requests += [
        {"prompt": [3], "k": 33},
        {"prompt": [3], "beam_size": 2, "k": 7},
        {"prompt": [3], "beam_size": 7, "k": 2},
    ]
    answers = Retriever(INDEX, model=toy, config=config, max_beam_size=160).retrieve(requests)
    for request, width, answer in zip(requests, [*widths, 33, 7, 7], answers, strict=True):
        assert answer["results"] == expected_results(request, width), request
        assert (
            answer["results"][: answer["certain"]] == expected_results(request, len(IDS))[: answer["certain"]]
        )


@pytest.mark.parametrize("mate_length", [9, pytest.param(20, marks=pytest.mark.slow)])
def test_draws_do_not_depend_on_batch_mates(mate_length):
    retriever = Retriever(INDEX, model=toy, num_samples=3, seed=5)
    same = {"prompt": [1]}
    short = retriever.retrieve([same, same, same, same])
    regrouped = retriever.retrieve([{"prompt": [2] * mate_length}, same, {"prompt": [3] * mate_length}, same])
    assert short[1::2] == regrouped[1::2] and short[1] != short[3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [1], "history": []}, "only one of 'prompt' and 'history'"),
        ({"prompt": [1], "filter": "price < 3"}, "unknown key 'filter'"),
        ({"prompt": [1], "k": 0}, "k must be an integer of at least 1"),
        ({"prompt": [1], "k": True}, "k must be an integer of at least 1, not True"),
        ({"prompt": [1], "id": None}, "id must be a string or an integer, not None"),
        ({"prompt": [1], "exact": 1}, "exact must be true or false, not 1"),
        ({"prompt": [1], "beam_size": 1025}, "beam_size is 1,025, and max_beam_size is 1,024"),
        ({"prompt": [1], "beam_size": 3, "candidates": []}, "beam_size cannot go with candidates"),
        ({"prompt": [1], "exclude_history": True}, "exclude_history applies to a request with history"),
        ({"prompt": [1], "exclude": ["a", 1.5]}, "exclude must be a list of item ids, and exclude[1] is 1.5"),
        ({"prompt": [1], "chat_template_kwargs": {"a": 1}}, "applies to a request with messages"),
        ({"prompt": [1], "subset": 3}, "subset must be a string or a list"),
        ({"prompt": [1], "subset": ["even", "odd"]}, "odd"),
        ({"prompt": [1], "allow": "item-1"}, "allow must be a list of item ids"),
        ({"prompt": [1], "prefix": [-1]}, "integers of at least 0, and prefix[0] is -1"),
        ({"prompt": [1], "values": [1]}, 'values must be an object, such as {"most": 30}, not [1]'),
        ({"prompt": [1], "max_per": {"brand": 0}}, "and max_per['brand'] is 0"),
        ({"prompt": [1], "max_per": {"brand": 1}}, "max_per: "),
        ({"prompt": [1], "fields": "brand"}, "fields must be a list"),
        ({"prompt": [1], "target": 1.5}, "target must be an item id, or a list of them, not 1.5"),
        ({"prompt": [1], "candidates": ["item-1", {"text": "a"}]}, "all item ids or all like"),
        ({"prompt": [1], "candidates": [{"text": "a"}], "exclude": [1]}, "exclude applies to items"),
        ({"prompt": [1], "candidates": [{"text": "a"}]}, "needs a tokenizer"),
        ({"prompt": [True]}, "from 0 to 2**31 - 1, and prompt[0] is True"),
        ({"prompt": [1] * 8193}, "prompt has at most 8,192 entries, not 8,193"),
        ({"history": "item-1"}, "history must be a list of item ids"),
        ({"history": ["gone", "lost"]}, "none of its items is in the index, such as 'gone'"),
        ({"history": ["\ud800"]}, "half of a surrogate pair"),
        ({"text": "a\udfff"}, "half of a surrogate pair"),
        ({"text": "a" * 600_000}, "at most 524,288 characters"),
        ({"messages": []}, "messages must be a list of one or more"),
        ({"messages": [{"role": "user"}]}, "messages[0] must look like"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "half of a surrogate pair"),
        ({"messages": [{"role": "user", "content": "a", "file": open}]}, "only what JSON can"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages needs a tokenizer"),
    ],
)
def test_a_bad_request_is_named_before_any_is_run(fields, message):
    retriever = Retriever(INDEX, model=dataclasses.replace(toy(INDEX, None), prefill=None))
    with pytest.raises(ValueError, match=f"^request 1: .*{re.escape(message)}"):
        retriever.retrieve([{"prompt": []}, fields])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "give one of checkpoint and model"),
        ({"checkpoint": "folder"}, "give one of checkpoint and model"),
        ({"model": "module:factory"}, "model must be"),
        ({"backend": "onnx"}, "backend must be"),
        ({"dtype": "bfloat16"}, "dtype applies to a checkpoint"),
        ({"level_offsets": 3}, "level_offsets applies to a checkpoint"),
        ({"config": 8}, "config must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"beam_size": 2, "top_k": 1}, "beam_size is for beam search, and top_k for sampling"),
        ({"seed": 0}, "seed fixes the draws, and a beam search makes none"),
        ({"exact": True, "num_samples": 1}, "exact cannot go with sampling"),
        ({"exact": True, "stop_early": True}, "exact cannot go with stop_early"),
        ({"exact": True, "length_penalty": 1}, "exact cannot go with length_penalty"),
        ({"exact": True, "max_beam_size": 19}, "max_beam_size must be"),
        ({"max_beam_size": 100, "top_k": 2}, "max_beam_size is for beam search"),
        ({"normalize": "none"}, "normalize must be"),
        ({"prompt_template": ""}, "must hold {history} once"),
        ({"prompt_template": "Next after {history}:"}, "prompt_template needs a tokenizer"),
        ({"reasoning_delimiter": "."}, "go together"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Retriever(INDEX, **{"model": toy} | options)


def test_a_grammar_after_reasoning(tokenizer_file):
    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    allowed = grammar.from_regex("yes|Oslo", tokenizer_file, max_length=4)
    options = {"reasoning_delimiter": "<|think|>", "reasoning_budget": 2, "beam_size": 3}
    retriever = Retriever(allowed, model=toy, tokenizer=tokenizer_file, **options)
    (answer,) = retriever.retrieve([{"text": "ab"}])

    model = support.PathModel(allowed.vocab_size, 1)
    prompt = library.encode("ab").ids
    model.paths = np.array([(sum(prompt) + len(prompt)) % support.STATES], np.int32)
    direct = model.search(sd.reason_first(allowed, delimiter=[1], budget=2), beam_size=3)
    best = {}  # each text comes once, whatever its tokens and its reasoning
    for tokens, score in support.found(direct):
        best.setdefault(library.decode(tokens[tokens.index(1) + 1 :]), (tokens, score))
    assert len(best) < 3
    for result, (tokens, score) in zip(answer["results"], best.values(), strict=True):
        end = tokens.index(1)
        assert result == {
            "tokens": list(tokens[end + 1 :]),
            "score": pytest.approx(score, abs=1e-4),
            "text": library.decode(tokens[end + 1 :]),
            "reasoning": library.decode(tokens[:end]),
        }
        assert result["text"] in ("yes", "Oslo")
    with pytest.raises(ValueError, match="history applies to an index only"):
        retriever.retrieve([{"history": [1]}])


def test_the_untrained_model_takes_memory_linear_in_the_prompt():
    model = untrained_model(3, 40)

    def scratch_bytes(width):
        inputs = np.zeros((2, width), np.int32), np.zeros(2, np.int32)
        return (
            jax.jit(model.prefill).lower(model.params, *inputs).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch_bytes(8192) < min(4.5 * scratch_bytes(2048), 400e6)


@pytest.mark.slow
def test_the_untrained_model_reads_a_long_prompt_as_it_reads_single_tokens():
    model = untrained_model(2, 40)
    prompts = np.random.default_rng(0).integers(0, 40, (1, 600), np.int32)
    prefill = jax.jit(model.prefill)
    whole, _, _ = prefill(model.params, prompts, np.array([500], np.int32))
    _, params, cache = prefill(model.params, prompts, np.array([499], np.int32))
    stepped, _ = model.step(params, jax.tree.map(lambda x: x[:, None], cache), prompts[:, 499:500], 1)
    np.testing.assert_allclose(stepped[:, 0], whole, atol=1e-4)


@pytest.mark.slow
def test_the_model_needs_logits_only_for_the_codes_that_texts_use():
    ids = [[1, 2], [5], [1, 5, 4]]
    model = toy(sd.build_index([[5]]), None)
    (answer,) = Retriever(sd.build_index(ids, 40, end_token=3), model=model).retrieve([{"prompt": [1]}])
    expected = reference.varying_search(ids, 3, toy_logits(6, [1]), 20)
    assert [tuple(result["tokens"]) for result in answer["results"]] == [one for one, _ in expected]
    with pytest.raises(ValueError, match="6 columns, too few"):
        Retriever(sd.build_index([*ids, [6]], 40, end_token=3), model=model).retrieve([{"prompt": [1]}])
