"""Each request's subset and excluded items, turned on the host into what the devices need.

A subset is the number of a bit that every edge already has. Excluding an item closes one edge: the highest
below which the request has nothing left. So no beam enters a branch that holds only excluded items.
"""

import dataclasses
from collections.abc import Sequence, Sized

import numpy as np

from static_dist._base import WORD_BITS, check_integer
from static_dist._catalog import possible_item_ids
from static_dist._index import SCOPE_SHIFT, Contents, Index, ItemIds, Overlay

MAX_EXCLUDE = 8192
_CAPACITIES = (128, 1024, MAX_EXCLUDE)  # of the exclusion table; few, so that few programs are compiled


@dataclasses.dataclass(frozen=True)
class Restriction:
    """The filters of one batch. `RequestFilters` describes the last two arrays, which only exclusions need."""

    subset_bits: np.ndarray  # int32 [B]; 0 stands for every item
    names_subsets: bool  # whether `subsets` was given; if not, the search need not read their bits
    excluded_items: tuple[Overlay, ...] = ()  # for each trie, keyed by request and position
    closed_rows: np.ndarray | None = None
    closed_edges: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class _ClosedEdges:
    """The edges that a batch's exclusions close, grouped by request and by the row that holds them."""

    rows_per_request: np.ndarray  # [B]
    row_links: np.ndarray  # uint64 [rows], request after request
    row_numbers: np.ndarray  # [edges]: places in `row_links`
    ranks: np.ndarray  # uint32 [edges]: places in those rows


def restrict(
    contents: Contents,
    subsets: Sequence[str | None] | None,
    exclude: Sequence[ItemIds | None] | None,
    max_exclude: int | None,
) -> Restriction:
    """Checks the arguments of `IndexConstraint.restrict`, and works out the batch's filters."""
    batch = _batch_size(subsets=subsets, exclude=exclude)
    subset_bits = _subset_bits(contents, [None] * batch if subsets is None else subsets)
    if exclude is None:
        return Restriction(subset_bits, names_subsets=True)

    limit = MAX_EXCLUDE if max_exclude is None else check_integer("max_exclude", max_exclude, 1, MAX_EXCLUDE)
    lists = {f"exclude[{request}]": item_ids for request, item_ids in enumerate(exclude)}
    excluded_items = _find_items(contents, lists, limit)
    closed = _close_edges(contents, excluded_items, subset_bits)
    _check_rows(closed, list(lists), limit)

    capacity = limit
    if max_exclude is None:
        needed = max([closed.rows_per_request.max(), *(len(each) for each in exclude if each is not None)])
        capacity = next(size for size in _CAPACITIES if size >= needed)
    closed_rows, closed_edges = _tables(closed, capacity, contents.outline.coding.mask_words)
    return Restriction(
        subset_bits,
        names_subsets=subsets is not None,
        excluded_items=excluded_items,
        closed_rows=closed_rows,
        closed_edges=closed_edges,
    )


def check_request_rules(index: Index, subset: str | None, exclude: ItemIds | None) -> None:
    """Refuses one request exactly if `restrict` would, in any batch. It needs no device."""
    contents = index._contents
    subset_bits = _subset_bits(contents, [subset])
    if exclude is None:
        return
    excluded_items = _find_items(contents, {"exclude": exclude}, MAX_EXCLUDE)
    # Each of an item's IDs closes one edge at most, so the trie is walked only when they are too many.
    if sum(len(items.keys) for items in excluded_items) > MAX_EXCLUDE:
        _check_rows(_close_edges(contents, excluded_items, subset_bits), ["exclude"], MAX_EXCLUDE)


def _batch_size(**per_request: object) -> int:
    sizes = set()
    for name, entries in per_request.items():
        if entries is None:
            continue
        if isinstance(entries, str) or not isinstance(entries, Sequence | np.ndarray) or len(entries) == 0:
            raise ValueError(f"{name} must be a list with one entry for each request, not {entries!r:.60}")
        sizes.add(len(entries))
    if len(sizes) != 1:
        raise ValueError(
            "restrict takes subsets, exclude or both, with one entry for each request of the batch"
        )
    return sizes.pop()


def _subset_bits(contents: Contents, names: Sequence[str | None]) -> np.ndarray:
    return np.array([0 if name is None else contents.outline.subset_bit(name) for name in names], np.int32)


def _find_items(contents: Contents, lists: dict[str, ItemIds | None], limit: int) -> tuple[Overlay, ...]:
    """For each trie, the items of each request's list, marked as absent. `lists` has their names in errors."""
    for name, item_ids in lists.items():
        if isinstance(item_ids, Sized) and len(item_ids) > limit:
            raise ValueError(f"{name}: a request can exclude at most {limit:,} items, not {len(item_ids):,}")
    possible = [
        possible_item_ids(name, () if item_ids is None else item_ids, contents.item_id_dtype)
        for name, item_ids in lists.items()
    ]
    requests = np.repeat(np.arange(len(possible)), [len(item_ids) for item_ids in possible])
    joined = np.concatenate(possible)
    found = []
    for edited in contents.tries:
        places, positions = edited.trie.positions(joined)
        keys = np.unique(requests[places] << SCOPE_SHIFT | positions)
        found.append(Overlay(keys, np.zeros(len(keys), np.uint32)))
    return tuple(found)


def _close_edges(
    contents: Contents, excluded_items: tuple[Overlay, ...], subset_bits: np.ndarray
) -> _ClosedEdges:
    watched = np.uint32(1) << subset_bits.astype(np.uint32)
    parts = []
    for edited, items in zip(contents.tries, excluded_items, strict=True):
        _, highest = edited.consequences(items, watched)
        requests = (items.keys >> SCOPE_SHIFT).astype(np.uint64)
        closes_an_edge = highest[:, 0] != 0
        parts.append(np.column_stack([requests, highest])[closes_an_edge])
    edges = np.concatenate(parts)  # the columns are the request, the link to the row, and the rank
    rows, row_numbers = np.unique(edges[:, :2], axis=0, return_inverse=True)
    return _ClosedEdges(
        rows_per_request=np.bincount(rows[:, 0].astype(np.int64), minlength=len(subset_bits)),
        row_links=rows[:, 1],
        row_numbers=row_numbers.ravel(),
        ranks=edges[:, 2].astype(np.uint32),
    )


def _check_rows(closed: _ClosedEdges, names: list[str], limit: int) -> None:
    if closed.rows_per_request.max() > limit:
        name = names[closed.rows_per_request.argmax()]
        raise ValueError(f"{name}: its items have more than {limit:,} IDs between them; exclude fewer")


def _tables(closed: _ClosedEdges, capacity: int, mask_words: int) -> tuple[np.ndarray, np.ndarray]:
    """uint32 [B, capacity, 2] and [B, capacity, mask_words], with zeros in the entries that are not used."""
    used = np.arange(capacity) < closed.rows_per_request[:, None]
    links = np.zeros(used.shape, np.uint64)
    links[used] = closed.row_links
    bits = np.zeros((used.size, mask_words), np.uint32)
    word, bit = np.divmod(closed.ranks, WORD_BITS)
    np.bitwise_or.at(bits, (np.flatnonzero(used)[closed.row_numbers], word), 1 << bit)
    return links[..., None].view(np.uint32), bits.reshape(*used.shape, mask_words)
