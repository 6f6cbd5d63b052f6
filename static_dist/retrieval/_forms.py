"""The options by which one answer names several items, as a constraint around the index."""

import dataclasses
from typing import ClassVar

from static_dist._catalog import Reading
from static_dist._hub import PromptTokenizer, encode_setting, require_tokenizer
from static_dist._index import Index
from static_dist._lists import ListConstraint, ManyItems, list_length
from static_dist._trie import IndexConstraint
from static_dist.grammar import DEFAULT_LENGTH, CatalogSchema, Grammar, catalog_schema, schema_text
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._options import AnswerOptions, EngineOptions, PromptOptions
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class SchemaForm:
    option: ClassVar[str] = "json_schema"

    text: str
    max_length: int
    compiled: CatalogSchema = dataclasses.field(repr=False)

    def length(self, index: Index) -> int:
        return self.compiled.length(index)

    def least_vocab_size(self, index: Index) -> int:
        return self.compiled.schema.tokenizer.vocab_size

    def usable(self, index: Index, code_tokens: CodeTokens) -> CodeTokens:
        if not code_tokens.is_identity:
            raise ValueError(
                "json_schema needs a model that writes the tokenizer's tokens, with no offsets or map"
            )
        return code_tokens.without(
            self.compiled.unwritable, "names hold a token that cannot be written in JSON"
        )

    def around(self, placed: IndexConstraint, code_tokens: CodeTokens) -> ManyItems:
        return self.compiled.over(placed)


Form = ListForm | SchemaForm


def read_form(
    allowed: Index | Grammar,
    options: EngineOptions,
    tokenizer: PromptTokenizer | None,
    reasoning: Reasoning | None,
) -> Form | None:
    answers = options.answers
    if answers == AnswerOptions():
        return None
    if not isinstance(allowed, Index):
        raise ValueError("items_per_answer and json_schema apply to an index only")
    if answers.json_schema is not None:
        text = schema_text(answers.json_schema)
        max_length = DEFAULT_LENGTH if answers.max_length is None else answers.max_length
        compiled = catalog_schema(text, require_tokenizer(tokenizer, "json_schema"), allowed, max_length)
        return SchemaForm(text=text, max_length=max_length, compiled=compiled)
    assert answers.items_per_answer is not None
    return ListForm(
        count=answers.items_per_answer,
        separator=tuple(_separator(allowed.reading or Reading(), options.prompts, tokenizer)),
        end_token=reasoning.tokenizer.end_token if reasoning else None,
    )


def _separator(reading: Reading, wording: PromptOptions, tokenizer: PromptTokenizer | None) -> list[int]:
    """The items of a list stand apart as those of a history do. But names often hold a comma, and seldom a new line."""
    between = wording.id_separator
    if between is None:
        between = "\n" if reading.tokenizer is not None and tokenizer is not None else ""
    text = wording.id_suffix + between + wording.id_prefix
    text = text.removesuffix(reading.text_prefix) or text  # which each ID brings
    separator = encode_setting(tokenizer, "id_separator", text)
    if reading.tokenizer is not None and text:  # alone, SentencePiece would put a space before it
        word, both = (encode_setting(tokenizer, "id_separator", "a" + ending) for ending in ("", text))
        separator = both[len(word) :] if both[: len(word)] == word else separator
    return separator
