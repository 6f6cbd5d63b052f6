"""From the IDs that a search found to the items that each request allows."""

from collections.abc import Sequence

import numpy as np

from static_dist._base import spans
from static_dist._index import NOT_ALLOWED, Contents, ItemId
from static_dist._trie.requests._prepared import PreparedRules


def allowed_items(
    contents: Contents, requests: Sequence[PreparedRules], ids: np.ndarray
) -> tuple[list[list[ItemId]], list[list[float]]]:
    """For each ID, its allowed items and their boosts: the largest boost first, and equals in catalog order.

    `ids` is int64 [count, length], with as many for each request, one request after another.
    """
    items: list[list[ItemId]] = [[] for _ in range(len(ids))]
    boosts: list[list[float]] = [[] for _ in range(len(ids))]
    for number, edited in enumerate(contents.tries):
        for start, block in contents._lookup_blocks(ids):
            places, slots, ends = edited.trie.find(block)
            begins = edited.trie.first_positions(slots)
            positions = spans(begins, ends)
            owners = start + np.repeat(places, ends - begins)
            values = _values(contents, number, requests, owners // (len(ids) // len(requests)), positions)
            kept = values > NOT_ALLOWED
            item_ids = edited.trie.item_ids(positions[kept]).tolist()
            for owner, item_id, boost in zip(
                owners[kept].tolist(), item_ids, values[kept].tolist(), strict=True
            ):
                items[owner].append(item_id)
                boosts[owner].append(boost)
    if any(request.is_boosted for request in requests):
        for owner, own in enumerate(boosts):
            order = sorted(range(len(own)), key=own.__getitem__, reverse=True)
            items[owner] = [items[owner][place] for place in order]
            boosts[owner] = [own[place] for place in order]
    return items, boosts


def _values(
    contents: Contents,
    trie_number: int,
    requests: Sequence[PreparedRules],
    askers: np.ndarray,
    positions: np.ndarray,
) -> np.ndarray:
    """The value of the item at each position for the request that asks for it. `askers` ascend."""
    subset_bits = np.array([request.subset_bit for request in requests])
    in_subset = contents.tries[trie_number].item_sets(positions) >> subset_bits[askers] & 1 == 1
    values = np.where(in_subset, np.float32(0), NOT_ALLOWED)
    bounds = askers.searchsorted(np.arange(len(requests) + 1))
    for number in np.flatnonzero(np.diff(bounds)).tolist():
        request = requests[number]
        own = slice(bounds[number], bounds[number + 1])
        if request.is_filtered:
            values[own] = request.values[trie_number].items.at(positions[own])
        if request.exclusions:
            values[own][np.isin(positions[own], request.exclusions.positions[trie_number])] = NOT_ALLOWED
    return values
