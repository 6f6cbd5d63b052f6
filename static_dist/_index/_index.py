"""The index on the host: building, loading, saving, changing, and the way from an ID back to its items."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist._base import MAX_LENGTH, check_end_token, check_integer, check_vocab_size
from static_dist._catalog import ChunkSource, as_one_chunk, check_id_tokens, conform_item_ids, join_chunks
from static_dist._index import _update
from static_dist._index._contents import Contents
from static_dist._index._format import Coding, Outline
from static_dist._index.build._in_memory import build_trie
from static_dist._index.store import _store


class Index:
    """A set of IDs, and the items that have them. Made by `build_index` or `load_index`, and never changed."""

    def __init__(self, contents: Contents, digest: str = ""):
        self._contents = contents
        self._digest = digest  # of the stored form, for an index that was loaded

    @property
    def _outline(self) -> Outline:
        return self._contents.outline

    @property
    def length(self) -> int:
        """Tokens in an ID; with an end token, the most that there can be, that token included."""
        return self._outline.length

    @property
    def vocab_size(self) -> int:
        return self._outline.vocab_size

    @property
    def end_token(self) -> int | None:
        return self._outline.end_token

    @property
    def num_items(self) -> int:
        return self._contents.num_items

    @property
    def subsets(self) -> tuple[str, ...]:
        """The subsets' names."""
        return tuple(name for name, _ in self._outline.subsets)

    def __len__(self) -> int:
        """The number of distinct IDs."""
        return self._contents.num_ids

    def __repr__(self) -> str:
        sizes = f"{len(self):,} IDs, {self.num_items:,} items"
        return f"Index({sizes}, length={self.length}, vocab_size={self.vocab_size})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the index in the folder `path`. An index already there stays whole until this one is."""
        with _store.Writer(path) as writer:
            for name, array in {**self._contents.built.trie.arrays, **self._contents.changes()}.items():
                writer.keep_or_copy(name, array)
            writer.commit(self._outline)

    def items(self, one_id: Any) -> list[Any]:
        """The item ids with this ID, in catalog order; empty if the ID is not in the index."""
        if np.ndim(one_id) != 1:
            raise ValueError(f"items takes one ID, not shape {np.shape(one_id)}; items_batch takes many")
        return self.items_batch(one_id)

    def items_batch(self, ids: Any) -> list[Any]:
        """`items` for each ID of [..., length], as nested lists. Takes `result.tokens` as it is."""
        flat, shape = flatten_ids(ids, self.length, self.end_token)
        return nested(self._contents.items(flat), shape)

    def ids_of(self, item_id: int | str) -> list[list[int]]:
        """The IDs of an item, without their end token: usually one, and none if the item is not in the index.

        Args:
          item_id: the item's id, or its number if items are numbered by row.
        """
        return self._ids_of_batch([item_id])[0]

    def _ids_of_batch(self, item_ids: Any) -> list[list[list[int]]]:
        """`ids_of` for each item."""
        return self._contents.ids_of(conform_item_ids("item_id", item_ids, self._contents.has_text_ids))

    @property
    def _reading(self) -> Any:
        """How the catalog was read; None for an index that was built from arrays, or of format version 1."""
        return None

    def _codes_in_use(self) -> np.ndarray:
        """bool [length, vocab_size]: the codes that items use. A removed item's may count until compaction."""
        return self._contents.codes_in_use()

    def update(
        self,
        *,
        add: Any = None,
        item_ids: Any = None,
        subsets: Mapping[str, Any] | None = None,
        remove: Any = (),
        join: Mapping[str, Any] | None = None,
        leave: Mapping[str, Any] | None = None,
    ) -> "Index":
        """An index with these changes, which shares this one's arrays. They apply in the order below.

        Args:
          remove: item ids, which must be in the index.
          add: IDs, with `item_ids` and `subsets` as in `build_index`. An item id that is already in the index
            loses its old ID and subsets. Items that are numbered by row get the next numbers.
          join: for a subset's name, the item ids that enter it.
          leave: the same, for those that leave it.
        """
        if add is None and (item_ids is not None or subsets):
            raise ValueError("item_ids and subsets describe added items, so they need add")
        added = None if add is None else as_one_chunk(add, item_ids, subsets, self.end_token)
        return Index(_update.updated(self._contents, added, remove, join or {}, leave or {}))

    def compact(self) -> "Index":
        """The same items, rebuilt in memory, so that no change is pending."""
        check_not_empty(self)
        catalog = join_chunks(list(self._contents.chunks()))
        built = Contents.of(
            build_trie(catalog, self._outline.coding, self._outline.dense_levels, length=self.length)
        )
        return Index(dataclasses.replace(built, next_row=self._contents.next_row))


