"""From a language to a deterministic automaton over characters, then over UTF-8 bytes, and then over classes of tokens.

Limits count work, not seconds, so that every machine of a job takes the same path.
"""

import collections
import dataclasses
import functools
import heapq
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from static_dist._base import WORD_BITS, mask_words
from static_dist._hub import Tokenizer
from static_dist.grammar._regular._language import (
    SURROGATES,
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Members,
    Repeat,
)

# The numbers of three states, in every automaton.
DEAD = 0
FINISHED = 1  # after the end token
ROOT = 2
MAX_STATES = 2**14
_MAX_WORK = 2_000_000
# All that the five lead bytes of a four-byte character can spell, some past Unicode's end.
CODE_POINTS = 0x140000
_CONTINUATION_BYTES = slice(0x80, 0xC0)
NEVER = 2**30  # the tokens needed from a state that cannot finish
MAX_ENTRIES = 2**24
_MAX_EFFECT_WORK = 2**28

# A token's effect is the state to which it leads from each state. Effects are numbered, and these two come first.
_ALWAYS_DEAD = 0
_UNCHANGED = 1


def too_large() -> HostOnlyError:
    return HostOnlyError("its automaton is too large for the device")


def distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, after one of zeros, and each row's number among them."""
    found = {np.zeros_like(rows[0]).tobytes(): 0}
    numbers = np.array([found.setdefault(row.tobytes(), len(found)) for row in rows], np.int32)
    return np.frombuffer(b"".join(found), rows.dtype).reshape(len(found), -1), numbers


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


def byte_automaton(language: Language, marks: str = "") -> ByteAutomaton:
    """Where some part of the language takes one of the characters `marks`, every other part passes over it."""
    graph = _Graph()
    end = graph.connect(language, graph.new_state())
    class_of_character, classes_of_set = graph.character_classes()
    moves, accepting = graph.determinize(
        end,
        classes_of_set,
        class_count=int(class_of_character.max()) + 1,
        marks={int(class_of_character[ord(mark)]) for mark in marks},
    )
    return ByteAutomaton(_Utf8Tree(class_of_character).over_bytes(moves), accepting)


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
        self, end: int, classes_of_set: list[list[int]], class_count: int, marks: set[int]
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
            for mark in marks.intersection(targets):
                targets[mark] += sorted(subset)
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


class _Utf8Level(NamedTuple):
    """The nodes that are equally many bytes from a character's end."""

    nodes: np.ndarray  # [nodes, 64]: for each continuation byte, a node of the layer below, or a class
    lead_bytes: slice  # those that begin a character of this many more bytes
    entries: np.ndarray  # the node for each of them


