"""The IDs of items that have left the index. Users' histories go on naming them.

  tokens, token_bounds                 the IDs end to end, without end tokens; where each begins, and the last ends
  item_text, item_ends, item_lookup    the item ids, as in `_item_table`

Item ids are kept as text, so that they put no limit on the integer ids of later items. An item may have several
rows. A row with no tokens is one that the build's `where` left out, and whose ID the index could not hold.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from static_dist._base import spans
from static_dist._catalog import Chunk, Ragged
from static_dist._index import _item_table
from static_dist._index._format import Outline
from static_dist._index.store._layers import ChangeLayer, Layers, pushed

PREFIX = "removed."  # of these arrays' names in a stored index
_CHUNK_ROWS = 2**14


@dataclasses.dataclass(frozen=True, eq=False)
class RemovedIds:
    layers: Layers = ()  # an item's rows are those of the last layer that has it

    @classmethod
    def of(cls, chunks: Iterable[Chunk], outline: Outline) -> "RemovedIds":
        parts: dict[str, list[np.ndarray]] = {}
        for name, part in encode(chunks, outline):
            parts.setdefault(name, []).append(part)
        return cls(
            (ChangeLayer({name: np.concatenate(blocks) for name, blocks in parts.items()}),) if parts else ()
        )

    def __len__(self) -> int:
        return sum(len(layer["item_ends"]) for layer in self.layers)

    def has(self, item_ids: np.ndarray) -> np.ndarray:
        """A boolean for each item."""
        found = np.zeros(len(item_ids), bool)
        for layer in self.layers:
            found[_item_table.find_rows(layer, as_texts(item_ids))[0]] = True
        return found

    def ids_of(self, item_ids: np.ndarray) -> list[list[list[int]]]:
        """The IDs of each item, in no order."""
        found: dict[int, list[list[int]]] = {}
        for layer in self.layers:
            places, rows = _item_table.find_rows(layer, as_texts(item_ids))
            found |= {place: [] for place in places.tolist()}
            ids = _ids(layer, rows)
            for place, start, size in zip(places.tolist(), ids.starts, ids.sizes, strict=True):
                if size:
                    found[place].append(ids.tokens[start : start + size].tolist())
        return [found.get(place, []) for place in range(len(item_ids))]

    def chunks(self) -> Iterator[Chunk]:
        for number, layer in enumerate(self.layers):
            later = RemovedIds(self.layers[number + 1 :])
            count = len(layer["item_ends"])
            for start in range(0, count, _CHUNK_ROWS):
                rows = np.arange(start, min(count, start + _CHUNK_ROWS))
                for group in _item_table.bounded_groups(layer, rows):
                    yield without(
                        Chunk(_ids(layer, rows[group]), _item_table.decode(layer, rows[group])), later.has
                    )

    def updated(self, chunk: Chunk, outline: Outline) -> "RemovedIds":
        """With the rows of `chunk` in the place of any that their items have here."""

        def merged(older: ChangeLayer, newer: ChangeLayer) -> ChangeLayer:
            return RemovedIds.of(RemovedIds((older, newer)).chunks(), outline).layers[0]

        new = RemovedIds.of([chunk], outline)
        return RemovedIds(pushed(self.layers, new.layers[0], merged)) if new else self


def _ids(layer: ChangeLayer, rows: np.ndarray) -> Ragged:
    begins, ends = layer["token_bounds"].take(np.stack([rows, rows + 1]))
    return Ragged.unchecked(layer["tokens"].take(spans(begins, ends)), ends - begins)


def encode(chunks: Iterable[Chunk], outline: Outline) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays in parts, each with its name, in bounded memory. Nothing, if there are no rows."""
    hashes = np.empty(0, np.uint32)  # of the rows that are in no block of the lookup yet
    text_size = token_count = 0
    is_first = True
    for chunk in chunks:
        if len(chunk.ids) == 0:
            continue
        if is_first:
            is_first = False
            yield "token_bounds", np.zeros(1, np.int64)
        ids = fitting(chunk.ids, outline)
        encoded = _item_table.encode(as_texts(np.asarray(chunk.item_ids)))
        yield "tokens", ids.flat().astype(outline.coding.dtype)
        yield "token_bounds", token_count + ids.sizes.cumsum(dtype=np.int64)
        yield "item_text", encoded["item_text"]
        yield "item_ends", text_size + encoded["item_ends"]
        token_count += int(ids.sizes.sum())
        text_size += len(encoded["item_text"])
        hashes = np.concatenate([hashes, _item_table.hashes(encoded)])
        whole_blocks = len(hashes) - len(hashes) % _item_table.BLOCK_ROWS
        yield from _lookup(hashes[:whole_blocks])
        hashes = hashes[whole_blocks:]
    yield from _lookup(hashes)


def fitting(ids: np.ndarray | Ragged, outline: Outline) -> Ragged:
    """Without end tokens, and with no tokens at all for an ID that the index could not hold."""
    ids = Ragged.of_table(ids)
    tokens = ids.flat()
    if outline.end_token is None:
        fits = ids.sizes == outline.length
    else:
        owners = np.repeat(np.arange(len(ids)), ids.sizes)[tokens != outline.end_token]
        tokens = tokens[tokens != outline.end_token]
        ids = Ragged.unchecked(tokens, np.bincount(owners, minlength=len(ids)))
        fits = ids.sizes < outline.length
    return ids.emptied((tokens < 0) | (tokens >= outline.vocab_size) | np.repeat(~fits, ids.sizes))


def _lookup(hashes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    for block in _item_table.lookup_blocks(lambda start, stop: hashes[start:stop], len(hashes)):
        yield "item_lookup", block


def without(chunk: Chunk, *tests: Callable[[np.ndarray], np.ndarray]) -> Chunk:
    """The rows whose item ids pass none of the tests."""
    for test in tests:
        chunk = chunk.part(np.flatnonzero(~test(np.asarray(chunk.item_ids))))
    return chunk


def as_texts(item_ids: np.ndarray) -> np.ndarray:
    return item_ids if item_ids.dtype == object else np.array(list(map(str, item_ids.tolist())), object)
