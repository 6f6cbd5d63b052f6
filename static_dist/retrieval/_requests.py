"""The one form of request, and the checks on it that need neither a model nor a tokenizer."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from static_dist._base import check_integer, is_integer
from static_dist._index import Index
from static_dist._trie import check_request_rules

MAX_PROMPT_TOKENS = 2**13
MAX_PROMPT_CHARACTERS = 64 * MAX_PROMPT_TOKENS  # so that a huge text is refused without tokenizing it
MAX_ITEM_IDS = 2**13  # in a history, or to exclude
DIGEST_BYTES = 8
PROMPT_KEYS = ("prompt", "text", "messages", "history")
KEYS = ("id", *PROMPT_KEYS, "subset", "exclude", "k")

ItemId = str | int
Message = dict[str, Any]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Exactly one of `prompt`, `text`, `messages` and `history` is set."""

    id: str | int | None = None
    prompt: np.ndarray | None = None  # int32 [tokens]
    text: str | None = None
    messages: list[Message] | None = None
    history: list[ItemId] | None = None
    subset: str | None = None
    exclude: list[ItemId] | None = None
    k: int | None = None

    def digest(self) -> bytes:
        values = [getattr(self, key) for key in KEYS]
        return hashlib.sha256(json.dumps(values, default=np.ndarray.tolist).encode()).digest()[:DIGEST_BYTES]


@dataclasses.dataclass(frozen=True, slots=True)
class ReadyRequest:
    """A request that has passed every check, and so can be answered."""

    request: Request
    tokens: np.ndarray  # int32: all that the model reads before its answer
    number: int  # its place among the requests; with the seed, that fixes its draws


def parse_request(fields: object, index: Index | None) -> Request:
    """`index` is None under a grammar. A key whose value is null counts as absent, except `id`."""
    if not isinstance(fields, Mapping):
        raise ValueError(f'expected {{"id": ..., "prompt": [...]}}, got {fields!r:.60}')
    if unknown := [key for key in fields if key not in KEYS]:
        raise ValueError(f"unknown key {unknown[0]!r:.60}; the keys are {', '.join(KEYS)}")
    given = {key: _CHECKS[key](value) for key, value in fields.items() if value is not None or key == "id"}
    prompts = [key for key in PROMPT_KEYS if key in given]
    if not prompts:
        raise ValueError("the key 'prompt' is missing; give that, or 'text', 'messages' or 'history'")
    if len(prompts) > 1:
        raise ValueError(f"give only one of {prompts[0]!r} and {prompts[1]!r}")
    request = Request(**given)
    if index is None:
        if request.history is not None:
            raise ValueError("history applies to an index only")
        if request.subset is not None or request.exclude:
            raise ValueError("subset and exclude apply to an index only")
    elif request.subset is not None or request.exclude:
        check_request_rules(index, request.subset, request.exclude)
    return request


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise ValueError(f"{name} must be a string, not {text!r:.60}")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{name} has at most {MAX_PROMPT_CHARACTERS:,} characters, not {len(text):,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} holds {text[error.start]!a}, half of a surrogate pair, which is not a character"
        ) from None
    return str(text)


def _check_id(value: object) -> str | int:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int | np.integer) and is_integer(value):
        return int(value)
    raise ValueError(f"id must be a string or an integer, not {value!r:.60}")


def _check_list(name: str, value: object, entries: str) -> list[Any]:
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list of {entries}, not {value!r:.60}")
    return list(value)


def _check_prompt(value: object) -> np.ndarray:
    tokens = _check_list("prompt", value, "tokens")
    if len(tokens) > MAX_PROMPT_TOKENS:
        raise ValueError(f"a prompt has at most {MAX_PROMPT_TOKENS:,} tokens, not {len(tokens):,}")
    for token in tokens:
        is_number = type(token) in (int, float) or is_integer(token)
        if not is_number or not 0 <= token < 2**31 or token % 1:
            raise ValueError(f"prompt token {token!r:.60} is not an integer from 0 to 2**31 - 1")
    return np.array(tokens, np.int32)


def _check_item_ids(name: str, value: object) -> list[ItemId]:
    items = _check_list(name, value, "item ids")
    if len(items) > MAX_ITEM_IDS:
        raise ValueError(f"{name} has at most {MAX_ITEM_IDS:,} items, not {len(items):,}")
    for item in items:
        if not isinstance(item, str) and type(item) is not int and not is_integer(item):
            raise ValueError(f"{name}: item id {item!r:.60} is neither a string nor an integer")
    return [check_text(f"{name}: an item id", item) if isinstance(item, str) else int(item) for item in items]


def _check_exclude(value: object) -> list[ItemId] | None:
    listed = sorted(value, key=str) if isinstance(value, set | frozenset) else value
    return _check_item_ids("exclude", listed) or None


def _check_k(value: object) -> int:
    """A data frame writes 10 as 10.0 if its column has gaps."""
    return check_integer("k", int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def _check_messages(value: object) -> list[Message]:
    example = '{"role": "user", "content": "..."}'
    messages = _check_list("messages", value, example)
    try:
        text = json.dumps(messages, ensure_ascii=False)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"messages must hold only what JSON can: {error}") from None
    # The template is the checkpoint's, so it gets a copy with no objects of the caller's in it.
    messages = json.loads(check_text("messages", text))
    if not messages:
        raise ValueError("messages must hold at least one message")
    for number, message in enumerate(messages):
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str) or message.get("tool_calls"))
        ):
            raise ValueError(f"messages[{number}] must look like {example}, not {message!r:.60}")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


_CHECKS: dict[str, Callable[[object], Any]] = {
    "id": _check_id,
    "prompt": _check_prompt,
    "text": lambda value: check_text("text", value),
    "messages": _check_messages,
    "history": lambda value: _check_item_ids("history", value),
    "subset": lambda value: check_text("subset", value),
    "exclude": _check_exclude,
    "k": _check_k,
}
