"""What the compiler makes of the search, also around a production-shaped model."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import static_dist as sd
from static_dist import sharding
from tests import reference
from tests.support import PathModel, assert_found, catalog, collectives, make_mesh, place

LAYERS, BATCH, BEAMS, LENGTH, WIDTH, CODES, COLUMNS = 2, 4, 6, 4, 64, 256, 1280
OFFSETS = [8 + CODES * level for level in range(LENGTH)]


def calls_the_host(program):
    return bool(re.search(r'custom_call_target="[^"]*callback| outfeed\(', program))


def constant_sizes(program):
    """The elements in each constant of a compiled program, scalars included."""
    shapes = re.findall(r"\[([\d,]*)\]\S* constant\(", program)
    return [math.prod(int(size) for size in shape.split(",") if size) for shape in shapes]


def test_these_checks_find_what_they_look_for():
    """They read the compiler's text, and would pass on anything if its form changed."""

    def guilty(x):
        return jax.pure_callback(np.sin, x, x) * np.array([[3, 1, 4], [1, 5, 9]], np.float32)

    program = jax.jit(guilty).lower(np.zeros((2, 3), np.float32)).compile().as_text()
    assert 6 in constant_sizes(program)
    assert calls_the_host(program)


def test_only_links_and_masks_cross_the_mesh():
    batch, beams, vocab_size = 8, 10, 256
    model = PathModel(vocab_size, batch)
    constraint = place(sd.build_index(catalog("skewed", 4, vocab_size, 50_000), vocab_size), (2, 4))

    def search(table, cache, constraint):
        def step(table, cache, tokens, position):
            cache = cache + table[tokens]
            return cache, cache

        return sd.beam_search(step, table, cache, constraint, cache, beam_size=beams)

    cache = jax.device_put(model.table[:batch], NamedSharding(make_mesh(2, 4), P(("data", "index"))))
    program = jax.jit(search).lower(model.table, cache, constraint).compile().as_text()
    moved = [entry for entry in collectives(program) if entry[2] > 1]  # flags aside
    assert {(operation, dtype) for operation, dtype, _ in moved} == {
        ("all-gather", "u32"),
        ("reduce-scatter", "u32"),
    }
    # At most a link and a token for each beam of the four requests that share a copy of the index.
    assert max(size for *_, size in moved) <= 4 * beams * 3
    assert not calls_the_host(program)


@pytest.mark.parametrize("count", [pytest.param(2000, marks=pytest.mark.slow), 200_000])
def test_the_program_holds_no_index_data(count):
    index = sd.build_index(catalog("uniform", 4, 64, count), 64)
    compiled = PathModel(64, batch=2).compiled(place(index, None), beam_size=4)
    sizes = constant_sizes(compiled.as_text())
    assert sizes and max(sizes) <= 64
    assert compiled.memory_analysis().argument_size_in_bytes >= index.outline.device_bytes()


def weights():
    rng = np.random.default_rng(0)
    shapes = {"embed": (COLUMNS, WIDTH), "keys": (LAYERS, WIDTH, WIDTH), "unembed": (WIDTH, COLUMNS)}
    # Multiples of 1/2 keep every sum exact, so that rounding to bfloat16 cannot depend on the mesh.
    params = {name: rng.integers(-2, 3, shape).astype(np.float32) / 2 for name, shape in shapes.items()}
    params["unembed"] = rng.standard_normal(shapes["unembed"], np.float32) / 100
    return params, rng.standard_normal((BATCH, COLUMNS), np.float32)


def without_cache(params, first):
    def logits_after(prefix):
        if not prefix:
            return first
        keys = np.einsum("te,lef->ltf", params["embed"][prefix], params["keys"]).astype(jnp.bfloat16)
        return (keys.astype(np.float32) * np.arange(1, len(prefix) + 1)[:, None]).sum((0, 1)) @ params[
            "unembed"
        ]

    return logits_after


