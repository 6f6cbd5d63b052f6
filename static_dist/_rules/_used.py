"""What the IDs that a beam has written leave of a request's items, where an item may have several IDs.

An ID uses up all its allowed items, under their other IDs too.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from static_dist._index import Contents
from static_dist._rules._prepared import PreparedRules, allowed_rows, values_at
from static_dist._rules._values import NOT_ALLOWED

_REMEMBERED = 4096
_LARGEST_BLOCK = 2**20

Codes = tuple[int, ...]  # an ID with any end token, or a prefix of one


class _Row(NamedTuple):
    trie: int  # its number in `Contents.tries`
    position: int
    codes: Codes


class UsedItems:
    """It speaks only of beams that have used an item with another ID. The devices know enough of the rest."""

    def __init__(self, contents: Contents, rules: PreparedRules):
        self._contents = contents
        self._rules = rules
        self._rows_of: Mapping[Codes, list[_Row]] = {}
        self._first_allowed = functools.lru_cache(_REMEMBERED)(
            functools.partial(_first_allowed, contents, rules)
        )

    def after(self, beams: Sequence[list[int]], may_end: Sequence[bool]) -> list[tuple[list[int], bool]]:
        """For each beam, the codes that lead only to used items; and if it `may_end`, whether that leaves no item.

        A beam's codes are whole IDs, and then the start of one more.
        """
        split = list(map(self._split, beams))
        ending = [
            [self._ended(prefix)] if ends else [] for (_, prefix), ends in zip(split, may_end, strict=True)
        ]
        rows_of = self._looked_up(
            {each for (ids, _), last in zip(split, ending, strict=True) for each in ids + last}
        )

        def taken_by(ids: list[Codes]) -> list[_Row]:
            rows = [row for each in ids for row in rows_of[each]]
            return [] if {row.codes for row in rows}.issubset(ids) else rows

        answers = []
        for (ids, prefix), last in zip(split, ending, strict=True):
            taken = taken_by(ids)
            following = {row.codes[len(prefix)] for row in taken if row.codes[: len(prefix)] == prefix}
            used_up = [code for code in following if not self._has_more((*prefix, code), taken)]
            taken = taken_by(ids + last) if last else []
            answers.append((used_up, bool(taken) and not self._has_more((), taken)))
        return answers

    def _split(self, codes: Sequence[int]) -> tuple[list[Codes], Codes]:
        outline = self._contents.outline
        ids = []
        start = 0
        for stop, code in enumerate(codes, 1):
            if code == outline.end_token or stop - start == outline.length:
                ids.append(tuple(codes[start:stop]))
                start = stop
        return ids, tuple(codes[start:])

    def _ended(self, codes: Sequence[int]) -> Codes:
        """With one end token, if there is one."""
        end = self._contents.outline.end_token
        return tuple(codes) if end is None else (*(code for code in codes if code != end), end)

    def _looked_up(self, ids: set[Codes]) -> Mapping[Codes, list[_Row]]:
        """Every row of each ID's allowed items. Devices ask at the same time, so no mapping is ever changed."""
        contents = self._contents
        known = self._rows_of if len(self._rows_of) < _REMEMBERED else {}
        if not (new := list(ids - known.keys())):
            return known
        padded = np.array(
            [each + each[-1:] * (contents.outline.length - len(each)) for each in new], np.int64
        )
        found = allowed_rows(contents, [self._rules], padded)
        owners = [each for each, rows in zip(new, found, strict=True) for _ in rows]
        items = np.array([row.item for rows in found for row in rows], contents.item_id_dtype)
        rows_of: dict[Codes, list[_Row]] = {each: [] for each in new}
        for number, edited in enumerate(contents.tries):
            places, positions = edited.present(items)
            columns = places, positions, edited.trie.ids(positions)
            for place, position, codes in zip(*(column.tolist() for column in columns), strict=True):
                rows_of[owners[place]].append(_Row(number, position, self._ended(codes)))
        self._rows_of = known = {**known, **rows_of}
        return known

    def _has_more(self, prefix: Codes, taken: list[_Row]) -> bool:
        """Of more allowed rows than are taken, one is left."""
        places = {row[:2] for row in taken}
        count = max(16, 2 ** len(places).bit_length())  # few different counts, so that answers are used again
        return any(
            (number, position) not in places
            for number in range(len(self._contents.tries))
            for position in self._first_allowed(number, prefix, count)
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
