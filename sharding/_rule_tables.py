"""The devices' cache of rules: a table of filters and one of boosts, in which each rule has a numbered slot.

A table is sharded like the edges, and is made when its kind of rule is first used. Constraints that users hold
refer to it, so a slot is filled in a copy of the table. A rule keeps its slot through updates of the index, and only
the words that an update has changed are sent.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import WORD_BITS, format_size
from static_dist._rules import RuleCapacity, TrieValues
from static_dist._trie import NO_RULE, bitmap_words, boost_words
from static_dist.sharding._segment_shape import WORD_BYTES, SegmentShape
from static_dist.sharding._shards import Devices, plus
from static_dist.sharding._trie_shape import TrieShape

# Without `rule_bytes`, a table is small enough to copy quickly, unless that leaves it too few slots.
_QUICK_BYTES = 16_000_000
_MOST_BYTES = 1_000_000_000
_FEWEST_FILTERS = 16
_FEWEST_BOOSTS = 8
_MOST_SLOTS_BY_DEFAULT = 256
_MOST_SLOTS = 4096
_MOST_PATCHED = 1 / 64  # of a slot's words; more are quicker to send whole
_FILTERS_SHARE = 1 / 16  # of `rule_bytes`

Place = tuple[int, int]  # the number of a trie, and of one of its segments of rows
Tables = dict[Place, jax.Array]
Division = dict[Place, tuple[range, ...]]  # the edges that each shard holds, by slot from the trie's first
RuleValues = tuple[TrieValues, ...]  # one for each of `Contents.tries`; none for a request with no such rule


class _Filling(NamedTuple):
    """What one slot holds, in one place."""

    key: Hashable  # that of the values
    edges: tuple[range, ...]
    source: weakref.ref[np.ndarray]  # the host's array, for as long as its cache keeps that


class RuleTable:
    """The slots of one kind of rule. The one that was used longest ago makes way for a new one.

    A slot's number follows from the order of the calls alone, so all the processes of a job agree on it.
    """

    def __init__(
        self,
        name: str,
        devices: Devices,
        *,
        slot_words: dict[Place, int],
        array_of: Callable[[TrieValues], np.ndarray],
        shard_words: Callable[[np.ndarray, range], np.ndarray],
        capacity: int,
    ):
        self.capacity = capacity
        self._name = name
        self._devices = devices
        self._slot_words = slot_words
        self._array_of = array_of
        self._shard_words = shard_words
        self._slots: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._tables: Tables | None = None
        self._fillings: dict[tuple[Place, int], _Filling] = {}  # by place and slot
        self._lock = threading.Lock()

    def holding(self, rules: Sequence[RuleValues], division: Division) -> tuple[np.ndarray, Tables]:
        """int32 [B], each request's slot, and tables that have those slots filled."""
        keys = [tuple(values.name for values in rule) if rule else None for rule in rules]
        distinct = {key: rule for key, rule in zip(keys, rules, strict=True) if rule}
        if max(len(distinct), 1) > self.capacity:
            raise ValueError(
                f"the batch has {len(distinct)} different {self._name}, and the devices have room for {self.capacity}, "
                f"at {format_size(_slot_bytes(self._slot_words))} each; "
                "use a smaller batch, or place the index with more rule_bytes"
            )
        with self._lock, jax.ensure_compile_time_eval():  # the tables outlive any trace that calls this
            # Nothing is kept until all is filled, so an interruption leaves the cache as it was.
            slots = self._slots.copy()
            for key in distinct:
                if key in slots:
                    slots.move_to_end(key)
            for key in [key for key in distinct if key not in slots]:
                slots[key] = len(slots) if len(slots) < self.capacity else slots.popitem(last=False)[1]
            tables = self._empty(division) if self._tables is None else dict(self._tables)
            fillings = {}
            for place, edges in division.items():
                # A trie of additions that is empty has no values, and no beam ever reads its words.
                wanted = {
                    slots[key]: rule[place[0]] for key, rule in distinct.items() if place[0] < len(rule)
                }
                if new := {
                    slot: values
                    for slot, values in wanted.items()
                    if not self._holds(place, slot, values, edges)
                }:
                    fill = functools.partial(self._filled, place, new, edges)
                    tables[place] = self._devices.map_shards(fill, tables[place])
                for slot, values in wanted.items():
                    fillings[place, slot] = _Filling(values.key, edges, weakref.ref(self._array_of(values)))
            self._slots = slots
            self._tables = tables
            self._fillings |= fillings
        return np.array([NO_RULE if key is None else slots[key] for key in keys], np.int32), tables

    def _empty(self, division: Division) -> Tables:
        def zeros(place: Place) -> jax.Array:
            words = np.zeros(self._slot_words[place], np.uint32)
            shape = (self.capacity * len(words),)
            table = self._devices.make(shape, len(division[place]), lambda shard: np.zeros(shape, np.uint32))
            # Both ways of filling run once, so that no later rule has to compile them.
            return self._devices.map_shards(
                lambda part, _: _write_in_place(plus(part, words[:0], words[:0]), words, np.int32(0)), table
            )

        return {place: zeros(place) for place in division}

    def _holds(self, place: Place, slot: int, values: TrieValues, edges: tuple[range, ...]) -> bool:
        held = self._fillings.get((place, slot))
        return (
            held is not None
            and held.edges == edges
            and (held.key == values.key or held.source() is self._array_of(values))
        )

    def _filled(
        self,
        place: Place,
        rules: dict[int, TrieValues],
        edges: tuple[range, ...],
        part: jax.Array,
        shard: int,
    ) -> jax.Array:
        """One shard's `part` of a table, or a copy of it, with `rules` in the slots that are their keys."""
        size = self._slot_words[place]
        whole = {}
        places = []
        amounts = []
        for slot, values in rules.items():
            words = self._shard_words(self._array_of(values), edges[shard])
            held = self._fillings.get((place, slot))
            if held and held.edges == edges and (source := held.source()) is not None:
                before = self._shard_words(source, edges[shard])
                if np.count_nonzero(differ := words != before) <= _MOST_PATCHED * size:
                    changed = np.flatnonzero(differ)
                    places.append(slot * size + changed)
                    amounts.append(words[changed] - before[changed])
                    continue
            whole[slot] = np.pad(words, (0, size - len(words)))
        if any(map(len, places)):
            part = plus(part, np.concatenate(places), np.concatenate(amounts))
        elif whole:
            part = jnp.copy(part)
        for slot, words in whole.items():
            part = _write_in_place(part, words, np.int32(slot * size))
        return part


