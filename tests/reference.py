"""Independent answers, in plain Python. Nothing here uses the library."""

import collections
import math


def children(ids):
    """Each prefix's next tokens."""
    found = collections.defaultdict(set)
    for row in ids:
        row = tuple(map(int, row))
        for depth, token in enumerate(row):
            found[row[:depth]].add(token)
    return found


def items_by_id(ids, item_ids=None):
    found = collections.defaultdict(list)
    for row, item in zip(ids, range(len(ids)) if item_ids is None else item_ids, strict=True):
        found[tuple(map(int, row))].append(item)
    return found


def beam_search(ids, logits_after, widths, *, offsets=None, normalize="vocab", vocab_size=None):
    """[(ID, score)], best first. `logits_after(prefix)` gets the prefix in the model's vocabulary."""
    trie, length = children(ids), len(ids[0])
    widths = [widths] * length if isinstance(widths, int) else widths
    offsets = offsets or [0] * length
    beams = [((), 0.0)]
    for width, offset in zip(widths, offsets, strict=True):
        grown = []
        for prefix, score in beams:
            logits = [float(x) for x in logits_after([a + b for a, b in zip(prefix, offsets, strict=False)])]
            if normalize == "level":
                among = logits[offset : offset + vocab_size]
            else:
                among = logits if normalize == "vocab" else [logits[offset + code] for code in trie[prefix]]
            peak = max(among)
            total = peak + math.log(sum(math.exp(x - peak) for x in among))
            grown += [((*prefix, code), score + logits[offset + code] - total) for code in trie[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1], beam[0]))[:width]
    return beams
