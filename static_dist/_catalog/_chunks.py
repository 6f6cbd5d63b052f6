"""A catalog as a stream of chunks, checked and regrouped into batches of one size."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import RowName, as_table, check_subset_names, row_number
from static_dist._catalog._item_ids import check_item_ids, join_item_ids
from static_dist._catalog._ragged import Ragged
from static_dist._catalog._reading import Reading

Subsets = tuple[tuple[str, str], ...]  # each name, with the SQL rule that it came from or ""


@dataclasses.dataclass(frozen=True, eq=False)
class Chunk:
    ids: Any  # an array [rows, length], or Ragged; its tokens are not checked yet
    item_ids: np.ndarray | None
    name: RowName = row_number
    subsets: Subsets = ()
    sets: np.ndarray | None = None  # a word a row: bit 0, and bit n for the n-th subset

    @classmethod
    def of(
        cls,
        ids: Any,
        item_ids: Any = None,
        subsets: Any = None,
        *,
        name: RowName = row_number,
        end_token: int | None = None,
    ) -> "Chunk":
        table = as_table(ids, name) if end_token is None else Ragged.of(ids, end_token, name)
        chunk = cls(table, None if item_ids is None else check_item_ids(item_ids, len(table), name), name)
        return chunk if subsets is None else chunk.within(subsets)

    def ending_in(self, end_token: int | None) -> "Chunk":
        """This chunk, with IDs of varying length if there is an end token."""
        if isinstance(self.ids, Ragged) and self.ids.end_token != end_token:
            raise ValueError(f"the catalog has end_token={self.ids.end_token}, not {end_token}")
        return (
            self
            if end_token is None
            else dataclasses.replace(self, ids=Ragged.of(self.ids, end_token, self.name))
        )

    def within(self, members: Mapping[str, Any], rules: Mapping[str, str] | None = None) -> "Chunk":
        """This chunk, with its rows in these subsets."""
        names = check_subset_names(members)
        sets = np.ones(len(self.ids), sets_dtype(len(names)))
        for plane, name in enumerate(names, 1):
            flags = np.asarray(members[name])
            if flags.shape != sets.shape or (flags.dtype != bool and flags.size):
                raise ValueError(
                    f"subset {name!r} must be one boolean for each of {len(sets):,} rows, "
                    f"not {flags.dtype}{list(flags.shape)}"
                )
            sets |= flags.astype(sets.dtype) << plane
        subsets = tuple((name, (rules or {}).get(name, "")) for name in names)
        return dataclasses.replace(self, subsets=subsets, sets=sets if names else None)

    def part(self, rows: range | np.ndarray) -> "Chunk":
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        item_ids, sets = (None if array is None else array[chosen] for array in (self.item_ids, self.sets))
        return Chunk(
            self.ids[chosen], item_ids, functools.partial(_name_in, self.name, rows), self.subsets, sets
        )

    @property
    def form(self) -> str:
        named = "no" if self.item_ids is None else "string" if self.item_ids.dtype == object else "integer"
        subsets = f", in the subsets {', '.join(name for name, _ in self.subsets)}" if self.subsets else ""
        length = "varying" if isinstance(self.ids, Ragged) else self.ids.shape[1]
        return f"{length} tokens and {named} item ids{subsets}"


def _name_in(name: RowName, rows: range | np.ndarray, row: int) -> str:
    return name(int(rows[row]))


class ChunkSource(abc.ABC):
    """A catalog that has been surveyed, and can be read again."""

    num_items: int
    vocab_size: int
    end_token: int | None
    reading: Reading | None = None
    numbered_by_row: bool = False  # if so, any item ids in the chunks are row numbers, counted from 0

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...

    def read_like(self, reading: Reading | None) -> "ChunkSource":
        """This catalog, read as an index's was wherever the caller made no choice."""
        return self


def as_one_chunk(ids: Any, item_ids: Any, subsets: Any, end_token: int | None) -> Chunk:
    """A caller's catalog as one chunk."""
    if not isinstance(ids, ChunkSource):
        return Chunk.of(ids, item_ids, subsets, end_token=end_token)
    if item_ids is not None or subsets is not None:
        raise ValueError("a catalog from read_catalog brings its own item ids and subsets")
    chunks = list(as_chunks(ids))
    return (join_chunks(chunks) if chunks else Chunk.of([])).ending_in(end_token)


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    item_ids, sets = (
        [c.item_ids for c in chunks if c.item_ids is not None],
        [c.sets for c in chunks if c.sets is not None],
    )
    starts, names = np.cumsum([0, *(len(chunk.ids) for chunk in chunks)]), [chunk.name for chunk in chunks]

    def name(row: int) -> str:
        number = int(starts.searchsorted(row, "right")) - 1
        return names[number](row - int(starts[number]))

    ids = [chunk.ids for chunk in chunks]
    return Chunk(
        Ragged.joined(ids) if isinstance(ids[0], Ragged) else np.concatenate(ids),
        join_item_ids(item_ids) if item_ids else None,
        name,
        chunks[0].subsets,
        np.concatenate(sets) if sets else None,
    )


def as_chunks(chunks: Iterable[Any]) -> Iterator[Chunk]:
    """The chunks that have rows, which must all have the same form."""
    if isinstance(chunks, np.ndarray):
        chunks = [chunks]
    form = None
    for number, chunk in enumerate(chunks):
        if not isinstance(chunk, Chunk):
            parts = chunk if isinstance(chunk, tuple) and len(chunk) in (2, 3) else (chunk,)
            chunk = Chunk.of(*parts, name=f"chunk {number}, row {{}}".format)
        if len(chunk.ids):
            form = form or chunk.form
            if chunk.form != form:
                raise ValueError(f"{chunk.name(0)}: has {chunk.form}, but earlier rows have {form}")
            yield chunk


def sets_dtype(subsets: int) -> np.dtype:
    return np.min_scalar_type(2 ** (subsets + 1) - 1)
