"""A small transformer over a user's Semantic IDs, with a head that spells out the next one.

An item enters as the sum of its codes' vectors, and a code's logit is a product with its vector. So an item that
was never trained on still lies near those that read like it. Two things that serve warm items hurt cold ones, and
are left out: the head does not see an ID's earlier codes, with which it would learn the warm IDs by heart; and how
common each code is goes into the training loss only, so that the model need not learn it.

Shape letters: B users, T items of history, L levels, E the width.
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

_WIDTH = 96
_HEADS = 4
_LAYERS = 2
_BATCH = 128
_RATE = 4e-3
_DECAY = 0.1


def train(
    windows: np.ndarray, codes: np.ndarray, books: np.ndarray, steps: int, warm: np.ndarray | None
) -> dict[str, np.ndarray]:
    """With `warm`, the loss is normalized over the codes that lead to those items."""
    allowed = None if warm is None else sharding.place(sd.build_index(codes[warm], CODES))
    books = books / np.linalg.norm(books[np.arange(LEVELS), codes].sum(1), axis=1).mean() * LATENT**0.5

    targeted = codes[windows[:, 1:][windows[:, 1:] != NO_ITEM]]
    popularity = np.log([np.bincount(level, minlength=CODES) + 1 for level in targeted.T], dtype=np.float32)

    def loss(params: Any, batch: Any) -> jax.Array:
        ids, real, allowed = batch
        params = params | {"books": jnp.asarray(books)}
        targets = ids[:, 1:]
        states = _encode(params, ids[:, :-1])
        logits = jnp.stack([_logits(params, states, n) for n in range(LEVELS)], 2) + popularity[None, None]
        if allowed is not None:
            masks = allowed.sequence_masks(targets.reshape(-1, LEVELS))
            logits = jnp.where(masks.reshape(logits.shape), logits, -jnp.inf)
        chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)
        return -chosen.sum((2, 3)).mean(where=real[:, 1:])

    def batch_of(rng: np.random.Generator) -> Any:
        items = rng.choice(windows, _BATCH)
        return codes[np.where(items == NO_ITEM, items[:, :1], items)], items != NO_ITEM, allowed

    params = fit("recommender", loss, _initial(), batch_of, steps=steps, rate=_RATE, decay=_DECAY)
    return params | {"books": books}


def prefill(params: Any, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Any, Any]:
    counts = jnp.maximum(1, lengths // LEVELS)[:, None]
    places = jnp.maximum(0, counts - HISTORY) + jnp.arange(HISTORY)[None]
    items = jnp.take_along_axis(prompts.reshape(len(prompts), -1, LEVELS), places[..., None], 1, mode="clip")
    state = jnp.take_along_axis(_encode(params, items), jnp.minimum(counts, HISTORY)[..., None] - 1, 1)
    return _logits(params, state, 0)[:, 0], (params, state), ()


def step(shared: Any, cache: Any, tokens: jax.Array, position: Any) -> tuple[jax.Array, Any]:
    params, state = shared
    return jnp.broadcast_to(_logits(params, state, position), (*tokens.shape, CODES)), cache


def _initial() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "item": weights(rng, LATENT, _WIDTH),
        "place": weights(rng, HISTORY, _WIDTH, scale=0.3),
        "qkv": weights(rng, _LAYERS, _WIDTH, 3 * _WIDTH),
        "out": weights(rng, _LAYERS, _WIDTH, _WIDTH, scale=0.3),
        "up": weights(rng, _LAYERS + 1, _WIDTH, 2 * _WIDTH),
        "down": weights(rng, _LAYERS + 1, 2 * _WIDTH, _WIDTH, scale=0.3),
        "level": weights(rng, LEVELS, _WIDTH, scale=0.3),
        "query": weights(rng, _WIDTH, LATENT, scale=0.1),
        "recency": np.zeros((HISTORY, HISTORY), np.float32),
        "gain": np.full(LEVELS, 0.1, np.float32),
    }


def _encode(params: Any, ids: jax.Array) -> jax.Array:
    """[B, T, E + LATENT]: after each item of `ids` [B, T, L], the user's state and a mean of the items so far."""
    items = params["books"][jnp.arange(LEVELS)[None, None], ids].sum(2)
    x = items @ params["item"] + params["place"][None]
    for layer in range(_LAYERS):
        qkv = einops.rearrange(_norm(x) @ params["qkv"][layer], "b t (n h d) -> n b t h d", n=3, h=_HEADS)
        attended = jax.nn.dot_product_attention(*qkv, is_causal=True)
        x = _mix(params, layer, x + attended.reshape(x.shape) @ params["out"][layer])
    shares = jax.nn.softmax(params["recency"], where=jnp.tri(HISTORY, dtype=bool))
    return jnp.concatenate([_norm(x), jnp.einsum("ts,bsl->btl", shares, items)], -1)


def _logits(params: Any, states: jax.Array, level: Any) -> jax.Array:
    """[B, T, CODES]"""
    x, mean = jnp.split(states, [_WIDTH], -1)
    query = _mix(params, _LAYERS, x + params["level"][level][None, None]) @ params["query"]
    return (query + params["gain"][level] * mean) @ params["books"][level].T


def _mix(params: Any, layer: int, x: jax.Array) -> jax.Array:
    return x + jax.nn.relu(_norm(x) @ params["up"][layer]) @ params["down"][layer]


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
