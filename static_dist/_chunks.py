"""A catalog as a stream of chunks, checked and regrouped into batches of one size."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from static_dist import _checks
from static_dist._checks import RowName
from static_dist._format import Coding


@dataclasses.dataclass(frozen=True)
class Chunk:
    ids: np.ndarray  # [rows, length]; its tokens are not checked yet
    item_ids: np.ndarray | None
    name: RowName

    @classmethod
    def of(cls, ids: Any, item_ids: Any, name: RowName) -> "Chunk":
        table = _checks.as_table(ids, name)
        return cls(table, None if item_ids is None else _checks.as_item_ids(item_ids, len(table), name), name)

    def part(self, start: int, stop: int) -> "Chunk":
        item_ids = None if self.item_ids is None else self.item_ids[start:stop]
        return Chunk(self.ids[start:stop], item_ids, functools.partial(_shifted, self.name, start))

    @property
    def form(self) -> str:
        named = "no" if self.item_ids is None else "string" if self.item_ids.dtype == object else "integer"
        return f"{self.ids.shape[1]} tokens and {named} item ids"


def _shifted(name: RowName, start: int, row: int) -> str:
    return name(start + row)


def as_chunks(chunks: Iterable[Any]) -> Iterator[Chunk]:
    """The chunks that have rows, which must all have the same form."""
    if isinstance(chunks, np.ndarray):
        chunks = [chunks]
    form = None
    for number, chunk in enumerate(chunks):
        if not isinstance(chunk, Chunk):
            ids, item_ids = chunk if isinstance(chunk, tuple) and len(chunk) == 2 else (chunk, None)
            chunk = Chunk.of(ids, item_ids, f"chunk {number}, row {{}}".format)
        if len(chunk.ids):
            form = form or chunk.form
            if chunk.form != form:
                raise ValueError(f"{chunk.name(0)}: has {chunk.form}, but earlier rows have {form}")
            yield chunk


def batches(
    chunks: Iterable[Chunk], coding: Coding, size: int
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """IDs and item ids, `size` rows at a time. Rows are copied, so a producer may reuse its buffer."""
    tables: list[np.ndarray] = []
    names: list[np.ndarray] = []
    room = size

    def flush() -> tuple[np.ndarray, np.ndarray | None]:
        dtype = common_item_dtype(names)
        batch = (
            np.concatenate(tables),
            np.concatenate(names, dtype=dtype, casting="unsafe") if names else None,
        )
        tables.clear()
        names.clear()
        return batch

    for chunk in chunks:
        start = 0
        while start < len(chunk.ids):
            part = chunk.part(start, start + room)
            _checks.check_tokens(part.ids, coding.vocab_size, part.name)
            tables.append(part.ids.astype(coding.dtype, order="C"))
            names += [] if part.item_ids is None else [part.item_ids.copy()]
            start, room = start + len(part.ids), room - len(part.ids)
            if room == 0:
                yield flush()
                room = size
    if tables:
        yield flush()


def common_item_dtype(parts: Iterable[np.ndarray]) -> np.dtype:
    """The type that holds all these item ids. NumPy would join int64 and uint64 as floats."""
    dtype, negative = np.dtype(np.int64), False
    for part in parts:
        if part.dtype == np.int64:
            negative |= bool(part.min() < 0)
        else:
            dtype = part.dtype
    if negative and dtype == np.uint64:
        raise ValueError(
            "item ids include negative ones and ones of 2**63 or more, so they do not fit 64 bits"
        )
    return dtype
