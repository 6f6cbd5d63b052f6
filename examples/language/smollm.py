"""SmolLM2, or any Llama model of one safetensors file with plain rotary positions.

The prompt's keys and values are held once a request. The cache that follows the beams has layers first and beams
flattened into the batch, as in most servers.

Shape letters: B requests, K beams or prompt tokens, P and T cached tokens, G groups of H heads of size D.
"""

import dataclasses
import functools
import json
import os
from pathlib import Path
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.flax import load_file

import static_dist as sd
from static_dist.launch import Model

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Sizes:
    groups: int
    head: int
    theta: float
    epsilon: float


def model_file(name: str, file: str) -> str:
    """From a folder, or from the Hugging Face hub."""
    return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)


def load(name: str, length: int) -> Model:
    """A model with room for outputs of `length` tokens."""
    config = json.loads(Path(model_file(name, "config.json")).read_bytes())
    rope = config.get("rope_parameters") or config
    scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    if config["model_type"] != "llama" or scaled or config.get("attention_bias") or config.get("mlp_bias"):
        raise ValueError(f"{name} is not a Llama model with plain rotary positions and no biases")
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    sizes = Sizes(config["num_key_value_heads"], head, rope["rope_theta"], config["rms_norm_eps"])
    stored = {
        key: np.asarray(x, np.float32) for key, x in load_file(model_file(name, "model.safetensors")).items()
    }
    parts = [key.removeprefix("model.layers.0.") for key in stored if key.startswith("model.layers.0.")]
    layers = range(config["num_hidden_layers"])
    params = {
        "embed": stored["model.embed_tokens.weight"],
        "unembed": stored.get("lm_head.weight"),  # None if it is tied to the embedding
        "norm": stored["model.norm.weight"],
        "layers": {
            part.split(".")[-2]: np.stack([stored.pop(f"model.layers.{n}.{part}").T for n in layers])
            for part in parts
        },
    }
    return Model(
        params=params,
        prefill=functools.partial(_prefill, sizes, length),
        step=functools.partial(_step, sizes),
        vocab_size=config["vocab_size"],
        reorder=sd.make_reorder(1),
    )


def factory(allowed: Any, mesh: Any) -> Model:
    """For `static-dist decode --model=examples.language.smollm:factory`."""
    return load(os.environ.get("LANGUAGE_MODEL", DEFAULT), allowed.length)


def _prefill(sizes: Sizes, length: int, params: Any, prompts: jax.Array, lengths: jax.Array) -> Any:
    places = lax.broadcasted_iota(jnp.int32, prompts.shape, 1)

    def layer(x: jax.Array, weights: Any) -> Any:
        queries, keys, values = _project(sizes, weights, x, places)
        heads = einops.rearrange(queries, "b k g h d -> b k (g h) d")
        return _mix(sizes, weights, x, jax.nn.dot_product_attention(heads, keys, values, is_causal=True)), (
            keys,
            values,
        )

    x, prompt = lax.scan(layer, jnp.take(params["embed"], prompts, 0), params["layers"])
    last = jnp.take_along_axis(x, lengths[:, None, None] - 1, 1, mode="clip")
    empty = jnp.zeros((len(prompt[0]), len(prompts), max(1, length - 1), sizes.groups, sizes.head))
    return _logits(sizes, params, last)[:, 0], (params, prompt, lengths), (empty, empty)


def _step(sizes: Sizes, shared: Any, cache: Any, tokens: jax.Array, position: Any) -> Any:
    params, prompt, lengths = shared
    width, lengths = prompt[0].shape[2], lengths[:, None]
    slots = jnp.arange(width + cache[0].shape[2])[None]
    visible = jnp.where(slots < width, slots < lengths, slots - width < position)[:, None, None, None]

    def layer(carry: Any, inputs: Any) -> Any:
        (x, cache), (number, weights, (prompt_keys, prompt_values)) = carry, inputs
        queries, *new = _project(sizes, weights, x, lengths + position - 1)
        cache = tuple(
            old.at[number, :, position - 1].set(einops.rearrange(entry, "b k g d -> (b k) g d"))
            for old, entry in zip(cache, new, strict=True)
        )
        keys, values = (
            einops.rearrange(part[number], "(b k) t g d -> b k t g d", b=len(x)) for part in cache
        )
        affinity = jnp.concatenate(
            [
                jnp.einsum("bkghd,bpgd->bkghp", queries, prompt_keys),
                jnp.einsum("bkghd,bktgd->bkght", queries, keys),
            ],
            -1,
        )
        attention = jax.nn.softmax(affinity * sizes.head**-0.5, where=visible)
        attended = jnp.einsum("bkghp,bpgd->bkghd", attention[..., :width], prompt_values)
        attended += jnp.einsum("bkght,bktgd->bkghd", attention[..., width:], values)
        return (_mix(sizes, weights, x, attended), cache), None

    layers = jnp.arange(len(cache[0])), params["layers"], prompt
    (x, cache), _ = lax.scan(layer, (jnp.take(params["embed"], tokens, 0), cache), layers)
    return _logits(sizes, params, x), cache


def _project(sizes: Sizes, weights: Any, x: jax.Array, places: jax.Array) -> tuple[jax.Array, ...]:
    """Queries [B, K, G, H, D], and keys and values [B, K, G, D]."""
    x = _norm(sizes, x, weights["input_layernorm"])
    queries, keys, values = (
        einops.rearrange(
            x @ weights[f"{part}_proj"], "b k (g h d) -> b k g h d", g=sizes.groups, d=sizes.head
        )
        for part in "qkv"
    )
    rates = sizes.theta ** -(np.arange(0, sizes.head, 2, dtype=np.float32) / sizes.head)
    angles = places[:, :, None, None, None].astype(jnp.float32) * rates.reshape(1, 1, 1, 1, -1)

    def rotated(vectors: jax.Array) -> jax.Array:
        (one, other), cos, sin = jnp.split(vectors, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([one * cos - other * sin, other * cos + one * sin], -1)

    return rotated(queries), rotated(keys)[:, :, :, 0], values[:, :, :, 0]


def _mix(sizes: Sizes, weights: Any, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += attended.reshape(*x.shape[:2], -1) @ weights["o_proj"]
    normed = _norm(sizes, x, weights["post_attention_layernorm"])
    return (
        x
        + (jax.nn.silu(normed @ weights["gate_proj"]) * (normed @ weights["up_proj"])) @ weights["down_proj"]
    )


def _logits(sizes: Sizes, params: Any, x: jax.Array) -> jax.Array:
    unembed = params["embed"] if params["unembed"] is None else params["unembed"]
    return jnp.einsum("bke,me->bkm", _norm(sizes, x, params["norm"]), unembed)


def _norm(sizes: Sizes, x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + sizes.epsilon) * scale[None, None]
