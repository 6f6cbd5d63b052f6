"""IDs of varying length."""

import functools
import tracemalloc

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import static_dist as sd
from static_dist import sharding
from tests import reference, support


def lists(vocab_size, end_token, count=150, longest=14, seed=0):
    """Skewed, so that IDs start one another and repeat."""
    rng = np.random.default_rng(seed)
    codes = np.delete(np.arange(vocab_size), end_token)
    sizes = np.minimum(rng.geometric(0.25, count), longest)
    return [codes[rng.zipf(1.5, size) * 7 % len(codes)].tolist() for size in sizes]


@hypothesis.given(
    st.sampled_from([(2, 0), (9, 4), (300, 299), (50_257, 50_256), (70_000, 0)]),
    st.sampled_from([1, 3, 400]),
    st.sampled_from([1, 4, 70]),
    st.integers(0, 99),
)
def test_the_host_finds_every_id_and_no_other(coding, count, longest, seed):
    (vocab_size, end), ids = coding, lists(*coding, count, longest, seed)
    index, expected = sd.build_index(ids, vocab_size, end_token=end), reference.items_by_id(ids)
    assert (len(index), index.length) == (len(expected), max(map(len, ids)) + 1)
    for each in (index, index.compact()):
        for row in ids[:12]:
            for asked in (row, row[:-1], row + row[:1]):
                assert each.items([*asked, end]) == expected.get(tuple(asked), [])
    padded = [row + [end] * (index.length - len(row)) for row in ids]
    assert sd.build_index(np.array(padded), vocab_size, end_token=end).items_batch(padded) == [
        expected[tuple(row)] for row in ids
    ]


def test_memory_does_not_follow_the_longest_id():
    def peak(ids):
        tracemalloc.start()
        index = sd.build_index(ids, 50_257, end_token=0)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert index.items(ids[-1]) == [len(ids) - 1]
        return used, index.outline.device_bytes()

    ids = np.random.default_rng(0).integers(1, 50_257, (60_000, 3)).tolist()
    (short, held), (long, grown) = peak(ids), peak([*ids, [7] * 1000])
    assert long < short + 30e6 and grown < held + 2100  # padding would take 120 MB


@pytest.mark.parametrize(
    ("shape", "vocab_size", "end", "width", "penalty"),
    [
        pytest.param(None, 9, 4, 5, 0, marks=pytest.mark.slow),
        pytest.param((2, 4), 300, 0, 7, 1.0, marks=pytest.mark.exact),
        pytest.param((1, 3), 5000, 4999, 150, 0.5, marks=pytest.mark.slow),
    ],
)
def test_equals_a_plain_search(shape, vocab_size, end, width, penalty):
    ids, model = lists(vocab_size, end), support.PathModel(vocab_size, 2)
    constraint = support.place(sd.build_index(ids, vocab_size, end_token=end), shape)
    result = model.search(constraint, beam_size=width, length_penalty=penalty)
    for request in range(2):
        expected = reference.varying_search(ids, end, model.logits_after(request), width, penalty)
        support.assert_found(result, expected, request)
    if width >= len(ids):
        assert len(support.found(result)) == len(set(map(tuple, ids)))


@pytest.mark.parametrize("shape", [None, pytest.param((1, 8), marks=pytest.mark.slow)])
def test_a_finished_beam_keeps_its_score_and_the_loop_ends(shape):
    index = sd.build_index([[1, 2], [3, 4, 5, 6]], 8, end_token=7, max_length=40)
    model = support.PathModel(8, 1)
    model.table[:] = 0
    result = model.search(support.place(index, shape), beam_size=2)
    support.assert_found(result, [((1, 2), -3 * np.log(8)), ((3, 4, 5, 6), -5 * np.log(8))])
    assert result.model_calls == 4 and result.tokens[0, 0].tolist() == [1, 2] + [7] * 39
    assert index.items_batch(result.tokens) == [[[0], [1]]]


@pytest.mark.parametrize("shape", [None, (1, 8)])
@pytest.mark.slow
def test_one_id_starts_another(shape):
    with np.errstate(divide="ignore"):
        table = np.log(np.array([[0, 1], [0.3, 0.7], [1, 0]], np.float32))

    def step(table, cache, tokens, position):
        return jax.numpy.broadcast_to(table[position], (*tokens.shape, 2)), cache

    constraint = support.place(sd.build_index([[1], [1, 1]], end_token=0), shape)
    result = sd.beam_search(step, table, (), constraint, table[:1], beam_size=2)
    support.assert_found(result, [((1, 1), np.log(0.7)), ((1,), np.log(0.3))])


