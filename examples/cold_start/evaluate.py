"""Ranks items for each test user in several ways, and measures recall."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import trange

import static_dist as sd
from examples.cold_start import recommender
from examples.cold_start.data import HISTORY, Split, padded
from examples.cold_start.rqvae import CODES, LEVELS

BEAMS = 20
RANKS = (1, 10)
_BATCH = 256
_NEIGHBOURS_OF = 5
_Z = 1.96

Ranking = list[list[int]]  # for each result, best first, the items that share it


def hits(rankings: Sequence[Ranking], targets: np.ndarray) -> np.ndarray:
    """[users, RANKS]: the chance that the target is among the first items, if those of one ID come in random order.

    An ID that names no item takes one place.
    """
    found = np.zeros((len(targets), len(RANKS)))
    for row, ranking, target in zip(found, rankings, targets, strict=True):
        before = 0
        for items in ranking:
            if target in items:
                row[:] = np.clip((np.array(RANKS) - before) / len(items), 0, 1)
            before += max(1, len(items))
    return found


def recall(found: np.ndarray) -> dict[str, list[float]]:
    """For each rank, in percent: the mean, and the ends of its 95% Wilson interval."""
    mean = found.mean(0)
    spread = _Z**2 / len(found)
    reach = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    ends = [(mean + spread / 2 + sign * reach) / (1 + spread) for sign in (-1, 1)]
    return {
        f"@{rank}": figures.tolist()
        for rank, figures in zip(RANKS, 100 * np.abs([mean, *ends]).T, strict=True)
    }


def random_hits(split: Split) -> np.ndarray:
    return np.tile(np.minimum(1, np.array(RANKS) / len(split.cold)), (len(split.targets), 1))


def nearest(split: Split, vectors: np.ndarray, exclude_seen: bool) -> list[Ranking]:
    """The cold items closest to the mean of the user's last few."""
    rankings = []
    for history in split.histories:
        order = split.cold[np.argsort(-vectors[split.cold] @ vectors[history[-_NEIGHBOURS_OF:]].mean(0))]
        order = order[~np.isin(order, history)] if exclude_seen else order
        rankings.append(order[:BEAMS, None].tolist())
    return rankings


def constrained(
    params: Any,
    split: Split,
    codes: np.ndarray,
    constraint: sd.IndexConstraint,
    mesh: Mesh,
    *,
    normalize: str,
    exclude_seen: bool = False,
) -> list[Ranking]:
    def rank(histories: list[np.ndarray]) -> list[Ranking]:
        allowed = constraint.restrict(exclude=histories) if exclude_seen else constraint
        prompts = jax.device_put(
            _prompts(histories, codes), NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        )
        return allowed.items(_search(params, allowed, *prompts, normalize).tokens)

    return _in_batches(rank, split.histories)


def unconstrained(params: Any, split: Split, codes: np.ndarray) -> list[Ranking]:
    everything = sd.build_index(codes, CODES)
    return _in_batches(
        lambda histories: everything.items_batch(_free_search(params, *_prompts(histories, codes))),
        split.histories,
    )


def filtered(rankings: Sequence[Ranking], cold: np.ndarray) -> list[Ranking]:
    allowed = set(cold.tolist())
    return [
        [kept for items in ranking if (kept := sorted(allowed.intersection(items)))] for ranking in rankings
    ]


def _in_batches(
    rank: Callable[[list[np.ndarray]], list[Ranking]], histories: list[np.ndarray]
) -> list[Ranking]:
    full = histories + histories[:1] * (-len(histories) % _BATCH)
    rankings = []
    for start in trange(0, len(full), _BATCH, desc="decoding", leave=False):
        rankings += rank(full[start : start + _BATCH])
    return rankings[: len(histories)]


def _prompts(histories: list[np.ndarray], codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.minimum(HISTORY, [len(history) for history in histories]) * LEVELS
    return codes[padded(histories, HISTORY)].reshape(len(histories), -1), lengths


@functools.partial(jax.jit, static_argnums=4)
def _search(params: Any, constraint: Any, prompts: Any, lengths: Any, normalize: Any) -> sd.SearchResult:
    logits, shared, cache = recommender.prefill(params, prompts, lengths)
    return sd.beam_search(
        recommender.step, shared, cache, constraint, logits, beam_size=BEAMS, normalize=normalize
    )


@jax.jit
def _free_search(params: Any, prompts: jax.Array, lengths: jax.Array) -> jax.Array:
    logits, shared, cache = recommender.prefill(params, prompts, lengths)
    logits = logits[:, None]
    users = jnp.arange(len(prompts))[:, None]
    scores = jnp.zeros((len(prompts), 1))
    ids = jnp.zeros((len(prompts), 1, 0), int)
    for position in range(1, LEVELS + 1):
        totals = scores[..., None] + jax.nn.log_softmax(logits)
        scores, places = jax.lax.top_k(totals.reshape(len(prompts), -1), BEAMS)
        parents, tokens = jnp.divmod(places, CODES)
        ids = jnp.concatenate([ids[users, parents], tokens[..., None]], -1)
        if position < LEVELS:
            logits, cache = recommender.step(shared, cache, tokens, position)
    return ids
