"""Checks the value of each key of a request by itself, and copies it, so that the caller is free to change it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from static_dist._base import MAX_LENGTH, check_integer, is_integer

MAX_PROMPT_TOKENS = 2**13
MAX_PROMPT_CHARACTERS = 64 * MAX_PROMPT_TOKENS  # so that a huge text is refused without tokenizing it
MAX_ITEM_IDS = 2**13  # in a history, to exclude, as candidates or as targets
MAX_ALLOWED_ITEMS = 1_000_000
MAX_NAMES = 2**10  # of subsets, fields or values

ItemId = str | int
Message = dict[str, Any]
TextCandidate = dict[str, str]  # {"text": ...}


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


def _check_list(name: str, value: object, entries: str, most: int | None = None) -> list[Any]:
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list of {entries}, not {value!r:.60}")
    if most is not None and len(value) > most:
        raise ValueError(f"{name} has at most {most:,} items, not {len(value):,}")
    return list(value)


def _check_mapping(name: str, value: object, example: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{name} must look like {example}, not {value!r:.60}")
    if len(value) > MAX_NAMES:
        raise ValueError(f"{name} has at most {MAX_NAMES:,} names, not {len(value):,}")
    return {check_text(f"{name}: a name", key): entry for key, entry in value.items()}


def _check_count(name: str, value: object) -> int:
    """A data frame writes 10 as 10.0 if its column has gaps."""
    return check_integer(name, int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def _check_tokens(name: str, value: object, *, unit: str, most: int) -> np.ndarray:
    tokens = _check_list(name, value, f"{unit}s")
    if len(tokens) > most:
        raise ValueError(f"a {name} has at most {most:,} {unit}s, not {len(tokens):,}")
    for token in tokens:
        is_number = type(token) in (int, float) or is_integer(token)
        if not is_number or not 0 <= token < 2**31 or token % 1:
            raise ValueError(f"{name} {unit} {token!r:.60} is not an integer from 0 to 2**31 - 1")
    return np.array(tokens, np.int32)


def _check_item_ids(name: str, value: object, most: int = MAX_ITEM_IDS) -> list[ItemId]:
    items = _check_list(name, value, "item ids", most)
    types = set(map(type, items))
    if types <= {int} or (types == {str} and all(map(str.isascii, items))):  # a long list is usually so
        return items
    for item in items:
        if not isinstance(item, str) and type(item) is not int and not is_integer(item):
            raise ValueError(f"{name}: item id {item!r:.60} is neither a string nor an integer")
    return [check_text(f"{name}: an item id", item) if isinstance(item, str) else int(item) for item in items]


def _listed(value: object) -> object:
    """Where order means nothing, a set will do."""
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _check_names(name: str, value: object) -> list[str] | None:
    names = _check_list(name, _listed(value), "names", MAX_NAMES)
    return list(dict.fromkeys(check_text(f"{name}: a name", each) for each in names)) or None


def _check_subset(value: object) -> str | list[str] | None:
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return _check_names("subset", value)
    if not isinstance(value, str):
        raise ValueError(f"subset must be a string or a list of strings, not {value!r:.60}")
    return check_text("subset", value)


def _check_candidates(value: object) -> list[ItemId] | list[TextCandidate]:
    example = '{"text": "..."}'
    candidates = _check_list("candidates", _listed(value), f"item ids, or of {example}", MAX_ITEM_IDS)
    if not any(isinstance(candidate, Mapping) for candidate in candidates):
        return _check_item_ids("candidates", candidates)
    for number, candidate in enumerate(candidates):
        if not isinstance(candidate, Mapping) or list(candidate) != ["text"]:
            raise ValueError(
                f"candidates must be all item ids or all like {example}, "
                f"and candidates[{number}] is {candidate!r:.60}"
            )
    return [{"text": check_text("candidates: a text", candidate["text"])} for candidate in candidates]


def _check_values(value: object) -> dict[str, Any] | None:
    """Which types a value may have is for the rules to say."""
    values = _check_mapping("values", value, '{"most": 30}')
    return {name: list(each) if isinstance(each, list) else each for name, each in values.items()} or None


def _check_max_per(value: object) -> dict[str, int] | None:
    limits = _check_mapping("max_per", value, '{"brand": 2}')
    return {name: _check_count(f"max_per[{name!r:.60}]", most) for name, most in limits.items()} or None


def _check_target(value: object) -> list[ItemId]:
    is_one = isinstance(value, str) or is_integer(value)
    return _check_item_ids("target", [value] if is_one else _listed(value))


def _as_plain_json(name: str, value: object) -> Any:
    """The chat template is the checkpoint's, so it gets a copy with no objects of the caller's in it."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"{name} must hold only what JSON can: {error}") from None
    return json.loads(check_text(name, text))


def _check_template_kwargs(value: object) -> dict[str, Any] | None:
    name = "chat_template_kwargs"
    return _as_plain_json(name, _check_mapping(name, value, '{"enable_thinking": false}')) or None


def _check_switch(name: str, value: object) -> bool | None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be true or false, not {value!r:.60}")
    return bool(value) or None


def _check_messages(value: object) -> list[Message]:
    example = '{"role": "user", "content": "..."}'
    messages = _as_plain_json("messages", _check_list("messages", value, example))
    if not messages:
        raise ValueError("messages must hold at least one message")
    for number, message in enumerate(messages):
        if not (
            isinstance(message, dict)
            and isinstance(message.get("role"), str)
            and (isinstance(message.get("content"), str | list) or message.get("tool_calls"))
        ):
            raise ValueError(f"messages[{number}] must look like {example}, not {message!r:.60}")
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


# A check gives None for a value that asks for nothing. An empty `allow` is not one: it allows no item.
CHECKS: dict[str, Callable[[object], Any]] = {
    "id": _check_id,
    "prompt": lambda value: _check_tokens("prompt", value, unit="token", most=MAX_PROMPT_TOKENS),
    "text": lambda value: check_text("text", value),
    "messages": _check_messages,
    "chat_template_kwargs": _check_template_kwargs,
    "continue_final_message": lambda value: _check_switch("continue_final_message", value),
    "history": lambda value: _check_item_ids("history", value),
    "subset": _check_subset,
    "exclude": lambda value: _check_item_ids("exclude", _listed(value)) or None,
    "allow": lambda value: _check_item_ids("allow", _listed(value), MAX_ALLOWED_ITEMS),
    "prefix": lambda value: _check_tokens("prefix", value, unit="code", most=MAX_LENGTH).tolist() or None,
    "candidates": _check_candidates,
    "where": lambda value: check_text("where", value),
    "boost": lambda value: check_text("boost", value),
    "values": _check_values,
    "k": lambda value: _check_count("k", value),
    "max_per": _check_max_per,
    "fields": lambda value: _check_names("fields", value),
    "target": _check_target,
}