class RuleTables:
    """Both tables, within `rule_bytes` of each device. `shapes` are those of the tries."""

    def __init__(self, devices: Devices, shapes: Sequence[TrieShape], rule_bytes: int | None):
        segments = _row_segments(shapes).items()
        bits = {place: bitmap_words(segment.capacity, segment.coding) for place, segment in segments}
        floats = {place: boost_words(segment.capacity, segment.coding) for place, segment in segments}
        filters, boosts = _slot_counts(_slot_bytes(bits), _slot_bytes(floats), rule_bytes)
        row_levels = max(sum(kinds.has_rows for kinds in shape.level_kinds) for shape in shapes)
        self.capacity = RuleCapacity(filters, boosts, row_levels)
        self.filters = RuleTable(
            "filters",
            devices,
            slot_words=bits,
            array_of=lambda values: values.edge_bits,
            shard_words=_bits_of,
            capacity=filters,
        )
        self.boosts = RuleTable(
            "boosts",
            devices,
            slot_words=floats,
            array_of=_edge_boosts,
            shard_words=_floats_of,
            capacity=boosts,
        )


def divided(shapes: Sequence[TrieShape]) -> Division:
    def edges(segment: SegmentShape) -> tuple[range, ...]:
        held = map(segment.held_slots, range(segment.shards))
        return tuple(range(segment.start + own.start, segment.start + own.stop) for own in held)

    return {place: edges(segment) for place, segment in _row_segments(shapes).items()}


def _slot_counts(filter_bytes: int, boost_bytes: int, rule_bytes: int | None) -> tuple[int, int]:
    if rule_bytes is None:
        filters = _default_slots(filter_bytes, _FEWEST_FILTERS)
        boosts = _default_slots(boost_bytes, _FEWEST_BOOSTS)
    else:
        # A boost needs a filter beside it. If there is no room for the two, filters get it all.
        kept = max(filter_bytes, int(rule_bytes * _FILTERS_SHARE))
        boosts = min(_MOST_SLOTS, max(0, rule_bytes - kept) // boost_bytes)
        filters = min(_MOST_SLOTS, (rule_bytes - boosts * boost_bytes) // filter_bytes)
        boosts = min(boosts, filters)
    most_bytes = WORD_BYTES * np.iinfo(np.int32).max  # a device numbers a table's words with int32
    return min(filters, most_bytes // filter_bytes), min(boosts, most_bytes // boost_bytes)


def _default_slots(slot_bytes: int, fewest: int) -> int:
    wanted = min(_MOST_SLOTS_BY_DEFAULT, max(fewest, _QUICK_BYTES // slot_bytes))
    return max(1, min(wanted, _MOST_BYTES // slot_bytes))


def _row_segments(shapes: Sequence[TrieShape]) -> dict[Place, SegmentShape]:
    return {
        (trie, number): segment
        for trie, shape in enumerate(shapes)
        for number, segment in enumerate(shape.segments)
        if not segment.is_pool
    }


def _slot_bytes(slot_words: dict[Place, int]) -> int:
    return WORD_BYTES * max(1, sum(slot_words.values()))


def _bits_of(bits: np.ndarray, edges: range) -> np.ndarray:
    """The bits of `edges`, shifted to begin a word. A few that follow them may come along."""
    first, shift = divmod(edges.start, WORD_BITS)
    count = -(-len(edges) // WORD_BITS)
    own = bits[first : first + count] >> shift
    if shift:
        following = bits[first + 1 : first + count + 1]
        own[: len(following)] |= following << (WORD_BITS - shift)
    return own


def _edge_boosts(values: TrieValues) -> np.ndarray:
    assert values.edge_boosts is not None
    return values.edge_boosts


def _floats_of(boosts: np.ndarray, edges: range) -> np.ndarray:
    return boosts[edges.start : edges.stop].view(np.uint32)


@functools.partial(jax.jit, donate_argnums=0)
def _write_in_place(table: jax.Array, words: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(table, words, start, 0)
