"""Tiny random checkpoints with code tokens, and plain Python searches over transformers' logits.

`write` and `load_torch` need PyTorch. Without it, `write_with_numpy` and `NumpyLlama` take their places.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

LENGTH = 4
CODES = 12  # enough that "<a_10>" sorts before "<a_2>"
PAD, END, UNKNOWN = range(3)
WORDS = ["<pad>", "</s>", "<unk>", "<|sid_begin|>", "<|sid_end|>", "user", "assistant", "system", ":", ","]
WORDS += [
    ".",
    "?",
    "the",
    "a",
    "bought",
    "likes",
    "next",
    "item",
    "what",
    "is",
    "red",
    "blue",
    "comb",
    "soap",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} : {{ message.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant :{% endif %}"
)
PROMPTS = [[5, 14, 12, 20, 22, 9, 13, 21, 23, 10, 16], [18, 19, 16], [7], [5, 15, 13, 23, 10, 16, 17]]

_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": PAD}
_BART = {
    "d_model": 32,
    **{f"{stack}_layers": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 40 for stack in ("encoder", "decoder")},
    "decoder_start_token_id": END,
    "forced_eos_token_id": None,
}
_TRAINED = {"original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_TRAINED}

_GEMMA = {**_DECODER, "head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 3, "num_hidden_layers": 3}

# Each kind's model type and settings. The windows are shorter than the longer prompts.
KINDS = {
    "llama": ("llama", {**_DECODER, "tie_word_embeddings": True}),
    "llama-biased": (
        "llama",
        {**_DECODER, "attention_bias": True, "mlp_bias": True, "rope_parameters": _LLAMA3},
    ),
    "mistral": (
        "mistral",
        {**_DECODER, "sliding_window": 2, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "qwen2": ("qwen2", {**_DECODER, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": (
        "qwen3",
        {
            **_DECODER,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 16,
            "max_position_embeddings": 256,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, **_TRAINED},
        },
    ),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "t5": ("t5", {**_T5, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}),
    "t5-gated": (
        "t5",
        {**_T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
    ),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "bart": ("bart", _BART),
}
JAX_KINDS = [kind for kind in KINDS if kind not in ("gpt2", "bart")]


def catalog(count=60, seed=0):
    """Distinct IDs [n, LENGTH]. The last level uses only codes 0 to 2, so its others get no token."""
    ids = np.random.default_rng(seed).integers(0, CODES, (count, LENGTH))
    ids[:, -1] %= 3
    return np.unique(ids, axis=0)


def spell(one_id):
    return [f"<{chr(ord('a') + level)}_{code}>" for level, code in enumerate(one_id)]


def code_tokens(ids):
    """In the order in which the usual recipe adds them."""
    return sorted({token for one_id in np.asarray(ids).tolist() for token in spell(one_id)})


def write_tokenizer(folder, ids, *, appends_end=False):
    """A tokenizer of `WORDS` and the codes that `ids` use, with a chat template. Returns its size."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:5])
    tokenizer.add_tokens(code_tokens(ids))
    if appends_end:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer.get_vocab_size()


def token_map(folder, length=LENGTH, vocab_size=CODES):
    """int32 [length, vocab_size], from the folder's tokenizer; -1 for a code without a token."""
    vocabulary = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).get_vocab()
    by_code = [[vocabulary.get(token, -1) for token in spell([code] * length)] for code in range(vocab_size)]
    return np.array(by_code, np.int32).T


def padded(prompts):
    """int32 prompts [batch, width], with zeros on the right, and their lengths."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    return np.array(
        [[*prompt] + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32
    ), lengths


def write_with_numpy(folder, ids=None, *, seed=0, dtype=np.float32, inner=40, words=None, **settings):
    """A tied Llama checkpoint with its tokenizer, made without PyTorch. `settings` go into config.json.

    `words` is a `tokenizer.json` to use in place of the usual one.
    """
    if words is None:
        vocab_size = write_tokenizer(folder, catalog() if ids is None else ids)
    else:
        Path(folder).mkdir()
        vocab_size = tokenizers.Tokenizer.from_file(str(shutil.copy(words, folder))).get_vocab_size()
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": vocab_size,
        "tie_word_embeddings": True,
        "eos_token_id": END,
        **_DECODER,
        "intermediate_size": inner,
    }
    width = config["hidden_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    in_layer = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (vocab_size, width), "norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    rng = np.random.default_rng(seed)
    weights = {
        f"model.{name}.weight": _random(rng, name, shape).astype(dtype) for name, shape in shapes.items()
    }
    save_file(weights, str(Path(folder, "model.safetensors")), {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config | settings))
    return Path(folder)


def write(folder, kind, ids=None, *, seed=0, dtype="float32", max_shard_size="1GB", **settings):
    """A checkpoint of one of `KINDS` with its tokenizer, as transformers saves it. `settings` go to its config."""
    import torch
    import transformers

    model_type, usual = KINDS[kind]
    ids = catalog() if ids is None else ids
    size = write_tokenizer(folder, ids, appends_end=model_type in ("t5", "bart"))
    special = {"vocab_size": size, "pad_token_id": PAD, "bos_token_id": END, "eos_token_id": END}
    copied = json.loads(
        json.dumps(usual | special | settings)
    )  # transformers changes nested settings in place
    config = transformers.AutoConfig.for_model(model_type, **copied)
    model = _auto_class(config).from_config(config)
    if copied.get("tie_word_embeddings") is False:  # transformers 5 ties a new T5 regardless
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    # transformers starts biases at 0, norms at 1 and the rest near 0, which would hide most mistakes.
    rng = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(_random(rng, name, tuple(parameter.shape)))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def _random(rng, name, shape):
    values = rng.standard_normal(shape, np.float32)
    if len(shape) == 2:
        return values * np.float32(1.5 * shape[1] ** -0.5)
    return values * np.float32(0.3) + np.float32(0 if name.endswith("bias") else 1)


def _auto_class(config):
    import transformers

    return (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )


def on_gpu_if_any(model):
    import torch

    return model.cuda() if torch.cuda.is_available() else model


def load_torch(name):
    """transformers' model for a folder or a hub name, in float32."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    return _auto_class(config).from_pretrained(name, dtype=torch.float32).eval()


