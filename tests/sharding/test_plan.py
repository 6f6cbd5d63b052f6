"""Plans, against what is really placed and compiled."""

import collections
import functools

import jax
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist.launch.compiling import _compile, _program
from tests.support import catalog, collectives, make_mesh


def fullest_device(constraint):
    held = collections.Counter()
    for leaf in jax.tree.leaves(constraint):
        for shard in leaf.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values())


@functools.cache
def large_index(kind, subsets):
    """Large enough that `place` shards it by default."""
    ids = catalog(kind, 8, 2048, 1_000_000)
    return sd.build_index(ids, 2048, subsets={f"s{number}": ids[:, 7] > number for number in range(subsets)})


@pytest.mark.parametrize(
    ("kind", "subsets"),
    [
        ("uniform", 2),
        *(pytest.param(kind, 0, marks=pytest.mark.slow) for kind in ("uniform", "skewed", "one prefix")),
    ],
)
def test_shards_are_balanced_and_the_plan_gives_their_bytes(kind, subsets):
    index = large_index(kind, subsets)
    plan = sharding.plan(index, "cpu-8")
    whole = fullest_device(sharding.place(index))
    held = fullest_device(sharding.place(index, make_mesh(1, 8)))
    assert held < 1.15 * whole / 8 + 8e6
    assert plan.device_bytes == pytest.approx(held, abs=8)
    assert plan.total_bytes == pytest.approx(whole, rel=0.001)
    assert fullest_device(sharding.place(index, make_mesh(1, 8), copy_bytes=0)) < 1.15 * whole / 8


@pytest.mark.parametrize(
    ("config", "subsets"),
    [
        ("cpu-model", 2),
        pytest.param("cpu-2x4", 0, marks=pytest.mark.slow),
        pytest.param("cpu-beam", 0, marks=pytest.mark.slow),
    ],
)
def test_the_exchanged_bytes_are_those_of_a_compiled_step(config, subsets):
    index = large_index("uniform", subsets)
    plan = sharding.plan(index, config, batch_size=8, beam_size=12)
    constraint = sharding.place(index, sharding.load_mesh(config))
    if subsets:
        constraint = constraint.restrict(subsets=["s0"] * 8)

    def step(constraint, state):
        tokens = constraint.mask(state, position=1).argmax(-1)
        return constraint.advance(state, tokens, position=1)

    program = jax.jit(step).lower(constraint, constraint.start(8, 12)).compile().as_text()
    # A reduce-scatter takes in as many times its result as there are shards.
    scale = {"all-gather": 1, "reduce-scatter": plan.mesh_shape["index"]}
    moved = sum(4 * size * scale[operation] for operation, _, size in collectives(program))
    assert plan.exchanged_bytes[1] == moved > 0


@pytest.mark.parametrize(("length", "vocab_size"), [(8, 2048), (4, 256), (3, 30), (24, 100)])
def test_the_estimate_from_a_count_matches_a_real_index(length, vocab_size):
    real = sharding.plan(sd.build_index(catalog("uniform", length, vocab_size, 300_000), vocab_size), "cpu-1")
    estimated = sharding.plan(3e5, "cpu-1", length=length, vocab_size=vocab_size)
    assert estimated.num_items == real.num_items == 300_000
    assert estimated.total_bytes == pytest.approx(real.total_bytes, rel=0.02)


def test_the_fewest_shards(tmp_path):
    def plan(shards, **options):
        (tmp_path / "mesh.yaml").write_text(f"platform: gpu\nmesh: {{index: {shards}}}")
        return sharding.plan(1e10, tmp_path / "mesh.yaml", length=8, vocab_size=2048, **options)

    fewest = plan(1).fewest_shards
    assert plan(fewest).device_bytes <= 4e9 < plan(fewest - 1).device_bytes
    assert plan(1, memory_budget=1000).fewest_shards is None
    assert plan(1, memory_budget="1000GB").fewest_shards == 4  # for the sake of int32
    sharding.check_placeable(plan(4))
    for shards in (1, 2, 3):
        with pytest.raises(ValueError, match="needs 4 shards or more"):
            sharding.check_placeable(plan(shards))


def test_a_model_axis_takes_no_requests_and_no_share_of_the_index(tmp_path):
    (tmp_path / "mesh.yaml").write_text("platform: cpu\nmesh: {index: 2}")
    with_model, without = (
        sharding.plan(1e8, config, length=8, vocab_size=2048)
        for config in ("cpu-model", tmp_path / "mesh.yaml")
    )
    assert with_model.mesh_shape == {"data": 1, "index": 2, "model": 4}
    for figure in ("batch_size", "device_bytes", "exchanged_bytes"):
        assert getattr(with_model, figure) == getattr(without, figure)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["cpu-2x4", "cpu-model"])
def test_a_planned_search_compiles_from_shapes_alone(config):
    """As `plan --compile` does for a TPU slice."""
    plan = sharding.plan(1e9, config, length=4, vocab_size=2048, beam_size=4)
    compiled = _compile.compile_search(plan, sharding.load_mesh(config), beam_size=4)
    assert compiled.memory_analysis().argument_size_in_bytes == pytest.approx(plan.device_bytes, rel=0.05)
    assert {"all-gather", "reduce-scatter"} <= set(_program.count(compiled.as_text()).collectives)


@pytest.mark.parametrize(
    ("index", "options", "message"),
    [
        ("folder", {}, "must come from build_index or load_index, or be a number of items"),
        (1e6, {"length": 8}, "give length and vocab_size too"),
        (float("nan"), {}, "the number of items must be from 1 to"),
        (1e12, {}, "the number of items must be from 1 to"),
        (1e6, {"length": 0, "vocab_size": 8}, "length must be an integer"),
        (None, {"vocab_size": 8}, "an index has its own"),
        (None, {"batch_size": 0}, "batch_size must be an integer"),
        (None, {"memory_budget": "lots"}, "memory_budget"),
    ],
)
def test_bad_plans(index, options, message):
    with pytest.raises(ValueError, match=message):
        sharding.plan(sd.build_index([[1]]) if index is None else index, "cpu-8", **options)
