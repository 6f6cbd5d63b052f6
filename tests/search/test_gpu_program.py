"""The program that a GPU gets, run here on the CPU: loops of fixed length, no branches and short sorts."""

import re

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist import models, sharding
from static_dist._base import Layout
from static_dist.retrieval import untrained_model
from tests import checkpoints
from tests.support import PathModel, catalog, make_mesh, slow

CODES = 1003  # no other test has these shapes, so no program that was traced for the CPU is used again


@pytest.fixture(autouse=True)
def as_on_gpu(monkeypatch):
    monkeypatch.setattr(Layout, "on_gpu", True)
    monkeypatch.setattr(sharding._exchange.MeshLayout, "on_gpu", True)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **_: default(*args))


@pytest.mark.parametrize("case", [(4481, 70), *slow((70_001, 3), (9000, 2100))], ids=str)
def test_short_sorts_choose_as_one_long_sort_does(case):
    size, count = case
    rng = np.random.default_rng(size)
    scores = np.stack([rng.standard_normal(size), rng.integers(0, 50, size), np.full(size, -np.inf)])
    scores[2, -2:] = 0
    best = jax.jit(Layout().best, static_argnums=1)(scores.astype(np.float32)[:, None], count)
    np.testing.assert_array_equal(best, np.sort(np.argsort(-scores, stable=True)[:, :count]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one device", "live", "beams split"])
def test_a_search_with_no_early_exit_equals_the_plain_one(kind):
    ids = catalog("skewed", length=6, vocab_size=CODES, count=3000)
    if kind == "live":
        constraint = sharding.place(sd.build_index(ids[50:], CODES), spare=50).update(add=ids[:50])
    else:
        mesh = make_mesh(2, 2, names=("beam", "index")) if kind == "beams split" else None
        constraint = sharding.place(sd.build_index(ids, CODES), mesh, copy_bytes=0)
    offsets = [CODES * level for level in range(6)]
    model = PathModel(6 * CODES, batch=2)
    program = model.compiled(constraint, beam_size=140, offsets=offsets)
    result = program(model.table, model.paths, jax.tree.map(lambda leaf: leaf, constraint))
    model.check(result, ids.tolist(), 140, offsets=offsets)
    text = program.as_text()
    assert " conditional(" not in text
    loops = re.findall(r" while\(.*", text)
    assert loops and all("known_trip_count" in loop for loop in loops)


@pytest.mark.parametrize("kind", ["untrained", "checkpoint"])
def test_no_float32_product_is_left_to_tf32(kind, tmp_path):
    if kind == "untrained":
        model = untrained_model(3, 256)
    else:
        model = models.load_checkpoint(checkpoints.write_with_numpy(tmp_path)).model(
            sd.build_index([[1, 2, 3]])
        )

    def passes(params, prompts):
        _, shared, cache = model.prefill(params, prompts, np.array([2], np.int32))
        cache = cache if model.reorder else jax.tree.map(lambda leaf: leaf[:, None], cache)
        return model.step(shared, cache, prompts[:, :1], 1)

    text = jax.jit(passes).lower(model.params, np.ones((1, 2), np.int32)).as_text()
    products = re.findall(r"dot_general.*", text)
    assert products and all("precision = [HIGHEST, HIGHEST]" in product for product in products)
