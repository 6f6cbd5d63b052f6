"""What an index costs on a mesh, worked out from its outline, or from its size alone."""

import bisect
import dataclasses
import math

import numpy as np

from static_dist._index import LINK_BYTES, Coding, Level, Outline, choose_dense_levels
from static_dist.sharding import _segment_shape as _cuts

MAX_SHARDS = 2**16


def bytes_a_device(outline: Outline, shards: int) -> int:
    cuts = [
        dataclasses.replace(cut, planes=outline.bits_per_edge * cut.has_links)
        for cut in _cuts.cut_index(outline, shards)
    ]
    return sum(cut.device_bytes(outline.coding) for cut in cuts)


def fewest_shards(outline: Outline, budget: int) -> int | None:
    """None if the copied levels alone are past the budget."""

    def fits(shards: int) -> bool:
        indexable = all(cut.held <= _cuts.MAX_SHARD_SLOTS for cut in _cuts.cut_index(outline, shards))
        return indexable and bytes_a_device(outline, shards) <= budget

    shards = 1 if fits(1) else bisect.bisect_left(range(MAX_SHARDS + 1), True, lo=2, key=fits)
    return shards if shards <= MAX_SHARDS else None


def exchanged_bytes(outline: Outline, shards: int, beams_a_request: int, requests: int) -> list[int]:
    """For each level, the bytes in one device's collectives, for the `requests` that share a copy of the index."""
    sharded = [cut for cut in _cuts.cut_index(outline, shards) if cut.shards > 1]
    link, token, sizes = LINK_BYTES, 4, []
    for level, reach in enumerate(_cuts.reaches(outline)):
        reads = follows = 0
        for cut in (cut for cut in sharded if level in cut.levels):
            reads += link + (4 * reach.window_words(outline.coding) if cut.has_links else token)
            follows += link + token + (link if cut.has_links else 0)
        sizes.append(requests * (reads * (beams_a_request if level else 1) + follows * beams_a_request))
    return sizes


def expected_outline(items: int, length: int, vocab_size: int) -> Outline:
    """The outline to expect of `items` independent uniform IDs."""
    coding = Coding(vocab_size)
    # The items below one prefix of each depth are Poisson. The cap keeps their mean within floating point.
    means = [
        math.exp(max(-200, math.log(items) - depth * math.log(vocab_size))) for depth in range(length + 1)
    ]
    used = [items * -math.expm1(-mean) / mean for mean in means]
    lone = [items * math.exp(means[-1] - mean) * -math.expm1(-means[-1]) / means[-1] for mean in means]
    used[0], lone[0] = 1, 0
    chained, tails, pooled = np.zeros((3, length))
    for depth in range(length):
        alone, kept = lone[depth + 1] - lone[depth], coding.kept_tail(length - 1 - depth)
        chained[depth + 1 : length - kept] += alone
        tails[length - 1 - kept] += alone
        pooled[depth] = alone * kept * (kept > coding.tail_capacity)
    dense_levels = choose_dense_levels(coding, length, items)
    levels = []
    for depth in range(length):
        rows = round(used[depth] - lone[depth] + chained[depth])
        edges = round(used[depth + 1] - lone[depth] + chained[depth]) if rows else 0
        widths = _expected_widths(items / means[depth], -math.expm1(-means[depth + 1]), vocab_size)
        widest = max(min(edges, 2), int(np.flatnonzero(widths >= 0.5).max(initial=0))) if rows else 0
        masks = min(rows, round(widths[coding.mask_slots + 1])) if widest > coding.mask_slots else 0
        listed = min(widest, coding.mask_slots) if masks < rows else 0
        level = Level(rows, edges, edges, widest, listed, masks, round(tails[depth]), round(pooled[depth]))
        if depth < dense_levels:
            slots = edges + rows * coding.header_slots
            level = dataclasses.replace(level, slots=slots, widest_list=0, mask_rows=rows)
        levels.append(level)
    return Outline(vocab_size, round(used[-1]), items, dense_levels, tuple(levels))


def _expected_widths(prefixes: float, chance: float, vocab_size: int) -> np.ndarray:
    """How many rows have at least 0, 1, 2, ... children, if each code is a child by `chance`."""
    if chance == 1:
        return np.full(vocab_size + 1, prefixes)
    counts = np.arange(1, vocab_size + 1)
    steps = np.log((vocab_size - counts + 1) / counts) + math.log(chance) - math.log1p(-chance)
    binomial = np.exp(math.log(prefixes) + vocab_size * math.log1p(-chance) + np.cumsum(np.append(0, steps)))
    return np.cumsum(binomial[::-1])[::-1]
