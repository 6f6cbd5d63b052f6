"""The builder's second half: joins pieces into the index's arrays, in one pass and in bounded memory."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from static_dist._catalog import Subsets
from static_dist._index import _format
from static_dist._index._format import REDUCTIONS, Coding, Level, Outline, Reduction
from static_dist._index.store._arrays import Sliceable

_BLOCK = 2**18
_BLOCK_ITEMS = 2**22

Append = Callable[[str, np.ndarray], None]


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
