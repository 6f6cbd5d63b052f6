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
SUBMIT = f"sbatch --wait --ntasks-per-node=2 {support.ROOT}/launch/slurm.sbatch"

# Stops the job while one request is held at the devices and three wait behind it.
STOP_A_BUSY_SERVER = """
ask() { curl -s --noproxy '*' -o /dev/null -w '%{http_code}\\n' "127.0.0.1:8000/$1" "${@:2}"; }
until [[ $(ask readyz) == 200 ]]; do sleep 0.2; done
touch hold
ask v1/retrieve --json '{"id": "hold", "prompt": [1]}' >> statuses &
until [[ -e hold.reached ]]; do sleep 0.1; done
for _ in 1 2 3; do ask v1/retrieve --json '{"prompt": [2]}' >> statuses & done
until curl -s --noproxy '*' 127.0.0.1:8000/metrics | grep -q '^static_dist_queue_depth 3'; do sleep 0.1; done
scancel $OPTIONS 1
while [[ $(ask healthz) == 200 ]]; do sleep 0.1; done
sleep 1
rm hold
wait
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def on_cluster(tmp_path):
    """Runs a shell script beside Slurm, and gives what the jobs printed."""
    if not all(map(shutil.which, ["sbatch", "slurmctld", "slurmd", "munged", "ip", "unshare", "curl"])):
        pytest.skip("needs Slurm")
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces, which keep Slurm on loopback")
    program = tmp_path / "static-dist"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m static_dist.launch "$@"\n')
    program.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}
    environment |= {"STATIC_DIST": str(program), "PYTHONPATH": str(support.ROOT)}

    def run(script):
        cluster = [*NAMESPACES, Path(__file__).with_name("one_node_slurm.sh"), tmp_path / "slurm"]
        ended = subprocess.run([*cluster, "bash", "-c", script], cwd=tmp_path, env=environment, timeout=600)
        printed = "".join(path.read_text() for path in sorted(tmp_path.glob("slurm-*.out")))
        assert ended.returncode == 0, printed
        return printed

    return run


def test_an_update_is_made_once_and_two_tasks_decode_as_one_process_does(on_cluster, cli, tmp_path):
    before = sd.load_index("index").num_items
    (tmp_path / "new.txt").write_text("1 2 3\n")
    decode = f"{DECODE} --model=tests.launch.models:toy --beam_size=4"
    printed = on_cluster(
        f"{SUBMIT} update --index=index --add=new.txt && {SUBMIT} {decode} --config=cpu-1 --mesh_index=2"
    )
    assert sd.load_index("index").num_items == before + 1
    assert printed.count("Process 0 of 2 is on the host localhost.") == printed.count("Wrote 2 answers") == 1
    cli(f"{decode} --output=alone.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "alone.jsonl").read_text()


@pytest.mark.parametrize("options", ["--batch --signal=TERM", "--full --signal=TERM"])
def test_a_server_finishes_its_queue_at_sigterm(on_cluster, cli, tmp_path, options):
    serve = "serve --index=index --model=tests.server.models:toy --config=cpu-1 --mesh_index=2"
    serve += " --beam_size=4 --batch_size=1 --max_prompt_tokens=16 --port=8000"
    client = f"OPTIONS='{options}'; ({STOP_A_BUSY_SERVER}) &"
    printed = on_cluster(f"{client} GATES=$PWD {SUBMIT} {serve} && wait")
    assert (tmp_path / "statuses").read_text().split() == ["200"] * 4, printed
    assert "Traceback" not in printed and "Killed" not in printed
