"""The host path: llguidance, with its vocabulary and grammars, and masks as a pure function of each beam's tokens."""

import functools
import re
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import WORD_BITS, mask_words, optional
from static_dist._hub import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_SECONDS = 5  # of processor time, so that a busy machine refuses no more than an idle one
_TOKENS_BEFORE_RENEWAL = 2**16

# By default llguidance allows only one tokenization of fixed text; the device path allows every one.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_TRIAL = """
import signal, sys, llguidance
signal.signal(signal.SIGPROF, signal.SIG_DFL)
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
"""
_SPECIAL_MARK = b"\xff"  # which no UTF-8 text holds: llguidance's special tokens begin with it
_QUOTED_SOURCE = re.compile(r"\n +\d+ \| .*", re.DOTALL)  # with which its messages end
_PATTERN_AND_ARROWS = re.compile(r"\n.*\nerror:", re.DOTALL)
_KEPT_PREFIXES = 2048

Prefix = tuple[int, ...]


class Vocabulary:
    """A tokenizer as llguidance takes it. After the last mask word comes a token for each byte."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer):
        self._first_byte_token = mask_words(tokenizer.vocab_size) * WORD_BITS
        self.eos_token_id = tokenizer.end_token
        self.tokens = [_engine_spelling(tokenizer, token) for token in range(self._first_byte_token)]
        self.tokens += [bytes([byte]) for byte in range(256)]

    def __call__(self, text: bytes) -> list[int]:
        """Spells a text with the byte tokens, which serves where the model has no token for it."""
        return [self._first_byte_token + byte for byte in text]


def _engine_spelling(tokenizer: Tokenizer, token: int) -> bytes:
    spelling = tokenizer.spelling(token)
    if token in tokenizer.special_tokens:
        return _SPECIAL_MARK + spelling
    return b"" if _SPECIAL_MARK in spelling else spelling


@functools.lru_cache(8)
def engine_vocabulary(tokenizer: Tokenizer) -> tuple[Vocabulary, "LLTokenizer"]:
    engine = optional("llguidance", "grammar")
    vocabulary = Vocabulary(tokenizer)
    return vocabulary, engine.LLTokenizer(engine.TokenizerWrapper(vocabulary))


@functools.cache
def byte_tokenizer() -> "LLTokenizer":
    """A vocabulary in which each byte is its own token."""
    return optional("llguidance", "grammar").LLTokenizer("byte")


def start_matcher(lark: str, tokenizer: "LLTokenizer") -> "LLMatcher":
    """llguidance's matcher before any token. It does not raise: ask it `is_error()`.

    All copies of a matcher share one lexer, which grows as it meets new text. Computing a mask puts limits on
    that lexer, and once it has passed them, every copy fails.
    """
    engine = optional("llguidance", "grammar")
    limits = engine.LLParserLimits(verbose_errors=False)
    return engine.LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=limits)


def compile_lark(lark: str, tokenizer: "LLTokenizer", what: str) -> "LLMatcher":
    """`start_matcher` for a user's source, which `what` names in an error."""
    _try_in_child_process(lark, what)
    matcher = start_matcher(lark, tokenizer)
    if matcher.is_error():
        cause = _PATTERN_AND_ARROWS.sub("", _QUOTED_SOURCE.sub("", matcher.get_error()))
        raise ValueError(f"{what} is refused: {cause.splitlines()[0]:.300}")
    return matcher


def _try_in_child_process(lark: str, what: str) -> None:
    """The engine cannot be interrupted, and a long chain of rules overflows its stack."""
    command = [sys.executable, "-P", "-c", _TRIAL, str(MAX_COMPILE_SECONDS)]
    trial = subprocess.run(command, input=lark.encode(), capture_output=True)
    if trial.returncode == -signal.SIGPROF:
        raise ValueError(f"{what} takes over {MAX_COMPILE_SECONDS} seconds to compile")
    if trial.returncode < 0:
        raise ValueError(f"{what} is too deep to compile: its rules or references form too long a chain")


class Recognizer:
    """Judges whole texts. It computes no mask, so no limit on its lexer can make it reject a long one."""

    def __init__(self, lark: str, tokenizer: "LLTokenizer"):
        self._make_start = functools.partial(start_matcher, lark, tokenizer)
        self._start: LLMatcher | None = None
        self._tokens_read = 0

    def accepts(self, tokens: Sequence[int]) -> bool:
        if self._start is None or self._tokens_read > _TOKENS_BEFORE_RENEWAL:
            self._start = self._make_start()  # which frees the lexer's memory
            self._tokens_read = 0
        self._tokens_read += len(tokens)
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(list(tokens)) and matcher.is_accepting()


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
        self._recent: OrderedDict[Prefix, tuple[LLMatcher, np.ndarray]] = OrderedDict()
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
