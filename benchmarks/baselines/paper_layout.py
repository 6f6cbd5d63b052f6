"""STATIC as the paper lays it out: two dense levels, then CSR entries of (token, next node), with no tails."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.baselines.masking import Search, extended
from benchmarks.workloads import LENGTH, lookup_step


def prepare(ids: np.ndarray, vocab_size: int) -> tuple[Search, Any]:
    """Node 0 is a dead end. The others are numbered level by level, from depth 2."""
    opens = np.ones(len(ids), bool)
    opens[1:] = (ids[1:, :2] != ids[:-1, :2]).any(1)
    dense = np.zeros((vocab_size, vocab_size), np.int32)
    dense[ids[opens, 0], ids[opens, 1]] = 1 + np.arange(opens.sum())
    nodes = 1 + int(opens.sum())
    counts = [np.zeros(2, np.int32)]
    entries = []
    for column in ids.T[2:]:
        edges = opens | np.append(True, column[1:] != column[:-1])
        counts.append(np.add.reduceat(edges, np.flatnonzero(opens), dtype=np.int32))
        entries.append(np.stack([column[edges], np.arange(nodes, nodes + edges.sum(), dtype=np.int32)], 1))
        opens = edges
        nodes = nodes + int(edges.sum())
    widest = [int(count.max()) for count in counts[1:]]

    def search(data: Any, table: jax.Array, first: jax.Array, beam_size: int) -> tuple[jax.Array, jax.Array]:
        top, mask, dense, pointers, entries = data
        scores, tokens = lax.top_k(jnp.where(top[None], jax.nn.log_softmax(first), -jnp.inf), beam_size)
        history = tokens[..., None]
        state = tokens
        for depth in range(1, LENGTH):
            grown = scores[..., None] + jax.nn.log_softmax(lookup_step(table, (), tokens, depth)[0])
            if depth == 1:
                live = mask[state]
            else:
                places = pointers[state][..., None] + jnp.arange(widest[depth - 2])[None, None]
                live = places < pointers[state + 1][..., None]
                row = entries.at[places].get(mode="clip")
                grown = jnp.take_along_axis(grown, row[..., 0], axis=2)
            scores, best = lax.top_k(jnp.where(live, grown, -jnp.inf).reshape(len(first), -1), beam_size)
            parents, tokens = jnp.divmod(best, live.shape[2])
            if depth == 1:
                state = dense[jnp.take_along_axis(state, parents, axis=1), tokens]
            else:
                tokens, state = jnp.unstack(row[jnp.arange(len(first))[:, None], parents, tokens], axis=-1)
            history = extended(history, parents, tokens)
        return history, scores

    pointers = np.cumsum(np.concatenate(counts), dtype=np.int32)
    return search, (dense.any(1), dense > 0, dense, pointers, np.concatenate(entries))
