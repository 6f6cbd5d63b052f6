"""Filters that are evaluated only where the beams go, against the whole pass and a plain Python search."""

import functools
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist._rules import RuleKinds, _deferring, _descent
from static_dist.retrieval import Batch, Engine, Outcome, Retriever, run_requests
from static_dist.retrieval._options import EngineOptions
from tests import checkpoints
from tests.launch.models import toy, toy_logits
from tests.rules import shop as plain
from tests.rules.test_searching import BATCH, BEAMS, VOCAB_SIZE, make_shop, without_end
from tests.server.running import Server
from tests.support import ROOT, assert_found, catalog, make_mesh, place, read_answers

ALL_KINDS = RuleKinds(subsets=True, filters=True, boosts=True, exclude=True, deferred=True, max_exclude=512)


def scale_down(patch=setattr, read_share=np.inf):
    """So that a few hundred items take the paths of many millions: several rounds, tiers, and the choice by cost."""
    patch(_deferring, "ITEMS_A_SEARCH", 100)
    small = {"_FEW_ITEMS": 8, "_FIRST_QUOTA": 1, "_LEAST_QUOTA": 1, "_TIER_SAMPLE": 8, "_TIER_RATIO": 3}
    for name, value in (small | {"READ_SHARE": read_share, "SECONDS": 60}).items():
        patch(_descent, name, value)


def deferring_toy(index, mesh):
    """For `--model`. It is loaded before the index is placed."""
    scale_down(read_share=0.5)
    return toy(index, mesh)


def always_deferring_toy(index, mesh):
    scale_down()
    Engine.check = functools.partialmethod(Engine.check, defers=True)
    return toy(index, mesh)


def with_filter(shop):
    while "where" not in (request := shop.request()):
        pass
    return request


@pytest.mark.parametrize("seed", range(4))
def test_the_host_alone_finds_the_beams_of_a_plain_search(seed, monkeypatch):
    """Scores are whole numbers, so many tie. Nothing is compiled."""
    scale_down(monkeypatch.setattr)
    shop = make_shop(varying=seed % 2, seed=seed)
    index = shop.changed(shop.build(300, dense_levels=seed % 3))
    contents = index.contents
    evaluator = _deferring.RuleEvaluator.of(contents, None)
    deferrer = _deferring.Deferrer(300, VOCAB_SIZE)
    for turn in range(8):
        request = with_filter(shop)
        request.pop("allow", None)
        rule = _deferring.Rule.checked(contents, **request)
        descent = _descent.Descent(deferrer.deferred(evaluator, rule, always=True).deferred)
        best = plain.best_below(remaining := shop.remaining(request))
        for one_id in remaining:  # a finished beam goes on with end tokens
            best |= {one_id + one_id[-1:] * more: best[one_id] for more in range(index.length)}
        beams = [()]
        for level in range(index.length):
            scores = shop.rng.integers(-4, 0, (len(beams), VOCAB_SIZE)).astype(np.float32)
            grown = [(beam, code) for beam in range(len(beams)) for code in range(VOCAB_SIZE)]
            ranks = {at: scores[at] + best.get((*beams[at[0]], at[1]), -np.inf) for at in grown}
            expected = sorted(
                sorted((at for at in grown if ranks[at] > -np.inf), key=lambda at: -ranks[at])[: 1 + turn]
            )
            parents, codes, values = descent.choose(
                np.array(beams, int).reshape(len(beams), level), scores, 1 + turn
            )
            assert list(zip(parents, codes, strict=True)) == expected
            beams = [(*beams[beam], code) for beam, code in expected]
            assert values.tolist() == [best[beam] for beam in beams]
            if not beams:
                break


