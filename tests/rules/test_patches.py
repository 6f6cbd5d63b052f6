"""A cached rule that has been patched over updates is what a fresh evaluation gives, on the host and on the devices."""

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist._index.store import _layers
from static_dist._rules import Rule, RuleEvaluator, _patches, _values
from static_dist.sharding import _rule_tables
from tests import support
from tests.rules.shop import Shop, as_arguments, beam_search


@pytest.fixture
def whole_passes(monkeypatch):
    """The number of items in each pass over a range of them."""
    counts = []
    field_table = _values.field_table

    def counted(contents, number, names, candidates):
        if number == 0 and isinstance(candidates, range):
            counts.append(len(candidates))
        return field_table(contents, number, names, candidates)

    monkeypatch.setattr(_values, "field_table", counted)
    return counts


def as_lists(contents, values):
    found = []
    for edited, each in zip(contents.tries, values, strict=True):
        positions = np.arange(edited.trie.outline.num_items)
        slots = np.unique(np.concatenate([taken.slots for taken in edited.trie.paths(positions)]))
        arrays = (each.items.at(positions), each.at_edges(slots), _values.bits_at(each.edge_bits, slots))
        found.append([array.tolist() for array in arrays])
    return found


@pytest.mark.parametrize("seed", [0, *support.slow(1, 2, 3, 4, 5, 6, 7)])
def test_patched_values_equal_fresh_ones(seed, monkeypatch, whole_passes):
    monkeypatch.setattr(_layers, "_SMALL_BYTES", 0)
    shop = Shop(support.catalog("skewed", 4, 12, 150, seed), 12, seed)
    versions = [shop.build(300, dense_levels=seed % 3)]
    requests = [shop.request() | {"exclude": None} for _ in range(3)]
    requests.append({"where": "price = 7 AND brand = 'zed'", "boost": "price"})  # so few that they are listed
    branch = versions[0].update(set_fields={"price": dict.fromkeys(shop.names()[:40], 7)})
    for _ in range(4):
        versions.append(shop.changed(versions[-1]))
    versions.append(branch)
    evaluator = RuleEvaluator.of(versions[0].contents, None)
    seen = []
    for turn, number in enumerate([0, 1, 2, 4, 5, 3]):  # forwards, to a branch, and back
        contents = versions[number].contents
        evaluator = evaluator.replaced_by(contents)
        for request in requests:
            rule = Rule.checked(contents, **request)
            expected = as_lists(contents, RuleEvaluator.of(contents, None).values(rule))
            whole_passes.clear()
            seen.append((contents, evaluator.values(rule), expected))
            assert turn == 0 or not whole_passes
    for contents, values, expected in seen:  # later patches have left each as it was
        assert as_lists(contents, values) == expected


def numbered(count):
    ids = np.stack(np.divmod(np.arange(count), 64), 1)
    return ids, sd.build_index(ids, 64, fields={"price": np.arange(count) % 10, "stock": np.ones(count, int)})


def allowed(constraint, ids, **rule):
    return [row.item for rows in constraint.allowed_rows([constraint.prepare(**rule)], ids) for row in rows]


def test_a_part_is_patched_for_a_rule_that_is_new(whole_passes):
    ids, index = numbered(20)
    first = sharding.place(index, spare=0)
    assert allowed(first, ids, where="price < 1") == [0, 10]
    allowed(first, ids, where="stock > 0", boost="10 - price")
    whole_passes.clear()
    second = first.update(set_fields={"price": {0: 5, 3: 0, 4: -1}, "stock": {10: 0}})
    assert allowed(second, ids, where="price < 1 AND stock > 0") == [3, 4]
    prepared = second.prepare(where="price < 1", boost="10 - price")
    assert [row.boost for rows in second.allowed_rows([prepared], ids) for row in rows] == [10, 11, 10]
    assert not whole_passes