@pytest.mark.slow
def test_stopping_early_gives_the_same_ids():
    constraint, model = (
        support.place(sd.build_index(lists(300, 0), 300, end_token=0), (1, 2)),
        support.PathModel(300, 2),
    )
    full, early = (model.search(constraint, beam_size=40, stop_early=flag) for flag in (False, True))
    assert dict(support.found(early)).keys() == dict(support.found(full)).keys()
    assert early.model_calls < full.model_calls


@pytest.mark.slow
def test_rules_and_updates_apply(tmp_path):
    ids, model, fresh = lists(40, 3), support.PathModel(40, 2), np.arange(150) % 3 > 0
    added = [*lists(40, 3, 30, seed=1), ids[0] + [5], [6] * 20]
    index = sd.build_index(ids, 40, end_token=3, subsets={"fresh": fresh}, max_length=20)
    live = support.place(index, (2, 4), spare=40).update(add=added, remove=range(20, 60))
    result = model.search(
        live.restrict(subsets=["fresh", None], exclude=[range(10), range(140, 160)]), beam_size=60
    )
    kept = [n for n in range(150 + len(added)) if not 20 <= n < 60]
    allowed = [n for n in kept if 10 <= n < 150 and fresh[n]], [n for n in kept if not 140 <= n < 160]
    for request, items in enumerate(allowed):
        rest = [(ids + added)[n] for n in items]
        support.assert_found(
            result, reference.varying_search(rest, 3, model.logits_after(request), 60), request
        )
    live.index.save(tmp_path)
    compacted = sd.compact_index(tmp_path)
    assert (compacted.items([6] * 20), compacted.length, len(compacted)) == ([181], 21, len(live.index))


@pytest.mark.parametrize("shape", [None, pytest.param((2, 4), marks=pytest.mark.slow)])
@pytest.mark.parametrize("end", [None, 0])
def test_masks_of_whole_sequences(shape, end):
    ids = support.catalog("skewed").tolist() if end is None else lists(40, 0)
    constraint = support.place(sd.build_index(ids, 40, end_token=end), shape)
    padded = np.array([row + [0] * (constraint.length - len(row)) for row in ids])
    trie, targets = reference.children(padded), padded[:8].copy()
    targets[0, 1] = min(set(range(40)) - trie[(targets[0, 0],)])
    for row, masks in zip(targets.tolist(), np.asarray(constraint.sequence_masks(targets)), strict=True):
        assert [set(np.flatnonzero(mask)) for mask in masks] == [
            trie[tuple(row[:n])] for n in range(len(row))
        ]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1], []], {}, "row 1: an ID must have 1 to 1,023 tokens"),
        ([[1], [2] * 1024], {}, "row 1: an ID must have 1 to 1,023 tokens"),
        ([[1, 2], [1, 7, 2]], {}, "row 1: has tokens after the end token"),
        ([[1, 2], [3], [1, 8]], {}, "row 2: token 8 is outside"),
        ([[1, 2], [2.5]], {}, "row 1: token 2.5 is not an integer"),
        ([], {}, "no rows"),
        ([[1]], {"end_token": 8}, "end_token=8 is outside"),
        ([[1, 2]], {"max_length": 1}, "max_length must be"),
        ([[1, 2], [3]], {"end_token": None}, "need an end_token"),
    ],
)
def test_bad_ids(ids, options, message):
    with pytest.raises(ValueError, match=message):
        sd.build_index(ids, 8, **{"end_token": 7} | options)


def test_additions_that_do_not_fit():
    with pytest.raises(ValueError, match="row 1: has 3 tokens, and the index has room for 2"):
        sd.build_index([[1, 2]], 8, end_token=7).update(add=[[1], [1, 2, 3]])
    live = sharding.place(sd.build_index([[1]], 8, end_token=7, max_length=200), spare=6)
    with pytest.raises(ValueError, match="too long for spare=6"):
        live.update(add=[[n] * 200 for n in range(6)])


def test_the_model_needs_no_logits_for_codes_that_no_item_uses():
    ids = [[1, 2], [5], [1, 5, 4]]
    constraint = sharding.place(sd.build_index(ids, 40, end_token=3))
    model = support.PathModel(6, 1)
    search = functools.partial(model.search, beam_size=4)
    support.assert_found(search(constraint), reference.varying_search(ids, 3, model.logits_after(0), 4))
    with pytest.raises(ValueError, match="give a token_map"):  # there it cannot know which codes are in use
        jax.jit(search)(constraint)


def test_the_model_needs_logits_for_every_code_in_use():
    live = sharding.place(sd.build_index([[1, 2], [5]], 40, end_token=3), spare=1)
    with pytest.raises(ValueError, match="5 columns, too few"):
        support.PathModel(5, 1).search(live, beam_size=2)
    with pytest.raises(ValueError, match="6 columns, too few"):
        support.PathModel(6, 1).search(live.update(add=[[6]]), beam_size=2)
