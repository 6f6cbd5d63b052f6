"""One rule: any mix of subsets, exclusions and updates gives the results of an index of the items that remain."""

import functools
import inspect

import jax
import numpy as np
import pytest
from hypothesis import given, settings

import static_dist as sd
from static_dist import sharding
from tests import reference
from tests.support import PathModel, assert_found, catalog, catalogs, found, make_mesh, path_step, place
from tests.trie.test_steps import check_walk, paths_through

BATCH, BEAMS = 4, 5


class Shop:
    """A catalog as a dictionary from item id to (ID, subsets), which changes at random."""

    def __init__(self, pool, subsets, naming, seed=0):
        self.rng, self.pool, self.naming = np.random.default_rng(seed), pool, naming
        self.subsets, self.items, self.made = [f"s{number:02}" for number in range(subsets)], {}, 0

    def some(self, share):
        return [item for item in self.items if self.rng.random() < share]

    def additions(self, count, replaced=()):
        fresh = [(self.naming or int)(number) for number in range(self.made, self.made + count)]
        self.made, item_ids = self.made + count, [*replaced, *fresh]
        ids = self.pool[self.rng.integers(0, len(self.pool), len(item_ids))]
        members = {name: self.rng.random(len(ids)) < 0.4 for name in self.subsets}
        for row, item in enumerate(item_ids):
            self.items.pop(item, None)
            self.items[item] = tuple(ids[row].tolist()), {name for name in members if members[name][row]}
        return ids, {"item_ids": item_ids if self.naming else None, "subsets": members}

    def changes(self):
        remove = self.some(self.rng.choice([0, 0.05, 0.5]))[1:]
        self.items = {item: value for item, value in self.items.items() if item not in remove}
        add, described = self.additions(self.rng.choice([0, 3, 40]), self.some(0.03) if self.naming else ())
        join, leave = ({name: self.some(0.1) for name in self.subsets[-2:]} for _ in range(2))
        for name in join:
            for item in join[name]:
                self.items[item][1].add(name)
            for item in leave[name]:
                self.items[item][1].discard(name)
        return {"add": add, **described, "remove": remove, "join": join, "leave": leave}

    def rules(self):
        subsets = [
            [None, *self.subsets[-2:]][self.rng.integers(1 + len(self.subsets[-2:]))] for _ in range(BATCH)
        ]
        return subsets, [self.some(share) for share in self.rng.permutation([0, 0.1, 0.7, 0.97])]

    def remaining(self, subset=None, exclude=()):
        kept = {
            i: one_id
            for i, (one_id, sets) in self.items.items()
            if i not in exclude and subset in (None, *sets)
        }
        return reference.items_by_id(kept.values(), kept)


def big(number):
    return 2**64 - 1 - number


@pytest.mark.parametrize(
    ("length", "vocab_size", "subsets", "naming", "shape", "stop_early"),
    [
        pytest.param(4, 40, 2, None, None, False, marks=pytest.mark.slow),
        (4, 40, 31, "item {}".format, (2, 4), False),
        pytest.param(3, 300, 0, big, (1, 3), False, marks=pytest.mark.slow),
        pytest.param(16, 40, 8, int, (1, 4), False, marks=pytest.mark.slow),  # pooled tails
        pytest.param(6, 40, 1, int, None, True, marks=pytest.mark.slow),
    ],
)
def test_the_state_machine(length, vocab_size, subsets, naming, shape, stop_early, tmp_path):
    shop, model = (
        Shop(catalog("skewed", length, vocab_size, 900), subsets, naming),
        PathModel(vocab_size, BATCH),
    )
    ids, described = shop.additions(400)
    constraint = place(sd.build_index(ids, vocab_size, **described), shape, spare=400, headroom=2)
    traces = []

    @jax.jit
    def search(constraint):
        traces.append(1)
        first = model.table[:BATCH]
        return sd.beam_search(
            path_step, model.table, model.paths, constraint, first, beam_size=BEAMS, stop_early=stop_early
        )

    for turn in range(14):
        constraint = constraint.update(**shop.changes())
        if turn % 5 == 2:
            constraint.index.save(tmp_path)
            constraint = constraint.swap(sd.compact_index(tmp_path) if turn == 7 else sd.load_index(tmp_path))
        elif turn == 10:
            constraint = constraint.swap(constraint.index.compact())
        assert (len(constraint.index), constraint.index.num_items) == (len(shop.remaining()), len(shop.items))
        names, exclude = shop.rules()
        batch = constraint.restrict(subsets=names, exclude=exclude, max_exclude=512)
        result = search(batch)
        for request, items in enumerate(batch.items(result.tokens)):
            remaining = shop.remaining(names[request], exclude[request])
            expected = (
                reference.beam_search(list(remaining), model.logits_after(request), BEAMS)
                if remaining
                else []
            )
            if stop_early:
                assert set(dict(found(result, request))) == set(dict(expected))
            else:
                assert_found(result, expected, request)
            assert items == [remaining.get(tuple(one_id), []) for one_id in result.tokens[request].tolist()]
    assert len(traces) == 1