@pytest.mark.parametrize(
    "explicit",
    [pytest.param(True, marks=pytest.mark.exact), pytest.param(False, marks=pytest.mark.slow)],
    ids=["Explicit", "Auto"],
)
def test_a_tensor_parallel_model_with_a_flat_layers_first_cache(explicit):
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * 2
    mesh = make_mesh(2, 4, names=("fsdp", "tp"), types=types)

    def to(*spec):
        return {"out_sharding": P(*spec)} if explicit else {}

    def step(params, cache, tokens, position):
        x = params["embed"].at[tokens.reshape(-1)].get(**to("fsdp"))
        new = jnp.einsum("ne,lef->lnf", x, params["keys"]).astype(jnp.bfloat16)
        slots = jnp.arange(LENGTH)[None, None, :, None]
        keys = jnp.where(slots == cache["count"], new[:, :, None], cache["keys"])
        hidden = (keys.astype(jnp.float32) * (slots + 1).astype(jnp.float32)).sum((0, 2))
        logits = jnp.einsum("ne,em->nm", hidden, params["unembed"], **to("fsdp", "tp"))
        return logits.reshape(*tokens.shape, -1), {"keys": keys, "count": cache["count"] + 1}

    def search(params, cache, constraint, first):
        reorder = sd.make_reorder({"keys": 1, "count": None})
        return sd.beam_search(
            step, params, cache, constraint, first, beam_size=BEAMS, offsets=OFFSETS, reorder=reorder
        )

    def put(array, *spec):
        return jax.device_put(array, NamedSharding(mesh, P(*spec)))

    ids, (params, first) = catalog("skewed", LENGTH, CODES, 20_000), weights()
    with jax.set_mesh(mesh) if explicit else contextlib.nullcontext():
        specs = {"embed": (), "keys": (None, None, "tp"), "unembed": (None, "tp")}
        keys = put(np.zeros((LAYERS, BATCH, LENGTH, WIDTH), jnp.bfloat16), None, "fsdp", None, "tp")
        arguments = (
            {name: put(params[name], *spec) for name, spec in specs.items()},
            {"keys": keys, "count": put(np.int32(0))},
            sharding.place(
                sd.build_index(ids, CODES), mesh, index_axes="tp", batch_axes="fsdp", copy_bytes=0
            ),
            put(first, "fsdp", "tp"),
        )
        compiled = jax.jit(search).lower(*arguments).compile()
        result = compiled(*arguments)
    for request in range(BATCH):
        expected = reference.beam_search(ids, without_cache(params, first[request]), BEAMS, offsets=OFFSETS)
        assert_found(result, expected, request)

    moved, beams = collectives(compiled.as_text()), BATCH // 2 * BEAMS
    assert {operation for operation, dtype, _ in moved if dtype == "u32"} == {"all-reduce"}
    # The largest gather is the model's own, of its hidden state: less than a level's logits or the cache.
    assert max(size for operation, _, size in moved if operation == "all-gather") <= beams * WIDTH
    assert max(size for *_, size in moved) < beams * CODES


@pytest.mark.parametrize(
    "types",
    [(AxisType.Explicit,) * 2, pytest.param((AxisType.Explicit, AxisType.Auto), marks=pytest.mark.slow)],
)
def test_the_default_cache_on_explicit_axes_without_set_mesh(types):
    ids, model, mesh = catalog("skewed", 3), PathModel(40, batch=8), make_mesh(2, 4, types=types)

    def step(table, paths, tokens, position):
        paths = (paths * 31 + tokens + position) % len(table)
        return table.at[paths].get(out_sharding=NamedSharding(mesh, jax.typeof(paths).sharding.spec)), paths

    constraint = sharding.place(sd.build_index(ids, 40), mesh, copy_bytes=0)
    model.check(
        sd.beam_search(step, model.table, model.paths, constraint, model.table[:8], beam_size=4), ids, 4
    )
