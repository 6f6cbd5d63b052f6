"""What a search proves about its results, and what it reports beside them."""

import dataclasses

import jax
import numpy as np
import pytest

import static_dist as sd
from tests import reference
from tests.support import PathModel, found, place, slow

CODES = 12
END = 11
BATCH = 4


def random_rules(rng, count):
    subsets = [rng.choice([None, "half", "few"]) for _ in range(BATCH)]
    exclude = [rng.choice(count, rng.integers(0, 30), replace=False).tolist() for _ in range(BATCH)]
    return subsets, exclude


@pytest.mark.exact
@pytest.mark.parametrize(
    "case", [((1, 1), False), *slow(((2, 4), False), ((1, 1), True), ((2, 4), True))], ids=str
)
def test_certain_results_equal_brute_force(case):
    shape, varying = case
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, END, rng.integers(1, 4) if varying else 3).tolist() for _ in range(150)]
    members = {"half": rng.random(150) < 0.5, "few": np.arange(150) < 4}
    constraint = place(sd.build_index(ids, CODES, subsets=members, end_token=END if varying else None), shape)
    counts = []
    missed = 0
    for seed in range(12):
        model = PathModel(CODES, BATCH, seed)
        subsets, exclude = random_rules(rng, len(ids))
        result = model.search(constraint.restrict(subsets=subsets, exclude=exclude), beam_size=6)
        for request, (subset, excluded) in enumerate(zip(subsets, exclude, strict=True)):
            allowed = [
                one
                for item, one in enumerate(ids)
                if item not in excluded and (not subset or members[subset][item])
            ]
            logits = model.logits_after(request)
            if varying:
                best = reference.varying_search(allowed, END, logits, len(ids))
            else:
                best = reference.beam_search(allowed, logits, len(ids))
            best = [one for one, _ in best]
            got = [one for one, _ in found(result, request)]
            certain = int(result.certain[request])
            assert certain <= len(got) and got[:certain] == best[:certain]
            if len(best) < 6:
                assert certain == len(best)
            counts.append(certain)
            missed += got != best[:6]
    assert missed and min(counts) < 2 < max(counts)


def test_a_dropped_beam_can_hide_the_best():
    # After 0, which is likeliest, three codes are equally likely. After 1 or 2 the next is all but sure.
    table = np.log(np.array([[1, 1, 1], [98, 1, 1], [98, 1, 1]], np.float32))
    first = np.log(np.array([[0.4, 0.35, 0.25]], np.float32))
    constraint = place(sd.build_index([[0, 0], [1, 0], [2, 0]], 3), None)

    def search(beam_size):
        beams = sd.extend_beams(constraint, sd.start_beams(constraint, 1), first, 0, beam_size=beam_size)
        beams = sd.extend_beams(constraint, beams, table[np.asarray(beams.tokens)], 1, beam_size=beam_size)
        result = sd.finish_beams(constraint, beams)
        return result.tokens[0, 0].tolist(), int(result.certain[0])

    assert search(1) == ([0, 0], 0)
    assert search(3) == ([1, 0], 1)  # 0.343 is above the 0.25 of the worst first code, and 0.245 is not


@pytest.mark.slow
def test_scores_that_can_rise_or_are_cut_short_prove_nothing():
    ids = [[1], [1, 2], [3, 4, 5], [3, 6], [7, 7, 7]]
    constraint = place(sd.build_index(ids, CODES, end_token=END), None)
    model = PathModel(CODES, 1)
    assert model.search(constraint, beam_size=3, length_penalty=1).certain.tolist() == [0]
    assert model.search(constraint, beam_size=6, length_penalty=1).certain.tolist() == [5]
    assert model.search(constraint, beam_size=6, stop_early=True).certain.tolist() == [0]


@pytest.mark.parametrize("shape", [None, *slow((2, 4))], ids=str)
def test_each_tokens_log_probability(shape):
    ids = [[1], [1, 2], [3, 4, 5], [3, 6], [7, 7, 7]]
    model = PathModel(CODES, 2)
    constraint = place(sd.build_index(ids, CODES, end_token=END), shape)
    result = model.search(constraint, beam_size=6, token_log_probs=True)
    expected = np.zeros((2, 6, 4))
    for request in range(2):
        for slot, (one, _) in enumerate(found(result, request)):
            for place_in_id, token in enumerate([*one, END]):
                logits = model.logits_after(request)(one[:place_in_id])
                expected[request, slot, place_in_id] = reference.log_softmax(logits)[token]
    np.testing.assert_allclose(result.token_log_probs, expected, atol=1e-5)


def test_a_result_can_be_made_as_before_and_passes_through_jit():
    result = sd.SearchResult(*[np.zeros(1)] * 6)
    assert jax.jit(lambda same: same)(dataclasses.replace(result, certain=np.ones(1))).certain == 1
