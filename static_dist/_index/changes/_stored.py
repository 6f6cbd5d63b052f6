"""Changes a stored index. Writers take turns, so that none works from a version that another has replaced."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from static_dist._catalog import Chunk
from static_dist._index._contents import Contents
from static_dist._index._index import (
    CatalogLike,
    FieldValues,
    Index,
    ItemIds,
    NewValues,
    check_not_empty,
    load_again,
    load_index,
)
from static_dist._index._provenance import VERSION
from static_dist._index.build._budget import Budget
from static_dist._index.build._on_disk import DiskBuild
from static_dist._index.build._scratch import clear_scratch
from static_dist._index.store import _store
from static_dist._index.store._arrays import StoredArray


def update_index(
    path: str | os.PathLike[str],
    *,
    add: CatalogLike | None = None,
    item_ids: ItemIds | None = None,
    subsets: Mapping[str, ArrayLike] | None = None,
    fields: FieldValues | None = None,
    remove: ItemIds = (),
    set_fields: NewValues | None = None,
    join: Mapping[str, ItemIds] | None = None,
    leave: Mapping[str, ItemIds] | None = None,
) -> Index:
    """Applies `Index.update` to a stored index, atomically, and gives the result. Only the changes are written.

    Args:
      path: the index's folder.
      add: IDs to add, in any form that `build_index` takes; or vectors or texts, if the index makes its own.
      item_ids: the added items' ids. One that is already in the index loses its old ID, subsets and fields.
      subsets: for a subset's name, booleans that say which of the added items are in it.
      fields: for each of the index's fields, the added items' values. Files bring their own.
      remove: item ids, which must be in the index.
      set_fields: for a field's name, the new value of each item id that changes.
      join: for a subset's name, the item ids that enter it.
      leave: the same, for those that leave it.
    """
    _store.stored_as(path)  # refuses a wrong path before a lock is made there
    with _store.locked(path):
        index = load_index(path)
        updated = index.update(
            add=add,
            item_ids=item_ids,
            subsets=subsets,
            fields=fields,
            remove=remove,
            set_fields=set_fields,
            join=join,
            leave=leave,
        )
        updated.save(path)
        return load_again(index, path)


def compact_index(
    path: str | os.PathLike[str], *, memory_limit: int | str = "4GB", progress: bool = False
) -> Index:
    """Rebuilds a stored index with its pending changes folded in. Updates wait until it is done.

    An index of an older format version is rebuilt in the current one, even if no change is pending.

    Args:
      path: the index's folder.
      memory_limit: for the whole process: bytes, or a size such as "2GB".
      progress: whether to show progress bars.
    """
    _store.stored_as(path)  # refuses a wrong path before a lock is made there
    with _store.locked(path):
        stored = _store.read(path, keep_pages=False)
        contents = Contents.from_stored(stored)
        check_not_empty(contents)
        outline = contents.outline
        budget = Budget.within(memory_limit, outline.coding, outline.length)
        if not (contents.pending or contents.newly_removed) and contents.provenance.version == VERSION:
            # A compaction may have been killed between its commit and its clearing up.
            _store.remove_unused(Path(path))
            clear_scratch(Path(path))
            return load_index(path)
        build = DiskBuild(
            coding=outline.coding,
            length=outline.length,
            budget=budget,
            dense_levels=outline.dense_levels,
            provenance=contents.provenance,
            progress=progress,
            source=stored.stored_as.digest,
            removed=lambda: _releasing_pages(contents.removed_chunks(), contents),
            codebooks=contents.codebooks,
        )
        return build.run(_releasing_pages(contents.chunks(), contents), path, contents.num_items)


def _releasing_pages(chunks: Iterator[Chunk], contents: Contents) -> Iterator[Chunk]:
    arrays = [array for array in contents.arrays().values() if isinstance(array, StoredArray)]
    for chunk in chunks:
        yield chunk
        for array in arrays:
            array.release_pages()
