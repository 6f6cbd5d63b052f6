"""Model work that the constraint saves."""

import jax
import numpy as np
import pytest

import static_dist as sd
from tests import reference
from tests.support import PathModel, assert_found, catalog, found, path_step, place


def until_forced(ids, logits_after, width):
    """The reference's beams at the first depth where each has one ID below it, completed; and that depth."""
    distinct = sorted(reference.items_by_id(ids))
    for depth in range(1, len(distinct[0]) + 1):
        beams = reference.beam_search([one_id[:depth] for one_id in distinct], logits_after, width)
        below = [[one_id for one_id in distinct if one_id[:depth] == prefix] for prefix, _ in beams]
        if all(len(rest) == 1 for rest in below):
            return [(rest[0], score) for rest, (_, score) in zip(below, beams, strict=True)], depth


@pytest.mark.parametrize(
    ("kind", "length", "vocab_size", "dense_levels", "shape"),
    [
        ("skewed", 8, 40, 3, (2, 4)),
        ("uniform", 8, 2048, None, None),  # lone beams on one-child rows
        ("skewed", 24, 40, None, (1, 2)),  # pooled tails
        ("few", 3, 40, None, None),
        ("uniform", 1, 40, None, None),
    ],
)
@pytest.mark.slow
def test_the_same_set_scored_up_to_each_requests_own_step(kind, length, vocab_size, dense_levels, shape):
    ids, model = catalog(kind, length, vocab_size, 200), PathModel(vocab_size, batch=8)
    constraint = place(sd.build_index(ids, vocab_size, dense_levels=dense_levels), shape)
    result, depths = model.search(constraint, beam_size=4, stop_early=True), []
    for request in range(8):
        expected, depth = until_forced(ids, model.logits_after(request), 4)
        assert_found(result, expected, request)
        assert set(dict(found(result, request))) == set(
            dict(reference.beam_search(ids, model.logits_after(request), 4))
        )
        depths.append(depth)
    assert result.model_calls == max(depths) - 1
    assert kind != "skewed" or len(set(depths)) > 1, "the requests should stop at different steps"


@pytest.mark.parametrize(("stop_early", "steps"), [(False, 5), (True, 2)])
def test_steps_and_reorders_that_really_run(stop_early, steps):
    """The IDs part at token 2. The model never goes to the one that parts last."""
    ids = [[1, 1, 1, 0, 0, 0], [1, 1, 2, 0, 0, 0], [3, 3, 3, 3, 3, 0], [3, 3, 3, 3, 3, 1]]
    model, ran = PathModel(4, batch=1), []
    model.table[:, 3] = -np.inf

    def step(*arguments):
        jax.debug.callback(lambda _: ran.append("step"), arguments[2])
        return path_step(*arguments)

    def reorder(paths, parents):
        jax.debug.callback(lambda _: ran.append("reorder"), parents)
        return jax.numpy.take_along_axis(paths, parents, axis=1)

    arguments = model.table, model.paths[:, None], place(sd.build_index(ids), None), model.table[:1]
    result = sd.beam_search(step, *arguments, beam_size=2, reorder=reorder, stop_early=stop_early)
    jax.effects_barrier()
    assert ran.count("step") == result.model_calls == steps and ran.count("reorder") <= 3
    assert sorted(result.tokens[0].tolist()) == ids[:2]


@pytest.mark.slow
def test_a_forced_request_ignores_nan_from_steps_run_for_its_batch_mate():
    def step(table, cache, tokens, position):
        return table[tokens], cache

    table, first = np.zeros((4, 4), np.float32), np.float32([[9, 0, 0, 0], [0, 9, 0, 0]])
    table[0] = np.nan
    constraint = place(sd.build_index([[0, 2, 2], [1, 2, 2], [1, 2, 3]]), None)
    result = sd.beam_search(step, table, (), constraint, first, beam_size=1, stop_early=True)
    assert result.tokens[:, 0].tolist() == [[0, 2, 2], [1, 2, 2]] and not result.saw_nan.any()
