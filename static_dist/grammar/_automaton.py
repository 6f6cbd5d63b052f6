"""From a language to a deterministic automaton over characters, and then over their UTF-8 bytes.

Limits count work, not seconds, so that every machine of a job takes the same path.
"""

import collections
import functools

import numpy as np

from static_dist.grammar._language import (
    SURROGATES,
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Members,
    Repeat,
)

DEAD, FINISHED, ROOT = 0, 1, 2  # FINISHED is kept for the state after the end token
MAX_STATES = 2**14
_MAX_WORK = 2_000_000
_TRAIL = slice(0x80, 0xC0)  # the 64 continuation bytes


def too_large() -> HostOnlyError:
    return HostOnlyError("its automaton is too large for the device")


def byte_automaton(language: Language) -> tuple[np.ndarray, np.ndarray]:
    """The next state for each state and byte, and the states that accept."""
    graph = _Graph()
    end = graph.connect(language, graph.state())
    bounds, classes, members = graph.alphabet()
    rows, accepting = graph.determinize(end, members, int(classes.max()) + 1)
    return _Utf8(np.repeat(classes, np.diff(bounds))).expand(rows), accepting


class _Graph:
    """A nondeterministic automaton. No part adds a move into the state that it starts from."""

    def __init__(self) -> None:
        self._free: list[list[int]] = []  # moves that take no character
        self._moves: list[list[tuple[int, int]]] = []  # a set's number, and the next state
        self._sets: dict[Chars, int] = {}
        self._work = 0

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise too_large()

    def state(self, *sources: int) -> int:
        self._spend(8)
        for source in sources:
            self._free[source].append(len(self._free))
        self._free.append([])
        self._moves.append([])
        return len(self._free) - 1

    def connect(self, language: Language, start: int) -> int:
        """Adds the paths from `start` that spell `language`, and returns the state where they end."""
        match language:
            case Chars(spans):
                self._spend(len(spans) // 16)
                self._moves[start].append(
                    (self._sets.setdefault(language, len(self._sets)), end := self.state())
                )
                return end
            case Chain(parts):
                return functools.reduce(lambda at, part: self.connect(part, at), parts, start)
            case Either(parts):
                return self.state(*(self.connect(part, start) for part in parts))
            case Repeat():
                return self._repeat(language, start)
            case Members(parts, separator):
                # Two tracks, before and after the first member, share each member's states.
                none, some = start, self.state()
                for part, required in parts:
                    end = self.connect(part, self.state(none, self.connect(separator, some)))
                    none, some = (
                        (self.state(), self.state(end)) if required else (none, self.state(end, some))
                    )
                return self.state(none, some)

    def _repeat(self, repeat: Repeat, at: int) -> int:
        exits = [at] * (repeat.least == 0)
        for count in range(1, (max(1, repeat.least) if repeat.most is None else repeat.most) + 1):
            entry = self.state(self.connect(repeat.separator, at) if count > 1 else at)
            at = self.state(self.connect(repeat.part, entry))
            exits += [at] * (count >= repeat.least)
        if repeat.most is None:
            self._free[self.connect(repeat.separator, at)].append(entry)
        return self.state(*exits)

    def alphabet(self) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        """Cuts the characters into stretches; gives each a class, 0 if it is in no set; and lists each set's."""
        bounds = np.unique([0, 0x140000, *(b for chars in self._sets for span in chars.spans for b in span)])
        self._spend(len(bounds) * len(self._sets) // 64)
        inside = np.zeros((len(bounds) - 1, len(self._sets) + 1), bool)
        for chars, number in self._sets.items():
            inside[:, number] = np.searchsorted(np.ravel(chars.spans), bounds[:-1], "right") % 2
        kinds, classes = _numbered(inside)
        return bounds, classes, [np.flatnonzero(column).tolist() for column in kinds.T]

    def determinize(self, end: int, members: list[list[int]], width: int) -> tuple[np.ndarray, np.ndarray]:
        """The subset construction. A subset keeps only the states that take a character, and the end."""
        subsets: list[frozenset[int]] = [frozenset(), frozenset()]
        numbers = {subsets[DEAD]: DEAD}

        @functools.cache
        def number(states: tuple[int, ...]) -> int:
            reached, pending = set(states), list(states)
            while pending:
                new = [state for state in self._free[pending.pop()] if state not in reached]
                reached.update(new)
                pending += new
            self._spend(len(reached))
            subset = frozenset(state for state in reached if self._moves[state] or state == end)
            if numbers.setdefault(subset, len(subsets)) == len(subsets):
                subsets.append(subset)
            return numbers[subset]

        if number((0,)) == DEAD:
            subsets.append(subsets[DEAD])
        rows = []
        for subset in subsets:  # which grows meanwhile
            targets = collections.defaultdict(list)
            for state in sorted(subset):
                for chars, target in self._moves[state]:
                    self._spend(len(members[chars]))
                    for kind in members[chars]:
                        targets[kind].append(target)
            rows.append(np.zeros(width, np.uint16))
            rows[-1][list(targets)] = [number(tuple(states)) for states in targets.values()]
            if len(subsets) > MAX_STATES:
                raise too_large()
        return np.array(rows), np.flatnonzero([end in subset for subset in subsets])


def _numbered(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, after one of zeros, and each row's number among them."""
    found = {np.zeros_like(rows[0]).tobytes(): 0}
    numbers = np.array([found.setdefault(row.tobytes(), len(found)) for row in rows], np.int32)
    return np.frombuffer(b"".join(found), rows.dtype).reshape(len(found), -1), numbers


class _Utf8:
    """UTF-8 as a tree of 64-way nodes that ends in the characters' classes, with equal nodes shared."""

    def __init__(self, classes: np.ndarray):
        classes[slice(*SURROGATES)] = 0
        self._ascii = classes[:0x80]
        # The characters of two, three and four bytes, each without those that have a shorter form.
        forms = [classes[:stop].copy() for stop in (0x800, 0x10000, 0x140000)]
        for form, shorter in zip(forms, (0x80, 0x800, 0x10000), strict=True):
            form[:shorter] = 0
        self._used = np.flatnonzero(np.bincount(classes[0x80:]))
        self._layers, pending = [], np.concatenate(forms)
        for lead, count in ((0xC0, 32), (0xE0, 16), (0xF0, 5)):
            nodes, numbers = _numbered(pending.reshape(-1, 64))
            self._layers.append((nodes, slice(lead, lead + count), numbers[:count]))
            pending = numbers[count:]

    def expand(self, rows: np.ndarray) -> np.ndarray:
        """Adds the states that stand within a character."""
        table = np.zeros((MAX_STATES, 256), np.uint16)
        table[: len(rows), :0x80] = rows[:, self._ascii]
        inner = {bytes(2 * 64): DEAD}
        done: dict[bytes, int] = {}
        for state, row in enumerate(rows):
            if (like := done.setdefault(row[self._used].tobytes(), state)) != state:
                table[state, 0xC0:] = table[like, 0xC0:]
                continue
            for nodes, leads, tops in self._layers:
                moves = row[nodes]
                row = np.array(
                    [inner.setdefault(m.tobytes(), len(rows) + len(inner) - 1) for m in moves], np.uint16
                )
                if len(rows) + len(inner) > MAX_STATES:
                    raise too_large()
                table[row, _TRAIL], table[state, leads] = moves, row[tops]
        return table[: len(rows) + len(inner) - 1]
