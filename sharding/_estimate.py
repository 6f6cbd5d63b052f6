"""The sizes to expect of an index that has not been built, if its IDs are independent and uniform."""

import dataclasses
import math

import numpy as np

from static_dist._index import Coding, Level, Outline, choose_dense_levels

_LEAST_LOG_MEAN = -200  # keeps a mean within floating point


def expected_outline(items: int, length: int, vocab_size: int) -> Outline:
    """The lists here are indexed by depth, the length of a prefix."""
    coding = Coding(vocab_size)
    dense_levels = choose_dense_levels(coding, length, items)

    # The number of items below one prefix is Poisson, with these means.
    log_means = [math.log(items) - depth * math.log(vocab_size) for depth in range(length + 1)]
    means = [math.exp(max(_LEAST_LOG_MEAN, log_mean)) for log_mean in log_means]
    prefixes = [1.0] + [items * _chance_of_any(mean) / mean for mean in means[1:]]  # those that some item has
    ids = prefixes[-1]
    with_one_id = [0.0] + [ids * math.exp(means[-1] - mean) for mean in means[1:]]

    # Below the first prefix that has one ID come rows of one edge, perhaps none, and then a tail.
    one_edge_rows = np.zeros(length)
    tails = np.zeros(length)
    pool_tokens = np.zeros(length)
    for depth in range(length):
        newly_alone = with_one_id[depth + 1] - with_one_id[depth]
        tail_length = coding.kept_tail(length - 1 - depth)
        one_edge_rows[depth + 1 : length - tail_length] += newly_alone
        tails[length - 1 - tail_length] += newly_alone
        if tail_length > coding.tail_capacity:
            pool_tokens[depth] = newly_alone * tail_length

    levels = []
    for depth in range(length):
        rows = round(prefixes[depth] - with_one_id[depth] + one_edge_rows[depth])
        edges = round(prefixes[depth + 1] - with_one_id[depth] + one_edge_rows[depth]) if rows else 0
        at_least = _rows_of_each_width(items / means[depth], _chance_of_any(means[depth + 1]), vocab_size)
        likely_widest = int(np.flatnonzero(at_least >= 0.5).max(initial=0))
        widest = max(min(edges, 2), likely_widest) if rows else 0
        mask_rows = min(rows, round(at_least[coding.mask_slots + 1])) if widest > coding.mask_slots else 0
        level = Level(
            rows=rows,
            edges=edges,
            slots=edges,
            widest=widest,
            widest_list=min(widest, coding.mask_slots) if mask_rows < rows else 0,
            mask_rows=mask_rows,
            tails=round(tails[depth]),
            pool_tokens=round(pool_tokens[depth]),
        )
        if depth < dense_levels:
            slots = edges + rows * coding.header_slots
            level = dataclasses.replace(level, slots=slots, widest_list=0, mask_rows=rows)
        levels.append(level)
    return Outline(
        vocab_size, num_ids=round(ids), num_items=items, dense_levels=dense_levels, levels=tuple(levels)
    )


def _chance_of_any(mean: float) -> float:
    """That a Poisson count is not zero."""
    return -math.expm1(-mean)


def _rows_of_each_width(prefixes: float, chance: float, vocab_size: int) -> np.ndarray:
    """How many of `prefixes` have at least 0, 1, 2, ... children, if each code is a child by `chance`."""
    if chance == 1:
        return np.full(vocab_size + 1, prefixes)
    # The binomial distribution, in logarithms: each term is the one before it times a ratio.
    widths = np.arange(1, vocab_size + 1)
    log_ratios = np.log((vocab_size - widths + 1) / widths) + math.log(chance) - math.log1p(-chance)
    log_childless = math.log(prefixes) + vocab_size * math.log1p(-chance)
    exactly = np.exp(log_childless + np.cumsum(np.append(0, log_ratios)))
    return np.cumsum(exactly[::-1])[::-1]