@settings(max_examples=30)
@given(catalogs())
def test_changes_on_the_host_equal_a_rebuild(drawn):
    pool, vocab_size = drawn
    shop = Shop(pool, 3, str)
    ids, described = shop.additions(len(pool))
    index = sd.build_index(ids, vocab_size, **described).update(**shop.changes()).update(**shop.changes())
    remaining = shop.remaining()
    for each in (index, index.compact()):
        assert each.items_batch(pool) == [remaining.get(tuple(row), []) for row in pool.tolist()]
        assert len(each) == len(remaining)


@pytest.mark.slow
@pytest.mark.exact
def test_masks_and_advance_follow_the_rules():
    shop = Shop(catalog("skewed", 4, 70, 900), 2, int)
    ids, described = shop.additions(700)
    constraint = place(sd.build_index(ids, 70, **described), (1, 2), spare=100).update(**shop.changes())
    exclude = shop.some(0.3)
    batch = constraint.restrict(subsets=["s01"] * 2, exclude=[exclude] * 2)
    check_walk(batch, list(shop.remaining("s01", exclude)), paths_through(shop.pool, 70))


@pytest.mark.parametrize("shape", [None, pytest.param((1, 4), marks=pytest.mark.slow)])
def test_exclusion_leaves_no_dead_end(shape):
    model = PathModel(8, batch=2)
    model.table[:, 1] = 9
    constraint = place(sd.build_index([[1, 2, 3], [4, 5, 6], [4, 5, 6]], 8), shape)
    batch = constraint.restrict(exclude=[[0, 1, 99], None])
    result = model.search(batch, beam_size=1)
    assert result.tokens[:, 0].tolist() == [[4, 5, 6], [1, 2, 3]]
    assert batch.items(result.tokens) == [[[2]], [[0]]]


@pytest.mark.slow
def test_an_update_leaves_the_old_constraint_and_its_lookup_whole():
    model, old = PathModel(8, batch=1), place(sd.build_index([[1, 2], [3, 4]], 8), (1, 2), spare=2)
    running = model.search(old, beam_size=3)
    new = old.update(add=[[5, 6]], remove=[0])
    empty = new.update(remove=[1, 2])
    results = [(old, running), *((each, model.search(each, beam_size=3)) for each in (old, new, empty))]
    items = [sorted(item for ids in each.items(result.tokens)[0] for item in ids) for each, result in results]
    assert items == [[0, 1], [0, 1], [1, 2], []]
    assert empty.update(add=[[1, 1]]).index.compact().update(add=[[1, 1]]).items([1, 1]) == [3, 4]


@pytest.mark.slow
def test_unused_subsets_cost_a_search_nothing_and_few_bytes():
    ids, model = catalog("uniform", 4, 256, 50_000), PathModel(256, batch=2)
    plain, ruled = (
        sharding.place(sd.build_index(ids, subsets={f"s{n}": ids[:, 3] > n for n in range(count)}))
        for count in (0, 7)
    )
    gathers = [model.compiled(each, beam_size=4).as_text().count(" gather(") for each in (plain, ruled)]
    assert gathers[0] == gathers[1] > 0
    assert sum(x.nbytes for x in jax.tree.leaves(ruled)) - sum(
        x.nbytes for x in jax.tree.leaves(plain)
    ) < 2 * len(ids)


