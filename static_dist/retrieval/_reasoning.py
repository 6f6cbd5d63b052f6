"""Reasoning first, with its delimiter given as text."""

import dataclasses
from collections.abc import Sequence

from static_dist._constraint import Constraint, reason_first
from static_dist._hub import PromptTokenizer, Tokenizer, encode_setting, load_tokenizer, require_tokenizer
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._options import PromptOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reasoning:
    delimiter: list[int]
    budget: int
    tokenizer: Tokenizer

    @classmethod
    def read(
        cls,
        options: PromptOptions,
        answer_prefix: Sequence[int],
        tokenizer: PromptTokenizer | None,
        end_token: int | None,
    ) -> "Reasoning | None":
        """The answer's prefix becomes the end of the delimiter, so that it still stands just before the answer."""
        if options.reasoning_delimiter is None or options.reasoning_budget is None:
            return None
        tokenizer = require_tokenizer(tokenizer, "reasoning_delimiter")
        return cls(
            delimiter=[
                *encode_setting(tokenizer, "reasoning_delimiter", options.reasoning_delimiter),
                *answer_prefix,
            ],
            budget=int(options.reasoning_budget),
            tokenizer=load_tokenizer(tokenizer, end_token),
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
