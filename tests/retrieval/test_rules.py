"""Rules in a list of requests: their memory, the room for them in a batch, and what they do not combine with."""

import json
import re

import pytest

from static_dist.launch import _cli
from static_dist.retrieval import Retriever
from tests import support
from tests.launch.models import toy
from tests.retrieval.shop import Shop, comparable

SHOP = Shop()
WIDE_ENOUGH = 50  # the items have 49 prefixes of two codes, so nothing is dropped before the last level


def test_more_different_rules_than_the_devices_have_room_for():
    retriever = Retriever(SHOP.index, model=toy, beam_size=WIDE_ENOUGH, batch_size=8, rule_bytes=3000)
    assert 0 < retriever.engine.placed.rule_capacity.boosts < 3
    requests = [{"k": 9} | request for request in SHOP.requests(40, seed=0)]
    for request, answer in zip(requests, retriever.retrieve(requests), strict=True):
        assert comparable(answer) == SHOP.ranked(request), request
        assert answer["certain"] == len(answer["results"])


def test_a_checked_request_does_not_hold_its_filter():
    retriever = Retriever(SHOP.index, model=toy)
    assert retriever.engine.check({"prompt": [1], "where": "price < 9"}).rules is None


@pytest.mark.parametrize(
    ("options", "fields", "message"),
    [
        ({}, {"where": "prize < 3"}, "prize"),
        ({}, {"boost": "price * 'inf'::DOUBLE"}, "boost"),
        ({}, {"prefix": [99]}, "prefix[0]"),
        ({}, {"fields": ["prize"]}, "fields: "),
        ({"rule_bytes": 1}, {"allow": []}, "rule_bytes"),
        ({"num_samples": 1}, {"boost": "price"}, "boost cannot go with sampling"),
        ({"num_samples": 1}, {"max_per": {"brand": 1}}, "cannot go with sampling"),
        ({"length_penalty": 1}, {"boost": "price"}, "boost cannot go with length_penalty"),
    ],
)
def test_refusals(options, fields, message):
    with pytest.raises(ValueError, match=f"^request 0: .*{re.escape(message)}"):
        Retriever(SHOP.index, model=toy, **options).retrieve([{"prompt": [1], **fields}])


@pytest.mark.slow
def test_two_processes_widen_and_score_in_step(tmp_path, monkeypatch):
    SHOP.index.save(tmp_path / "index")
    requests = [*SHOP.requests(20, seed=3), {"id": "last", "prompt": [1], "candidates": SHOP.names[:40]}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    monkeypatch.chdir(support.ROOT)
    files = [f"--index={tmp_path}/index", f"--requests={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl"]
    search = "--model=tests.launch.models:toy --beam_size=9 --exact --max_beam_size=50"
    assert (
        _cli.run(
            ["decode", *files, *search.split(), "--mesh_index=2", "--local_processes=2", "--nodetect_cluster"]
        )
        == 0
    )
    answers = support.read_answers(tmp_path / "out.jsonl")
    assert [answer["id"] for answer in answers] == [request["id"] for request in requests]
    for request, answer in zip(requests, answers, strict=True):
        assert comparable(answer)[: answer["certain"]] == SHOP.ranked(request)[: answer["certain"]], request
        assert answer["certain"] == len(answer["results"])
