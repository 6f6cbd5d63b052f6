"""Certain results, and with `exact` the first k, are those of brute force, whatever a request's rules."""

import pytest

from static_dist.retrieval import Engine, Retriever, run_requests
from tests.launch.models import toy
from tests.retrieval.shop import Shop, comparable


def plainly(requests):
    return [request | {"exact": False} for request in requests]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "beam_size"), [(None, [5] * 4), ("cpu-2x4", [3, 3, 20, 20])])
def test_the_first_k_equal_brute_force(config, beam_size):
    shop = Shop(varying=True, count=120)
    assert len(shop.index) < 110  # so the widest beam drops nothing
    options = {"beam_size": beam_size, "exact": True, "max_beam_size": 110, "batch_size": 8}
    exact = Retriever(shop.index, model=toy, config=config, **options)
    requests = shop.requests(100, seed=1)
    for request, answer in zip(requests, exact.retrieve(requests), strict=True):
        assert comparable(answer) == shop.ranked(request, beam_size[-1]), request
        assert answer["certain"] == len(answer["results"]) and answer["id"] == request["id"]

    wrong = 0
    for request, answer in zip(requests, exact.retrieve(plainly(requests)), strict=True):
        best = shop.ranked(request, beam_size[-1])
        assert comparable(answer)[: answer["certain"]] == best[: answer["certain"]], request
        wrong += comparable(answer) != best
    assert wrong > 5  # or else the plain search would have passed for an exact one


def test_only_the_requests_that_need_it_are_searched_again(monkeypatch):
    shop = Shop()
    retriever = Retriever(shop.index, model=toy, beam_size=3, exact=True, max_beam_size=12, batch_size=8)
    requests = [{"prompt": [number], "k": 2} for number in range(24)]
    batches = []
    dispatch = Engine.dispatch
    monkeypatch.setattr(
        Engine, "dispatch", lambda self, batch: batches.append(batch) or dispatch(self, batch)
    )
    answers = retriever.retrieve(requests)
    again = [[ready.number for ready in batch.requests] for batch in batches if batch.compiled_beam[0] == 12]

    plain = retriever.retrieve(plainly(requests))
    unproved = [number for number, answer in enumerate(plain) if answer["certain"] < 2]
    assert 2 < len(unproved) < len(requests)
    assert again == [unproved[at : at + 2] for at in range(0, len(unproved), 2)]
    for request, answer in zip(requests, answers, strict=True):
        assert comparable(answer)[: answer["certain"]] == shop.ranked(request)[: answer["certain"]]
    assert sum(answer["certain"] for answer in answers) > sum(answer["certain"] for answer in plain)

    # The widest beam cannot prove so many, and the answer says so.
    (answer, *_) = retriever.retrieve([{"prompt": [1], "k": 50}] * 8)
    assert len(answer["results"]) == 12 > answer["certain"]

    ready = [retriever.engine.check(request, number) for number, request in enumerate(requests)]
    assert [outcome.answer for outcome in run_requests(retriever.engine, ready, start=13)] == answers[13:]
