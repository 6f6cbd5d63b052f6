"""Constraints that a user writes, alone and intersected, against plain Python searches."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import static_dist as sd
from static_dist import sharding
from tests import reference, support

slow = pytest.mark.slow
exec(re.search(r"```python\n(.*?)```", (support.ROOT / "docs/constraints.md").read_text(), re.S)[1])
NoRepeats = globals()["NoRepeats"]
IDS = support.catalog("uniform", length=4, vocab_size=8, count=60)
CHILDREN = reference.children(IDS)


def unused(prefix):
    return [code for code in range(8) if code not in prefix]


def unused_in_catalog(prefix):
    return [code for code in unused(prefix) if code in CHILDREN[prefix]]


def check(model, result, allows, width, length=4):
    for request in range(len(model.paths)):
        expected = reference.search_by_rule(allows, length, model.logits_after(request), width)
        support.assert_found(result, expected, request)


@pytest.mark.exact
@pytest.mark.parametrize("shape", [pytest.param((1, 1), marks=slow), (2, 4)])
def test_the_documented_constraint_alone_and_with_an_index(shape):
    model = support.PathModel(8, batch=8)
    check(model, model.search(sharding.place(NoRepeats(), support.make_mesh(*shape)), beam_size=5), unused, 5)
    both = sd.intersect(NoRepeats(), support.place(sd.build_index(IDS, 8), shape))
    result = model.search(both, beam_size=5)
    check(model, result, unused_in_catalog, 5)
    assert not result.valid.all(), "some beam should meet a dead end"


@slow
@pytest.mark.parametrize("options", [{"stop_early": True}, {"step_many": support.path_step_many}])
def test_a_dead_end_on_a_tail_is_no_result(options):
    ids = [[0, 1, 2, 2], [1, 2, 3, 4], [2, 3, 2, 4], [3, 4, 5, 6]]
    both = sd.intersect(support.place(sd.build_index(ids, 8), None), NoRepeats())
    result = support.PathModel(8, 1).search(both, beam_size=4, **options)
    assert sorted(one for one, _ in support.found(result)) == [(1, 2, 3, 4), (3, 4, 5, 6)]
    assert result.model_calls == (0 if "stop_early" in options else 2)


@slow
def test_explicit_axes():
    mesh = support.make_mesh(2, 4, types=(AxisType.Explicit,) * 2)
    model = support.PathModel(8, batch=8)
    step = jax.sharding.auto_axes(support.path_step, out_sharding=jax.P(("data", "index")))
    with jax.set_mesh(mesh):
        placed = sharding.place(NoRepeats(), mesh)
        result = sd.beam_search(step, model.table, model.paths, placed, model.table[:8], beam_size=5)
    check(model, jax.device_get(result), unused, 5)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rising(sd.Constraint):
    """Codes rise, and are at least their request's floor for the position. 0 ends. Its state is a dictionary."""

    floors: jax.Array  # [batch, length]
    length: int = 4
    vocab_size: int = 5
    end_token: int = 0

    def start(self, batch_size, beams=1):
        return {"last": jnp.zeros((batch_size, beams), jnp.int8), "none": ()}

    def mask(self, state, *, position=None):
        codes = jnp.arange(self.vocab_size, dtype=jnp.int8)[None, None]
        floor = jnp.asarray(self.floors, jnp.int8)[:, position, None, None]
        return (codes > state["last"][..., None]) & (codes >= floor) | (codes == 0) & (position > 0)

    def advance(self, state, tokens, *, position=None):
        return state | {"last": tokens.astype(jnp.int8)}


FLOORS = np.array([[1, 3, 1, 1], [2, 1, 4, 1]])


def rising(request):
    rows = (row for size in (1, 2, 3) for row in itertools.combinations(range(1, 5), size))
    return [list(row) for row in rows if (FLOORS[request, : len(row)] <= row).all()]


def test_varying_lengths_positions_and_arrays_for_each_request():
    model = support.PathModel(5, 2)
    result = model.search(Rising(FLOORS), beam_size=4)
    for request in range(2):
        expected = reference.varying_search(rising(request), 0, model.logits_after(request), 4)
        support.assert_found(result, expected, request)


@slow
def test_after_a_free_span_each_beam_has_its_own_position():
    model = support.PathModel(5, 2)
    result = model.search(sd.reason_first(Rising(FLOORS), delimiter=[4], budget=2), beam_size=40)
    spans = [[*free, 4] for size in range(3) for free in itertools.product((1, 2, 3), repeat=size)]
    for request in range(2):
        allowed = [span + row for span in spans for row in rising(request)]
        support.assert_found(
            result, reference.varying_search(allowed, 0, model.logits_after(request), 40), request
        )


@slow
def test_samples_follow_the_enumerated_odds():
    model = support.PathModel(8, 1)
    odds = reference.sampling_odds(list(itertools.permutations(range(8), 4)), model.logits_after(0))
    result = model.sample(NoRepeats(), key=0, num_samples=50)
    expected = [odds[tuple(row)][1] for row in result.tokens[0].tolist()]
    np.testing.assert_allclose(np.exp(result.log_probs[0]), expected, 1e-4)


def test_sequence_masks_allow_nothing_after_a_forbidden_code():
    masks = NoRepeats().sequence_masks([[3, 1, 1, 2]])
    assert [np.flatnonzero(row).tolist() for row in masks[0]] == [
        unused(()),
        unused((3,)),
        unused((3, 1)),
        [],
    ]


class Counting(sd.Constraint):
    """No pytree: any first code, and then each is `stride` more."""

    def __init__(self, stride):
        self.length, self.vocab_size, self.end_token, self.stride = 5, 8, None, stride

    def start(self, batch_size, beams=1):
        return jnp.full((batch_size, beams), -1)

    def mask(self, state, *, position=None):
        return jax.nn.one_hot((state + self.stride) % 8, 8, dtype=bool) | (state < 0)[..., None]

    def advance(self, state, tokens, *, position=None):
        return tokens

    def is_settled(self, state):
        return state >= 0


@slow
def test_a_plain_class_that_changes_and_knows_when_it_is_settled():
    model, counting = support.PathModel(8, 2), Counting(1)
    for counting.stride in (1, 3):
        result = model.search(counting, beam_size=3, step_many=support.path_step_many)
        model.check(result, (np.arange(8)[:, None] + counting.stride * np.arange(5)) % 8, 3)
        assert result.model_calls == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": 0}, "Broken.length must be"),
        ({"end_token": 8}, "Broken.end_token must be"),
        (
            {"start": lambda self, batch, beams: jnp.zeros(batch)},
            r"start must return arrays \[batch=1, beams=1",
        ),
        ({"mask": lambda self, state, position: state[..., 1:]}, r"mask must return bool\[1, 1, 8\]"),
        ({"advance": lambda self, state, tokens, position: tokens}, "advance must return a state like"),
    ],
)
def test_a_broken_constraint_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        type("Broken", (NoRepeats,), change)().sequence_masks([[1, 2]])


def test_constraints_that_cannot_be_intersected():
    index = sd.build_index(IDS, 8)
    with pytest.raises(ValueError, match="same vocab_size, not 8 and 5"):
        sd.intersect(NoRepeats(), Rising(FLOORS))
    with pytest.raises(ValueError, match="same length"):
        sd.intersect(NoRepeats(), Counting(1))
    with pytest.raises(ValueError, match="one mesh"):
        sd.intersect(support.place(index, (1, 2)), support.place(index, (2, 1)))
