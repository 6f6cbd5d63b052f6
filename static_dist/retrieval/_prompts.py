"""From a request's text, chat, history or candidates to tokens that the model can read."""

import bisect
import dataclasses
import functools
import itertools
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from static_dist._hub import PromptTokenizer, encode_setting, load_tokenizer, require_tokenizer
from static_dist._index import Index
from static_dist.grammar import Grammar
from static_dist.retrieval._options import PromptOptions
from static_dist.retrieval._request import (
    MAX_PROMPT_CHARACTERS,
    PLACEHOLDER,
    HistorySkipped,
    ItemId,
    Request,
)
from static_dist.retrieval.backends._backend import LoadedModel


class _TooManyCharactersError(ValueError):
    """A text so long that it is not worth tokenizing."""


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
            length = len(self._spelled(Request(), [[]])) + one_id + len(self.model.prompt_ending)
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
            own, skipped = self._history(request, min(filter(None, rooms)) - len(model.prompt_ending))
        elif request.prompt is None:
            own = self._encoded(request, PLACEHOLDER)  # with no history, that is text like any other
        else:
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

    def _history(self, request: Request, room: int) -> tuple[list[int], HistorySkipped | None]:
        """It leaves out the unknown items, and the oldest if the prompt would be longer than `room`."""
        history = request.history
        assert history is not None and isinstance(self.allowed, Index)
        places = sum(text.count(PLACEHOLDER) for text in self._wording(request))
        if not places:
            raise ValueError(
                f"history needs {PLACEHOLDER} in the {_wording_key(request)}, where its IDs go; "
                "to leave items out and not show them to the model, give them as exclude"
            )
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
        count = min(len(ids), max(1, room // places))  # an item takes a token at least

        @functools.cache
        def of_newest(count: int) -> list[int]:
            return self._spelled(request, ids[len(ids) - count :])

        def is_too_long(count: int) -> bool:
            try:
                return len(of_newest(count)) > room
            except _TooManyCharactersError:
                return True

        if count > 1 and is_too_long(count):
            # If not even one fits, the prompt is refused.
            count = max(1, bisect.bisect(range(1, count), False, key=is_too_long))
        oldest = len(ids) - count
        return of_newest(count), {"unknown": list(unknown), "oldest": oldest} if unknown or oldest else None

    def _wording(self, request: Request) -> list[str]:
        """The texts in which a history takes the place of `PLACEHOLDER`."""
        if request.messages is None:
            return [self.options.prompt_template if request.text is None else request.text]
        contents = [message.get("content") for message in request.messages]
        in_parts = [part.get("text") for parts in contents if isinstance(parts, list) for part in parts]
        return [text for text in (*contents, *in_parts) if isinstance(text, str)]

    def _encoded(self, request: Request, history: str) -> list[int]:
        """The tokens of the request's words, with that text for each `PLACEHOLDER`."""
        tokenizer = require_tokenizer(self.model.tokenizer, _wording_key(request))

        def filled(text: str) -> str:
            if (
                len(text) + text.count(PLACEHOLDER) * (len(history) - len(PLACEHOLDER))
                > MAX_PROMPT_CHARACTERS
            ):
                raise _TooManyCharactersError(
                    f"with the history, the prompt has over {MAX_PROMPT_CHARACTERS:,} characters; shorten it"
                )
            return text.replace(PLACEHOLDER, history)

        if request.messages is None:
            return tokenizer.encode(filled(*self._wording(request)), add_special_tokens=True)
        messages = [_with_texts(message, filled) for message in request.messages]
        return tokenizer.encode_chat(messages, **_chat_options(request))

    def _spelled(self, request: Request, ids: list[list[int]]) -> list[int]:
        """Where the IDs can be written as text, the prompt is tokenized whole, as it was in training."""
        if self.model.tokenizer is None and not request.given("prompt"):
            return [token for one_id in ids for token in one_id]
        tokenizer = require_tokenizer(self.model.tokenizer, _wording_key(request))
        names = tokenizer.added_names
        if all(token in names for one_id in ids for token in one_id):
            spelled = ["".join(names[token] for token in one_id) for one_id in ids]
            tokens = self._encoded(request, self._joined(spelled))
            if request.messages is not None and not set(tokens).issuperset(
                token for one_id in ids for token in one_id
            ):
                raise _lost_history(tokenizer, request)
            return tokens
        if self.decode is None:
            return self._spliced(tokenizer, request, ids)
        reading = self.allowed.reading if isinstance(self.allowed, Index) else None
        spelled = [self.decode(one_id).removeprefix(reading.text_prefix if reading else "") for one_id in ids]
        return self._encoded(request, self._joined(spelled, default_separator=", "))

    def _joined(self, spelled: list[str], default_separator: str = "") -> str:
        options = self.options
        separator = default_separator if options.id_separator is None else options.id_separator
        return separator.join(options.id_prefix + one_id + options.id_suffix for one_id in spelled)

    def _spliced(self, tokenizer: PromptTokenizer, request: Request, ids: list[list[int]]) -> list[int]:
        """For codes on ordinary tokens, or on tokens with no name, which text would not give back."""
        mark = f"id{secrets.token_hex(16)}"  # stands for each ID, and is in no text of the request
        history = self._joined([mark] * len(ids))

        def filled(text: str) -> str:
            return text.replace(PLACEHOLDER, history)

        if request.messages is None:
            text = filled(*self._wording(request))
            before, after = tokenizer.surrounding_tokens
        else:
            messages = [_with_texts(message, filled) for message in request.messages]
            sanitizes = tokenizer.sanitizes(request.chat_template_kwargs)
            text = "" if sanitizes else tokenizer.write_chat(messages, **_chat_options(request))
            if history not in text:
                raise _lost_history(tokenizer, request)
            before, after = [], []  # the template writes those itself
        first, *others = text.split(mark)
        tokens = before + encode_setting(tokenizer, "prompt_template", first)
        for one_id, piece in zip(itertools.cycle(ids), others):
            tokens += one_id + encode_setting(tokenizer, "prompt_template", piece)
        return tokens + after

    def candidate_texts(self, texts: Sequence[str], prompt_length: int) -> np.ndarray:
        """int32 [texts, length], padded with -1. Each has an end token, or "New" would always beat "New York"."""
        tokenizer = require_tokenizer(self.model.tokenizer, "a text among candidates")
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
        reader = load_tokenizer(tokenizer, self.allowed.end_token if self.decode else None)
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


def _wording_key(request: Request) -> str:
    return next(iter(request.given("prompt")), "prompt_template")


def _chat_options(request: Request) -> dict[str, Any]:
    return {
        "template_kwargs": request.chat_template_kwargs,
        "continue_final_message": bool(request.continue_final_message),
    }


def _with_texts(message: Any, change: Callable[[str], str]) -> Any:
    """A copy of the message, in which the content, or the text of each of its parts, is changed."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [
            part | {"text": change(text)} if isinstance(text := part.get("text"), str) else part
            for part in content
        ]
        return message | {"content": parts}
    return message if content is None else message | {"content": change(content)}


def _lost_history(tokenizer: PromptTokenizer, request: Request) -> ValueError:
    if tokenizer.sanitizes(request.chat_template_kwargs):
        return ValueError(
            "history cannot go with sanitize_control_tokens for this model's codes; "
            'add "chat_template_kwargs": {"sanitize_control_tokens": false}'
        )
    return ValueError(
        f"the chat template leaves out or changes the message that holds {PLACEHOLDER}; put it in another"
    )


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
    return load_tokenizer(model.tokenizer, allowed.end_token or 0).decode
