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
from static_dist._trie import NO_RULE, RuleCapacity, RuleValues, bitmap_words, boost_words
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

Tables = dict[tuple[int, int], jax.Array]  # by the number of a trie, and of one of its segments of rows


class RuleTable:
    """The slots of one kind of rule. The one that was used longest ago makes way for a new one.

    A slot's number follows from the order of the calls alone, so all the processes of a job agree on it.
    """

    def __init__(
        self,
        name: str,
        devices: Devices,
        *,
        slot_words: Callable[[SegmentShape], int],
        shard_words: Callable[[np.ndarray, range], np.ndarray],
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

    def holding(
        self, rules: Sequence[RuleValues | None], shapes: Sequence[TrieShape]
    ) -> tuple[np.ndarray, Tables]:
        """int32 [B], each request's slot, and tables that have those slots filled. `shapes` are the tries'."""
        division = tuple(segment.slots for segment in _row_segments(shapes).values())
        keys = [None if rule is None else (division, *(values.key for values in rule)) for rule in rules]
        distinct = {key: rule for key, rule in zip(keys, rules, strict=True) if rule is not None}
        self._check_room(len(distinct), shapes)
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
            tables = self._empty(shapes) if self._tables is None else self._tables
            if new:
                tables = self._filled(tables, new, shapes)
            self._slots = slots
            self._tables = tables
        return np.array([NO_RULE if key is None else slots[key] for key in keys], np.int32), tables

    def _check_room(self, count: int, shapes: Sequence[TrieShape]) -> None:
        if max(count, 1) > self.capacity:
            size = format_size(_slot_bytes(self._slot_words, shapes))
            raise ValueError(
                f"the batch has {count} different {self._name}, and the devices have room for {self.capacity}, "
                f"at {size} each; use a smaller batch, or place the index with more rule_bytes"
            )

    def _empty(self, shapes: Sequence[TrieShape]) -> Tables:
        def zeros(segment: SegmentShape) -> jax.Array:
            shape = (self.capacity * self._slot_words(segment),)
            return self._devices.make(shape, segment.shards, lambda shard: np.zeros(shape, np.uint32))

        tables = {place: zeros(segment) for place, segment in _row_segments(shapes).items()}
        return self._filled(tables, {0: ()}, shapes)  # so that no later rule has to compile this

    def _filled(self, tables: Tables, rules: dict[int, RuleValues], shapes: Sequence[TrieShape]) -> Tables:
        """A copy of `tables`, with `rules` in the slots that are their keys."""

        def fill(trie: int, segment: SegmentShape, part: jax.Array, shard: int) -> jax.Array:
            held = segment.held_slots(shard)
            edges = range(segment.start + held.start, segment.start + held.stop)
            part = jnp.copy(part)
            for slot, rule in rules.items():
                words = np.zeros(self._slot_words(segment), np.uint32)
                if trie < len(rule):  # there are no values for a trie of additions that is empty
                    own = self._shard_words(rule[trie].values, edges)
                    words[: len(own)] = own
                part = _write_in_place(part, words, np.int32(slot * len(words)))
            return part

        return {
            place: self._devices.map_shards(functools.partial(fill, place[0], segment), tables[place])
            for place, segment in _row_segments(shapes).items()
        }


class RuleTables:
    """Both tables, within `rule_bytes` of each device. `shapes` are those of the tries."""

    def __init__(self, devices: Devices, shapes: Sequence[TrieShape], rule_bytes: int | None):
        self.capacity = _capacity(shapes, rule_bytes)
        self.filters = RuleTable(
            "filters", devices, slot_words=_filter_words, shard_words=_bits_of, capacity=self.capacity.filters
        )
        self.boosts = RuleTable(
            "boosts", devices, slot_words=_boost_words, shard_words=_floats_of, capacity=self.capacity.boosts
        )


def _capacity(shapes: Sequence[TrieShape], rule_bytes: int | None) -> RuleCapacity:
    filter_bytes = _slot_bytes(_filter_words, shapes)
    boost_bytes = _slot_bytes(_boost_words, shapes)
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
    return RuleCapacity(
        filters=min(filters, most_bytes // filter_bytes), boosts=min(boosts, most_bytes // boost_bytes)
    )


def _default_slots(slot_bytes: int, fewest: int) -> int:
    wanted = min(_MOST_SLOTS_BY_DEFAULT, max(fewest, _QUICK_BYTES // slot_bytes))
    return max(1, min(wanted, _MOST_BYTES // slot_bytes))


def _row_segments(shapes: Sequence[TrieShape]) -> dict[tuple[int, int], SegmentShape]:
    return {
        (trie, number): segment
        for trie, shape in enumerate(shapes)
        for number, segment in enumerate(shape.segments)
        if not segment.is_pool
    }


def _slot_bytes(slot_words: Callable[[SegmentShape], int], shapes: Sequence[TrieShape]) -> int:
    return WORD_BYTES * max(1, sum(map(slot_words, _row_segments(shapes).values())))


def _filter_words(segment: SegmentShape) -> int:
    return bitmap_words(segment.capacity, segment.coding)


def _boost_words(segment: SegmentShape) -> int:
    return boost_words(segment.capacity, segment.coding)


def _bits_of(words: np.ndarray, edges: range) -> np.ndarray:
    """The bits of `edges`, shifted to begin a word. A few that follow them may come along."""
    first, shift = divmod(edges.start, WORD_BITS)
    count = -(-len(edges) // WORD_BITS)
    own = words[first : first + count] >> shift
    if shift:
        following = words[first + 1 : first + count + 1]
        own[: len(following)] |= following << (WORD_BITS - shift)
    return own


def _floats_of(boosts: np.ndarray, edges: range) -> np.ndarray:
    return boosts[edges.start : edges.stop].view(np.uint32)


@functools.partial(jax.jit, donate_argnums=0)
def _write_in_place(table: jax.Array, words: jax.Array, start: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(table, words, start, 0)
