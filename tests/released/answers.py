"""A made-up model's ranking of a catalog, by the library and in plain Python.

A catalog is a list of rows {"item": item id, "id": tokens, "subsets": names}.
An answer is a list of {"id": tokens, "score": log-probability, "items": item ids}, best first.
"""

import jax.numpy as jnp
import numpy as np

import static_dist as sd
from static_dist.launch import Model
from static_dist.retrieval import Retriever

BEAM_SIZE = 32  # more than any catalog's IDs, so that a search must find them all
SUBSETS = [None, "fresh", "cheap"]  # the requests of a batch, if the index has subsets


def logits_table(vocab_size):
    """Row 0 holds the first logits, and row t + 1 those after the token t."""
    rows, columns = np.ogrid[1 : vocab_size + 2, 1 : vocab_size + 1]
    return (2 * np.sin(0.7 * rows * columns + rows)).astype(np.float32)


def step(table, cache, tokens, position):
    return jnp.take(table, tokens + 1, axis=0), cache


def searched(constraint):
    """An answer for each request."""
    requests = len(SUBSETS) if constraint.index.subsets else 1
    if constraint.index.subsets:
        constraint = constraint.restrict(subsets=SUBSETS)
    table = logits_table(constraint.vocab_size)
    result = sd.beam_search(step, table, (), constraint, table[[0] * requests], beam_size=BEAM_SIZE)
    tokens, lengths, scores, valid = map(
        np.asarray, (result.tokens, result.lengths, result.scores, result.valid)
    )
    items = constraint.items(tokens)
    return [
        [
            {
                "id": tokens[request, beam, : lengths[request, beam]].tolist(),
                "score": round(scores[request, beam].item(), 5),
                "items": items[request][beam],
            }
            for beam in np.flatnonzero(valid[request])
        ]
        for request in range(requests)
    ]


def ranked(catalog, vocab_size, end_token):
    """What `searched` should give."""
    table = logits_table(vocab_size).astype(float)
    log_probs = table - np.log(np.exp(table).sum(1, keepdims=True))

    def score(one_id):
        tokens = [*one_id] if end_token is None else [*one_id, end_token]
        return sum(log_probs[before + 1, token] for before, token in zip([-1, *tokens], tokens, strict=False))

    def answer(subset):
        items = items_by_id([row for row in catalog if subset is None or subset in row["subsets"]])
        return [
            {"id": [*one], "score": score(one), "items": items[one]} for one in sorted(items, key=score)[::-1]
        ]

    return [answer(subset) for subset in (SUBSETS if any(row["subsets"] for row in catalog) else [None])]


def items_by_id(catalog):
    items = {}
    for row in catalog:
        items.setdefault(tuple(row["id"]), []).append(row["item"])
    return items


def changed(catalog, changes, next_row):
    """The catalog after `Index.update(**changes)`. Items added without item ids are numbered from `next_row`."""
    item_ids = changes.get("item_ids", range(next_row, next_row + len(changes["add"])))
    rows = [row for row in catalog if row["item"] not in [*changes["remove"], *item_ids]]
    for place, (item, one_id) in enumerate(zip(item_ids, changes["add"], strict=True)):
        subsets = [name for name, members in changes.get("subsets", {}).items() if members[place]]
        rows.append({"item": item, "id": one_id, "subsets": subsets})

    def moved(row):
        joined, left = (
            {name for name, items in changes.get(move, {}).items() if row["item"] in items}
            for move in ("join", "leave")
        )
        return row | {"subsets": sorted({*row["subsets"], *joined} - left)}

    return [moved(row) for row in rows]


def retrieved(index, requests):
    """The results of each request, from a `Retriever` with the same made-up model."""
    model = Model(
        params=logits_table(index.vocab_size),
        prefill=lambda table, prompts, lengths: (jnp.tile(table[:1], (len(prompts), 1)), table, lengths),
        step=step,
        vocab_size=index.vocab_size,
    )
    retriever = Retriever(index, model=model, beam_size=BEAM_SIZE)
    return [answer["results"] for answer in retriever.retrieve([{"prompt": [1]} | one for one in requests])]
