"""The index on the host: building, loading, saving, changing, and the way from an ID back to its items."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import MAX_LENGTH, check_end_token, check_integer, check_vocab_size
from static_dist._catalog import (
    ChunkSource,
    ContentInMemory,
    Fields,
    Reading,
    as_one_chunk,
    check_id_tokens,
    join_chunks,
    possible_item_ids,
    read_strings,
    with_given_fields,
)
from static_dist._ids import CatalogWithIds, IdOptions
from static_dist._index import _codes
from static_dist._index._contents import Contents, ItemId
from static_dist._index._format import Coding, Outline
from static_dist._index._given_ids import (
    GivenIds,
    kept_by_rebuild,
    refuse_with_content,
    refuse_without_content,
)
from static_dist._index._provenance import Provenance
from static_dist._index._summary import IndexSummary, summarize, verify_checksums
from static_dist._index.build._builder import build_trie
from static_dist._index.changes import _update
from static_dist._index.changes._conditions import conditions_of
from static_dist._index.store import _store

CatalogLike = ArrayLike | Sequence[str] | Sequence[Sequence[int]] | ChunkSource
ItemIds = Collection[ItemId] | np.ndarray
FieldValues = Mapping[str, ArrayLike | Sequence[Any]]
NewValues = Mapping[str, Mapping[Any, Any]]  # by field, and then by item id


class Index:
    """A set of IDs, and the items that have them. Made by `build_index` or `load_index`, and never changed."""

    def __init__(self, contents: Contents, stored: _store.Stored | None = None):
        self.contents = contents
        self.stored = stored  # the files that it was loaded from
        self.loaded_as = stored.stored_as if stored else _store.StoredAs()  # what `stored_as` gave then

    @property
    def reading(self) -> Reading | None:
        """How the catalog was read; None for an index that was built from arrays, or in format version 1."""
        return self.contents.provenance.reading

    @property
    def stored_fields(self) -> Fields:
        return self.contents.provenance.fields

    @property
    def outline(self) -> Outline:
        return self.contents.outline

    @property
    def length(self) -> int:
        """Tokens in an ID; with an end token, the most that there can be, that token included."""
        return self.outline.length

    @property
    def vocab_size(self) -> int:
        return self.outline.vocab_size

    @property
    def end_token(self) -> int | None:
        return self.outline.end_token

    @property
    def num_items(self) -> int:
        return self.contents.num_items

    @property
    def subsets(self) -> tuple[str, ...]:
        """The subsets' names."""
        return tuple(name for name, _ in self.outline.subsets)

    @property
    def fields(self) -> dict[str, str]:
        """The type of each field, as DuckDB names it: `{"price": "DOUBLE", "tags": "VARCHAR[]"}`."""
        return self.contents.field_types

    @property
    def codebooks(self) -> np.ndarray | None:
        """float32 [levels, vocab_size, dimensions], if the index makes its own IDs, and otherwise None.

        An item's vector is close to the sum of what its codes stand for here. A small catalog leaves the higher codes
        without a centroid, and those are zeros.
        """
        if self.contents.codebooks is None:
            return None
        fitted = GivenIds(self.contents).codebooks
        return np.pad(fitted, [(0, 0), (0, self.vocab_size - fitted.shape[1]), (0, 0)])

    def __len__(self) -> int:
        """The number of distinct IDs."""
        return self.contents.num_ids

    def __repr__(self) -> str:
        sizes = f"{len(self):,} IDs, {self.num_items:,} items"
        return f"Index({sizes}, length={self.length}, vocab_size={self.vocab_size})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the index, with its pending changes, in the current format version.

        Args:
          path: a new or empty folder, or one with an index, which stays whole until this one is.
        """
        contents = self.contents.in_current_format()
        with _store.Writer(path) as writer:
            for name, array in contents.built_arrays().items():
                writer.keep_or_copy(name, array)
            writer.commit(contents.outline, contents.provenance, contents.changes())

    def summary(self, *, verify: bool = False, progress: bool = False) -> IndexSummary:
        """What `static-dist inspect` shows: counts, sizes, subsets, fields, pending changes and the trie's levels.

        Args:
          verify: whether to read every block of a stored index first. A bad one raises `DamagedIndexError`.
          progress: whether to show a progress bar while verifying.
        """
        if verify:
            verify_checksums(self.contents, progress)
        return summarize(self.contents, self.loaded_as.digest)

    def items(self, one_id: ArrayLike) -> list[ItemId]:
        """The item ids with this ID, in catalog order; empty if the ID is not in the index.

        Args:
          one_id: the ID's codes. If lengths vary, its end token may be left out.
        """
        if np.ndim(one_id) != 1:
            raise ValueError(f"items takes one ID, not shape {np.shape(one_id)}; items_batch takes many")
        return self.items_batch(one_id)

    def items_batch(self, ids: ArrayLike) -> list[Any]:
        """`items` for each of many IDs, as nested lists.

        Args:
          ids: integers [..., length], such as a search's `result.tokens`.
        """
        flat, shape = flatten_ids(ids, self.length, self.end_token)
        return nested(self.contents.items(flat), shape)

    def ids_of(self, item_id: ItemId) -> list[list[int]]:
        """The IDs of an item, without their end token: usually one, and none if the item is not in the index.

        Args:
          item_id: the item's id, or its number if items are numbered by row.
        """
        return self.ids_of_batch([item_id])[0]

    def ids_of_batch(self, item_ids: ItemIds) -> list[list[list[int]]]:
        """`ids_of` for each item."""
        possible = possible_item_ids("item_id", item_ids, self.contents.item_id_dtype)
        found = dict(zip(map(str, possible.tolist()), self.contents.ids_of(possible), strict=True))
        given = np.asarray(item_ids).tolist() if hasattr(item_ids, "__array__") else item_ids
        return [found.get(str(item_id), []) for item_id in given]

    def history_ids(self, item_ids: ItemIds) -> list[list[int] | None]:
        """Each item's first ID, also if it was removed; None if the index never had the item."""
        return self.contents.history_ids(possible_item_ids("item_id", item_ids, object))

    def codes_in_use(self) -> np.ndarray:
        """bool [length, vocab_size]: the codes that items use. A removed item's may count until compaction."""
        return _codes.codes_table(self.contents.codes_in_use, self.outline.coding, self.length)

    def update(
        self,
        *,
        add: CatalogLike | None = None,
        item_ids: ItemIds | None = None,
        subsets: Mapping[str, ArrayLike] | None = None,
        fields: FieldValues | None = None,
        remove: ItemIds = (),
        set_fields: NewValues | None = None,
        join: Mapping[str, ItemIds] | None = None,
        leave: Mapping[str, ItemIds] | None = None,
    ) -> "Index":
        """An index with these changes, which shares this one's arrays. They apply in the order below.

        Args:
          remove: item ids, which must be in the index. They keep their IDs for histories.
          add: IDs, in any form that `build_index` takes. Files and strings are read as the index's own catalog
            was, with its tokenizer, prefix, offsets, columns and subsets' conditions. Integers are taken as codes.
            Rows that do not meet the build's `where` are left out. An index that makes its own IDs takes vectors
            or texts in place of IDs, and an item that has had an ID keeps it.
          item_ids: the added items' ids. One that is already in the index loses its old ID, subsets and
            fields. In an index that is numbered by row, items without ids get the next numbers.
          subsets: for a subset's name, booleans that say which of the added items are in it.
          fields: for each of the index's fields, the added items' values. Files bring their own.
          set_fields: for a field's name, the new value of each item id that changes: `{"price": {"A-1": 9.5}}`.
            IDs stay as they are, and no spare room is used. None clears a value. A subset whose condition uses the
            field follows it, and an item that no longer meets the build's `where` is removed.
          join: for a subset's name, the item ids that enter it.
          leave: the same, for those that leave it.
        """
        if add is None and (item_ids is not None or subsets):
            raise ValueError("item_ids and subsets describe added items, so they need add")
        if add is None and fields:
            raise ValueError(
                "fields describes added items, so it needs add; set_fields changes items that are there"
            )
        contents = _update.removed(self.contents, remove)
        if add is not None:
            contents = _update.with_added(contents, add, item_ids, subsets, fields)
        return Index(_update.changed(contents, set_fields or {}, join=join or {}, leave=leave or {}))

    def compact(self) -> "Index":
        """The same items, rebuilt in memory, so that no change is pending."""
        check_not_empty(self.contents)
        catalog = join_chunks(list(self.contents.chunks()))
        trie = build_trie(catalog, self.outline.coding, self.outline.dense_levels, length=self.length)
        return Index(
            Contents.of(
                trie, self.contents.provenance, self.contents.removed_chunks(), self.contents.codebooks
            )
        )


