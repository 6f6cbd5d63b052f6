"""Spells a history of item ids as those items' IDs, inside a template."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

from static_dist._hub import PromptTokenizer, encode_setting, require_tokenizer
from static_dist._index import Index
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._request_values import ItemId, check_text
from static_dist.retrieval._requests import HistorySkipped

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

    def tokens(self, history: Sequence[ItemId], room: int) -> tuple[list[int], HistorySkipped | None]:
        """The prompt, and what it leaves out: the unknown items, and the oldest if it would be longer than `room`."""
        found = [
            self.code_tokens.of(codes) if codes is not None and self.code_tokens.can_spell(codes) else None
            for codes in self.index._history_ids(list(history))
        ]
        ids = [one_id for one_id in found if one_id is not None]
        unknown = list(
            dict.fromkeys(item for item, one_id in zip(history, found, strict=True) if one_id is None)
        )
        if unknown and not ids:
            raise ValueError(f"history: none of its items is in the index, such as {unknown[0]!r:.60}")
        count = min(len(ids), max(1, room))  # an item takes a token at least
        tokens = self.spelled(ids[len(ids) - count :])
        if len(tokens) > room and count > 1:
            fitting = bisect.bisect(
                range(1, count), room, key=lambda newest: len(self.spelled(ids[-newest:]))
            )
            count = max(1, fitting)  # if not even one fits, the caller refuses the prompt
            tokens = self.spelled(ids[-count:])
        oldest = len(ids) - count
        return tokens, {"unknown": unknown, "oldest": oldest} if unknown or oldest else None

    def spelled(self, ids: list[list[int]]) -> list[int]:
        """Where the IDs can be written as text, the prompt is tokenized whole, as it was in training."""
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
