"""The HTTP routes. None of them writes anything."""

import asyncio
import hashlib
import hmac
import json
import time
from collections.abc import Callable
from http import HTTPStatus

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from static_dist.launch.server._body import BodyReader
from static_dist.launch.server._description import describe_api
from static_dist.launch.server._intake import Intake
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._reporting import Refusal, log_failure

_CLIENT_HUNG_UP = 499  # nginx's number for it. It is counted, and reaches nobody
_REFUSAL_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


def make_app(
    intake: Callable[[], Intake], bodies: BodyReader, metrics: Metrics, token: bytes | None
) -> FastAPI:
    """`intake` raises a `Refusal` that says why, if the server is not ready."""
    routes = _Routes(intake, bodies, metrics, token)
    # FastAPI's own pages of documentation would load their scripts from other hosts.
    app = FastAPI(openapi_url=None, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_exception_handler(Refusal, _refuse)
    # These are plain routes: the engine checks a request, so a model of it here would check it twice.
    app.add_route("/v1/retrieve", routes.retrieve, methods=["POST"])
    app.add_route("/healthz", routes.health, methods=["GET"])
    app.add_route("/readyz", routes.ready, methods=["GET"])
    app.add_route("/metrics", routes.metrics, methods=["GET"])
    app.add_route("/openapi.json", routes.description, methods=["GET"])
    return app


class _Routes:
    def __init__(
        self, intake: Callable[[], Intake], bodies: BodyReader, metrics: Metrics, token: bytes | None
    ):
        self._intake = intake
        self._metrics = metrics
        self._bodies = bodies
        # Digests are compared, so that the time does not even tell the token's length.
        self._token_digest = None if token is None else hashlib.sha256(token).digest()

    async def retrieve(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            response = await self._answer(request)
            self._metrics.seconds["total"].observe(time.perf_counter() - started)
        except Refusal as refusal:
            response = await _refuse(request, refusal)
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_HUNG_UP)
        except Exception as error:  # uvicorn would log its message
            log_failure("A request", error)
            response = _json({"detail": "the request failed; see the log"}, HTTPStatus.INTERNAL_SERVER_ERROR)
        self._metrics.requests.labels(response.status_code).inc()
        return response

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

    async def _answer(self, request: Request) -> Response:
        self._authorize(request)
        intake = self._intake()
        intake.refuse_if_full()
        body = await self._bodies.read(request)
        hung_up = asyncio.ensure_future(request.receive())  # after the body, that is all that can come
        answer = asyncio.ensure_future(intake.answer(body))
        try:
            await asyncio.wait([answer, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
            answer.cancel()
        if not answer.done():
            raise ClientDisconnect
        return _json(answer.result())

    def _authorize(self, request: Request) -> None:
        if self._token_digest is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(token.strip().encode("latin-1")).digest()
        if not hmac.compare_digest(digest, self._token_digest) or scheme.lower() != "bearer":
            raise Refusal(HTTPStatus.UNAUTHORIZED, "send the server's token as 'Authorization: Bearer TOKEN'")


async def _refuse(request: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, Refusal)
    response = _json({"detail": refusal.detail}, refusal.status)
    response.headers.update(_REFUSAL_HEADERS.get(refusal.status, {}))
    return response


def _json(value: object, status: HTTPStatus = HTTPStatus.OK) -> Response:
    try:
        text = json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:  # JSON has no NaN and no infinity, so they become null
        text = json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), separators=(",", ":"))
    return Response(text, status.value, media_type="application/json")
