"""The cluster scripts, against stand-ins for gcloud and srun that print their arguments."""

import os
import shlex
import subprocess

import pytest

from tests.support import ROOT

COMMAND = ["decode", "--index=/mnt/my index", "--output=it's $(here); *"]


@pytest.fixture
def run(tmp_path):
    for name in ("gcloud", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    return lambda script, *arguments: subprocess.check_output(
        ["bash", ROOT / "launch" / script, *arguments], env=environment, text=True
    ).splitlines()


def test_tpu_slice(run):
    *options, line = run("tpu_slice.sh", "pod", "us-east5-b", *COMMAND)
    assert options == ["compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=us-east5-b", "--worker=all"]
    assert shlex.split(line.removeprefix("--command=")) == ["static-dist", *COMMAND]


def test_slurm(run):
    assert run("slurm.sbatch", *COMMAND) == ["--kill-on-bad-exit=1", "static-dist", *COMMAND]
