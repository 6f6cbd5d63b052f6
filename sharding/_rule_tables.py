"""The devices' cache of rules: a table of filters and one of boosts, in which each rule has a numbered slot.

A table is sharded like the edges, and is made when its kind of rule is first used. Constraints that users hold
refer to it, so a slot is filled in a copy of the table.
"""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import WORD_BITS, format_size
from static_dist._rules import RuleCapacity, TrieValues
from static_dist._trie import NO_RULE, bitmap_words, boost_words
from static_dist.sharding._segment_shape import WORD_BYTES, SegmentShape
from static_dist.sharding._shards import Devices
from static_dist.sharding._trie_shape import TrieShape

# Without `rule_bytes`, a table is small enough to copy quickly, unless that leaves it too few slots.
_QUICK_BYTES = 16_000_000
_MOST_BYTES = 1_000_000_000
_FEWEST_FILTERS = 16
_FEWEST_BOOSTS = 8
_MOST_SLOTS_BY_DEFAULT = 256
_MOST_SLOTS = 4096
_FILTERS_SHARE = 1 / 16  # of `rule_bytes`

Place = tuple[int, int]  # the number of a trie, and of one of its segments of rows
Tables = dict[Place, jax.Array]
Division = dict[Place, tuple[range, ...]]  # the edges that each shard holds, by slot from the trie's first
RuleValues = tuple[TrieValues, ...]  # one for each of `Contents.tries`; none for a request with no such rule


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
        shard_words: Callable[[TrieValues, range], np.ndarray],
        capacity: int,
    ):
        self.capacity = capacity
        self._name = name
        self._devices = devices
        self._slot_words = slot_words
        self._shard_words = shard_words
        self._slots: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._tables: Tables | None = None
        self._lock = threading.Lock()

    def holding(self, rules: Sequence[RuleValues], division: Division) -> tuple[np.ndarray, Tables]:
        """int32 [B], each request's slot, and tables that have those slots filled."""
        keys = [(*division.values(), *(values.key for values in rule)) if rule else None for rule in rules]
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
            new = {}
            for key in [key for key in distinct if key not in slots]:
                slots[key] = len(slots) if len(slots) < self.capacity else slots.popitem(last=False)[1]
                new[slots[key]] = distinct[key]
            tables = self._empty(division) if self._tables is None else self._tables
            if new:
                tables = self._filled(tables, new, division)
            self._slots = slots
            self._tables = tables
        return np.array([NO_RULE if key is None else slots[key] for key in keys], np.int32), tables

    def _empty(self, division: Division) -> Tables:
        def zeros(place: Place) -> jax.Array:
            shape = (self.capacity * self._slot_words[place],)
            return self._devices.make(shape, len(division[place]), lambda shard: np.zeros(shape, np.uint32))

        tables = {place: zeros(place) for place in division}
        return self._filled(tables, {0: ()}, division)  # so that no later rule has to compile this

    def _filled(self, tables: Tables, rules: dict[int, RuleValues], division: Division) -> Tables:
        """A copy of `tables`, with `rules` in the slots that are their keys."""

        def fill(place: Place, part: jax.Array, shard: int) -> jax.Array:
            part = jnp.copy(part)
            for slot, rule in rules.items():
                words = np.zeros(self._slot_words[place], np.uint32)
                if place[0] < len(rule):  # there are no values for a trie of additions that is empty
                    own = self._shard_words(rule[place[0]], division[place][shard])
                    words[: len(own)] = own
                part = _write_in_place(part, words, np.int32(slot * len(words)))
            return part

        return {
            place: self._devices.map_shards(functools.partial(fill, place), tables[place]) for place in tables
        }


class RuleTables:
    """Both tables, within `rule_bytes` of each device. `shapes` are those of the tries."""

    def __init__(self, devices: Devices, shapes: Sequence[TrieShape], rule_bytes: int | None):
        segments = _row_segments(shapes).items()
        bits = {place: bitmap_words(segment.capacity, segment.coding) for place, segment in segments}
        floats = {place: boost_words(segment.capacity, segment.coding) for place, segment in segments}
        filters, boosts = _slot_counts(_slot_bytes(bits), _slot_bytes(floats), rule_bytes)
        row_levels = max(sum(kinds.has_rows for kinds in shape.level_kinds) for shape in shapes)
        self.capacity = RuleCapacity(filters, boosts, row_levels)
        self.filters = RuleTable("filters", devices, slot_words=bits, shard_words=_bits_of, capacity=filters)
        self.boosts = RuleTable("boosts", devices, slot_words=floats, shard_words=_floats_of, capacity=boosts)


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


def _bits_of(values: TrieValues, edges: range) -> np.ndarray:
    """The bits of `edges`, shifted to begin a word. A few that follow them may come along."""
    first, shift = divmod(edges.start, WORD_BITS)
    count = -(-len(edges) // WORD_BITS)
    own = values.edge_bits[first : first + count] >> shift
    if shift:
        following = values.edge_bits[first + 1 : first + count + 1]
        own[: len(following)] |= following << (WORD_BITS - shift)
    return own


def _floats_of(values: TrieValues, edges: range) -> np.ndarray:
    assert values.edge_boosts is not None
    return values.edge_boosts[edges.start : edges.stop].view(np.uint32)


@functools.partial(jax.jit, donate_argnums=0)
def _write_in_place(table: jax.Array, words: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(table, words, start, 0)
