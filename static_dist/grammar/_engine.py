"""Starts llguidance, the engine of the host path: gives it a vocabulary, and compiles its grammars."""

import functools
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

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
        if (
            self._start is None or self._tokens_read > _TOKENS_BEFORE_RENEWAL
        ):  # which frees the lexer's memory
            self._start = self._make_start()
            self._tokens_read = 0
        self._tokens_read += len(tokens)
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(list(tokens)) and matcher.is_accepting()
