"""What a server relies on: nothing compiles once warm, any requests share a batch, and the index can change."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist.retrieval import Engine, EngineOptions, ReadyRequest, ServedEngine, ServingLimits
from tests.launch.models import toy
from tests.retrieval.shop import VOCAB_SIZE, Item, Shop, comparable

LIMITS = ServingLimits(max_prompt_tokens=16, max_exclude=64, spare=8)


def load(index, limits=LIMITS, **options):
    return ServedEngine(Engine.load(index, EngineOptions.of(limits, model=toy, **options)))


def warm_up(served):
    """Returns how many programs that took, beside the first."""
    for batch in served.warm_up_batches():
        served.dispatch(batch)
    cold = served.cold_programs()
    for program in cold:
        served.compile(program)
        served.start_using(program)
    return len(cold)


@contextlib.contextmanager
def compiling_nothing():
    compiled = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def serve(served, requests):
    """As a server would, with each batch passed through bytes as it is to another process."""
    waiting = [served.engine.check(request, number) for number, request in enumerate(requests)]
    answers = {}
    while waiting:
        batch = served.take(waiting)
        waiting = [ready for ready in waiting if ready not in batch.requests]
        running = served.dispatch(served.unpack(served.pack(batch)))
        for ready, found in zip(batch.requests, served.engine.collect(running), strict=True):
            if isinstance(found, ReadyRequest):
                waiting.insert(0, found)
            else:
                answers[ready.number] = found.answer
    return [answers[number] for number in range(len(requests))]


def check(served, shop, seed):
    requests = [*shop.requests(15, seed), {"prompt": [2], "candidates": shop.names[::9]}]
    answers = serve(served, requests) + serve(served, [{"prompt": [1]}])
    for request, answer in zip([*requests, {"prompt": [1]}], answers, strict=True):
        assert comparable(answer)[: answer["certain"]] == shop.ranked(request)[: answer["certain"]], request
    assert sum(answer["certain"] for answer in answers) > 40


@pytest.mark.slow
def test_nothing_compiles_once_warm_even_after_an_update():
    shop = Shop()
    options = {"beam_size": 8, "exact": True, "max_beam_size": 40, "batch_size": 2}
    served = load(shop.index, **options)
    assert warm_up(served) == 5

    changed = Shop()
    added = Item("added", (9, 9, 9), price=1.0, brand=None, tags=["a"], subsets=frozenset())
    changed.items = [dataclasses.replace(changed.items[20], price=3.0), *changed.items[21:], added]
    index = shop.index.update(
        remove=shop.names[:20],
        add=[added.codes],
        item_ids=["added"],
        fields={"price": [1.0], "brand": [None], "tags": [["a"]]},
        set_fields={"price": {"item-20": 3.0}},
    )
    with compiling_nothing():
        updated = served.with_index(index)
        assert not updated.warm_up_batches() and not updated.cold_programs()
        check(updated, changed, seed=0)
        check(served, shop, seed=0)


@pytest.mark.slow
def test_an_index_that_outgrows_the_room_can_be_compiled_without_running():
    ids = np.random.default_rng(0).integers(0, VOCAB_SIZE, (900, 3))
    served = load(sd.build_index(ids[:9], VOCAB_SIZE), batch_size=1)
    larger = served.with_index(sd.build_index(ids, VOCAB_SIZE))
    (first,) = larger.warm_up_batches()
    larger.dispatch(first)
    wide = larger.engine.check({"prompt": [1], "k": 30})
    program = larger.awaited_program(wide)
    larger.compile(program)
    assert larger.awaited_program(wide) == program
    larger.start_using(program)
    with compiling_nothing():
        answers = serve(larger, [{"prompt": [1]}, {"prompt": [1], "k": 30}])
    assert [len(answer["results"]) for answer in answers] == [20, 30]
    assert served.warm_up_batches() and served.cold_programs(warm_in=larger) == [0, program]


def test_the_cheapest_warm_shape_is_taken_and_the_limits_are_kept():
    shop = Shop()
    served = load(shop.index, ServingLimits(max_exclude=2))
    requests = [{"prompt": [1]}, {"prompt": [1], "candidates": []}, {"prompt": [1] * 65, "subset": "new"}]
    waiting = [served.engine.check(request) for request in requests]
    served.start_using(0)
    assert [served.awaited_program(ready) is None for ready in waiting] == [True, False, True]
    batch = served.take(waiting)
    assert (batch.requests, batch.rows, batch.width) == ([waiting[0]], 1, 2048)
    for program in served.cold_programs():
        served.start_using(program)
    batch = served.take(waiting)
    assert (batch.requests, batch.rows, batch.width) == ([waiting[0], waiting[2]], 4, 128)
    assert served.take(waiting[:1]).rule_kinds != batch.rule_kinds
    with pytest.raises(ValueError, match=r"max_prompt_tokens is 2,?048"):
        served.engine.check({"prompt": [1] * 2049})
    with pytest.raises(ValueError, match=r"exclude.* at most 2 "):
        served.engine.check({"prompt": [1], "exclude": shop.names[:3]})
