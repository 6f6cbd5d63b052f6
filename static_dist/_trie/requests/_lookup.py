"""From the IDs that a search found to the items that each request allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from static_dist._base import spans
from static_dist._index import NOT_ALLOWED, Contents, ItemId, json_values
from static_dist._trie.requests._prepared import PreparedRules


class ItemRow(NamedTuple):
    """A row of the catalog that has passed a request's rules. An item may have several, with other fields."""

    item: ItemId
    boost: float
    trie: int  # its number in `Contents.tries`
    position: int


def allowed_rows(
    contents: Contents, requests: Sequence[PreparedRules], ids: np.ndarray
) -> list[list[ItemRow]]:
    """For each ID, a row for each allowed item: the largest boost first, and equals in catalog order.

    `ids` is int64 [count, length], with as many for each request, one request after another.
    """
    rows: list[list[ItemRow]] = [[] for _ in range(len(ids))]
    for number, edited in enumerate(contents.tries):
        for start, block in contents._lookup_blocks(ids):
            places, slots, ends = edited.trie.find(block)
            begins = edited.trie.first_positions(slots)
            positions = spans(begins, ends)
            owners = start + np.repeat(places, ends - begins)
            values = _values(contents, number, requests, owners // (len(ids) // len(requests)), positions)
            kept = values > NOT_ALLOWED
            columns = owners[kept], edited.trie.item_ids(positions[kept]), values[kept], positions[kept]
            for owner, item, boost, position in zip(*(column.tolist() for column in columns), strict=True):
                rows[owner].append(ItemRow(item, boost, number, position))
    return [_best_of_each_item(own) if len(own) > 1 else own for own in rows]


def _best_of_each_item(rows: list[ItemRow]) -> list[ItemRow]:
    best: dict[ItemId, ItemRow] = {}
    for row in sorted(rows, key=lambda row: -row.boost):
        best.setdefault(row.item, row)
    return list(best.values())


def fields_of(contents: Contents, rows: Sequence[ItemRow], names: Sequence[str]) -> list[dict[str, Any]]:
    """Each row's values, ready for JSON."""
    fields: list[dict[str, Any]] = [{} for _ in rows]
    for trie in {row.trie for row in rows}:
        places = sorted(
            (at for at, row in enumerate(rows) if row.trie == trie), key=lambda at: rows[at].position
        )
        positions = np.array([rows[at].position for at in places])
        for name in names:
            values = json_values(contents._field(trie, name).take(positions))
            for at, value in zip(places, values, strict=True):
                fields[at][name] = value
    return fields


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
