"""The IDs that an index has made, so that updates and rebuilds keep them and give none twice."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from static_dist._catalog import Chunk, ChunkSource, Ragged, Reading
from static_dist._ids import REFIT, as_keys, find_keys
from static_dist._index._contents import Contents
from static_dist._index.changes._removed import as_texts


class GivenIds:
    """The `EarlierIds` of an index that has codebooks."""

    def __init__(self, contents: Contents):
        reading = contents.provenance.reading
        assert contents.codebooks is not None and reading and reading.dimensions
        self._contents = contents
        self._length = contents.outline.length
        self.reading: Reading = reading
        self.vocab_size = contents.outline.vocab_size
        self.codebooks = contents.codebooks[:].reshape(self._length - 1, -1, reading.dimensions)

    def ids_of(self, item_ids: np.ndarray) -> np.ndarray:
        none = [-1] * self._length
        ids = [one_id or none for one_id in self._contents.history_ids(as_texts(item_ids))]
        return np.array(ids, np.int64).reshape(len(item_ids), self._length)

    def was_given(self, ids: np.ndarray) -> np.ndarray:
        given = find_keys(self._beside_trie, as_keys(ids)) >= 0
        for start, block in self._contents.lookup_blocks(ids):
            given[start + self._contents.built.trie.find(block)[0]] = True
        return given

    @functools.cached_property
    def _beside_trie(self) -> np.ndarray:
        contents = self._contents
        tokens = [layer["tokens"][:] for layer in contents.removed.layers + contents.newly_removed.layers]
        tokens += [layer["ids"][:] for layer in (contents.added.layers if contents.added else ())]
        return np.sort(as_keys(np.concatenate([np.empty(0, np.uint8), *tokens]).reshape(-1, self._length)))

    def chunks(self) -> Iterator[Chunk]:
        for chunk in dataclasses.replace(self._contents, built_fields={}).chunks():
            yield Chunk(chunk.ids, chunk.item_ids)
        for chunk in self._contents.removed_chunks():
            yield chunk.part(np.flatnonzero(Ragged.of_table(chunk.ids).sizes))


def kept_by_rebuild(contents: Contents, catalog: ChunkSource) -> GivenIds:
    """Refuses a catalog whose items cannot be matched with those of `contents`, or whose vectors differ in kind."""
    if contents.codebooks is None:
        raise ValueError("ids_from must be an index that made its own IDs, from vectors or from text")
    if catalog.numbered_by_row or contents.provenance.next_row is not None:
        raise ValueError(
            "items that are numbered by row cannot keep their IDs, since rows move; give both builds item ids "
            f"(--item_column), or {REFIT}"
        )
    given = GivenIds(contents)
    before, now = _columns(given.reading), _columns(catalog.reading or Reading())
    if before and now and before.casefold() != now.casefold():
        raise ValueError(f"the index's IDs were made with {before}, and not {now}; keep to that, or {REFIT}")
    return given


def _columns(reading: Reading) -> str:
    if reading.embedding_column:
        return f"embedding_column={reading.embedding_column}"
    return f"embed={','.join(reading.embed)}" if reading.embed else ""


def refuse_with_content(**given: object) -> None:
    if names := [name for name, value in given.items() if value is not None]:
        raise ValueError(f"{names[0]} is for a catalog that has IDs, and these are made from its rows")


def refuse_without_content(**given: object) -> None:
    if names := [name for name, value in given.items() if value is not None]:
        raise ValueError(
            f"{names[0]} is for IDs that are made from vectors or text (embedding_column or embed), and this catalog "
            "has its own"
        )
