"""IDs from vectors in memory: what they are, and that none is changed or given twice."""

import collections
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import static_dist as sd
from tests.ids.shop import clustered, ids_by_item, plain_codes


@pytest.mark.parametrize(("count", "vocab_size"), [(1, 256), (20, 256), (400, 19)])
def test_an_id_is_the_nearest_centroids_and_a_count(count, vocab_size):
    vectors = clustered(count)
    levels = 3
    index = sd.build_index(vectors, vocab_size, levels=levels)
    assert (index.codebooks.shape, index.codebooks.dtype) == ((levels, vocab_size, 6), np.float32)
    assert len(index) == count and index.reading.spell(3, 7) == "<d_7>"
    seen = collections.Counter()
    for vector, one_id in zip(vectors, index.history_ids(range(count)), strict=True):
        prefix = plain_codes(vector, index.codebooks) if count > 1 else [0] * levels
        assert one_id == [*prefix, seen[*prefix]]
        seen[*prefix] += 1
    report = index.summary().id_report
    assert (report.new_items, report.collisions, report.moved) == (count, count - len(seen), 0)
    codes = np.array(index.history_ids(range(count)))[:, :-1]
    rests = vectors[:, None] - index.codebooks[np.arange(levels), codes].cumsum(1)
    np.testing.assert_allclose(report.errors, (rests**2).sum((0, 2)) / (vectors**2).sum(), atol=1e-5)


@pytest.mark.parametrize("offset", [0, 10_000])
def test_clusters_are_found_however_far_from_zero(offset):
    corners = 20 * np.array(list(itertools.product([0, 1], repeat=3)), np.float32)
    vectors = offset + corners.repeat(50, 0) + np.random.default_rng(0).standard_normal((400, 3))
    first = np.array(sd.build_index(vectors, 32, levels=2).history_ids(range(400)))[:, 0].reshape(8, 50)
    assert sum(len(set(codes)) for codes in first) == len(np.unique(first))  # no code spans two corners


def test_equal_vectors_fill_every_id_and_then_are_refused():
    index = sd.build_index(np.ones((120, 2)), 5, levels=2, item_ids=np.arange(120))
    assert len(index) == 120 and index.summary().id_report.moved == 115
    index = sd.build_index(np.ones((122, 2)), item_ids=np.arange(122), ids_from=index)
    index = index.update(add=np.zeros((3, 2)), item_ids=[200, 201, 202]).update(remove=[0]).compact()
    assert len(index) == 124
    with pytest.raises(ValueError, match="all 125 IDs have been given"):
        index.update(add=np.ones((1, 2)), item_ids=[300])


def test_a_full_prefix_spills_to_the_nearest_centroid():
    vectors = clustered(100)
    index = sd.build_index(vectors, 12, levels=3)
    *prefix, _ = index.ids_of(0)[0]
    ids = index.update(add=vectors[:1].repeat(12, 0)).history_ids(range(100, 112))
    distances = ((index.codebooks[2] - index.codebooks[2, prefix[2]]) ** 2).sum(1)
    assert ids[0][:3] == prefix and ids[-1][:3] == [*prefix[:2], distances.argsort()[1]]


STEPS = st.tuples(
    st.sampled_from(["add", "add", "remove", "compact", "rebuild"]), st.lists(st.integers(0, 39), max_size=12)
)


@settings(max_examples=15)
@given(st.lists(STEPS, max_size=8), st.booleans())
def test_no_id_is_changed_or_given_twice(steps, as_text):
    """Few kinds of vector and few codes, so that prefixes are shared and overflow."""
    rng = np.random.default_rng(0)
    kinds = clustered(3)
    name = (lambda number: f"i{number}") if as_text else int
    present = [name(number) for number in range(16)]
    index = sd.build_index(kinds[rng.integers(0, 3, 16)], 4, levels=2, item_ids=present)
    ever = ids_by_item(index, present)
    present = set(present)
    for step, numbers in steps:
        items = list(map(name, numbers))  # which may repeat
        vectors = kinds[rng.integers(0, 3, len(items))]
        if step == "add" and items:
            index = index.update(add=vectors, item_ids=items)
            present |= set(items)
        elif step == "remove":
            index = index.update(remove=present & set(items))
            present -= set(items)
        elif step == "compact" and present:
            index = index.compact()
        elif step == "rebuild" and items:
            index = sd.build_index(vectors, item_ids=items, ids_from=index)
            present = set(items)
        now = ids_by_item(index, present | set(ever))
        assert ever.items() <= now.items()
        ever = now
        assert len(set(map(tuple, ever.values()))) == len(ever)
        assert all(
            [*one_id[:-1], last] in ever.values() for one_id in ever.values() for last in range(one_id[-1])
        )
        assert all(set(index.items(one_id)) == {item} & present for item, one_id in ever.items())


def test_codebooks_outlast_saving_compacting_and_pickling(tmp_path):
    index = sd.build_index(clustered(50), levels=2, fields={"price": np.arange(50.0)})
    index.save(tmp_path)
    sd.update_index(tmp_path, add=clustered(2, seed=1), fields={"price": [1.0, 2.0]})
    later = pickle.loads(pickle.dumps(sd.compact_index(tmp_path)))
    np.testing.assert_array_equal(later.codebooks, index.codebooks)
    assert later.ids_of(51)[0][:2] == plain_codes(clustered(2, seed=1)[1], index.codebooks)
    assert sd.build_index([[1, 2]]).codebooks is None


def test_another_models_vectors_are_refused_once_an_item_is_new():
    vectors = clustered(201)
    index = sd.build_index(vectors[:200], levels=2, item_ids=range(200))
    kept = sd.build_index(-vectors[:200], item_ids=range(200), ids_from=index)
    assert ids_by_item(kept, range(200)) == ids_by_item(index, range(200))
    with pytest.raises(ValueError, match="another model's vectors"):
        sd.build_index(-vectors, item_ids=range(201), ids_from=index)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[1.0, 2.0], [1.0], [3.0, 4.0]], {}, "row 1: has a vector of 1 numbers, but the others have 2"),
        ([[1.0, 2.0], [1.0, np.nan]], {}, "row 1: entry 1 of the vector is missing or not a number"),
        ([[1.0, 2.0], [-np.inf, 0]], {}, "row 1: entry 0 of the vector is -inf"),
        ([[1, 2], [3, 4]], {}, "vectors of floats"),
        (["comb", " "], {}, "row 1: has no text"),
        ([], {}, "no rows"),
        ([[1.0]], {"levels": 0}, "levels must be"),
        ([[1.0]], {"levels": 26}, "levels must be"),
        ([[1.0]], {"vocab_size": 1}, "vocab_size must be"),
        ([[1.0]], {"end_token": 0}, "end_token is for a catalog that has IDs"),
        ([[1.0]], {"ids_from": sd.build_index([[1]])}, "made its own IDs"),
    ],
)
def test_bad_rows_and_options(rows, options, message):
    with pytest.raises(ValueError, match=message):
        sd.build_index(rows, **{"levels": 2} | options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[1, 2, 0]], "vectors of floats"), ([[1.0, 2.0]], "made from vectors of 3"), (["comb"], "which model")],
)
def test_bad_additions(rows, message):
    with pytest.raises(ValueError, match=message):
        sd.build_index(clustered(20, 3), levels=2).update(add=rows)
