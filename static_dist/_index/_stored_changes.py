"""Changes a stored index. Writers take turns, so that none works from a version that another has replaced."""

import os
from typing import Any

from static_dist._index._index import Index, check_not_empty, load_index
from static_dist._index.build._on_disk import plan_build
from static_dist._index.store import _store


def update_index(path: str | os.PathLike[str], **changes: Any) -> Index:
    """Applies `Index.update(**changes)` to a stored index, atomically. Only the changes are written."""
    load_index(path)  # refuses a wrong path before a lock is made there
    with _store.locked(path):
        load_index(path).update(**changes).save(path)
        return load_index(path)


def compact_index(
    path: str | os.PathLike[str], *, memory_limit: int | str = "4GB", progress: bool = False
) -> Index:
    """Rebuilds a stored index with its pending changes folded in. Updates wait until it is done."""
    load_index(path)
    with _store.locked(path):
        index = load_index(path)
        check_not_empty(index)
        contents, outline = index._contents, index._outline
        if not contents.pending:
            return index
        if outline.end_token is not None:
            index.compact().save(path)
            return load_index(path)
        build = plan_build(outline.coding, outline.length, memory_limit, outline.dense_levels, progress)
        return build.run(contents.chunks(), path, index.num_items, contents.next_row)
