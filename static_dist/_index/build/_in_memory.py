"""Builds a trie in memory."""

import collections

import numpy as np

from static_dist._catalog import Chunk, Ids, Ragged
from static_dist._index import _codes, _item_table
from static_dist._index._format import Coding, item_values, position_dtype
from static_dist._index._host_trie import Trie
from static_dist._index.build._assemble import assemble
from static_dist._index.build._edges import find_edges
from static_dist._index.build._sort import inverse, sort_order
from static_dist._index.fields import _column


def build_trie(
    catalog: Chunk, coding: Coding, dense_levels: int | None, origin: int = 0, length: int = 0
) -> Trie:
    """The catalog's tokens have been checked. `length` leaves room for longer IDs, if their lengths vary."""
    ids: Ids = (
        np.ascontiguousarray(catalog.ids, coding.dtype)
        if coding.end_token is None
        else Ragged.of(catalog.ids, coding.end_token).astype(coding.dtype)
    )
    count = len(ids)
    dtype = position_dtype(origin + count)
    order = sort_order(ids, coding)
    arrays = {name: values[order] for name, values in item_values(catalog).items()}
    blocks = collections.defaultdict(list)
    outline = assemble(
        [find_edges(ids, order, coding, position=origin, dtype=dtype)],
        lambda name, block: blocks[name].append(block),
        coding=coding,
        length=max(length, ids.shape[1]),
        num_items=count,
        dense_levels=dense_levels,
        origin=origin,
        subsets=catalog.subsets,
        item_values={name: values.copy() for name, values in arrays.items()},
    )
    if encoded := _item_table.encode(catalog.item_ids):
        hashes = _item_table.hashes(encoded)
        blocks["item_lookup"] += _item_table.lookup_blocks(lambda start, stop: hashes[start:stop], count)
    arrays |= {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}
    arrays |= _column.encode(catalog.fields, order)
    arrays["positions"] = inverse(order, origin, dtype)
    arrays["rows"] = order.astype(dtype, copy=False)
    arrays["rows"] += origin
    arrays[_codes.CODES_IN_USE] = _codes.find_codes(ids, coding)
    return Trie(outline, arrays | encoded)
