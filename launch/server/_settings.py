"""What a server is told at its start, and how it refuses a request."""

import dataclasses
from http import HTTPStatus

from static_dist._base import DamagedIndexError
from static_dist.launch.server._log import log, log_failure


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings:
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

    @classmethod
    def of_failed_check(cls, error: Exception) -> "Refusal":
        """Logs the error, unless it is the request's own fault."""
        if isinstance(error, DamagedIndexError):
            log(f"A request could not be checked: {error}")
            return cls(HTTPStatus.INTERNAL_SERVER_ERROR, "the index is damaged; see the log")
        if isinstance(error, ValueError):
            return cls(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        log_failure("A request", error)
        return cls(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed; see the log")

    def as_text(self) -> str:
        """For another process."""
        return f"{self.status.value} {self.detail}"

    @classmethod
    def from_text(cls, text: str) -> "Refusal":
        status, _, detail = text.partition(" ")
        return cls(HTTPStatus(int(status)), detail)
