"""Turns any form of prompt into tokens, and checks that the model can read them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from static_dist._hub import PromptTokenizer, require_tokenizer
from static_dist.retrieval._requests import HistorySkipped, Request
from static_dist.retrieval.prompts._history import PLACEHOLDER, HistorySpeller


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptMaker:
    tokenizer: PromptTokenizer | None
    history: HistorySpeller | None  # None under a grammar
    ending: Sequence[int]  # put after every prompt
    vocab_size: int
    max_tokens: int  # that the model has room for
    limit: int | None  # a server's `max_prompt_tokens`
    allow_empty: bool

    def __post_init__(self) -> None:
        """Refuses a template beside which no history could be answered."""
        if self.history is not None and self.history.format.prompt_template != PLACEHOLDER:
            index = self.history.index
            one_id = index.length if index.end_token is None else 1
            length = len(self.history.spelled([[]])) + one_id + len(self.ending)
            self._check_length("prompt_template, with one item,", length)

    def tokens(self, request: Request, room: int | None = None) -> tuple[np.ndarray, HistorySkipped | None]:
        """A history is cut to fit, and to at most `room` tokens."""
        skipped = None
        if request.history is None:
            own = self._own_tokens(request)
        else:
            assert self.history is not None
            most = min(size for size in (self.max_tokens, self.limit, room) if size is not None)
            own, skipped = self.history.tokens(request.history, most - len(self.ending))
        tokens = np.concatenate([np.asarray(own, np.int32), np.array(self.ending, np.int32)])
        if len(tokens) == 0 and not self.allow_empty:
            raise ValueError("the prompt has no tokens, and the checkpoint needs at least one")
        self._check_length("the prompt", len(tokens))
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocab_size)]):
            raise ValueError(f"prompt token {outside[0]} is outside the model's {self.vocab_size:,} tokens")
        return tokens, skipped

    def _check_length(self, what: str, length: int) -> None:
        if length > self.max_tokens:
            raise ValueError(
                f"{what} has {length:,} tokens, and the model has room for {self.max_tokens:,} "
                "beside its answer; shorten it"
            )
        if self.limit is not None and length > self.limit:
            raise ValueError(
                f"{what} has {length:,} tokens, and max_prompt_tokens is {self.limit:,}; shorten it"
            )

    def _own_tokens(self, request: Request) -> Sequence[int] | np.ndarray:
        if request.prompt is not None:
            return request.prompt
        if request.text is not None:
            return require_tokenizer(self.tokenizer, "text").encode(request.text, add_special_tokens=True)
        assert request.messages is not None
        return require_tokenizer(self.tokenizer, "messages").encode_chat(
            request.messages,
            template_kwargs=request.chat_template_kwargs,
            continue_final_message=bool(request.continue_final_message),
        )