def answered(engine, requests):
    """The first search's result, and the answers once any that gave up have been searched again."""
    first = None
    answers = {}
    while requests:
        requests = list(map(engine.prepared, requests))
        running = engine.dispatch(
            Batch(
                requests=requests,
                rows=8 if engine.task.mesh.size == 8 else BATCH,
                width=16,
                rule_kinds=ALL_KINDS,
            )
        )
        first = first or jax.device_get(running.result)
        outcomes = engine.collect(running)
        answers |= {each.ready.number: each.answer for each in outcomes if isinstance(each, Outcome)}
        requests = [each for each in outcomes if not isinstance(each, Outcome)]
    return first, answers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "varying", "device_bytes"),
    [pytest.param((1, 1), True, None, marks=pytest.mark.exact), ((2, 4), False, None), ((1, 3), True, 1500)],
)
def test_each_way_of_evaluating_gives_the_same_answers(shape, varying, device_bytes, monkeypatch):
    scale_down(monkeypatch.setattr)
    shop = make_shop(varying, seed=sum(shape))
    index = shop.build(300)
    placed = place(
        index, shape, spare=100, headroom=1, device_bytes=device_bytes, batch_axes=("data", "index")
    )
    assert bool(placed._built.on_host) == bool(device_bytes)
    engine = Engine.load(
        index, EngineOptions.of(model=toy, config=make_mesh(*shape), beam_size=BEAMS), placed
    )
    chosen = set()
    for turn in range(6):
        rules = [with_filter(shop) for _ in range(BATCH - 1)] + [shop.request()]
        widths = [shop.pick([1, 3, BEAMS, BEAMS]) for _ in rules]
        requests = [own | {"prompt": [turn, at], "beam_size": widths[at]} for at, own in enumerate(rules)]

        def checked(defers, engine=engine, requests=requests):
            return [engine.check(request, at, defers=defers) for at, request in enumerate(requests)]

        monkeypatch.setattr(_descent, "READ_SHARE", 0.3)
        by_cost = checked(None)
        result, own_choice = answered(engine, by_cost)
        chosen |= {
            (ready.rule_kinds.deferred, result.cutoffs[at].max() == np.inf)
            for at, ready in enumerate(by_cost)
        }
        monkeypatch.setattr(_descent, "READ_SHARE", np.inf)
        forced = checked(True)
        assert [ready.rule_kinds.deferred for ready in forced] == [
            "where" in own and "allow" not in own for own in rules
        ]
        result, deferred = answered(engine, forced)
        whole_result, whole = answered(engine, checked(False))
        assert deferred == whole == own_choice
        for name in ("tokens", "scores", "boosts", "certain"):
            np.testing.assert_array_equal(getattr(result, name)[:BATCH], getattr(whole_result, name)[:BATCH])
        for at, own in enumerate(rules):
            expected = plain.beam_search(shop.remaining(own), toy_logits(VOCAB_SIZE, [turn, at]), widths[at])
            assert_found(result, without_end(expected), at)
        engine = engine.with_index(shop.changed(engine.index))
    assert chosen == {(False, False), (True, False), (True, True)}


def shelf():
    """Item 7's size is no number."""
    ids = catalog("uniform", 3, VOCAB_SIZE, 1000)
    sizes = ["large" if item == 7 else str(item % 10) for item in range(1000)]
    fields = {"price": np.arange(1000) % 100, "size": sizes, "first": ids[:, 0]}
    return sd.build_index(ids, VOCAB_SIZE, fields=fields)


def cheaper(most, **more):
    return {"prompt": [1], "where": "first < 30 AND price < $most", "values": {"most": most}, **more}


def test_the_choice_by_cost(monkeypatch):
    scale_down(monkeypatch.setattr)
    engine = Retriever(shelf(), model=toy, beam_size=3).engine

    def deferred(request):
        return engine.check(request).rule_kinds.deferred

    assert [deferred(cheaper(50)) for _ in range(12)] == [True] * 10 + [False] * 2
    assert len(engine.rules_of([engine.check(cheaper(51))])[0].deferred[0].known) == 1  # the first part
    assert [deferred(cheaper(most, boost="price")) for most in (52, 53)] == [False, True]
    assert [deferred(cheaper(most, boost="1 / (first - 39)")) for most in (54, 55)] == [False] * 2
    assert not deferred(cheaper(56, allow=[1, 2]))
    for options in ({"num_samples": 2}, {"normalize": "allowed"}, {"stop_early": True}):
        assert not Retriever(shelf(), model=toy, **options).engine.check(cheaper(50)).rule_kinds.deferred
    with pytest.raises(ValueError, match="where must give true or false"):
        deferred({"prompt": [1], "where": "price"})


