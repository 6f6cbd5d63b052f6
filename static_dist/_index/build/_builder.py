"""Builds a trie, in memory or in pieces.

`find_edges` goes from a stretch of sorted IDs to the edges that it adds at each level. A stretch needs only its two
neighbours, so stretches can be done in any order, by any process. `assemble` joins the pieces into the index's
arrays, in one pass and in bounded memory.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from static_dist._catalog import Chunk, Ids, Ragged, Subsets, id_columns, take_ids
from static_dist._index import _codes, _column, _format, _item_table
from static_dist._index._format import (
    REDUCTIONS,
    Coding,
    Level,
    Outline,
    Reduction,
    item_values,
    position_dtype,
)
from static_dist._index._host_trie import Trie
from static_dist._index.build._sort import inverse, sort_order
from static_dist._index.store._arrays import Sliceable

_BLOCK_TOKENS = 2**20

# Arrays named "<field>.<level>"; one that would be empty may be missing.
#   tokens, links, first: one entry an edge. Links to rows and into the pool still lack their addresses.
#   starts: the edges that open a row, counted from the piece's first at that level.
#   pool: the long tails below the level's edges.
Piece = dict[str, np.ndarray]

_BLOCK = 2**18
_BLOCK_ITEMS = 2**22

Append = Callable[[str, np.ndarray], None]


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


class Writable(Sliceable, Protocol):
    def __setitem__(self, span: slice, entries: np.ndarray, /) -> None: ...


def assemble(
    pieces: Sequence[Mapping[str, Sliceable]],
    append: Append,
    *,
    coding: Coding,
    length: int,
    num_items: int,
    dense_levels: int | None,
    origin: int,
    subsets: Subsets,
    item_values: Mapping[str, Writable],
) -> Outline:
    """Appends the per-edge arrays and `pool`. They are the same however the IDs were split into pieces.

    `item_values` has a copy of each item array that is reduced to the edges. The copies are overwritten.
    """
    if dense_levels is None:
        dense_levels = _format.choose_dense_levels(coding, length, num_items)
    rows = [_LevelRows(pieces, level, coding, dense=level < dense_levels) for level in range(length + 1)]
    reducers = {
        name: _Reducer(reduction, item_values[reduction.item_array], origin)
        for name, reduction in REDUCTIONS.items()
        if reduction.item_array in item_values
    }
    levels = []
    address = origin
    pool_address = origin
    for name in ("tokens", "pool"):  # both may stay empty
        append(name, np.empty(0, coding.dtype))
    for here, below in itertools.pairwise(rows):
        address += sum(int(here.slots(np.diff(bounds)).sum()) for bounds in here.blocks())
        levels.append(
            _write_level(here, below, append, address=address, pool_address=pool_address, reducers=reducers)
        )
        pool_address += levels[-1].pool_tokens
    return Outline(
        vocab_size=coding.vocab_size,
        num_ids=sum(level.tails for level in levels),
        num_items=num_items,
        dense_levels=dense_levels,
        levels=tuple(levels),
        origin=origin,
        subsets=subsets,
        end_token=coding.end_token,
    )


class JoinedArray:
    """One array of every piece, end to end, each with its own shift added."""

    def __init__(self, pieces: Sequence[Mapping[str, Sliceable]], name: str, shifts: Sequence[int] = ()):
        self._parts = [piece.get(name, np.empty(0)) for piece in pieces]
        self._shifts = shifts
        self.offsets = [0, *itertools.accumulate(map(len, self._parts))]
        self.size = self.offsets[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the entries from `start` to `stop`, or to the end."""
        found = []
        for number in range(bisect.bisect(self.offsets, start) - 1, len(self._parts)):
            offset = self.offsets[number]
            part = self._parts[number]
            if offset >= stop:
                break
            if len(part):
                entries = part[max(0, start - offset) : stop - offset]
                found.append(entries + self._shifts[number] if self._shifts else entries)
        return np.concatenate(found)


class _LevelRows:
    """The rows of one level. A row may begin in one piece and end in a later one."""

    def __init__(self, pieces: Sequence[Mapping[str, Sliceable]], level: int, coding: Coding, dense: bool):
        self.coding = coding
        self.dense = dense
        self.tokens = JoinedArray(pieces, f"tokens.{level}")
        self.links = JoinedArray(pieces, f"links.{level}")
        self.first = JoinedArray(pieces, f"first.{level}")
        self.pool = JoinedArray(pieces, f"pool.{level}")
        self._starts = JoinedArray(pieces, f"starts.{level}", self.tokens.offsets)
        self.count = self._starts.size

    def bounds(self, row: int, count: int) -> np.ndarray:
        """The CSR row pointers of up to `count` rows."""
        starts = self._starts.read(row, row + count + 1)
        return starts if len(starts) > count else np.append(starts, self.tokens.size)

    def blocks(self) -> Iterator[np.ndarray]:
        """The pointers of all rows, a block of slots at a time."""
        for row in range(0, self.count, _BLOCK):
            bounds = self.bounds(row, _BLOCK)
            block = np.cumsum(self.slots(np.diff(bounds))) // _BLOCK
            for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(block)) + 1, len(block)]):
                yield bounds[start : stop + 1]

    def slots(self, widths: np.ndarray) -> np.ndarray:
        return widths + self.coding.header_slots if self.dense else widths

    def masked(self, widths: np.ndarray) -> np.ndarray:
        return widths > (0 if self.dense else self.coding.mask_slots)


