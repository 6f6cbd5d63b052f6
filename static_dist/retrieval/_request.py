"""The one form of a request and of its answer. The checks, the OpenAPI description and the manual follow from it."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict  # pydantic reads Python's own only from 3.12 on

from static_dist._base import MAX_LENGTH
from static_dist._index import Index
from static_dist._rules import MAX_ALLOW
from static_dist._search import MAX_BEAM_SIZE

MAX_PROMPT_TOKENS = 2**13
MAX_PROMPT_CHARACTERS = 64 * MAX_PROMPT_TOKENS  # so that a huge text is refused without tokenizing it
MAX_ITEM_IDS = 2**13  # in a history, to exclude, as candidates or as targets
MAX_NAMES = 2**10  # of subsets, fields or values
DIGEST_BYTES = 8
PLACEHOLDER = "{history}"


def _whole(value: object) -> object:
    """A data frame writes 10 as 10.0 if its column has gaps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_plain_json(value: object) -> Any:
    """The chat template is the checkpoint's, so it gets a copy with no objects of the caller's in it."""
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"must hold only what JSON can: {error}") from None
    return json.loads(_TEXT.validate_python(text))


def _as_message(message: dict[str, Any]) -> dict[str, Any]:
    if message.get("content") is None and not message.get("tool_calls"):
        raise ValueError('must look like {"role": "user", "content": "..."}, and has no content')
    return {key: value for key, value in message.items() if value is not None}


def _with_own_lists(values: dict[str, Any]) -> dict[str, Any]:
    """Which types a value may have is for the rules to say."""
    return {name: list(each) if isinstance(each, list) else each for name, each in values.items()}


_List = Field(strict=True, fail_fast=True)
_Unordered = BeforeValidator(
    lambda value: sorted(value, key=str) if isinstance(value, set | frozenset) else value
)
_OneOrMany = BeforeValidator(lambda value: [value] if type(value) in (str, int) else value)
_EmptyIsAbsent = AfterValidator(lambda value: value or None)

Text = Annotated[str, Field(strict=True, max_length=MAX_PROMPT_CHARACTERS)]
ItemId = Text | StrictInt
_Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_whole)]
_Tokens = Annotated[list[Annotated[int, Field(strict=True, ge=0, lt=2**31), BeforeValidator(_whole)]], _List]
_Items = Annotated[list[ItemId], _List]
_Names = Annotated[
    list[Text],
    _List,
    Field(max_length=MAX_NAMES),
    _Unordered,
    AfterValidator(lambda names: [*dict.fromkeys(names)] or None),
]
_TEXT = pydantic.TypeAdapter(Text)


@pydantic.with_config(extra="allow")
class Message(TypedDict):
    role: Text
    content: NotRequired[Text | list[dict[str, Any]] | None]


@pydantic.with_config(extra="forbid")
class TextCandidate(TypedDict):
    text: Text


_SomeItems = Annotated[_Items, Field(max_length=MAX_ITEM_IDS)]
_Texts = Annotated[list[TextCandidate], _List, Field(max_length=MAX_ITEM_IDS)]
_Candidates = Annotated[_SomeItems | _Texts, _Unordered]
_Switch = Annotated[StrictBool, _EmptyIsAbsent]
# Held as an int32 array, since a file may have millions of requests.
_Prompt = Annotated[
    _Tokens,
    Field(max_length=MAX_PROMPT_TOKENS),
    AfterValidator(lambda tokens: np.array(tokens, np.int32)),
]
_Messages = Annotated[
    list[Annotated[Message, AfterValidator(_as_message)]],
    _List,
    Field(min_length=1),
    AfterValidator(_as_plain_json),
]
_JsonObject = Annotated[dict[Text, Any], AfterValidator(_as_plain_json), _EmptyIsAbsent]
_Values = Annotated[
    dict[Text, Any], Field(max_length=MAX_NAMES), AfterValidator(_with_own_lists), _EmptyIsAbsent
]
_Width = Annotated[int, Field(strict=True, ge=1, le=MAX_BEAM_SIZE), BeforeValidator(_whole)]


def _key(kind: str, description: str, *, role: str = "", needs: str = "") -> Any:
    """An optional key. `kind` ends the sentence "It must be", and `needs` is a key without which it means nothing.

    The `role` is "prompt", for the keys of which a request has at most one; "rule", for those that say which items
    are allowed; or "items", for others that mean nothing without an index.
    """
    metadata = {"title": kind, "description": description, "role": role, "needs": needs}
    return dataclasses.field(default=None, metadata=metadata)


