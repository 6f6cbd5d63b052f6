"""Certain results, and with `exact` the first k, are those of brute force, whatever a request's rules."""

import functools

import pytest

from static_dist.retrieval import Retriever
from tests.launch.models import toy
from tests.retrieval.shop import Shop, comparable

BEAM_SIZE = 5


@functools.cache
def shop_and_retriever(config, varying):
    """With 343 IDs at most, the widest beam drops nothing before the last level."""
    shop = Shop(varying=varying)
    options = {"beam_size": BEAM_SIZE, "exact": True, "max_beam_size": 250, "batch_size": 8}
    return shop, Retriever(shop.index, model=toy, config=config, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "varying"), [pytest.param(None, True, marks=pytest.mark.exact), ("cpu-2x4", True)]
)
def test_the_first_k_equal_brute_force(config, varying):
    shop, exact = shop_and_retriever(config, varying)
    requests = shop.requests(150, seed=1)
    for request, answer in zip(requests, exact.retrieve(requests), strict=True):
        assert comparable(answer) == shop.ranked(request, BEAM_SIZE), request
        assert answer["certain"] == len(answer["results"]) and answer["id"] == request["id"]

    wrong = 0
    for request, answer in zip(requests, exact._with_search(exact=False).retrieve(requests), strict=True):
        best = shop.ranked(request, BEAM_SIZE)
        assert comparable(answer)[: answer["certain"]] == best[: answer["certain"]], request
        wrong += comparable(answer) != best
    assert wrong > 10  # or else the plain search would have passed for an exact one


def test_only_the_requests_that_need_it_are_searched_again(monkeypatch):
    shop = Shop()
    retriever = Retriever(shop.index, model=toy, beam_size=3, exact=True, max_beam_size=12, batch_size=8)
    requests = [{"prompt": [number], "k": 2} for number in range(24)]
    batches = []
    dispatch = Retriever._dispatch
    monkeypatch.setattr(
        Retriever, "_dispatch", lambda self, batch: batches.append(batch) or dispatch(self, batch)
    )
    answers = retriever.retrieve(requests)
    again = [[ready.number for ready in batch.requests] for batch in batches if batch.beam_size[0] == 12]

    plain = retriever._with_search(exact=False).retrieve(requests)
    unproved = [number for number, answer in enumerate(plain) if answer["certain"] < 2]
    assert 2 < len(unproved) < len(requests)
    assert again == [unproved[at : at + 2] for at in range(0, len(unproved), 2)]
    for request, answer in zip(requests, answers, strict=True):
        assert comparable(answer)[: answer["certain"]] == shop.ranked(request)[: answer["certain"]]
    assert sum(answer["certain"] for answer in answers) > sum(answer["certain"] for answer in plain)

    # The widest beam cannot prove so many, and the answer says so.
    (answer, *_) = retriever.retrieve([{"prompt": [1], "k": 50}] * 8)
    assert len(answer["results"]) == 12 > answer["certain"]

    ready = [retriever._check(request, number) for number, request in enumerate(requests)]
    assert [outcome.answer for outcome in retriever._outcomes(ready, start=13)] == answers[13:]
