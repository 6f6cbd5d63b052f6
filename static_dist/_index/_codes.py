"""Which codes the items use at each level, so that a token map can be checked without reading the trie.

The array `codes_in_use` is the table [length, vocab_size] as a bitmap, without its empty words. Each entry has
a word's number in its high half and the word in its low half, so long IDs over a large vocabulary pay only for
the codes that they use. The end token is marked only at the levels where some ID ends.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from static_dist._base import WORD_BITS
from static_dist._catalog import Ids, Ragged
from static_dist._index._format import Coding

CODES_IN_USE = "codes_in_use"
_BLOCK_TOKENS = 2**16


def find_codes(ids: Ids, coding: Coding) -> np.ndarray:
    """The `codes_in_use` of checked IDs."""
    entries = []
    for level, blocks in enumerate(_levels(ids)):
        seen = np.zeros(coding.mask_words * WORD_BITS, bool)
        for block in blocks:
            seen[block.astype(np.intp)] = True  # about twice as fast as with narrow indices
            if seen[: coding.vocab_size].all():
                break
        words = np.packbits(seen, bitorder="little").view(np.uint32)
        used = np.flatnonzero(words)
        entries.append((level * coding.mask_words + used).astype(np.uint64) << WORD_BITS | words[used])
    return np.concatenate(entries)


def _levels(ids: Ids) -> Iterator[Iterable[np.ndarray]]:
    """Each level's tokens, in blocks."""
    if isinstance(ids, Ragged):
        places = ids.starts
        remaining = ids.sizes
        while len(places):
            going_on = remaining > 0
            places = places[going_on]
            remaining = remaining[going_on] - 1
            yield [ids.tokens[places]] if going_on.all() else [ids.tokens[places], np.array([ids.end_token])]
            places += 1
    else:
        for column in ids.T:
            yield (column[start : start + _BLOCK_TOKENS] for start in range(0, len(column), _BLOCK_TOKENS))


def join_codes(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The `codes_in_use` of several catalogs together."""
    joined = np.empty(0, np.uint64)
    for part in parts:
        entries = np.sort(np.concatenate([joined, part]))
        _, starts = np.unique(entries >> WORD_BITS, return_index=True)
        joined = np.bitwise_or.reduceat(entries, starts)
    return joined


def codes_table(entries: np.ndarray, coding: Coding, length: int) -> np.ndarray:
    """bool [length, vocab_size]. The end token pads IDs, so it is in use from the shortest ID's end on."""
    words = np.zeros((length, coding.mask_words), np.uint32)
    words.ravel()[entries >> WORD_BITS] = entries.astype(np.uint32)
    table = np.unpackbits(words.view(np.uint8), axis=1, count=coding.vocab_size, bitorder="little").view(bool)
    if coding.end_token is not None:
        table[:, coding.end_token] = np.logical_or.accumulate(table[:, coding.end_token])
    return table
