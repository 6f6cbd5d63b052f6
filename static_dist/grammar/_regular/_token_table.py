"""From an automaton over bytes to one over classes of tokens: tokens that move every state alike share a class."""

import collections
import dataclasses
import functools

import jax
import numpy as np

from static_dist._base import WORD_BITS, mask_words
from static_dist._hub import Tokenizer
from static_dist.grammar._regular._automaton import ByteAutomaton
from static_dist.grammar._regular._states import DEAD, FINISHED, too_large

NEVER = 2**30  # the tokens needed from a state that cannot finish
MAX_ENTRIES = 2**24
_MAX_WORK = 2**28

# A token's effect is the state to which it leads from each state. Effects are numbered, and these two come first.
_ALWAYS_DEAD = 0
_UNCHANGED = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenTable:
    """States and classes are padded to powers of two, so that many grammars share one compiled search."""

    next: np.ndarray  # uint16 [states, classes]
    class_of: np.ndarray  # int32 [mask words, 32]: each token's class
    tokens_needed: np.ndarray  # int32 [states]: the fewest that finish from there, the end token included


def token_table(automaton: ByteAutomaton, tokenizer: Tokenizer) -> TokenTable:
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
    return TokenTable(next=table, class_of=class_of, tokens_needed=_tokens_needed(table))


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
        if work > _MAX_WORK or len(effects) * len(moves) > 4 * MAX_ENTRIES:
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


def _tokens_needed(table: np.ndarray) -> np.ndarray:
    """Searches back from the finish, over tokens and not bytes, since a vocabulary may lack some single bytes."""
    sources = collections.defaultdict(list)
    for state, row in enumerate(table):
        for target in np.unique(row[row != DEAD]).tolist():
            sources[target].append(state)
    needed = [NEVER] * len(table)
    needed[FINISHED] = 0
    reached = [FINISHED]
    for state in reached:  # which grows meanwhile
        for source in sources[state]:
            if needed[source] == NEVER:
                needed[source] = needed[state] + 1
                reached.append(source)
    return np.array(needed, np.int32)
