"""What the IDs that a beam has written leave of a request's items, where an item may have several IDs.

An ID uses up all its allowed items, under their other IDs too.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from static_dist._index import Contents
from static_dist._rules._prepared import PreparedRules, allowed_rows, values_at
from static_dist._rules._values import NOT_ALLOWED

_REMEMBERED = 4096
_LARGEST_BLOCK = 2**20

Codes = tuple[int, ...]  # an ID with any end token, or a prefix of one


class _Taken(NamedTuple):
    ids: frozenset[Codes]  # all that some items have
    positions: tuple[frozenset[int], ...]  # of their rows, in each trie


class UsedItems:
    """It speaks only of beams that have used an item with another ID. The devices know enough of the rest."""

    def __init__(self, contents: Contents, rules: PreparedRules):
        self._end_token = contents.outline.end_token
        self._length = contents.outline.length
        remembering = functools.lru_cache(_REMEMBERED)
        self._taken_by = remembering(functools.partial(_taken_by, contents, rules))
        self._first_allowed = remembering(functools.partial(_first_allowed, contents, rules))

    def used_up(self, codes: Sequence[int]) -> list[int]:
        """The codes that lead only to used items, after `codes`: whole IDs, and then the start of one more."""
        ids, prefix = self._split(codes)
        if (taken := self._taken(ids)) is None:
            return []
        following = {each[len(prefix)] for each in taken.ids if each[: len(prefix)] == prefix}
        return [code for code in following if not self._has_more((*prefix, code), taken)]

    def leaves_none(self, codes: Sequence[int]) -> bool:
        """Whether no item is left once the end token has followed `codes`."""
        assert self._end_token is not None
        taken = self._taken(self._split([*codes, self._end_token])[0])
        return taken is not None and not self._has_more((), taken)

    def _split(self, codes: Sequence[int]) -> tuple[list[Codes], Codes]:
        ids = []
        start = 0
        for stop, code in enumerate(codes, 1):
            if code == self._end_token or stop - start == self._length:
                ids.append(tuple(codes[start:stop]))
                start = stop
        return ids, tuple(codes[start:])

    def _taken(self, ids: list[Codes]) -> _Taken | None:
        each = list(map(self._taken_by, ids))
        if all(len(taken.ids) <= 1 for taken in each):
            return None
        by_trie = zip(*(taken.positions for taken in each), strict=True)
        return _Taken(
            frozenset().union(*(taken.ids for taken in each)),
            tuple(frozenset().union(*own) for own in by_trie),
        )

    def _has_more(self, prefix: Codes, taken: _Taken) -> bool:
        """Of more allowed rows than are taken, one is left."""
        return any(
            not positions.issuperset(self._first_allowed(number, prefix, 2 ** len(positions).bit_length()))
            for number, positions in enumerate(taken.positions)
        )


def _taken_by(contents: Contents, rules: PreparedRules, one_id: Codes) -> _Taken:
    outline = contents.outline
    padded = np.array([one_id + one_id[-1:] * (outline.length - len(one_id))], np.int64)
    items = np.array([row.item for row in allowed_rows(contents, [rules], padded)[0]], contents.item_id_dtype)
    positions = tuple(frozenset(edited.present(items)[1].tolist()) for edited in contents.tries)
    if sum(map(len, positions)) == len(items):
        return _Taken(frozenset([one_id]), positions)
    ending = [] if outline.end_token is None else [outline.end_token]
    return _Taken(
        frozenset(tuple(each + ending) for ids in contents.ids_of(items) for each in ids), positions
    )


def _first_allowed(
    contents: Contents, rules: PreparedRules, number: int, prefix: Codes, count: int
) -> list[int]:
    """The positions of the first `count` allowed rows under a prefix, in one trie."""
    rest = contents.tries[number].trie.under_prefix(prefix)
    found: list[int] = []
    size = 4 * count
    while rest and len(found) < count:
        block = np.arange(rest.start, rest[:size].stop)
        found += block[values_at(contents, number, [rules], 0 * block, block) > NOT_ALLOWED][:count].tolist()
        rest = rest[size:]
        size = min(4 * size, _LARGEST_BLOCK)
    return found
