"""What a build on disk needs of memory and disk, and the checked batches of rows that fit that memory."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import format_size, parse_size
from static_dist._catalog import Chunk, Ids, Ragged, arrow, check_id_tokens
from static_dist._index import _column, _item_table
from static_dist._index._format import LINK_BYTES, Coding, item_values, position_dtype

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

MIN_MEMORY = 500_000_000
MAX_STRETCHES = 2048
_PROCESS_BYTES = 350_000_000  # Python, JAX and the blocks in flight
_MAX_RUN_ROWS = 2**25  # longer runs sort no faster, and share out worse
_FIELD_COPIES = 5  # as read, joined, sorted and encoded, and what Arrow's allocator keeps
_TYPICAL_LENGTH = 8  # of IDs whose lengths vary
_BLOCK_ROWS = 2**15
_BLOCK_TOKENS = 2**19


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
        return cls(min(longest_run, room_within(memory_limit)), per_row, per_token)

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


def room_within(memory_limit: int | str) -> int:
    """The bytes that are left for rows."""
    memory = parse_size("memory_limit", memory_limit)
    if memory < MIN_MEMORY:
        raise ValueError(
            f"memory_limit must be at least {format_size(MIN_MEMORY)}, not {format_size(memory)}"
        )
    return memory - _PROCESS_BYTES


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


@dataclasses.dataclass(frozen=True)
class RowBatch:
    """Consecutive rows, in their smallest types. They are copies, so a producer may reuse its buffers."""

    ids: Ids  # if Ragged, its tokens are just those of its rows, in order
    item_ids: dict[str, np.ndarray]  # as `_item_table.encode` gives them
    item_values: dict[str, np.ndarray]
    fields: "pyarrow.Table | None" = None

    @classmethod
    def of(cls, chunk: Chunk, coding: Coding) -> "RowBatch":
        ids: Ids
        if isinstance(chunk.ids, Ragged):
            tokens = flat_tokens(chunk.ids).astype(coding.dtype)
            ids = ragged(tokens, chunk.ids.sizes.astype(np.int64), chunk.ids.end_token)
        else:
            ids = chunk.ids.astype(coding.dtype, order="C")
        fields = None if chunk.fields is None else chunk.fields.take(np.arange(len(ids)))
        return cls(ids, _item_table.encode(chunk.item_ids), item_values(chunk), fields)

    @classmethod
    def joined(cls, parts: Sequence["RowBatch"]) -> "RowBatch":
        return cls(
            join_ids([part.ids for part in parts]),
            _item_table.join_encoded([part.item_ids for part in parts]),
            {
                name: np.concatenate([part.item_values[name] for part in parts])
                for name in parts[0].item_values
            },
            None if parts[0].fields is None else arrow().concat_tables([part.fields for part in parts]),
        )

    def digest(self) -> str:
        ids = [self.ids.tokens, self.ids.sizes] if isinstance(self.ids, Ragged) else [self.ids]
        digest = hashlib.sha256()
        fields = _column.encode(self.fields)
        for array in [*ids, *self.item_ids.values(), *self.item_values.values(), *fields.values()]:
            digest.update(f"{array.dtype.str}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()[:32]


def batches(
    chunks: Iterable[Chunk], coding: Coding, budget: Budget, length: int | None
) -> Iterator[RowBatch]:
    """Where a batch ends depends on the rows alone, so a rerun and other processes find the same batches.

    `length` is the most tokens that an ID may have, with its end token.
    """
    parts: list[RowBatch] = []
    room = budget.capacity

    def flush() -> RowBatch:
        batch = RowBatch.joined(parts)
        parts.clear()
        return batch

    for block in _checked_blocks(chunks, coding, length):
        costs = budget.row_bytes(block)
        while len(costs):
            count = int(costs.cumsum().searchsorted(room, "right"))
            if count == 0 and parts:
                yield flush()
                room = budget.capacity
                continue
            count = max(1, count)
            parts.append(RowBatch.of(block.part(range(count)), coding))
            room -= int(costs[:count].sum())
            block = block.part(range(count, len(costs)))
            costs = costs[count:]
    if parts:
        yield flush()


def _checked_blocks(chunks: Iterable[Chunk], coding: Coding, length: int | None) -> Iterator[Chunk]:
    for chunk in chunks:
        longest = chunk.ids.shape[1]
        if length is not None and longest > length:
            row = int(np.argmax(chunk.ids.sizes >= length))
            raise ValueError(
                f"{chunk.name(row)}: has {chunk.ids.sizes[row]} tokens, but max_length is {length - 1}"
            )
        size = min(_BLOCK_ROWS, _BLOCK_TOKENS // longest)
        for start in range(0, len(chunk.ids), size):
            block = chunk.part(range(start, start + size))
            check_id_tokens(block.ids, coding.vocab_size, block.name)
            yield block


def ragged(tokens: np.ndarray, sizes: np.ndarray, end_token: int) -> Ragged:
    """The IDs that lie end to end in `tokens`."""
    return Ragged(tokens, np.cumsum(sizes) - sizes, sizes, end_token)


def flat_tokens(ids: Ragged) -> np.ndarray:
    """`ids.flat()`, a block at a time, since that needs several 64-bit numbers for each token."""
    blocks = np.cumsum(ids.sizes) // _BLOCK_TOKENS
    bounds = [0, *np.flatnonzero(np.diff(blocks)) + 1, len(ids)]
    return np.concatenate([ids[start:stop].flat() for start, stop in itertools.pairwise(bounds)])


def join_ids(parts: Sequence[Ids]) -> Ids:
    """Joins tables, or IDs of varying length that each lie end to end."""
    if varying := [part for part in parts if isinstance(part, Ragged)]:
        tokens = np.concatenate([part.tokens for part in varying])
        return ragged(tokens, np.concatenate([part.sizes for part in varying]), varying[0].end_token)
    return np.concatenate([part for part in parts if isinstance(part, np.ndarray)])
