"""The steps of an update: it removes items, adds or replaces them, sets fields, and moves items between subsets."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from static_dist._catalog import (
    NO_CODEBOOKS,
    Changes,
    Chunk,
    ChunkSource,
    ContentInMemory,
    as_one_chunk,
    check_id_tokens,
    conform_item_ids,
    follows_clock,
    id_columns,
    join_chunks,
    possible_item_ids,
    read_strings,
    with_given_fields,
)
from static_dist._ids import CatalogWithIds, IdOptions
from static_dist._index import _format, _item_table
from static_dist._index._contents import Contents
from static_dist._index._given_ids import GivenIds
from static_dist._index._provenance import LAST_ROW, fits_64_bits, joined_range
from static_dist._index.changes._additions import Additions
from static_dist._index.changes._conditions import following_additions, following_fields
from static_dist._index.changes._items import (
    current_values,
    edited,
    refuse_missing,
    with_last_ids,
    with_new_values,
    without_items,
    words_of,
)
from static_dist._index.changes._removed import as_texts, fitting


def removed(contents: Contents, remove: object) -> Contents:
    return without_items(contents, _known(contents, "remove", remove))


def changed(
    contents: Contents, set_fields: object, *, join: Mapping[str, object], leave: Mapping[str, object]
) -> Contents:
    for argument, moves in (("join", join), ("leave", leave)):
        if not isinstance(moves, Mapping):
            raise ValueError(f"{argument} must map subset names to lists of item ids, not {moves!r:.60}")
    changes = Changes.of(set_fields)
    contents = following_fields(with_new_values(contents, changes), changes, moved={*join, *leave})
    for name, item_ids in join.items():
        contents = _moved(contents, "join", name, item_ids)
    for name, item_ids in leave.items():
        contents = _moved(contents, "leave", name, item_ids)
    return contents


def _moved(contents: Contents, verb: str, subset: str, given: object) -> Contents:
    bit = np.uint32(1 << contents.outline.subset_bit(subset))
    item_ids = _known(contents, f"{verb}[{subset!r}]", given)
    condition = dict(contents.outline.subsets)[subset]
    if len(item_ids) and follows_clock(condition, contents.provenance.fields):
        raise ValueError(
            f"{verb}: the subset {subset} follows the clock, by {condition!r}, so items cannot be moved by name; "
            "set the fields that it reads (--set)"
        )
    return edited(contents, item_ids, lambda words, *_: words | bit if verb == "join" else words & ~bit)


def _known(contents: Contents, argument: str, given: object) -> np.ndarray:
    item_ids = conform_item_ids(argument, given, contents.has_text_ids)
    refuse_missing(contents, argument, item_ids)
    return item_ids


def with_added(
    contents: Contents, add: object, item_ids: object, subsets: Mapping[str, ArrayLike] | None, fields: object
) -> Contents:
    """The arguments are those of `Index.update`. Files and strings are read as the index's own catalog was."""
    reading = contents.provenance.reading
    end_token = contents.outline.end_token
    if isinstance(add, ChunkSource):
        rules = {name: rule for name, rule in contents.outline.subsets if rule}
        add = _with_ids(
            contents, add.read_like(reading, rules, contents.provenance.fields if fields is None else ())
        )
        rows = _with_fields(contents, as_one_chunk(add, item_ids, subsets, end_token), fields)
        return _with_catalog(contents, add, rows)
    if contents.codebooks is not None:
        add, item_ids, subsets = _with_ids(contents, ContentInMemory(add, item_ids, subsets)), None, None
    elif (strings := read_strings(add, item_ids, subsets, end_token=end_token, like=reading)) is not None:
        add, item_ids, subsets = strings, None, None
    rows = _with_fields(contents, as_one_chunk(add, item_ids, subsets, end_token), fields)
    if len(rows.ids) == 0:
        return contents
    if rows.item_ids is None:
        rows = dataclasses.replace(rows, item_ids=_next_numbers(contents, len(rows.ids)))
    added = conform_item_ids("item_ids", rows.item_ids, contents.has_text_ids)
    contents = _with_rows(contents, rows, np.zeros(len(added), np.uint32))
    return following_additions(contents, added, given=[name for name, _ in rows.subsets])


def _with_ids(contents: Contents, catalog: ChunkSource) -> ChunkSource:
    if not catalog.has_content:
        return catalog
    if contents.codebooks is None:
        raise ValueError(NO_CODEBOOKS)
    return CatalogWithIds(catalog, IdOptions(earlier=GivenIds(contents)))


def _with_fields(contents: Contents, rows: Chunk, fields: object) -> Chunk:
    rows = with_given_fields(rows, fields)
    return rows.with_fields(rows.fields, like=contents.provenance.fields) if len(rows.ids) else rows


