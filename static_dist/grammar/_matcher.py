"""The host path's masks, as a pure function of each beam's tokens."""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import mask_words
from static_dist._hub import Tokenizer
from static_dist.grammar._engine import Recognizer, compile_lark, engine_vocabulary, start_matcher

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT_PREFIXES = 2048

Prefix = tuple[int, ...]


class Matcher:
    """Keeps the matchers of recent prefixes, so calls may come in any order, or twice, and from any thread.

    `what` names the source in errors. A source whose masks allow too much sets `final_check`, which judges a text.
    """

    def __init__(self, lark: str, tokenizer: Tokenizer, what: str):
        self._lark = lark
        self._tokenizer = tokenizer
        self._what = what
        self._vocabulary, engine_tokenizer = engine_vocabulary(tokenizer)
        self._start = compile_lark(lark, engine_tokenizer, what)
        self._make_start = functools.partial(start_matcher, lark, engine_tokenizer)
        self._recognizer = Recognizer(lark, engine_tokenizer)
        self._recent: collections.OrderedDict[Prefix, tuple[LLMatcher, np.ndarray]] = (
            collections.OrderedDict()
        )
        self._lock = threading.Lock()
        self.final_check: Callable[[str], bool] | None = None
        self.words = mask_words(tokenizer.vocab_size)

    def __reduce__(self) -> tuple[object, ...]:
        """The engine's objects cannot be pickled, so a copy compiles the grammar again."""
        return Matcher, (self._lark, self._tokenizer, self._what), {"final_check": self.final_check}

    def accepts(self, tokens: list[int]) -> bool:
        """Whether these tokens, without the end token, are a whole output."""
        if not all(0 <= t < self._tokenizer.vocab_size and self._vocabulary.tokens[t] for t in tokens):
            return False
        text = self._for_engine(tokens)
        with_end = [*text, self._tokenizer.end_token]  # which a Lark grammar may spell out as its last part
        if not (self._recognizer.accepts(text) or self._recognizer.accepts(with_end)):
            return False
        return self.final_check is None or self.final_check(self._tokenizer.decode(tokens))

    def can_start(self) -> bool:
        """False if the tokenizer has no token for any way to begin, as T5's has none for `{`."""
        probe = self._start.deep_copy()
        mask = self._mask(probe)
        if probe.is_error() and "NoExtension" not in probe.get_error():
            raise ValueError(f"{self._what} is too complex for the host: {probe.get_error().splitlines()[0]}")
        allowed = np.flatnonzero(np.unpackbits(self._first_mask.view(np.uint8), bitorder="little"))
        writes_something = any(self._for_engine([token]) for token in allowed.tolist())
        return writes_something or bool(mask.any())

    def masks(self, counts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """uint32 [N, W], after the first `counts` of `tokens` [N, L]. A negative count stands for a dead beam."""
        masks = np.zeros((len(counts), self.words), np.uint32)
        with self._lock:
            for mask, count, row in zip(masks, counts, tokens, strict=True):
                if count >= 0:
                    mask[:] = self._mask_after(tuple(row[:count].tolist()))
        return masks

    def accepts_each(self, counts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """bool [N]: `accepts` for the first `counts` of `tokens` [N, L]."""
        rows = zip(counts, tokens, strict=True)
        return np.array([self.accepts(row[:count].tolist()) for count, row in rows], bool)

    def _mask_after(self, prefix: Prefix) -> np.ndarray:
        if not prefix:
            return self._first_mask
        if prefix not in self._recent:
            matcher, mask = self._compute(prefix)
            if matcher.is_error() and self._renew_if_exhausted():
                matcher, mask = self._compute(prefix)  # other prefixes may have been the cause
                self._renew_if_exhausted()
            self._recent[prefix] = (matcher, mask)
            if len(self._recent) > _KEPT_PREFIXES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(prefix)
        return self._recent[prefix][1]

    def _compute(self, prefix: Prefix) -> tuple["LLMatcher", np.ndarray]:
        if prefix[:-1] in self._recent:
            matcher = self._recent[prefix[:-1]][0].deep_copy()
            matcher.consume_token(prefix[-1])
        else:
            matcher = self._start.deep_copy()
            matcher.consume_tokens(self._for_engine(prefix))
        return matcher, self._mask(matcher)

    def _renew_if_exhausted(self) -> bool:
        """Starts afresh if the lexer has passed its limits, so that one beam's failure is not every beam's."""
        probe = self._start.deep_copy()
        probe.compute_bitmask()
        if not probe.is_error():
            return False
        self._start = self._make_start()
        self._recent.clear()
        return True

    def _mask(self, matcher: "LLMatcher") -> np.ndarray:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self.words]
        # A matcher that has failed allows the end token, which would look like a clean finish.
        return np.zeros_like(mask) if matcher.is_error() else mask

    @functools.cached_property
    def _first_mask(self) -> np.ndarray:
        allowed = np.unpackbits(self._mask(self._start.deep_copy()).view(np.uint8), bitorder="little")
        if self._tokenizer.drops_first_space:
            unlimited = self._make_start()
            for token in filter(self._loses_space_if_first, range(self._tokenizer.vocab_size)):
                rest = self._for_engine([token])
                allowed[token] = not rest or unlimited.validate_tokens(rest) == len(rest)
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    def _loses_space_if_first(self, token: int) -> bool:
        return self._tokenizer.drops_first_space and self._vocabulary.tokens[token].startswith(b" ")

    def _for_engine(self, tokens: Sequence[int]) -> list[int]:
        """The tokens of a text from its start, less a first space that is no part of the text."""
        if tokens and self._loses_space_if_first(tokens[0]):
            return [*self._vocabulary(self._vocabulary.tokens[tokens[0]][1:]), *tokens[1:]]
        return list(tokens)
