"""A rule's value for each item of one trie: its boost, 0 if the rule has none, or -inf if it is not allowed."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional
from static_dist._index import _format
from static_dist._index._contents import Contents
from static_dist._index._format import SETS_REDUCTION
from static_dist._index._host_trie import Trie
from static_dist._index.changes._edits import EditedTrie
from static_dist._index.rules._formula import Formula
from static_dist._index.rules._rule import Rule
from static_dist._sql import TooSlowError

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

NOT_ALLOWED = np.float32(-np.inf)
MAX_BOOST = 1000  # added to this, a float32 score still tells log-probabilities apart that differ by 0.0001
_LISTED_SHARE = (
    1 / 128
)  # with fewer of the items than this, following their paths beats a pass over the edges

Candidates = range | np.ndarray  # positions, ascending


def as_values(allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, np.float32(0), NOT_ALLOWED)


def bits_at(packed: np.ndarray, places: np.ndarray) -> np.ndarray:
    return packed.view(np.uint8)[places >> 3] >> (places & 7) & 1 == 1


@dataclasses.dataclass(frozen=True, eq=False)
class ListedItems:
    """For a rule that allows few items."""

    positions: np.ndarray  # ascending
    values: np.ndarray  # float32

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.values.nbytes

    def at(self, positions: np.ndarray) -> np.ndarray:
        if len(self.positions) == 0:
            return np.full(len(positions), NOT_ALLOWED)
        places = np.minimum(self.positions.searchsorted(positions), len(self.positions) - 1)
        return np.where(self.positions[places] == positions, self.values[places], NOT_ALLOWED)


@dataclasses.dataclass(frozen=True, eq=False)
class AllItems:
    """For a rule that allows many."""

    bits: np.ndarray  # uint64 words with a bit for each position, the first lowest, and then a word of zeros
    boosts: np.ndarray | None  # float32 [items]

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes + (0 if self.boosts is None else self.boosts.nbytes)

    def at(self, positions: np.ndarray) -> np.ndarray:
        return as_values(bits_at(self.bits, positions)) if self.boosts is None else self.boosts[positions]


ItemValues = ListedItems | AllItems


def item_values(contents: Contents, trie_number: int, rule: Rule) -> ItemValues:
    """Only the items that `allow` and `prefix` leave are read."""
    edited = contents.tries[trie_number]
    candidates = _candidates(edited.trie, rule)
    allowed = _in_subsets(edited, candidates, rule.subset_bits)
    if rule.where:
        table = _field_table(contents, trie_number, rule.where, candidates)
        allowed &= _for_allowed(rule.where.conditions, table, allowed)
    boosts = None
    if rule.boost:
        table = _field_table(contents, trie_number, rule.boost, candidates)
        numbers = _for_allowed(rule.boost.numbers, table, allowed)
        boosts = _checked_boosts(np.where(allowed, numbers, -np.inf), edited.trie, candidates)
        allowed = boosts > NOT_ALLOWED

    count = edited.trie.outline.num_items
    if isinstance(candidates, range) and np.count_nonzero(allowed) >= _LISTED_SHARE * count:
        if len(candidates) < count:
            around = (candidates.start, count - candidates.stop)
            allowed = np.pad(allowed, around)
            boosts = None if boosts is None else np.pad(boosts, around, constant_values=NOT_ALLOWED)
        packed = np.packbits(allowed, bitorder="little")
        return AllItems(np.pad(packed, (0, -len(packed) % 8 + 8)).view(np.uint64), boosts)
    places = np.flatnonzero(allowed)
    positions = places + candidates.start if isinstance(candidates, range) else candidates[places]
    return ListedItems(positions, np.zeros(len(places), np.float32) if boosts is None else boosts[places])


def _candidates(trie: Trie, rule: Rule) -> Candidates:
    under_prefix = _under_prefix(trie, rule.prefix)
    if rule.allow is None:
        return under_prefix
    positions = np.unique(trie.positions(rule.allow)[1])
    return positions[(positions >= under_prefix.start) & (positions < under_prefix.stop)]


def _under_prefix(trie: Trie, prefix: tuple[int, ...]) -> range:
    """Items lie in ID order, so these are consecutive."""
    found = range(trie.outline.num_items)
    node = trie._at_root(np.zeros(1, np.int64))
    for level, code in enumerate(prefix):
        ranks, is_there = trie._find_tokens(node.rows, level, np.array([code]))
        if not is_there[0]:
            return range(0)
        taken = trie._take(node, level, ranks)
        found = range(int(trie.first_positions(taken.slots)[0]), int(taken.ends[0]))
        if not _format.is_row(taken.links)[0]:
            [only_id] = trie.ids(np.array([found.start])).tolist()
            return found if tuple(only_id[: len(prefix)]) == prefix else range(0)
        node = taken.children()
    return found


def _in_subsets(edited: EditedTrie, candidates: Candidates, subset_bits: tuple[int, ...]) -> np.ndarray:
    """bool [candidates]: those that are in all these subsets, and have not been removed."""
    wanted = sum(1 << bit for bit in (0, *subset_bits))
    if not isinstance(candidates, range):
        return edited.item_sets(candidates) & wanted == wanted
    if subset_bits:
        built = edited.trie.arrays[SETS_REDUCTION.item_array][candidates.start : candidates.stop]
        inside = built & wanted == wanted
    else:
        inside = np.ones(len(candidates), bool)
    edits = slice(*edited.items.keys.searchsorted([candidates.start, candidates.stop]))
    inside[edited.items.keys[edits] - candidates.start] = edited.items.words[edits] & wanted == wanted
    return inside


def _field_table(
    contents: Contents, trie_number: int, formula: Formula, candidates: Candidates
) -> "pyarrow.Table":
    arrow = optional("pyarrow", "tables")
    if not formula.fields:  # a table needs a column to have rows
        return arrow.table({"unused": np.zeros(len(candidates), np.uint8)})
    if isinstance(candidates, range):
        return contents.field_table(trie_number, formula.fields).slice(candidates.start, len(candidates))
    return arrow.table({name: contents._field(trie_number, name).take(candidates) for name in formula.fields})


def _for_allowed(
    evaluate: Callable[["pyarrow.Table"], np.ndarray], table: "pyarrow.Table", allowed: np.ndarray
) -> np.ndarray:
    """The result for each row. A row that is not allowed may get any, and cannot make the expression fail."""
    try:
        return evaluate(table)  # quicker than picking the rows out
    except ValueError as error:
        if isinstance(error, TooSlowError) or allowed.all():
            raise
    picked = evaluate(table.filter(allowed))
    results = np.zeros(len(table), picked.dtype)
    results[allowed] = picked
    return results


def _checked_boosts(numbers: np.ndarray, trie: Trie, candidates: Candidates) -> np.ndarray:
    wrong = (np.abs(numbers) > MAX_BOOST) & (numbers != -np.inf)
    if wrong.any():
        place = int(wrong.argmax())
        [item_id] = trie.item_ids(np.array([candidates[place]])).tolist()
        raise ValueError(
            f"boost is {numbers[place]:g} for the item {item_id!r:.60}; it must be from -{MAX_BOOST} to {MAX_BOOST}, "
            f"or float32 would lose the model's order. To put items first, write if(condition, {MAX_BOOST}, 0); "
            "to rule them out, if(condition, '-inf'::DOUBLE, 0); and scale a large field, as in ln(1 + field)"
        )
    return numbers.astype(np.float32)
