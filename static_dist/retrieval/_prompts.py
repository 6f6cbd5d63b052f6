"""From a request's text, chat, history or candidates to tokens that the model can read."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from static_dist._hub import PromptTokenizer, encode_setting, load_tokenizer, require_tokenizer
from static_dist._index import Index
from static_dist.grammar import Grammar
from static_dist.retrieval._options import PLACEHOLDER, PromptOptions
from static_dist.retrieval._request import HistorySkipped, ItemId, Request, check_text
from static_dist.retrieval.backends._backend import LoadedModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptMaker:
    allowed: Index | Grammar
    model: LoadedModel
    options: PromptOptions
    decode: Callable[[Sequence[int]], str] | None  # set if the IDs are texts
    limit: int | None  # a server's `max_prompt_tokens`

    def __post_init__(self) -> None:
        """Refuses a template beside which no history could be answered."""
        if isinstance(self.allowed, Index) and self.options.prompt_template != PLACEHOLDER:
            one_id = self.allowed.length if self.allowed.end_token is None else 1
            length = len(self._spelled([[]])) + one_id + len(self.model.prompt_ending)
            self._check_length("prompt_template, with one item,", length)

    def tokens(self, request: Request) -> tuple[np.ndarray, HistorySkipped | None]:
        """int32: all that the model reads before its answer. And what that leaves out of a history."""
        model = self.model
        skipped = None
        if request.history is not None:
            beside_texts = model.text_room if request.candidate_texts else None
            rooms = (
                model.max_prompt_tokens,
                self.limit,
                beside_texts.max_prompt_tokens if beside_texts else None,
            )
            own, skipped = self._history(request.history, min(filter(None, rooms)) - len(model.prompt_ending))
        elif request.text is not None:
            own = require_tokenizer(model.tokenizer, "text").encode(request.text, add_special_tokens=True)
        elif request.messages is not None:
            own = require_tokenizer(model.tokenizer, "messages").encode_chat(
                request.messages,
                template_kwargs=request.chat_template_kwargs,
                continue_final_message=bool(request.continue_final_message),
            )
        else:
            assert request.prompt is not None
            own = request.prompt
        tokens = np.concatenate([np.asarray(own, np.int32), np.array(model.prompt_ending, np.int32)])
        if len(tokens) == 0 and not model.takes_empty_prompt:
            raise ValueError("the prompt has no tokens, and the checkpoint needs at least one")
        self._check_length("the prompt", len(tokens))
        if len(outside := tokens[(tokens < 0) | (tokens >= model.vocab_size)]):
            raise ValueError(f"prompt token {outside[0]} is outside the model's {model.vocab_size:,} tokens")
        return tokens, skipped

    def _check_length(self, what: str, length: int) -> None:
        if length > self.model.max_prompt_tokens:
            raise ValueError(
                f"{what} has {length:,} tokens, and the model has room for {self.model.max_prompt_tokens:,} "
                "beside its answer; shorten it"
            )
        if self.limit is not None and length > self.limit:
            raise ValueError(
                f"{what} has {length:,} tokens, and max_prompt_tokens is {self.limit:,}; shorten it"
            )

    def _history(self, history: list[ItemId], room: int) -> tuple[list[int], HistorySkipped | None]:
        """It leaves out the unknown items, and the oldest if the prompt would be longer than `room`."""
        assert isinstance(self.allowed, Index)
        code_tokens = self.model.code_tokens
        ids = []
        unknown: dict[ItemId, None] = {}
        for item, codes in zip(history, self.allowed.history_ids(history), strict=True):
            if codes is not None and code_tokens.can_spell(codes):
                ids.append(code_tokens.of(codes))
            else:
                unknown[item] = None
        if unknown and not ids:
            raise ValueError(f"history: none of its items is in the index, such as {history[0]!r:.60}")
        count = min(len(ids), max(1, room))  # an item takes a token at least
        tokens = self._spelled(ids[len(ids) - count :])
        if len(tokens) > room and count > 1:
            fitting = bisect.bisect(
                range(1, count), room, key=lambda newest: len(self._spelled(ids[-newest:]))
            )
            count = max(1, fitting)  # if not even one fits, the prompt is refused
            tokens = self._spelled(ids[-count:])
        oldest = len(ids) - count
        return tokens, {"unknown": list(unknown), "oldest": oldest} if unknown or oldest else None

    def _spelled(self, ids: list[list[int]]) -> list[int]:
        """Where the IDs can be written as text, the prompt is tokenized whole, as it was in training."""
        tokenizer = self.model.tokenizer
        if tokenizer is None:
            return [token for one_id in ids for token in one_id]
        names = tokenizer.added_names
        if all(token in names for one_id in ids for token in one_id):
            spelled = ["".join(names[token] for token in one_id) for one_id in ids]
            pieces = self._around(len(ids))
        elif self.decode is not None:
            reading = self.allowed.reading if isinstance(self.allowed, Index) else None
            spelled = [
                self.decode(one_id).removeprefix(reading.text_prefix if reading else "") for one_id in ids
            ]
            pieces = self._around(len(ids), default_separator=", ")
        else:
            return self._spliced(tokenizer, ids)
        text = "".join(piece + one_id for piece, one_id in zip(pieces, [*spelled, ""], strict=True))
        return tokenizer.encode(check_text("the history's prompt", text), add_special_tokens=True)

    def _spliced(self, tokenizer: PromptTokenizer, ids: list[list[int]]) -> list[int]:
        """For codes on ordinary tokens, or on tokens with no name, which text would not give back."""
        before, after = tokenizer.surrounding_tokens
        tokens = list(before)
        for piece, one_id in zip(self._around(len(ids)), [*ids, []], strict=True):
            tokens += encode_setting(tokenizer, "prompt_template", piece) + one_id
        return tokens + after

    def _around(self, count: int, default_separator: str = "") -> list[str]:
        """The `count + 1` texts that stand before, between and after `count` IDs."""
        options = self.options
        before, _, after = options.prompt_template.partition(PLACEHOLDER)
        if count == 0:
            return [before + after]
        separator = default_separator if options.id_separator is None else options.id_separator
        between = options.id_suffix + separator + options.id_prefix
        return [before + options.id_prefix, *[between] * (count - 1), options.id_suffix + after]

    def candidate_texts(self, texts: Sequence[str], prompt_length: int) -> np.ndarray:
        """int32 [texts, length], padded with -1. Each has an end token, or "New" would always beat "New York"."""
        source = require_tokenizer(self.model.tokenizer, "a text among candidates").source
        room = self.model.text_room
        if room is None:
            raise ValueError(
                "texts as candidates need a checkpoint, or a model of your own that writes texts"
            )
        if prompt_length > room.max_prompt_tokens:
            raise ValueError(
                f"the prompt has {prompt_length:,} tokens, and the model has room for {room.max_prompt_tokens:,} "
                "beside texts as candidates; shorten it"
            )
        reader = load_tokenizer(source, self.allowed.end_token if self.decode else None)
        sequences = np.full((len(texts), room.length), -1, np.int32)
        for row, text, tokens in zip(sequences, texts, reader.encode(texts), strict=True):
            if len(tokens) >= room.length:
                raise ValueError(
                    f"candidates: a text has at most {room.length - 1:,} tokens, and {text!r:.60} has {len(tokens):,}"
                )
            row[: len(tokens) + 1] = [*tokens, reader.end_token]
            if row.max() >= self.model.vocab_size:
                raise ValueError(
                    f"candidates: {text!r:.60} has a token outside the model's {self.model.vocab_size:,}"
                )
        return sequences


def id_array(index: Index, item_ids: Sequence[ItemId]) -> tuple[np.ndarray, np.ndarray]:
    """For each ID of these items, its item's place in the list; and the IDs [count, length], with end tokens."""
    found = index.ids_of_batch(list(item_ids)) if len(item_ids) else []
    owners = np.repeat(np.arange(len(found)), np.array([len(ids) for ids in found], int))
    padding = [index.end_token] * index.length
    rows = [(one_id + padding)[: index.length] for ids in found for one_id in ids]
    return owners, np.array(rows, np.int32).reshape(-1, index.length)


def text_decoder(allowed: Index | Grammar, model: LoadedModel) -> Callable[[Sequence[int]], str] | None:
    """What gives an ID's text; None unless its codes are the tokenizer's own tokens."""
    reading = allowed.reading if isinstance(allowed, Index) else None
    # An index that was built from arrays does not say what they were, but texts vary in length.
    is_text = allowed.end_token is not None or (reading is not None and reading.tokenizer is not None)
    if model.tokenizer is None or not is_text or not model.code_tokens.is_identity:
        return None
    # Any end token will do for decoding, and the checkpoint need not name one.
    return load_tokenizer(model.tokenizer.source, allowed.end_token or 0).decode