def conditions_for_files(index: Index, without: Collection[str]) -> list[str]:
    """The conditions that need more than the fields, so that `--set` evaluates them on its files.

    Args:
      without: the subsets that the caller looks after.
    """
    conditions = conditions_of(index.contents)
    return [
        condition.sql for condition in conditions if condition.obstacle and condition.subset not in without
    ]


def build_index(
    ids: CatalogLike,
    vocab_size: int | None = None,
    *,
    item_ids: ItemIds | None = None,
    subsets: Mapping[str, ArrayLike] | None = None,
    fields: FieldValues | None = None,
    end_token: int | None = None,
    max_length: int | None = None,
    dense_levels: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    text_prefix: str = "",
    allow_unknown: bool = False,
    levels: int | None = None,
    embedder: str | os.PathLike[str] | None = None,
    ids_from: Index | str | os.PathLike[str] | None = None,
) -> Index:
    """Builds the index of a catalog that fits in memory.

    Args:
      ids: the items' IDs, in any order: integers [items, length]; strings of codes, such as "<a_1><b_7>"; texts,
        with a tokenizer; or what `read_catalog` gives. Items may share an ID. With `levels`, `embedder` or
        `ids_from`, they are vectors [items, dimensions] or texts, from which the IDs are made.
      vocab_size: codes a level; by default, the largest token plus one, or 256 for IDs that are made.
      item_ids: a string or a 64-bit integer for each row; by default, the row numbers.
      subsets: for each subset's name, booleans [items] that say which rows are in it.
      fields: for each field's name, a value for each row: numbers, booleans, text, dates, timestamps, or lists of
        them, with None or NaN where one is missing. Requests can filter and boost by them. Needs the `tables` extra.
      end_token: lets IDs vary in length. They are then lists of tokens, and this one is put after each.
      max_length: with an end token, the most tokens before it in an ID that is added later; by default, as
        many as in the longest now.
      dense_levels: top levels that keep every row as a bit mask; by default, chosen from the catalog's size.
      tokenizer: makes IDs from texts, as in `read_catalog`.
      text_prefix: put before each text; a space, if the text will follow a word.
      allow_unknown: accepts texts in which the tokenizer finds its unknown token.
      levels: of residual k-means, for IDs that are made; by default, 3. One more code tells items apart.
      embedder: makes the vectors of texts, as in `read_catalog`.
      ids_from: an earlier index that made its own IDs, or its folder. Its items keep theirs, and new items get IDs
        from its codebooks.
    """
    if vocab_size is not None:
        vocab_size = check_vocab_size(vocab_size)
    if isinstance(ids, ChunkSource) and embedder is not None:
        raise ValueError("for a catalog in files, give embedder to read_catalog")
    if not isinstance(ids, ChunkSource) and (levels, embedder, ids_from) != (None, None, None):
        ids, item_ids, subsets = ContentInMemory(ids, item_ids, subsets, embedder), None, None
    if isinstance(ids, ChunkSource) and ids.has_content:
        refuse_with_content(end_token=end_token, max_length=max_length, tokenizer=tokenizer)
        earlier = None if ids_from is None else kept_by_rebuild(contents_at(ids_from), ids)
        ids = CatalogWithIds(ids, IdOptions(levels=levels, vocab_size=vocab_size, earlier=earlier))
    else:
        refuse_without_content(levels=levels, ids_from=ids_from)
    strings = read_strings(
        ids,
        item_ids,
        subsets,
        tokenizer=tokenizer,
        text_prefix=text_prefix,
        end_token=end_token,
        allow_unknown=allow_unknown,
    )
    if strings is not None:
        return build_index(
            strings, vocab_size, fields=fields, max_length=max_length, dense_levels=dense_levels
        )
    if isinstance(ids, ChunkSource):
        end_token = ids.end_token if end_token is None else end_token
        vocab_size = ids.vocab_size if vocab_size is None else vocab_size
    end_token = check_end_token(end_token)
    catalog = with_given_fields(as_one_chunk(ids, item_ids, subsets, end_token), fields)
    coding = Coding(check_id_tokens(catalog.ids, vocab_size, catalog.name), end_token)
    longest = catalog.ids.shape[1]
    length = check_max_length(max_length, end_token, least=longest - 1) or longest
    if dense_levels is not None:
        dense_levels = check_integer("dense_levels", dense_levels, 0, length)
    trie = build_trie(catalog, coding, dense_levels, length=length)
    gone = ids.remembered() if isinstance(ids, ChunkSource) else ()
    codebooks = ids.codebooks.ravel() if isinstance(ids, CatalogWithIds) else None
    return Index(Contents.of(trie, Provenance.of_catalog(ids, catalog.fields), gone, codebooks))