def test_a_spare_place_takes_the_documented_bytes():
    index = sd.build_index(catalog("uniform", 8, 2048), 2048)
    smaller, larger = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(sharding.place(index, spare=spare)))
        for spare in (10_000, 20_000)
    )
    assert (larger - smaller) / 10_000 == pytest.approx(8 + 6 * 10 + 16 + 7 / 8, abs=0.01)


def test_update_takes_the_keywords_of_the_index():
    placed, on_host = (inspect.signature(cls.update).parameters for cls in (sd.IndexConstraint, sd.Index))
    assert {name: each.default for name, each in placed.items()} == {
        name: each.default for name, each in on_host.items()
    }


def test_a_rebuilt_index_is_swapped_in_or_refused_with_the_cause():
    build = functools.partial(sd.build_index, vocab_size=200)
    today, tonight = catalog("uniform", 6, 200, 20_000), catalog("uniform", 6, 200, 23_000, seed=1)
    constraint = sharding.place(build(today), make_mesh(2, 4), copy_bytes=10_000, headroom=0.3)
    swapped = constraint.swap(build(tonight))
    assert jax.tree.structure(swapped) == jax.tree.structure(constraint)
    assert [*map(jax.typeof, jax.tree.leaves(swapped))] == [*map(jax.typeof, jax.tree.leaves(constraint))]
    check_walk(swapped, tonight, paths_through(tonight[:300], 200))
    tonight[:200, :3], tonight[:200, 3] = 0, np.arange(200)
    for index, message in [
        (build(catalog("uniform", 6, 200, 31_000)), r"levels \d to \d need [\d,]+ slots a device"),
        (build(tonight), "level 3 has .*wide rows"),
        (build(today[:, :5]), "length=5, but the constraint was placed for length=6"),
        (build(today, subsets={"a": today[:, 0] > 3}), "1 subsets, and there is room for 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            constraint.swap(index)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.update(add=[[1, 1]] * 3, item_ids=[7, 8, 9]), "3 additions would be pending.*spare=2"),
        (lambda c: c.update(add=[[1, 1]]), "added items need them too"),
        (lambda c: c.update(add=[[1, 8]], item_ids=[7]), "row 0: token 8 is outside vocab_size=8"),
        (lambda c: c.update(add=[[1]], item_ids=[7]), "has 1 tokens, but the index's IDs have 2"),
        (lambda c: c.update(remove=[5, 77]), "the item 77 is not in the index"),
        (lambda c: c.update(remove=["005"]), "item ids are integers, and '005' is not one"),
        (lambda c: c.update(join={"old": [5]}), "unknown subset 'old'; the index has new"),
        (lambda c: sharding.place(c.index).update(remove=[5]), "place the index with spare="),
        (lambda c: sharding.place(c.index, spare=2**22 + 1), "spare must be an integer from 0 to 4,194,304"),
        (lambda c: c.restrict(subsets="new"), "one entry for each request"),
        (lambda c: c.restrict(subsets=["new"], exclude=[[], []]), "one entry for each request"),
        (lambda c: c.restrict(exclude=[5, 6]), r"exclude\[0\] must be a list of item ids"),
        (lambda c: c.restrict(exclude=[range(10**9)]), "at most 8,192 items"),
        (lambda c: c.restrict(subsets=["new"]).start(3), "restricted for a batch of 1, not of 3"),
        (lambda c: c.restrict(subsets=["new"]).update(remove=[5]), "that this restricted one was made from"),
        (lambda c: jax.device_put(c).restrict(subsets=["new"]), "needs the index on the host"),
        (lambda c: sd.build_index([[1]], subsets={str(n): [True] for n in range(32)}), "at most 31 subsets"),
        (lambda c: sd.build_index([[1], [2]], subsets={"a": [0, 1]}), "one boolean for each of 2 rows"),
    ],
)
def test_bad_rules_and_updates(call, message):
    index = sd.build_index([[1, 2], [3, 4]], 8, item_ids=[5, 6], subsets={"new": [True, False]})
    with pytest.raises(ValueError, match=message):
        call(sharding.place(index, spare=2))