@pydantic.with_config(extra="forbid")
@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """It has one of `prompt`, `text` and `messages`, or a `history`, alone or beside `text` or `messages`."""

    id: ItemId | None = _key("a string or an integer", "The answer repeats it.")
    prompt: _Prompt | None = _key(
        "a list of integers from 0 to 2**31 - 1", "The prompt, as the model's tokens.", role="prompt"
    )
    text: Text | None = _key("a string", "The prompt, as text for the tokenizer.", role="prompt")
    messages: _Messages | None = _key(
        'a list of one or more like {"role": "user", "content": "..."}',
        "The prompt, as a chat for the checkpoint's template.",
        role="prompt",
    )
    chat_template_kwargs: _JsonObject | None = _key(
        'an object, such as {"enable_thinking": false}',
        "More values for the chat template, as in transformers.",
        needs="messages",
    )
    continue_final_message: _Switch | None = _key(
        "true or false", "The answer continues the last message, as in transformers.", needs="messages"
    )
    history: _SomeItems | None = _key(
        "a list of item ids",
        "Their IDs replace `{history}` in `text` or `messages`, or else in the prompt template.",
    )
    exclude_history: _Switch | None = _key(
        "true or false", "Adds the history to `exclude`.", role="items", needs="history"
    )
    subset: Text | _Names | None = _key(
        "a string or a list of strings",
        "The subset to search, or several, for the items that are in all of them.",
        role="rule",
    )
    exclude: Annotated[_SomeItems, _Unordered, _EmptyIsAbsent] | None = _key(
        "a list of item ids", "The items to leave out.", role="rule"
    )
    allow: Annotated[_Items, Field(max_length=MAX_ALLOW), _Unordered] | None = _key(
        "a list of item ids", "The only items that may be found. An empty list allows none.", role="rule"
    )
    prefix: Annotated[_Tokens, Field(max_length=MAX_LENGTH), _EmptyIsAbsent] | None = _key(
        "a list of codes, which are integers of at least 0",
        "An ID must begin with them. The scores still cover the whole ID.",
        role="rule",
    )
    where: Text | None = _key(
        "a string", "An SQL condition over the index's fields: `price < $most`.", role="rule"
    )
    boost: Text | None = _key(
        "a string",
        "An SQL expression whose number is added to each item's log-probability: `0.3 * ln(1 + bid)`.",
        role="rule",
    )
    values: _Values | None = _key(
        'an object, such as {"most": 30}', "What the `$names` in `where` and `boost` stand for.", role="rule"
    )
    candidates: _Candidates | None = _key(
        'a list, all item ids or all like {"text": "..."}',
        "They are scored and ranked, in place of a search.",
    )
    k: _Count | None = _key(
        "an integer of at least 1", "The most results to give. If it is above the beam, it widens the beam."
    )
    beam_size: _Width | None = _key(
        f"an integer from 1 to {MAX_BEAM_SIZE:,}",
        "The beam's width for this request, up to `max_beam_size`.",
    )
    exact: StrictBool | None = _key(
        "true or false", "Whether to widen the beam until the first `k` results are certain."
    )
    max_per: Annotated[dict[Text, _Count], Field(max_length=MAX_NAMES), _EmptyIsAbsent] | None = _key(
        'an object of integers of at least 1, such as {"brand": 2}',
        "The most results that may share one value of a field.",
        role="items",
    )
    fields: _Names | None = _key(
        "a list of names", "The fields to give with each result's items.", role="items"
    )
    target: Annotated[_SomeItems, _Unordered, _OneOrMany] | None = _key(
        "an item id, or a list of them", "The right items. Only `evaluate` uses it."
    )

    def given(self, *roles: str) -> dict[str, Any]:
        """The keys that the request has, with their values: all of them, or those with these roles."""
        keys = (key for key, about in KEYS.items() if not roles or about["role"] in roles)
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    def rules(self) -> dict[str, Any]:
        rules = self.given("rule")
        if self.exclude_history and self.history:
            rules["exclude"] = list(dict.fromkeys([*(self.exclude or ()), *self.history]))
        return rules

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