def test_a_value_that_breaks_a_rule_refuses_it_until_it_is_mended():
    ids, index = numbered(20)
    first = sharding.place(index, spare=0)
    assert len(allowed(first, ids, boost="price")) == 20
    broken = first.update(set_fields={"price": {3: 5000}})
    with pytest.raises(ValueError, match="boost is 5000 for the item 3"):
        broken.prepare(boost="price")
    assert len(allowed(broken, ids, boost="price", where="price < 100")) == 19
    assert len(allowed(broken.update(remove=[3]), ids, boost="price")) == 19
    assert len(allowed(broken.update(set_fields={"price": {3: 1}}), ids, boost="price")) == 20


def test_large_changes_are_evaluated_whole_and_versions_do_not_fill_the_cache(monkeypatch, whole_passes):
    monkeypatch.setattr(_patches, "_FEW_ITEMS", 4)
    monkeypatch.setattr("static_dist._rules._evaluator._MOST_KEYS_KEPT", 4)
    monkeypatch.setattr(_layers, "_SMALL_BYTES", 0)
    ids, index = numbered(20)
    constraint = first = sharding.place(index, spare=0)
    allowed(first, ids, where="price < 0")
    constraint = constraint.update(set_fields={"price": dict.fromkeys(range(15), -1)})
    assert allowed(constraint, ids, where="price < 0") == list(range(15)) and len(whole_passes) == 2
    for item in range(3):
        constraint = constraint.update(set_fields={"price": {item: 1}})
        assert allowed(constraint, ids, where="price < 0") == list(range(item + 1, 15))
    assert len(whole_passes) == 2 and constraint.rule_cache().entries <= 4  # two of the rule, two of its part
    assert allowed(first, ids, where="price < 0") == []


@pytest.mark.parametrize(
    ("mesh", "searches"), [(None, False), pytest.param((2, 4), True, marks=pytest.mark.slow)], ids=str
)
def test_the_devices_get_only_the_words_that_changed(mesh, searches, monkeypatch):
    monkeypatch.setattr(_rule_tables, "_MOST_PATCHED", 1)
    shop = Shop(support.catalog("skewed", 3, 12, 150), 12, seed=0)
    # A dense row has a header, whose slots hold any boost, since they are never read.
    constraint = support.place(shop.build(300, dense_levels=0), mesh, spare=100)
    requests = [
        {
            "where": "price < $most",
            "values": {"most": 20},
            "boost": "if(brand = 'acme', '-inf'::DOUBLE, len(tags) * 2)",
        },
        {"boost": "$weight * price", "values": {"weight": 0.25}},
    ]
    arguments = as_arguments(requests, without=["subset", "exclude", "allow", "prefix"])
    model = support.PathModel(12, 2)
    write = _rule_tables._write_in_place
    held = []
    for turn in range(5 if searches else 3):
        writes = []
        monkeypatch.setattr(
            _rule_tables, "_write_in_place", lambda *given, writes=writes: writes.append(1) or write(*given)
        )
        batch = constraint.restrict(**arguments)
        held.append((batch, [shop.remaining(request) for request in requests]))
        assert bool(writes) == (turn == 0) or turn > 2
        if turn < 3:
            fresh = support.place(constraint.index, mesh, spare=100).restrict(**arguments)
            assert all(map(np.array_equal, jax.tree.leaves(batch), jax.tree.leaves(fresh)))
        if turn < 2:
            prices = {name: float(shop.rng.integers(50)) for name in shop.some(shop.names(), 0.3)}
            gone = shop.some(shop.names(), 0.1)
            for item in shop.items:
                item.price = prices.get(item.name, item.price)
            shop.items = [item for item in shop.items if item.name not in gone]
            constraint = constraint.update(set_fields={"price": prices}).update(remove=gone)
        else:
            ids, described = shop._additions(10)
            constraint = shop.changed(constraint.update(add=ids, **described))
    for batch, remaining in held if searches else ():
        result = model.search(batch, beam_size=8)
        for request, left in enumerate(remaining):
            support.assert_found(result, beam_search(left, model.logits_after(request), 8), request)
