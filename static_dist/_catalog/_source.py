"""What the builders take in place of arrays: a catalog that has been surveyed, in one pass, and can be read again."""

import abc
import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import row_number
from static_dist._catalog._reading import Conversion, Reading, Settings, lasting_name
from static_dist._catalog.formats import FileLayout, ReadOptions, Rows, rows_of_entries
from static_dist._catalog.rows._chunks import Chunk, as_chunks, join_chunks
from static_dist._catalog.rows._content import as_content, check_content, check_lengths
from static_dist._catalog.rows._fields import NO_VALUES, Fields, common_type, settled_type, type_name
from static_dist._catalog.rows._item_ids import as_integers, check_item_ids
from static_dist._catalog.rows._ragged import check_id_tokens

_SHOWN_LEVELS = 16
_TELLING_ROWS = 8
_CONTENT_ROWS = 2**13
_NUMBERED_TOKEN = re.compile(r"(.*?)(\d+)(\|?>)", re.ASCII)
_NUMBER_FIELD = re.compile(r"\{.*\}")


class Survey:
    """What that pass finds out: the size, the range and spelling of the codes, and any bad row."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self.end_token = conversion.settings.end_token
        self.num_rows = 0
        self.num_items = 0
        self.vocab_size = conversion.tokenizer.vocab_size if conversion.tokenizer else 1
        self.has_item_ids = False
        self.texts_are_integers = True  # whether the item ids that come as text are integers in every file
        self._descriptions: dict[str, None] = {}  # a set that keeps its order
        self._layout: FileLayout | None = None
        self._tags: set[tuple[int, str]] = set()  # the distinct tokens, such as <a_12>, at each level
        self._members: collections.Counter[str] = collections.Counter()
        self._field_types: dict[str, str] = {}
        self._missing: collections.Counter[str] = collections.Counter()  # values, in each field
        self._longest = 0  # if IDs vary in length
        self._lowest = np.zeros(0, np.int32)  # at each level, if they do not
        self._highest = np.zeros(0, np.int32)
        self._dimensions = conversion.like.dimensions if conversion.like else None

    def add(self, rows: Rows, has_item_ids: bool) -> None:
        """`has_item_ids` is false if those in the chunk are only row numbers."""
        chunk = rows.chunk
        if len(chunk.ids) and self.num_items and has_item_ids != self.has_item_ids:
            cause = (
                "an item id, but earlier rows have none"
                if has_item_ids
                else "no item id, but earlier rows do"
            )
            raise ValueError(f"{chunk.name(0)}: has {cause}")
        if self.num_items == 0:
            self.has_item_ids = has_item_ids
        self.num_rows += len(rows.kept)
        self.num_items += len(chunk.ids)
        self._descriptions[rows.description] = None
        self._layout = self._layout or rows.layout
        self._tags.update(rows.tags)
        for bit, (name, _) in enumerate(chunk.subsets, 1):
            assert chunk.sets is not None
            self._members[name] += int(np.count_nonzero(chunk.sets & 1 << bit))
        self._add_fields(chunk)
        if len(chunk.ids) == 0:
            return
        if chunk.item_ids is not None and chunk.item_ids.dtype == object and self.texts_are_integers:
            self.texts_are_integers = rows.untyped and as_integers(chunk.item_ids) is not None
        if chunk.content is not None:
            if chunk.content.ndim == 2:
                self._dimensions = check_lengths(
                    np.array(chunk.content.shape[1:]), self._dimensions, chunk.name
                )
            return
        self.vocab_size = max(self.vocab_size, check_id_tokens(chunk.ids, None, chunk.name))
        if self.end_token is None:
            self._add_ranges(chunk)
        else:
            self._longest = max(self._longest, chunk.ids.shape[1] - 1)

    @property
    def field_types(self) -> dict[str, str]:
        """The type of each field that holds its values in all the files."""
        return {name: settled_type(kind) for name, kind in self._field_types.items()}

    def _add_fields(self, chunk: Chunk) -> None:
        if chunk.fields is None:
            return
        for name, values in zip(chunk.fields.column_names, chunk.fields.columns, strict=True):
            earlier = self._field_types.setdefault(name, NO_VALUES)
            here = type_name(values.type) or NO_VALUES
            if kind := common_type(earlier, here):
                self._field_types[name] = kind
            elif values.null_count < len(values):
                raise ValueError(
                    f"{chunk.name(0)}: the field {name} is {here}, but in earlier files it is {earlier}; give it one "
                    f"type with an expression (--field={name}=EXPRESSION), such as CAST({name} AS VARCHAR)"
                )
            self._missing[name] += values.null_count

    def _add_ranges(self, chunk: Chunk) -> None:
        levels = np.ascontiguousarray(chunk.ids.T, np.int32)
        if len(self._lowest) == 0:
            self._lowest = levels[:, 0].copy()
            self._highest = levels[:, 0].copy()
        if len(levels) != len(self._lowest):
            raise ValueError(
                f"{chunk.name(0)}: has {len(levels)} tokens, but earlier rows have {len(self._lowest)}; "
                "if IDs vary in length, set end_token (--end_token)"
            )
        self._lowest = np.minimum(self._lowest, levels.min(1))
        self._highest = np.maximum(self._highest, levels.max(1))

    def reading(self) -> Reading:
        """Once all rows have been added. Refuses codes that are not spelled as the index's are."""
        like = self._conversion.like
        if like and like.code_formats:
            _check_spelling(self._tags, like.code_formats)
        reading = self._conversion.reading(
            self._layout or FileLayout(), _code_formats(self._tags), len(self._lowest)
        )
        return dataclasses.replace(reading, dimensions=self._dimensions)

    def __str__(self) -> str:
        lines = [f"Read {self.num_rows:,} rows: {' / '.join(self._descriptions)}."]
        if self._conversion.settings.has_content:
            lines += [f"Vectors have {self._dimensions:,} numbers."] if self._dimensions else []
        elif self.end_token is None:
            ranges = itertools.islice(zip(self._lowest, self._highest, strict=True), _SHOWN_LEVELS)
            lines.append(
                f"Codes at each level: {', '.join(f'{low}-{high}' for low, high in ranges) or 'none'}."
            )
        else:
            lines.append(f"IDs have up to {self._longest} tokens before the end token, {self.end_token}.")
        if formats := _code_formats(self._tags):
            lines.append(f"Codes are spelled {' '.join(formats[:_SHOWN_LEVELS])}.")
        ranges_rise = len(self._lowest) > 1 and (self._lowest[2:] > self._highest[1:-1]).all()
        # A few rows rise by chance, and the offsets of added rows are the index's.
        can_tell = self.num_items >= _TELLING_ROWS and self._conversion.like is None
        if can_tell and ranges_rise and self._lowest[-1] > self._highest[0]:
            lines.append(
                "Each level has a range of its own. If those are a model's tokens, set level_offsets."
            )
        if self.num_items < self.num_rows:
            lines.append(f"Kept {self.num_items:,} of {self.num_rows:,} rows.")
        lines += [f"Subset {name}: {count:,} rows." for name, count in self._members.items()]
        for name, kind in self.field_types.items():
            missing = f", missing in {self._missing[name]:,} rows" if self._missing[name] else ""
            lines.append(f"Field {name}: {kind}{missing}.")
        return "\n".join(lines)


