"""What the server tells of itself: a log on standard error, and refusals to clients.

Nothing that a request holds is ever written to the log.
"""

import sys
import time
import traceback
from http import HTTPStatus

from static_dist._base import DamagedIndexError


def log(message: str) -> None:
    print(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {message}\n", end="", file=sys.stderr, flush=True)


def log_failure(what: str, error: BaseException) -> None:
    """Logs the error's type and where it was raised. Its message is left out, since it may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log(f"{what} failed with {type(error).__name__}:\n{frames.rstrip()}")


class Refusal(Exception):
    """Ends a request with this status. The detail goes to the client alone, since it may quote the request."""

    def __init__(self, status: HTTPStatus, detail: str):
        super().__init__(status)
        self.status = status
        self.detail = detail

    @classmethod
    def of_error(cls, error: Exception) -> "Refusal":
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
