"""What the search asks of a model: many tokens at once, and params that change."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import static_dist as sd
from tests import reference, support

slow = pytest.mark.slow


@pytest.mark.exact
@pytest.mark.parametrize(
    ("length", "vocab_size", "shape", "calls"),
    [(5, 40, None, 2), pytest.param(11, 2048, (2, 4), 3, marks=slow)],
)
def test_tails_take_one_call_for_up_to_six_tokens(length, vocab_size, shape, calls):
    ids, model = support.catalog("uniform", length, vocab_size, 30), support.PathModel(vocab_size + 2, 2)
    constraint = support.place(sd.build_index(ids, vocab_size), shape)
    offsets = [level % 3 for level in range(length)]
    result = model.search(constraint, beam_size=4, offsets=offsets, step_many=support.path_step_many)
    model.check(result, ids, 4, offsets=offsets)
    assert result.model_calls == calls


@slow
def test_many_tokens_with_varying_lengths_and_sampling():
    ids = [
        row[: 2 + number % 11] for number, row in enumerate(support.catalog("uniform", 12, 40, 22).tolist())
    ]
    model, constraint = support.PathModel(41, 2), support.place(sd.build_index(ids, 41, end_token=40), None)
    result = model.search(constraint, beam_size=20, length_penalty=1, step_many=support.path_step_many)
    support.assert_found(result, reference.varying_search(ids, 40, model.logits_after(0), 20, 1))
    one, many = (
        model.sample(constraint, key=0, num_samples=9, step_many=f) for f in (None, support.path_step_many)
    )
    assert many.model_calls < one.model_calls
    for field in ("tokens", "scores", "log_probs", "log_kept"):
        np.testing.assert_array_equal(getattr(one, field), getattr(many, field))


class Plain:
    def __init__(self, weights):
        self.layers = [{"weights": weights}]


@dataclasses.dataclass(slots=True)
class Unhashable:
    layers: list

    def __init__(self, weights):
        self.layers = [{"weights": weights}]


@pytest.mark.parametrize("holder", [pytest.param(Plain, marks=slow), Unhashable])
def test_weights_inside_an_object_are_never_stale(holder):
    constraint, traces = support.place(sd.build_index([[0, 0], [0, 1], [0, 2]]), None), []
    params = holder(np.array([1, 0, 0], np.float32))

    def step(params, cache, tokens, position):
        traces.append(1)
        return jnp.array(params.layers[0]["weights"])[None, None], cache

    def best():
        return sd.beam_search(step, params, (), constraint, jnp.zeros((1, 3)), beam_size=1).tokens[0, 0, 1]

    assert (best(), best(), len(traces)) == (0, 0, 1)
    params.layers[0]["weights"][1] = 2
    assert best() == 1
    params.layers[0]["weights"] = jnp.array([0.0, 0, 1])
    assert best() == 2


@pytest.mark.parametrize("impl", ["rbg", pytest.param("unsafe_rbg", marks=slow)])
def test_a_requests_draws_do_not_depend_on_its_batch_mates_keys(impl):
    model, constraint = support.PathModel(8, 2), support.place(sd.build_index(np.arange(8)[:, None]), None)
    one, other = (
        model.sample(
            constraint, key=jnp.stack([jax.random.key(n, impl=impl) for n in seeds]), num_samples=30
        ).tokens
        for seeds in ((0, 5), (1, 5))
    )
    assert (one[1] == other[1]).all() and (one[0] != other[0]).any()


def test_a_callers_loop_has_one_position_and_no_count_of_calls():
    constraint = support.place(sd.build_index([[0], [1]]), None)
    beams = sd.start_beams(constraint, 2)
    with pytest.raises(ValueError, match="position must be one integer"):
        sd.extend_beams(constraint, beams, jnp.zeros((2, 2)), jnp.zeros(2, int), beam_size=1)
    assert sd.finish_beams(constraint, beams).model_calls == -1