class NumpyLlama:
    """The model that `write_with_numpy` wrote, one head at a time in float64, with no cache."""

    def __init__(self, folder):
        stored = load_file(Path(folder, "model.safetensors"))
        self.weights = {name[len("model.") : -len(".weight")]: w.astype(float) for name, w in stored.items()}

    def logits(self, tokens):
        x = self.weights["embed_tokens"][tokens]
        for number in range(_DECODER["num_hidden_layers"]):
            layer = {
                name.split(".")[-1]: w for name, w in self.weights.items() if f"layers.{number}." in name
            }
            x = x + self._attend(layer, self._norm(x) * layer["input_layernorm"]) @ layer["o_proj"].T
            normed = self._norm(x) * layer["post_attention_layernorm"]
            gate = normed @ layer["gate_proj"].T
            x = x + (gate / (1 + np.exp(-gate)) * (normed @ layer["up_proj"].T)) @ layer["down_proj"].T
        return (self._norm(x) * self.weights["norm"]) @ self.weights["embed_tokens"].T

    @staticmethod
    def _norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    @staticmethod
    def _attend(layer, x):
        queries = np.split(x @ layer["q_proj"].T, _DECODER["num_attention_heads"], 1)
        keys, values = (
            np.split(x @ layer[f"{part}_proj"].T, _DECODER["num_key_value_heads"], 1) for part in "kv"
        )
        half = keys[0].shape[1] // 2
        turn = np.exp(1j * np.outer(np.arange(len(x)), 10_000.0 ** -(np.arange(half) / half)))
        heads = []
        for head, query in enumerate(queries):
            group = head * len(keys) // len(queries)
            query, key = ((v[:, :half] + 1j * v[:, half:]) * turn for v in (query, keys[group]))
            weights = np.tril(np.exp((query @ key.conj().T).real / np.sqrt(2 * half)))
            heads.append(weights / weights.sum(1, keepdims=True) @ values[group])
        return np.concatenate(heads, 1)


def logits_after(model, prompt, outputs):
    """float64 [n, T + 1, M]: the logits after the prompt and after each token of `outputs` [n, T], with no cache."""
    outputs = [[int(token) for token in output] for output in outputs]
    prompt = [int(token) for token in prompt]
    if isinstance(model, NumpyLlama):
        return np.array([model.logits(prompt + output)[len(prompt) - 1 :] for output in outputs])

    import torch

    with torch.no_grad(), model.device:
        if model.config.is_encoder_decoder:
            decoder = torch.tensor([[model.config.decoder_start_token_id, *output] for output in outputs])
            logits = model(input_ids=torch.tensor([prompt] * len(outputs)), decoder_input_ids=decoder).logits
        else:
            logits = model(torch.tensor([prompt + output for output in outputs])).logits[:, len(prompt) - 1 :]
    return logits.double().cpu().numpy()


def _log_probabilities(logits, level_tokens, allowed, normalize):
    """{code: log-probability} for the `allowed` codes."""
    over = {"vocab": slice(None), "level": level_tokens[level_tokens >= 0], "allowed": level_tokens[allowed]}
    total = np.logaddexp.reduce(logits[over[normalize]])
    return {code: logits[level_tokens[code]] - total for code in allowed}


def _next_codes(ids, prefix):
    return sorted({one_id[len(prefix)] for one_id in ids if tuple(one_id[: len(prefix)]) == prefix})


def teacher_forced_score(model, prompt, one_id, table, *, normalize="vocab", ids=None):
    """The log-probability of `one_id` under the token map `table`. "allowed" needs the catalog, `ids`."""
    one_id = tuple(int(code) for code in one_id)
    ids = [one_id] if ids is None else np.asarray(ids).tolist()
    logits = logits_after(model, prompt, [[table[level, code] for level, code in enumerate(one_id[:-1])]])[0]
    return sum(
        _log_probabilities(logits[level], table[level], _next_codes(ids, one_id[:level]), normalize)[code]
        for level, code in enumerate(one_id)
    )


def beam_search(model, prompt, ids, table, beam_size, *, normalize="vocab"):
    """[(ID, score)], best first, for IDs of one length. `beam_size` is one width or one for each level."""
    ids = np.asarray(ids).tolist()
    beams = [((), 0.0)]
    for level, width in enumerate(np.broadcast_to(beam_size, len(ids[0]))):
        outputs = [[table[at, code] for at, code in enumerate(prefix)] for prefix, _ in beams]
        grown = []
        for (prefix, score), logits in zip(beams, logits_after(model, prompt, outputs)[:, -1], strict=True):
            gains = _log_probabilities(logits, table[level], _next_codes(ids, prefix), normalize)
            grown += [((*prefix, code), score + gain) for code, gain in gains.items()]
        beams = sorted(grown, key=lambda beam: (-beam[1], beam[0]))[:width]
    return beams
