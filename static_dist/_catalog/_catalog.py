"""A catalog in one file or many: surveyed once, so that bad rows show before any work, and then streamed."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import check_end_token, check_integer, check_subset_names, progress_bar
from static_dist._catalog import _chunks, _ragged
from static_dist._catalog._chunks import Chunk
from static_dist._catalog._item_ids import as_integers
from static_dist._catalog._options import Options, Rows
from static_dist._catalog._reading import HasReading, Reading, tokenizer_digest, tokenizer_source
from static_dist._catalog._spelling import Spelling
from static_dist._catalog._tokenizer import load_tokenizer
from static_dist._catalog.formats import _columns, _files, _id_text, _plain, _table, _table_rows, _text

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read_catalog(
    paths: Paths,
    *,
    id_columns: str | Sequence[str] = (),
    item_column: str | None = None,
    level_offsets: int | Sequence[int] = 0,
    drop_padding: bool = False,
    where: str | None = None,
    subsets: Mapping[str, str] | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    text_prefix: str = "",
    end_token: int | None = None,
    progress: bool = False,
    like: HasReading | None = None,
) -> "Catalog":
    """Checks catalog files, and gives them in a form that `build_index`, `build_index_on_disk` and `add=` take.

    Args:
      paths: files or globs: Parquet, CSV, TSV, JSON Lines, JSON or `.npy`, compressed or not.
      id_columns: the column of the ID, or one for each level; by default, the only likely one.
      item_column: the column of the item ids, or "" for row numbers; by default, the only likely one.
      level_offsets: subtracted from the tokens: one for all levels, or one for each.
      drop_padding: drops the first row, whose tokens must all be equal.
      where: an SQL condition that rows must meet.
      subsets: for each subset's name, the SQL condition for being in it.
      header: whether a CSV file's first line names its columns; by default, detected.
      skip_lines: lines above that one; by default, detected.
      tokenizer: makes IDs from text, a column's or the lines of a file. It is a model's name on the Hugging Face
        hub, or a `tokenizer.json` or its folder.
      text_prefix: put before each text; a space, if the text will follow a word.
      end_token: lets IDs vary in length, as in `build_index`. A tokenizer brings its own.
      progress: whether to show a progress bar.
      like: an index that the rows will be added to. The files are read as its catalog was.
    """
    subsets = {name: (subsets or {})[name] for name in check_subset_names(subsets or {})}
    if skip_lines is not None:
        skip_lines = check_integer("skip_lines", skip_lines, 0)
    stored = None if like is None else like._reading
    if stored and tokenizer is not None and end_token is None:
        end_token = stored.end_token
    columns = (id_columns,) if isinstance(id_columns, str) else tuple(id_columns)
    files, loaded = (
        _files.find_files(paths),
        None if tokenizer is None else load_tokenizer(tokenizer, end_token),
    )
    if not isinstance(text_prefix, str) or (text_prefix and not loaded and not (stored and stored.tokenizer)):
        raise ValueError("text_prefix must be text, and needs a tokenizer")
    end_token = loaded.end_token if loaded else check_end_token(end_token)
    options = Options(
        columns,
        item_column,
        header,
        skip_lines,
        where,
        subsets,
        end_token,
        loaded,
        text_prefix,
        None if tokenizer is None else tokenizer_source(tokenizer),
    )
    for rule in options.rules:
        if not isinstance(rule, str):
            raise ValueError(f"a rule must be SQL text, not {rule!r:.60}")
        if len(files) > 1 and _table_rows.COMPARES_ROWS.search(rule):
            raise ValueError(f"the rule {rule!r} compares rows, which needs the catalog in one file")
    offsets = [check_integer("level_offsets", n, 0, 2**62) for n in np.array(level_offsets, object).ravel()]
    if end_token is not None and (any(offsets) or drop_padding):
        raise ValueError("level_offsets and drop_padding are for IDs of one length")
    return Catalog(files, options, np.array(offsets, np.int64), drop_padding, progress, stored)


def _inherit(options: Options, offsets: np.ndarray, like: Reading) -> tuple[Options, np.ndarray]:
    def refuse(name: str, given: object, stored: object) -> ValueError:
        return ValueError(f"{name} is {given!r}, but the index was built with {stored!r}; leave it out")

    if options.tokenizer and like.tokenizer and tokenizer_digest(options.tokenizer) != like.tokenizer_digest:
        raise refuse("tokenizer", options.tokenizer_source, like.tokenizer)
    if options.end_token not in (None, like.end_token):
        raise refuse("end_token", options.end_token, like.end_token)
    if like.tokenizer and options.text_prefix not in ("", like.text_prefix):
        raise refuse("text_prefix", options.text_prefix, like.text_prefix)
    if offsets.any() and offsets.tolist() * (len(like.level_offsets) if len(offsets) == 1 else 1) != list(
        like.level_offsets or [0]
    ):
        raise refuse("level_offsets", offsets.tolist(), list(like.level_offsets) or 0)
    options = dataclasses.replace(
        options,
        like=like,
        end_token=like.end_token,
        tokenizer=options.tokenizer or like.load_tokenizer(),
        tokenizer_source=options.tokenizer_source or like.tokenizer,
        text_prefix=options.text_prefix or like.text_prefix,
    )
    return options, np.array(like.level_offsets, np.int64)


class Catalog(_chunks.ChunkSource):
    """Made by `read_catalog`. Printed, it says how the files were read."""

    def __init__(
        self,
        files: list[Path],
        options: Options,
        offsets: np.ndarray,
        drop_padding: bool,
        progress: bool,
        like: Reading | None = None,
    ):
        self._given = (options, offsets)
        if like:
            options, offsets = _inherit(options, offsets, like)
        self._spelling = Spelling()
        self._layout: Reading | None = None
        self.numbered_by_row = True
        self._files, self._options, self._offsets, self._drop_padding = files, options, offsets, drop_padding
        self.end_token, self._longest = options.end_token, 0
        self._readings: dict[str, None] = {}
        self._rows = self.num_items = 0
        self._members = dict.fromkeys(options.subsets, 0)
        self._integers = True  # whether item ids that come as text are integers in every file
        self.vocab_size = options.tokenizer.vocab_size if options.tokenizer else 1
        ranges: list[tuple[np.ndarray, np.ndarray]] = []
        with progress_bar(progress, "reading", None, "rows") as bar:
            for rows in self._read():
                self._count(rows)
                bar.update(len(rows.kept))
                if len((chunk := rows.chunk).ids):
                    self.vocab_size = max(
                        self.vocab_size, _ragged.check_id_tokens(chunk.ids, None, chunk.name)
                    )
                    if self.end_token is not None:
                        self._longest = max(self._longest, chunk.ids.shape[1] - 1)
                        continue
                    if ranges and (length := len(ranges[0][0])) != chunk.ids.shape[1]:
                        earlier = f"but earlier rows have {length}"
                        raise ValueError(f"{chunk.name(0)}: has {chunk.ids.shape[1]} tokens, {earlier}")
                    ranges.append(_level_ranges(chunk.ids))
        if not self._rows:
            raise ValueError(f"{files[0]}: the catalog has no rows")
        self._lowest = np.min([low for low, _ in ranges], axis=0) if ranges else np.zeros(0, int)
        self._highest = np.max([high for _, high in ranges], axis=0) if ranges else np.zeros(0, int)
        if like and like.code_formats:
            self._spelling.check_like(like.code_formats)
        self.reading: Reading = dataclasses.replace(
            self._layout or Reading(),
            tokenizer=options.tokenizer_source,
            tokenizer_digest=tokenizer_digest(options.tokenizer) if options.tokenizer else None,
            text_prefix=options.text_prefix,
            end_token=options.end_token,
            level_offsets=tuple(np.resize(offsets, len(self._lowest)).tolist()) if offsets.any() else (),
            code_formats=self._spelling.formats(),
        )

    def read_like(self, reading: Reading | None) -> "Catalog":
        if reading is None or reading == self._options.like:
            return self
        return Catalog(self._files, *self._given, self._drop_padding, False, reading)

    def __iter__(self) -> Iterator[Chunk]:
        for rows in self._read():
            chunk = rows.chunk
            if rows.untyped and self._integers and chunk.item_ids is not None:
                chunk = dataclasses.replace(chunk, item_ids=as_integers(chunk.item_ids))
            yield chunk

    def __str__(self) -> str:
        spans = ", ".join(
            f"{low}-{high}" for low, high in zip(self._lowest[:16], self._highest, strict=False)
        )
        lines = [
            f"Read {self._rows:,} rows: {' / '.join(self._readings)}.",
            f"Codes at each level: {spans or 'none'}."
            if self.end_token is None
            else f"IDs have up to {self._longest} tokens before the end token, {self.end_token}.",
        ]
        if (
            len(self._lowest) > 1
            and (self._lowest[2:] > self._highest[1:-1]).all()
            and self._lowest[-1] > self._highest[0]
        ):
            lines.append(
                "Each level has a range of its own. If those are a model's tokens, set level_offsets."
            )
        if self.num_items < self._rows:
            lines.append(f"Kept {self.num_items:,} of {self._rows:,} rows.")
        return "\n".join(lines + [f"Subset {name}: {count:,} rows." for name, count in self._members.items()])

    def _count(self, rows: Rows) -> None:
        chunk = rows.chunk
        self._readings[rows.reading] = None
        self._layout = self._layout or rows.layout
        self._spelling.add(rows.spelled)
        self.numbered_by_row &= "numbered by row" in rows.reading
        self._rows, self.num_items = self._rows + len(rows.kept), self.num_items + len(chunk.ids)
        for plane, name in enumerate(self._members, 1):
            assert chunk.sets is not None
            self._members[name] += int(np.count_nonzero(chunk.sets & 1 << plane))
        if chunk.item_ids is not None and chunk.item_ids.dtype == object and self._integers:
            self._integers = rows.untyped and as_integers(chunk.item_ids) is not None

    def _read(self) -> Iterator[Rows]:
        start = 0
        for path in self._files:
            for rows in _read_file(path, self._options, start):
                chunk, kept = rows.chunk, rows.kept
                if chunk.item_ids is None and (self._options.where is not None or self._drop_padding):
                    chunk = dataclasses.replace(chunk, item_ids=start + np.flatnonzero(kept))
                if self._drop_padding and start == 0 and kept[:1].any():
                    if len(set(chunk.ids[0].tolist())) > 1:
                        raise ValueError(
                            f"{chunk.name(0)}: {chunk.ids[0].tolist()} is no padding row: its tokens differ"
                        )
                    chunk = chunk.part(range(1, len(chunk.ids)))
                start += len(kept)
                yield dataclasses.replace(rows, chunk=self._without_offsets(chunk))

    def _without_offsets(self, chunk: Chunk) -> Chunk:
        if not self._offsets.any() or len(chunk.ids) == 0:
            return chunk
        if len(self._offsets) not in (1, length := chunk.ids.shape[1]):
            raise ValueError(f"level_offsets must be one integer, or one for each of the {length} levels")
        ids = chunk.ids - self._offsets
        if (ids < 0).any():
            row = int((ids < 0).any(1).argmax())
            raise ValueError(
                f"{chunk.name(row)}: {chunk.ids[row].tolist()} lies below level_offsets; "
                "if it is a padding row, set drop_padding"
            )
        return dataclasses.replace(chunk, ids=ids)


def _level_ranges(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    columns = np.ascontiguousarray(ids.T, np.int32)
    return columns.min(1), columns.max(1)


def _read_file(path: Path, options: Options, first_row: int) -> Iterator[Rows]:
    with _files.opened(path, options.tokenizer is not None) as (plain, kind):
        kind, value = _plain.load_json(plain, path) if kind == "json" else (kind, None)
        if kind not in ("npy", "lines") and value is None:
            with _table.connect(plain.parent, path) as connection:
                yield from _table_rows.read_rows(
                    _table.open_table(connection, plain, path, kind, options), options
                )
            return
        if options.id_columns or options.item_column:
            raise ValueError(f"{path} has no columns to choose from: leave out id_columns and item_column")
        if kind == "npy" and options.tokenizer:
            raise ValueError(f"{path} holds tokens already: leave out tokenizer")
        chunks: Iterable[Chunk]
        entries = () if options.tokenizer else value.values() if isinstance(value, dict) else value or ()
        spelled = frozenset(
            pair for row in entries for pair in enumerate(re.findall(_id_text.NUMBERED_TAG, str(row)))
        )
        if kind == "lines":
            chunks = _text.read_lines(plain, path, options)
        else:
            chunks = (
                _plain.read_npy(plain, path) if kind == "npy" else [_plain.json_chunk(value, path, options)]
            )
        for chunk in chunks:
            chunk = chunk.ending_in(options.end_token)
            if options.item_column == "":
                chunk = dataclasses.replace(chunk, item_ids=None)
            kept = np.ones(len(chunk.ids), bool)
            if options.rules and len(kept):
                chunk, kept = _table_rows.apply_rules(chunk, first_row, plain.parent, path, options)
            first_row += len(kept)
            source = "keys" if isinstance(value, dict) else "text"
            yield Rows(
                chunk,
                kept,
                "items numbered by row" if chunk.item_ids is None else f"item ids from the {source}",
                layout=Reading(item_column=options.item_column),
                spelled=spelled,
            )


def read_item_ids(paths: Paths, as_text: bool = False, **given: Any) -> list[Any]:
    """The item ids in catalog files, or in files that hold nothing else. `given` is as `Options`."""
    options = Options(**given)
    return list(
        itertools.chain.from_iterable(
            _item_ids_in(path, as_text, options) for path in _files.find_files(paths)
        )
    )


def _item_ids_in(path: Path, as_text: bool, options: Options) -> list[Any]:
    with _files.opened(path, as_text) as (plain, kind):
        if kind == "lines":
            return [text for _, text in _text.lines(plain, path, options)]
        kind, value = _plain.load_json(plain, path) if kind == "json" else (kind, None)
        if kind == "npy" or value is not None:
            items = _plain.map_npy(plain, path).tolist() if kind == "npy" else list(value or ())
            if not isinstance(items, list) or any(type(item) not in (int, str) for item in items):
                raise ValueError(f"{path} must hold item ids, as a flat list or as the keys of a map")
            return items
        with _table.connect(plain.parent, path) as connection:
            table = _table.open_table(connection, plain, path, kind, options)
            first, *others = table.types
            if (
                table.dialect
                and table.named
                and not (others or options.header or options.item_column or _columns.names_items(first))
            ):
                table = _table.open_table(
                    connection, plain, path, kind, dataclasses.replace(options, header=False)
                )
            sample = table.sample()
            if options.item_column:
                item: str | None = _columns.named(table, options.item_column)
            else:
                ids = _columns.id_columns(table, sample, None) if others and not table.named else ()
                item = _columns.item_column(table, sample, ids)
            if item is None:
                raise ValueError(
                    f"{path}: no column looks like an item id; set item_column to one of {', '.join(sample)}"
                )
            return [item for part in _table_rows.read_item_ids(table, item) for item in part.tolist()]
