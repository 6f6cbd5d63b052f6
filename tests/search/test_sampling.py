"""Sampling, against probabilities worked out by enumeration."""

import collections

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import static_dist as sd
from static_dist._search.sampling import _random
from static_dist.launch import _cli
from tests import reference, support

IDS = support.catalog("uniform", length=3, vocab_size=5, count=14).tolist()


def copies(batch, columns=6, seed=0):
    """A model whose requests are all alike."""
    model = support.PathModel(columns, batch, seed)
    model.paths[:] = 0
    return model


def distance(tokens, expected):
    counts = collections.Counter(map(tuple, np.asarray(tokens).reshape(-1, tokens.shape[-1]).tolist()))
    assert counts.keys() <= {one for one, chance in expected.items() if chance}
    return sum(abs(counts[one] / counts.total() - chance) for one, chance in expected.items()) / 2


@pytest.mark.parametrize("options", [*support.slow({}), {"temperature": 2.0, "top_k": 3, "top_p": 0.8}])
@pytest.mark.exact
def test_draws_and_their_reports_match_enumeration(options):
    model = copies(4)
    odds = reference.sampling_odds(IDS, model.logits_after(0), **options)
    result = model.sample(support.place(sd.build_index(IDS), None), key=0, num_samples=4000, **options)
    assert distance(result.tokens, {one: drawn for one, (_, drawn, _) in odds.items()}) < 0.02
    expected = np.array([odds[tuple(row)] for row in result.tokens[0].tolist()]).T
    np.testing.assert_allclose(
        np.exp([result.scores[0], result.log_probs[0], result.log_kept[0]]), expected, 1e-4
    )
    np.testing.assert_allclose(
        result.effective_size[0], expected[2].sum() ** 2 / (expected[2] ** 2).sum(), 1e-3
    )


def test_each_request_has_its_own_traced_temperature_and_top_p():
    model = copies(4)
    constraint = support.place(sd.build_index(IDS), None)

    @jax.jit
    def draw(temperature, top_p):
        options = {"temperature": temperature, "top_p": top_p, "token_log_probs": True}
        return model.sample(constraint, key=0, num_samples=50, **options)

    result = draw(np.float32([0.5, 3, 0, -1]), np.float32([1, 0.7, 0.9, 1]))
    logits_after = model.logits_after(0)
    for request, options in enumerate([{"temperature": 0.5}, {"temperature": 3, "top_p": 0.7}, {"top_k": 1}]):
        odds = reference.sampling_odds(IDS, logits_after, **options)
        rows = result.tokens[request].tolist()
        reported = np.exp([result.scores[request], result.log_probs[request], result.log_kept[request]])
        np.testing.assert_allclose(reported.T, [odds[tuple(row)] for row in rows], 1e-4)
        by_token = [
            [reference.log_softmax(logits_after(row[:at]))[row[at]] for at in range(3)] for row in rows
        ]
        np.testing.assert_allclose(result.token_log_probs[request], by_token, 1e-5, 1e-5)
    assert result.saw_nan.tolist() == [False, False, False, True] and not result.valid[3].any()
    assert result.certain.tolist() == [0] * 4


@pytest.mark.slow
@pytest.mark.parametrize("types", [None, (AxisType.Explicit,) * 2])
def test_new_numbers_compile_nothing_and_draw_as_arrays_do(types):
    mesh = support.make_mesh(2, 4, types=types)
    constraint = sd.sharding.place(sd.build_index(IDS), mesh)
    traces = []

    def step(params, cache, tokens, position):
        traces.append(position)
        return (tokens[..., None] == np.arange(5)[None, None]).astype(np.float32), cache

    def draw(**options):
        first_logits = np.zeros((2, 5), np.float32)
        return sd.sample(step, None, (), constraint, first_logits, key=3, num_samples=40, **options).tokens

    cold = np.asarray(draw(temperature=0.25, top_p=0.5))
    traced = len(traces)
    hot = np.asarray(draw(temperature=4, top_p=0.9))
    assert (cold != hot).any()
    np.testing.assert_array_equal(draw(temperature=[0.25, 4], top_p=[0.5, 0.9]), [cold[0], hot[1]])
    assert len(traces) == traced
    split = jax.device_put(np.float32([4, 4]), NamedSharding(mesh, PartitionSpec("data")))
    np.testing.assert_array_equal(jax.jit(draw)(temperature=split, top_p=0.9), hot)


def test_a_draw_is_that_of_jax_random():
    """Released programs drew with `randint`, and must keep their draws."""
    keys = np.uint32([[1, 2], [3, 4]])
    weights = np.random.default_rng(0).integers(0, 2**24, (2, 3, 50), np.int32)
    weights[1] //= 2**16
    picked = jax.jit(
        lambda: _random.pick(_random.random_words(keys, 3, 2, as_keys=False)[:, :, 1], weights)
    )()
    for request, slot in np.ndindex(2, 3):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(keys[request]), 1), slot)
        sums = weights[request, slot].cumsum()
        assert picked[request, slot] == (sums <= int(jax.random.randint(key, (), 0, int(sums[-1])))).sum()


