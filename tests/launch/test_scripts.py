"""The cluster scripts, against stand-ins for gcloud and srun. `test_slurm.py` uses a real Slurm."""

import fcntl
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import ROOT

FLAGS = ["--index=/mnt/my index", "--output=it's $(here); *"]
SHARED = ["decode", "serve", "evaluate", "build"]
RECORD = 'printf "%s\\n" "$@" >> ~/ran'
# Holds a lock for as long as it lives.
STAY = "exec 9> ~/alive; flock 9; touch ~/started; exec sleep 60"


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(home):
    with (home / "alive").open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


class Pod:
    """Slices a and b, of two hosts each."""

    def __init__(self, folder):
        self.folder = folder
        self.homes = {name: folder / name for name in ("a-0", "a-1", "b-0", "b-1")}
        program(
            folder / "local/gcloud", f'exec {sys.executable} -I -S {Path(__file__).parent}/gcloud.py "$@"'
        )

    def install(self, text):
        """Where `pip install --user` puts a program, which only a login shell has on its PATH."""
        for home in self.homes.values():
            program(home / ".local/bin/static-dist", text)

    def start(self, slices, *arguments):
        environment = {"PATH": f"{self.folder}/local:/usr/bin:/bin", "HOSTS": str(self.folder)}
        command = ["bash", ROOT / "launch/tpu_slice.sh", slices, "us-east5-b", *arguments]
        return subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
        )

    def run(self, slices, *arguments):
        script = self.start(slices, *arguments)
        output = script.communicate(timeout=50)[0]
        return script.returncode, output

    def records(self):
        files = {name: home / "ran" for name, home in self.homes.items()}
        return {name: file.read_text().splitlines() for name, file in files.items() if file.exists()}


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


@pytest.mark.parametrize("command", SHARED)
def test_every_host_of_a_slice_gets_the_command_as_it_was_typed(pod, command):
    pod.install(RECORD)
    assert pod.run("a", command, *FLAGS)[0] == 0
    assert pod.records() == {"a-0": [command, *FLAGS], "a-1": [command, *FLAGS]}


def test_one_host_makes_an_update(pod):
    pod.install(RECORD)
    assert pod.run("a,b", "update", "--add=new.csv")[0] == 0
    assert pod.records() == {"a-0": ["update", "--add=new.csv"]}


def test_slices_are_told_of_each_other(pod):
    pod.install("printenv MEGASCALE_{COORDINATOR_ADDRESS,NUM_SLICES,SLICE_ID} > ~/ran || true")
    assert pod.run("a,b", "decode")[0] == 0
    first = ["address-of-a", "2", "0"]
    second = ["address-of-a", "2", "1"]
    assert pod.records() == {"a-0": first, "a-1": first, "b-0": second, "b-1": second}
    assert pod.run("b", "decode")[0] == 0
    assert pod.records()["b-0"] == [], "one slice keeps what its metadata says"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_script_stops_every_host(pod, number):
    pod.install(STAY)
    script = pod.start("a,b", "decode")
    wait_until(lambda: all((home / "started").exists() for home in pod.homes.values()))
    assert not any(map(has_ended, pod.homes.values()))
    (os.killpg if number == signal.SIGINT else os.kill)(script.pid, number)  # a terminal signals the group
    script.communicate(timeout=30)
    assert script.returncode == 128 + number
    wait_until(lambda: all(map(has_ended, pod.homes.values())))


def test_a_slice_that_fails_stops_the_others(pod):
    pod.install(STAY)
    failing = "until [ -e ../a-0/started -a -e ../a-1/started ]; do sleep 0.05; done; exit 3"
    for name in ("b-0", "b-1"):
        program(pod.homes[name] / ".local/bin/static-dist", failing)
    assert pod.run("a,b", "serve")[0] == 3
    wait_until(lambda: has_ended(pod.homes["a-0"]) and has_ended(pod.homes["a-1"]))


@pytest.mark.parametrize("command", ["update", "decode"])
def test_gcloud_cannot_run_a_command_twice(pod, command):
    pod.install(f"{RECORD}; kill -KILL $$")
    status, output = pod.run("a", command)
    assert status == 1 and "is not run twice" in output
    assert pod.records()["a-0"] == [command]


def test_install_brings_a_newer_python_and_later_commands_find_it(pod):
    """Python 3.10 can install uv but not us. uv makes an environment with the Python that it is asked for."""
    program(
        pod.folder / "bin/python3",
        '[[ "$*" =~ ^-m\\ pip\\ install.*--target\\ ([^ ]+)\\ uv$ ]] || exit 1\n'
        'mkdir -p "${BASH_REMATCH[1]}/bin" && cp ../uv "${BASH_REMATCH[1]}/bin/"',
    )
    program(
        pod.folder / "uv",
        'if [[ "$*" =~ ^venv.*--python\\ 3\\.1[1-9]\\ ([^ ]+)$ ]]; then mkdir -p "${BASH_REMATCH[1]}/bin"\n'
        'else [[ "$*" =~ ^pip\\ install.*--python\\ ([^ ]+)\\ /mnt/ours\\.whl\\[tpu\\]$ ]] &&\n'
        'cp ../static-dist "${BASH_REMATCH[1]}/bin/"; fi',
    )
    program(pod.folder / "static-dist", RECORD)
    pod.install("echo an older install; exit 1")
    assert pod.run("a,b", "install", "/mnt/ours.whl[tpu]") == (0, "")
    assert pod.run("a,b", "decode") == (0, "")
    assert pod.records() == {name: ["decode"] for name in pod.homes}


@pytest.mark.parametrize("command", [*SHARED, "update", "compact", "inspect", "plan"])
def test_slurm_tasks_share_a_command_or_it_runs_once(tmp_path, command):
    program(
        tmp_path / "srun",
        '[[ $1 == --kill-on-bad-exit=1 && $SRUN_CPUS_PER_TASK == 4 ]] && shift && "$@" && "$@"',
    )
    program(tmp_path / "static-dist", RECORD)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path), "SLURM_CPUS_PER_TASK": "4"}
    subprocess.run(["bash", ROOT / "launch/slurm.sbatch", command, *FLAGS], env=environment, check=True)
    assert (tmp_path / "ran").read_text().splitlines() == [command, *FLAGS] * (2 if command in SHARED else 1)


@pytest.mark.parametrize("name", ["TERM", "HUP"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_goes_to_the_slurm_tasks_and_not_to_srun(tmp_path, send, name):
    """The real srun would kill its tasks. The script then ends as they do."""
    program(tmp_path / "srun", "touch ~/started; until [ -e ~/ran ]; do sleep 0.05; done; sleep 0.1; exit 7")
    program(tmp_path / "scancel", RECORD)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "HOME": str(tmp_path), "SLURM_JOB_ID": "12"}
    command = ["bash", ROOT / "launch/slurm.sbatch", "serve"]
    script = subprocess.Popen(command, env=environment, start_new_session=True)
    wait_until((tmp_path / "started").exists)
    send(script.pid, signal.Signals[f"SIG{name}"])
    assert script.wait(timeout=30) == 7
    assert (tmp_path / "ran").read_text().split() == ["--quiet", f"--signal={name}", "12"]


def test_a_slurm_job_asks_for_cpus_and_memory():
    """sbatch reads options up to the first line that is no comment."""
    header = re.match(r"(#.*\n)*", (ROOT / "launch/slurm.sbatch").read_text())[0]
    assert {"cpus-per-task", "mem"} <= set(re.findall(r"^#SBATCH --([\w-]+)=", header, re.MULTILINE))