@pytest.mark.slow
def test_a_retriever_widens_scores_gives_up_and_refuses_as_with_a_whole_pass(monkeypatch):
    options = {"model": toy, "beam_size": 3, "max_beam_size": 12, "batch_size": 4}
    requests = [
        cheaper(50),
        cheaper(0),
        cheaper(60, exact=True),
        cheaper(70, candidates=list(range(60, 80)), prefix=[int(shelf().ids_of(61)[0][0])]),
    ]
    whole = Retriever(shelf(), **options)
    expected = whole.retrieve(requests)
    scale_down(monkeypatch.setattr, read_share=0.5)
    retriever = Retriever(shelf(), **options)
    assert retriever.retrieve(requests) == expected
    assert retriever.engine.placed.rule_cache().misses <= 2
    with pytest.raises(ValueError, match=r"request 1: where fails.*large"):
        retriever.retrieve([cheaper(40), {"prompt": [1], "where": "size::INT > 20"}])


@pytest.mark.torch
def test_the_torch_back_end(tmp_path, monkeypatch):
    folder = checkpoints.write(tmp_path, "llama", vocab_size=1000)
    scale_down(monkeypatch.setattr)
    engine = Retriever(shelf(), checkpoint=folder, backend="torch", level_offsets=900, beam_size=4).engine
    requests = [cheaper(5, boost="price / 4"), cheaper(50, beam_size=2)]
    ready = [engine.check(request, at, defers=at < 2) for at, request in enumerate(requests * 2)]
    assert [each.rule_kinds.deferred for each in ready] == [True, True, False, False]
    found = [
        [result["items"] for result in outcome.answer["results"]] for outcome in run_requests(engine, ready)
    ]
    assert found[:2] == found[2:] and list(map(len, found[:2])) == [4, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "model"), [("decode", "toy"), ("decode", "always_deferring_toy"), ("serve", "deferring_toy")]
)
def test_two_processes_make_the_same_choices(command, model, tmp_path):
    """The catalog is so small that under `toy` every filter takes the whole pass."""
    shop = make_shop(varying=False, seed=5)
    shop.pool = [one_id[:2] for one_id in shop.pool]  # every level adds to the time to compile
    shop.build(400).save(tmp_path / "index")
    (tmp_path / "mesh.yaml").write_text("platform: cpu\nmesh: {data: 1, index: 2}")
    flags = [f"--model=tests.rules.test_deferring:{model}", f"--config={tmp_path}/mesh.yaml"]
    flags += [
        "--beam_size=3",
        "--max_beam_size=3",
        "--batch_size=2",
        "--local_processes=2",
        "--nodetect_cluster",
    ]
    requests = [with_filter(shop) | {"id": at, "prompt": [at]} for at in range(24)]
    if command == "decode":
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
        flags += [
            f"--index={tmp_path}/index",
            f"--requests={tmp_path}/in.jsonl",
            f"--output={tmp_path}/out.jsonl",
        ]
        subprocess.run(
            [sys.executable, "-m", "static_dist.launch", command, *flags], cwd=ROOT, check=True, timeout=240
        )
        answers = read_answers(tmp_path / "out.jsonl")
    else:
        with Server.of_index(tmp_path, *flags, "--spare=0", model=[]) as server:
            server.ready()
            failing = server.later({"prompt": [1], "where": "brand::INT > 0"})
            answers = [response.result().json() for response in [*map(server.later, requests)]]
            assert failing.result().status_code == 422 and "where fails" in failing.result().text
            assert server.metric("compilations_total", cause="request") == 0
    for at, (request, answer) in enumerate(zip(requests, answers, strict=True)):
        remaining = shop.remaining(request)
        expected = plain.beam_search(remaining, toy_logits(VOCAB_SIZE, [at]), 3)
        items = {name for one_id, _ in expected for name, _ in remaining[one_id]}
        assert {name for result in answer["results"] for name in result["items"]} == items
