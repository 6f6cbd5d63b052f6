"""A small transformer over a user's Semantic IDs, with a head that spells out the next one.

An item enters as the sum of its codes' vectors, and a code's logit is a product with its vector. So an item that
was never trained on still lies near those that read like it.

Shape letters: B users, T items of history, K beams or targets, L levels, E the width.
"""

from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np

import static_dist as sd
from examples.cold_start.data import HISTORY, NO_ITEM
from examples.cold_start.fitting import fit, weights
from examples.cold_start.rqvae import CODES, LATENT, LEVELS
from static_dist import sharding

_WIDTH, _HEADS, _LAYERS, _BATCH = 96, 4, 2, 128
RATE, DECAY, NOISE = 4e-3, 0.1, 0.0


def train(
    windows: np.ndarray, codes: np.ndarray, books: np.ndarray, steps: int, warm: np.ndarray | None
) -> dict[str, np.ndarray]:
    """With `warm`, the loss is normalized over the codes that lead to those items."""
    allowed = None if warm is None else sharding.place(sd.build_index(codes[warm], CODES))
    books = books / np.linalg.norm(books[np.arange(LEVELS), codes].sum(1), axis=1).mean() * LATENT**0.5

    def loss(params: Any, batch: Any, key: jax.Array) -> jax.Array:
        ids, real, allowed = batch
        params, targets = params | {"books": jnp.asarray(books)}, ids[:, 1:]
        states, vectors = _encode(params, ids[:, :-1]), _vectors(params, targets)
        prefixes = vectors.cumsum(2) - vectors
        logits = jnp.stack([_logits(params, states, prefixes[:, :, n], n) for n in range(LEVELS)], 2)
        if allowed is not None:
            masks = allowed.sequence_masks(targets.reshape(-1, LEVELS))
            logits = jnp.where(masks.reshape(logits.shape), logits, -jnp.inf)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)
        return -chosen.sum((2, 3)).mean(where=real[:, 1:])

    def batch_of(rng: np.random.Generator) -> Any:
        items = rng.choice(windows, _BATCH)
        return codes[np.where(items == NO_ITEM, items[:, :1], items)], items != NO_ITEM, allowed

    params = fit("recommender", loss, _initial(), batch_of, steps=steps, rate=RATE, decay=DECAY)
    return params | {"books": books}


def prefill(params: Any, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Any, Any]:
    counts = jnp.maximum(1, lengths // LEVELS)[:, None]
    places = jnp.maximum(0, counts - HISTORY) + jnp.arange(HISTORY)[None]
    items = jnp.take_along_axis(prompts.reshape(len(prompts), -1, LEVELS), places[..., None], 1, mode="clip")
    state = jnp.take_along_axis(_encode(params, items), jnp.minimum(counts, HISTORY)[..., None] - 1, 1)
    prefix = jnp.zeros((len(prompts), LATENT))
    return _logits(params, state, prefix[:, None], 0)[:, 0], (params, state), prefix


def step(shared: Any, prefix: jax.Array, tokens: jax.Array, position: Any) -> tuple[jax.Array, jax.Array]:
    """The cache is the sum of the vectors of a beam's codes."""
    params, state = shared
    prefix += params["books"][position - 1, tokens]
    return _logits(params, state, prefix, position), prefix


def _initial() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "item": weights(rng, LATENT, _WIDTH),
        "place": weights(rng, HISTORY, _WIDTH, scale=0.3),
        "qkv": weights(rng, _LAYERS, _WIDTH, 3 * _WIDTH),
        "out": weights(rng, _LAYERS, _WIDTH, _WIDTH, scale=0.3),
        "up": weights(rng, _LAYERS + 1, _WIDTH, 2 * _WIDTH),
        "down": weights(rng, _LAYERS + 1, 2 * _WIDTH, _WIDTH, scale=0.3),
        "prefix": weights(rng, LATENT, _WIDTH),
        "level": weights(rng, LEVELS, _WIDTH, scale=0.3),
        "query": weights(rng, _WIDTH, LATENT, scale=0.1),
        "bias": np.zeros((LEVELS, CODES), np.float32),
    }


def _vectors(params: Any, ids: jax.Array) -> jax.Array:
    """[B, T, L, LATENT]"""
    return params["books"][jnp.arange(LEVELS)[None, None], ids]


def _encode(params: Any, ids: jax.Array) -> jax.Array:
    """[B, T, E]: the user's state after each item of `ids` [B, T, L]."""
    x = _vectors(params, ids).sum(2) @ params["item"] + params["place"][None]
    for layer in range(_LAYERS):
        qkv = einops.rearrange(_norm(x) @ params["qkv"][layer], "b t (n h d) -> n b t h d", n=3, h=_HEADS)
        attended = jax.nn.dot_product_attention(*qkv, is_causal=True)
        x = _mix(params, layer, x + attended.reshape(x.shape) @ params["out"][layer])
    return _norm(x)


def _logits(params: Any, states: jax.Array, prefixes: jax.Array, level: Any) -> jax.Array:
    """[B, K, CODES]"""
    x = _mix(params, _LAYERS, states + prefixes @ params["prefix"] + params["level"][level][None, None])
    return x @ params["query"] @ params["books"][level].T + params["bias"][level][None, None]


def _mix(params: Any, layer: int, x: jax.Array) -> jax.Array:
    return x + jax.nn.relu(_norm(x) @ params["up"][layer]) @ params["down"][layer]


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