KEYS = {field.name: field.metadata for field in dataclasses.fields(Request)}
_REQUEST = pydantic.TypeAdapter(Request)


def _about(description: str) -> Any:
    return Field(description=description)


_Number = float | None  # over HTTP, null stands for a number that is not finite


@pydantic.with_config(extra="forbid")
class ListEntry(TypedDict):
    tokens: list[int]
    items: list[str | int]
    fields: NotRequired[list[dict[str, Any]]]
    text: NotRequired[str]


_Entries = list[ListEntry]


@pydantic.with_config(extra="forbid")
class Result(TypedDict):
    tokens: Annotated[
        list[int],
        _about("The ID, in the index's own codes. With a `list`, the whole output, in the model's tokens."),
    ]
    score: Annotated[_Number, _about("Its log-probability, plus any boost.")]
    items: NotRequired[
        Annotated[
            list[str | int],
            _about("The items that have this ID and that the request allows, the largest boost first."),
        ]
    ]
    model_score: NotRequired[Annotated[_Number, _about("With a boost: the score without it.")]]
    boost: NotRequired[Annotated[_Number, _about("With a boost: that of the first item.")]]
    fields: NotRequired[
        Annotated[
            list[dict[str, Any]],
            _about("With `fields`: an object for each of `items`. Times are ISO 8601 text."),
        ]
    ]
    text: NotRequired[Annotated[str, _about("If the ID is a text and there is a tokenizer.")]]
    reasoning: NotRequired[
        Annotated[str, _about("If the model reasons first: what it wrote before its answer.")]
    ]
    log_prob: NotRequired[Annotated[_Number, _about("For a sample: its log-probability as it was drawn.")]]
    log_kept: NotRequired[
        Annotated[_Number, _about("For a sample: the log of the probability that the masks kept.")]
    ]
    list: NotRequired[
        Annotated[
            _Entries,
            _about(
                "If an output names several items: the `tokens` and `items` of each ID, in the order written."
            ),
        ]
    ]


class HistorySkipped(TypedDict):
    unknown: list[str | int]
    oldest: int


class Rejected(TypedDict):
    candidate: str | int | TextCandidate
    reason: Literal["unknown", "not allowed", "impossible"]


@pydantic.with_config(extra="forbid")
class AnswerForm(TypedDict):
    id: NotRequired[Annotated[str | int, _about("If the request has one.")]]
    results: Annotated[list[Result], _about("Best first.")]
    certain: Annotated[int, _about("How many of the leading results are provably the best.")]
    history_skipped: NotRequired[
        Annotated[
            HistorySkipped,
            _about('If the prompt leaves out items of the history: `{"unknown": ["x"], "oldest": 3}`.'),
        ]
    ]
    rejected: NotRequired[
        Annotated[list[Rejected], _about("With `candidates`: those that could not be ranked, and why.")]
    ]
    effective_size: NotRequired[
        Annotated[_Number, _about("For samples: how many unbiased ones they are worth.")]
    ]
    saw_nan: NotRequired[Annotated[bool, _about("`true` if the model gave NaN, and otherwise absent.")]]


def json_schemas(answer: type = AnswerForm) -> dict[str, dict[str, Any]]:
    """The JSON Schemas of `Request`, of `answer` and of their parts, by name, as OpenAPI's components."""
    forms: Any = [(0, "validation", _REQUEST), (1, "validation", pydantic.TypeAdapter(answer))]
    schemas = pydantic.TypeAdapter.json_schemas(forms, ref_template="#/components/schemas/{model}")[1][
        "$defs"
    ]
    schemas["Request"]["examples"] = [{"id": "u1", "prompt": [1, 2, 3], "k": 10}]

    def having(key: str, *, without: tuple[str, ...]) -> dict[str, Any]:
        absent = {other: {"type": "null"} for other in without}
        return {"required": [key], "properties": {key: {"not": {"type": "null"}}} | absent}

    schemas["Request"]["oneOf"] = [
        having("prompt", without=("text", "messages", "history")),
        having("text", without=("prompt", "messages")),
        having("messages", without=("prompt", "text")),
        having("history", without=("prompt", "text", "messages")),
    ]
    schemas["Answer"] = schemas.pop(answer.__name__)
    return schemas


