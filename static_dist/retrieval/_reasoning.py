"""Reasoning first, with its delimiter given as text."""

import dataclasses
from collections.abc import Sequence

from static_dist._base import check_integer
from static_dist._constraint import Constraint, reason_first
from static_dist._hub import PromptTokenizer, Tokenizer, encode_setting, load_tokenizer, require_tokenizer
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._request_values import check_text


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reasoning:
    delimiter: list[int]
    budget: int
    tokenizer: Tokenizer

    @classmethod
    def read(
        cls,
        delimiter: str | None,
        budget: int | None,
        *,
        answer_prefix: Sequence[int],
        tokenizer: PromptTokenizer | None,
        end_token: int | None,
    ) -> "Reasoning | None":
        """The answer's prefix becomes the end of the delimiter, so that it still stands just before the answer."""
        if delimiter is None and budget is None:
            return None
        if not delimiter or budget is None:
            raise ValueError("reasoning_delimiter and reasoning_budget go together")
        tokenizer = require_tokenizer(tokenizer, "reasoning_delimiter")
        tokens = encode_setting(
            tokenizer, "reasoning_delimiter", check_text("reasoning_delimiter", delimiter)
        )
        return cls(
            delimiter=[*tokens, *answer_prefix],
            budget=check_integer("reasoning_budget", budget, 0),
            tokenizer=load_tokenizer(tokenizer.source, end_token),
        )

    @property
    def length(self) -> int:
        """The most tokens before the answer."""
        return self.budget + len(self.delimiter)

    def before(self, answer: Constraint, code_tokens: CodeTokens, vocab_size: int) -> Constraint:
        """`vocab_size` is the model's, whose last rows may be padding that no text has."""
        return reason_first(
            answer,
            delimiter=self.delimiter,
            budget=self.budget,
            vocab_size=max(min(vocab_size, self.tokenizer.vocab_size), code_tokens.span),
            end_token=self.tokenizer.end_token if answer.end_token is None else None,
            **code_tokens.keywords(),
        )

    def text(self, tokens: list[int]) -> str:
        """What a whole result has before its delimiter."""
        size = len(self.delimiter)
        end = next(at for at in range(self.budget + 1) if tokens[at : at + size] == self.delimiter)
        return self.tokenizer.decode(tokens[:end])
