"""Adds and removes items, sets their fields, and moves them between subsets. Each step gives new contents."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from static_dist._catalog import (
    Chunk,
    ChunkSource,
    Fields,
    as_one_chunk,
    check_id_tokens,
    conform_item_ids,
    id_columns,
    join_chunks,
    read_strings,
    with_given_fields,
)
from static_dist._index import _format, _item_table
from static_dist._index._contents import Contents
from static_dist._index._provenance import LAST_ROW, fits_64_bits, joined_range
from static_dist._index.changes._additions import Additions
from static_dist._index.changes._set_fields import refuse_missing, with_new_values
from static_dist._index.changes._subsets import following_fields


def read_additions(
    contents: Contents, add: object, item_ids: object, subsets: Mapping[str, ArrayLike] | None, fields: object
) -> Chunk:
    """What a caller gave as `add`, read as the index's own catalog was. Rows to be numbered have no item ids."""
    from_files = contents.provenance.fields if fields is None else ()
    chunk = with_given_fields(_read_rows(contents, add, item_ids, subsets, from_files), fields)
    return chunk.with_fields(chunk.fields, like=contents.provenance.fields) if len(chunk.ids) else chunk


def _read_rows(
    contents: Contents, add: object, item_ids: object, subsets: Mapping[str, ArrayLike] | None, fields: Fields
) -> Chunk:
    reading = contents.provenance.reading
    end_token = contents.outline.end_token
    if isinstance(add, ChunkSource):
        add = add.read_like(reading, {name: rule for name, rule in contents.outline.subsets if rule}, fields)
    elif (strings := read_strings(add, item_ids, subsets, end_token=end_token, like=reading)) is not None:
        return as_one_chunk(strings, None, None, end_token)
    chunk = as_one_chunk(add, item_ids, subsets, end_token)
    if isinstance(add, ChunkSource) and add.numbered_by_row:  # its numbers count the rows of its own files
        return dataclasses.replace(chunk, item_ids=None)
    return chunk


def updated(
    contents: Contents,
    *,
    add: Chunk | None,
    remove: object,
    set_fields: Mapping[str, Mapping],
    join: Mapping[str, object],
    leave: Mapping[str, object],
) -> Contents:
    contents = _edited(contents, "remove", remove, np.zeros_like)
    if add is not None and len(add.ids):
        contents = _with_added(contents, add)
    for argument, moves in (("join", join), ("leave", leave)):
        if not isinstance(moves, Mapping):
            raise ValueError(f"{argument} must map subset names to lists of item ids, not {moves!r:.60}")
    contents = following_fields(with_new_values(contents, set_fields), set_fields, moved={*join, *leave})
    for argument, moves, change in (("join", join, _with_bit), ("leave", leave, _without_bit)):
        for name, item_ids in moves.items():
            bit = np.uint32(1 << contents.outline.subset_bit(name))
            contents = _edited(contents, f"{argument}[{name!r}]", item_ids, functools.partial(change, bit))
    return contents


def _with_bit(bit: np.uint32, words: np.ndarray) -> np.ndarray:
    return words | bit


def _without_bit(bit: np.uint32, words: np.ndarray) -> np.ndarray:
    return words & ~bit


def _edited(
    contents: Contents,
    argument: str,
    given: object,
    change: Callable[[np.ndarray], np.ndarray],
    *,
    required: bool = True,
) -> Contents:
    """Applies `change` to the words of the `given` items. Added items whose word becomes 0 are dropped."""
    item_ids = conform_item_ids(argument, given, contents.has_text_ids)
    if len(item_ids) == 0:
        return contents
    places, positions = contents.built.present(item_ids)
    built = contents.built.with_sets(positions, change(contents.built.item_sets(positions)))
    missing = set(np.delete(item_ids, places).tolist())
    if added := contents.added:
        chunk = added.whole
        assert chunk.item_ids is not None and chunk.sets is not None
        if len(rows := added.rows_of(item_ids)):
            missing -= set(chunk.item_ids[rows].tolist())
            sets = chunk.sets.copy()
            sets[rows] = change(sets[rows])
            if len(gone := np.flatnonzero(sets == 0)):
                contents = _with_last_ids(contents, chunk.part(gone))
            kept = dataclasses.replace(added.whole_with_fields, sets=sets).part(np.flatnonzero(sets))
            added = Additions.of(contents.outline, kept) if sets.any() else None
    if required:
        refuse_missing(argument, missing)
    return dataclasses.replace(contents, built=built, added=added)


