"""A stand-in for `gcloud compute tpus tpu-vm`. Each host is a home folder, HOSTS/SLICE-WORKER.

It does what gcloud, ssh and sshd are documented to do:
- A command runs in a shell that is no login shell, with a bare PATH and in a session of its own. So no signal
  to gcloud reaches it, and it learns that ssh has gone only if it has a terminal, which takes -tt.
- ssh gives the status 255 if the command is killed or the connection lost. gcloud then runs the command again.
"""

import argparse
import concurrent.futures
import contextlib
import fcntl
import os
import subprocess
import sys
import termios
from pathlib import Path

WORKERS = 2
ATTEMPTS = 10


def ssh(home, command, with_terminal):
    home.mkdir(parents=True, exist_ok=True)
    ours, theirs = os.openpty() if with_terminal else os.pipe()
    remote = subprocess.Popen(
        ["bash", "--norc", "-c", command],
        cwd=home,
        env={"HOME": str(home), "TMPDIR": str(home), "PATH": f"{home.parent}/bin:/usr/bin:/bin"},
        stdin=theirs if with_terminal else subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        start_new_session=True,
        preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if with_terminal else None,
    )
    os.close(theirs)
    with contextlib.suppress(OSError):  # a terminal's end of file
        while output := os.read(ours, 4096):
            os.write(1, output)
    return 255 if remote.wait() < 0 else remote.returncode


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs=5)
    parser.add_argument("--zone", required=True)
    parser.add_argument("--worker", default="0")
    parser.add_argument("--ssh-flag", action="append", default=[])
    parser.add_argument("--command")
    parser.add_argument("--format")
    arguments = parser.parse_args()
    *group, verb, name = arguments.words
    assert group == ["compute", "tpus", "tpu-vm"]
    if verb == "describe":
        assert arguments.format == "value(networkEndpoints[0].ipAddress)"
        print(f"address-of-{name}")
        return 0

    def run_on(worker):
        home = Path(os.environ["HOSTS"], f"{name}-{worker}")
        statuses = (ssh(home, arguments.command, "-tt" in arguments.ssh_flag) for _ in range(ATTEMPTS))
        return next((status for status in statuses if status != 255), 255)

    with concurrent.futures.ThreadPoolExecutor(WORKERS) as pool:
        return max(pool.map(run_on, range(WORKERS) if arguments.worker == "all" else [arguments.worker]))


if __name__ == "__main__":
    sys.exit(main())
