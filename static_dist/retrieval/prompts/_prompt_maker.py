"""Turns any form of prompt into tokens, and checks that the model can read them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from static_dist._hub import PromptTokenizer, require_tokenizer
from static_dist.retrieval._requests import Request
from static_dist.retrieval.prompts._history import HistorySpeller


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptMaker:
    tokenizer: PromptTokenizer | None
    history: HistorySpeller | None  # None under a grammar
    ending: Sequence[int]  # put after every prompt
    vocab_size: int
    max_tokens: int
    allow_empty: bool

    def tokens(self, request: Request) -> np.ndarray:
        tokens = np.asarray(self._own_tokens(request), np.int32)
        if self.ending:
            tokens = np.concatenate([tokens, np.array(self.ending, np.int32)])
        if len(tokens) == 0 and not self.allow_empty:
            raise ValueError("the prompt has no tokens, and the checkpoint needs at least one")
        if len(tokens) > self.max_tokens:
            raise ValueError(
                f"the prompt has {len(tokens):,} tokens, and the model has room for {self.max_tokens:,} "
                "beside its answer; shorten it"
            )
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            raise ValueError(f"prompt token {outside[0]} is outside the model's {self.vocab_size:,} tokens")
        return tokens

    def _own_tokens(self, request: Request) -> Sequence[int] | np.ndarray:
        if request.prompt is not None:
            return request.prompt
        if request.text is not None:
            return require_tokenizer(self.tokenizer, "text").encode(request.text, add_special_tokens=True)
        if request.messages is not None:
            return require_tokenizer(self.tokenizer, "messages").encode_chat(request.messages)
        assert request.history is not None and self.history is not None
        return self.history.tokens(request.history)
