"""What a rule gives the items and the edges of one trie.

An item's value is its boost, 0 if the rule has none, or -inf if it is not allowed. An edge's is the largest below
it, and its items are a range of positions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from static_dist import _sql
from static_dist._base import WORD_BITS, DamagedIndexError, optional, spans
from static_dist._index import FIRST, LINKS, SETS_REDUCTION, Contents, EditedTrie, Trie, is_row
from static_dist._rules._rule import Rule
from static_dist._rules._shares import FEWEST_SHARED, has_peers, shared_pass

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

NOT_ALLOWED = np.float32(-np.inf)
MAX_BOOST = 1000  # added to this, a float32 score still tells log-probabilities apart that differ by 0.0001
BASE_SECONDS = 5.0  # an expression's time limit, with the next for each item
SECONDS_AN_ITEM = 1e-6
_LISTED_SHARE = 1 / 128  # with fewer of the items, following their paths beats a pass over the edges
_BLOCK = 2**16  # slots at a time, so that the steps between stay in the CPU's cache
_WINDOW_ITEMS = 25  # that four bytes always hold, wherever in the first of them the items begin

Candidates = range | np.ndarray  # positions, ascending
Edits = dict[
    tuple[str, str], np.ndarray | None
]  # the layers of changes under a result, with their keys if few


class Versioned(NamedTuple):
    """The key of a result. One with the same name and another version can be patched into it."""

    name: Hashable
    version: Hashable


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

    @classmethod
    def of(cls, allowed: np.ndarray, boosts: np.ndarray | None) -> "AllItems":
        packed = np.packbits(allowed, bitorder="little")
        return cls(np.pad(packed, (0, -len(packed) % 8 + 8)).view(np.uint64), boosts)

    @property
    def nbytes(self) -> int:
        return self.bits.nbytes + (0 if self.boosts is None else self.boosts.nbytes)

    def at(self, positions: np.ndarray) -> np.ndarray:
        return as_values(bits_at(self.bits, positions)) if self.boosts is None else self.boosts[positions]


ItemValues = ListedItems | AllItems


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """What a boost, or one of a condition's parts, gives every item of a trie, removed or not. Rules share it."""

    items: AllItems | None  # None if it fails for some item, which a rule may yet leave out
    edits: Edits = dataclasses.field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.items.nbytes if self.items else 0

    @classmethod
    def of(cls, contents: Contents, trie_number: int, expression: _sql.Expression, edits: Edits) -> "Part":
        values = part_values(
            contents, trie_number, expression, range(contents.tries[trie_number].trie.outline.num_items)
        )
        if values is None:
            return cls(None)
        return cls(
            AllItems.of(values, None) if values.dtype == bool else AllItems.of(values > NOT_ALLOWED, values),
            edits,
        )


def part_values(
    contents: Contents, trie_number: int, expression: _sql.Expression, candidates: Candidates
) -> np.ndarray | None:
    """A condition's verdicts, or a boost's float32. None if it fails for one of them."""
    try:
        results = _for_allowed(contents, trie_number, expression, candidates, allowed=np.ones(1, bool))
        return (
            results
            if results.dtype == bool
            else _checked_boosts(results, contents.tries[trie_number].trie, candidates)
        )
    except (_sql.TooSlowError, DamagedIndexError):
        raise
    except ValueError:
        return None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrieValues:
    """What one rule gives the items and the edges of one trie."""

    key: Hashable  # equal only if the values are. The devices keep recent values under their keys
    items: ItemValues
    edge_bits: np.ndarray  # uint32 words with a bit for each slot: whether an allowed item lies below
    edge_boosts: np.ndarray | None  # float32 [slots]: the largest boost of those items, or -inf
    edits: Edits = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> Hashable:
        """What stays of `key` through updates."""
        return self.key.name if isinstance(self.key, Versioned) else self.key

    @property
    def nbytes(self) -> int:
        boost_bytes = 0 if self.edge_boosts is None else self.edge_boosts.nbytes
        return self.items.nbytes + self.edge_bits.nbytes + boost_bytes

    def at_edges(self, slots: np.ndarray) -> np.ndarray:
        if self.edge_boosts is None:
            return as_values(bits_at(self.edge_bits, slots))
        return self.edge_boosts[slots]