def build_index(
    ids: Any,
    vocab_size: int | None = None,
    *,
    item_ids: Any = None,
    subsets: Mapping[str, Any] | None = None,
    end_token: int | None = None,
    max_length: int | None = None,
    dense_levels: int | None = None,
) -> Index:
    """Builds the index of a catalog that fits in memory.

    Args:
      ids: integers [items, length], in any order, or what `read_catalog` gives. Items may share an ID.
      vocab_size: codes a level; by default, the largest token plus one.
      item_ids: a string or a 64-bit integer for each row; by default, the row numbers.
      subsets: for each subset's name, booleans [items] that say which rows are in it.
      end_token: lets IDs vary in length. They are then lists of tokens, and this one is put after each.
      max_length: with an end token, the most tokens before it in an ID that is added later; by default, as
        many as in the longest now.
      dense_levels: top levels that keep every row as a bit mask; by default, chosen from the catalog's size.
    """
    if vocab_size is not None:
        vocab_size = check_vocab_size(vocab_size)
    if isinstance(ids, ChunkSource):
        end_token = ids.end_token if end_token is None else end_token
        vocab_size = ids.vocab_size if vocab_size is None else vocab_size
    end_token = check_end_token(end_token)
    catalog = as_one_chunk(ids, item_ids, subsets, end_token)
    coding = Coding(check_id_tokens(catalog.ids, vocab_size, catalog.name), end_token)
    length = catalog.ids.shape[1]
    if max_length is not None:
        if end_token is None:
            raise ValueError("max_length is for IDs of varying length, which need an end_token")
        length = check_integer("max_length", max_length, length - 1, MAX_LENGTH - 1) + 1
    if dense_levels is not None:
        dense_levels = check_integer("dense_levels", dense_levels, 0, length)
    return Index(Contents.of(build_trie(catalog, coding, dense_levels, length=length)))


def load_index(path: str | os.PathLike[str]) -> Index:
    """Opens a stored index. Its arrays are memory-mapped, and each block is verified when first read."""
    outline, arrays, digest = _store.read(path)
    return Index(Contents.from_stored(outline, arrays), digest)


def check_not_empty(index: Index) -> None:
    if index.num_items == 0:
        raise ValueError("every item has been removed, and an index cannot be rebuilt from none")


def flatten_ids(ids: Any, length: int, end_token: int | None) -> tuple[np.ndarray, tuple[int, ...]]:
    """With an end token, IDs may have any padding, or none."""
    ids = np.asarray(ids)
    if end_token is not None and ids.ndim and ids.dtype.kind in "iu":
        missing = [(0, 0)] * (ids.ndim - 1) + [(0, max(0, length - ids.shape[-1]))]
        ids = np.pad(ids[..., :length].astype(np.int64), missing, constant_values=end_token)
        ids[np.logical_or.accumulate(ids == end_token, -1)] = end_token
    if ids.shape[-1:] != (length,) or ids.dtype.kind not in "iu":
        raise ValueError(f"an ID is {length} integers; got {ids.dtype} of shape {list(ids.shape)}")
    return ids.reshape(-1, length).astype(np.int64), ids.shape[:-1]


def nested(lists: list[list[Any]], shape: tuple[int, ...]) -> list[Any]:
    return np.fromiter(lists, object, len(lists)).reshape(shape).tolist()
