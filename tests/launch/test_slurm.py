"""`slurm.sbatch` under a real Slurm of one node. It needs root, and Debian's slurmctld, slurmd and munge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import static_dist as sd
from tests import support
from tests.launch.conftest import DECODE

NAMESPACES = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]

pytestmark = pytest.mark.slow


@pytest.fixture
def sbatch(tmp_path):
    """Runs each command as a job of two tasks, and gives what the jobs printed."""
    if not all(map(shutil.which, ["sbatch", "slurmctld", "slurmd", "munged", "ip", "unshare"])):
        pytest.skip("needs Slurm")
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces, which keep Slurm on loopback")
    program = tmp_path / "static-dist"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m static_dist.launch "$@"\n')
    program.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    environment |= {"STATIC_DIST": str(program), "PYTHONPATH": str(support.ROOT)}

    def run(*commands):
        submit = f"sbatch --wait --ntasks-per-node=2 {support.ROOT}/launch/slurm.sbatch"
        jobs = " && ".join(f"{submit} {command}" for command in commands)
        cluster = [*NAMESPACES, Path(__file__).with_name("one_node_slurm.sh"), tmp_path / "slurm"]
        ended = subprocess.run([*cluster, "sh", "-c", jobs], cwd=tmp_path, env=environment, timeout=600)
        printed = "".join(path.read_text() for path in sorted(tmp_path.glob("slurm-*.out")))
        assert ended.returncode == 0, printed
        return printed

    return run


def test_an_update_is_made_once_and_two_tasks_decode_as_one_process_does(sbatch, cli, tmp_path):
    before = sd.load_index("index").num_items
    (tmp_path / "new.txt").write_text("1 2 3\n")
    decode = f"{DECODE} --model=tests.launch.models:toy --beam_size=4"
    printed = sbatch("update --index=index --add=new.txt", f"{decode} --config=cpu-1 --mesh_index=2")
    assert sd.load_index("index").num_items == before + 1
    assert printed.count("Process 0 of 2 is on the host localhost.") == printed.count("Wrote 2 answers") == 1
    cli(f"{decode} --output=alone.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "alone.jsonl").read_text()
