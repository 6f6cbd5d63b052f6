"""Writes a Llama with random weights as a Hugging Face folder, without transformers or PyTorch."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors.numpy
import tokenizers

START = "<s>"
_SPECIAL_TOKENS = {"bos_token": START, "unk_token": "<unk>", "pad_token": "<pad>"}
_HEAD_SIZE = 32


def write_tokenizer(folder: Path, code_names: Iterable[str]) -> tokenizers.Tokenizer:
    """Adds the codes' tokens in sorted-string order, as most public checkpoints do: <a_10> comes before <a_2>."""
    special = {token: number for number, token in enumerate(_SPECIAL_TOKENS.values())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(special, _SPECIAL_TOKENS["unk_token"]))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(sorted(set(code_names)))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, special[START])]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return tokenizer


def write_model(
    folder: Path, tokenizer: tokenizers.Tokenizer, *, layers: int, width: int, rng: np.random.Generator
) -> None:
    vocab_size = tokenizer.get_vocab_size()
    inner_width = 2 * width
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // _HEAD_SIZE,
        "rope_theta": 1000.0,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.token_to_id(START),
        "pad_token_id": tokenizer.token_to_id(_SPECIAL_TOKENS["pad_token"]),
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return rng.normal(scale=0.5 * inputs**-0.5, size=(outputs, inputs)).astype(np.float32)

    ones = np.ones(width, np.float32)
    weights = {"model.embed_tokens.weight": matrix(vocab_size, width), "model.norm.weight": ones}
    for number in range(layers):
        layer = {
            "input_layernorm": ones,
            "self_attn.q_proj": matrix(width, width),
            "self_attn.k_proj": matrix(width, width),
            "self_attn.v_proj": matrix(width, width),
            "self_attn.o_proj": matrix(width, width) / 10,  # so that a layer changes little at first
            "post_attention_layernorm": ones,
            "mlp.gate_proj": matrix(inner_width, width),
            "mlp.up_proj": matrix(inner_width, width),
            "mlp.down_proj": matrix(width, inner_width) / 10,
        }
        weights |= {f"model.layers.{number}.{name}.weight": values for name, values in layer.items()}
    safetensors.numpy.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
