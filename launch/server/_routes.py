"""The HTTP routes. None of them writes anything."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect

from static_dist.launch.server import _chat
from static_dist.launch.server._body import BodyReader
from static_dist.launch.server._description import describe_api
from static_dist.launch.server._intake import Answered, Intake, Translate, as_sent
from static_dist.launch.server._lookups import describe_item, describe_server
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._reporting import Refusal, log_failure

_CLIENT_HUNG_UP = 499  # nginx's number for it. It is counted, and reaches nobody
_REFUSAL_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
_OPENAI_PATHS = ("/v1/chat/completions", "/v1/models")


class _AnyText(PathConvertor):
    regex = "(?s:.*)"  # an item id may hold slashes and line breaks


register_url_convertor("any_text", _AnyText())


def make_app(
    intake: Callable[[], Intake],
    bodies: BodyReader,
    metrics: Metrics,
    token: bytes | None,
    limits: dict[str, Any],
) -> FastAPI:
    """`intake` raises a `Refusal` that says why, if the server is not ready. `limits` are for `/v1/info`."""
    routes = _Routes(intake, bodies, metrics, token, limits)
    # FastAPI's own pages of documentation would load their scripts from other hosts.
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_exception_handler(Refusal, _refuse)
    # These are plain routes: the engine checks a request, so a model of it here would check it twice.
    app.add_route("/v1/retrieve", routes.retrieve, methods=["POST"])
    app.add_route("/v1/chat/completions", routes.chat, methods=["POST"])
    app.add_route("/v1/models", routes.models, methods=["GET"])
    app.add_route("/v1/items/{id:any_text}", routes.item, methods=["GET"])
    app.add_route("/v1/info", routes.info, methods=["GET"])
    app.add_route("/healthz", routes.health, methods=["GET"])
    app.add_route("/readyz", routes.ready, methods=["GET"])
    app.add_route("/metrics", routes.metrics, methods=["GET"])
    app.add_route("/openapi.json", routes.description, methods=["GET"])
    return app


class _Routes:
    def __init__(
        self,
        intake: Callable[[], Intake],
        bodies: BodyReader,
        metrics: Metrics,
        token: bytes | None,
        limits: dict[str, Any],
    ):
        self._intake = intake
        self._metrics = metrics
        self._bodies = bodies
        self._limits = limits
        self._started = int(time.time())
        # Digests are compared, so that the time does not even tell the token's length.
        self._token_digest = None if token is None else hashlib.sha256(token).digest()

    async def retrieve(self, request: Request) -> Response:
        return await self._counted(request, as_sent, lambda answered: _json(answered.answer))

    async def chat(self, request: Request) -> Response:
        return await self._counted(request, _chat.as_request, _chat_reply)

    async def models(self, request: Request) -> Response:
        self._authorize(request)
        return _json(_chat.model_list(self._started))

    async def item(self, request: Request) -> Response:
        self._authorize(request)
        version = self._intake().version
        try:
            return _json(await asyncio.to_thread(describe_item, version, request.path_params["id"]))
        except Refusal:
            raise
        except Exception as error:
            raise Refusal.of_error(error) from None

    async def info(self, request: Request) -> Response:
        self._authorize(request)
        return _json(describe_server(self._intake().version, self._limits))

    async def health(self, request: Request) -> Response:
        return _json({"status": "alive"})

    async def ready(self, request: Request) -> Response:
        self._intake()
        return _json({"status": "ready"})

    async def metrics(self, request: Request) -> Response:
        self._authorize(request)
        return Response(self._metrics.text(), media_type=prometheus.CONTENT_TYPE_LATEST)

    async def description(self, request: Request) -> Response:
        self._authorize(request)
        return _json(describe_api(needs_token=self._token_digest is not None))

    async def _counted(
        self, request: Request, translate: Translate, reply: Callable[[Answered], Response]
    ) -> Response:
        started = time.perf_counter()
        try:
            response = reply(await self._answer(request, translate))
            self._metrics.seconds["total"].observe(time.perf_counter() - started)
        except Refusal as refusal:
            response = await _refuse(request, refusal)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_HUNG_UP)
        except Exception as error:  # uvicorn would log its message
            log_failure("A request", error)
            response = await _refuse(
                request, Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed; see the log")
            )
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _answer(self, request: Request, translate: Translate) -> Answered:
        self._authorize(request)
        intake = self._intake()
        intake.refuse_if_full()
        body = await self._bodies.read(request)
        hung_up = asyncio.ensure_future(request.receive())  # after the body, that is all that can come
        answer = asyncio.ensure_future(intake.answer(body, translate))
        try:
            await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
            answer.cancel()
        if not answer.done():
            raise ClientDisconnect
        return answer.result()

    def _authorize(self, request: Request) -> None:
        if self._token_digest is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
        if not hmac.compare_digest(digest, self._token_digest) or scheme.lower() != "bearer":
            raise Refusal(HTTPStatus.UNAUTHORIZED, "send the server's token as 'Authorization: Bearer TOKEN'")


async def _refuse(request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, Refusal)
    if request.scope["path"] in _OPENAI_PATHS:
        response = _json(*_chat.error(refusal))
    else:
        response = _json({"detail": refusal.detail}, refusal.status)
    response.headers.update(_REFUSAL_HEADERS.get(refusal.status, {}))
    return response


def _chat_reply(answered: Answered) -> Response:
    """No result is final until the search has ended, so a stream's events all leave at once."""
    whole = _chat.completion(answered.answer, len(answered.ready.tokens))
    if not answered.sent.get("stream"):
        return _json(whole)
    events = [*map(_json_text, _chat.chunks(whole, answered.sent)), "[DONE]"]
    return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")


def _json(value: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    return Response(_json_text(value), status.value, media_type="application/json")


def _json_text(value: object) -> str:
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:  # JSON has no NaN and no infinity, so they become null
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), separators=(",", ":"))
