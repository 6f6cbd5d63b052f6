"""The devices' side of filters and boosts, given values for the edges that are worked out here, item by item."""

import numpy as np
import pytest

import static_dist as sd
from static_dist._rules import ChangedEdges, PreparedRules, RuleKinds, TrieValues
from tests import reference, support

BEAMS = 5


def edges_of(trie):
    """(slot, link to its row, rank, items below) for each edge."""
    below = {}
    positions = np.arange(trie.outline.num_items)
    for taken in trie.paths(positions):
        for item, *edge in zip(
            trie.item_ids(taken.queries), taken.slots, taken.parents, taken.ranks, strict=True
        ):
            below.setdefault(tuple(edge), []).append(item)
    return [(*edge, items) for edge, items in below.items()]


def rule_values(index, boosts, boosted=True):
    """Those that give each item its entry of `boosts`."""
    found = []
    for edited in index.contents.tries:
        outline = edited.trie.outline
        values = np.full(-(-outline.slots(range(outline.length)) // 32) * 32, -np.inf, np.float32)
        for slot, _, _, items in edges_of(edited.trie):
            values[slot] = boosts[items].max()
        bits = np.packbits(values > -np.inf, bitorder="little").view(np.uint32)
        found.append(
            TrieValues(
                key=values.tobytes(), items=None, edge_bits=bits, edge_boosts=values if boosted else None
            )
        )
    return tuple(found)


def boosted_rules(index, before, after):
    """Under the boosts `before`, which exclusions have lowered to those `after`."""
    edges = [edge for edited in index.contents.tries for edge in edges_of(edited.trie)]
    changed = [
        (row, rank, after[items].max())
        for _, row, rank, items in edges
        if after[items].max() < before[items].max()
    ]
    kinds = (np.uint64, np.int64, np.float32)
    lowered = ChangedEdges(*(np.array([edge[at] for edge in changed], kind) for at, kind in enumerate(kinds)))
    return PreparedRules(values=rule_values(index, before), lowered=lowered)


def boosted_search(ids, boosts, logits_after):
    ahead = {}
    for row, boost in zip(ids.tolist(), boosts.tolist(), strict=True):
        for depth in range(1, len(row) + 1):
            ahead[tuple(row[:depth])] = max(boost, ahead.get(tuple(row[:depth]), -np.inf))
    trie = reference.children(ids[boosts > -np.inf])
    beams = [((), 0.0)]
    for _ in range(ids.shape[1]):
        grown = []
        for prefix, score in beams:
            steps = reference.log_softmax(logits_after(prefix))
            grown += [((*prefix, code), score + steps[code]) for code in trie[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1] - ahead[beam[0]], beam[0]))[:BEAMS]
    return [(prefix, score + ahead[prefix]) for prefix, score in beams]


@pytest.mark.parametrize(
    "case", [(None, 0, 40), *support.slow((None, 60, 40), ((2, 4), 60, 300), ((1, 3), 0, 300))], ids=str
)
def test_boosts_steer_the_beams(case):
    mesh, added, vocab_size = case
    ids = support.catalog("skewed", 5, vocab_size, 900)
    index = sd.build_index(ids[: len(ids) - added], vocab_size)
    constraint = support.place(index, mesh, spare=added or None)
    if added:
        constraint = constraint.update(add=ids[-added:])
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = support.PathModel(vocab_size, 4, seed)
        boosts = rng.normal(0, 3, (4, len(ids))).astype(np.float32)
        boosts[rng.random(boosts.shape) < np.array([[0], [0.5], [0.99], [0]])] = -np.inf
        lowered = np.where(rng.random(boosts.shape) < 0.1, boosts - 4, boosts)
        boosts[3] = lowered[3] = 0
        rules = [boosted_rules(constraint.index, *each) for each in zip(boosts[:3], lowered[:3], strict=True)]
        restricted = constraint.restrict_prepared([*rules, PreparedRules()], RuleKinds(exclude=True))
        np.testing.assert_array_equal(restricted._boost(restricted.start(4))[:, 0], lowered.max(1))
        result = model.search(restricted, beam_size=BEAMS)
        for request in range(4):
            expected = boosted_search(ids, lowered[request], model.logits_after(request))
            support.assert_found(result, expected, request)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "added"), [(None, 0), ((2, 4), 3)])
def test_boosts_whether_or_not_a_beam_is_on_the_one_wide_row(mesh, added):
    ids = np.random.default_rng(0).integers(0, 6, (500, 4))
    ids[:200] = [[9, 9, 5 * number, 1] for number in range(200)]
    ids = np.unique(ids, axis=0)
    is_wide = ids[:, 0] == 9
    bids = np.random.default_rng(1).normal(0, 3, len(ids)).astype(np.float32)
    fields = {"bid": bids, "wide": is_wide}
    index = sd.build_index(
        ids[added:], 1024, item_ids=range(added, len(ids)), fields=slices(fields, added, None)
    )
    constraint = support.place(index, mesh, spare=added or None)
    if added:
        constraint = constraint.update(
            add=ids[:added], item_ids=range(added), fields=slices(fields, 0, added)
        )
    model = support.PathModel(1024, 2)
    for bonus in (-50, 3, 50):
        boost = f"bid + if(wide, {bonus}, 0)"
        restricted = constraint.restrict(
            boost=[boost] * 2, where=[None, "bid < 2"], exclude=[range(0, 400, 7), None]
        )
        assert any(phase.view._boost_shortcut(phase.levels) for phase in restricted._phases(range(2, 4)))
        result = model.search(restricted, beam_size=BEAMS)
        rows = np.arange(len(ids))
        for request, is_out in enumerate([(rows % 7 == 0) & (rows < 400), bids >= 2]):
            boosts = np.where(is_out, -np.inf, bids + bonus * is_wide)
            support.assert_found(result, boosted_search(ids, boosts, model.logits_after(request)), request)


def slices(fields, start, stop):
    return {name: values[start:stop] for name, values in fields.items()}


def test_a_held_constraint_outlives_its_slots():
    ids = np.arange(64)[:, None]
    constraint = support.place(sd.build_index(ids, 64), None, rule_bytes=80)
    assert (constraint.rule_capacity.filters, constraint.rule_capacity.boosts) == (3, 0)

    def only(item):
        return PreparedRules(
            values=rule_values(constraint.index, np.where(np.arange(64) == item, 0, -np.inf), boosted=False)
        )

    batches = [(0, 1, 1), (2, 3, 0), (0, 4, 5), (1, 2, 3), (3, 3, 9)]
    held = [constraint.restrict_prepared([only(item) for item in batch], RuleKinds()) for batch in batches]
    for batch, each in zip(batches, held, strict=True):
        assert np.nonzero(each.mask(each.start(3))[:, 0])[1].tolist() == list(batch)
    with pytest.raises(ValueError, match=r"4 different filters.*room for 3.*rule_bytes"):
        constraint.restrict_prepared([only(item) for item in range(4)], RuleKinds())
