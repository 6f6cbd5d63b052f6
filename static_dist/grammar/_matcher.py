"""llguidance, as a pure function from a beam's tokens to its mask."""

import collections
import functools
import subprocess
import sys
import threading
from typing import Any

import numpy as np

from static_dist._base import optional
from static_dist._catalog import Tokenizer
from static_dist._index import Coding

# By default llguidance allows only one tokenization of fixed text; the device path allows every one.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_KEPT_PREFIXES = 2048
MAX_COMPILE_SECONDS = 5
_TRIAL = "import sys, llguidance; llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())"


@functools.lru_cache(8)
def engine_tokenizer(tokenizer: Tokenizer) -> Any:
    engine = optional("llguidance", "grammar")
    try:
        return engine.LLTokenizer(tokenizer.library.to_str(), tokenizer.vocab_size, tokenizer.end_token)
    except ValueError as error:
        raise ValueError(f"grammars need a tokenizer whose tokens spell out bytes: {error!s:.200}") from None


def _try_apart(lark: str, what: str) -> None:
    """Compiles once in a child. The engine cannot be interrupted, and a long chain of rules overflows its stack."""
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        trial = subprocess.run(command, input=lark.encode(), capture_output=True, timeout=MAX_COMPILE_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"{what} takes over {MAX_COMPILE_SECONDS} seconds to compile") from None
    if trial.returncode < 0:
        raise ValueError(f"{what} is too deep to compile: its rules or references form too long a chain")


class Matcher:
    """Keeps the matchers of recent prefixes, so calls may come in any order, or twice, and from any thread."""

    def __init__(self, lark: str, tokenizer: Tokenizer, what: str):
        engine = optional("llguidance", "grammar")
        _try_apart(lark, what)
        limits = engine.LLParserLimits(verbose_errors=False)
        self._root = engine.LLMatcher(
            engine_tokenizer(tokenizer), lark + _OPTIONS, log_level=0, limits=limits
        )
        if self._root.is_error():
            raise ValueError(f"{what} is refused: {self._root.get_error().splitlines()[0]:.300}")
        self._end_token, self.words = tokenizer.end_token, Coding(tokenizer.vocab_size).mask_words
        self._recent: collections.OrderedDict[tuple[int, ...], tuple[Any, np.ndarray]] = (
            collections.OrderedDict()
        )
        self._lock = threading.Lock()

    def accepts(self, tokens: list[int]) -> bool:
        matcher = self._root.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def masks(self, counts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """uint32 [N, W], after the first `counts` of `tokens` [N, L]. A negative count stands for a dead beam."""
        masks = np.zeros((len(counts), self.words), np.uint32)
        with self._lock:
            for mask, count, row in zip(masks, np.asarray(counts), np.asarray(tokens), strict=True):
                if count >= 0:
                    mask[:] = self._after(tuple(row[:count].tolist()))
        return masks

    def _after(self, prefix: tuple[int, ...]) -> np.ndarray:
        if prefix not in self._recent:
            known = len(prefix) - 1 if prefix[:-1] in self._recent else 0
            matcher = (self._recent[prefix[:-1]][0] if known else self._root).deep_copy()
            matcher.consume_tokens(list(prefix[known:]))
            mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self.words]
            # A matcher that has failed allows the end token, which would look like a clean finish.
            self._recent[prefix] = matcher, 0 * mask if matcher.is_error() else mask
            if len(self._recent) > _KEPT_PREFIXES:
                self._recent.popitem(last=False)
        self._recent.move_to_end(prefix)
        return self._recent[prefix][1]
