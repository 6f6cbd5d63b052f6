"""What a build on disk needs: memory for each row that it holds, and disk for them all."""

import dataclasses

import numpy as np

from static_dist._base import format_size, parse_size
from static_dist._catalog import Chunk, Ids, Ragged
from static_dist._index import _item_table
from static_dist._index._format import LINK_BYTES, Coding, item_values, position_dtype
from static_dist._index.fields import _column

MIN_MEMORY = 500_000_000
MAX_STRETCHES = 2048
_PROCESS_BYTES = 350_000_000  # Python, JAX and the blocks in flight
_MAX_RUN_ROWS = 2**25  # longer runs sort no faster, and share out worse
_FIELD_COPIES = 5  # as read, joined, sorted and encoded, and what Arrow's allocator keeps
_TYPICAL_LENGTH = 8  # of IDs whose lengths vary


@dataclasses.dataclass(frozen=True)
class Budget:
    """How many bytes of rows a build holds at once, and what a row counts for.

    The counts allow for the worst catalog, in which IDs come in pairs that part at their last token.
    """

    capacity: int
    per_row: int
    per_token: int

    @classmethod
    def within(cls, memory_limit: int | str, coding: Coding, length: int | None) -> "Budget":
        per_token = 12 + 3 * coding.dtype.itemsize
        per_row = 48 if coding.end_token is None else 80 + per_token
        longest_run = _MAX_RUN_ROWS * (per_row + per_token * (length or _TYPICAL_LENGTH))
        return cls(min(longest_run, check_memory_limit(memory_limit) - _PROCESS_BYTES), per_row, per_token)

    def id_bytes(self, ids: Ids) -> np.ndarray:
        """For each row, the memory to sort its ID and find its edges."""
        if isinstance(ids, Ragged):
            return self.per_row + self.per_token * ids.sizes.astype(np.int64)
        return np.broadcast_to(self.per_row + self.per_token * ids.shape[1], len(ids))

    def row_bytes(self, chunk: Chunk) -> np.ndarray:
        """The same with its fields, and with its item id, which is held twice while a batch is joined."""
        costs = self.id_bytes(chunk.ids)
        if chunk.fields is not None:
            costs = costs + _FIELD_COPIES * _column.row_bytes(chunk.fields)
        if chunk.item_ids is None:
            return costs
        if chunk.item_ids.dtype != object:
            return costs + 32
        sizes = np.fromiter(map(len, map(str.encode, chunk.item_ids)), np.int64, len(chunk.item_ids))
        return costs + 32 + 2 * sizes

    @property
    def field_bytes(self) -> int:
        """Of fields, to put in ID order at once."""
        return max(1, self.capacity // (2 * _FIELD_COPIES))


def check_memory_limit(memory_limit: int | str) -> int:
    memory = parse_size("memory_limit", memory_limit)
    if memory < MIN_MEMORY:
        raise ValueError(
            f"memory_limit must be at least {format_size(MIN_MEMORY)}, not {format_size(memory)}"
        )
    return memory


def disk_bytes(coding: Coding, sample: Chunk, items: int) -> int:
    """About the most that a build has on disk at once, for rows like `sample`'s and five edges to four items."""
    token = coding.dtype.itemsize
    position = position_dtype(items).itemsize
    length = sample.ids.sizes.mean() if isinstance(sample.ids, Ragged) else sample.ids.shape[1]
    pooled = length * token if length > coding.tail_capacity + 3 else 0
    index = 1.25 * (token + LINK_BYTES + position) + 2 * position + pooled
    extras = 5 * sum(values.itemsize for values in item_values(sample).values())
    if isinstance(sample.ids, Ragged):
        extras += 8
    if encoded := _item_table.encode(sample.item_ids):
        extras += 12 + 2 * sum(array.nbytes for array in encoded.values()) // len(sample.ids)
    if sample.fields is not None:
        extras += 8 + 2 * int(_column.row_bytes(sample.fields).mean())
    return int(items * (index + 6 + max(index, length * token) + extras))
