"""Regroups a stream of chunks into checked batches that each fit the memory budget."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._catalog import Chunk, Ids, Ragged, arrow, check_id_tokens
from static_dist._index import _item_table
from static_dist._index._format import Coding, item_values
from static_dist._index.build._budget import Budget
from static_dist._index.fields import _column

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_BLOCK_ROWS = 2**15
_BLOCK_TOKENS = 2**19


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