def contents_at(index: Index | str | os.PathLike[str]) -> Contents:
    """To be read through once. What has been read of a folder does not stay in memory."""
    if isinstance(index, Index):
        return index.contents
    return Contents.from_stored(_store.read(index, keep_pages=False))


def load_index(path: str | os.PathLike[str]) -> Index:
    """Opens a stored index. Its arrays are memory-mapped, and each block is verified when first read.

    Args:
      path: the index's folder.
    """
    stored = _store.read(path)
    return Index(Contents.from_stored(stored), stored)


def load_again(earlier: Index, path: str | os.PathLike[str], manifest: str = "") -> Index:
    """`load_index`, which opens only the files that are new since `earlier` was loaded.

    With the `manifest` of another process's `loaded_as`, it opens that version, if the folder still has its files.
    """
    stored = _store.read(path, opened=earlier.stored, wanted=manifest)
    return Index(Contents.from_stored(stored), stored)


def check_max_length(max_length: int | None, end_token: int | None, *, least: int) -> int | None:
    """The index's length, which counts the end token too."""
    if max_length is None:
        return None
    if end_token is None:
        raise ValueError("max_length is for IDs of varying length, which need an end_token")
    return check_integer("max_length", max_length, least, MAX_LENGTH - 1) + 1


def check_not_empty(contents: Contents) -> None:
    if contents.num_items == 0:
        raise ValueError("every item has been removed, and an index cannot be rebuilt from none")


def flatten_ids(ids: ArrayLike, length: int, end_token: int | None) -> tuple[np.ndarray, tuple[int, ...]]:
    """int64 [count, length], and the shape that the count came from. With an end token, any padding will do."""
    ids = np.asarray(ids)
    if end_token is not None and ids.ndim and ids.dtype.kind in "iu":
        missing = [(0, 0)] * (ids.ndim - 1) + [(0, max(0, length - ids.shape[-1]))]
        ids = np.pad(ids[..., :length].astype(np.int64), missing, constant_values=end_token)
        ids[np.logical_or.accumulate(ids == end_token, -1)] = end_token
    if ids.shape[-1:] != (length,) or ids.dtype.kind not in "iu":
        raise ValueError(f"an ID is {length} integers; got {ids.dtype} of shape {list(ids.shape)}")
    return ids.reshape(-1, length).astype(np.int64), ids.shape[:-1]


def nested(lists: list[list[ItemId]], shape: tuple[int, ...]) -> list[Any]:
    """One list for each ID of `flatten_ids`, put back in the shape that it gave."""
    return np.fromiter(lists, object, len(lists)).reshape(shape).tolist()
