"""A small Llama, as it is trained. `static_dist.models` runs the same weights, but is made for searching.

This pass takes several users in a row, and scores only the codes of the level that is next. Weights have transformers'
names. Shape letters: B rows, I items in a row, L levels, T = I × L tokens, V codes, E the width.
"""

import dataclasses
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

Weights = dict[str, Any]

START = 0  # the token before a user's first item
HEAD_SIZE = 32
ROPE_THETA = 1000.0
EPSILON = 1e-6
EMBEDDING = "model.embed_tokens.weight"


@dataclasses.dataclass(frozen=True)
class Shape:
    width: int
    layers: int

    @property
    def inner_width(self) -> int:
        return 3 * self.width

    @property
    def layer_weights(self) -> int:
        """How many numbers the layers' matrices hold."""
        return self.layers * self.width * (4 * self.width + 3 * self.inner_width)


def initial_weights(shape: Shape, tokens: int, rng: np.random.Generator) -> Weights:
    def matrix(outputs: int, inputs: int) -> np.ndarray:
        return rng.normal(scale=0.5 * inputs**-0.5, size=(outputs, inputs)).astype(np.float32)

    width = shape.width
    weights = {EMBEDDING: matrix(tokens, width), "model.norm.weight": np.ones(width, np.float32)}
    for number in range(shape.layers):
        layer = {
            "input_layernorm": np.ones(width, np.float32),
            "self_attn.q_proj": matrix(width, width),
            "self_attn.k_proj": matrix(width, width),
            "self_attn.v_proj": matrix(width, width),
            "self_attn.o_proj": matrix(width, width) / 10,  # so that a layer changes little at first
            "post_attention_layernorm": np.ones(width, np.float32),
            "mlp.gate_proj": matrix(shape.inner_width, width),
            "mlp.up_proj": matrix(shape.inner_width, width),
            "mlp.down_proj": matrix(width, shape.inner_width) / 10,
        }
        weights |= {f"model.layers.{number}.{name}.weight": values for name, values in layer.items()}
    return weights


def loss(
    weights: Weights, token_map: jax.Array, codes: jax.Array, starts: jax.Array, place: jax.Array
) -> jax.Array:
    """The mean of an ID's negative log-probability over the whole vocabulary.

    That is the one among its levels' codes, plus what the model spills on other tokens. The spill soon is nearly
    nothing and costs L times as much, so it is estimated from the items at one `place` of the rows.

    Args:
      token_map: int [L, V].
      codes: int [B, I, L].
      starts: bool [B, I].
    """
    tokens = token_map[jnp.arange(len(token_map))[None, None], codes]
    hidden = _hidden(weights, tokens, starts)
    table = weights[EMBEDDING]
    by_level = einops.rearrange(hidden, "b i l e -> l (b i) e") @ table[token_map].swapaxes(1, 2)
    totals = einops.rearrange(jax.nn.logsumexp(by_level, -1), "l (b i) -> b i l", b=len(codes))
    spill = jax.nn.logsumexp(hidden[:, place] @ table.T, -1) - totals[:, place]
    return (totals - (hidden * table[tokens]).sum(-1)).sum(-1).mean() + spill.sum(-1).mean()


def _hidden(weights: Weights, tokens: jax.Array, starts: jax.Array) -> jax.Array:
    """[B, I, L, E]: the output layer's input before each of `tokens` [B, I, L]."""
    rows, _, levels = tokens.shape
    before = jnp.roll(tokens.reshape(rows, -1), 1, axis=1).reshape(tokens.shape)
    before = jnp.where(starts[..., None] & (jnp.arange(levels) == 0)[None, None], START, before)
    users = jnp.repeat(jnp.cumsum(starts, axis=1), levels, axis=1)
    sees = (users[:, :, None] == users[:, None]) & jnp.tri(users.shape[1], dtype=bool)[None]
    bias = jnp.where(sees, 0, -1e9)[:, None]

    x = weights[EMBEDDING][before.ravel()]
    for name in sorted(weights):
        if name.endswith(".input_layernorm.weight"):
            x = _layer(weights, name.removesuffix("input_layernorm.weight"), x, bias)
    return _norm(x, weights["model.norm.weight"]).reshape(*tokens.shape, -1)


def _layer(weights: Weights, prefix: str, x: jax.Array, bias: jax.Array) -> jax.Array:
    """`x` is [B × T, E], and `bias` [B, 1, T, T]."""

    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{prefix}{name}_proj.weight"].T

    normed = _norm(x, weights[f"{prefix}input_layernorm.weight"])
    queries, keys, values = (
        einops.rearrange(
            linear(f"self_attn.{name}", normed), "(b t) (h d) -> b h t d", b=len(bias), d=HEAD_SIZE
        )
        for name in "qkv"
    )
    attended = (
        jax.nn.softmax((_turned(queries) * HEAD_SIZE**-0.5) @ _turned(keys).swapaxes(2, 3) + bias) @ values
    )
    x += linear("self_attn.o", einops.rearrange(attended, "b h t d -> (b t) (h d)"))
    normed = _norm(x, weights[f"{prefix}post_attention_layernorm.weight"])
    return x + linear("mlp.down", jax.nn.silu(linear("mlp.gate", normed)) * linear("mlp.up", normed))


def _turned(x: jax.Array) -> jax.Array:
    """RoPE. Only distances matter to it, so a user may start anywhere in a row."""
    rates = ROPE_THETA ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = np.outer(np.arange(x.shape[2]), rates).astype(np.float32)[None, None]
    cos, sin = np.cos(angles), np.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * scale[None]
