"""Checkpoints as people save them, against transformers and PEFT."""

import importlib
import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import static_dist as sd
from static_dist import sharding
from static_dist.retrieval import Retriever
from tests import checkpoints, support

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
peft = importlib.import_module("peft")
hf = importlib.import_module("static_dist.hf")
pytestmark = pytest.mark.torch

IDS = checkpoints.catalog()
PROMPT = [5, 30, 14, 41]
BACKENDS = ["jax", "torch"]


def assert_answers_as(model, folder, table, backend):
    options = {"token_format": "<{letter}_{code}>", "beam_size": 5, "backend": backend}
    (answer,) = Retriever(sd.build_index(IDS), checkpoint=folder, **options).retrieve([{"prompt": PROMPT}])
    found = [(tuple(each["tokens"]), pytest.approx(each["score"], abs=1e-3)) for each in answer["results"]]
    assert found == checkpoints.beam_search(model, PROMPT, IDS, table, 5)


def tuned(tmp_path, kind, *, adds_tokens=True, saving=None, **lora):
    """An adapter's folder, and the model that was saved there. The base has no code tokens if the adapter adds them."""
    base = checkpoints.write(tmp_path / "base", kind, ids=IDS[:0] if adds_tokens else IDS)
    model = checkpoints.load_torch(base)
    if adds_tokens:
        model.resize_token_embeddings(
            checkpoints.write_tokenizer(tmp_path / "adapter", IDS), mean_resizing=False
        )
        model.config.save_pretrained(tmp_path / "adapter")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **lora)).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter", **saving or {})
    return tmp_path / "adapter", model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "mistral",
            {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        ),
        (
            "llama",
            {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        ),
        ("llama", {"target_modules": ["v_proj", "embed_tokens"], "use_rslora": True}),
        ("llama", {"target_modules": ["v_proj"]}),
        ("gemma3", {"target_modules": ["o_proj", "embed_tokens"], "modules_to_save": ["norm"]}),
        (
            "mistral",
            {
                "target_modules": ["k_proj", "embed_tokens", "lm_head"],
                "rank_pattern": {"layers.1.self_attn.k_proj": 3},
                "alpha_pattern": {"lm_head": 1},
            },
        ),
        ("t5", {"target_modules": ["q", "wo"], "adds_tokens": False}),
    ],
)
def test_an_adapter_gives_the_scores_of_peft(tmp_path, kind, options, backend):
    folder, model = tuned(tmp_path, kind, **options)
    table = checkpoints.token_map(folder if options.get("adds_tokens", True) else tmp_path / "base")
    assert_answers_as(model, folder, table, backend)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_adapter_that_lacks_its_new_tokens_output_rows_is_refused(tmp_path, backend):
    saving = {"save_embedding_layers": False}
    folder, model = tuned(
        tmp_path, "mistral", target_modules=["q_proj"], modules_to_save=["embed_tokens"], saving=saving
    )
    with pytest.raises(ValueError, match="both layers in modules_to_save"):
        assert_answers_as(model, folder, None, backend)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("setting", [{"use_dora": True}, {"trainable_token_indices": list(range(24, 63))}])
def test_other_adapters_need_pytorch(tmp_path, setting):
    folder, model = tuned(tmp_path, "llama", target_modules=["q_proj"], **setting)
    with pytest.raises(ValueError, match=f"{next(iter(setting))}.*--backend=torch"):
        assert_answers_as(model, folder, None, "jax")
    assert_answers_as(model, folder, checkpoints.token_map(folder), "torch")


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_were_saved_from_a_compiled_model(tmp_path, backend):
    folder = checkpoints.write(tmp_path, "mistral")
    model = checkpoints.load_torch(checkpoints.write(tmp_path / "plain", "mistral"))
    weights = load_file(folder / "model.safetensors")
    renamed = {
        f"_orig_mod.{name}".replace("layers.1.", "layers.1._orig_mod."): weight
        for name, weight in weights.items()
    }
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    assert_answers_as(model, folder, checkpoints.token_map(folder), backend)


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [1.5, 3, 6, 9], "original_max_position_embeddings": 12}


@pytest.mark.parametrize(
    "settings",
    [
        {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
        {
            "max_position_embeddings": 48,
            "rope_parameters": {"rope_type": "longrope", "factor": 4.0, **LONGROPE},
        },
    ],
)
def test_rescaled_positions_depend_on_no_other_prompt(tmp_path, settings):
    folder = checkpoints.write(tmp_path, "llama", **settings)
    model, table = checkpoints.load_torch(folder), checkpoints.token_map(folder)
    constraint = sharding.place(sd.build_index(IDS, checkpoints.CODES))
    prompts = [np.random.default_rng(0).integers(3, 60, length).tolist() for length in (40, 3, 11, 20)]
    together = hf.beam_search(model, constraint, prompts, beam_size=3, token_map=table)
    scored = hf.score(model, constraint, prompts, ids=together.tokens, token_map=table)
    np.testing.assert_allclose(scored.scores, together.scores, atol=1e-3)
    for request, prompt in enumerate(prompts):
        for one_id, score in support.found(together, request):
            tokens = table[np.arange(4), one_id].tolist()
            assert score == pytest.approx(one_token_at_a_time(folder, prompt, tokens), abs=1e-3)


def one_token_at_a_time(folder, prompt, tokens):
    """As a fresh model decodes. Under longrope, which has two sets of rates, no cached key may have the other set."""
    model = checkpoints.load_torch(folder)
    caches = json.loads((folder / "config.json").read_text())["rope_parameters"]["rope_type"] == "dynamic"
    total, cache, unseen = 0, None, prompt
    for token in tokens:
        with torch.no_grad():
            output = model(torch.tensor([unseen]), cache=cache)
        total += output.logits[0, -1].log_softmax(0)[token].item()
        cache, unseen = (output.past_key_values, [token]) if caches else (None, [*unseen, token])
    return total
