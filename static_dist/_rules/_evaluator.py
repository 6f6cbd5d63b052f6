"""Evaluates rules for one index, through a cache that it shares with the indexes that replace it."""

import collections
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import numpy as np

from static_dist import _sql
from static_dist._base import AbandonedError
from static_dist._index import Contents, Trie
from static_dist._rules import _patches
from static_dist._rules._exclusions import NO_EDGES, ChangedEdges, find_excluded, without_items
from static_dist._rules._prepared import PreparedRules, RuleCapacity
from static_dist._rules._rule import Rule
from static_dist._rules._values import (
    EdgeRanges,
    Edits,
    ListedItems,
    Part,
    TrieValues,
    Versioned,
    as_values,
    item_values,
    listed_to_edges,
    part_values,
)

_DEFAULT_BYTES = 500_000_000
_DEFAULT_BYTES_AN_ITEM = 40  # room for about four boosts
_MOST_KEYS_KEPT = 2**15  # of one layer, by a cached rule that may outlive it
_ENTRY_BYTES = 1024  # for the key and the objects around the arrays


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Entry = TypeVar("_Entry", bound=_Sized)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheCounters:
    hits: int
    misses: int
    bytes: int
    entries: int
    budget: int


class RuleCache:
    """Keeps the rules that were used last, within a budget of bytes.

    Safe under threads. Those that ask for one key at the same time wait for one evaluation. Of `Versioned` keys
    with one name, it keeps the last two, and asking for a third counts as a hit, since that can be patched.
    """

    def __init__(self, budget: int):
        self._budget = budget
        self._entries: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._running: dict[Hashable, Future[Any]] = {}
        self._versions: dict[Hashable, list[Versioned]] = {}  # by name; the one that came last is last
        self._lock = threading.Lock()
        self._bytes = 0
        self._hits = 0
        self._misses = 0

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """A copy starts empty."""
        return RuleCache, (self._budget,)

    def counters(self) -> CacheCounters:
        with self._lock:
            return CacheCounters(
                hits=self._hits,
                misses=self._misses,
                bytes=self._bytes,
                entries=len(self._entries),
                budget=self._budget,
            )

    def get(self, key: Hashable, evaluate: Callable[[], _Entry], counts: bool = True) -> _Entry:
        """Without `counts`, it is neither a hit nor a miss."""
        with self._lock:
            if key in self._entries:
                self._hits += counts
                self._entries.move_to_end(key)
                return self._entries[key]
            running = self._running.get(key)
            if running is None:
                is_known = isinstance(key, Versioned) and key.name in self._versions
                self._hits += counts and is_known
                self._misses += counts and not is_known
                self._running[key] = Future()
            else:
                self._hits += counts
        if running is not None:
            if isinstance(running.exception(), AbandonedError):  # by the one that began it
                return self.get(key, evaluate, counts)
            return running.result()

        try:
            entry = evaluate()
        except BaseException as error:
            with self._lock:
                self._running.pop(key).set_exception(error)
            raise
        with self._lock:
            self._keep(key, entry)
            self._running.pop(key).set_result(entry)
        return entry

    def any_version(self, name: Hashable) -> Any:
        """The entry with that name that came last, or None."""
        with self._lock:
            return self._entries[self._versions[name][-1]] if name in self._versions else None

    def _keep(self, key: Hashable, entry: _Sized) -> None:
        if _size(entry) > self._budget:
            return
        self._entries[key] = entry
        self._bytes += _size(entry)
        if isinstance(key, Versioned):
            versions = self._versions.setdefault(key.name, [])
            versions.append(key)
            if len(versions) > 2:
                self._drop(versions[0])
            if len(versions) > 1:  # it serves only requests that were under way, so it makes way first
                self._entries.move_to_end(versions[0], last=False)
        while self._bytes > self._budget:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        self._bytes -= _size(self._entries.pop(key))
        if isinstance(key, Versioned):
            self._versions[key.name].remove(key)
            if not self._versions[key.name]:
                del self._versions[key.name]


def _size(entry: _Sized) -> int:
    return entry.nbytes + _ENTRY_BYTES


class _KnownTrie:
    """What all rules need of one trie, for as long as updates leave it in place."""

    def __init__(self, trie: Trie):
        self.trie = trie
        self.name = object()  # stands for the trie in keys, which must not keep its arrays alive
        self._ranges: EdgeRanges | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Trie]]:
        return _KnownTrie, (self.trie,)

    def ranges(self) -> EdgeRanges:
        with self._lock:
            if self._ranges is None:
                self._ranges = EdgeRanges.of(self.trie)
            return self._ranges


