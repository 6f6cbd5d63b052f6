"""Turns users' items into batches of tokens that hold little padding."""

import bisect
import collections
from collections.abc import Mapping, Sequence

import numpy as np

from examples.next_item.data import HISTORY

PADDING = -100
# Sequences are padded to the next of these numbers of items. Each is compiled once.
_WIDTHS = (3, 4, 6, 8, 11, HISTORY + 1)


def one_epoch(
    sequences: Sequence[Sequence[int]],
    tokens: Mapping[int, Sequence[int]],
    *,
    items_per_batch: int,
    drop_rate: float,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Shuffled batches, each int32 [sequences, tokens]. Leaving items out at random makes every epoch differ."""
    levels = len(next(iter(tokens.values())))
    by_width = collections.defaultdict(list)
    for number in rng.permutation(len(sequences)):
        kept = [item for item in sequences[number] if rng.random() >= drop_rate]
        for end in range(len(kept), 1, -HISTORY):  # a long sequence gives windows that overlap by one item
            window = kept[max(0, end - HISTORY - 1) : end]
            width = _WIDTHS[bisect.bisect_left(_WIDTHS, len(window))]
            padding = [PADDING] * levels * (width - len(window))
            by_width[width].append([token for item in window for token in tokens[item]] + padding)
    batches = []
    for width, rows in by_width.items():
        size = max(1, items_per_batch // width)
        batches += [np.array(rows[end - size : end], np.int32) for end in range(size, len(rows) + 1, size)]
    return [batches[number] for number in rng.permutation(len(batches))]