class _Reducer:
    """Reduces one item array to the edges, which must come level by level from the top."""

    def __init__(self, reduction: Reduction, values: Writable, origin: int):
        self._reduction = reduction
        self._values = values
        self._origin = origin

    def reduce(self, first: np.ndarray, next_first: np.ndarray, is_tail: np.ndarray) -> np.ndarray:
        """Combines the values from each edge's first item to the next edge's; `next_first` follows the block.

        Items in between that are not below the edge belong to tails further up, which have emptied their values.
        """
        combine = self._reduction.combine
        first = first.astype(np.int64) - self._origin
        end = int(next_first[0]) - self._origin if len(next_first) else len(self._values)
        entries = np.full(len(first), self._reduction.empty, self._values[:0].dtype)
        for start in range(first[0], end, _BLOCK_ITEMS):
            stop = min(end, start + _BLOCK_ITEMS)
            edges = slice(first.searchsorted(start, "right") - 1, first.searchsorted(stop))
            values = self._values[start:stop]
            begins = np.maximum(first[edges] - start, 0)
            entries[edges] = combine(entries[edges], combine.reduceat(values, begins))
            below_tail = np.repeat(is_tail[edges], np.diff(begins, append=len(values)))
            self._values[start:stop] = np.where(below_tail, self._reduction.empty, values)
        return entries


def _write_level(
    here: _LevelRows,
    below: _LevelRows,
    append: Append,
    *,
    address: int,
    pool_address: int,
    reducers: Mapping[str, _Reducer],
) -> Level:
    """The n-th edge of this level that has no tail leads to the n-th row of the next, at `address` on."""
    child_rows = 0
    slots = 0
    widest = 0
    widest_list = 0
    mask_rows = 0
    for bounds in here.blocks():
        tokens = here.tokens.read(bounds[0], bounds[-1])
        links = here.links.read(bounds[0], bounds[-1])
        first = here.first.read(bounds[0], bounds[-1])
        kinds = links >> _format.KIND_SHIFT
        if len(branches := np.flatnonzero(kinds == 0)):
            counts = np.diff(below.bounds(child_rows, len(branches)))
            sizes = below.slots(counts)
            kind = np.where(below.masked(counts), _format.MASK, _format.LIST)
            links[branches] |= _format.pack_links(kind, counts, address + np.cumsum(sizes) - sizes)
            child_rows += len(branches)
            address += int(sizes.sum())
        if len(pooled := np.flatnonzero(kinds == _format.POOL)):
            _, sizes, _ = _format.unpack_links(links[pooled])
            links[pooled] |= _format.pack_links(0, 0, pool_address + np.cumsum(sizes) - sizes)
            pool_address += int(sizes.sum())

        widths = np.diff(bounds)
        masked = here.masked(widths)
        edges = {"links": links, "first": first}
        for name, reducer in reducers.items():
            next_first = here.first.read(bounds[-1] - 1, bounds[-1] + 1)[1:]
            edges[name] = reducer.reduce(first, next_first, is_tail=kinds != 0)
        for name, array in _lay_out(here, widths, masked, tokens, edges).items():
            append(name, array)
        slots += int(here.slots(widths).sum())
        widest = max(widest, int(widths.max()))
        widest_list = max(widest_list, int(widths[~masked].max(initial=0)))
        mask_rows += int(masked.sum())
    for start in range(0, here.pool.size, _BLOCK):
        append("pool", here.pool.read(start, start + _BLOCK))
    return Level(
        rows=here.count,
        edges=here.tokens.size,
        slots=slots,
        widest=widest,
        widest_list=widest_list,
        mask_rows=mask_rows,
        tails=here.tokens.size - child_rows,
        pool_tokens=here.pool.size,
    )


def _lay_out(
    rows: _LevelRows,
    widths: np.ndarray,
    masked: np.ndarray,
    tokens: np.ndarray,
    edges: dict[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Puts a block's masks in place: in headers if the level is dense, or else over their rows' tokens."""
    coding = rows.coding
    sizes = rows.slots(widths)
    starts = np.cumsum(sizes) - sizes
    if not rows.dense:
        if masked.any():
            masks = _masks(tokens[np.repeat(masked, widths)], widths[masked], coding.mask_slots, coding.dtype)
            tokens[starts[masked, None] + np.arange(coding.mask_slots)] = masks
        return {"tokens": tokens, **edges}
    is_edge = np.ones(sizes.sum(), bool)
    is_edge[starts[:, None] + np.arange(coding.header_slots)] = False
    # A header repeats its row's first edge, which keeps `first` ascending.
    sources = np.cumsum(is_edge) - np.where(is_edge, 1, 0)
    arrays = {name: array[sources] for name, array in edges.items()}
    arrays["links"][~is_edge] = _masks(tokens, widths, coding.header_slots, np.dtype(np.uint64)).ravel()
    return arrays


def _masks(tokens: np.ndarray, widths: np.ndarray, slots: int, dtype: np.dtype) -> np.ndarray:
    """[rows, slots], with the bits of each row's tokens set."""
    codes = slots * dtype.itemsize * 8
    bits = np.zeros(len(widths) * codes, bool)
    bits[np.repeat(np.arange(0, len(bits), codes), widths) + tokens] = True
    return np.packbits(bits, bitorder="little").view(dtype).reshape(-1, slots)
