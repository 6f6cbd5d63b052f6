"""The builder's first half: from a stretch of sorted IDs to the edges that it adds at each level.

A stretch needs only its two neighbours, so stretches can be done in any order, by any process.
"""

import collections

import numpy as np

from static_dist._catalog import Ids, Ragged, id_columns, take_ids
from static_dist._index import _format
from static_dist._index._format import Coding

_BLOCK_TOKENS = 2**20

# Arrays named "<field>.<level>"; one that would be empty may be missing.
#   tokens, links, first: one entry an edge. Links to rows and into the pool still lack their addresses.
#   starts: the edges that open a row, counted from the piece's first at that level.
#   pool: the long tails below the level's edges.
Piece = dict[str, np.ndarray]


def find_edges(
    ids: Ids,
    order: np.ndarray,
    coding: Coding,
    *,
    position: int,
    dtype: np.dtype,
    before: list[int] | None = None,
    after: list[int] | None = None,
) -> Piece:
    """The piece for `ids[order]`, whose first item is number `position` in ID order.

    `before` is the previous item's ID, and `after` the next ID that differs from the stretch's last.
    """
    size = max(1, _BLOCK_TOKENS // ids.shape[1])
    # Going backwards, each block hands the one before it what its last ID shares with the next.
    shared_with_next = 0 if after is None else _common_prefix(id_at(ids, order[-1]), after)
    found = []
    for start in reversed(range(0, len(order), size)):
        block = take_ids(ids, order[start : start + size])
        length = block.shape[1]  # IDs of varying length are padded only to the block's longest
        columns = np.ascontiguousarray(id_columns(block, 0, length).T)
        shared = _shared_tokens(columns)
        if previous := id_at(ids, order[start - 1]) if start else before:
            first = id_at(block, 0)
            shared[0] = length if first == previous else _common_prefix(first, previous)
        positions = np.arange(position + start, position + start + len(shared), dtype=dtype)
        if not (distinct := shared < length).all():
            columns = columns.compress(distinct, 1)
            shared = shared[distinct]
            positions = positions[distinct]
        if len(shared):
            found.append(_block_edges(columns, shared, shared_with_next, positions, coding))
            shared_with_next = int(shared[0])
    blocks: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    edges_so_far: dict[int, int] = collections.defaultdict(int)
    while found:
        for (field, level), array in found.pop().items():
            if field == "starts":
                array += edges_so_far[level]
            elif field == "tokens":
                edges_so_far[level] += len(array)
            blocks[f"{field}.{level}"].append(array)
    return {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}


def id_at(ids: Ids, row: int) -> list[int]:
    """One ID, with its end token if it has one. Such lists compare as the IDs are sorted."""
    if isinstance(ids, Ragged):
        start = ids.starts[row]
        return [*ids.tokens[start : start + ids.sizes[row]].tolist(), ids.end_token]
    return ids[row].tolist()


def _common_prefix(one: list[int], other: list[int]) -> int:
    """How many leading tokens two different IDs share."""
    return next(level for level, token in enumerate(one) if token != other[level])


def _shared_tokens(columns: np.ndarray) -> np.ndarray:
    """How many leading tokens each ID shares with the previous one; -1 for the first."""
    shared = np.zeros(columns.shape[1], np.int16)
    same = np.ones(columns.shape[1] - 1, bool)
    for column in columns:
        same &= column[1:] == column[:-1]
        if not same.any():
            break
        shared[1:] += same
    shared[0] = -1
    return shared


def _block_edges(
    columns: np.ndarray, shared: np.ndarray, shared_with_next: int, positions: np.ndarray, coding: Coding
) -> dict[tuple[str, int], np.ndarray]:
    """An ID adds an edge at each level from where it leaves the previous ID down to where its tail hangs."""
    length = len(columns)
    unique_from = np.maximum(shared, np.append(shared[1:], np.int16(shared_with_next)))
    tail_levels = [length - 1 - coding.kept_tail(length - 1 - level) for level in range(length)]
    last_level = np.array(tail_levels, np.int16).take(unique_from)
    lengths = np.empty(0, int) if coding.end_token is None else (columns != coding.end_token).sum(0) + 1
    found = {}
    for level in range(max(0, int(shared.min())), int(last_level.max()) + 1):
        owners = np.flatnonzero((shared <= level) & (level <= last_level))
        if len(owners) == 0:
            continue
        links = np.where(unique_from.take(owners) <= level, np.uint64(1 << _format.ONE_ID_BIT), np.uint64(0))
        ends = np.flatnonzero(last_level.take(owners) == level)
        tails = columns[level + 1 :].take(owners.take(ends), axis=1)
        if coding.end_token is not None:
            sizes = lengths.take(owners.take(ends)) - level - 1
            pooled = sizes > coding.tail_capacity
            pool_links = links[ends] | _format.pack_links(_format.POOL, sizes, 0)
            tail_links = _format.pack_tails(tails[: coding.tail_capacity], coding, sizes)
            links[ends] = np.where(pooled, pool_links, tail_links)
            found["pool", level] = tails.T[np.arange(len(tails)) < np.where(pooled, sizes, 0)[:, None]]
        elif len(tails) <= coding.tail_capacity:
            links[ends] = _format.pack_tails(tails, coding)
        else:
            links[ends] |= _format.pack_links(_format.POOL, len(tails), 0)
            found["pool", level] = tails.T.ravel()
        found["starts", level] = np.flatnonzero(shared.take(owners) < level)
        found["tokens", level] = columns[level].take(owners)
        found["links", level] = links
        found["first", level] = positions.take(owners)
    return found
