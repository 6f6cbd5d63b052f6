"""The builder's second half: joins pieces into the index's arrays, in one pass and in bounded memory."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from static_dist._catalog import Subsets
from static_dist._index import _format
from static_dist._index._format import Coding, Level, Outline

_BLOCK = 2**18

Append = Callable[[str, np.ndarray], None]


class Sliceable(Protocol):
    """An array, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Any: ...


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
    unclaimed: Any,
) -> Outline:
    """Appends the arrays `tokens`, `links`, `first` and `pool`, however the IDs were cut into pieces.

    With subsets it also appends `edge_sets`, and uses up `unclaimed`, a copy of `item_sets`.
    """
    if dense_levels is None:
        dense_levels = _format.choose_dense_levels(coding, length, num_items)
    rows = [_Rows(pieces, level, coding, level < dense_levels) for level in range(length + 1)]
    levels = []
    address = pool_address = origin
    for name in ("tokens", "pool"):  # both may stay empty
        append(name, np.empty(0, coding.dtype))
    for here, below in itertools.pairwise(rows):
        address += sum(int(here.slots(np.diff(bounds)).sum()) for bounds in here.blocks())
        claim = functools.partial(_claim_sets, unclaimed, origin) if subsets else None
        levels.append(_write_level(here, below, address, pool_address, append, claim))
        pool_address += levels[-1].pool_tokens
    num_ids = sum(level.tails for level in levels)
    return Outline(
        coding.vocab_size, num_ids, num_items, dense_levels, tuple(levels), origin, subsets, coding.end_token
    )


class Joined:
    """One array of every piece, end to end, each with its own shift added."""

    def __init__(self, pieces: Sequence[Mapping[str, Sliceable]], name: str, shifts: Sequence[int] = ()):
        self._parts = [piece.get(name, ()) for piece in pieces]
        self._shifts = shifts
        self.offsets = [0, *itertools.accumulate(map(len, self._parts))]
        self.size = self.offsets[-1]

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the entries from `start` to `stop`, cut short at the end."""
        found = []
        for number in range(bisect.bisect(self.offsets, start) - 1, len(self._parts)):
            offset, part = self.offsets[number], self._parts[number]
            if offset >= stop:
                break
            if len(part):
                entries = part[max(0, start - offset) : stop - offset]
                found.append(entries + self._shifts[number] if self._shifts else entries)
        return np.concatenate(found)


class _Rows:
    """The rows of one level. A row may begin in one piece and end in a later one."""

    def __init__(self, pieces: Sequence[Mapping[str, Sliceable]], level: int, coding: Coding, dense: bool):
        self.coding, self.dense = coding, dense
        self.tokens, self.links, self.first, self.pool = (
            Joined(pieces, f"{field}.{level}") for field in ("tokens", "links", "first", "pool")
        )
        self._starts = Joined(pieces, f"starts.{level}", self.tokens.offsets)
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
            for a, b in itertools.pairwise([0, *np.flatnonzero(np.diff(block)) + 1, len(block)]):
                yield bounds[a : b + 1]

    def slots(self, widths: np.ndarray) -> np.ndarray:
        return widths + self.coding.header_slots if self.dense else widths

    def masked(self, widths: np.ndarray) -> np.ndarray:
        return widths > (0 if self.dense else self.coding.mask_slots)


def _write_level(
    here: _Rows,
    below: _Rows,
    address: int,
    pool_address: int,
    append: Append,
    claim: Callable[..., np.ndarray] | None,
) -> Level:
    """The n-th edge of this level that has no tail leads to the n-th row of the next, at `address` on."""
    child = slots = widest = widest_list = mask_rows = 0
    for bounds in here.blocks():
        tokens, links, first = (a.read(bounds[0], bounds[-1]) for a in (here.tokens, here.links, here.first))
        kinds = links >> _format.KIND_SHIFT
        if len(branches := np.flatnonzero(kinds == 0)):
            counts = np.diff(below.bounds(child, len(branches)))
            sizes = below.slots(counts)
            kind = np.where(below.masked(counts), _format.MASK, _format.LIST)
            links[branches] |= _format.pack_links(kind, counts, address + np.cumsum(sizes) - sizes)
            child, address = child + len(branches), address + int(sizes.sum())
        if len(pooled := np.flatnonzero(kinds == _format.POOL)):
            sizes = _format.unpack_links(links[pooled])[1]
            links[pooled] |= _format.pack_links(0, 0, pool_address + np.cumsum(sizes) - sizes)
            pool_address += int(sizes.sum())

        widths = np.diff(bounds)
        masked = here.masked(widths)
        edges = {"links": links, "first": first}
        if claim:
            following = here.first.read(bounds[-1] - 1, bounds[-1] + 1)[1:]
            edges["edge_sets"] = claim(first, following, kinds != 0)
        for name, array in _lay_out(here, widths, masked, tokens, edges).items():
            append(name, array)
        slots += int(here.slots(widths).sum())
        widest = max(widest, int(widths.max()))
        widest_list = max(widest_list, int(widths[~masked].max(initial=0)))
        mask_rows += int(masked.sum())
    for start in range(0, here.pool.size, _BLOCK):
        append("pool", here.pool.read(start, start + _BLOCK))
    count = here.tokens.size
    return Level(here.count, count, slots, widest, widest_list, mask_rows, count - child, here.pool.size)


def _claim_sets(
    unclaimed: Any, origin: int, first: np.ndarray, following: np.ndarray, tails: np.ndarray
) -> np.ndarray:
    """The OR of the words from each edge's first item to the next edge's.

    Items in between that are not below the edge belong to tails further up, which have zeroed their words.
    """
    first = first.astype(np.int64) - origin
    end = int(following[0]) - origin if len(following) else len(unclaimed)
    words = np.zeros(len(first), unclaimed[:0].dtype)
    for start in range(first[0], end, 16 * _BLOCK):
        stop = min(end, start + 16 * _BLOCK)
        edges = slice(first.searchsorted(start, "right") - 1, first.searchsorted(stop))
        part, cuts = unclaimed[start:stop], np.maximum(first[edges] - start, 0)
        words[edges] |= np.bitwise_or.reduceat(part, cuts)
        unclaimed[start:stop] = part * np.repeat(~tails[edges], np.diff(cuts, append=len(part)))
    return words


def _lay_out(
    rows: _Rows,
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
    sources = np.cumsum(is_edge) - is_edge
    arrays = {name: array[sources] for name, array in edges.items()}
    arrays["links"][~is_edge] = _masks(tokens, widths, coding.header_slots, np.dtype(np.uint64)).ravel()
    return arrays


def _masks(tokens: np.ndarray, widths: np.ndarray, slots: int, dtype: np.dtype) -> np.ndarray:
    """[rows, slots], with the bits of each row's tokens set."""
    codes = slots * dtype.itemsize * 8
    bits = np.zeros(len(widths) * codes, bool)
    bits[np.repeat(np.arange(0, len(bits), codes), widths) + tokens] = True
    return np.packbits(bits, bitorder="little").view(dtype).reshape(-1, slots)
