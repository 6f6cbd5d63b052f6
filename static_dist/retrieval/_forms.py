"""The options by which one answer names several items, as a constraint around the index."""

import dataclasses
from typing import ClassVar

from static_dist._catalog import Reading
from static_dist._hub import PromptTokenizer, encode_setting
from static_dist._index import Index
from static_dist._lists import ListConstraint, ManyItems, list_length
from static_dist._trie import IndexConstraint
from static_dist.grammar import Grammar
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._options import EngineOptions
from static_dist.retrieval._reasoning import Reasoning


@dataclasses.dataclass(frozen=True, kw_only=True)
class ListForm:
    option: ClassVar[str] = "items_per_answer"

    count: int
    separator: tuple[int, ...]
    end_token: int | None  # the model's, if it reasons first

    def length(self, index: Index) -> int:
        return list_length(index, self.count, self.separator)

    def least_vocab_size(self, index: Index) -> int:
        return max(index.vocab_size, max(self.separator, default=0) + 1)

    def usable(self, index: Index, code_tokens: CodeTokens) -> CodeTokens:
        """Without the tokens that no ID may hold."""
        if index.end_token is None or not self.separator:
            return code_tokens
        cause = (
            f"items hold the first token of id_separator, {self.separator[0]}, so a list could be read in two ways; "
            "choose another id_separator"
        )
        return code_tokens.without(self.separator[:1], cause)

    def around(self, placed: IndexConstraint, code_tokens: CodeTokens) -> ManyItems:
        return ListConstraint.of(placed, self.count, self.separator, code_tokens.layout, self.end_token)


Form = ListForm


def read_form(
    allowed: Index | Grammar,
    options: EngineOptions,
    tokenizer: PromptTokenizer | None,
    reasoning: Reasoning | None,
) -> Form | None:
    """The items of a list stand apart as those of a history do. But names often hold a comma, and seldom a new line."""
    count = options.answers.items_per_answer
    if count is None:
        return None
    if not isinstance(allowed, Index):
        raise ValueError("items_per_answer applies to an index only")
    wording = options.prompts
    reading = allowed.reading or Reading()
    between = wording.id_separator
    if between is None:
        between = "\n" if reading.tokenizer is not None and tokenizer is not None else ""
    text = wording.id_suffix + between + wording.id_prefix
    text = text.removesuffix(reading.text_prefix) or text  # which each ID brings
    separator = encode_setting(tokenizer, "id_separator", text)
    if reading.tokenizer is not None and text:  # alone, SentencePiece would put a space before it
        word, both = (encode_setting(tokenizer, "id_separator", "a" + ending) for ending in ("", text))
        separator = both[len(word) :] if both[: len(word)] == word else separator
    return ListForm(
        count=count,
        separator=tuple(separator),
        end_token=reasoning.tokenizer.end_token if reasoning else None,
    )
