"""A request's candidates are all scored and ranked, as brute force would."""

import dataclasses

import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist import grammar
from static_dist.retrieval import Retriever
from static_dist.retrieval._running import score_ids
from tests import reference
from tests.launch.models import prefill, toy, toy_logits
from tests.retrieval.shop import Shop, comparable


def counting_traces(index):
    traces = []
    model = dataclasses.replace(
        toy(index, None), prefill=lambda *inputs: traces.append(1) or prefill(*inputs)
    )
    return model, traces


def test_lists_of_any_length_share_one_program():
    shop = Shop()
    model, traces = counting_traces(shop.index)
    retriever = Retriever(shop.index, model=model)
    for names in ([], shop.names[:1] * 2, shop.names):
        request = {"prompt": [len(names)], "candidates": [*names, "gone"], "exclude": ["item-3"]}
        (answer,) = retriever.retrieve([request])
        assert comparable(answer) == shop.ranked(request)
        assert answer["certain"] == len(answer["results"])
        excluded = [{"candidate": "item-3", "reason": "not allowed"}] if "item-3" in names else []
        assert answer["rejected"] == [*excluded, {"candidate": "gone", "reason": "unknown"}]
    assert len(traces) == 1

    ready = [retriever.engine.check({"prompt": [5], "exclude": ["item-3"], "k": 30})]
    (scores,) = score_ids(retriever.engine, ready, [np.array(shop.index.ids_of("item-7"), np.int32)])
    (expected,) = shop.ranked({"prompt": [5], "candidates": ["item-7"]})
    assert scores.scores[0] == scores.prefix_scores[0, -1] == expected["score"]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "varying"), [(None, True), ("cpu-2x4", False)])
def test_candidates_under_any_rules(config, varying):
    shop = Shop(varying=varying)
    rng = np.random.default_rng(0)
    requests = [
        request | {"candidates": rng.choice(shop.names, rng.choice([2, 90]), replace=False).tolist()}
        for request in shop.requests(40, seed=2)
    ]
    answers = Retriever(shop.index, model=toy, config=config, batch_size=8).retrieve(requests)
    for request, answer in zip(requests, answers, strict=True):
        assert comparable(answer) == shop.ranked(request), request
        allowed = {item.name for item in shop.items if shop.allows(request, item)}
        assert [each["candidate"] for each in answer["rejected"]] == [
            name for name in request["candidates"] if name not in allowed
        ]


@pytest.mark.slow
def test_more_candidates_than_one_call_takes():
    ids = np.argwhere(np.ones((11, 11, 11)))
    request = {"prompt": [1], "candidates": list(range(len(ids)))}
    (answer,) = Retriever(sd.build_index(ids), model=toy).retrieve([request])
    expected = dict(reference.beam_search(ids, toy_logits(11, [1]), len(ids)))
    scores = {tuple(result["tokens"]): result["score"] for result in answer["results"]}
    assert scores == pytest.approx(expected, abs=1e-4)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


@pytest.mark.slow
def test_texts_need_not_be_allowed(tokenizer_file):
    allowed = grammar.from_regex("yes", tokenizer_file, max_length=8)
    retriever = Retriever(allowed, model=toy, tokenizer=tokenizer_file)
    texts = ["yes", "Oslo", "ab", ""]
    (answer,) = retriever.retrieve([{"prompt": [1], "candidates": [{"text": text} for text in texts * 2]}])

    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    logits_after = toy_logits(allowed.vocab_size, [1])
    expected = []
    for text in texts:
        tokens = library.encode(text, add_special_tokens=False).ids
        steps = enumerate([*tokens, allowed.end_token])
        score = sum(reference.log_softmax(logits_after(tokens[:at]))[token] for at, token in steps)
        expected.append({"tokens": tokens, "score": pytest.approx(score, abs=1e-4), "text": text})
    expected.sort(key=lambda result: -result["score"].expected)
    assert answer == {"results": expected, "certain": 4, "rejected": []}
    with pytest.raises(ValueError, match="a text has at most"):
        retriever.retrieve([{"prompt": [1], "candidates": [{"text": "ab " * 50}]}])
    with pytest.raises(ValueError, match="item ids apply to an index only"):
        retriever.retrieve([{"prompt": [1], "candidates": ["yes"]}])
