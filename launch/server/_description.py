"""The server's OpenAPI description. The forms of a request and an answer are the engine's."""

from http import HTTPStatus
from typing import Annotated, Any

from pydantic import Field

from static_dist.retrieval import AnswerForm, json_schemas

Schema = dict[str, Any]

_STRING = {"type": "string"}
_REFUSALS = {
    HTTPStatus.BAD_REQUEST: "The body is not strict JSON.",
    HTTPStatus.UNAUTHORIZED: "The bearer token is missing or wrong.",
    HTTPStatus.REQUEST_TIMEOUT: "The body arrived too slowly.",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "The body is too large.",
    HTTPStatus.UNPROCESSABLE_ENTITY: "The request cannot be answered. `detail` names the key.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is starting, stopping or overloaded. See `Retry-After`.",
}


class ServedAnswer(AnswerForm):
    version: Annotated[
        str, Field(description="Of the index that gave the answer: the digest that `inspect` shows.")
    ]


def describe_api(*, needs_token: bool) -> Schema:
    security: list[Schema] = [{"bearer": []}] if needs_token else []
    status = _json(_one_string("status"))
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
            "schemas": json_schemas(ServedAnswer) | {"Refusal": _one_string("detail")},
        },
    }


def _one_string(name: str) -> Schema:
    return {"type": "object", "properties": {name: _STRING}, "required": [name]}


def _responses(content: Schema, *refusals: HTTPStatus) -> Schema:
    responses = {"200": {"description": "Success.", "content": content}}
    for status in refusals:
        responses[str(status.value)] = {"description": _REFUSALS[status], "content": _json(_named("Refusal"))}
    return responses


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
