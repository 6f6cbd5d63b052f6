"""`evaluate` against pytrec_eval, against brute force, and on cases small enough to check by eye."""

import collections
import functools
import json

import numpy as np
import pytest

import static_dist as sd
from static_dist.retrieval import Retriever, evaluate
from static_dist.retrieval.evaluation import _metrics
from tests import reference
from tests.launch.models import toy, toy_logits

VOCAB = 12
BEAM = 5
DISTINCT = np.unique(np.random.default_rng(0).integers(0, VOCAB, (70, 3)), axis=0)
IDS = np.concatenate([DISTINCT, DISTINCT[::3], DISTINCT[::9]])  # up to three items share an ID
ITEMS = [f"item-{row}" for row in range(len(IDS))]
INDEX = sd.build_index(IDS, VOCAB, item_ids=ITEMS, fields={"shelf": np.arange(len(IDS)) // 60})


def random_requests(count):
    rng = np.random.default_rng(1)
    return [
        {
            "prompt": [number, 1],
            "target": rng.choice([*ITEMS, "unknown"], rng.choice([1, 3, 80]), replace=False).tolist(),
            "exclude": rng.choice(ITEMS, 9).tolist(),
        }
        for number in range(count)
    ]


REQUESTS = random_requests(64)


@pytest.fixture(scope="module")
def retriever():
    return Retriever(INDEX, model=toy, beam_size=BEAM, batch_size=8)


@pytest.fixture(scope="module")
def report(retriever):
    return evaluate(retriever, REQUESTS, k=[BEAM, 1, 3], explain=True)


def flat(answer):
    return [item for result in answer["results"] for item in result["items"]]


def searched(request, widths):
    """The reference search's [(ID, score)], and each ID's items, under the request's exclusions."""
    return _searched(tuple(request["prompt"]), tuple(request["exclude"]), tuple(np.broadcast_to(widths, 3)))


@functools.cache
def _searched(prompt, exclude, widths):
    rows = [row for row, item in enumerate(ITEMS) if item not in exclude]
    found = reference.beam_search(IDS[rows], toy_logits(VOCAB, prompt), widths)
    return found, reference.items_by_id(IDS[rows], [ITEMS[row] for row in rows])


def true_top(request, k):
    found, items = searched(request, len(IDS))
    return [item for one_id, _ in found for item in items[one_id]][:k]


@pytest.mark.parametrize("k", [1, 3, BEAM])
def test_the_metrics_are_pytrec_evals(report, k):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    relevant = {str(number): dict.fromkeys(request["target"], 1) for number, request in enumerate(REQUESTS)}
    run = {
        str(number): {item: -float(rank) for rank, item in enumerate(flat(answer)[:k])}
        for number, answer in enumerate(report["answers"])
    }
    judge = pytrec_eval.RelevanceEvaluator(relevant, {f"recall.{k}", f"ndcg_cut.{k}", "recip_rank"})
    judged = judge.evaluate(run)
    names = {f"recall@{k}": f"recall_{k}", f"ndcg@{k}": f"ndcg_cut_{k}", f"mrr@{k}": "recip_rank"}
    for ours, theirs in names.items():
        expected = [judged[str(number)][theirs] for number in range(len(REQUESTS))]
        assert [answer["metrics"][ours] for answer in report["answers"]] == pytest.approx(expected)
        assert report["metrics"][ours]["mean"] == pytest.approx(np.mean(expected)) != 0


def test_the_answers_are_those_of_retrieve(retriever, report):
    answers = retriever.retrieve(REQUESTS)
    assert [flat(answer) for answer in report["answers"]] == [flat(answer) for answer in answers]
    shown = {item for answer in answers for item in flat(answer)[:3]}
    assert report["coverage"]["coverage@3"] == len(shown) / len(ITEMS)
    assert json.loads(json.dumps(report, allow_nan=False)) == report


def test_search_error_is_measured_against_brute_force(retriever, report):
    best = [true_top(request, BEAM) for request in REQUESTS]
    found = [
        len(set(flat(answer)[:BEAM]) & set(top)) / BEAM
        for answer, top in zip(report["answers"], best, strict=True)
    ]
    recalls = [
        len(set(top) & set(r["target"])) / len(r["target"]) for r, top in zip(REQUESTS, best, strict=True)
    ]
    error = report["search_error"]
    assert error["unproved"] == 0
    assert error[f"found@{BEAM}"]["mean"] == pytest.approx(np.mean(found)) != 1
    assert error["true_top_metrics"][f"recall@{BEAM}"]["mean"] == pytest.approx(np.mean(recalls))

    exact = evaluate(retriever, [request | {"exact": True} for request in REQUESTS], k=[1, 3, BEAM])
    assert exact["metrics"] == error["true_top_metrics"]
    assert exact["search_error"][f"found@{BEAM}"]["mean"] == 1


def test_answers_that_the_widest_beam_does_not_prove_are_counted(retriever, report):
    narrow = evaluate(
        Retriever(INDEX, model=toy, beam_size=BEAM, exact=True, max_beam_size=BEAM), REQUESTS, k=BEAM
    )
    assert (
        narrow["search_error"]["unproved"]
        == sum(answer["certain"] < BEAM for answer in report["answers"])
        > 0
    )


def expected_miss(request, target):
    if target not in ITEMS:
        return {"target": target, "reason": "not in the index"}
    if target in request["exclude"]:
        return {"target": target, "reason": "ruled out"}
    one_id = tuple(IDS[ITEMS.index(target)])
    scores = dict(searched(request, len(IDS))[0])
    miss = {"target": target, "score": pytest.approx(scores[one_id], abs=1e-4)}
    last_of_the_best = tuple(IDS[ITEMS.index(true_top(request, BEAM)[-1])])
    if scores[one_id] >= scores[last_of_the_best]:
        for level in range(3):  # a beam that is unlimited from here on loses nothing more
            if one_id not in dict(searched(request, [BEAM] * (level + 1) + [len(IDS)] * (2 - level))[0]):
                return miss | {"reason": "dropped", "level": level}
    return miss | {"reason": "ranked low"}


def test_each_miss_has_its_reason(report):
    counts = collections.Counter()
    levels = collections.Counter()
    for request, answer in zip(REQUESTS, report["answers"], strict=True):
        missed = [target for target in request["target"] if target not in flat(answer)[:BEAM]]
        expected = [expected_miss(request, target) for target in missed]
        assert answer["misses"] == expected
        counts.update(miss["reason"] for miss in expected)
        levels.update(miss["level"] for miss in expected if "level" in miss)
    assert len(counts) == 4 and len(levels) > 1
    assert report["misses"] == {**counts, "dropped by level": [levels[n] for n in range(max(levels) + 1)]}


@pytest.mark.slow
def test_misses_under_candidates_and_rules(retriever):
    plain = {"prompt": [0, 1], "exclude": []}
    best = [item for item in true_top(plain, len(IDS)) if ITEMS.index(item) < 60]  # all of one shelf
    requests = [
        plain | {"candidates": best[:8], "target": [best[0], best[7], best[9], "unknown"]},
        plain | {"candidates": best[:8], "max_per": {"shelf": 1}, "target": best[1]},
        plain | {"where": "shelf = 1", "target": best[0]},
        plain | {"k": 1, "target": best[3]},
    ]
    answers = evaluate(retriever, requests, k=BEAM, explain=True)["answers"]
    assert [[miss["reason"] for miss in answer["misses"]] for answer in answers] == [
        ["ranked low", "ruled out", "not in the index"],
        ["ruled out"],
        ["ruled out"],
        ["ranked low"],
    ]


def test_items_that_share_an_id_and_items_with_two():
    results = [
        {"tokens": [0], "items": [1, 2, 3]},
        {"tokens": [0], "items": [1, 2, 3]},  # drawn twice
        {"tokens": [1], "items": [2, 4]},
    ]
    assert _metrics.answer_metrics(results, {"4"}, [2, 4]) == {
        **{"recall@2": 0, "ndcg@2": 0, "mrr@2": 0, "id_recall@2": 1},
        **{"recall@4": 1, "ndcg@4": pytest.approx(1 / np.log2(5)), "mrr@4": 1 / 4, "id_recall@4": 1},
    }


@pytest.mark.parametrize(
    ("hits", "count", "expected"), [(0, 20, (0, 0.1611)), (10, 100, (0.0552, 0.1744)), (7, 7, (0.6457, 1))]
)
def test_the_interval_of_hits_is_wilsons(hits, count, expected):
    """The expected values are SciPy's `binomtest(hits, count).proportion_ci(method="wilson")`."""
    found = _metrics.estimate([1] * hits + [0] * (count - hits))
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=1e-4)


def test_the_interval_of_fractions_holds_the_true_mean_95_times_in_100():
    values = np.array([0] * 26 + [1, 1 / 2, 1 / 3, 1 / 6])
    samples = np.random.default_rng(0).choice(values, (1000, 200))
    held = [found["low"] <= values.mean() <= found["high"] for found in map(_metrics.estimate, samples)]
    assert 0.93 < np.mean(held) < 0.97


@pytest.mark.parametrize(
    ("requests", "options", "message"),
    [
        ([], {"k": 1}, "no requests"),
        (REQUESTS[0], {"k": 1}, "a list of requests"),
        ([REQUESTS[0], {"prompt": [1]}], {"k": 1}, "request 1: .*needs a 'target'"),
        ([{"prompt": [1], "target": []}], {"k": 1}, "request 0: .*target"),
        (REQUESTS, {"k": 2000}, "a beam of 1024 gives too few results for k=2000"),
        (REQUESTS, {"k": 0}, "k must"),
        (REQUESTS, {"k": []}, "k must"),
        (REQUESTS, {"k": "5"}, "k must"),
    ],
)
def test_bad_input_is_named(retriever, requests, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(retriever, requests, **options)


@pytest.mark.parametrize("asked", ["explain", "search_error"])
@pytest.mark.parametrize(
    ("option", "name"), [("num_samples", "sampling"), ("length_penalty", "length_penalty")]
)
def test_what_needs_a_proof_is_refused_where_there_is_none(asked, option, name):
    with pytest.raises(ValueError, match=f"{asked} .*{name}"):
        evaluate(Retriever(INDEX, model=toy, **{option: 2}), REQUESTS, k=1, **{asked: True})


@pytest.mark.slow
def test_samples_are_measured_in_the_order_given():
    report = evaluate(Retriever(INDEX, model=toy, num_samples=4, batch_size=8), REQUESTS, k=1)
    firsts = [
        flat(answer)[0] in request["target"]
        for request, answer in zip(REQUESTS, report["answers"], strict=True)
    ]
    assert report["metrics"]["mrr@1"]["mean"] == np.mean(firsts) != 0
    assert "search_error" not in report
