"""SIGHUP, which asks a server to load its checkpoint and its index anew. It must not import JAX."""

import os
import signal
import threading

# A supervisor passes it on, process 0 acts on it once it is ready, and the others wait to be told by process 0.
requested = threading.Event()


def listen() -> None:
    """Call it before any thread starts. Threads and child processes inherit the block, so none is ended."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    is_under_nohup = signal.signal(signal.SIGHUP, signal.SIG_DFL) is signal.SIG_IGN
    ends_with_terminal = _has_terminal() and not is_under_nohup
    threading.Thread(target=_wait, args=[ends_with_terminal], name="hangup", daemon=True).start()


def _wait(ends_with_terminal: bool) -> None:
    while signal.sigwait({signal.SIGHUP}):
        if ends_with_terminal and not _has_terminal():  # a real hang-up, as when ssh ends
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
            signal.raise_signal(signal.SIGHUP)
        requested.set()


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