def _with_last_ids(contents: Contents, gone: Chunk) -> Contents:
    newly_removed = contents.newly_removed.updated(gone, contents.outline.coding)
    return dataclasses.replace(contents, newly_removed=newly_removed)


def _with_added(contents: Contents, add: Chunk) -> Contents:
    outline = contents.outline
    _check_ids(outline, add)
    if add.item_ids is None:
        item_ids = _next_numbers(contents, len(add.ids))
    else:
        item_ids = conform_item_ids("item_ids", add.item_ids, contents.has_text_ids)
        _check_range(contents, item_ids)
        contents = _edited(contents, "item_ids", item_ids, np.zeros_like, required=False)
    if contents.num_added + len(item_ids) > _format.MAX_ADDED:
        raise ValueError(
            f"at most {_format.MAX_ADDED:,} additions can be pending; compact or rebuild the index"
        )
    sets = np.ones(len(item_ids), np.uint32)
    for bit, (name, _) in enumerate(add.subsets, 1):
        assert add.sets is not None
        sets |= (add.sets >> bit & 1).astype(np.uint32) << outline.subset_bit(name)
    ids = id_columns(add.ids.astype(outline.coding.dtype), 0, outline.length)
    new = Chunk(ids, item_ids, subsets=outline.subsets, sets=sets, fields=add.fields)
    added = Additions.of(
        outline, join_chunks([contents.added.whole_with_fields, new] if contents.added else [new])
    )
    provenance = contents.provenance
    if (next_row := contents.provenance.next_row) is not None:  # a number is never used again
        next_row = min(LAST_ROW, max(next_row, int(item_ids.max()) + 1))
        provenance = dataclasses.replace(provenance, next_row=next_row)
    return dataclasses.replace(contents, provenance=provenance, added=added)


def _check_ids(outline: _format.Outline, add: Chunk) -> None:
    if outline.end_token is not None and add.ids.shape[1] > outline.length:
        row = int(add.ids.sizes.argmax())
        raise ValueError(
            f"{add.name(row)}: has {add.ids.sizes[row]} tokens, and the index has room for "
            f"{outline.length - 1}; build it with a larger max_length"
        )
    if outline.end_token is None and add.ids.shape[1] != outline.length:
        raise ValueError(
            f"{add.name(0)}: has {add.ids.shape[1]} tokens, but the index's IDs have {outline.length}"
        )
    check_id_tokens(add.ids, outline.vocab_size, add.name)


def _check_range(contents: Contents, item_ids: np.ndarray) -> None:
    """Refuses item ids that no compaction could store beside the index's own."""
    if contents.has_text_ids or (item_ids.min() >= 0 and item_ids.max() < 2**63):
        return
    id_range = joined_range(contents.id_range, _item_table.id_range(item_ids))
    if id_range and not fits_64_bits(id_range):
        raise ValueError(
            f"item_ids: the index would have item ids from {id_range[0]} to {id_range[1]}, which do not fit 64 bits "
            "(removed items count until it is compacted); nothing was changed"
        )


def _next_numbers(contents: Contents, count: int) -> np.ndarray:
    first = contents.provenance.next_row
    if first is None:
        unsure = contents.provenance.version == 1 and not contents.has_text_ids
        note = (
            ". If they are row numbers, from a build with where or drop_padding, format version 1 did not "
            "record that: give the new items their numbers as item ids, or build the index again"
        )
        raise ValueError(
            f"the index has item ids of its own, so added items need them too{note if unsure else ''}"
        )
    if first + count > LAST_ROW:
        raise ValueError(
            "the index has an item id so large that no row numbers are left; give the added items item ids"
        )
    return np.arange(first, first + count)
