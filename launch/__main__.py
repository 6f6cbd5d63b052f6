"""Where `static-dist` begins. Importing JAX takes seconds, so nothing that leads here may import it."""

import os
import signal
import sys

from static_dist.launch.cluster import _hangup

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def main() -> None:
    if os.getpid() == 1:
        _go_on_as_a_child()
    if sys.argv[1:2] == ["serve"]:
        _hangup.listen()
    from static_dist.launch import _cli

    _cli.main()


def _go_on_as_a_child() -> None:
    """Returns in a child process. The parent passes signals on to it, and exits as it does.

    Linux drops every signal that a container's first process has no handler for. A handler would not do, since
    Python runs none while it waits for the compiler or the devices.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if child == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        is_from_terminal = received.si_code > 0  # then the child has got it too
        if received.si_signo in _PASSED_ON and not is_from_terminal:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # orphans become this process's children too
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
