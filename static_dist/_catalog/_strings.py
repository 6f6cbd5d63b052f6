"""A catalog of strings in memory: IDs in text, or texts for a tokenizer."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import row_number
from static_dist._catalog._reading import Reading
from static_dist._catalog._settings import Conversion, Settings
from static_dist._catalog._source import ChunkSource
from static_dist._catalog._survey import Survey
from static_dist._catalog.formats import ReadOptions, rows_of_entries
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import Fields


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
        self.numbered_by_row = chunk.item_ids is None
        survey = Survey(conversion)
        survey.add(dataclasses.replace(rows, chunk=self._chunk), has_item_ids=not self.numbered_by_row)
        self.num_rows = survey.num_rows
        self.num_items = survey.num_items
        self.vocab_size = survey.vocab_size
        self.end_token = conversion.settings.end_token
        self.reading = survey.reading()

    def __iter__(self) -> Iterator[Chunk]:
        yield self._chunk

    def read_like(
        self, reading: Reading | None, rules: Mapping[str, str] | None = None, fields: Fields = ()
    ) -> ChunkSource:
        if reading is None or reading == self._conversion.like:
            return self
        return _Strings(*self._arguments, self._conversion.given.resolve(reading))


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
