"""What removals and exclusions do to the edges, on IDs with few items and with very many."""

import tracemalloc

import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist._index import EDGE_SETS, SCOPE_SHIFT, Overlay
from static_dist._index.changes import _edits


@pytest.mark.parametrize("crowded", [0, 3, 512])
@pytest.mark.parametrize("subset_count", [0, 2, 31])
def test_edges_equal_those_of_a_rebuild(monkeypatch, crowded, subset_count):
    monkeypatch.setattr(_edits, "_CROWDED", crowded)
    monkeypatch.setattr(_edits, "_BLOCK", 7)
    rng = np.random.default_rng(subset_count)
    ids = rng.zipf(2.0, (80, 3)) % 3
    members = {f"s{number:02}": rng.random(80) < 0.15 for number in range(subset_count)}
    index = sd.build_index(ids, subsets=members, dense_levels=1)
    slots = np.arange(index.outline.slots(range(3)))
    header = slots < index.outline.coding.header_slots

    def rebuilt(gone):
        """The edges' words, from a build in which a first subset stands for being there at all."""
        there = ~np.isin(np.arange(80), gone)
        words = 0
        for bit, flags in enumerate([there, *members.values()]):
            trie = sd.build_index(ids, subsets={"only": flags & there}, dense_levels=1).contents.built.trie
            words = words | (trie.edge_entries(EDGE_SETS, slots).astype(np.uint32) >> 1) << bit
        return words[~header].tolist()

    order = rng.permutation(80)
    for start, stop in ((0, 10), (10, 40)):
        index = index.update(remove=order[start:stop])
    edited = index.contents.built
    assert edited.edge_sets(slots)[~header].tolist() == rebuilt(order[:40])

    excluded = [order[35:75], order[60:]]
    keys = [request << SCOPE_SHIFT | edited.trie.positions(each)[1] for request, each in enumerate(excluded)]
    items = Overlay().updated(np.concatenate(keys), np.zeros(60, np.uint32))
    edges, _ = edited.consequences(items, np.full(2, 2**32 - 1, np.uint32))
    for request, each in enumerate(excluded):
        words = edges.over(request << SCOPE_SHIFT | slots, edited.edge_sets(slots))
        assert words[~header].tolist() == rebuilt([*order[:40], *each])


@pytest.mark.parametrize("with_subset", [False, True])
def test_a_crowded_id_costs_no_memory_for_its_items(with_subset):
    count = 2_000_000
    subsets = {"last": np.arange(count) == count - 1} if with_subset else None
    index = sd.build_index(np.zeros((count, 2), np.uint8), 4, subsets=subsets)
    constraint = sharding.place(index)
    names = ["last" if with_subset else None] * 16
    constraint.restrict(subsets=names, exclude=[[0]] * 16)
    tracemalloc.start()
    batch = constraint.restrict(subsets=names, exclude=[[count - 1 - request] for request in range(16)])
    changed = index.update(remove=[count - 1], add=[[0, 0]])
    assert len(changed) == 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count // 4
    assert np.asarray(batch.mask(batch.start(16))).any(-1).ravel().tolist() == [not with_subset] + [True] * 15
