"""What `plan --compile` rests on, as far as that can be tested with no TPU or GPU compiler."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from static_dist import models, sharding
from static_dist.launch.compiling import _compile, _program
from tests import checkpoints
from tests.sharding import compiling


def test_counts_follow_loops_and_branches():
    def program(x):
        x = lax.fori_loop(0, 3, lambda _, x: jnp.sort(jnp.sin(x)), x)
        x = lax.while_loop(lambda x: x[0, 0] < 9, lambda x: jnp.sort(x + 1, axis=0), x)
        row = lax.cond(x[0, 1] > 0, jnp.sort, jnp.cos, x[0])
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(row.shape, row.dtype), row)

    counts = _program.count(jax.jit(program).lower(np.zeros((2, 50), np.float32)).compile().as_text())
    assert counts.sorts == {(2, 50): 3 + 1, (50,): 1}
    assert (counts.open_loops, counts.conditionals, counts.callbacks) == (1, 1, 1)


def test_counts_of_a_gpu_program():
    counts = _program.count("""HloModule example

%fused (a: f32[2,70]) -> f32[2,70] {
  %a = f32[2,70]{1,0} parameter(0)
  %b = f32[2,70]{1,0} negate(%a)
  ROOT %c = f32[2,70]{1,0} sort(%b), dimensions={1}, to_apply=%less
}

%body (a: f32[2,70]) -> f32[2,70] {
  %a = f32[2,70]{1,0} parameter(0)
  %b = (f32[2,70]{1,0}, f32[4,70]{1,0}) all-gather-start(%a), dimensions={0}
  %c = f32[4,70]{1,0} all-gather-done(%b)
  ROOT %d = f32[2,70]{1,0} fusion(%c), kind=kCustom, calls=%fused
}

ENTRY %main (a: f32[2,70]) -> f32[2,70] {
  %a = f32[2,70]{1,0} parameter(0)
  %b = (f32[2,9000]{1,0}, u8[64]{0}) custom-call(%a), custom_call_target="__cub$DeviceRadixSort"
  ROOT %c = f32[2,70]{1,0} while(%a), condition=%below, body=%body, backend_config={"known_trip_count":{"n":"5"}}
}
""")
    assert (counts.kernels, counts.open_loops) == (1 + 5, 0)
    assert (counts.sorts, counts.collectives) == ({(2, 9000): 1, (2, 70): 5}, {"all-gather": 5})


def test_a_checkpoints_shapes_are_those_of_its_loaded_weights(tmp_path):
    checkpoints.write_with_numpy(tmp_path)
    options = {"mesh": sharding.load_mesh("cpu-model"), "dtype": "bfloat16"}
    described = [
        jax.tree.map(
            lambda weight: (weight.shape, weight.dtype, weight.sharding), load(tmp_path, **options).params
        )
        for load in (models.checkpoint_shapes, models.load_checkpoint)
    ]
    assert described[0] == described[1]


@pytest.mark.slow
@pytest.mark.parametrize("with_checkpoint", [True, False])
def test_the_search_lowers_for_a_tpu(tmp_path, with_checkpoint):
    """JAX's half of compiling for a TPU, which needs no libtpu."""
    mesh = sharding.load_mesh("cpu-2x4")
    plan = sharding.plan(1e9, "cpu-2x4", length=8, vocab_size=2048)
    compiling.write_checkpoint(tmp_path)
    model = _compile.checkpoint_model(plan, mesh, str(tmp_path), "bfloat16") if with_checkpoint else None
    text = _compile.trace_search(plan, mesh, 70, model).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.all_gather" in text and "callback" not in text
    assert ("bf16" in text) == with_checkpoint


@pytest.mark.parametrize(("shape", "dtype"), compiling.LAUNCHER_ARRAYS)
def test_the_launchers_collectives_lower_for_a_tpu(shape, dtype):
    traced = compiling.trace_launcher_collective(jax.devices("cpu"), shape, dtype)
    assert "num_partitions = 2" in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert _program.count(traced.lower().compile().as_text()).collectives == {"all-gather": 1}


def test_a_checkpoint_with_too_few_tokens(tmp_path):
    checkpoints.write_with_numpy(tmp_path)
    plan = sharding.plan(1e6, "cpu-1", length=4, vocab_size=2048)
    with pytest.raises(ValueError, match=r"2,048 codes a level, but .* has only"):
        _compile.checkpoint_model(plan, sharding.load_mesh("cpu-1"), str(tmp_path), "float32")


def test_plan_names_what_is_missing(cli):
    assert "goes with --compile" in cli("plan --items=10 --checkpoint=folder", fails=True)
    assert "goes with --checkpoint" in cli("plan --items=10 --dtype=bfloat16", fails=True)
    assert "cannot go with" in cli("plan --items=10 --compile --device_bytes=1MB", fails=True)
    if not importlib.util.find_spec("jax_plugins"):
        assert "'cuda-compiler' extra" in cli("plan --items=10 --config=gpu-1 --compile", fails=True)


def test_plan_shows_what_is_left_on_the_host(cli):
    line = "plan --items=1e9 --config=gpu-1"
    report = cli(f"{line} --device_bytes=100MB")
    assert compiling.size(report) <= 10**8 and "on the host      9.7 GB, from level 2 down" in report
    assert "on the host" not in cli(f"{line} --device_bytes=20GB")