def item_values(
    contents: Contents,
    trie_number: int,
    rule: Rule,
    positions: np.ndarray | None = None,
    part: Callable[[_sql.Expression], Part] = lambda expression: Part(None),
) -> ItemValues:
    """Only the items that `allow`, `prefix` and ascending `positions` leave are read. If those are all, by `part`."""
    edited = contents.tries[trie_number]
    count = edited.trie.outline.num_items
    candidates = _candidates(edited.trie, rule, positions)
    is_whole = isinstance(candidates, range) and len(candidates) == count
    allowed = in_subsets(edited, candidates, rule.subset_bits)
    if rule.where:
        parts: list[AllItems | None] = [None]
        if is_whole:
            with _sql.connection("where", seconds_for(count)):  # one time limit for all the parts
                parts = [part(each).items for each in rule.where.parts]
        if None in parts:
            allowed &= _for_allowed(contents, trie_number, rule.where, candidates, allowed)
        else:
            bits = functools.reduce(np.bitwise_and, (each.bits for each in parts if each))
            allowed &= np.unpackbits(bits.view(np.uint8), count=count, bitorder="little").view(bool)
    boosts = None
    if rule.boost:
        if is_whole and (known := part(rule.boost).items) and known.boosts is not None:
            boosts = known.boosts if allowed.all() else np.where(allowed, known.boosts, NOT_ALLOWED)
        else:
            numbers = _for_allowed(contents, trie_number, rule.boost, candidates, allowed)
            boosts = _checked_boosts(np.where(allowed, numbers, -np.inf), edited.trie, candidates)
        allowed = boosts > NOT_ALLOWED

    if isinstance(candidates, range) and np.count_nonzero(allowed) >= _LISTED_SHARE * count:
        if len(candidates) < count:
            around = (candidates.start, count - candidates.stop)
            allowed = np.pad(allowed, around)
            boosts = None if boosts is None else np.pad(boosts, around, constant_values=NOT_ALLOWED)
        return AllItems.of(allowed, boosts)
    places = np.flatnonzero(allowed)
    positions = places + candidates.start if isinstance(candidates, range) else candidates[places]
    return ListedItems(positions, np.zeros(len(places), np.float32) if boosts is None else boosts[places])


def seconds_for(items: int) -> float:
    return BASE_SECONDS + SECONDS_AN_ITEM * items


def _candidates(trie: Trie, rule: Rule, positions: np.ndarray | None) -> Candidates:
    under_prefix = trie.under_prefix(rule.prefix)
    if rule.allow is not None:
        named = np.unique(trie.positions(rule.allow)[1])
        positions = named if positions is None else np.intersect1d(named, positions, assume_unique=True)
    if positions is None:
        return under_prefix
    return positions[(positions >= under_prefix.start) & (positions < under_prefix.stop)]


def in_subsets(edited: EditedTrie, candidates: Candidates, subset_bits: tuple[int, ...]) -> np.ndarray:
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


def field_table(
    contents: Contents, trie_number: int, names: Sequence[str], candidates: Candidates
) -> "pyarrow.Table":
    arrow = optional("pyarrow", "tables")
    columns = {name: contents.field(trie_number, name) for name in names}
    if not columns:  # a table needs a column to have rows
        return arrow.table({"unused": np.zeros(len(candidates), np.uint8)})
    if isinstance(candidates, range):
        whole = arrow.table({name: column.whole for name, column in columns.items()})
        return whole.slice(candidates.start, len(candidates))
    return arrow.table({name: column.take(candidates) for name, column in columns.items()})


def _for_allowed(
    contents: Contents,
    trie_number: int,
    expression: _sql.Expression,
    candidates: Candidates,
    allowed: np.ndarray,
) -> np.ndarray:
    """The result for each candidate. One that is not allowed may get any, and cannot make the expression fail."""
    table = field_table(contents, trie_number, expression.columns, candidates)
    seconds = seconds_for(len(table))
    query = expression.query(table, seconds)
    try:
        if isinstance(candidates, range) and len(candidates) >= FEWEST_SHARED and has_peers():
            versions = [contents.field_version(trie_number, name) for name in expression.columns]
            name = repr((expression.argument, expression.key, versions, candidates))
            with _sql.connection(expression.argument, seconds):  # one limit for all the shares
                return shared_pass(name, len(table), lambda share: query.run(table[share], seconds), seconds)
        return query.run(table, seconds)  # quicker than picking the rows out
    except ValueError as error:
        if isinstance(error, _sql.TooSlowError) or allowed.all():
            raise
    picked = query.run(table.filter(allowed), seconds)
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


