"""From what a rule gave one version of the built trie to what it gives another, at the cost of what differs.

Versions differ only in the layers that they do not share. The arrays are copied if they change, since requests to the
other version may be reading them.
"""

import dataclasses
from typing import TypeVar

import numpy as np

from static_dist._base import WORD_BITS, spans
from static_dist._index import ChangeLayer, Trie, is_row
from static_dist._rules._values import NOT_ALLOWED, AllItems, Edits, ItemValues, ListedItems, TrieValues

_FEW_ITEMS = 2**12
_MOST_SHARE = 1 / 64  # with more of the items than this, and than a few, a whole pass is quicker

_Items = TypeVar("_Items", AllItems, ItemValues)
NamedLayers = dict[
    tuple[str, str], ChangeLayer
]  # by a field's name, or "" for removals and moves, and by digest


def positions_changed(earlier: Edits, layers: NamedLayers, trie: Trie) -> np.ndarray | None:
    """Ascending, and perhaps with some that are as they were. None if they are too many for a patch."""
    gone = [keys for name, keys in earlier.items() if name not in layers]
    new = [layer["keys"] for name, layer in layers.items() if name not in earlier]
    known = [keys for keys in (*gone, *new) if keys is not None]
    most = max(_FEW_ITEMS, _MOST_SHARE * trie.outline.num_items)
    if len(known) < len(gone) + len(new) or any(len(keys) > most for keys in known):
        return None
    return np.unique(np.concatenate([np.empty(0, np.int64), *(keys[:] for keys in known)]))


def patched_items(items: _Items, positions: np.ndarray, values: np.ndarray) -> _Items:
    """`items`, with `values` at `positions`. It is the same object if it has those already."""
    differ = items.at(positions) != values
    if not differ.any():
        return items
    positions = positions[differ]
    values = values[differ]
    if isinstance(items, ListedItems):
        merged, latest = np.unique(np.concatenate([positions, items.positions]), return_index=True)
        values = np.concatenate([values, items.values])[latest]
        return ListedItems(merged[values > NOT_ALLOWED], values[values > NOT_ALLOWED])  # type: ignore[return-value]
    bits = items.bits.copy()
    _set_bits(bits.view(np.uint32), positions, values > NOT_ALLOWED)
    if items.boosts is None:
        return AllItems(bits, None)
    boosts = items.boosts.copy()
    boosts[positions] = values
    return AllItems(bits, boosts)


def patched(trie: Trie, earlier: TrieValues, positions: np.ndarray, values: np.ndarray) -> TrieValues:
    """`earlier`, with these items' `values`, which are followed up the trie for as long as they change an edge."""
    result = dataclasses.replace(earlier, items=patched_items(earlier.items, positions, values))
    positions = positions[earlier.items.at(positions) != values]
    rising = np.ones(len(positions), bool)
    for taken in reversed(list(trie.paths(positions))):
        moving = np.flatnonzero(rising[taken.queries])
        if len(moving) == 0:
            continue
        slots, firsts, which = np.unique(taken.slots[moving], return_index=True, return_inverse=True)
        links = taken.links[moving[firsts]]
        to_row = is_row(links)
        largest = np.empty(len(slots), np.float32)
        below_rows = trie.edge_bounds(links[to_row], taken.level + 1)
        below_tails = trie.first_positions(slots[~to_row]), taken.ends[moving[firsts]][~to_row]
        for chosen, (begins, ends), read in (
            (to_row, below_rows, result.at_edges),
            (~to_row, below_tails, result.items.at),
        ):
            largest[chosen] = np.maximum.reduceat(
                read(spans(begins, ends)), np.cumsum(ends - begins) - (ends - begins)
            )
        changed = largest != result.at_edges(slots)
        rising[taken.queries[moving]] = changed[which]
        if changed.any():
            result = _with_edges(result, earlier, slots[changed], largest[changed])
    return result


def _with_edges(result: TrieValues, earlier: TrieValues, slots: np.ndarray, values: np.ndarray) -> TrieValues:
    """An array is copied when it first differs from that of `earlier`, and after that is changed in place."""
    bits = result.edge_bits
    boosts = result.edge_boosts
    if ((result.at_edges(slots) > NOT_ALLOWED) != (values > NOT_ALLOWED)).any():
        bits = bits.copy() if bits is earlier.edge_bits else bits
        _set_bits(bits, slots, values > NOT_ALLOWED)
    if boosts is not None:
        boosts = boosts.copy() if boosts is earlier.edge_boosts else boosts
        boosts[slots] = values
    return dataclasses.replace(result, edge_bits=bits, edge_boosts=boosts)


def _set_bits(words: np.ndarray, places: np.ndarray, flags: np.ndarray) -> None:
    word, bit = np.divmod(places, WORD_BITS)
    masks = np.uint32(1) << bit.astype(np.uint32)
    np.bitwise_and.at(words, word, ~masks)
    np.bitwise_or.at(words, word[flags], masks[flags])
