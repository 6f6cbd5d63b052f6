"""An index of which the devices hold only the top gives what one that they hold whole does."""

import gc

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist._catalog import Chunk
from static_dist._index import Coding, Contents
from static_dist._index.build._builder import build_trie
from static_dist._rules import PreparedRules, RuleKinds
from static_dist._trie.host_tier import _registry
from tests import reference, support
from tests.trie.test_rule_slots import BEAMS, boosted_search, rule_values


def host_parts(constraint):
    return [("pool" if each.is_pool else each.levels.start) for each in constraint._built.on_host]


@pytest.mark.parametrize(
    "case",
    [
        (None, 1000, 5 * 2**32 - 300, [1]),
        *support.slow((None, 1, 0, [0, 1]), ((2, 4), 2000, 2**32 - 300, [2]), ((1, 3), 1, 0, [0, 1])),
    ],
    ids=str,
)
def test_search_equals_the_reference(case):
    mesh, device_bytes, origin, parts = case
    ids = support.catalog("skewed", 5)
    index = sd.Index(Contents.of(build_trie(Chunk.of(ids), Coding(40), 1, origin)))
    constraint = support.place(index, mesh, device_bytes=device_bytes)
    assert host_parts(constraint) == parts
    held = [leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(constraint._built.segments)]
    assert sum(held) <= device_bytes
    for seed in range(3):
        model = support.PathModel(40, 4, seed)
        model.check(model.search(constraint, beam_size=BEAMS), ids, BEAMS)


def test_masks_follow_subsets_updates_and_swaps_with_one_program():
    def catalog(seed):
        ids = support.catalog("skewed", 12, 300, count=300, seed=seed)  # so long that tails lie in the pool
        return ids, sd.build_index(ids, 300, subsets={"even": np.arange(300) % 2 == 0})

    traces = []

    @jax.jit
    def masks_along(constraint, tokens):
        traces.append(1)
        return constraint.sequence_masks(tokens)

    def check(constraint, ids, kept):
        masks = masks_along(constraint.restrict(subsets=["even", None] * 10), ids[:20])
        tries = [reference.children(ids[kept[kept % 2 == 0]]), reference.children(ids[kept])]
        for request, row in enumerate(ids[:20].tolist()):
            for level, mask in enumerate(np.asarray(masks[request])):
                assert set(np.flatnonzero(mask)) == tries[request % 2][tuple(row[:level])]

    ids, index = catalog(0)
    constraint = support.place(index, None, device_bytes=6000, spare=0, headroom=1)
    assert host_parts(constraint) == [1, "pool"]
    updated = constraint.update(remove=np.arange(0, 300, 3))
    other_ids, other = catalog(1)
    swapped = updated.swap(other)
    check(updated, ids, np.flatnonzero(np.arange(300) % 3))
    check(swapped, other_ids, np.arange(300))
    check(constraint, ids, np.arange(300))
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "added"), [(None, 60), ((2, 4), 0)], ids=str)
def test_filters_and_boosts(mesh, added):
    ids = support.catalog("skewed", 5, 40, 900)
    index = sd.build_index(ids[: len(ids) - added], 40)
    constraint = support.place(index, mesh, spare=added or None, device_bytes=1000)
    if added:
        constraint = constraint.update(add=ids[-added:])
    for seed in range(3):
        rng = np.random.default_rng(seed)
        model = support.PathModel(40, 2, seed)
        boosts = rng.normal(0, 3, (2, len(ids))).astype(np.float32)
        boosts[rng.random(boosts.shape) < np.array([[0.3], [0.98]])] = -np.inf
        rules = [PreparedRules(values=rule_values(constraint.index, each)) for each in boosts]
        result = model.search(constraint.restrict_prepared(rules, RuleKinds()), beam_size=BEAMS)
        for request in range(2):
            expected = boosted_search(ids, boosts[request], model.logits_after(request))
            support.assert_found(result, expected, request)


def test_placing_reads_only_the_top_and_a_damaged_block_is_found_when_it_is_read(tmp_path):
    ids = support.catalog("uniform", 4, 256, count=40_000)
    sd.build_index(ids, 256).save(tmp_path)
    (links,) = tmp_path.glob("*/links.bin")
    damaged = bytearray(links.read_bytes())
    damaged[-1] ^= 1
    links.write_bytes(damaged)
    index = sd.load_index(tmp_path)
    constraint = sharding.place(index, device_bytes="3kB")
    assert index.contents.built.trie.arrays["links"]._verified.sum() == 1
    in_order = ids[np.lexsort(ids.T[::-1])]
    with pytest.raises(Exception, match=r"links\.bin fails its checksum"):
        jax.block_until_ready(constraint.sequence_masks(in_order[-2000:]))


def test_the_host_lets_go_of_an_index_with_its_last_constraint():
    index = sd.build_index([[1, 2], [3, 4]])
    constraint = sharding.place(index, device_bytes=1)
    number = constraint._built.on_host[0].ticket.number
    copies = [jax.tree.map(np.asarray, constraint)]
    for is_kept in (True, False):
        constraint = constraint.swap(index)
        gc.collect()
        constraint.swap(index)
        assert (number in _registry._held) == is_kept
        copies.clear()


def test_plan_shows_the_split():
    plan = sharding.plan(1e9, "cpu-1", length=8, vocab_size=2048, device_bytes="100MB")
    assert plan.device_levels == 2
    assert 8 * 2048**2 < plan.device_bytes < 9 * 2048**2
    assert plan.device_bytes + plan.host_bytes == pytest.approx(plan.total_bytes, abs=10_000)
    whole = sharding.plan(1e6, "cpu-1", length=8, vocab_size=2048, device_bytes="100MB")
    assert (whole.device_levels, whole.host_bytes) == (None, 0)


@pytest.mark.slow
def test_restrict_gives_the_same_on_the_host():
    ids = support.catalog("skewed", 4, 40, 900)
    prices = np.random.default_rng(0).random(900)
    index = sd.build_index(ids, 40, fields={"price": prices}, subsets={"even": np.arange(900) % 2 == 0})
    constraint = sharding.place(index, spare=0, device_bytes=1).update(remove=np.arange(0, 900, 5))
    dearest = np.argsort(prices)[-100:]
    restricted = constraint.restrict(
        subsets=["even", None], where=[None, "price > 0.3"], boost=["9 * price"] * 2, exclude=[dearest] * 2
    )
    model = support.PathModel(40, 2)
    result = model.search(restricted, beam_size=BEAMS)
    rows = np.arange(900)
    remaining = (rows % 5 > 0) & ~np.isin(rows, dearest)
    for request, allowed in enumerate([rows % 2 == 0, prices > 0.3]):
        boosts = np.where(remaining & allowed, 9 * prices, -np.inf)
        support.assert_found(result, boosted_search(ids, boosts, model.logits_after(request)), request)


@pytest.mark.slow
def test_many_beams_on_eight_devices_read_the_host_without_a_deadlock():
    index = sd.build_index(support.catalog("uniform", 3, 64, count=20_000), 64)
    model = support.PathModel(64, 64)
    tiered = model.search(support.place(index, (1, 8), device_bytes=1), beam_size=1000)
    whole = model.search(support.place(index, None), beam_size=1000)
    np.testing.assert_array_equal(tiered.tokens, whole.tokens)
