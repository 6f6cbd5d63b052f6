"""Reading a checkpoint's files, and refusing what would give other results. Nothing here needs PyTorch."""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from static_dist import models
from static_dist._hub import fingerprint
from tests import checkpoints, support

EMBEDDING = "model.embed_tokens.weight"
QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def change_weights(folder, changes):
    """None removes a weight."""
    weights = load_file(folder / "model.safetensors") | changes
    save_file({name: w for name, w in weights.items() if w is not None}, folder / "model.safetensors")


def split_into_files(folder):
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{number % 3 + 1}-of-00003.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_it_needs_no_pytorch_and_runs_no_code_from_the_checkpoint(copy):
    (copy / "modeling_llama.py").write_text("raise SystemExit(3)")
    program = (
        "import sys; from static_dist import models; models.load_checkpoint(sys.argv[1]);"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, copy], cwd=support.ROOT).returncode == 0


@pytest.mark.parametrize("stored", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("dtype", ["float32", jnp.bfloat16])
def test_each_device_gets_its_share_from_several_files(tmp_path, stored, dtype):
    checkpoints.write_with_numpy(tmp_path, dtype=stored)
    weights = {name: w.astype(dtype) for name, w in load_file(tmp_path / "model.safetensors").items()}
    split_into_files(tmp_path)
    mesh = support.make_mesh(2, 4, names=("data", "model"))
    checkpoint = models.load_checkpoint(tmp_path, mesh=mesh, dtype=dtype)
    layers = checkpoint.params["layers"]
    queries = np.asarray(layers["attention"])[
        1, :, : 48 // 4
    ]  # each share begins with its rows of the queries
    np.testing.assert_array_equal(np.concatenate(queries), weights[QUERY], strict=True)
    embedding = np.asarray(checkpoint.params["embedding"])
    assert len(embedding) > checkpoint.vocab_size == len(weights[EMBEDDING])
    np.testing.assert_array_equal(embedding[: checkpoint.vocab_size], weights[EMBEDDING], strict=True)
    for matrix in (checkpoint.params["embedding"], *(w for w in layers.values() if w.ndim > 2)):
        assert [shard.data.size for shard in matrix.addressable_shards] == [matrix.size // 4] * 8


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.25)])
def test_logits_in_each_type(folder, dtype, tolerance):
    checkpoint = models.load_checkpoint(folder, dtype=dtype)
    prompt = checkpoints.PROMPTS[0]
    logits = checkpoint.logits(checkpoint.params, [prompt], [len(prompt)], [[30, 40, -100]])
    assert logits.dtype == np.float32
    expected = checkpoints.logits_after(checkpoints.NumpyLlama(folder), prompt, [[30, 40]])
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


def test_a_tied_output_layer_is_held_once_unless_it_differs(copy, checkpoint):
    table = load_file(copy / "model.safetensors")[EMBEDDING]
    for changes in ({"lm_head.weight": table}, {EMBEDDING: None}):
        change_weights(copy, changes)
        assert jax.tree.all(
            jax.tree.map(np.array_equal, models.load_checkpoint(copy).params, checkpoint.params)
        )
    change_weights(copy, {EMBEDDING: table, "lm_head.weight": -table})
    np.testing.assert_array_equal(models.load_checkpoint(copy).params["unembedding"], -table)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"hidden_act": "relu2"}, "hidden_act='relu2'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "t5", "feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, settings, named):
    with pytest.raises(ValueError, match=f"{named}.*--backend=torch"):
        models.load_checkpoint(checkpoints.write_with_numpy(tmp_path, **settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"vocab_size": 70},
            r"embed_tokens.weight .* has the shape \[63, 48\], but config.json calls for \[70, 48\]",
        ),
        ({"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        ({"attention_bias": True}, "lacks the weight .*_proj.bias"),
        ({"hidden_size": "48"}, "hidden_size in .*config.json"),
        ({"rms_norm_eps": -1}, "rms_norm_eps in .*config.json"),
        ({"num_key_value_heads": 4}, "must divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers in"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor in .*config.json"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        models.load_checkpoint(checkpoints.write_with_numpy(tmp_path, **settings))


def missing_shard(folder):
    split_into_files(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda f: (f / "adapter_config.json").write_text("{}"),
            "peft_type.*--backend=torch",
        ),
        (lambda f: change_weights(f, {"q_proj.lora_A.weight": np.ones(2)}), "adapter.*lora_A"),
        (lambda f: change_weights(f, {QUERY: np.ones((48, 48), np.int8)}), "type I8.*--backend=torch"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no model.safetensors.*=torch"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot read .*config.json"),
        (missing_shard, "cannot read .*model-00002-of-00003"),
        (cut_short, "cannot read .*model.safetensors"),
    ],
)
def test_files_that_cannot_be_used_are_named(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message):
        models.load_checkpoint(copy)


def test_bad_arguments_are_refused(folder):
    for name, options, message in [
        (folder / "absent", {}, "no checkpoint folder"),
        (str(folder / "config.json"), {}, "is a file"),
        ("not/a/hub/name", {}, "is no folder, and the hub does not give it"),
        (None, {}, "a folder or a name"),
        (folder, {"dtype": "float16"}, "dtype must be"),
        (folder, {"mesh": "cpu-8"}, "load_mesh"),
        (folder, {"decoder_prefix": [3]}, "decoder_prefix is for T5"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.load_checkpoint(name, **options)


def test_the_fingerprint_follows_the_contents_and_not_the_path(folder, copy):
    (copy / "README.md").write_text("notes")
    assert fingerprint(copy) == fingerprint(folder)
    table = load_file(copy / "model.safetensors")[EMBEDDING]
    change_weights(copy, {})
    seen = {fingerprint(copy)}
    table[50, 7] += 1
    change_weights(copy, {EMBEDDING: table})
    seen.add(fingerprint(copy))
    checkpoints.write_tokenizer(copy, checkpoints.catalog(5))
    seen.add(fingerprint(copy))
    assert len(seen) == 3
