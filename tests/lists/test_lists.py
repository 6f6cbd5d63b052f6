"""`list_of` against a plain Python beam search over every list that there is."""

import itertools

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist._index import _item_table
from tests.lists import catalogs
from tests.support import PathModel, found, path_step, place

SLOW = pytest.mark.slow
TOKEN_MAP = np.array([[9, 2, 7, 3, 8], [1, 3, 2, 8, 9], [7, 8, 9, 1, 2]])


def without(padding, tokens):
    return tuple(token for token in tokens if token != padding)


@SLOW
@pytest.mark.parametrize(
    ("shape", "varying", "several_ids", "separator", "placing", "device_bytes"),
    [
        ((2, 4), True, True, (6, 7), {"offsets": 1}, None),
        ((1, 1), True, True, (), {}, 1),
        ((1, 1), False, True, (6, 2), {"token_map": TOKEN_MAP}, None),
        ((1, 1), False, False, (), {"offsets": (0, 3, 5)}, None),
    ],
)
def test_lists_equal_a_plain_search_under_rules_and_changes(
    shape, varying, several_ids, separator, placing, device_bytes
):
    def token(level, code):
        if "token_map" in placing:
            return TOKEN_MAP[level, code]
        return code + np.broadcast_to(placing.get("offsets", 0), 3 + varying)[level]

    rng = np.random.default_rng(0)
    model = PathModel(10, 4)  # with the offsets (0, 3, 5), it lacks the token that pads
    versions = catalogs.changing(
        1, shape, varying=varying, several_ids=several_ids, device_bytes=device_bytes
    )
    lengths = set()
    search = None
    for placed, rows in versions:
        rules, allowed = catalogs.random_rules(rng, rows, 4)
        constraint = sd.list_of(placed.restrict(**rules), 3, separator=separator, **placing)
        search = search or model.compiled(constraint, beam_size=6)  # so no change may need another program
        result = search(model.table, model.paths, constraint)
        items = constraint.items(result.tokens)
        for request, own in enumerate(allowed):
            outputs = catalogs.spelled_lists(own, 3, varying=varying, separator=separator, token=token)
            expected = catalogs.beam_search(outputs, model.logits_after(request), 6, constraint.end_token)
            assert found(result, request) == [
                (without(constraint.end_token, tokens), pytest.approx(score, abs=1e-4))
                for tokens, score in expected
            ]
            lists = [[names for _, names in outputs[tokens]] for tokens, _ in expected]
            assert [list(map(set, each)) for each in items[request]] == lists + [[]] * (6 - len(lists))
            lengths.update(map(len, lists or [[]]))
    assert lengths >= {0, 1, 3}


def test_as_many_items_as_the_list_needs_give_their_orderings():
    ids = [[0, 1], [0, 2], [1, 1], [2, 0], [2, 2]]
    placed = place(sd.build_index(ids, fields={"price": [1, 9, 2, 3, 9]}), None)
    constraint = sd.list_of(placed.restrict(where=["price < 5"]), 3)
    result = PathModel(3, 1).search(constraint, beam_size=8)
    lists = [tuple(item for [item] in each) for each in constraint.items(result.tokens)[0] if each]
    assert sorted(lists) == sorted(itertools.permutations([0, 2, 3]))
    assert result.certain.tolist() == [6]


@SLOW
def test_every_sample_is_a_whole_list_and_scores_as_drawn():
    placed, rows = list(catalogs.changing(2, None, varying=True, several_ids=True))[3]
    rules, allowed = catalogs.random_rules(np.random.default_rng(1), rows, 4)
    constraint = sd.list_of(placed.restrict(**rules), 4, separator=[5])
    model = PathModel(6, 4)
    result = model.sample(constraint, key=0, num_samples=64, temperature=3.0)
    for request, own in enumerate(allowed):
        outputs = catalogs.spelled_lists(own, 4, varying=True, separator=(5,))
        drawn = [(*tokens, catalogs.END) for tokens, _ in found(result, request)]
        assert len(drawn) == (64 if own else 0) and set(drawn) <= set(outputs)
    arguments = path_step, model.table, model.paths, constraint, model.table[model.paths]
    np.testing.assert_allclose(sd.score(*arguments, result.tokens).scores, result.scores, 1e-5)


def test_what_a_list_refuses():
    placed = place(sd.build_index([[1, 2], [1, 2, 3, 1]], 5, end_token=0, fields={"bid": [1, 2]}), None)
    lists = sd.list_of(placed, 2, separator=[4])
    for call, message in [
        (lambda: sd.list_of(placed, 2, separator=[3]), "could be read in two ways"),
        (lambda: sd.list_of(placed, 2, separator=[4, 0]), "the separator must not hold"),
        (lambda: sd.list_of(placed, 2, end_token=3), "no code's token"),
        (lambda: lists.over(place(sd.build_index([[1]]), None)), "the same index"),
        (lambda: sd.list_of(placed, 0), "count"),
        (lambda: sd.list_of(placed.index, 2), "sharding.place"),
        (lambda: sd.list_of(placed.restrict(boost=["bid"]), 2), "a boost cannot go with"),
        (lambda: jax.jit(lambda placed: sd.list_of(placed, 2))(placed), "jax.jit"),
        (lambda: PathModel(5, 1).search(lists, beam_size=2, normalize="level"), "cannot go with a list"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("kind", [int, str])
def test_an_item_with_two_rows_is_found_across_blocks(monkeypatch, kind):
    monkeypatch.setattr(_item_table, "BLOCK_ROWS", 8)
    for repeated in [None, *range(0, 30, 3)]:
        items = [*range(30), 30 if repeated is None else repeated]
        index = sd.build_index(np.arange(31)[:, None], item_ids=list(map(kind, items)))
        assert index.contents.built.trie.repeats_items == (repeated is not None)
