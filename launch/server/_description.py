"""The server's OpenAPI description. The forms of a request and an answer are the engine's."""

from http import HTTPStatus
from typing import Annotated, Any

from pydantic import Field

from static_dist.launch.server import _chat
from static_dist.retrieval import AnswerForm, json_schemas

Schema = dict[str, Any]


def _object(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def _list(entry: Schema) -> Schema:
    return {"type": "array", "items": entry}


_STRING: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}
_BOOLEAN: Schema = {"type": "boolean"}
_OBJECT: Schema = {"type": "object"}
_VERSIONS = {"version": _STRING, "model_version": _STRING}
_CHOICE = _object(
    {"index": _INTEGER, "message": _object({"role": _STRING, "content": _STRING}), "finish_reason": _STRING}
)
_COMPLETION = _object(
    {"id": _STRING, "object": _STRING, "created": _INTEGER, "model": _STRING, "choices": _list(_CHOICE)}
    | _VERSIONS
)
_MODELS = _object({"object": _STRING, "data": _list(_object({"id": _STRING}))})
_CHAT_ERROR = _object(
    {"error": _object({"message": _STRING, "type": _STRING}, param={"type": ["string", "null"]})}
)
_ITEM = _object(
    {
        "item": {"type": ["string", "integer"]},
        "status": {"enum": ["served", "withheld", "removed"]},
        "ids": _list(_list(_INTEGER)),
        **_VERSIONS,
    },
    fields=_list(_OBJECT),
    subsets=_list(_STRING),
    cause=_STRING,
)
_INFO = _object(
    {"software": _OBJECT, "processes": _INTEGER, "limits": _OBJECT} | _VERSIONS,
    items=_INTEGER,
    withheld_items=_INTEGER,
    fields=_OBJECT,
    subsets=_list(_STRING),
)
_REFUSALS = {
    HTTPStatus.BAD_REQUEST: "The body is not strict JSON, or is a chat call that cannot be answered.",
    HTTPStatus.UNAUTHORIZED: "The bearer token is missing or wrong.",
    HTTPStatus.NOT_FOUND: "The index has no such item, and remembers none.",
    HTTPStatus.REQUEST_TIMEOUT: "The body arrived too slowly.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "The body is too large.",
    HTTPStatus.UNPROCESSABLE_ENTITY: "The request cannot be answered. `detail` names the key.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is starting, stopping or overloaded. See `Retry-After`.",
}


class ServedAnswer(AnswerForm):
    version: Annotated[
        str, Field(description="Of the index that gave the answer: the digest that `inspect` shows.")
    ]
    model_version: Annotated[
        str, Field(description="Of the model that gave the answer: a digest of its files.")
    ]


def describe_api(*, needs_token: bool) -> Schema:
    security: list[Schema] = [{"bearer": []}] if needs_token else []
    status = _json(_object({"status": _STRING}))
    schemas = json_schemas(ServedAnswer)
    refusals = [status for status in _REFUSALS if status is not HTTPStatus.NOT_FOUND]
    for_chats = [status for status in refusals if status is not HTTPStatus.UNPROCESSABLE_ENTITY]
    for_lookups = (HTTPStatus.UNAUTHORIZED, HTTPStatus.SERVICE_UNAVAILABLE)
    stream = {"text/event-stream": {"schema": {"type": "object", "properties": {"data": _STRING}}}}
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
                    "responses": _responses(_json(_named("Answer")), *refusals),
                }
            },
            "/v1/chat/completions": {
                "post": {
                    "operationId": "chat",
                    "summary": "Answers a call in OpenAI's form. The choices are the results, best first.",
                    "security": security,
                    "requestBody": {"required": True, "content": _json(_chat_call(schemas["Request"]))},
                    "responses": _responses(_json(_COMPLETION) | stream, *for_chats, refusal="ChatError"),
                }
            },
            "/v1/models": {
                "get": {
                    "operationId": "models",
                    "summary": "Lists the one model, in OpenAI's form.",
                    "security": security,
                    "responses": _responses(_json(_MODELS), HTTPStatus.UNAUTHORIZED, refusal="ChatError"),
                }
            },
            "/v1/items/{id}": {
                "get": {
                    "operationId": "item",
                    "summary": "An item's IDs, fields and subsets, or that it was removed or is withheld.",
                    "security": security,
                    "parameters": [{"name": "id", "in": "path", "required": True, "schema": _STRING}],
                    "responses": _responses(_json(_ITEM), HTTPStatus.NOT_FOUND, *for_lookups),
                }
            },
            "/v1/info": {
                "get": {
                    "operationId": "info",
                    "summary": "The server's versions, limits, fields and subsets.",
                    "security": security,
                    "responses": _responses(_json(_INFO), *for_lookups),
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
            "schemas": schemas | {"Refusal": _object({"detail": _STRING}), "ChatError": _CHAT_ERROR},
        },
    }


def _chat_call(request: Schema) -> Schema:
    """The parameters that have an effect. OpenAI's others are taken at their defaults."""
    own = {key: request["properties"][key] for key in ("messages", *_chat.EXTRA_KEYS)}
    theirs = {
        "model": _STRING,
        "n": _INTEGER | {"minimum": 1},
        "stream": _BOOLEAN,
        "stream_options": _object({}, include_usage=_BOOLEAN),
    }
    return {"type": "object", "properties": own | theirs, "required": ["messages"]}


def _responses(content: Schema, *refusals: HTTPStatus, refusal: str = "Refusal") -> Schema:
    responses = {"200": {"description": "Success.", "content": content}}
    for status in refusals:
        responses[str(status.value)] = {"description": _REFUSALS[status], "content": _json(_named(refusal))}
    return responses


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
