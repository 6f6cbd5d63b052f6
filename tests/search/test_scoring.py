"""Scoring given IDs, against sums of log-probabilities in plain Python."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import static_dist as sd
from static_dist._search.scoring import _score
from tests import reference, support

IDS = support.catalog("uniform", length=3, vocab_size=5, count=30).tolist()
EVERY_ID = [list(row) for row in itertools.product(range(5), repeat=3)]
END = 4
VARYING = [[0], [0, 1], [0, 1, 2, 3], [1, 1, 3], [2], [3, 0, 0], [3, 0, 1, 1]]


def scored(model, constraint, rows, table=None, **options):
    """The same rows for every request."""
    table = jnp.asarray(model.table) if table is None else table
    ids = np.tile(np.asarray(rows), (len(model.paths), 1, 1))
    return sd.score(support.path_step, table, model.paths, constraint, table[model.paths], ids, **options)


def log_probs(logits_after, tokens):
    return [reference.log_softmax(logits_after(tokens[:at]))[token] for at, token in enumerate(tokens)]


def assert_scores(got, rows, expected):
    """`expected` lists (ID, score) for every allowed ID."""
    by_id = dict(expected)
    np.testing.assert_allclose(got, [by_id.get(tuple(row), -np.inf) for row in rows], 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("normalize", "shape"),
    [("allowed", None), pytest.param("level", (2, 4), marks=pytest.mark.slow), ("vocab", None)],
)
@pytest.mark.exact
def test_every_id_scores_as_in_a_plain_search(normalize, shape):
    model = support.PathModel(16, 2)
    options = {"offsets": [1, 6, 11], "normalize": normalize}
    step_many = None if normalize == "vocab" else support.path_step_many
    constraint = support.place(sd.build_index(IDS, 5), shape)
    result = scored(model, constraint, EVERY_ID, step_many=step_many, **options)
    assert result.model_calls == (1 if step_many else 2) and not result.saw_nan.any()
    for request in range(2):
        logits_after = model.logits_after(request)
        expected = reference.beam_search(IDS, logits_after, 125, vocab_size=5, **options)
        assert_scores(result.scores[request], EVERY_ID, expected)
        assert result.allowed[request].tolist() == [row in IDS for row in EVERY_ID]
        if normalize != "allowed":
            expected = reference.beam_search(EVERY_ID, logits_after, 125, vocab_size=5, **options)
        assert_scores(result.model_scores[request], EVERY_ID, expected)
        totals = np.nan_to_num(result.model_scores[request], neginf=0)
        np.testing.assert_allclose(result.token_log_probs[request].sum(-1), totals, 1e-5, 1e-5)


@pytest.mark.parametrize("normalize", ["allowed", *support.slow("level")])
def test_token_maps_and_gradients_with_ids_that_cannot_be_scored(normalize):
    model = support.PathModel(9, 1)
    token_map = np.array([[3, 0, 8, -1, 5], [-1, -1, 2, 7, 1], [4, 6, -1, 0, 2]])
    constraint = support.place(sd.build_index(IDS, 5), None)
    rows = [*EVERY_ID, [-1, -1, -1], [0, -1, 0], [0, 5, 0], [0, 2**32 + 2, 0]]

    def loss(table):
        result = scored(model, constraint, rows, table, token_map=token_map, normalize=normalize)
        return jnp.where(result.allowed, result.scores, 0).sum(), result

    def expected():
        return reference.mapped_search(IDS, model.logits_after(0), 125, token_map.tolist(), normalize)

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(jnp.asarray(model.table))
    assert_scores(result.scores[0], rows, expected())
    assert result.allowed.sum() == len(expected()) and (result.model_scores[0, -4:] == -np.inf).all()
    assert np.isfinite(gradient).all() and np.isfinite(result.token_log_probs).all()

    direction = np.random.default_rng(0).standard_normal(model.table.shape)
    table = model.table
    totals = []
    for distance in (1e-4, -1e-4):
        model.table = table + distance * direction
        totals.append(sum(score for _, score in expected()))
    np.testing.assert_allclose((np.asarray(gradient) * direction).sum(), (totals[0] - totals[1]) / 2e-4, 1e-3)


@pytest.mark.parametrize("most_logits", [1, *support.slow(2 * 2 * 10 * 5)])
def test_varying_lengths_with_either_padding(monkeypatch, most_logits):
    monkeypatch.setattr(_score, "MOST_LOGITS_A_CALL", most_logits)
    model = support.PathModel(5, 2)
    constraint = support.place(sd.build_index(VARYING, 5, end_token=END), None)
    rows = [row + [-1 if number % 2 else END] * (4 - len(row)) for number, row in enumerate(VARYING)]
    rows += [[0, END, 1, END], [1, 1, -1, -1], [-1] * 4]

    def step_many(*arguments):  # a new function, so that the program is compiled under this limit
        return support.path_step_many(*arguments)

    result = scored(model, constraint, rows, length_penalty=0.5, step_many=step_many)
    for request in range(2):
        expected = reference.varying_search(VARYING, END, model.logits_after(request), 9, 0.5)
        assert_scores(result.scores[request], [*VARYING, "a", "b", "c"], expected)
        unlisted = log_probs(model.logits_after(request), [1, 1, END])
        np.testing.assert_allclose(result.token_log_probs[request, 8], [*unlisted, 0, 0], 1e-5)
    tokens_a_call = 1 if most_logits == 1 else 2
    assert result.model_calls == 4 // tokens_a_call
    short = scored(model, constraint, [rows[1]] * 10, length_penalty=0.5, step_many=step_many)
    assert short.model_calls == 2 // tokens_a_call
    np.testing.assert_array_equal(short.scores[:, 0], result.scores[:, 1])


@pytest.mark.parametrize("explicit", [False, *support.slow(True)])
def test_sequences_under_no_constraint(explicit):
    model = support.PathModel(6, 2)
    rows = [[5, 0, 3], [2, -1, -1], [0, 0, -100], [-1, -1, -1], [1, -1, 1], [6, 0, 0]]
    first_logits = model.table[model.paths]
    if explicit:
        mesh = support.make_mesh(2, 4, types=(AxisType.Explicit,) * 2)
        first_logits = jax.device_put(first_logits, NamedSharding(mesh, PartitionSpec("data")))

    def step(table, cache, tokens, position):
        return (tokens[..., None] == np.arange(6)[None, None]).astype(np.float32), cache

    result = sd.score(step, None, (), None, first_logits, [rows, rows])
    assert result.allowed.tolist() == [[True] * 3 + [False] * 3] * 2
    for request in range(2):

        def logits_after(prefix, request=request):
            return np.eye(6)[prefix[-1]] if prefix else model.table[request]

        expected = [sum(log_probs(logits_after, row)) for row in ([5, 0, 3], [2], [0, 0])]
        np.testing.assert_allclose(np.asarray(result.scores)[request], expected + [-np.inf] * 3, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("types", [None, (AxisType.Explicit,) * 2])
def test_a_restricted_live_index_on_a_mesh(types):
    ids = [list(row) for row in sorted(set(map(tuple, IDS)))]
    mesh = support.make_mesh(2, 4, types=types)
    placed = sd.sharding.place(sd.build_index(ids[:-2], 5), mesh, copy_bytes=0, spare=4)
    constraint = placed.update(add=ids[-2:], remove=[0]).restrict(exclude=[[1, 2], None])
    first_logits = support.PathModel(5, 2).table[:2]

    def step(params, cache, tokens, position):
        return (tokens[..., None] == np.arange(5)[None, None]).astype(np.float32), cache

    rows = EVERY_ID[:124]
    result = sd.score(step, None, np.zeros(2), constraint, first_logits, [rows, rows], normalize="allowed")
    for request, remaining in enumerate([ids[3:], ids[1:]]):

        def logits_after(prefix, request=request):
            return np.eye(5)[prefix[-1]] if prefix else first_logits[request]

        expected = reference.beam_search(remaining, logits_after, 125, normalize="allowed")
        assert_scores(np.asarray(result.scores)[request], rows, expected)


@pytest.mark.slow
@pytest.mark.parametrize("length_penalty", [0, 1])
def test_prefix_scores_tell_which_ids_a_search_drops(length_penalty):
    model = support.PathModel(5, 8)
    constraint = support.place(sd.build_index(VARYING, 5, end_token=END), None)
    searched = model.search(constraint, beam_size=2, length_penalty=length_penalty)
    rows = [row + [-1] * (5 - len(row)) for row in VARYING]
    result = scored(model, constraint, rows, length_penalty=length_penalty)
    survives = (result.prefix_scores >= searched.cutoffs[:, None] - 1e-5).all(-1)
    for request in range(8):
        expected = reference.varying_search(VARYING, END, model.logits_after(request), 2, length_penalty)
        assert survives[request].tolist() == [tuple(row) in dict(expected) for row in VARYING]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ascending(sd.Constraint):
    length = 2
    vocab_size = 4
    end_token = None

    def start(self, batch_size, beams=1):
        return jnp.full((batch_size, beams), -1)

    def mask(self, state, *, position=None):
        return jnp.arange(4)[None, None] > state[..., None]

    def advance(self, state, tokens, *, position=None):
        return tokens


@pytest.mark.slow
def test_reasoning_before_a_users_constraint():
    model = support.PathModel(6, 1)
    constraint = sd.reason_first(Ascending(), delimiter=[4], budget=1, vocab_size=6, end_token=5)
    rows = [[2, 4, 0, 3], [4, 1, 2, 5], [4, 1, 2, -1], [4, 2, 1, 5], [2, 2, 4, 0], [4, 1, 5, 5]]
    result = scored(model, constraint, rows)
    expected = [sum(log_probs(model.logits_after(0), row)) for row in ([2, 4, 0, 3], [4, 1, 2], [4, 1, 2])]
    np.testing.assert_allclose(result.scores[0], expected + [-np.inf] * 3, 1e-5)
    searched = model.search(constraint, beam_size=6, token_log_probs=True)
    again = scored(model, constraint, searched.tokens[0])
    np.testing.assert_allclose(again.scores, searched.scores, 1e-6)
    np.testing.assert_allclose(again.token_log_probs, searched.token_log_probs, 1e-6)


def test_nan_is_reported():
    model = support.PathModel(16, 2)
    model.table[1] = np.nan
    result = scored(model, support.place(sd.build_index(IDS, 5), None), EVERY_ID, offsets=[1, 6, 11])
    assert result.saw_nan[1] and (result.scores[1] == -np.inf).all() and result.allowed[1].any()


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[0, 0, 0]], {}, r"ids must be integers \[batch=1"),
        ([[[0.0, 0, 0]]], {}, "ids must be integers"),
        ([[[0, 0]]], {}, "3 tokens each, not 2"),
        ([[[0, 0, 0], [0]]], {}, "pad the shorter"),
        ([[[0, 0, 0]]], {"normalize": "all"}, "normalize"),
        ([[[0, 0, 0]]], {"length_penalty": 1}, "length_penalty"),
        ([[[0, 0, 0]]], {"constraint": None, "offsets": 1}, "model's own tokens"),
    ],
)
def test_bad_arguments(ids, options, message):
    constraint = support.place(sd.build_index(IDS, 5), None)
    arguments = {"constraint": constraint, "first_logits": np.zeros((1, 5), np.float32), "ids": ids}
    with pytest.raises(ValueError, match=message):
        sd.score(support.path_step, None, (), **arguments | options)
