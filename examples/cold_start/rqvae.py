"""An RQ-VAE: it gives each vector a Semantic ID, by quantizing a latent and then each remainder in turn."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from examples.cold_start.fitting import fit, weights

LEVELS = 4
CODES = 256
LATENT = 64
_HIDDEN = 256
_BATCH = 512
_COMMITMENT = 0.25
_KMEANS_ROUNDS = 20


def semantic_ids(vectors: np.ndarray, warm: np.ndarray, steps: int) -> dict[str, np.ndarray]:
    """Trains on the warm items. Gives all items' `codes` [items, LEVELS], and `books` [LEVELS, CODES, LATENT]."""
    vectors = vectors - vectors[warm].mean(0)
    vectors = vectors / np.linalg.norm(vectors, axis=1).mean()
    rng = np.random.default_rng(0)
    known = vectors[warm]
    # Encoder and decoder start as a principal component analysis, and the books as k-means of what is left.
    axes = np.linalg.eigh(known.T @ known)[1][:, -LATENT:]
    params: dict[str, Any] = {"encoder": _network(rng, axes), "decoder": _network(rng, axes.T)}
    remainders = known @ axes
    books = []
    for _ in range(LEVELS):
        books.append(_kmeans(remainders, remainders[rng.choice(len(known), CODES, len(known) < CODES)]))
        remainders = remainders - books[-1][_nearest(remainders, books[-1])]
    params["books"] = jnp.stack(books)
    params = fit(
        "RQ-VAE", _loss, params, lambda rng: rng.choice(known, _BATCH), steps=steps, rate=1e-3, decay=0
    )
    codes, _ = _quantize(_apply(params["encoder"], vectors), jnp.asarray(params["books"]))
    return {"codes": np.asarray(codes), "books": params["books"]}


def _network(rng: np.random.Generator, linear: np.ndarray) -> dict[str, np.ndarray]:
    inputs, outputs = linear.shape
    return {
        "linear": linear,
        "up": weights(rng, inputs, _HIDDEN),
        "down": weights(rng, _HIDDEN, outputs, scale=0),
    }


def _apply(network: Any, x: Any) -> jax.Array:
    return x @ network["linear"] + jax.nn.relu(x @ network["up"]) @ network["down"]


def _nearest(points: Any, book: jax.Array) -> jax.Array:
    return ((book * book).sum(1)[None] - 2 * points @ book.T).argmin(1)


@jax.jit
def _kmeans(points: jax.Array, book: jax.Array) -> jax.Array:
    def improve(_: int, book: jax.Array) -> jax.Array:
        codes = _nearest(points, book)
        counts = jax.ops.segment_sum(jnp.ones_like(points[:, :1]), codes, CODES)
        return jnp.where(counts > 0, jax.ops.segment_sum(points, codes, CODES) / counts, book)

    return lax.fori_loop(0, _KMEANS_ROUNDS, improve, book)


def _quantize(latents: jax.Array, books: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The codes [N, LEVELS] and their vectors [N, LEVELS, LATENT]."""
    codes = []
    chosen = []
    for book in books:
        codes.append(_nearest(latents, book))
        chosen.append(book[codes[-1]])
        latents = latents - chosen[-1]
    return jnp.stack(codes, 1), jnp.stack(chosen, 1)


def _loss(params: Any, vectors: jax.Array) -> jax.Array:
    def distance(one: jax.Array, other: jax.Array) -> jax.Array:
        return ((one - other) ** 2).sum(-1).mean()

    fixed = lax.stop_gradient
    latents = _apply(params["encoder"], vectors)
    _, chosen = _quantize(latents, params["books"])
    remainders = latents[:, None] - fixed(chosen.cumsum(1) - chosen)
    rebuilt = _apply(params["decoder"], latents + fixed(chosen.sum(1) - latents))
    pull = distance(fixed(remainders), chosen) + _COMMITMENT * distance(remainders, fixed(chosen))
    return distance(rebuilt, vectors) + pull
