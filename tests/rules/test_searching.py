"""Searches under every mix of rules, against a plain Python beam search over the items that remain."""

import jax
import numpy as np
import pytest

import static_dist as sd
from tests import reference
from tests.rules import shop as plain
from tests.rules.shop import Shop, as_arguments
from tests.support import PathModel, assert_found, catalog, found, path_step, place

VOCAB_SIZE = 40
END = VOCAB_SIZE - 1
BATCH = 6
BEAMS = 6


def make_shop(varying, seed):
    pool = catalog("skewed", 4, END, 250, seed).tolist()
    if varying:
        pool = [one_id[: 1 + number % 4] for number, one_id in enumerate(pool)]
    return Shop(pool, VOCAB_SIZE, seed, END if varying else None)


def without_end(results):
    return [(one_id[:-1] if one_id[-1] == END else one_id, score) for one_id, score in results]


def check_request(result, items, request, remaining, logits_after):
    expected = plain.beam_search(remaining, logits_after, BEAMS)
    assert_found(result, without_end(expected), request)
    certain = int(result.certain[request])
    brute_force = without_end(plain.beam_search(remaining, logits_after, None))
    assert [one_id for one_id, _ in found(result, request)[:certain]] == [
        one_id for one_id, _ in brute_force[:certain]
    ]
    assert items == [[name for name, _ in remaining[one_id]] for one_id, _ in expected] + [[]] * (
        BEAMS - len(expected)
    )
    boosts = [remaining[one_id][0][1] for one_id, _ in expected]
    assert result.boosts[request, : len(boosts)].tolist() == boosts
    return certain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "varying"),
    [
        pytest.param((1, 1), False, marks=pytest.mark.exact),
        ((1, 1), True),
        ((2, 4), False),
        ((2, 4), True),
        ((1, 3), False),
        ((1, 3), True),
    ],
)
def test_any_mix_of_rules_equals_a_search_of_what_remains(shape, varying):
    shop = make_shop(varying, seed=sum(shape))
    model = PathModel(VOCAB_SIZE, BATCH)
    constraint = place(shop.build(300), shape, spare=100, headroom=1)
    traces = []

    @jax.jit
    def search(constraint):
        traces.append(1)
        return sd.beam_search(
            path_step, model.table, model.paths, constraint, model.table[:BATCH], beam_size=BEAMS
        )

    certain = 0
    held = None
    for turn in range(8):
        requests = [shop.request() for _ in range(BATCH)]
        batch = constraint.restrict(**as_arguments(requests), max_exclude=512)
        result = jax.device_get(search(batch))
        held = held or (batch, result, batch.items(result.tokens))
        for number, items in enumerate(batch.items(result.tokens)):
            remaining = shop.remaining(requests[number])
            certain += check_request(result, items, number, remaining, model.logits_after(number))
        constraint = constraint.swap(constraint.index.compact()) if turn == 4 else shop.changed(constraint)
    assert certain > 0

    first_batch, first_result, first_items = held
    np.testing.assert_array_equal(search(first_batch).scores, first_result.scores)
    assert first_batch.items(first_result.tokens) == first_items
    assert len(traces) == 1


def test_a_filter_that_leaves_three_items_finds_them_and_one_that_leaves_none_finds_none():
    ids = np.unique(catalog("uniform", 4, VOCAB_SIZE, 2000), axis=0)
    constraint = place(sd.build_index(ids, VOCAB_SIZE, fields={"rank": np.arange(len(ids))}), None)
    batch = constraint.restrict(where=["rank IN (5, 700, 1900)", "rank < 0"])
    result = PathModel(VOCAB_SIZE, 2).search(batch, beam_size=3)
    three, none = batch.items(result.tokens)
    assert sorted(three) == [[5], [700], [1900]]
    assert none == [[], [], []]
    assert result.valid.sum(1).tolist() == [3, 0]


def test_a_boost_steers_by_the_best_item_that_the_request_has_left():
    """The model likes all codes equally, and one beam must choose its first code by what lies below."""
    fields = {"bid": [9, 1, 5, 3], "stock": [1, 1, 0, 1]}
    constraint = place(sd.build_index([[0, 0], [0, 1], [1, 0], [2, 0]], 4, fields=fields), None)
    batch = constraint.restrict(boost=["bid"] * 3, exclude=[None, [0], [0]], where=[None, None, "stock > 0"])
    model = PathModel(4, 3)
    model.table[:] = 0
    result = model.search(batch, beam_size=1)
    assert batch.items(result.tokens) == [[[0]], [[2]], [[3]]]
    assert result.boosts.tolist() == [[9], [5], [3]]


@pytest.mark.slow
def test_samples_are_drawn_from_what_remains():
    shop = make_shop(varying=True, seed=7)
    model = PathModel(VOCAB_SIZE, BATCH)
    constraint = place(shop.build(300), (1, 3), spare=100)
    sample = jax.jit(lambda batch, key: model.sample(batch, key=key, num_samples=64))
    for turn in range(5):
        constraint = shop.changed(constraint)
        requests = [shop.request(boosted=False) for _ in range(BATCH)]
        batch = constraint.restrict(**as_arguments(requests, without=["boost"]), max_exclude=512)
        result = jax.device_get(sample(batch, jax.random.key(turn)))
        for number, request in enumerate(requests):
            remaining = shop.remaining(request)
            assert result.valid[number].tolist() == [bool(remaining)] * 64
            odds = reference.sampling_odds(list(remaining), model.logits_after(number))
            for slot in range(64 if remaining else 0):
                one_id = tuple(result.tokens[number, slot, : result.lengths[number, slot] + 1].tolist())
                _, _, kept = odds[one_id]
                assert result.log_kept[number, slot] == pytest.approx(np.log(kept), abs=1e-4)


def test_sampling_refuses_a_boost():
    batch = place(sd.build_index([[1, 2]], 4), None).restrict(boost=["1"])
    with pytest.raises(ValueError, match="boost"):
        PathModel(4, 1).sample(batch, key=jax.random.key(0), num_samples=2)
