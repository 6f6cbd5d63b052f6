"""The builder and the lookup on the host, against dictionaries."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given, strategies as st

import static_dist as sd
from tests import reference
from tests.support import catalogs


@given(catalogs(), st.data())
def test_an_index_holds_exactly_its_catalog(drawn, data):
    ids, vocab_size = drawn
    dense = data.draw(st.none() | st.integers(0, ids.shape[1] if vocab_size < 5000 else 1))
    index = sd.build_index(ids, vocab_size, dense_levels=dense)
    expected = reference.items_by_id(ids)
    assert (len(index), index.num_items, index.length) == (len(expected), *ids.shape)
    rng = np.random.default_rng(0)
    strayed = ids.copy()
    strayed[np.arange(len(ids)), rng.integers(0, ids.shape[1], len(ids))] += rng.integers(-2, 3, len(ids))
    asked = np.concatenate([ids, strayed])
    assert index.items_batch(asked) == [expected.get(tuple(row), []) for row in asked.tolist()]


def test_a_catalog_of_many_blocks():
    ids = (np.random.default_rng(0).zipf(1.2, (400_000, 6)) % 2048).astype(np.uint16)
    index = sd.build_index(ids)
    distinct, first, counts = np.unique(ids, return_index=True, return_counts=True, axis=0)
    assert len(index) == len(distinct)
    items = index.items_batch(distinct[::7])
    assert [found[0] for found in items] == first[::7].tolist()
    assert [len(found) for found in items] == counts[::7].tolist()


@pytest.mark.parametrize(
    "item_ids",
    [[2**32 + 7, -1, 0], [2**64 - 1, 2**63, 5], ["007", "", "née \0"], np.array(["a", "bb", "c"])],
)
def test_item_ids_come_back_unchanged(item_ids, tmp_path):
    sd.build_index([[4, 5], [1, 2], [4, 5]], item_ids=item_ids).save(tmp_path)
    first, second, third = list(item_ids)
    found = sd.load_index(tmp_path).items_batch([[[1, 2], [4, 5], [-1, -1]]])
    assert found == [[[second], [first, third], []]]


@pytest.mark.parametrize("dtype", [np.int8, np.uint64, np.float32, ">i4"])
def test_any_array_of_whole_numbers_will_do_and_is_left_alone(dtype):
    ids = np.asfortranarray(np.array([[4, 5, 6], [1, 2, 3]], dtype))
    assert sd.build_index(ids).items([1, 2, 3]) == [1]
    assert ids.tolist() == [[4, 5, 6], [1, 2, 3]]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1, 2], [1, 8]], {}, "row 1: token 8 is outside vocab_size=8"),
        ([[1, 2], [-1, 0]], {}, "row 1: token -1 is negative"),
        ([[1, 2], [1]], {}, "row 1: has 1 tokens, but row 0 has 2"),
        ([[1, 2], [2.5, 1]], {}, "row 1: token 2.5 is not an integer"),
        ([[1, 2], [np.nan, 1]], {}, "row 1: token nan is not an integer"),
        ([[1, 2], [1, "2"]], {}, "row 1: token '2' is not an integer"),
        ([[1, 2], [True, 1]], {}, "row 1: token True is not an integer"),
        ([[1, 2], None], {}, "row 1: expected a list of tokens"),
        ([[2**70]], {}, "row 0: token .* is too large"),
        ([], {}, "no rows"),
        (np.zeros((0, 3), int), {}, "no rows"),
        (np.zeros(3, int), {}, r"shape \[items, length\]"),
        (np.zeros((1, 1025), int), {}, "1 to 1,024 tokens"),
        ([[1]], {"vocab_size": 2**21 + 1}, "vocab_size must be an integer from 1 to 2,097,152"),
        ([[1]], {"dense_levels": 2}, "dense_levels must be an integer from 0 to 1"),
        ([[1]], {"item_ids": [1, 2]}, "one entry for each of 1 rows"),
        ([[1], [2]], {"item_ids": [1, "2"]}, "row 1: item id '2'"),
        ([[1], [2]], {"item_ids": [-1, 2**63]}, "do not fit 64 bits"),
    ],
)
def test_bad_catalogs(ids, options, message):
    with pytest.raises(ValueError, match=message):
        sd.build_index(ids, **{"vocab_size": 8} | options)


@given(catalogs(), st.booleans())
def test_the_codes_in_use_are_those_of_the_catalog(drawn, varying):
    ids, vocab_size = drawn
    if varying:
        sizes = np.random.default_rng(0).integers(1, ids.shape[1] + 1, (len(ids), 1))
        ids = np.where(np.arange(ids.shape[1] + 2) < sizes, np.pad(ids, ((0, 0), (0, 2))), vocab_size)
        index = sd.build_index(ids[:1], vocab_size + 1, end_token=vocab_size, max_length=ids.shape[1] - 1)
    else:
        index = sd.build_index(ids[:1], vocab_size)
    expected = np.zeros((index.length, index.vocab_size), bool)
    expected[np.arange(ids.shape[1]), ids] = True
    pending = index.update(add=ids)
    assert (pending.codes_in_use() == expected).all() and (pending.compact().codes_in_use() == expected).all()


def test_the_codes_in_use_stay_small_for_long_ids_over_a_large_vocabulary():
    index = sd.build_index([list(range(1, 1001))], 150_000, end_token=0)
    assert index.contents.codes_in_use.nbytes == 8 * 1001


def test_the_ids_of_an_item():
    index = sd.build_index([[3], [1, 2], [4], [3]], 8, end_token=0, item_ids=[7, 7, 8, 7])
    assert [index.ids_of(item) for item in (7, "7", 8, 9, "x", 2**70)] == [[[1, 2], [3]]] * 2 + [[[4]]] + [
        []
    ] * 3
    changed = index.update(remove=[8], add=[[5, 6], [2]], item_ids=[7, 2**63])
    assert changed.ids_of_batch(np.array([8, 7, 2**63], np.uint64)) == [[], [[5, 6]], [[2]]]
    assert sd.build_index([[1], [2]], item_ids=["5", "05"]).ids_of_batch([5, "05"]) == [[[1]], [[2]]]


def test_strings_build_as_their_codes_do():
    index = sd.build_index(["<a_1><b_2>", "<a_3><b_0>"], item_ids=["x", "y"], subsets={"s": [True, False]})
    assert index.items_batch([[1, 2], [3, 0]]) == [["x"], ["y"]] and index.subsets == ("s",)
    assert index.update(add=["<a_2><b_2>"], item_ids=["z"]).ids_of("z") == [[2, 2]]


def test_the_summary():
    index = sd.build_index(
        [[1, 2], [1, 2], [3, 4]], 8, item_ids=["a", "b", "c"], subsets={"s": [True, False, True]}
    )
    summary = index.update(remove=["c"], join={"s": ["b"]}, add=[[5, 6]], item_ids=["d"]).summary(verify=True)
    assert (summary.num_items, summary.num_ids, summary.item_id_type) == (3, 2, "strings")
    assert (summary.num_added, summary.num_removed, summary.num_moved) == (1, 1, 1)
    assert summary.subset_sizes == {"s": 2} and summary.examples == (("a", [1, 2]), ("b", [1, 2]))
    assert [(level.nodes, level.edges, level.tails) for level in summary.levels] == [(1, 2, 2), (0, 0, 0)]
    assert json.loads(json.dumps(dataclasses.asdict(summary)))["format_version"] == 3
