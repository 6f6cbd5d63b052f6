"""The server's log, on standard error. Nothing that a request holds is ever written to it."""

import sys
import time
import traceback


def log(message: str) -> None:
    print(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {message}\n", end="", file=sys.stderr, flush=True)


def log_failure(what: str, error: BaseException) -> None:
    """Logs the error's type and where it was raised. Its message is left out, since it may quote a prompt."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log(f"{what} failed with {type(error).__name__}:\n{frames.rstrip()}")
