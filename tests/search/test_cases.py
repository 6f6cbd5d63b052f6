"""Small cases that constrained decoders get wrong, each checkable by eye. "123" is the ID (1, 2, 3)."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import static_dist as sd
from tests import support


@pytest.fixture(
    params=[None, pytest.param((1, 4), marks=pytest.mark.slow)], ids=["one device", "four shards"]
)
def shape(request):
    return request.param


def parse(text):
    return [[int(digit) for digit in word] for word in text.split()]


def after_last_token(table, cache, tokens, position):
    return table[tokens], cache


def search(ids, shape, beam_size, logits=None, *, after=None, vocab_size=8, batch=4, **options):
    """`logits` holds everywhere, but after the tokens in `after`."""
    first = np.zeros(vocab_size, np.float32) if logits is None else np.asarray(logits)
    table = np.tile(first, (len(first), 1))
    for token, row in (after or {}).items():
        table[token] = row
    constraint = support.place(sd.build_index(parse(ids), vocab_size), shape)
    first = np.tile(first, (batch, 1))
    return sd.beam_search(after_last_token, table, (), constraint, first, beam_size=beam_size, **options)


def names(result):
    return " ".join("".join(map(str, one_id)) for one_id, _ in support.found(result))


def scores(result):
    return [score for _, score in support.found(result)]


def logits_of(values, size=8):
    return np.array([values.get(token, 0) for token in range(size)], np.float32)


def test_more_beams_than_ids(shape):
    result = search("123 456", shape, 4)
    assert names(result) == "123 456"
    assert scores(result) == pytest.approx([-6.238] * 2, abs=1e-3)
    assert result.valid[0].tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("ids", "beam_size", "logits", "expected"),
    [
        pytest.param("120 123 125", 4, {}, "120 123 125", id="one beam must grow"),
        pytest.param("123", 2, {7: 1e9}, "123", id="a finite mask leaks"),
        pytest.param(
            "100 110 120 130 140 150", 6, {6: 9, 7: 9}, "100 110 120 130 140 150", id="a cut starves"
        ),
        pytest.param("123", 2, {2: -np.inf}, "", id="allowed token at -inf"),
        pytest.param("123 725", 1, {1: 3, 5: 9}, "123", id="state keyed on the last token"),
        pytest.param("456 123 457 130", 4, {}, "123 130 456 457", id="unsorted rows"),
        pytest.param("5 2", 4, {}, "2 5", id="length 1"),
        pytest.param("51 27 50", 4, {}, "27 50 51", id="length 2"),
        pytest.param("000", 2, {}, "000", id="token 0 is a real code"),
    ],
)
def test_exactly_these_ids(shape, ids, beam_size, logits, expected):
    result = search(ids, shape, beam_size, logits_of(logits))
    assert names(result) == expected
    assert not result.saw_nan.any()


@pytest.mark.parametrize("normalize", ["vocab", "allowed"])
def test_nan_and_infinity_from_the_model(shape, normalize):
    for poison, reported in [(np.nan, True), (np.inf, True), (-np.inf, False)]:
        result = search("123 456 457", shape, 3, after={1: poison}, normalize=normalize)
        assert names(result) == "456 457"
        assert result.saw_nan.tolist() == [reported] * 4


def test_nan_in_an_empty_slot_is_not_reported(shape):
    result = search("123 456 457", shape, 3, after={0: np.nan})
    assert names(result) == "123 456 457" and not result.saw_nan.any()


def test_beam_wider_than_the_vocabulary(shape):
    assert names(search("00 01 12 23 30 33", shape, 6, vocab_size=4)) == "00 01 12 23 30 33"


@pytest.mark.parametrize("shards", [4, *support.slow(1, 2, 8)])
@pytest.mark.exact
def test_ties(shards):
    ids = " ".join(map("".join, itertools.product("10", repeat=4)))
    assert names(search(ids, (1, shards), 4, vocab_size=2, batch=8)) == "0000 0001 0010 0011"


def test_bfloat16(shape):
    assert names(search("123 126", shape, 1, logits_of({0: 40, 6: 0.0625}).astype(jnp.bfloat16))) == "126"


def test_collisions(shape):
    ids = "123 " * 7 + "456"
    items = sd.build_index(parse(ids), 8).items_batch(search(ids, shape, 2).tokens)
    assert items[0] == [[0, 1, 2, 3, 4, 5, 6], [7]]


def test_cache_order(shape):
    model, ids = support.PathModel(8, batch=1), parse("000 101 112")
    model.table[1, 0] = -30  # the row that follows the prefix 0
    result = model.search(support.place(sd.build_index(ids, 8), shape), beam_size=2)
    assert sorted(names(result).split()) == ["101", "112"]
    model.check(result, ids, 2)


def test_logits_wider_than_the_codes(shape):
    assert names(search("123 777", shape, 3, logits_of({15: 50}, 16))) == "123 777"


def test_level_offsets(shape):
    # Any other input makes the model give NaN.
    logits, wrong = (
        logits_of({19: 5}, 22),
        {token: np.nan for token in range(22) if token not in (10, 11, 14, 15)},
    )
    result = search("000 111", shape, 2, logits, after=wrong, vocab_size=4, offsets=(10, 14, 18))
    assert names(result) == "111 000" and not result.saw_nan.any()


@pytest.mark.parametrize(
    ("normalize", "expected", "chances"),
    [("vocab", "10 11 00", [0.3, 0.24, 0.04]), ("allowed", "00 10 11", [0.4, 0.333, 0.267])],
)
def test_scoring_rule(shape, normalize, expected, chances):
    first, *after = np.log(np.float32([[0.4, 0.6, 1e-9], [0.1, 0.4, 0.5], [0.5, 0.4, 0.1]]))
    result = search(
        "00 10 11", shape, 3, first, after=dict(enumerate(after)), vocab_size=3, normalize=normalize
    )
    assert names(result) == expected
    assert np.exp(scores(result)) == pytest.approx(chances, abs=1e-3)


def test_widths_per_level(shape):
    model, ids = support.PathModel(3, batch=4), list(itertools.product(range(3), repeat=3))
    model.check(model.search(support.place(sd.build_index(ids), shape), beam_size=[2, 5, 3]), ids, [2, 5, 3])
