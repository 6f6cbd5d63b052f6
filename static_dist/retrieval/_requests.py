"""The one form of request, and the checks on it that need neither a model nor a tokenizer."""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from static_dist._index import Index
from static_dist._trie import PreparedRules
from static_dist.retrieval._request_values import CHECKS, ItemId, Message, TextCandidate

DIGEST_BYTES = 8
KEYS = tuple(CHECKS)
PROMPT_KEYS = ("prompt", "text", "messages", "history")
RULE_KEYS = ("subset", "exclude", "allow", "prefix", "where", "boost", "values")
_ITEM_KEYS = (*RULE_KEYS, "max_per", "fields")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """Exactly one of `prompt`, `text`, `messages` and `history` is set."""

    id: str | int | None = None
    prompt: np.ndarray | None = None  # int32 [tokens]
    text: str | None = None
    messages: list[Message] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    history: list[ItemId] | None = None
    subset: str | list[str] | None = None
    exclude: list[ItemId] | None = None
    allow: list[ItemId] | None = None
    prefix: list[int] | None = None
    candidates: list[ItemId] | list[TextCandidate] | None = None
    where: str | None = None
    boost: str | None = None
    values: dict[str, Any] | None = None
    k: int | None = None
    max_per: dict[str, int] | None = None
    fields: list[str] | None = None
    target: list[ItemId] | None = None

    def given(self, keys: tuple[str, ...] = KEYS) -> dict[str, Any]:
        """Those of `keys` that the request has, with their values."""
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    @property
    def candidate_texts(self) -> list[str]:
        """Each text among the candidates, once."""
        return list(dict.fromkeys(each["text"] for each in self.candidates or () if isinstance(each, dict)))

    @property
    def candidate_items(self) -> list[ItemId]:
        """Each item id among the candidates, once. To an index, 7 and "7" are the same item."""
        return list(
            {str(each): each for each in self.candidates or () if not isinstance(each, dict)}.values()
        )

    def to_json(self) -> str:
        return json.dumps(self.given(), default=_as_json)

    def digest(self) -> bytes:
        return hashlib.sha256(self.to_json().encode()).digest()[:DIGEST_BYTES]


class HistorySkipped(TypedDict):
    """The items of a history that its prompt leaves out."""

    unknown: list[ItemId]
    oldest: int


class Work(enum.IntEnum):
    """What the model does for a request. Requests share a batch only if it does the same for them."""

    SEARCH = enum.auto()
    SCORE_IDS = enum.auto()
    SCORE_TEXTS = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ReadyRequest:
    """A request that has passed every check, and so can be answered."""

    request: Request
    tokens: np.ndarray  # int32: all that the model reads before its answer
    number: int  # its place among the requests; with the seed, that fixes its draws
    _: dataclasses.KW_ONLY
    rules: PreparedRules | None = None  # None until they are prepared, and once they are released
    work: Work = Work.SEARCH
    to_score: np.ndarray | None = (
        None  # int32 [count, length]: IDs padded with their end token, or texts with -1
    )
    history_skipped: HistorySkipped | None = None
    widenings: int = 0  # how often it has been searched, and found to need a wider beam

    @property
    def program(self) -> tuple[Work, int]:
        """Equal for requests that can share a batch."""
        return self.work, self.widenings

    @property
    def sequences(self) -> np.ndarray:
        """`to_score`, of a request that is not searched for."""
        assert self.to_score is not None
        return self.to_score


def parse_request(fields: object, index: Index | None) -> Request:
    """`index` is None under a grammar. A key whose value is null counts as absent, except `id`."""
    if not isinstance(fields, Mapping):
        raise ValueError(f'expected {{"id": ..., "prompt": [...]}}, got {fields!r:.60}')
    if unknown := [key for key in fields if key not in KEYS]:
        raise ValueError(f"unknown key {unknown[0]!r:.60}; the keys are {', '.join(KEYS)}")
    given = {key: CHECKS[key](value) for key, value in fields.items() if value is not None or key == "id"}
    prompts = [key for key in PROMPT_KEYS if key in given]
    if not prompts:
        raise ValueError("the key 'prompt' is missing; give that, or 'text', 'messages' or 'history'")
    if len(prompts) > 1:
        raise ValueError(f"give only one of {prompts[0]!r} and {prompts[1]!r}")
    request = Request(**given)
    if request.messages is None and (
        stray := list(request.given(("chat_template_kwargs", "continue_final_message")))
    ):
        raise ValueError(f"{stray[0]} applies to messages only")
    if request.candidate_texts and (stray := list(request.given(_ITEM_KEYS))):
        raise ValueError(f"{stray[0]} applies to items, and these candidates are texts")
    check_names(request, index)
    return request


def check_names(request: Request, index: Index | None) -> None:
    """The subsets and fields that the request names outright must be the index's."""
    if index is None:
        if request.subset is not None or request.exclude:
            raise ValueError("subset and exclude apply to an index only")
        if stray := list(request.given(("history", *_ITEM_KEYS))):
            raise ValueError(f"{stray[0]} applies to an index only")
        if request.candidate_items:
            raise ValueError('candidates: item ids apply to an index only; write a text as {"text": "..."}')
        return
    for name in [request.subset] if isinstance(request.subset, str) else request.subset or ():
        index._outline.subset_bit(name)
    for key, names in request.given(("max_per", "fields")).items():
        try:
            index._contents.check_fields(list(names))
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None


def _as_json(value: object) -> object:
    """A Python caller's `values` may hold dates and the like."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