def _code_formats(tags: Set[tuple[int, str]]) -> tuple[str, ...] | None:
    """A template for each level; None if there are no tokens, or if no template fits some level."""
    levels: dict[int, list[str]] = {}
    for level, token in sorted(tags):
        levels.setdefault(level, []).append(token)
    formats = [_format_of(level, tokens) for level, tokens in levels.items()]
    return tuple(filter(None, formats)) if formats and all(formats) else None


def _check_spelling(tags: Set[tuple[int, str]], formats: tuple[str, ...]) -> None:
    """Refuses tokens that are not spelled in an index's way. Zeros before a number make no difference."""
    for level, token in sorted(tags):
        if level >= len(formats):
            return
        before, digits, after = _split(token)
        if _NUMBER_FIELD.split(formats[level]) != [before, after]:
            raise ValueError(
                f"the catalog spells a code at level {level} as {token}, but the index was built from codes "
                f"such as {formats[level].format(int(digits))}; are these another model's IDs?"
            )


def _split(token: str) -> tuple[str, str, str]:
    match = _NUMBERED_TOKEN.fullmatch(token)
    assert match is not None
    return match[1], match[2], match[3]


def _format_of(level: int, tokens: list[str]) -> str | None:
    parts = [_split(token) for token in tokens]
    first_with_code: dict[int, str] = {}
    for token, (before, digits, _) in zip(tokens, parts, strict=True):
        other = first_with_code.setdefault(int(digits), token)
        if _split(other)[0] != before:
            raise ValueError(
                f"the tokens {other} and {token} would both be the code {int(digits)} at level {level}; "
                "spell each level in one way, or set tokenizer to one that has these tokens"
            )
    before, _, after = parts[0]
    width = min(len(digits) for _, digits, _ in parts)
    for field in ("{}", f"{{:0{width}d}}"):
        template = before + field + after
        if [template.format(int(digits)) for _, digits, _ in parts] == tokens:
            return template
    return None


