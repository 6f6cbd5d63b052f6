"""The JAX models beside transformers' own."""

import functools
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import tokenizers
import transformers

import static_dist as sd
from benchmarks.checkpoints import add_code_tokens
from static_dist import models, sharding
from static_dist._hub import local_folder
from static_dist.models import _attention, _t5
from tests import checkpoints, support
from tests.models import running

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


IDS = checkpoints.catalog()
MESHES = {"2x4": (2, 4, 1), "split": (1, 2, 4)}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: checkpoints.write(tmp_path_factory.mktemp(kind), kind))


def edited(source, folder, *, drop=(), **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in drop}))
    return folder


def assert_same_logits(folder, prompts=checkpoints.PROMPTS, tolerance=1e-4, **options):
    checkpoint = models.load_checkpoint(folder, **options)
    theirs = checkpoints.load_torch(folder)
    outputs = np.random.default_rng(0).integers(0, checkpoint.vocab_size, (len(prompts), 12))
    logits = np.asarray(checkpoint.logits(checkpoint.params, *checkpoints.padded(prompts), outputs))
    expected = [
        checkpoints.logits_after(theirs, p, [o[:-1]])[0] for p, o in zip(prompts, outputs, strict=True)
    ]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


def assert_same_search(folder, ids, prompts, *, mesh=None, tolerance=1e-4, **options):
    mesh = mesh and support.make_mesh(*MESHES[mesh], names=("data", "index", "model"))
    index = sd.build_index(ids, int(ids.max()) + 1)
    table = checkpoints.token_map(folder, index.length, index.vocab_size)
    constraint = sharding.place(index, mesh, copy_bytes=0)
    checkpoint = models.load_checkpoint(folder, mesh=mesh)
    result = running.search(checkpoint, constraint, table, prompts, mesh=mesh, **options)
    theirs = checkpoints.load_torch(folder)
    expected = [checkpoints.beam_search(theirs, prompt, ids, table, **options) for prompt in prompts]
    running.assert_found(result, expected, tolerance)
    normalize = options.get("normalize", "vocab")
    forced = checkpoints.teacher_forced_score(
        theirs, prompts[0], result.tokens[0, -1], table, normalize=normalize, ids=ids
    )
    assert result.scores[0, -1] == pytest.approx(forced, abs=tolerance)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("llama", {"beam_size": 5}, marks=pytest.mark.exact),
        ("mistral", {"beam_size": 5}),
        ("gemma2", {"beam_size": 5, "normalize": "level"}),
        ("gemma3", {"beam_size": 5, "mesh": "split"}),
        ("qwen3", {"beam_size": 5, "mesh": "split", "normalize": "level"}),
        pytest.param("t5", {"beam_size": 5, "normalize": "allowed"}, marks=pytest.mark.exact),
        ("t5-gated", {"beam_size": 5, "mesh": "split"}),
    ],
)
def test_a_search_equals_a_plain_one_over_transformers_logits(folder_of, kind, options):
    assert_same_search(folder_of(kind), IDS, checkpoints.PROMPTS, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama-biased", "qwen2", "t5"])
@pytest.mark.parametrize("mesh", MESHES)
def test_the_other_kinds_search_on_meshes(folder_of, kind, mesh):
    normalize = "level" if mesh == "split" else "vocab"
    assert_same_search(folder_of(kind), IDS, checkpoints.PROMPTS, mesh=mesh, beam_size=4, normalize=normalize)


@pytest.mark.parametrize("kind", checkpoints.JAX_KINDS)
def test_teacher_forced_logits_are_transformers(folder_of, kind):
    assert_same_logits(folder_of(kind))


def test_gemma_3_as_transformers_4_wrote_it(folder_of, tmp_path):
    older = {
        "sliding_window_pattern": 3,
        "rope_theta": 300.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    }
    assert_same_logits(
        edited(folder_of("gemma3"), tmp_path, drop=("layer_types", "rope_parameters"), **older)
    )


def test_the_language_model_of_a_gemma_3_that_reads_images_too(folder_of, tmp_path):
    text = checkpoints.load_torch(folder_of("gemma3"))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = {**sizes, "image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path)
    checkpoint = models.load_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="save cannot write"):
        checkpoint.save(checkpoint.params, tmp_path / "new")


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "t5-gated"])
def test_a_long_prompt_attends_in_blocks(folder_of, kind):
    long = np.random.default_rng(0).integers(0, 20, 2 * _attention._QUERY_BLOCK + 5).tolist()
    assert_same_logits(folder_of(kind), [long, long[:300]], tolerance=1e-3)


