"""SIGHUP to a server that is still starting."""

import os
import pty
import signal
import subprocess
import sys

from tests import support

# It stands for the start, and says when the signal has been noted.
SLOW_JAX = """
import time
from static_dist.launch.cluster import _hangup
print("importing", flush=True)
print("noted" if _hangup.requested.wait(60) else "lost", flush=True)
time.sleep(60)
"""
TAKE_TERMINAL = """
import fcntl, os, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_it_is_kept_for_later_unless_the_terminal_has_gone(tmp_path):
    (tmp_path / "jax.py").write_text(SLOW_JAX)
    terminal, its_end = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-c", TAKE_TERMINAL, sys.executable, "-m", "static_dist.launch", "serve"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{support.ROOT}"},
        stdin=its_end,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as server:
        try:
            assert server.stdout.readline() == b"importing\n"
            server.send_signal(signal.SIGHUP)
            assert server.stdout.readline() == b"noted\n"
            os.close(terminal)
            assert server.wait(30) == -signal.SIGHUP
        finally:
            server.kill()
            os.close(its_end)
