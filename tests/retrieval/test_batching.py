"""Grouping by length: few shapes, every request once, and the same batches after an interruption."""

import numpy as np
from hypothesis import given, strategies as st

from static_dist.retrieval._batching import WIDTHS, WINDOW_BATCHES, Batcher
from static_dist.retrieval._requests import ReadyRequest, Request


def ready(lengths):
    return [ReadyRequest(Request(), np.ones(length, np.int32), n) for n, length in enumerate(lengths)]


def numbers(batches):
    return [[request.number for request in batch.requests] for batch in batches]


def test_short_prompts_are_not_padded_to_long_ones():
    batcher = Batcher(batch_size=2, row_multiple=1, max_width=150)
    batches = list(batcher.batches(ready([140, 3, 129, 16, 20])))
    assert numbers(batches) == [[4, 0], [1, 3], [2]]
    assert [(batch.rows, batch.width) for batch in batches] == [(2, 150), (2, 16), (2, 150)]


def test_a_few_requests_do_not_pay_for_a_whole_batch():
    batcher = Batcher(batch_size=20, row_multiple=3, max_width=64)
    assert [next(batcher.batches(ready([1] * count))).rows for count in (1, 4, 12, 13, 99)] == [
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
    batches = list(batcher.batches(requests))
    order = [number for group in numbers(batches) for number in group]
    assert sorted(order) == list(range(count))
    for batch in batches:
        assert batch.rows == batches[0].rows and batch.rows % row_multiple == 0 and batch.width in WIDTHS
        assert batch.prompts().sum(1).tolist() == batch.lengths().tolist()
    assert all(abs(number - place) < WINDOW_BATCHES * batches[0].rows for place, number in enumerate(order))
    assert numbers(batcher.batches(requests, start)) == [g for g in numbers(batches) if max(g) >= start]
