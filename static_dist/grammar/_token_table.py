"""From an automaton over bytes to one over classes of tokens: tokens that move every state alike share a class."""

import collections
import dataclasses
import functools

import jax
import numpy as np

from static_dist._base import WORD_BITS
from static_dist._catalog import Tokenizer
from static_dist._index import Coding
from static_dist.grammar import _matcher
from static_dist.grammar._automaton import DEAD, FINISHED, too_large

NEVER = 2**30
MAX_ENTRIES = 2**24
_MAX_WORK = 2**28


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokenTable:
    """States and classes are padded to powers of two, so that many grammars share one compiled search."""

    next: np.ndarray  # uint16 [states, classes]
    class_of: np.ndarray  # int32 [W, 32]
    needs: np.ndarray  # int32 [states]: the fewest tokens that finish from there, the end token included


def token_table(moves: np.ndarray, accepting: np.ndarray, tokenizer: Tokenizer) -> TokenTable:
    functions, function_of = _compose(moves, *_spellings(tokenizer))
    function_of[tokenizer.end_token] = 0
    used, classes = np.unique(function_of, return_inverse=True)
    if len(moves) * len(used) > MAX_ENTRIES:
        raise too_large()
    table = np.zeros([1 << (size - 1).bit_length() for size in (len(moves), len(used) + 1)], np.uint16)
    table[: len(moves), : len(used)] = np.array([functions[number] for number in used]).T
    table[[*accepting, FINISHED], len(used)] = FINISHED
    classes[tokenizer.end_token] = len(used)
    class_of = np.zeros((Coding(len(classes)).mask_words, WORD_BITS), np.int32)
    class_of.reshape(-1)[: len(classes)] = classes
    return TokenTable(table, class_of, _needs(table))


@functools.lru_cache(8)
def _spellings(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All tokens' bytes, and where each begins and ends. Special tokens have none."""
    engine = _matcher.engine_tokenizer(tokenizer)
    texts = [
        b"" if engine.is_special_token(t) else engine.decode_bytes([t]) for t in range(tokenizer.vocab_size)
    ]
    ends = np.cumsum([len(text) for text in texts])
    return np.frombuffer(b"".join(texts), np.uint8), np.append(0, ends[:-1]), ends


def _compose(
    moves: np.ndarray, text: np.ndarray, starts: np.ndarray, ends: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The distinct functions on states, the first leading nowhere, and each token's. A byte at a time, for all."""
    columns = np.ascontiguousarray(moves.T)
    alike: dict[bytes, int] = {}
    stands_for = np.array([alike.setdefault(column.tobytes(), byte) for byte, column in enumerate(columns)])
    functions = [np.full(len(moves), DEAD, np.uint16), np.arange(len(moves), dtype=np.uint16)]
    numbers = {function.tobytes(): number for number, function in enumerate(functions)}

    @functools.cache
    def composed(pair: int) -> int:
        function = columns[pair % 256].take(functions[pair // 256]).tobytes()
        if numbers.setdefault(function, len(functions)) == len(functions):
            functions.append(np.frombuffer(function, np.uint16))
        if (
            composed.cache_info().currsize * len(moves) > _MAX_WORK
            or len(functions) * len(moves) > 4 * MAX_ENTRIES
        ):
            raise too_large()
        return numbers[function]

    function_of, places = (ends > starts).astype(np.int64), starts.copy()
    tokens = np.flatnonzero(function_of)
    while len(tokens):
        pairs, which = np.unique(
            function_of[tokens] * 256 + stands_for[text[places[tokens]]], return_inverse=True
        )
        function_of[tokens] = np.array(list(map(composed, pairs.tolist())))[which]
        places[tokens] += 1
        tokens = tokens[(places[tokens] < ends[tokens]) & (function_of[tokens] != 0)]
    return functions, function_of


def _needs(table: np.ndarray) -> np.ndarray:
    """Searches back from the finish, over tokens and not bytes, since a vocabulary may lack some single bytes."""
    sources = collections.defaultdict(list)
    for state, row in enumerate(table):
        for target in np.unique(row[row != DEAD]).tolist():
            sources[target].append(state)
    needs, reached = [NEVER] * len(table), [FINISHED]
    needs[FINISHED] = 0
    for state in reached:  # which grows meanwhile
        for source in sources[state]:
            if needs[source] == NEVER:
                needs[source] = needs[state] + 1
                reached.append(source)
    return np.array(needs, np.int32)
