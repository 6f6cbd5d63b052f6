"""Builds an index in memory."""

import collections
from typing import Any

import numpy as np

from static_dist import _checks
from static_dist._assemble import assemble
from static_dist._edges import find_edges
from static_dist._format import Coding, position_dtype
from static_dist._index import Index, encode_item_ids
from static_dist._sort import sort_order


def build_index(
    ids: Any, vocab_size: int | None = None, *, item_ids: Any = None, dense_levels: int | None = None
) -> Index:
    """Builds the index of a catalog that fits in memory.

    Args:
      ids: integers [items, length], in any order. Several items may have one ID.
      vocab_size: codes a level; by default, the largest token plus one.
      item_ids: a string or a 64-bit integer for each row; by default, the row numbers.
      dense_levels: top levels that keep every row as a bit mask; by default, chosen from the catalog's size.
    """
    table = _checks.as_table(ids)
    if vocab_size is not None:
        vocab_size = _checks.check_vocab_size(vocab_size)
    coding = Coding(_checks.check_tokens(table, vocab_size))
    if dense_levels is not None:
        dense_levels = _checks.check_integer("dense_levels", dense_levels, 0, table.shape[1])
    names = {} if item_ids is None else encode_item_ids(_checks.as_item_ids(item_ids, len(table)))
    return build_checked(np.ascontiguousarray(table, coding.dtype), coding, names, dense_levels)


def build_checked(
    table: np.ndarray, coding: Coding, names: dict[str, np.ndarray], dense_levels: int | None, origin: int = 0
) -> Index:
    count, length = table.shape
    dtype = position_dtype(origin + count)
    order = sort_order(table, coding)
    blocks = collections.defaultdict(list)
    outline = assemble(
        [find_edges(table, order, coding, position=origin, dtype=dtype)],
        lambda name, block: blocks[name].append(block),
        coding=coding,
        length=length,
        num_items=count,
        dense_levels=dense_levels,
        origin=origin,
    )
    arrays = {name: np.concatenate(blocks.pop(name)) for name in list(blocks)}
    rows = order.astype(dtype, copy=False)
    rows += origin
    return Index(outline, {**arrays, "rows": rows, **names})
