"""A catalog in one file or many: surveyed once, so that bad rows show before any work, and then streamed."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from static_dist._base import progress_bar
from static_dist._catalog._reading import Reading
from static_dist._catalog._settings import Conversion
from static_dist._catalog._source import ChunkSource
from static_dist._catalog._survey import Survey
from static_dist._catalog.formats import CatalogFile, ReadOptions, Rows, missing_keys_in, read_file
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import Fields, like_fields
from static_dist._catalog.rows._item_ids import as_integers
from static_dist._sql import compares_rows


class Catalog(ChunkSource):
    """Catalog files that have been checked, as `read_catalog` returns them.

    Pass one to `build_index` or `build_index_on_disk`, or as `add=` to an update. It holds no rows: each of those
    reads the files again. Printed, it says which columns were read, and which codes they hold.

    Attributes:
      num_rows: the rows in the files.
      num_items: the rows that are left after `where` and `drop_padding`.
      vocab_size: the largest code plus one, or the size of the tokenizer's vocabulary.
      end_token: the token that ends each ID, or None if all IDs have one length.
      numbered_by_row: true if the files give no item ids, so that an item's id is the number of its row.
    """

    reading: Reading

    def __init__(
        self,
        files: list[CatalogFile],
        options: ReadOptions,
        conversion: Conversion,
        *,
        drop_padding: bool,
        progress: bool,
    ):
        if drop_padding and conversion.settings.end_token is not None:
            raise ValueError("level_offsets, codebook_sizes and drop_padding are for IDs of one length")
        for condition in filter(compares_rows, options.expressions if len(files) > 1 else ()):
            raise ValueError(f"the rule {condition!r} compares rows, which needs the catalog in one file")
        self._files = files
        self._given_options = options
        # With an index's `where`, the caller's own only chooses which of the files' rows belong to the update.
        inherited = conversion.like.where if conversion.like else None
        self._where = inherited or options.where
        self._chosen = None if options.where == self._where else options.where
        if inherited and compares_rows(inherited):
            raise ValueError(
                f"the index was built with where={inherited!r}, which compares the whole catalog's rows, so added "
                "rows cannot be checked; build the index again, or make the condition a subset (--subset)"
            )
        self._options = dataclasses.replace(
            conversion.completed(options), where=self._among_chosen(self._where)
        )
        self._conversion = conversion
        self._drop_padding = drop_padding
        self._survey = Survey(conversion)
        with progress_bar(progress, "reading", None, "rows") as bar, _explaining(inherited):
            for rows, has_item_ids in self._read(self._options):
                self._survey.add(rows, has_item_ids)
                bar.update(len(rows.kept))
        if self._survey.num_rows == 0:
            raise ValueError(f"{files[0].path}: the catalog has no rows")
        self.num_rows = self._survey.num_rows
        self.num_items = self._survey.num_items
        self.vocab_size = self._survey.vocab_size
        self.end_token = conversion.settings.end_token
        self.numbered_by_row = not self._survey.has_item_ids
        self.reading = dataclasses.replace(self._survey.reading(), where=self._where)
        types = self._survey.field_types
        self._fields = tuple(dataclasses.replace(field, type=types[field.name]) for field in options.fields)

    def __str__(self) -> str:
        return str(self._survey)

    def __repr__(self) -> str:
        return (
            f"Catalog(num_items={self.num_items}, vocab_size={self.vocab_size}, end_token={self.end_token})"
        )

    def __iter__(self) -> Iterator[Chunk]:
        for rows, _ in self._read(dataclasses.replace(self._options, collect_tags=False)):
            chunk = rows.chunk
            if rows.untyped and self._survey.texts_are_integers and chunk.item_ids is not None:
                if (integers := as_integers(chunk.item_ids)) is None:
                    raise ValueError(
                        f"{chunk.name(0)}: the file has changed since read_catalog; read it again"
                    )
                chunk = dataclasses.replace(chunk, item_ids=integers)
            yield chunk.with_fields(chunk.fields, self._fields) if self._fields else chunk

    def left_out(self) -> Iterator[Chunk]:
        if self._where is None or self.num_items == self.num_rows:
            return
        failing = self._among_chosen(f"({self._where}\n) IS NOT TRUE")
        options = dataclasses.replace(self._options, where=failing, collect_tags=False, lenient=True)
        start = 0
        for file in self._files:
            for rows in read_file(file, options, first_row=start):
                item_ids = (
                    start + np.flatnonzero(rows.kept) if rows.chunk.item_ids is None else rows.chunk.item_ids
                )
                start += len(rows.kept)
                if len(item_ids):
                    yield Chunk(self._conversion.readable_codes(rows.chunk.ids), item_ids, rows.chunk.name)

    def missing_keys(self) -> Iterator[tuple[str, Chunk]]:
        for file in self._files:
            yield from missing_keys_in(file, self._options)

    def _among_chosen(self, condition: str | None) -> str | None:
        """A line break ends a comment in either."""
        return condition if self._chosen is None else f"({self._chosen}\n) AND ({condition}\n)"

    def read_like(
        self, reading: Reading | None, rules: Mapping[str, str] | None = None, fields: Fields = ()
    ) -> "Catalog":
        conversion = self._conversion
        if reading is not None and reading != conversion.like:
            conversion = conversion.given.resolve(reading)
        subsets = dict(sorted({**(rules or {}), **self._given_options.subsets}.items()))
        fields = like_fields(self._given_options.fields, fields) if fields else self._given_options.fields
        options = dataclasses.replace(self._given_options, subsets=subsets, fields=fields)
        if conversion is self._conversion and options == self._given_options:
            return self
        return Catalog(self._files, options, conversion, drop_padding=self._drop_padding, progress=False)

    def _read(self, options: ReadOptions) -> Iterator[tuple[Rows, bool]]:
        """The rows as the index will have them, and whether their file gave them item ids."""
        start = 0
        for file in self._files:
            for rows in read_file(file, options, first_row=start):
                chunk = self._conversion.unpacked(rows.chunk)
                has_item_ids = chunk.item_ids is not None
                if not has_item_ids and (options.where is not None or self._drop_padding):
                    chunk = dataclasses.replace(chunk, item_ids=start + np.flatnonzero(rows.kept))
                if self._drop_padding and start == 0 and rows.kept[:1].any():
                    chunk = _without_padding_row(chunk)
                start += len(rows.kept)
                yield dataclasses.replace(rows, chunk=self._conversion.without_offsets(chunk)), has_item_ids


@contextlib.contextmanager
def _explaining(inherited: str | None) -> Iterator[None]:
    """Says where a condition comes from, if it fails and the caller did not give it."""
    try:
        yield
    except ValueError as error:
        if inherited is None or repr(inherited)[1:-1] not in str(error):
            raise
        raise ValueError(
            f"{error}. The index was built with where={inherited!r}, which added rows must meet too. Give them its "
            "columns; or build without where, and make its condition a subset (--subset)"
        ) from None


def _without_padding_row(chunk: Chunk) -> Chunk:
    first = chunk.ids[0].tolist()
    if len(set(first)) > 1:
        raise ValueError(f"{chunk.name(0)}: {first} is no padding row: its tokens differ")
    return chunk.part(range(1, len(chunk.ids)))
