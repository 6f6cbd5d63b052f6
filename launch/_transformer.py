"""A small causal transformer with seeded, untrained weights, for trying the launcher and for benchmarks.

The prompt's keys and values are held once a request, among the step's params. Only those of an ID's own
tokens are in the cache that follows the beams.

Shape letters: B requests, K beams, P prompt tokens, T cached tokens, H heads, D a head's size, E = H * D.
"""

import functools
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

from static_dist._constraint import Position
from static_dist._search import Model

LAYERS, HEADS, WIDTH = 2, 4, 128
MIN_VOCAB_SIZE = 256


def make_model(length: int, vocab_size: int, seed: int = 0) -> Model:
    """The levels share one set of codes, which are also the prompt's tokens."""
    rng = np.random.default_rng(seed)
    vocab_size = max(vocab_size, MIN_VOCAB_SIZE)

    def weights(rows: int, columns: int) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) * np.float32(rows**-0.5)

    shapes = {
        "qkv": (WIDTH, 3 * WIDTH),
        "out": (WIDTH, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    params = {
        "embed": rng.standard_normal((vocab_size + 1, WIDTH), np.float32),  # the last row opens a prompt
        "layers": [{name: weights(*shape) for name, shape in shapes.items()} for _ in range(LAYERS)],
        "unembed": weights(WIDTH, vocab_size),
    }
    return Model(
        params=params, prefill=functools.partial(prefill, length=length), step=step, vocab_size=vocab_size
    )


def prefill(
    params: Any, prompts: jax.Array, lengths: jax.Array, *, length: int
) -> tuple[jax.Array, Any, Any]:
    tokens = jnp.pad(prompts, ((0, 0), (1, 0)), constant_values=len(params["embed"]) - 1)
    places = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    x = _embed(params, tokens, places)
    shared = []
    for layer in params["layers"]:
        queries, keys, values = _project(layer, x)
        shared.append((keys, values))
        x = _mix(layer, x, jax.nn.dot_product_attention(queries, keys, values, is_causal=True))
    last = jnp.take_along_axis(x, lengths[:, None, None], axis=1)[:, 0]
    empty = jnp.zeros((len(tokens), max(1, length - 1), HEADS, WIDTH // HEADS))
    step_params = {**params, "prompt": shared, "lengths": lengths + 1}
    return _norm(last) @ params["unembed"], step_params, [(empty, empty)] * LAYERS


def step(params: Any, cache: Any, tokens: jax.Array, position: Position) -> tuple[jax.Array, Any]:
    lengths = params["lengths"][:, None]
    x = _embed(params, tokens, lengths + position - 1)
    updated = []
    for layer, (prompt_keys, prompt_values), cached in zip(
        params["layers"], params["prompt"], cache, strict=True
    ):
        queries, *new = _project(layer, x)
        keys, values = (old.at[:, :, position - 1].set(entry) for old, entry in zip(cached, new, strict=True))
        updated.append((keys, values))
        size = prompt_keys.shape[1]
        places = jnp.arange(size + keys.shape[2], dtype=jnp.int32)[None]
        visible = jnp.where(places < size, places < lengths, places - size < position)
        affinity = jnp.concatenate(
            [jnp.einsum("bkhd,bphd->bkhp", queries, prompt_keys), (queries[:, :, None] * keys).sum(-1).mT], -1
        )
        attention = jax.nn.softmax(affinity * queries.shape[-1] ** -0.5, where=visible[:, None, None])
        attended = jnp.einsum("bkhp,bphd->bkhd", attention[..., :size], prompt_values)
        x = _mix(layer, x, attended + (attention[..., size:].mT[..., None] * values).sum(2))
    return _norm(x) @ params["unembed"], updated


def _embed(params: Any, tokens: jax.Array, places: jax.Array) -> jax.Array:
    angles = (
        places[..., None].astype(jnp.float32)
        * np.geomspace(1, 1e-4, WIDTH // 2, dtype=np.float32)[None, None]
    )
    return jnp.asarray(params["embed"])[tokens] + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def _project(layer: Any, x: jax.Array) -> jax.Array:
    return einops.rearrange(_norm(x) @ layer["qkv"], "b k (three h d) -> three b k h d", three=3, h=HEADS)


def _mix(layer: Any, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += einops.rearrange(attended, "b k h d -> b k (h d)") @ layer["out"]
    return x + jax.nn.relu(_norm(x) @ layer["up"]) @ layer["down"]


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
