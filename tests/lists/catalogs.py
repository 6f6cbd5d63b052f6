"""Small catalogs with every awkward case, and the lists that they allow, by brute force."""

import dataclasses

import numpy as np

import static_dist as sd
from tests import reference
from tests.support import place

CODES = 5
END = 4


@dataclasses.dataclass(frozen=True)
class Row:
    item: str
    codes: tuple
    price: int
    is_new: bool


def random_rows(rng, names, *, varying, several_ids):
    """IDs are few, so items share them, and one is often the start of another."""
    names = [name for name in names for _ in range(rng.choice([1, 1, 2, 3]) if several_ids else 1)]
    sizes = rng.integers(1, 4, len(names)) if varying else [3] * len(names)
    return [
        Row(name, tuple(rng.integers(0, 3, size).tolist()), int(rng.integers(10)), bool(rng.random() < 0.7))
        for name, size in zip(names, sizes, strict=True)
    ]


def columns(rows):
    return {
        "item_ids": [row.item for row in rows],
        "subsets": {"new": [row.is_new for row in rows]},
        "fields": {"price": [row.price for row in rows]},
    }


def changing(seed, shape, *, varying, several_ids, **placing):
    """Yields a placed index and its rows, again and again, with more pending changes each time."""
    rng = np.random.default_rng(seed)
    kinds = {"varying": varying, "several_ids": several_ids}
    rows = random_rows(rng, [f"i{number}" for number in range(14)], **kinds)
    sizes = {"end_token": END, "max_length": 3} if varying else {}
    index = sd.build_index([list(row.codes) for row in rows], CODES, **columns(rows), **sizes)
    placed = place(index, shape, spare=64, **placing)
    for turn in range(8):
        yield placed, rows
        gone, moved = rng.choice(sorted({row.item for row in rows}), 2, replace=False).tolist()
        added = random_rows(rng, [moved, f"a{turn}"], **kinds)
        placed = placed.update(remove=[gone], add=[list(row.codes) for row in added], **columns(added))
        rows = [row for row in rows if row.item not in (gone, moved)] + added


def random_rules(rng, rows, batch):
    """For `restrict`, and the rows that each request allows. The first has few."""
    names = sorted({row.item for row in rows})
    most = rng.integers(3, 14, batch).tolist()
    rules = {
        "where": ["price < $most"] * batch,
        "values": [{"most": each} for each in most],
        "subsets": [[None, "new"][rng.integers(2)] for _ in most],
        "exclude": [rng.choice(names, rng.integers(4)).tolist() for _ in most],
        "allow": [rng.choice(names, rng.integers(6)).tolist(), *[None] * (batch - 1)],
    }
    allowed = [
        [
            row
            for row in rows
            if row.price < most[at]
            and (row.is_new or not rules["subsets"][at])
            and row.item not in rules["exclude"][at]
            and (rules["allow"][at] is None or row.item in rules["allow"][at])
        ]
        for at in range(batch)
    ]
    return rules, allowed


def all_lists(rows, count):
    """Each as [(codes, items)]. It is shorter than `count` only if no item is left."""
    if not rows or not count:
        return [[]]
    lists = []
    for codes in {row.codes for row in rows}:
        items = {row.item for row in rows if row.codes == codes}
        rest = all_lists([row for row in rows if row.item not in items], count - 1)
        lists += [[(codes, items), *each] for each in rest]
    return lists


def spelled_lists(rows, count, *, varying, separator=(), token=lambda level, code: code):
    """From every output's tokens to its list."""

    def spelled(entries):
        tokens = []
        for number, (codes, _) in enumerate(entries, 1):
            is_last = number == len(entries)
            ending = (END,) if varying and (is_last or not separator) else ()
            tokens += [token(level, code) for level, code in enumerate(codes + ending)]
            tokens += [] if is_last else separator
        return tuple(tokens)

    return {spelled(entries): entries for entries in all_lists(rows, count) if entries}


def beam_search(outputs, logits_after, width, padding):
    """[(tokens, score)] among `outputs`. A finished beam keeps its score, and is padded for the sake of ties."""
    following = reference.children(outputs)
    beams = [((), 0.0)] if outputs else []
    while any(prefix not in outputs for prefix, _ in beams):
        grown = [beam for beam in beams if beam[0] in outputs]
        for prefix, score in beams:
            steps = reference.log_softmax(logits_after(prefix))
            grown += [((*prefix, token), score + steps[token]) for token in following[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1], (*beam[0], padding)))[:width]
    return beams