def _with_catalog(contents: Contents, catalog: ChunkSource, rows: Chunk) -> Contents:
    """`rows` are those of the catalog that meet the build's `where`. The others take their items out of the index."""
    left_out = list(catalog.left_out()) if contents.provenance.where else []
    gone = join_chunks(left_out) if left_out else None
    if catalog.numbered_by_row and (len(rows.ids) or gone):
        # Its own numbers count all rows of its files, also those that are no part of the update.
        own = np.arange(len(rows.ids)) if rows.item_ids is None else rows.item_ids
        taken = np.sort(np.concatenate([own, np.asarray(gone.item_ids) if gone else own[:0]]))
        numbers = _next_numbers(contents, len(taken))
        rows = dataclasses.replace(rows, item_ids=numbers[taken.searchsorted(own)])
        gone = gone and dataclasses.replace(
            gone, item_ids=numbers[taken.searchsorted(np.asarray(gone.item_ids))]
        )
        contents = _counting_past(contents, numbers)
    elif contents.provenance.fields:
        _refuse_missing_keys(contents, catalog, [part for part in (rows, gone) if part and len(part.ids)])
    words = None  # a file cannot name a subset that has no condition, so an item stays in those
    if len(rows.ids):
        words = words_of(contents, conform_item_ids("item_ids", rows.item_ids, contents.has_text_ids))
    if gone:
        item_ids = possible_item_ids("item_ids", gone.item_ids, contents.item_id_dtype)
        contents = without_items(contents, item_ids)
        # A row whose ID cannot be read leaves its item the ID that it had.
        is_news = (fitting(gone.ids, contents.outline).sizes > 0) | ~contents.remembers(
            np.asarray(gone.item_ids)
        )
        contents = with_last_ids(contents, gone.part(np.flatnonzero(is_news)))
    return contents if words is None else _with_rows(contents, rows, words)


def _refuse_missing_keys(contents: Contents, catalog: ChunkSource, parts: list[Chunk]) -> None:
    """An added row replaces the whole item, so a key that it lacks would erase a value."""
    texts = {text for part in parts for text in as_texts(np.asarray(part.item_ids))}
    if not words_of(contents, possible_item_ids("item_ids", texts, contents.item_id_dtype)).any():
        return
    for name, lacking in catalog.missing_keys():
        rows = {text: row for row, text in enumerate(as_texts(np.asarray(lacking.item_ids))) if text in texts}
        item_ids = possible_item_ids("item_ids", list(rows), contents.item_id_dtype)
        places, values = current_values(contents, name, item_ids)
        for item_id, value in zip(item_ids[places].tolist(), values, strict=True):
            if value is not None:
                raise ValueError(
                    f"{lacking.name(rows[str(item_id)])}: replaces the item {item_id!r:.60}, but lacks a key for its "
                    f"field {name}, which is {value!s:.60} now. Give a value or null; or, to change only some "
                    "fields, use --set; nothing was changed"
                )


def _with_rows(contents: Contents, add: Chunk, words: np.ndarray) -> Contents:
    """The rows have item ids. `words` says which of the subsets that `add` does not name each row is in."""
    outline = contents.outline
    _check_ids(outline, add)
    item_ids = conform_item_ids("item_ids", add.item_ids, contents.has_text_ids)
    _check_range(contents, item_ids)
    # Items that are replaced need no record of their old IDs.
    contents = dataclasses.replace(without_items(contents, item_ids), newly_removed=contents.newly_removed)
    if contents.num_added + len(item_ids) > _format.MAX_ADDED:
        raise ValueError(
            f"at most {_format.MAX_ADDED:,} additions can be pending; compact or rebuild the index"
        )
    sets = words | np.uint32(1)
    for bit, (name, _) in enumerate(add.subsets, 1):
        assert add.sets is not None
        own_bit = np.uint32(1 << outline.subset_bit(name))
        sets = np.where(add.sets >> bit & 1, sets | own_bit, sets & ~own_bit)
    ids = id_columns(add.ids.astype(outline.coding.dtype), 0, outline.length)
    new = Chunk(ids, item_ids, subsets=outline.subsets, sets=sets, fields=add.fields)
    added = (contents.added or Additions(outline, contents.provenance.fields)).with_rows(new)
    return dataclasses.replace(_counting_past(contents, item_ids), added=added)


def _counting_past(contents: Contents, item_ids: np.ndarray) -> Contents:
    """A row number is never used again."""
    if (next_row := contents.provenance.next_row) is None:
        return contents
    next_row = min(LAST_ROW, max(next_row, int(item_ids.max()) + 1))
    return dataclasses.replace(
        contents, provenance=dataclasses.replace(contents.provenance, next_row=next_row)
    )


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
