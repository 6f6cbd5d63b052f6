"""An index's rules and boosts inside other constraints, and in scoring, sampling and masks for training."""

import dataclasses

import jax
import numpy as np
import pytest

import static_dist as sd
from tests import reference, support
from tests.constraint.test_own import NoRepeats

IDS = [
    tuple(row) for row in np.unique(support.catalog("uniform", 4, vocab_size=8, count=300), axis=0).tolist()
]
BIDS = np.random.default_rng(1).uniform(0, 6, len(IDS)).astype(np.float32)
BOOSTS = [
    dict(zip(IDS, BIDS.tolist(), strict=True)),
    {one: -bid for one, bid in zip(IDS, BIDS.tolist(), strict=True) if bid < 3},
]


@pytest.fixture(scope="module")
def placed():
    return support.place(sd.build_index(IDS, 8, fields={"bid": BIDS}), None)


@pytest.fixture(scope="module")
def boosted(placed):
    return placed.restrict(boost=["bid", "-bid"], where=[None, "bid < 3"])


def steered_search(boosts, logits_after, width, allows=lambda prefix: True):
    """[(ID, score)]: beams are ranked by log-probability plus the largest of `boosts` {ID: boost} below them."""
    children = reference.children(boosts)
    below = {}
    for one, boost in boosts.items():
        for depth in range(len(one) + 1):
            below[one[:depth]] = max(boost, below.get(one[:depth], -np.inf))
    beams = [((), 0.0)]
    while any(prefix not in boosts for prefix, _ in beams):
        grown = [beam for beam in beams if beam[0] in boosts]
        for prefix, score in beams:
            steps = reference.log_softmax(logits_after(prefix))
            grown += [
                ((*prefix, code), score + steps[code]) for code in children[prefix] if allows((*prefix, code))
            ]
        beams = sorted(grown, key=lambda beam: -(beam[1] + below[beam[0]]))[:width]
    return [(one, score + boosts[one]) for one, score in beams]


def has_no_repeats(prefix):
    return len(set(prefix)) == len(prefix)


@pytest.mark.slow
def test_an_intersection_is_steered_by_its_boosted_part(boosted):
    model = support.PathModel(8, 2)
    result = model.search(sd.intersect(NoRepeats(), boosted), beam_size=12)
    for request, boosts in enumerate(BOOSTS):
        logits_after = model.logits_after(request)
        support.assert_found(result, steered_search(boosts, logits_after, 12, has_no_repeats), request)
        best = [one for one, _ in steered_search(boosts, logits_after, len(IDS), has_no_repeats)]
        certain = int(result.certain[request])
        assert [one for one, _ in support.found(result, request)][:certain] == best[:certain]


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [False, True])
def test_a_boost_steers_the_answer_after_reasoning(mapped):
    # With many codes and few children, the deeper levels give short lists and not masks.
    index = sd.build_index(IDS, 300, fields={"bid": BIDS})
    answer = support.place(index, None).restrict(boost=["bid", "-bid"], where=[None, "bid < 3"])
    table = np.full((4, 300), -1)
    table[:, :8] = (
        np.random.default_rng(0).permuted(np.tile(np.arange(8), (4, 1)), axis=1) if mapped else range(8)
    )
    table[:, :8] += 2
    placing = {"token_map": table} if mapped else {"offsets": 2}
    constraint = sd.reason_first(answer, delimiter=[1], budget=1, vocab_size=302, end_token=0, **placing)
    model = support.PathModel(302, 2)
    model.table[:, 10:] = -np.inf
    result = model.search(constraint, beam_size=6)
    for request, of_answers in enumerate(BOOSTS):
        boosts = {
            (*thought, 1, *table[range(4), one].tolist()): boost
            for thought in [(), *((token,) for token in range(2, 10))]
            for one, boost in of_answers.items()
        }
        support.assert_found(result, steered_search(boosts, model.logits_after(request), 6), request)


def test_scores_include_the_boost(boosted):
    model = support.PathModel(8, 2)
    result = sd.score(support.path_step, model.table, model.paths, boosted, model.table[:2], [IDS, IDS])
    for request, boosts in enumerate(BOOSTS):
        expected = dict(steered_search(boosts, model.logits_after(request), len(IDS)))
        np.testing.assert_allclose(
            result.scores[request], [expected.get(one, -np.inf) for one in IDS], 1e-5, 1e-5
        )
        np.testing.assert_array_equal(result.boosts[request], [boosts.get(one, 0) for one in IDS])
        first = reference.log_softmax(model.logits_after(request)(()))
        best = {code: max(boost for one, boost in boosts.items() if one[0] == code) for code in range(8)}
        ranked_by = [first[one[0]] + best[one[0]] for one in IDS]
        np.testing.assert_allclose(result.prefix_scores[request, :, 0], ranked_by, 1e-5, 1e-5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wrapper(NoRepeats):
    inner: sd.Constraint


def test_boosts_are_refused_where_they_would_be_lost(boosted):
    model = support.PathModel(8, 2)
    after_reasoning = sd.reason_first(boosted, delimiter=[8], budget=1, vocab_size=10, end_token=9)
    for constraint in (boosted, sd.intersect(NoRepeats(), boosted), after_reasoning):
        with pytest.raises(ValueError, match=r"boost .* sampling"):
            model.sample(constraint, key=0)
    with pytest.raises(ValueError, match=r"only one .* boost"):
        sd.intersect(boosted, boosted)
    with pytest.raises(ValueError, match=r"Wrapper .* boost"):
        model.search(Wrapper(boosted), beam_size=2)


def test_sequence_masks_for_several_samples_of_each_request(placed):
    constraint = placed.restrict(exclude=[range(100), range(100, 250)])
    remaining = [IDS[100:], IDS[:100] + IDS[250:]]
    samples = [IDS[0], IDS[150], IDS[-1]]
    masks = np.asarray(constraint.sequence_masks([samples, samples]))
    assert masks.shape == (2, 3, 4, 8)
    for request, sample, position in np.ndindex(2, 3, 4):
        expected = reference.children(remaining[request])[samples[sample][:position]]
        assert set(np.flatnonzero(masks[request, sample, position])) == expected


@pytest.mark.slow
def test_samples_obey_their_rules(placed):
    constraint = placed.restrict(where=["bid < 1", None], allow=[None, range(50, 120)], prefix=[None, [2]])
    remaining = [
        [one for one, bid in zip(IDS, BIDS, strict=True) if bid < 1],
        [one for one in IDS[50:120] if one[0] == 2],
    ]
    model = support.PathModel(8, 2)
    result = model.sample(constraint, key=0, num_samples=30)
    for request in range(2):
        odds = reference.sampling_odds(remaining[request], model.logits_after(request))
        expected = [odds[tuple(row)][1] for row in result.tokens[request].tolist()]
        np.testing.assert_allclose(np.exp(result.log_probs[request]), expected, 1e-4)
