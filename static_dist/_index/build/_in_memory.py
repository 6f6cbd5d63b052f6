"""Builds a trie in memory."""

import collections

import numpy as np

from static_dist._catalog import Chunk, Ids, Ragged, sets_dtype
from static_dist._index import _item_table
from static_dist._index._edge_arrays import position_dtype
from static_dist._index._format import Coding
from static_dist._index._host_trie import Trie
from static_dist._index.build._assemble import assemble
from static_dist._index.build._edges import find_edges
from static_dist._index.build._sort import inverse, sort_order


def build_trie(
    catalog: Chunk, coding: Coding, dense_levels: int | None, origin: int = 0, length: int = 0
) -> Trie:
    """The catalog's tokens have been checked. `length` leaves room for longer IDs, if their lengths vary."""
    table: Ids = (
        np.ascontiguousarray(catalog.ids, coding.dtype)
        if coding.end_token is None
        else Ragged.of(catalog.ids, coding.end_token).astype(coding.dtype)
    )
    count, length = len(table), max(length, table.shape[1])
    dtype = position_dtype(origin + count)
    order = sort_order(table, coding)
    sets = None
    blocks = collections.defaultdict(list)
    if catalog.subsets:
        assert catalog.sets is not None
        sets = catalog.sets.astype(sets_dtype(len(catalog.subsets)))[order]
        blocks["item_sets"].append(sets.copy())
    outline = assemble(
        [find_edges(table, order, coding, position=origin, dtype=dtype)],
        lambda name, block: blocks[name].append(block),
        coding=coding,
        length=length,
        num_items=count,
        dense_levels=dense_levels,
        origin=origin,
        subsets=catalog.subsets,
        unclaimed=sets,
    )
    if catalog.item_ids is not None:
        hashes = _item_table.hashes(catalog.item_ids)
        blocks["item_lookup"] += _item_table.lookup_blocks(lambda start, stop: hashes[start:stop], count)
    arrays = {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}
    arrays["positions"] = inverse(order, origin, dtype)
    arrays["rows"] = order.astype(dtype, copy=False)
    arrays["rows"] += origin
    return Trie(outline, arrays | _item_table.encode(catalog.item_ids))