@pytest.mark.slow
def test_resampling_corrects_the_bias_of_masking():
    model, ids = copies(400), [[0, 0], [0, 1], [1, 0], [1, 1], [1, 2], [1, 3]]
    model.table[:] = np.log([0.04, 0.04, 0.46, 0.44, 0.01, 0.01])
    model.table[0] = np.log([0.7, 0.2, 0.025, 0.025, 0.025, 0.025])
    odds = reference.sampling_odds(ids, model.logits_after(0))
    true = {one: chance / sum(each[0] for each in odds.values()) for one, (chance, _, _) in odds.items()}
    constraint = support.place(sd.build_index(ids), None)
    masked, corrected = (
        model.sample(constraint, key=1, num_samples=64, resample=flag) for flag in (False, True)
    )
    assert distance(masked.tokens, true) > 0.35
    assert distance(corrected.tokens, true) < 0.05


@pytest.mark.slow
def test_distinct_samples_are_drawn_without_replacement():
    model = copies(8000, seed=3)
    model.table /= 2
    drawn = {
        one: chance for one, (_, chance, _) in reference.sampling_odds(IDS, model.logits_after(0)).items()
    }
    tokens = model.sample(
        support.place(sd.build_index(IDS), None), key=0, num_samples=2, distinct=True
    ).tokens
    pairs = {a + b: drawn[a] * drawn[b] / (1 - drawn[a]) for a in drawn for b in drawn if a != b}
    assert distance(tokens.reshape(-1, 6), pairs) < 0.06


@pytest.mark.parametrize("shape", [None, (1, 8)])
@pytest.mark.slow
def test_one_likely_id_does_not_repeat(shape):
    model = copies(64, 8)
    model.table[:] = [6, 0, 0, 0, 0, 0, 0, 0]
    constraint = support.place(sd.build_index([[n, 1, 2] for n in range(5)]), shape)
    result = model.sample(constraint, key=5, num_samples=6, distinct=True)
    for request in range(64):
        assert sorted(one for one, _ in support.found(result, request)) == [(n, 1, 2) for n in range(5)]


@pytest.mark.parametrize(
    "options", [{"top_p": 0.9, "temperature": 0.7}, {"distinct": True}, {"resample": True}]
)
@pytest.mark.slow
def test_every_mesh_gives_the_same_draws(options):
    ids = [row[: 1 + n % 4] for n, row in enumerate(support.catalog("skewed").tolist())]
    index, model = sd.build_index(ids, 41, end_token=40), support.PathModel(41, 2)
    split = support.make_mesh(2, 2, 2, names=("data", "beam", "index"))
    one = model.sample(support.place(index, None), key=7, num_samples=8, **options)
    many = model.sample(
        sd.sharding.place(index, split, copy_bytes=0), key=jax.random.key(7), num_samples=8, **options
    )
    for field in ("tokens", "scores", "log_probs", "log_kept"):
        np.testing.assert_array_equal(getattr(one, field), getattr(many, field))
    assert one.valid.all() and all(items for request in index.items_batch(one.tokens) for items in request)
    other = model.sample(support.place(index, None), key=jax.numpy.int32(8), num_samples=8, **options)
    assert (other.tokens != one.tokens).any()


@pytest.mark.slow
def test_greedy_is_a_beam_of_one_and_nan_is_reported():
    ids, model = support.catalog("skewed"), support.PathModel(40, 3)
    constraint = support.place(sd.build_index(ids, 40), None)
    model.check(model.sample(constraint, key=0, temperature=0), ids, 1)
    model.table[1] = np.nan
    result = model.sample(constraint, key=0, temperature=0)
    assert result.saw_nan.tolist() == [False, True, False] and not support.found(result, 1)
    assert result.effective_size.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": [1, 2]},
        {"temperature": [-1]},
        {"temperature": "hot"},
        {"top_p": 0},
        {"top_p": [1.5]},
        {"top_k": 0},
        {"key": 1.5},
        {"num_samples": 0},
        {"temperature": 0, "distinct": True},
        {"resample": True, "top_k": 2},
    ],
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        copies(1).sample(support.place(sd.build_index(IDS), None), **{"key": 0} | options)


@pytest.mark.slow
def test_decode_draws_do_not_depend_on_the_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sd.build_index(IDS).save("index")
    support.write_requests("in", [[1]] * 5)
    command = ["decode", "--index=index", "--requests=in", "--model=untrained", "--num_samples=4", "--seed=3"]
    assert (
        _cli.run([*command, "--output=one"]) == _cli.run([*command, "--output=two", "--config=cpu-2x4"]) == 0
    )
    one, two = (
        [[r["items"] for r in a["results"]] for a in support.read_answers(name)] for name in ("one", "two")
    )
    assert one == two and len({str(answer) for answer in one}) > 1
    assert _cli.run([*command, "--output=three", "--beam_size=2"]) == 2
