"""Consecutive rows of a catalog, with the means to name a row in an error."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import RowName, as_table, check_subset_names, row_number
from static_dist._catalog.rows._fields import Fields, arrow, field_table, fields_of
from static_dist._catalog.rows._item_ids import check_item_ids, join_item_ids
from static_dist._catalog.rows._ragged import Ragged

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

Subsets = tuple[tuple[str, str], ...]  # each name, with the SQL condition that it came from or ""


@dataclasses.dataclass(frozen=True, eq=False)
class Chunk:
    ids: Any  # an array [rows, length], or Ragged, as the end token decides; its tokens are not checked yet
    item_ids: np.ndarray | None
    name: RowName = row_number
    subsets: Subsets = ()
    sets: np.ndarray | None = None  # an integer a row: bit 0 is always set, and bit n for the n-th subset
    fields: "pyarrow.Table | None" = None
    content: np.ndarray | None = (
        None  # vectors or texts, if the IDs are yet to be made; `ids` is then [rows, 0]
    )

    @classmethod
    def of(
        cls,
        ids: object,
        item_ids: object = None,
        subsets: Mapping[str, ArrayLike] | None = None,
        fields: object = None,
        *,
        name: RowName = row_number,
        end_token: int | None = None,
    ) -> "Chunk":
        """From a caller's arrays or lists, whose shapes and types are checked."""
        table = as_table(ids, name) if end_token is None else Ragged.of(ids, end_token, name)
        chunk = cls(table, None if item_ids is None else check_item_ids(item_ids, len(table), name), name)
        return (chunk if subsets is None else chunk.within(subsets)).with_fields(fields)

    @classmethod
    def of_content(cls, content: np.ndarray, item_ids: np.ndarray | None, name: RowName) -> "Chunk":
        return cls(np.empty((len(content), 0), np.int64), item_ids, name, content=content)

    def with_fields(self, fields: object, like: Fields | None = None) -> "Chunk":
        """This chunk, with a caller's values for each field. With `like`, they must be just those fields."""
        return dataclasses.replace(self, fields=field_table(fields, len(self.ids), self.name, like))

    def ending_in(self, end_token: int | None) -> "Chunk":
        """This chunk, with IDs of varying length if there is an end token."""
        if isinstance(self.ids, Ragged) and self.ids.end_token != end_token:
            raise ValueError(f"the catalog has end_token={self.ids.end_token}, not {end_token}")
        if end_token is None:
            return self
        return dataclasses.replace(self, ids=Ragged.of(self.ids, end_token, self.name))

    def within(
        self, members: Mapping[str, ArrayLike], conditions: Mapping[str, str] | None = None
    ) -> "Chunk":
        """This chunk, with its rows in these subsets. `members` has a boolean a row for each."""
        names = check_subset_names(members)
        sets = np.ones(len(self.ids), sets_dtype(len(names)))
        for bit, name in enumerate(names, 1):
            flags = np.asarray(members[name])
            if flags.shape != sets.shape or (flags.dtype != bool and flags.size):
                raise ValueError(
                    f"subset {name!r} must be one boolean for each of {len(sets):,} rows, "
                    f"not {flags.dtype}{list(flags.shape)}"
                )
            sets |= flags.astype(sets.dtype) << bit
        subsets = tuple((name, (conditions or {}).get(name, "")) for name in names)
        return dataclasses.replace(self, subsets=subsets, sets=sets if names else None)

    def part(self, rows: range | np.ndarray) -> "Chunk":
        chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        fields = self.fields
        if fields is not None:
            fields = fields[chosen] if isinstance(rows, range) else fields.take(rows)
        return Chunk(
            ids=self.ids[chosen],
            item_ids=None if self.item_ids is None else self.item_ids[chosen],
            name=name_among(self.name, rows),
            subsets=self.subsets,
            sets=None if self.sets is None else self.sets[chosen],
            fields=fields,
            content=None if self.content is None else self.content[chosen],
        )

    def describe(self) -> str:
        """What all chunks of one catalog must have in common."""
        kind = "no" if self.item_ids is None else "string" if self.item_ids.dtype == object else "integer"
        subsets = f", in the subsets {', '.join(name for name, _ in self.subsets)}" if self.subsets else ""
        length = "varying" if isinstance(self.ids, Ragged) else self.ids.shape[1]
        fields = (
            "" if self.fields is None else f", with the fields {', '.join(sorted(self.fields.column_names))}"
        )
        return f"{length} tokens and {kind} item ids{subsets}{fields}"


def name_among(name: RowName, rows: range | np.ndarray) -> RowName:
    """Names the n-th of `rows` as `name` names that row."""
    return functools.partial(_name_among, name, rows)


def _name_among(name: RowName, rows: range | np.ndarray, row: int) -> str:
    return name(int(rows[row]))


def joined_names(names: Sequence[RowName], sizes: Sequence[int]) -> RowName:
    """Names the rows of consecutive parts, which have these names and sizes."""
    starts = np.cumsum([0, *sizes])

    def name(row: int) -> str:
        number = int(starts.searchsorted(row, "right")) - 1
        return names[number](row - int(starts[number]))

    return name


def join_chunks(chunks: Sequence[Chunk]) -> Chunk:
    ids = [chunk.ids for chunk in chunks]
    item_ids = [chunk.item_ids for chunk in chunks if chunk.item_ids is not None]
    sets = [chunk.sets for chunk in chunks if chunk.sets is not None]
    fields = [chunk.fields for chunk in chunks if chunk.fields is not None]
    content = [chunk.content for chunk in chunks if chunk.content is not None]
    return Chunk(
        ids=Ragged.joined(ids) if isinstance(ids[0], Ragged) else np.concatenate(ids),
        item_ids=join_item_ids(item_ids) if item_ids else None,
        name=joined_names([chunk.name for chunk in chunks], list(map(len, ids))),
        subsets=chunks[0].subsets,
        sets=np.concatenate(sets) if sets else None,
        fields=arrow().concat_tables(fields) if fields else None,
        content=np.concatenate(content) if content else None,
    )


def as_chunks(chunks: Iterable[object], end_token: int | None = None) -> Iterator[Chunk]:
    """The chunks that have rows. They must agree in the length of IDs, the kind of item ids and the subsets.

    They must have the same fields too, whose types the first chunk decides.
    """
    if isinstance(chunks, np.ndarray):
        chunks = [chunks]
    expected = None
    fields = None
    for number, chunk in enumerate(chunks):
        if not isinstance(chunk, Chunk):
            parts = chunk if isinstance(chunk, tuple) and len(chunk) in (2, 3, 4) else (chunk,)
            chunk = Chunk.of(*parts, name=f"chunk {number}, row {{}}".format, end_token=end_token)
        elif end_token is not None:
            chunk = chunk.ending_in(end_token)
        if len(chunk.ids):
            expected = expected or chunk.describe()
            if chunk.describe() != expected:
                raise ValueError(f"{chunk.name(0)}: has {chunk.describe()}, but earlier rows have {expected}")
            fields = fields or fields_of(chunk.fields)
            yield chunk.with_fields(chunk.fields, fields) if fields else chunk


def sets_dtype(subsets: int) -> np.dtype:
    return np.min_scalar_type(2 ** (subsets + 1) - 1)
