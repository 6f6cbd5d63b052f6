"""Checks of what is compiled for absent devices. The TPU's tests and the GPU's make the same ones."""

import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist import sharding
from static_dist.launch.cluster import _cluster
from static_dist.launch.compiling import _compile, _program
from tests import checkpoints
from tests.support import ROOT

CHECKPOINT_TOKENS = 2048


def run_python(*arguments):
    """In a process of its own, and with no network where that is permitted."""
    permitted = subprocess.run("unshare -n true", shell=True, capture_output=True).returncode == 0
    command = [*(["unshare", "-n"] if permitted else []), sys.executable, *arguments]
    return subprocess.check_output(command, text=True, cwd=ROOT)


def plan_report(config, *flags):
    """The lines of `plan --compile`, by their labels."""
    report = run_python("-m", "static_dist.launch", "plan", "--compile", f"--config={config}", *flags)
    return dict(re.findall(r"^(\S.*?)  +(.*)$", report, re.MULTILINE))


def size(text):
    return int(re.search(r"\(([\d,]+) bytes\)", text)[1].replace(",", ""))


def write_checkpoint(folder):
    """A tiny Llama with a token for each of 2,048 codes. Returns the bytes of its weights."""
    checkpoints.write_with_numpy(folder, np.arange(CHECKPOINT_TOKENS)[:, None])
    return (folder / "model.safetensors").stat().st_size


def check_fit(report, device_bytes):
    planned = size(report["a device"])
    arguments = size(report["arguments"])
    scratch = size(report["scratch"])
    assert planned == pytest.approx(arguments, rel=0.05)
    assert arguments + scratch < device_bytes
    # The smallest large array, the tokens, is a fifth of a shard.
    assert scratch < planned / 6


def trace_launcher_collective(devices, shape, dtype):
    """What `_cluster.gather` runs. Absent devices may all claim one process, so each host is taken to have four."""
    mesh = Mesh(np.array(devices[::4]), ("process",))
    spread = NamedSharding(mesh, PartitionSpec("process"))
    return _cluster.copy_to_all(mesh).trace(jax.ShapeDtypeStruct((mesh.size, *shape), dtype, sharding=spread))


# A count of answers, and the digests of a job's inputs.
LAUNCHER_ARRAYS = [((), np.int32), ((3, 32), np.int32)]


def check_launcher_collectives(config):
    for collectives in json.loads(run_python("-m", __name__, config).splitlines()[-1]):
        assert collectives, "the array reaches the other hosts"


def _launcher_collectives(config):
    devices = list(_compile.absent_mesh(sharding.read_config(config)).devices.flat)
    devices.sort(key=lambda device: device.id)
    programs = [trace_launcher_collective(devices, *array).lower().compile() for array in LAUNCHER_ARRAYS]
    return [_program.count(program.as_text()).collectives for program in programs]


if __name__ == "__main__":
    print(json.dumps(_launcher_collectives(sys.argv[1])))