class _Utf8Tree:
    """UTF-8 as a tree of 64-way nodes that ends in the characters' classes, with equal nodes shared."""

    def __init__(self, classes: np.ndarray):
        """`classes` [CODE_POINTS] has each character's class, or 0 if it is never allowed."""
        classes[slice(*SURROGATES)] = 0
        self._ascii_classes = classes[:0x80]
        self._other_classes = np.flatnonzero(np.bincount(classes[0x80:]))
        # The characters of two, three and four bytes, each without those that have a shorter encoding.
        by_size = [classes[:stop].copy() for stop in (0x800, 0x10000, CODE_POINTS)]
        for characters, shorter in zip(by_size, (0x80, 0x800, 0x10000), strict=True):
            characters[:shorter] = 0
        self._layers = []
        pending = np.concatenate(by_size)
        for lead, count in ((0xC0, 32), (0xE0, 16), (0xF0, 5)):
            nodes, numbers = distinct_rows(pending.reshape(-1, 64))
            self._layers.append(_Utf8Level(nodes, slice(lead, lead + count), numbers[:count]))
            pending = numbers[count:]

    def over_bytes(self, moves: np.ndarray) -> np.ndarray:
        """From `moves` [states, classes] to [more states, 256]. The new states stand within a character."""
        table = np.zeros((MAX_STATES, 256), np.uint16)
        table[: len(moves), :0x80] = moves[:, self._ascii_classes]
        inner_states = {bytes(2 * 64): DEAD}  # by their moves

        def inner_state(row: np.ndarray) -> int:
            return inner_states.setdefault(row.tobytes(), len(moves) + len(inner_states) - 1)

        first_with_moves: dict[bytes, int] = {}
        for state, targets in enumerate(moves):
            twin = first_with_moves.setdefault(targets[self._other_classes].tobytes(), state)
            if twin != state:
                table[state, 0xC0:] = table[twin, 0xC0:]
                continue
            for layer in self._layers:
                rows = targets[layer.nodes]
                targets = np.array([inner_state(row) for row in rows], np.uint16)
                if len(moves) + len(inner_states) > MAX_STATES:
                    raise too_large()
                table[targets, _CONTINUATION_BYTES] = rows
                table[state, layer.lead_bytes] = targets[layer.entries]
        return table[: len(moves) + len(inner_states) - 1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenTable:
    """States and classes are padded to powers of two, so that many grammars share one compiled search."""

    next: np.ndarray  # uint16 [states, classes]
    class_of: np.ndarray  # int32 [mask words, 32]: each token's class
    tokens_needed: np.ndarray  # int32 [states]: the fewest that finish from there, the end token included


def token_table(automaton: ByteAutomaton, tokenizer: Tokenizer) -> TokenTable:
    """Tokens that move every state alike share a class."""
    moves, accepting = automaton.ignoring_first_space() if tokenizer.drops_first_space else automaton
    effects, effect_of = _token_effects(moves, *_spellings(tokenizer))
    used, classes = np.unique(effect_of, return_inverse=True)
    if len(moves) * len(used) > MAX_ENTRIES:
        raise too_large()
    end_class = len(used)
    classes[tokenizer.end_token] = end_class
    table = np.zeros((_power_of_two(len(moves)), _power_of_two(end_class + 1)), np.uint16)
    table[: len(moves), :end_class] = np.array([effects[number] for number in used]).T
    table[[*accepting, FINISHED], end_class] = FINISHED
    class_of = np.zeros((mask_words(len(classes)), WORD_BITS), np.int32)
    class_of.reshape(-1)[: len(classes)] = classes
    return TokenTable(
        next=table, class_of=class_of, tokens_needed=distances(token_moves(table), {FINISHED: 0}, len(table))
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@functools.lru_cache(8)
def _spellings(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All tokens' bytes, and where each begins and ends. Special tokens have none."""
    texts = [
        b"" if token in tokenizer.special_tokens else tokenizer.spelling(token)
        for token in range(tokenizer.vocab_size)
    ]
    ends = np.cumsum([len(text) for text in texts])
    return np.frombuffer(b"".join(texts), np.uint8), np.append(0, ends[:-1]), ends


def _token_effects(
    moves: np.ndarray, text: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct effects, and the number of each token's. All tokens advance together, a byte at a time."""
    byte_effects = np.ascontiguousarray(moves.T)
    first_bytes: dict[bytes, int] = {}
    equivalent_byte = np.array(
        [first_bytes.setdefault(effect.tobytes(), byte) for byte, effect in enumerate(byte_effects)]
    )
    effects = [np.full(len(moves), DEAD, np.uint16), np.arange(len(moves), dtype=np.uint16)]
    numbers = {effect.tobytes(): number for number, effect in enumerate(effects)}

    @functools.cache
    def extended(pair: int) -> int:
        """The number of an effect followed by a byte, which come as one integer."""
        number, byte = divmod(pair, 256)
        effect = byte_effects[byte].take(effects[number]).tobytes()
        if numbers.setdefault(effect, len(effects)) == len(effects):
            effects.append(np.frombuffer(effect, np.uint16))
        work = extended.cache_info().currsize * len(moves)
        if work > _MAX_EFFECT_WORK or len(effects) * len(moves) > 4 * MAX_ENTRIES:
            raise too_large()
        return numbers[effect]

    effect_of = np.where(ends > starts, _UNCHANGED, _ALWAYS_DEAD)
    places = starts.copy()
    unread = np.flatnonzero(ends > starts)  # the tokens that have bytes left, and can still lead somewhere
    while len(unread):
        next_bytes = equivalent_byte[text[places[unread]]]
        pairs, pair_of = np.unique(effect_of[unread] * 256 + next_bytes, return_inverse=True)
        effect_of[unread] = np.array(list(map(extended, pairs.tolist())))[pair_of]
        places[unread] += 1
        unread = unread[(places[unread] < ends[unread]) & (effect_of[unread] != _ALWAYS_DEAD)]
    return effects, effect_of


def token_moves(table: np.ndarray) -> list[tuple[int, int, int]]:
    """For `distances`. They are over tokens and not bytes, since a vocabulary may lack some single bytes."""
    return [
        (state, target, 1)
        for state, row in enumerate(table)
        for target in np.unique(row[row != DEAD]).tolist()
    ]


def distances(moves: Iterable[tuple[int, int, int]], goals: Mapping[int, int], states: int) -> np.ndarray:
    """int32 [states]: the least cost to a goal, with the goal's own, or NEVER. A move is (source, target, cost)."""
    sources = collections.defaultdict(list)
    for source, target, cost in moves:
        sources[target].append((cost, source))
    needed = [NEVER] * states
    reached = sorted((cost, goal) for goal, cost in goals.items())
    while reached:
        total, state = heapq.heappop(reached)
        if total < needed[state]:
            needed[state] = total
            for cost, source in sources[state]:
                heapq.heappush(reached, (total + cost, source))
    return np.array(needed, np.int32)
