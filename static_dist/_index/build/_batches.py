"""Regroups a stream of chunks into checked batches of one size."""

from collections.abc import Iterable, Iterator

from static_dist._base import check_tokens
from static_dist._catalog import Chunk, join_chunks
from static_dist._index._format import Coding


def batches(chunks: Iterable[Chunk], coding: Coding, size: int) -> Iterator[Chunk]:
    """`size` checked rows at a time. Rows are copied, so a producer may reuse its buffer."""
    parts: list[Chunk] = []
    room = size

    def flush() -> Chunk:
        batch = join_chunks(parts)
        parts.clear()
        return batch

    for chunk in chunks:
        start = 0
        while start < len(chunk.ids):
            part = chunk.part(range(start, start + room))
            check_tokens(part.ids, coding.vocab_size, part.name)
            item_ids = None if part.item_ids is None else part.item_ids.copy()
            parts.append(
                Chunk(
                    part.ids.astype(coding.dtype, order="C"), item_ids, subsets=part.subsets, sets=part.sets
                )
            )
            start, room = start + len(part.ids), room - len(part.ids)
            if room == 0:
                yield flush()
                room = size
    if parts:
        yield flush()
