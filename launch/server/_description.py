"""The server's OpenAPI description. The request's keys are the Retriever's; only their forms are given here."""

from http import HTTPStatus
from typing import Any

from static_dist.retrieval import _REQUEST_KEYS as REQUEST_KEYS

Schema = dict[str, Any]

_PROMPT_KEYS = ("prompt", "text", "messages", "history")
_STRING = {"type": "string"}
_NUMBER = {"type": ["number", "null"]}  # null stands for a number that is not finite
_COUNT = {"type": "integer", "minimum": 1}
_TOKEN = {"type": "integer", "minimum": 0, "maximum": 2**31 - 1}
_ITEM_ID = {"type": ["string", "integer"]}


def _list_of(entry: Schema) -> Schema:
    return {"type": "array", "items": entry}


def _object(properties: dict[str, Schema], *required: str) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _about(text: str, schema: Schema) -> Schema:
    return {"description": text} | schema


_KEY_SCHEMAS = {
    "id": _about("Echoed in the answer.", _ITEM_ID),
    "prompt": _about("The prompt, as token ids.", _list_of(_TOKEN)),
    "text": _about("The prompt, as text.", _STRING),
    "messages": _about(
        "The prompt, as a chat for the checkpoint's template.",
        _list_of(_object({"role": _STRING, "content": {"type": ["string", "array", "null"]}}, "role")),
    ),
    "chat_template_kwargs": _about("More values for the chat template.", {"type": "object"}),
    "continue_final_message": _about("The answer continues the last message.", {"type": "boolean"}),
    "history": _about("Item ids, whose IDs are put into the prompt template.", _list_of(_ITEM_ID)),
    "subset": _about("The name of a subset to search, or several.", {"anyOf": [_STRING, _list_of(_STRING)]}),
    "exclude": _about("Item ids to leave out.", _list_of(_ITEM_ID)),
    "allow": _about("Only these item ids may be found.", _list_of(_ITEM_ID)),
    "prefix": _about("Only IDs that begin with these codes may be found.", _list_of(_TOKEN)),
    "candidates": _about(
        "Item ids or texts to score, in place of a search.",
        {"anyOf": [_list_of(_ITEM_ID), _list_of(_object({"text": _STRING}, "text"))]},
    ),
    "where": _about("A SQL condition over the index's fields, such as `price < $most`.", _STRING),
    "boost": _about("A SQL expression over the index's fields, which is added to the score.", _STRING),
    "values": _about("The value of each `$name` in `where` and `boost`.", {"type": "object"}),
    "k": _about("The most results to give.", _COUNT),
    "max_per": _about(
        "For a field's name, the most results that may share one value of it.",
        {"type": "object", "additionalProperties": _COUNT},
    ),
    "fields": _about("The fields to give with each result's items.", _list_of(_STRING)),
    "target": _about("Ignored; `evaluate` reads it.", {"anyOf": [_ITEM_ID, _list_of(_ITEM_ID)]}),
}
_RESULT = {
    "tokens": _about("The ID's codes.", _list_of(_TOKEN)),
    "score": _about("The log-probability, plus any boost.", _NUMBER),
    "items": _about("The allowed items that have this ID.", _list_of(_ITEM_ID)),
    "model_score": _about("With a boost: the score without it.", _NUMBER),
    "boost": _NUMBER,
    "fields": _about("For each of `items`, the fields that were asked for.", _list_of({"type": "object"})),
    "text": _about("If the IDs are texts.", _STRING),
    "reasoning": _about("What the model wrote before its answer.", _STRING),
    "log_prob": _about("With sampling: the model's log-probability.", _NUMBER),
    "log_kept": _about("With sampling: the log of the probability that the masks kept.", _NUMBER),
}
_ANSWER = {
    "id": _ITEM_ID,
    "results": _about("Best first.", _list_of(_object(_RESULT, "score") | {"additionalProperties": False})),
    "certain": _about("So many leading results are provably the best.", {"type": "integer", "minimum": 0}),
    "version": _about("Of the index that gave the answer: the digest that `inspect` shows.", _STRING),
    "rejected": _about(
        "The candidates that got no score.",
        _list_of(_object({"candidate": {}, "reason": _STRING}, "candidate", "reason")),
    ),
    "history_skipped": _about(
        "The items of the history that were left out: the unknown ones, and how many of the oldest.",
        _object({"unknown": _list_of(_ITEM_ID), "oldest": {"type": "integer"}}, "unknown", "oldest"),
    ),
    "effective_size": _about("With sampling: the effective number of samples.", _NUMBER),
    "saw_nan": _about("The model gave NaN for some token.", {"type": "boolean"}),
}
_REFUSALS = {
    HTTPStatus.BAD_REQUEST: "The body is not strict JSON.",
    HTTPStatus.UNAUTHORIZED: "The bearer token is missing or wrong.",
    HTTPStatus.REQUEST_TIMEOUT: "The body arrived too slowly.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "The body is too large.",
    HTTPStatus.UNPROCESSABLE_ENTITY: "The request cannot be answered. `detail` names the key.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is starting, stopping or overloaded. See `Retry-After`.",
}


def describe_api(*, needs_token: bool) -> Schema:
    security: list[Schema] = [{"bearer": []}] if needs_token else []
    status = _json(_object({"status": _STRING}, "status"))
    return {
        "openapi": "3.1.0",
        "info": {"title": "static-dist serve", "version": "1"},
        "paths": {
            "/v1/retrieve": {
                "post": {
                    "operationId": "retrieve",
                    "summary": "Answers one request with ranked items.",
                    "security": security,
                    "requestBody": {"required": True, "content": _json(_named("Request"))},
                    "responses": _responses(_json(_named("Answer")), *_REFUSALS),
                }
            },
            "/healthz": {
                "get": {"summary": "Whether the process is alive.", "responses": _responses(status)}
            },
            "/readyz": {
                "get": {
                    "summary": "Whether it takes requests.",
                    "responses": _responses(status, HTTPStatus.SERVICE_UNAVAILABLE),
                }
            },
            "/metrics": {
                "get": {
                    "summary": "Metrics, for Prometheus.",
                    "security": security,
                    "responses": _responses({"text/plain": {"schema": _STRING}}, HTTPStatus.UNAUTHORIZED),
                }
            },
        },
        "components": {
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
            "schemas": {
                "Request": _request_schema(),
                "Answer": _object(_ANSWER, "results", "certain", "version") | {"additionalProperties": False},
                "Refusal": _object({"detail": _STRING}, "detail"),
            },
        },
    }


def _request_schema() -> Schema:
    return {
        "description": "It has exactly one of `prompt`, `text`, `messages` and `history`.",
        "type": "object",
        "properties": {key: _KEY_SCHEMAS[key] for key in REQUEST_KEYS},
        "additionalProperties": False,
        "oneOf": [{"required": [key]} for key in _PROMPT_KEYS],
        "examples": [{"id": "u1", "prompt": [1, 2, 3], "k": 10}],
    }


def _responses(content: Schema, *refusals: HTTPStatus) -> Schema:
    responses = {"200": {"description": "Success.", "content": content}}
    for status in refusals:
        responses[str(status.value)] = {"description": _REFUSALS[status], "content": _json(_named("Refusal"))}
    return responses


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
