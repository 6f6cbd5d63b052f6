"""The IDs of rows that a `where` leaves out. It may do so because they are bad, so a bad one is no error here."""

from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import row_number
from static_dist._catalog.formats._options import Encoder
from static_dist._catalog.rows._ragged import Ragged

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]


def readable_ids(batch: "pyarrow.RecordBatch", encoder: Encoder | None) -> Ragged:
    """From the columns of `select_tokens` or `select_text`. A row whose ID cannot be read has no tokens."""
    if encoder and "entries" in batch.schema.names:
        return _encoded(batch["entries"].to_pylist(), encoder)
    lists = batch["tokens"]
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        tokens = numbers.astype(np.int64)
    sizes = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return Ragged.unchecked(tokens, sizes).emptied(tokens != numbers)


def _encoded(entries: list[object], encoder: Encoder) -> Ragged:
    if not any(entries):
        return Ragged.unchecked(np.empty(0, np.int64), np.zeros(len(entries), np.int64))
    try:
        return encoder.encode(entries, row_number)
    except ValueError:
        half = len(entries) // 2
        parts: list[list[object]] = [entries[:half], entries[half:]] if half else [[None]]
        return Ragged.joined([_encoded(part, encoder) for part in parts])
