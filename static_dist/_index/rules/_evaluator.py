"""Evaluates rules for one index, through a cache that it shares with the indexes that replace it."""

import dataclasses
import functools
import hashlib
import threading
from collections.abc import Hashable

import numpy as np

from static_dist._index._contents import Contents
from static_dist._index._host_trie import Trie
from static_dist._index.rules._cache import RuleCache
from static_dist._index.rules._edges import EdgeRanges, listed_to_edges
from static_dist._index.rules._items import ItemValues, ListedItems, as_values, bits_at, item_values
from static_dist._index.rules._rule import Rule

_DEFAULT_BYTES = 500_000_000
_DEFAULT_BYTES_AN_ITEM = 40  # room for about four boosts


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrieValues:
    """What one rule gives the items and the edges of one trie."""

    key: Hashable  # equal only if the values are
    items: ItemValues
    edge_bits: np.ndarray  # uint32 words with a bit for each slot: whether an allowed item lies below
    edge_boosts: np.ndarray | None  # float32 [slots]: the largest boost of those items, or -inf

    @property
    def nbytes(self) -> int:
        boost_bytes = 0 if self.edge_boosts is None else self.edge_boosts.nbytes
        return self.items.nbytes + self.edge_bits.nbytes + boost_bytes

    def at_edges(self, slots: np.ndarray) -> np.ndarray:
        if self.edge_boosts is None:
            return as_values(bits_at(self.edge_bits, slots))
        return self.edge_boosts[slots]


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
    cache: RuleCache[TrieValues]
    _tries: tuple[_KnownTrie, ...]

    @classmethod
    def of(cls, contents: Contents, budget: int | None) -> "RuleEvaluator":
        if budget is None:
            budget = max(_DEFAULT_BYTES, _DEFAULT_BYTES_AN_ITEM * contents.num_items)
        return cls(contents, RuleCache(budget), ()).replaced_by(contents)

    def replaced_by(self, contents: Contents) -> "RuleEvaluator":
        """A trie's cached values stay in use unless its items or the rule's own fields have changed."""
        known = {each.trie: each for each in self._tries}
        tries = tuple(known.get(edited.trie) or _KnownTrie(edited.trie) for edited in contents.tries)
        return RuleEvaluator(contents, self.cache, tries)

    def values(self, rule: Rule, digest: bytes) -> tuple[TrieValues, ...]:
        """For each of `Contents.tries`. `digest` is the rule's."""
        found = []
        for number, known in enumerate(self._tries):
            versions = tuple(self.contents.field_version(number, name) for name in rule.fields)
            key = (known.name, self._edit_digests[number], versions, digest)
            found.append(self.cache.get(key, functools.partial(self._evaluate, number, rule, key)))
        return tuple(found)

    @functools.cached_property
    def _edit_digests(self) -> list[bytes]:
        """For each trie, of its removals and its moves between subsets."""
        edits = (edited.items for edited in self.contents.tries)
        return [hashlib.sha256(items.keys.tobytes() + items.words.tobytes()).digest() for items in edits]

    def _evaluate(self, number: int, rule: Rule, key: Hashable) -> TrieValues:
        known = self._tries[number]
        items = item_values(self.contents, number, rule)
        if isinstance(items, ListedItems):
            bits, boosts = listed_to_edges(known.trie, items, boosted=rule.boost is not None)
        else:
            bits = known.ranges().bits(items)
            boosts = None if items.boosts is None else known.ranges().boosts(items.boosts)
        return TrieValues(key=key, items=items, edge_bits=bits, edge_boosts=boosts)
