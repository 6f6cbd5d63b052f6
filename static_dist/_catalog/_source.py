"""What the builders take in place of arrays: a catalog that has been surveyed, and can be read again."""

import abc
from collections.abc import Iterator, Mapping

from numpy.typing import ArrayLike

from static_dist._catalog._reading import Reading
from static_dist._catalog.rows._chunks import Chunk, as_chunks, join_chunks
from static_dist._catalog.rows._fields import Fields


class ChunkSource(abc.ABC):
    num_items: int
    num_rows: int = 0  # that were read, those that were dropped included
    vocab_size: int
    end_token: int | None
    reading: Reading | None = None
    _fields: Fields = ()  # as they were read from files
    numbered_by_row: bool = False  # if so, any item ids in the chunks are row numbers, counted from 0

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...

    def left_out(self) -> Iterator[Chunk]:
        """The item ids and IDs of the rows that fail the index's `where`. One that cannot be read has no tokens."""
        return iter(())

    def missing_keys(self) -> Iterator[tuple[str, Chunk]]:
        """For each field, the item ids of the JSON records that lack a key which it is made from."""
        return iter(())

    def read_like(
        self, reading: Reading | None, rules: Mapping[str, str] | None = None, fields: Fields = ()
    ) -> "ChunkSource":
        """This catalog, read as an index's was wherever the caller made no choice.

        `rules` are the conditions of the index's subsets. Each applies to a catalog in files, unless that has a
        subset of the same name. The same goes for the index's `fields`.
        """
        return self


def with_given_fields(catalog: Chunk, fields: object) -> Chunk:
    """The catalog, with the fields that a caller gave beside it, if any."""
    if fields is None:
        return catalog
    if catalog.fields is not None:
        raise ValueError("this catalog brings its own fields from its files, so leave out fields")
    return catalog.with_fields(fields)


def as_one_chunk(
    ids: object, item_ids: object, subsets: Mapping[str, ArrayLike] | None, end_token: int | None
) -> Chunk:
    """A caller's catalog as one chunk."""
    if not isinstance(ids, ChunkSource):
        return Chunk.of(ids, item_ids, subsets, end_token=end_token)
    if item_ids is not None or subsets is not None:
        raise ValueError("a catalog from read_catalog brings its own item ids and subsets")
    chunks = list(as_chunks(ids))
    return (join_chunks(chunks) if chunks else Chunk.of([])).ending_in(end_token)
