"""How a name's tokens are written in a JSON string. One that holds a quote, say, becomes several others.

Each escape begins with a token that holds a backslash, and none is the start of another. So a beam always knows
whether a token goes on with its name, begins an escape, or closes the string.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from static_dist._base import WORD_BITS, mask_words
from static_dist._hub import Tokenizer

_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_AFTER_BACKSLASH = re.compile(rb"(?<=\\)")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class EscapeTable:
    """E tokens have an escape."""

    plain: np.ndarray  # uint32 [W]: the tokens that stand for themselves
    closing: np.ndarray  # uint32 [W]: those that begin with a quote
    escaped: np.ndarray  # int32 [E]
    spelled: np.ndarray  # int32 [longest + 1, E]: the tokens of each escape, and then -1


@dataclasses.dataclass(frozen=True, eq=False)
class Escapes:
    table: EscapeTable
    stands_for: Mapping[tuple[int, ...], int]  # each escape's token, and each plain token itself
    unwritable: tuple[int, ...]  # the tokens that no name in JSON can hold


@functools.lru_cache(8)
def escapes_of(tokenizer: Tokenizer) -> Escapes:
    texts = {token: tokenizer.spelling(token) for token in range(tokenizer.vocab_size)}
    texts = {token: text for token, text in texts.items() if text and token not in tokenizer.special_tokens}
    token_of = {text: token for token, text in texts.items()}
    plain = {token for token, text in texts.items() if not _NEEDS_ESCAPE.search(text)}
    found: dict[tuple[int, ...], int] = {}
    starts: set[tuple[int, ...]] = set()
    # The shortest tokens are the commonest, and get the spelling that a model would choose.
    for token in sorted(texts.keys() - plain, key=lambda token: (len(texts[token]), token)):
        for escape in filter(None, (_split(pieces, token_of) for pieces in _spellings(texts[token]))):
            own_starts = {escape[:size] for size in range(1, len(escape) + 1)}
            if escape[0] not in plain and escape not in starts and found.keys().isdisjoint(own_starts):
                found[escape] = token
                starts |= own_starts
                break

    spelled = np.full((max(map(len, found), default=0) + 1, max(1, len(found))), -1, np.int32)
    for column, escape in zip(spelled.T, found, strict=False):
        column[: len(escape)] = escape
    tokens = np.arange(mask_words(tokenizer.vocab_size) * WORD_BITS)
    closing = [token for token, text in texts.items() if text.startswith(b'"')]
    masks = (
        np.packbits(np.isin(tokens, each), bitorder="little").view(np.uint32) for each in ([*plain], closing)
    )
    table = EscapeTable(
        plain=next(masks),
        closing=next(masks),
        escaped=np.array([*found.values()] or [-1], np.int32),
        spelled=spelled,
    )
    unwritable = set(range(tokenizer.vocab_size)) - plain - {*found.values(), tokenizer.end_token}
    return Escapes(table, found | {(token,): token for token in plain}, tuple(sorted(unwritable)))


def _spellings(text: bytes) -> Iterator[list[bytes]]:
    """Ways to write a token's text in JSON, the likeliest first. No token may span two pieces of one."""
    characters = text.decode(errors="surrogateescape")  # a token may hold part of a character

    def written(count: int) -> bytes:
        """With the first characters in the form \\u0022."""
        head = "".join(each if ord(each) >= 0xD800 else f"\\u{ord(each):04x}" for each in characters[:count])
        return (head + json.dumps(characters[count:], ensure_ascii=False)[1:-1]).encode(
            errors="surrogateescape"
        )

    yield [written(0)]
    yield _AFTER_BACKSLASH.split(written(0))
    yield from ([written(count)] for count in range(1, len(characters) + 1))


def _split(pieces: list[bytes], token_of: Mapping[bytes, int]) -> tuple[int, ...] | None:
    """The longest token first. None if the vocabulary lacks one of the bytes."""
    tokens = []
    for rest in pieces:
        while rest:
            size = next((size for size in range(len(rest), 0, -1) if rest[:size] in token_of), None)
            if size is None:
                return None
            tokens.append(token_of[rest[:size]])
            rest = rest[size:]
    return tuple(tokens)
