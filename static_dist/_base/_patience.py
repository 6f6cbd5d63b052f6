"""How long a caller will wait for a request's SQL, which runs many calls below it, on the same thread."""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Iterator


class AbandonedError(Exception):
    """Work was stopped because nobody waits for it. That is no fault of the request's, so it is no ValueError."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Patience:
    """By default, the caller waits until an expression's own time limit."""

    abandoned: threading.Event = dataclasses.field(default_factory=threading.Event)  # any thread may set it
    has_time_limit: bool = True  # not for a request that has been accepted, and must now be answered

    @staticmethod
    def current() -> "Patience":
        return _current.get(Patience())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: contextvars.ContextVar[Patience] = contextvars.ContextVar("patience")
