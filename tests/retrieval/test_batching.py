"""Grouping by length: few shapes, every request once, and the same batches after an interruption."""

import numpy as np
from hypothesis import given, strategies as st

from static_dist._rules import RuleKinds
from static_dist.retrieval import EngineOptions, ReadyRequest, Request, ServingLimits
from static_dist.retrieval._batching import WIDTHS, WINDOW_BATCHES, Batcher, compiled_beams


def ready(lengths):
    return [ReadyRequest(Request(), np.ones(length, np.int32), n) for n, length in enumerate(lengths)]


def batches_of(batcher, requests, start=0):
    batcher = batcher.for_count(len(requests))
    return [
        batch for window in batcher.windows(requests, start) for batch in batcher.batches(window, RuleKinds())
    ]


def numbers(batches):
    return [[request.number for request in batch.requests] for batch in batches]


def test_short_prompts_are_not_padded_to_long_ones():
    batcher = Batcher(batch_size=2, row_multiple=1, max_width=150)
    batches = batches_of(batcher, ready([140, 3, 129, 16, 20]))
    assert numbers(batches) == [[4, 0], [1, 3], [2]]
    assert [(batch.rows, batch.width) for batch in batches] == [(2, 150), (2, 16), (2, 150)]


def test_a_few_requests_do_not_pay_for_a_whole_batch():
    batcher = Batcher(batch_size=20, row_multiple=3, max_width=64)
    assert [batches_of(batcher, ready([1] * count))[0].rows for count in (1, 4, 12, 13, 99)] == [
        3,
        6,
        12,
        21,
        21,
    ]


@given(st.integers(0, 200), st.integers(1, 5), st.integers(1, 3), st.integers(0, 200), st.integers(0, 99))
def test_any_requests(count, batch_size, row_multiple, start, seed):
    requests = ready(np.random.default_rng(seed).integers(0, 300, count))
    batcher = Batcher(batch_size=batch_size, row_multiple=row_multiple, max_width=8192)
    batches = batches_of(batcher, requests)
    order = [number for group in numbers(batches) for number in group]
    assert sorted(order) == list(range(count))
    for batch in batches:
        assert batch.rows == batches[0].rows and batch.rows % row_multiple == 0 and batch.width in WIDTHS
        assert batch.prompts().sum(1).tolist() == batch.lengths().tolist()
    assert all(abs(number - place) < WINDOW_BATCHES * batches[0].rows for place, number in enumerate(order))
    resumed = numbers(batches_of(batcher, requests, start))
    assert [g for g in resumed if max(g) >= start] == [g for g in numbers(batches) if max(g) >= start]


def test_wider_beams_are_few_and_get_fewer_rows():
    beams = compiled_beams(EngineOptions.of(model="untrained"), 2)
    assert beams == [(20, 20), (80, 80), (320, 320), (1024, 1024)]
    batcher = Batcher(batch_size=32, row_multiple=2, max_width=64, beams=beams)
    assert [batcher.rows(beam) for beam in beams] == [32, 8, 2, 2]


def test_a_server_of_long_outputs_has_narrower_beams():
    for exact, widths in ((False, [20, 64]), (True, [20, 80, 320, 1024])):
        beams = compiled_beams(EngineOptions.of(ServingLimits(), model="untrained", exact=exact), 128)
        assert [beam[0] for beam in beams] == widths
