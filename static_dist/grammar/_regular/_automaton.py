"""From a language to a deterministic automaton over UTF-8 bytes, by way of one over characters.

Limits count work, not seconds, so that every machine of a job takes the same path.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np

from static_dist.grammar._regular._language import Chain, Chars, Either, Language, Members, Repeat
from static_dist.grammar._regular._states import DEAD, MAX_STATES, ROOT, distinct_rows, too_large
from static_dist.grammar._regular._utf8 import CODE_POINTS, Utf8Tree

_MAX_WORK = 2_000_000


class ByteAutomaton(NamedTuple):
    moves: np.ndarray  # uint16 [states, 256]: the next state
    accepting: np.ndarray  # the states at which a text may end

    def ignoring_first_space(self) -> "ByteAutomaton":
        """Reads the text that remains when one space at the start, if there is one, is dropped."""
        old_root = len(self.moves)
        moves = np.concatenate([self.moves, self.moves[[ROOT]]])
        moves[moves == ROOT] = old_root
        moves[ROOT, ord(" ")] = old_root
        accepting = np.append(self.accepting, old_root) if ROOT in self.accepting else self.accepting
        return ByteAutomaton(moves, accepting)


def byte_automaton(language: Language) -> ByteAutomaton:
    graph = _Graph()
    end = graph.connect(language, graph.new_state())
    class_of_character, classes_of_set = graph.character_classes()
    moves, accepting = graph.determinize(end, classes_of_set, class_count=int(class_of_character.max()) + 1)
    return ByteAutomaton(Utf8Tree(class_of_character).over_bytes(moves), accepting)


class _Graph:
    """A nondeterministic automaton. No part adds a move into the state that it starts from."""

    def __init__(self) -> None:
        self._empty_moves: list[list[int]] = []  # from each state, those that take no character
        self._moves: list[list[tuple[int, int]]] = []  # from each state: a set's number, and the next state
        self._sets: dict[Chars, int] = {}
        self._work = 0

    def _count_work(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise too_large()

    def new_state(self, *sources: int) -> int:
        """A state to which each of `sources` has an empty move."""
        self._count_work(8)
        state = len(self._moves)
        for source in sources:
            self._empty_moves[source].append(state)
        self._empty_moves.append([])
        self._moves.append([])
        return state

    def connect(self, language: Language, start: int) -> int:
        """Adds the paths from `start` that spell `language`, and returns the state where they end."""
        match language:
            case Chars(spans):
                self._count_work(len(spans) // 16)
                end = self.new_state()
                self._moves[start].append((self._sets.setdefault(language, len(self._sets)), end))
                return end
            case Chain(parts):
                return functools.reduce(lambda state, part: self.connect(part, state), parts, start)
            case Either(parts):
                return self.new_state(*(self.connect(part, start) for part in parts))
            case Repeat():
                return self._connect_repeat(language, start)
            case Members():
                return self._connect_members(language, start)

    def _connect_repeat(self, repeat: Repeat, state: int) -> int:
        exits = [state] if repeat.least == 0 else []
        copies = max(1, repeat.least) if repeat.most is None else repeat.most
        for count in range(1, copies + 1):
            entry = self.new_state(self.connect(repeat.separator, state) if count > 1 else state)
            state = self.new_state(self.connect(repeat.part, entry))
            if count >= repeat.least:
                exits.append(state)
        if repeat.most is None:  # the last copy loops
            self._empty_moves[self.connect(repeat.separator, state)].append(entry)
        return self.new_state(*exits)

    def _connect_members(self, members: Members, start: int) -> int:
        """Two tracks share each member's states: one on which none is written yet, and one that needs separators."""
        none_written = start
        some_written = self.new_state()
        for part, required in members.parts:
            entry = self.new_state(none_written, self.connect(members.separator, some_written))
            end = self.connect(part, entry)
            if required:
                none_written = self.new_state()  # which nothing leads to
                some_written = self.new_state(end)
            else:
                some_written = self.new_state(end, some_written)
        return self.new_state(none_written, some_written)

    def character_classes(self) -> tuple[np.ndarray, list[list[int]]]:
        """Each character's class, and each set's classes. A class's characters are in the same sets; 0's in none."""
        bounds = np.unique(
            [0, CODE_POINTS, *(b for chars in self._sets for span in chars.spans for b in span)]
        )
        self._count_work(len(bounds) * len(self._sets) // 64)
        inside = np.zeros((len(bounds) - 1, len(self._sets) + 1), bool)  # [ranges between bounds, sets]
        for chars, number in self._sets.items():
            inside[:, number] = np.searchsorted(np.ravel(chars.spans), bounds[:-1], "right") % 2
        sets_of_class, class_of_range = distinct_rows(inside)
        classes_of_set = [np.flatnonzero(column).tolist() for column in sets_of_class.T]
        return np.repeat(class_of_range, np.diff(bounds)), classes_of_set

    def determinize(
        self, end: int, classes_of_set: list[list[int]], class_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The subset construction: the moves [states, classes], and the states that accept."""
        subsets: list[frozenset[int]] = [frozenset(), frozenset()]  # DEAD and FINISHED
        numbers = {subsets[DEAD]: DEAD}

        @functools.cache
        def number(states: tuple[int, ...]) -> int:
            # Only the states that take a character, and the end, tell subsets apart.
            subset = frozenset(state for state in self._closure(states) if self._moves[state] or state == end)
            if numbers.setdefault(subset, len(subsets)) == len(subsets):
                subsets.append(subset)
            return numbers[subset]

        if number((0,)) == DEAD:  # the language is empty, but ROOT must exist
            subsets.append(subsets[DEAD])
        rows = []
        for subset in subsets:  # which grows meanwhile
            targets = collections.defaultdict(list)  # by class
            for state in sorted(subset):
                for chars, target in self._moves[state]:
                    self._count_work(len(classes_of_set[chars]))
                    for character_class in classes_of_set[chars]:
                        targets[character_class].append(target)
            rows.append(np.zeros(class_count, np.uint16))
            rows[-1][list(targets)] = [number(tuple(states)) for states in targets.values()]
            if len(subsets) > MAX_STATES:
                raise too_large()
        return np.array(rows), np.flatnonzero([end in subset for subset in subsets])

    def _closure(self, states: tuple[int, ...]) -> set[int]:
        """These states, and all that empty moves lead to from them."""
        reached = set(states)
        pending = list(states)
        while pending:
            new = [state for state in self._empty_moves[pending.pop()] if state not in reached]
            reached.update(new)
            pending += new
        self._count_work(len(reached))
        return reached
