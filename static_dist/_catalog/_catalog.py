"""A catalog in one file or many: surveyed once, so that bad rows show before any work, and then streamed."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import check_subset_names, progress_bar
from static_dist._catalog._reading import Conversion, HasReading, Reading, Settings
from static_dist._catalog._source import ChunkSource, Survey
from static_dist._catalog.formats import (
    CatalogFile,
    FileLayout,
    Paths,
    ReadOptions,
    Rows,
    SecondTable,
    find_files,
    item_ids_in,
    missing_keys_in,
    read_file,
)
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import Field, Fields, as_fields, clock_obstacle, like_fields
from static_dist._catalog.rows._item_ids import as_integers
from static_dist._sql import clocks_in, compares_rows, whole_columns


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
        second: SecondTable | None,
        drop_padding: bool,
        progress: bool,
    ):
        if drop_padding and conversion.settings.end_token is not None:
            raise ValueError("level_offsets, codebook_sizes and drop_padding are for IDs of one length")
        self.has_content = conversion.settings.has_content
        if self.has_content and (drop_padding or options.id_columns):
            name = "drop_padding" if drop_padding else "id_columns"
            raise ValueError(f"{name} is for a catalog that has IDs, and these are made from its rows")
        for condition in options.comparing_rows if len(files) > 1 else ():
            raise ValueError(f"the rule {condition!r} compares rows, which needs the catalog in one file")
        self._files = files
        self._second = second
        self._join = second.join if second else None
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
        self._joined = second.summary() if second else ""
        self._describe(self._survey)
        self.reading = dataclasses.replace(self.reading, where=self._where)
        self._options = dataclasses.replace(self._options, dimensions=self.reading.dimensions)
        types = self._survey.field_types
        self._fields = tuple(dataclasses.replace(field, type=types[field.name]) for field in options.fields)
        for name, condition in options.subsets.items() if conversion.like is None else ():
            if clocks_in(condition) and (obstacle := clock_obstacle(condition, self._fields)):
                raise ValueError(
                    f"the subset {name} cannot follow the clock, because its condition {obstacle}"
                )

    def __str__(self) -> str:
        lines = [str(self._survey), self._joined]
        if self._where and clocks_in(self._where):
            lines.append(
                "The where condition was judged by the time now, and items will not leave by themselves; "
                "a subset (--subset) follows the clock."
            )
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return (
            f"Catalog(num_items={self.num_items}, vocab_size={self.vocab_size}, end_token={self.end_token})"
        )

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks(self._options)

    def without_content(self) -> Iterator[Chunk]:
        return self._chunks(dataclasses.replace(self._options, without_content=self.has_content))

    def _chunks(self, options: ReadOptions) -> Iterator[Chunk]:
        for rows, _ in self._read(dataclasses.replace(options, collect_tags=False)):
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
            for rows in read_file(file, options, start, self._join):
                item_ids = (
                    start + np.flatnonzero(rows.kept) if rows.chunk.item_ids is None else rows.chunk.item_ids
                )
                start += len(rows.kept)
                if len(item_ids) and self.has_content:
                    yield dataclasses.replace(rows.chunk, item_ids=item_ids, subsets=(), sets=None)
                elif len(item_ids):
                    yield Chunk(self._conversion.readable_codes(rows.chunk.ids), item_ids, rows.chunk.name)

    def missing_keys(self) -> Iterator[tuple[str, Chunk]]:
        for file in self._files:
            yield from missing_keys_in(file, self._options)
        if self._second:
            yield from self._second.missing_keys(self._options)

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
        return Catalog(
            self._files,
            options,
            conversion,
            second=self._second,
            drop_padding=self._drop_padding,
            progress=False,
        )

    def _read(self, options: ReadOptions) -> Iterator[tuple[Rows, bool]]:
        """The rows as the index will have them, and whether their file gave them item ids."""
        start = 0
        for file in self._files:
            for rows in read_file(file, options, start, self._join):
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


def read_catalog(
    paths: Paths,
    *,
    id_columns: str | Sequence[str] = (),
    item_column: str | None = None,
    item_first: bool | None = None,
    level_offsets: int | Sequence[int] = 0,
    codebook_sizes: Sequence[int] = (),
    drop_padding: bool = False,
    where: str | None = None,
    subsets: Mapping[str, str] | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    fields_from: Paths | None = None,
    fields_key: str | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    text_prefix: str = "",
    allow_unknown: bool = False,
    end_token: int | None = None,
    embedding_column: str | None = None,
    embed: str | Sequence[str] = (),
    embedder: str | os.PathLike[str] | None = None,
    like: HasReading | None = None,
    progress: bool = False,
) -> Catalog:
    """Checks catalog files, and gives them in a form that `build_index`, `build_index_on_disk` and `add=` take.

    Args:
      paths: files or globs: Parquet, CSV, TSV, JSON Lines, JSON, `.npy` or lines of text, compressed or not.
      id_columns: the column of the ID, or one for each level; by default, the only likely one.
      item_column: the column of the item ids, or "" for row numbers; by default, the only likely one.
      item_first: whether the first word of each line, or each key of a JSON map, is the item id; by default,
        detected. If false, a whole line or a key is the ID.
      level_offsets: subtracted from the tokens: one for all levels, or one for each.
      codebook_sizes: the number of codes at each level, if the file packs each ID into one number.
      drop_padding: drops the first row, whose tokens must all be equal.
      where: an SQL condition that rows must meet.
      subsets: for each subset's name, the SQL condition for being in it. One that uses `now()` or `current_date`
        follows the clock, and its columns are stored as fields.
      fields: the columns to store with the index, for requests to filter and boost by. Or, for each field's name,
        its column or an SQL expression: `{"price": "price", "tags": "string_split(tags, '|')"}`. With `like`, the
        index's other fields are read too, unless this is empty.
      fields_from: files or globs of a second table, with a row for each item. `fields`, `subsets` and `where` may use
        its columns as if they were the catalog's. An item that has no row there gets NULLs.
      fields_key: that table's column of item ids; by default, the only likely one.
      header: whether a CSV file's first line names its columns; by default, detected.
      skip_lines: lines above that one; by default, detected.
      tokenizer: makes IDs from texts, or from lists of token strings. It is a model's name on the Hugging Face
        hub, or a `tokenizer.json` or its folder.
      text_prefix: put before each text; a space, if the text will follow a word.
      allow_unknown: accepts texts with characters that the tokenizer does not know, which may then share an ID.
      end_token: lets IDs vary in length, as in `build_index`. A tokenizer brings its own.
      embedding_column: for a table that has no IDs, its column of vectors. The index makes IDs from them.
      embed: or its columns of text, from which an embedder makes the vectors. Needs the `embed` extra.
      embedder: a model of sentence-transformers, as a folder or a name on the Hugging Face hub; by default,
        all-MiniLM-L6-v2. With `embedding_column`, it is the model that made those vectors, for texts added later.
      like: an index that the rows will be added to. Arguments that are left at their defaults are then as they
        were for its catalog, and one that would give other IDs is refused.
      progress: whether to show a progress bar.

    Returns:
      The catalog, which has been read once already, so that any bad row has been reported with its file and line.
    """
    subsets = {name: (subsets or {})[name] for name in check_subset_names(subsets or {})}
    reading = _reading_of(like)
    wanted = as_fields(() if fields is None else fields)
    if like is not None and (wanted or fields is None):
        wanted = like_fields(wanted, like.stored_fields)
    options = ReadOptions(
        id_columns=(id_columns,) if isinstance(id_columns, str) else tuple(id_columns),
        item_column=item_column,
        item_first=item_first,
        header=header,
        skip_lines=skip_lines,
        where=where,
        subsets=subsets,
        fields=wanted,
    )
    files = find_files(paths)
    for condition in options.conditions:
        if not isinstance(condition, str):
            raise ValueError(f"a rule must be SQL text, not {condition!r:.60}")
    if like is None:  # a subset that follows the clock is evaluated again and again, from fields
        timed = [name for sql in subsets.values() if clocks_in(sql) for name in whole_columns(sql)]
        named = {field.name.casefold() for field in wanted}
        more = {name.casefold(): Field(name) for name in timed if name.casefold() not in named}
        options = dataclasses.replace(options, fields=(*wanted, *more.values()))
    settings = Settings.of(
        tokenizer=tokenizer,
        text_prefix=text_prefix,
        allow_unknown=allow_unknown,
        end_token=end_token,
        level_offsets=level_offsets,
        codebook_sizes=codebook_sizes,
        embedding_column=embedding_column,
        embed=embed,
        embedder=embedder,
    )
    if fields_from is None and fields_key is not None:
        raise ValueError("fields_key names a column of fields_from, which was not given")
    if fields_from is not None and like is None and not (options.fields or options.conditions):
        raise ValueError("nothing would be read from fields_from; name its columns with fields (--fields)")
    second = None if fields_from is None else SecondTable(find_files(fields_from), fields_key)
    return Catalog(
        files, options, settings.resolve(reading), second=second, drop_padding=drop_padding, progress=progress
    )


def read_item_ids(
    paths: Paths, as_text: bool = False, *, like: HasReading | None = None, **layout: Any
) -> list[int | str]:
    """The item ids in catalog files, or in files that hold nothing else. `layout` is as for `read_catalog`.

    With `as_text`, a file that is not named as a table holds one item id a line, commas and all.
    """
    reading = _reading_of(like)
    options = ReadOptions(
        packed=bool(reading and reading.codebook_sizes), stored=reading or FileLayout(), **layout
    )
    return [item for file in find_files(paths) for item in item_ids_in(file, options, as_text)]


def _reading_of(like: HasReading | None) -> Reading | None:
    if like is not None and not hasattr(like, "stored_fields"):
        raise ValueError(f"like must be an Index, not {type(like).__name__}")
    return None if like is None else like.reading