@dataclasses.dataclass(frozen=True, eq=False)
class RuleEvaluator:
    contents: Contents
    cache: RuleCache
    _tries: tuple[_KnownTrie, ...]

    @classmethod
    def of(cls, contents: Contents, budget: int | None) -> "RuleEvaluator":
        if budget is None:
            budget = max(_DEFAULT_BYTES, _DEFAULT_BYTES_AN_ITEM * contents.num_items)
        return cls(contents, RuleCache(budget), ()).replaced_by(contents)

    def replaced_by(self, contents: Contents) -> "RuleEvaluator":
        """A trie's cached values stay in use. If its items or a rule's fields have changed, they are patched."""
        known = {each.trie: each for each in self._tries}
        tries = tuple(known.get(edited.trie) or _KnownTrie(edited.trie) for edited in contents.tries)
        return RuleEvaluator(contents, self.cache, tries)

    def prepare(self, rules: Sequence[Rule], room: RuleCapacity, max_exclude: int) -> Iterator[PreparedRules]:
        """Each request's result is what it would be alone. Taking them together only saves time."""
        excludes = any(rule.exclude is not None for rule in rules)
        excluded = find_excluded(self.contents, rules) if excludes else []
        evaluated: dict[bytes, tuple[TrieValues, ...]] = {}  # in case the cache has no room for them
        for number, rule in enumerate(rules):
            if rule.is_stored:
                prepared = PreparedRules(subset_bit=max(rule.subset_bits, default=0))
            else:
                _check_room(rule, room)
                evaluated[rule.digest] = evaluated.get(rule.digest) or self.values(rule)
                prepared = PreparedRules(values=evaluated[rule.digest])
            if rule.exclude is None:
                yield prepared
                continue
            positions, closed = excluded[number]
            lowered = NO_EDGES
            if prepared.values:
                tries = [known.trie for known in self._tries]
                changes = zip(*map(without_items, tries, prepared.values, positions), strict=True)
                closed, fallen = map(ChangedEdges.joined, changes)
                lowered = fallen if rule.boost else NO_EDGES
            # One entry of the table has room for a row with closed edges, and for a path of lowered ones.
            needed = max(len(np.unique(closed.rows)), -(-len(lowered) // room.row_levels))
            if needed > max_exclude:
                raise ValueError(
                    f"exclude: its items have more than {max_exclude:,} IDs between them; exclude fewer"
                )
            size = max(rule.exclude_count, needed)
            yield dataclasses.replace(
                prepared, excluded=positions, closed=closed, lowered=lowered, exclusion_size=size
            )

    def values(self, rule: Rule) -> tuple[TrieValues, ...]:
        """For each of `Contents.tries`."""
        found = []
        for number in range(len(self._tries)):
            layers = _layers_read(self.contents, number, rule.fields, with_items=True)
            key = self._key(number, rule.digest, layers)
            found.append(self.cache.get(key, functools.partial(self._evaluate, number, rule, key, layers)))
        return tuple(found)

    def part(self, number: int, expression: _sql.Expression) -> Part:
        """In one of `Contents.tries`."""
        key = self.part_key(number, expression)
        return self.cache.get(
            key, functools.partial(self._evaluate_part, number, expression, key), counts=False
        )

    def part_key(self, number: int, expression: _sql.Expression) -> Versioned:
        layers = _layers_read(self.contents, number, expression.columns, with_items=False)
        return self._key(
            number, hashlib.sha256(f"{expression.argument} {expression.key}".encode()).digest(), layers
        )

    def _key(self, number: int, digest: bytes, layers: _patches.NamedLayers) -> Versioned:
        """The trie of added items is made anew when one of them changes, so it is a part of the version."""
        return Versioned((self._tries[0].name, number, digest), (self._tries[number].name, *layers))

    def _to_patch(
        self, number: int, key: Versioned, layers: _patches.NamedLayers
    ) -> tuple[Any, np.ndarray] | None:
        """The result for another version, and the positions at which it may differ."""
        earlier = self.cache.any_version(key.name) if number == 0 else None
        if earlier is None or earlier.items is None:
            return None
        positions = _patches.positions_changed(earlier.edits, layers, self._tries[0].trie)
        return None if positions is None else (earlier, positions)

    def _evaluate_part(self, number: int, expression: _sql.Expression, key: Versioned) -> Part:
        layers = _layers_read(self.contents, number, expression.columns, with_items=False)
        if found := self._to_patch(number, key, layers):
            earlier, positions = found
            values = part_values(self.contents, number, expression, positions)
            if values is not None and values.dtype == bool:
                values = as_values(values)
            items = None if values is None else _patches.patched_items(earlier.items, positions, values)
            return Part(items, _edits_of(layers))
        return Part.of(self.contents, number, expression, _edits_of(layers))

    def _evaluate(self, number: int, rule: Rule, key: Versioned, layers: _patches.NamedLayers) -> TrieValues:
        known = self._tries[number]
        edits = _edits_of(layers)
        if found := self._to_patch(number, key, layers):
            earlier, positions = found
            values = item_values(self.contents, number, rule, positions).at(positions)
            return dataclasses.replace(
                _patches.patched(known.trie, earlier, positions, values), key=key, edits=edits
            )
        if number == 0:
            items = item_values(self.contents, number, rule, part=functools.partial(self.part, number))
        else:  # added items are few, so one query is quicker than one for each part
            items = item_values(self.contents, number, rule)
        if isinstance(items, ListedItems):
            bits, boosts = listed_to_edges(known.trie, items, boosted=rule.boost is not None)
        else:
            bits = known.ranges().bits(items)
            boosts = None if items.boosts is None else known.ranges().boosts(items.boosts)
        return TrieValues(key=key, items=items, edge_bits=bits, edge_boosts=boosts, edits=edits)


def _layers_read(
    contents: Contents, trie_number: int, fields: Iterable[str], *, with_items: bool
) -> _patches.NamedLayers:
    """The pending changes that a result depends on. Their keys are positions."""
    stacks = {name: contents.field(trie_number, name).layers for name in fields}
    if with_items:
        stacks[""] = contents.tries[trie_number].item_layers
    return {(name, layer.digest): layer for name, layers in stacks.items() for layer in layers}


def _edits_of(layers: _patches.NamedLayers) -> Edits:
    """What a result keeps of them. It must not keep their files, which are deleted once they are outdated."""
    return {
        name: layer.keys_copy if len(layer["keys"]) <= _MOST_KEYS_KEPT else None
        for name, layer in layers.items()
    }


def _check_room(rule: Rule, capacity: RuleCapacity) -> None:
    if capacity.filters and (capacity.boosts or not rule.boost):
        return
    given = {"boost": rule.boost, "where": rule.where, "allow": rule.allow, "prefix": rule.prefix or None}
    key = next((key for key, part in given.items() if part is not None), "subset")
    raise ValueError(f"{key}: the devices have no room for this rule; place the index with more rule_bytes")
