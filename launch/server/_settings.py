"""What a server is told at its start, and how it refuses a request."""

import dataclasses
from http import HTTPStatus


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    host: str
    port: int
    token: bytes | None = dataclasses.field(repr=False)
    max_body_bytes: int
    body_seconds: float
    max_queue: int
    stop_seconds: float
    index_folder: str | None  # None under a grammar, which never changes
    poll_seconds: float  # 0 keeps the index that the server started with
    verify_index: bool


class Refusal(Exception):
    """Ends a request with this status. The detail goes to the client alone, since it may quote the request."""

    def __init__(self, status: HTTPStatus, detail: str):
        super().__init__(status)
        self.status = status
        self.detail = detail
