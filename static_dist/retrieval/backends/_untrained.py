"""A small causal transformer with seeded, untrained weights, for trying the commands and for benchmarks.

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
from jax import lax

from static_dist._constraint import Position
from static_dist._search import Model

LAYERS = 2
HEADS = 4
WIDTH = 128
MIN_VOCAB_SIZE = 256
_QUERY_BLOCK = 256  # prompt tokens that attend at a time, which keeps memory linear in the prompt

Params = dict[str, Any]
_LayerWeights = dict[str, jax.Array]
Cache = list[tuple[jax.Array, jax.Array]]  # for each layer, keys and values [B, K, T, H, D]


def untrained_model(length: int, vocab_size: int, seed: int = 0) -> Model:
    """For IDs of `length` tokens. The levels share one set of codes, which are also the prompt's tokens."""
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


@jax.default_matmul_precision("highest")  # by default, accelerators round float32 operands to fewer bits
def prefill(
    params: Params, prompts: jax.Array, lengths: jax.Array, *, length: int
) -> tuple[jax.Array, Params, Cache]:
    tokens = jnp.pad(prompts, ((0, 0), (1, 0)), constant_values=len(params["embed"]) - 1)
    x = _embed(params, tokens, jnp.arange(tokens.shape[1], dtype=jnp.int32)[None])
    prompt_cache = []
    for layer in params["layers"]:
        queries, keys, values = _project(layer, x)
        prompt_cache.append((keys, values))
        x = _finish_layer(layer, x, _causal_attention(queries, keys, values))
    last = jnp.take_along_axis(x, lengths[:, None, None], axis=1)[:, 0]
    empty = jnp.zeros((len(tokens), max(1, length - 1), HEADS, WIDTH // HEADS))
    step_params = {**params, "prompt": prompt_cache, "lengths": lengths + 1}
    return _norm(last) @ params["unembed"], step_params, [(empty, empty)] * LAYERS


@jax.default_matmul_precision("highest")
def step(params: Params, cache: Cache, tokens: jax.Array, position: Position) -> tuple[jax.Array, Cache]:
    lengths = params["lengths"][:, None]
    x = _embed(params, tokens, lengths + position - 1)
    updated = []
    for layer, (prompt_keys, prompt_values), (keys, values) in zip(
        params["layers"], params["prompt"], cache, strict=True
    ):
        queries, new_keys, new_values = _project(layer, x)
        keys = keys.at[:, :, position - 1].set(new_keys)
        values = values.at[:, :, position - 1].set(new_values)
        updated.append((keys, values))
        width = prompt_keys.shape[1]
        columns = jnp.arange(width + keys.shape[2], dtype=jnp.int32)[None]
        visible = jnp.where(columns < width, columns < lengths, columns - width < position)
        affinity = jnp.concatenate(
            [jnp.einsum("bkhd,bphd->bkhp", queries, prompt_keys), (queries[:, :, None] * keys).sum(-1).mT], -1
        )
        attention = jax.nn.softmax(affinity * queries.shape[-1] ** -0.5, where=visible[:, None, None])
        from_prompt = jnp.einsum("bkhp,bphd->bkhd", attention[..., :width], prompt_values)
        from_beam = (attention[..., width:].mT[..., None] * values).sum(2)
        x = _finish_layer(layer, x, from_prompt + from_beam)
    return _norm(x) @ params["unembed"], updated


def _causal_attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """All three, and the result, are [B, P, H, D]."""
    positions = jnp.arange(queries.shape[1], dtype=jnp.int32)

    def attend(query_and_position: tuple[jax.Array, jax.Array]) -> jax.Array:
        query, position = query_and_position
        affinity = jnp.einsum("bhd,bphd->bhp", query, keys) * query.shape[-1] ** -0.5
        attention = jax.nn.softmax(affinity, where=(positions <= position)[None, None])
        return jnp.einsum("bhp,bphd->bhd", attention, values)

    return lax.map(attend, (queries.swapaxes(0, 1), positions), batch_size=_QUERY_BLOCK).swapaxes(0, 1)


def _embed(params: Params, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    frequencies = np.geomspace(1, 1e-4, WIDTH // 2, dtype=np.float32)
    angles = positions[..., None].astype(jnp.float32) * frequencies[None, None]
    return jnp.asarray(params["embed"])[tokens] + jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


def _project(layer: _LayerWeights, x: jax.Array) -> jax.Array:
    return einops.rearrange(_norm(x) @ layer["qkv"], "b k (three h d) -> three b k h d", three=3, h=HEADS)


def _finish_layer(layer: _LayerWeights, x: jax.Array, attended: jax.Array) -> jax.Array:
    x += einops.rearrange(attended, "b k h d -> b k (h d)") @ layer["out"]
    return x + jax.nn.relu(_norm(x) @ layer["up"]) @ layer["down"]


def _norm(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
