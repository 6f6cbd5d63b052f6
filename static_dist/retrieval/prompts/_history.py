"""Spells a history of item ids as those items' IDs, inside a template."""

import dataclasses
from collections.abc import Callable, Sequence

from static_dist._hub import PromptTokenizer, encode_setting, require_tokenizer
from static_dist._index import Index
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._request_values import ItemId, check_text

PLACEHOLDER = "{history}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class HistoryFormat:
    prompt_template: str
    id_prefix: str
    id_suffix: str
    id_separator: str | None  # None stands for ", " between texts, and for nothing between codes

    def check(self, tokenizer: PromptTokenizer | None) -> None:
        settings = {name: text for name, text in dataclasses.asdict(self).items() if text is not None}
        for name, text in settings.items():
            if check_text(name, text) not in ("", PLACEHOLDER):
                require_tokenizer(tokenizer, name)
        if self.prompt_template.count(PLACEHOLDER) != 1:
            raise ValueError(
                f"prompt_template must hold {PLACEHOLDER} once, not {self.prompt_template!r:.60}"
            )

    def around(self, count: int, default_separator: str = "") -> list[str]:
        """The `count + 1` texts that stand before, between and after `count` IDs."""
        before, _, after = self.prompt_template.partition(PLACEHOLDER)
        if count == 0:
            return [before + after]
        separator = default_separator if self.id_separator is None else self.id_separator
        between = self.id_suffix + separator + self.id_prefix
        return [before + self.id_prefix, *[between] * (count - 1), self.id_suffix + after]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HistorySpeller:
    index: Index
    format: HistoryFormat
    code_tokens: CodeTokens
    tokenizer: PromptTokenizer | None
    decode: Callable[[Sequence[int]], str] | None  # set if the index's IDs are texts

    def tokens(self, history: Sequence[ItemId]) -> list[int]:
        """Where the IDs can be written as text, the prompt is tokenized whole, as it was in training."""
        ids = [self.code_tokens.of(one_id) for one_id in self._ids(history)]
        if self.tokenizer is None:
            return [token for one_id in ids for token in one_id]
        names = self.tokenizer.added_names
        if all(token in names for one_id in ids for token in one_id):
            spelled = ["".join(names[token] for token in one_id) for one_id in ids]
            pieces = self.format.around(len(ids))
        elif self.decode is not None:
            prefix = self.index._reading.text_prefix if self.index._reading else ""
            spelled = [self.decode(one_id).removeprefix(prefix) for one_id in ids]
            pieces = self.format.around(len(ids), default_separator=", ")
        else:
            return self._spliced(self.tokenizer, ids)
        text = "".join(piece + one_id for piece, one_id in zip(pieces, [*spelled, ""], strict=True))
        return self.tokenizer.encode(check_text("the history's prompt", text), add_special_tokens=True)

    def _spliced(self, tokenizer: PromptTokenizer, ids: list[list[int]]) -> list[int]:
        """For codes on ordinary tokens, or on tokens with no name, which text would not give back."""
        before, after = tokenizer.surrounding_tokens
        tokens = list(before)
        for piece, one_id in zip(self.format.around(len(ids)), [*ids, []], strict=True):
            tokens += encode_setting(tokenizer, "prompt_template", piece) + one_id
        return tokens + after

    def _ids(self, history: Sequence[ItemId]) -> list[list[int]]:
        """An item that has several IDs is spelled as the first."""
        found = self.index._ids_of_batch(list(history))
        for item, ids in zip(history, found, strict=True):
            if not ids:
                raise ValueError(f"history: the item {item!r:.60} is not in the index, so it has no ID")
        return [ids[0] for ids in found]
