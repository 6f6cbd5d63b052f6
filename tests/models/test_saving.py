"""`Checkpoint.save` gives back the files' own names and shapes, however the weights were laid out."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from static_dist import models
from static_dist.models import _weights
from tests import checkpoints, support


def assert_saves_doubled(source, folder, **options):
    checkpoint = models.load_checkpoint(source, **options)
    checkpoint.save(checkpoint.params, folder)
    checkpoint.save(jax.tree.map(lambda weight: 2 * np.asarray(weight), checkpoint.params), folder)
    before, after = (load_file(path / "model.safetensors") for path in (source, folder))
    np.testing.assert_equal(after, {name: 2 * weight for name, weight in before.items()})
    assert {path.name for path in folder.iterdir()} == {path.name for path in source.iterdir()}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


@pytest.mark.parametrize("shares", [1, 4])
@pytest.mark.parametrize("unstacked_from", [1, 2**16])
def test_saved_weights_are_the_given_ones(folder, tmp_path, monkeypatch, shares, unstacked_from):
    monkeypatch.setattr(_weights, "_UNSTACKED_ELEMENTS", unstacked_from)
    mesh = support.make_mesh(1, 1, shares, names=("data", "index", "model"))
    assert_saves_doubled(folder, tmp_path / "new", mesh=mesh)


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["llama-biased", "qwen3", "t5", "t5-gated"])
def test_other_families(tmp_path, kind):
    pytest.importorskip("torch")
    assert_saves_doubled(checkpoints.write(tmp_path / "old", kind), tmp_path / "new")


def test_another_model_is_not_overwritten(checkpoint, tmp_path):
    other = checkpoints.write_with_numpy(tmp_path, seed=1, rope_theta=5.0)
    weights = (other / "model.safetensors").read_bytes()
    with pytest.raises(ValueError, match="another checkpoint"):
        checkpoint.save(checkpoint.params, other)
    assert (other / "model.safetensors").read_bytes() == weights


def test_params_of_another_shape_are_refused(checkpoint, tmp_path):
    with pytest.raises(ValueError, match="shapes"):
        checkpoint.save(jax.tree.map(lambda weight: np.asarray(weight)[:1], checkpoint.params), tmp_path)


def test_shapes_alone_match_the_loaded_weights(folder):
    mesh = support.make_mesh(1, 2, 4, names=("data", "index", "model"))
    loaded, shapes = (
        jax.tree.map(
            lambda weight: (weight.shape, weight.dtype, weight.sharding), load(folder, mesh=mesh).params
        )
        for load in (models.load_checkpoint, models.checkpoint_shapes)
    )
    assert loaded == shapes


@pytest.mark.torch
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_transformers_reads_weights_trained_from_bfloat16_unrounded(tmp_path, key):
    pytest.importorskip("torch")
    import transformers

    source = checkpoints.write_with_numpy(tmp_path / "old", dtype=jax.numpy.bfloat16)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {key: "bfloat16"}))
    checkpoint = models.load_checkpoint(source)
    for step in (1e-4, 2e-4):
        checkpoint.save(
            jax.tree.map(lambda weight, by=step: np.asarray(weight) + by, checkpoint.params), tmp_path / "new"
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new")
    before = load_file(source / "model.safetensors")["model.norm.weight"].astype(np.float32)
    np.testing.assert_array_equal(model.model.norm.weight.detach().float().numpy(), before + 2e-4)