class ChunkSource(abc.ABC):
    num_items: int
    num_rows: int = 0  # that were read, those that were dropped included
    vocab_size: int
    end_token: int | None
    reading: Reading | None = None
    _fields: Fields = ()  # as they were read from files
    numbered_by_row: bool = False  # if so, any item ids in the chunks are row numbers, counted from 0
    has_content: bool = False  # the chunks have vectors or texts, and no IDs yet

    def _describe(self, survey: Survey) -> None:
        self.num_rows = survey.num_rows
        self.num_items = survey.num_items
        self.vocab_size = survey.vocab_size
        self.end_token = survey.end_token
        self.numbered_by_row = not survey.has_item_ids
        self.reading = survey.reading()

    @abc.abstractmethod
    def __iter__(self) -> Iterator[Chunk]: ...

    def without_content(self) -> Iterator[Chunk]:
        """The chunks, for a reader who has no use for their vectors or texts."""
        return iter(self)

    def left_out(self) -> Iterator[Chunk]:
        """The item ids and IDs of the rows that fail the index's `where`. One that cannot be read has no tokens."""
        return iter(())

    def remembered(self) -> Iterator[Chunk]:
        """The items that an index of this catalog does not hold, but whose IDs it keeps."""
        return self.left_out()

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


def read_strings(
    ids: object,
    item_ids: object = None,
    subsets: Mapping[str, ArrayLike] | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    text_prefix: str = "",
    end_token: int | None = None,
    allow_unknown: bool = False,
    like: Reading | None = None,
) -> ChunkSource | None:
    """A list of strings, or of lists of token strings, read as a file of them would be. None for other `ids`."""
    entries = _as_entries(ids, has_tokenizer=bool(tokenizer is not None or (like and like.tokenizer)))
    if entries is None:
        if tokenizer is None and not text_prefix and not allow_unknown:
            return None
        if isinstance(ids, ChunkSource):
            raise ValueError(
                "for a catalog in files, give tokenizer, text_prefix and allow_unknown to read_catalog"
            )
        raise ValueError(
            "tokenizer, text_prefix and allow_unknown are for a list of texts, and these IDs are not one"
        )
    settings = Settings.of(
        tokenizer=tokenizer, text_prefix=text_prefix, allow_unknown=allow_unknown, end_token=end_token
    )
    return _Strings(entries, item_ids, subsets, settings.resolve(like))


class _Strings(ChunkSource):
    def __init__(
        self,
        entries: list[object],
        item_ids: object,
        subsets: Mapping[str, ArrayLike] | None,
        conversion: Conversion,
    ):
        self._arguments = (entries, item_ids, subsets)
        self._conversion = conversion
        options = conversion.completed(ReadOptions())
        if item_ids is not None:  # which count even if the index's own rows were numbered
            options = dataclasses.replace(options, item_column=None)
        rows = rows_of_entries(entries, item_ids, row_number, options, source="caller")
        chunk = conversion.without_offsets(conversion.unpacked(rows.chunk))
        self._chunk = chunk if subsets is None else chunk.within(subsets)
        survey = Survey(conversion)
        survey.add(dataclasses.replace(rows, chunk=self._chunk), has_item_ids=chunk.item_ids is not None)
        self._describe(survey)

    def __iter__(self) -> Iterator[Chunk]:
        yield self._chunk

    def read_like(
        self, reading: Reading | None, rules: Mapping[str, str] | None = None, fields: Fields = ()
    ) -> ChunkSource:
        if reading is None or reading == self._conversion.like:
            return self
        return _Strings(*self._arguments, self._conversion.given.resolve(reading))


class ContentInMemory(ChunkSource):
    """A caller's vectors or texts."""

    has_content = True
    vocab_size = 1
    end_token = None

    def __init__(
        self,
        given: object,
        item_ids: object,
        subsets: Mapping[str, ArrayLike] | None,
        embedder: str | os.PathLike[str] | None = None,
    ):
        content = as_content(given, row_number)
        checked = None if item_ids is None else check_item_ids(item_ids, len(content), row_number)
        self._chunk = Chunk.of_content(content, checked, row_number).within(subsets or {})
        self.num_items = self.num_rows = len(content)
        self.numbered_by_row = item_ids is None
        dimensions = content.shape[1] if content.ndim == 2 else None
        self.reading = Reading(embedder=lasting_name(embedder), dimensions=dimensions)
        for chunk in self:
            check_content(np.asarray(chunk.content), chunk.name)

    def __iter__(self) -> Iterator[Chunk]:
        for start in range(0, self.num_items, _CONTENT_ROWS):
            yield self._chunk.part(range(start, start + _CONTENT_ROWS))


def _as_entries(ids: object, has_tokenizer: bool) -> list[object] | None:
    """`ids` as a list, if its first row is a string or a list of token strings."""
    if hasattr(ids, "__array__"):
        may_be_strings = getattr(getattr(ids, "dtype", None), "kind", "O") in "OUT"
        ids = np.asarray(ids).tolist() if may_be_strings else None
    if isinstance(ids, str) or not isinstance(ids, Sequence) or len(ids) == 0:
        return None
    if isinstance(ids[0], str):
        return list(ids)
    first = ids[0].tolist() if isinstance(ids[0], np.ndarray) else ids[0]
    token = first[0] if isinstance(first, list | tuple) and first else None
    if isinstance(token, str) and (has_tokenizer or token.startswith("<")):
        return [row.tolist() if isinstance(row, np.ndarray) else row for row in ids]
    return None
