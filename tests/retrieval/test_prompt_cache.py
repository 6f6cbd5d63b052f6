"""The cache of prompts changes no answer, whatever is shared, evicted or read twice."""

import numpy as np
import pytest

import static_dist as sd
from static_dist._base import PageSlots, page_names
from static_dist.retrieval import Engine, EngineOptions, Retriever, ServingLimits, evaluate, run_requests
from tests import checkpoints, reference, support

IDS = np.unique(checkpoints.catalog()[:, :2], axis=0)
INDEX = sd.build_index(IDS, checkpoints.CODES, item_ids=[f"i{row}" for row in range(len(IDS))])
TOKENS = {"token_format": "<{letter}_{code}>"}
LONGEST = 200


def growing_prompts(count, seed):
    """Each continues a part of an earlier one, and they end on, beside and far from the edges of pages."""
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(3, 24, 150).tolist()]
    while len(prompts) < count:
        kept = prompts[rng.integers(len(prompts))][: rng.choice([0, 31, 32, 33, 64, 140, LONGEST])]
        more = rng.integers(3, 24, rng.choice([0, 0, 1, 5, 70]) if kept else 9).tolist()
        prompts.append((kept + more)[:LONGEST])
    return prompts


def scores(answer):
    return {tuple(result["tokens"]): result["score"] for result in answer["results"]}


def answers_of(engine, prompts, **options):
    ready = [engine.check({"prompt": prompt}, number) for number, prompt in enumerate(prompts)]
    return [outcome.answer for outcome in run_requests(engine, ready, **options)]


def test_a_prompt_loses_its_last_pages_first():
    first, second = (page_names(np.full(96, token), both_ways=False) for token in (1, 2))
    slots = PageSlots(4)
    assert slots.claim([first, first[:2]]) == set(first)
    assert slots.claim([second[:2]]) == set(second[:2])
    assert [name in slots for name in first] == [True, True, False]
    assert slots.claim([first]) == {first[2]}
    assert sorted(slots[name] for name in [*first, second[0]]) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "backend", "mesh"),
    [
        ("gemma3", "jax", None),
        ("qwen3", "jax", (1, 2, 2)),
        ("t5", "jax", None),
        ("llama", "torch", None),
        ("gemma3", "torch", None),
        ("t5", "torch", None),
    ],
)
def test_scores_are_those_of_transformers_under_eviction_and_another_index(tmp_path, kind, backend, mesh):
    pytest.importorskip("torch")
    folder = checkpoints.write(tmp_path, kind)
    config = mesh and support.make_mesh(*mesh, names=("data", "index", "model"))
    options = {"checkpoint": folder, "backend": backend, "config": config, "batch_size": 4, **TOKENS}
    limits = ServingLimits(max_prompt_tokens=LONGEST, spare=0)
    engine = Engine.load(INDEX, EngineOptions.of(limits, beam_size=len(IDS), prompt_cache_bytes=1, **options))
    prompts = growing_prompts(20, seed=0)
    answers = answers_of(engine, prompts[:10])
    answers += answers_of(engine.with_index(INDEX.update(remove=["i0"])), prompts[10:])
    model = checkpoints.load_torch(folder)
    outputs = checkpoints.token_map(folder)[np.arange(2), IDS]
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        logits = checkpoints.logits_after(model, prompt, outputs.tolist())
        expected = {
            tuple(codes): sum(reference.log_softmax(own[at])[token] for at, token in enumerate(tokens))
            for codes, tokens, own in list(zip(IDS.tolist(), outputs, logits, strict=True))[number >= 10 :]
        }
        assert scores(answer) == pytest.approx(expected, abs=1e-3), number
    counters = engine.model.prompt_cache.counters()
    assert counters.hits and counters.hits + counters.misses == sum(map(len, prompts))

    few = [[5] * 40, [6] * 40, [7] * 9]  # on a mesh, each must find the device that has its pages
    first = answers_of(engine, few)
    assert [*map(scores, answers_of(engine, few[::-1])[::-1])] == [
        pytest.approx(scores(each), abs=1e-4) for each in first
    ]
    assert engine.model.prompt_cache.counters().misses == counters.misses + 89


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_with_numpy(tmp_path_factory.mktemp("llama"), max_position_embeddings=256)


@pytest.mark.parametrize(
    "backend", ["jax", pytest.param("torch", marks=[pytest.mark.torch, pytest.mark.slow])]
)
def test_only_new_pages_are_read_and_a_resumed_run_rounds_the_same(folder, backend):
    if backend == "torch":
        pytest.importorskip("torch")
    engine = Retriever(INDEX, checkpoint=folder, backend=backend, beam_size=2, **TOKENS).engine
    cache = engine.model.prompt_cache
    (start,) = growing_prompts(1, seed=1)
    answers_of(engine, [start[:70], [*start[:64], 4, 4, 4]])
    assert (cache.counters().hits, cache.counters().misses) == (64, 73)
    answers_of(engine.with_index(INDEX), [start[:70], start[:100]])
    assert (cache.counters().hits, cache.counters().misses) == (64 + 70 + 64, 73 + 36)
    assert cache.counters().bytes == pytest.approx(6 * 32 * 2 * 2 * 24 * 4, rel=0.02)

    prompts = growing_prompts(12, seed=1)
    whole = answers_of(engine, prompts, repeatable=True)
    assert answers_of(engine, prompts, start=7, repeatable=True) == whole[7:]
    anew = engine.with_model(engine.options.model)
    assert anew.model.prompt_cache.counters().bytes == 0


@pytest.mark.slow
def test_no_prompt_is_read_twice_within_a_request_even_with_no_budget(folder):
    retriever = Retriever(
        INDEX, prompt_cache_bytes=0, checkpoint=folder, beam_size=2, max_beam_size=8, **TOKENS
    )
    prompts = [prompt[:100] for prompt in growing_prompts(12, seed=2)]
    report = evaluate(
        retriever, [{"prompt": prompt, "target": "i3"} for prompt in prompts], k=2, explain=True
    )
    counters = retriever.engine.model.prompt_cache.counters()
    assert sum(len(answer["misses"]) for answer in report["answers"]) > 5
    assert counters.hits > counters.misses == sum(map(len, prompts))
    retriever.retrieve([{"prompt": prompt, "exact": True} for prompt in prompts])
    assert retriever.engine.model.prompt_cache.counters().misses == 2 * counters.misses


@pytest.mark.slow
def test_a_request_keeps_its_own_rules_in_the_row_that_has_its_prompt(folder):
    options = {"checkpoint": folder, "beam_size": 4, "batch_size": 4, **TOKENS}
    moving = Retriever(INDEX, config=support.make_mesh(2, 1), **options)
    plain = Retriever(INDEX, prompt_cache_bytes=0, **options)
    rng = np.random.default_rng(0)
    prompts = [[token] * 40 for token in range(3, 7)]
    for _ in range(6):
        requests = [
            {
                "prompt": prompts[place],
                "allow": [f"i{row}" for row in rng.choice(len(IDS), 9)],
                "beam_size": int(rng.integers(1, 5)),
            }
            for place in rng.permutation(4)[: rng.integers(3, 5)]
        ]
        assert [*map(scores, moving.retrieve(requests))] == [
            pytest.approx(scores(answer), abs=1e-4) for answer in plain.retrieve(requests)
        ]