@pytest.mark.parametrize(
    ("kind", "drop", "settings"),
    [
        ("llama", ["rope_parameters", "head_dim"], {"rope_theta": 300.0, "rope_scaling": None}),
        (
            "mistral",
            ["rope_parameters"],
            {"rope_scaling": {"type": "linear", "factor": 2.0}, "sliding_window": None},
        ),
        ("qwen2", ["layer_types"], {}),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("llama", [], {"hidden_act": "gelu"}),
        (
            "qwen3",
            ["rope_parameters"],
            {
                "rope_theta": 50.0,
                "rope_scaling": {"type": "yarn", "factor": 2.0, "beta_fast": 4, "truncate": False}
                | {"mscale": 2.0, "mscale_all_dim": 0.5},
            },
        ),
        ("t5", ["scale_decoder_outputs", "dense_act_fn", "is_gated_act", "tie_word_embeddings"], {}),
        (
            "t5-gated",
            ["scale_decoder_outputs", "dense_act_fn", "is_gated_act"],
            {"tie_word_embeddings": False},
        ),
        ("llama-biased", [], {"tie_word_embeddings": True}),  # both are stored, and they differ
    ],
)
def test_configs_as_transformers_4_wrote_them(folder_of, tmp_path, kind, drop, settings):
    assert_same_logits(edited(folder_of(kind), tmp_path, drop=drop, **settings))


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_bfloat16_in_several_files(tmp_path, kind):
    checkpoints.write(tmp_path, kind, dtype="bfloat16", max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path)
    assert_same_logits(tmp_path, dtype="bfloat16", tolerance=0.25)


def test_the_decoder_prefix_is_read_and_not_scored(folder_of):
    folder = folder_of("t5-gated")
    checkpoint = models.load_checkpoint(folder, decoder_prefix=[3, 8])
    prompt = checkpoints.PROMPTS[0]
    logits = checkpoint.logits(checkpoint.params, *checkpoints.padded([prompt]), [[30, 40, 50]])
    expected = checkpoints.logits_after(checkpoints.load_torch(folder), prompt, [[3, 8, 30, 40]])[:, 2:]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize(
    ("buckets", "most"), [(32, 128), (64, 256), (32, 64), (16, 32), (10, 45), (128, 1024)]
)
def test_t5_distances_fall_into_transformers_buckets(buckets, most, both_ways):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket(-torch.arange(-most, most + 1), both_ways, buckets, most)
    np.testing.assert_array_equal(_t5.distance_buckets(buckets, most, both_ways=both_ways), expected)


@pytest.mark.parametrize(
    ("kind", "table"),
    [("llama", "model.embed_tokens.weight"), pytest.param("t5", "shared.weight", marks=pytest.mark.slow)],
)
def test_gradients_are_transformers(folder_of, kind, table):
    checkpoint = models.load_checkpoint(folder_of(kind))
    prompt = checkpoints.PROMPTS[0]
    output = [30, 40, 50]

    def loss(params):
        logits = checkpoint.logits(params, [[*prompt, 0, 0]], [len(prompt)], [output])[0]
        return -jax.nn.log_softmax(logits)[np.arange(3), np.array(output)].mean()

    theirs = checkpoints.load_torch(folder_of(kind))
    inputs, labels = (prompt, output) if kind == "t5" else (prompt + output, [-100] * len(prompt) + output)
    theirs(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss.backward()
    gradients = jax.jit(jax.grad(loss))(checkpoint.params)
    np.testing.assert_allclose(gradients["embedding"], theirs.get_parameter(table).grad, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"])
class TestRealCheckpoints:
    TEXTS = ("Question: what is the capital of Norway? Answer:", "A comb")

    def prompts(self, name):
        path = local_folder(support.hub_model(name)) / "tokenizer.json"
        return [tokenizers.Tokenizer.from_file(str(path)).encode(text).ids for text in self.TEXTS]

    def test_logits_by_hub_name(self, name):
        assert_same_logits(name, self.prompts(name), tolerance=1e-3)

    @pytest.mark.parametrize("mesh", MESHES)
    def test_search_with_added_codes(self, name, mesh, tmp_path):
        prompts = self.prompts(name)
        add_code_tokens(name, tmp_path, IDS)
        assert_same_search(tmp_path, IDS, prompts, mesh=mesh, beam_size=4, tolerance=1e-3)
        (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders


@pytest.mark.slow
def test_the_benchmark_runs(folder_of, tmp_path):
    ids = np.random.default_rng(0).integers(0, 60, (2000, 4))
    (tmp_path / "catalog.json").write_text(json.dumps(dict(enumerate(ids.tolist()))))
    flags = f"--catalog={tmp_path}/catalog.json --t5={folder_of('t5')} --cases=t5 --rounds=1"
    command = [sys.executable, "-m", "benchmarks.checkpoints", *flags.split()]
    printed = subprocess.check_output(command, cwd=support.ROOT, text=True)
    assert all(f"| {method} |" in printed for method in ("jax", "pytorch", "generate", "floor"))
