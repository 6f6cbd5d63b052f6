"""From a request's bytes to its JSON value, within limits of size, time and depth."""

import asyncio
import collections
import json
import math
import re
from http import HTTPStatus
from typing import Any

from starlette.requests import Request

from static_dist.launch.server._reporting import Refusal

MAX_DEPTH = 32
_UNCOUNTED_BYTES = 2**16  # of each body, so that large uploads cannot crowd out ordinary requests
_LARGEST_BODIES_AT_ONCE = 16
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


class BodyReader:
    """Bounds the size of a body, the time that it takes to arrive, and the memory of all that are arriving."""

    def __init__(self, max_bytes: int, seconds: float):
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._free_bytes = _LARGEST_BODIES_AT_ONCE * max_bytes

    async def read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        counted = 0
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
                    more = max(0, len(body) - _UNCOUNTED_BYTES) - counted
                    if more > self._free_bytes:
                        raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "too many large bodies are arriving")
                    self._free_bytes -= more
                    counted += more
        except TimeoutError:
            detail = f"the body did not arrive within {self._seconds:g} s (--body_timeout)"
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, detail) from None
        finally:
            self._free_bytes += counted
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            detail = f"the body may have at most {self._max_bytes:,} bytes (--max_body_bytes)"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)


def parse_body(body: bytes) -> Any:
    """Strict JSON in UTF-8: no NaN, no key given twice, no half of a surrogate pair, and no deep nesting."""
    try:
        text = body.decode("utf-8-sig")
        value = json.loads(text, object_pairs_hook=_without_duplicates)
        if isinstance(value, dict):
            has_escapes = bool(_SURROGATE_ESCAPE.search(text))
            for key, entry in value.items():
                _check_entry(key, entry, has_escapes=has_escapes)
    except RecursionError:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the body is not valid JSON: {error}") from None
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!a:.60} is given twice")
    return fields


def _check_entry(key: str, entry: object, *, has_escapes: bool) -> None:
    """Walks the entry one level of nesting at a time."""
    level = [key, entry]
    for _ in range(MAX_DEPTH):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                if has_escapes and _SURROGATE.search(value):
                    raise ValueError(f"{key!a:.60} holds half of a surrogate pair, which is not a character")
            elif isinstance(value, float):
                if not math.isfinite(value):
                    raise ValueError(f"{key!a:.60} holds {value}, which is not a finite number")
            elif isinstance(value, list):
                below += value
            elif isinstance(value, dict):
                below += [*value, *value.values()]
        if not below:
            return
        level = below
    raise ValueError(f"{key!a:.60} is nested more than {MAX_DEPTH} deep")