def listed_to_edges(trie: Trie, items: ListedItems, boosted: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The edges' bits and boosts, as `EdgeRanges` gives them, from the paths of a few items."""
    count = trie.outline.slots(range(trie.outline.length))
    words = np.zeros(-(-count // WORD_BITS), np.uint32)
    boosts = np.full(count, NOT_ALLOWED) if boosted else None
    for taken in trie.paths(items.positions):
        word, bit = np.divmod(taken.slots, WORD_BITS)
        np.bitwise_or.at(words, word, np.uint32(1) << bit.astype(np.uint32))
        if boosts is not None:
            np.maximum.at(boosts, taken.slots, items.values[taken.queries])
    return words, boosts


@dataclasses.dataclass(frozen=True, eq=False)
class EdgeRanges:
    """Which items lie below each edge of a trie, in the form that makes a filter quick.

    Nearly all edges have few items. For those, one read of four bytes of the packed item bits, under a mask, says
    whether any is allowed. For the wide ones, it is the difference of two counts of set bits.
    """

    trie: Trie
    masks: np.ndarray  # uint32 [slots]: the edge's items, from the byte of its first; 0 if wide, or a header
    wide_slots: np.ndarray  # ascending
    wide_bounds: np.ndarray  # [wide, 2]: the position of the first item, and that after the last

    @classmethod
    def of(cls, trie: Trie) -> "EdgeRanges":
        masks = np.zeros(trie.outline.slots(range(trie.outline.length)), np.uint32)
        wide_slots = []
        wide_bounds = []
        for start, begins, ends in _item_ranges(trie):
            sizes = ends - begins
            wide = np.flatnonzero(sizes > _WINDOW_ITEMS)
            sizes[wide] = 0
            masks[start : start + len(sizes)] = ((1 << sizes) - 1) << (begins & 7)
            wide_slots.append(start + wide)
            wide_bounds.append(np.stack([begins[wide], ends[wide]], 1))
        return cls(trie, masks, np.concatenate(wide_slots), np.concatenate(wide_bounds))

    def bits(self, items: AllItems) -> np.ndarray:
        """uint32 words with a bit for each slot: whether an allowed item lies below it."""
        windows = np.ndarray(items.bits.nbytes - 3, np.uint32, items.bits.data, strides=(1,)).copy()
        is_open = np.zeros(-(-len(self.masks) // WORD_BITS) * WORD_BITS, bool)
        for block, first in self._blocks():
            below = windows.take(first >> 3, mode="wrap")  # the quickest mode; no index is out of range
            below &= self.masks[block]
            np.not_equal(below, 0, out=is_open[block])
        before = _count_before(items.bits, self.wide_bounds)
        is_open[self.wide_slots] = before[:, 1] > before[:, 0]
        return np.packbits(is_open, bitorder="little").view(np.uint32)

    def boosts(self, item_boosts: np.ndarray) -> np.ndarray:
        """float32 [slots]: the largest below each."""
        boosts = np.empty(len(self.masks), np.float32)
        for block, first in self._blocks():
            largest = item_boosts.take(first)
            sizes = np.bitwise_count(self.masks[block])
            longer = np.flatnonzero(sizes > 1)
            for offset in range(1, _WINDOW_ITEMS):
                longer = longer[sizes[longer] > offset]
                largest[longer] = np.maximum(largest[longer], item_boosts[first[longer] + offset])
            boosts[block] = largest
        # `reduceat` takes the gaps between the ranges too, and cannot take the array's end as a bound.
        begins, ends = self.wide_bounds.T
        all_but_last = np.maximum.reduceat(item_boosts, np.stack([begins, ends - 1], 1).ravel())[::2]
        boosts[self.wide_slots] = np.maximum(all_but_last, item_boosts[ends - 1])
        return boosts

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Some slots, and the position of the first item below each."""
        origin = self.trie.outline.origin
        first = self.trie.edge_range(FIRST, 0, len(self.masks))
        for start in range(0, len(first), _BLOCK):
            block = slice(start, min(len(first), start + _BLOCK))
            yield block, first[block] - origin if origin else first[block]


def _count_before(words: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How many bits of the uint64 `words` are set before each of `places`."""
    counts = np.bitwise_count(words)
    before_word = np.cumsum(counts, dtype=np.int64) - counts
    lower_bits = (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
    return before_word[places >> 6] + np.bitwise_count(words[places >> 6] & lower_bits)


def _item_ranges(trie: Trie) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each block of slots: the first, and where each one's items begin and end. A header has none.

    An edge's items end where the next edge's begin, but those of a row's last edge end with its parent's.
    """
    outline = trie.outline
    rows = np.array([outline.root], np.uint64)
    row_ends = np.array([outline.num_items])
    start = 0
    for level, sizes in enumerate(outline.levels):
        if sizes.slots == 0:
            return
        first_edges, after_edges = trie.edge_bounds(rows, level)
        header = outline.coding.header_slots if level < outline.dense_levels else 0
        row_starts = first_edges - header
        rows_below = []
        ends_below = []
        # Blocks hold whole rows.
        cuts = np.flatnonzero(np.diff(row_starts // _BLOCK)) + 1
        for first_row, after_row in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            own = slice(first_row, after_row)
            stop = int(after_edges[after_row - 1])
            begins = trie.edge_range(FIRST, start, stop).astype(np.int64) - outline.origin
            ends = np.roll(begins, -1)
            ends[after_edges[own] - 1 - start] = row_ends[own]
            leads_to_row = is_row(trie.edge_range(LINKS, start, stop))
            leads_to_row[spans(row_starts[own], first_edges[own]) - start] = False
            rows_below.append(trie.edge_range(LINKS, start, stop)[leads_to_row])
            ends_below.append(ends[leads_to_row])
            yield start, begins, ends
            start = stop
        rows = np.concatenate(rows_below)
        row_ends = np.concatenate(ends_below)