def parse_request(fields: object, index: Index | None) -> Request:
    """A checked copy, so that the caller is free to change `fields`. `index` is None under a grammar."""
    if not isinstance(fields, Mapping):
        raise ValueError(f'expected {{"id": ..., "prompt": [...]}}, got {fields!r:.60}')
    if unknown := [key for key in fields if key not in KEYS]:
        raise ValueError(f"unknown key {unknown[0]!r:.60}; the keys are {', '.join(KEYS)}")
    if fields.get("id", "") is None:  # any other null counts as absent
        raise ValueError(f"id must be {KEYS['id']['title']}, not None")
    plain = {key: _plain(value) for key, value in fields.items()}
    try:
        request = _REQUEST.validate_python(plain)
    except pydantic.ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        errors = [each | {"loc": each["loc"][1:]} for each in error.errors() if each["loc"][0] == key]
        raise ValueError(_explain(key, KEYS[key]["title"], plain[key], errors)) from None
    given = request.given()
    prompts = [key for key in given if KEYS[key]["role"] == "prompt"]
    if "history" in given and prompts in ([], ["prompt"]):  # tokens have no place for it
        prompts.append("history")
    if not prompts:
        raise ValueError("the key 'prompt' is missing; give that, or 'text', 'messages' or 'history'")
    if len(prompts) > 1:
        raise ValueError(f"give only one of {prompts[0]!r} and {prompts[1]!r}")
    for key in given:
        if (needed := KEYS[key]["needs"]) and needed not in given:
            raise ValueError(f"{key} applies to a request with {needed}")
    if request.candidate_texts and (stray := list(request.given("rule", "items"))):
        raise ValueError(f"{stray[0]} applies to items, and these candidates are texts")
    _check_names(request, index)
    return request


def _check_names(request: Request, index: Index | None) -> None:
    """The subsets and fields that the request names outright must be the index's."""
    if index is None:
        if stray := [*(() if request.history is None else ["history"]), *request.given("rule", "items")]:
            raise ValueError(f"{stray[0]} applies to an index only")
        if request.candidate_items:
            raise ValueError('candidates: item ids apply to an index only; write a text as {"text": "..."}')
        return
    for name in [request.subset] if isinstance(request.subset, str) else request.subset or ():
        index.outline.subset_bit(name)
    for key, names in (("max_per", request.max_per), ("fields", request.fields)):
        try:
            index.contents.check_fields(list(names or ()))
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None


def check_text(name: str, text: object) -> str:
    try:
        return _TEXT.validate_python(text)
    except pydantic.ValidationError as error:
        raise ValueError(_explain(name, "a string", text, error.errors())) from None


def _plain(value: object) -> object:
    """Arrays and tuples as lists, and NumPy's numbers and strings as Python's."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if not isinstance(value, list | tuple | set | frozenset) or set(map(type, value)) <= {str, int}:
        return list(value) if isinstance(value, tuple) else value
    entries = [entry.item() if isinstance(entry, np.generic) else entry for entry in value]
    return set(entries) if isinstance(value, set | frozenset) else entries


def _explain(key: str, kind: str, value: object, errors: list[ErrorDetails]) -> str:
    """One sentence from pydantic's errors, of which a union has one for each member. The deepest says most."""

    def place_of(error: ErrorDetails) -> str:
        place = key
        within: Any = value
        for step in error["loc"]:  # the other steps name the members of unions
            if step in (
                range(len(within))
                if isinstance(within, list)
                else within
                if isinstance(within, Mapping)
                else ()
            ):
                place += f"[{step!r:.60}]"
                within = within[step]
        return place

    telling = ("too_long", "string_too_long", "string_unicode", "value_error")
    error = max(errors, key=lambda error: (error["type"] in telling, place_of(error).count("[")))
    place = place_of(error)
    found = error["input"]
    match error["type"]:
        case "too_long":
            return f"{place} has at most {error['ctx']['max_length']:,} entries, not {len(found):,}"
        case "string_too_long":
            return f"{place} has at most {error['ctx']['max_length']:,} characters, not {len(found):,}"
        case "string_unicode":
            half = next(each for each in found if "\ud800" <= each <= "\udfff")
            return f"{place} holds {half!a}, half of a surrogate pair, which is not a character"
        case "value_error":
            return f"{place} {error['ctx']['error']}"
    return f"{key} must be {kind}, {'not' if place == key else f'and {place} is'} {found!r:.60}"


def _as_json(value: object) -> object:
    """A Python caller's `values` may hold dates and the like."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
