"""One compiled beam serves every narrower one, and gives each request all that its own beam would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding

WIDTHS = [1, 3, 8, 50]


def step(table, cache, tokens, position):
    return table[tokens], cache


@pytest.mark.exact
@pytest.mark.parametrize(
    "case",
    ["ties", pytest.param("boost", marks=pytest.mark.slow), pytest.param("lengths", marks=pytest.mark.slow)],
)
def test_a_narrowed_beam_equals_a_narrow_one(case):
    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 5, rng.integers(1, 4) if case == "lengths" else 3).tolist() for _ in range(60)]
    index = sd.build_index(ids, 6, end_token=5 if case == "lengths" else None, fields={"bid": rng.random(60)})
    constraint = sharding.place(index, sharding.load_mesh("cpu-1"))
    if case == "boost":
        constraint = constraint.restrict(boost=["3 * bid"] * len(WIDTHS))
    table = jnp.asarray(np.zeros((6, 6)) if case == "ties" else rng.normal(size=(6, 6)), jnp.float32)
    arguments = step, table, (), constraint, table[: len(WIDTHS)]
    options = {"length_penalty": 1} if case == "lengths" else {}
    narrowed = jax.device_get(sd.beam_search(*arguments, beam_size=8, narrow_to=WIDTHS, **options))
    for row, width in enumerate(WIDTHS):
        width = min(width, 8)
        narrow = jax.device_get(sd.beam_search(*arguments, beam_size=width, **options))
        assert narrowed.tokens[row, :width].tolist() == narrow.tokens[row].tolist()
        np.testing.assert_allclose(narrowed.scores[row, :width], narrow.scores[row], atol=1e-5)
        assert not narrowed.valid[row, width:].any() and narrowed.certain[row] == narrow.certain[row]


@pytest.mark.parametrize("widths", [[0], [1, 2], [1.5], 3])
def test_bad_widths(widths):
    constraint = sharding.place(sd.build_index([[0, 1]]), sharding.load_mesh("cpu-1"))
    with pytest.raises(ValueError, match="narrow_to must be an integer of at least 1 for each request"):
        sd.beam_search(
            step, jnp.zeros((2, 2)), (), constraint, jnp.zeros((1, 2)), beam_size=2, narrow_to=widths
        )
