"""How a job starts and stops, against stand-ins for the cluster and for the workers."""

import dataclasses
import socket
import sys
import time

import jax
import pytest
from absl import flags

from static_dist import sharding
from static_dist.launch.cluster import _cluster, _start, _supervisor
from static_dist.launch.commands.flags import _engine
from static_dist.sharding import _mesh

BY_HAND = ["--num_processes=2", "--process_id=1"]


@pytest.fixture
def start_worker(monkeypatch):
    """Starts a command as a supervisor's worker would, and gives its arguments to `jax.distributed.initialize`."""
    joined = {}
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: joined.update(options))
    monkeypatch.setattr(_cluster, "_keep_gloo_on_loopback", lambda: None)
    monkeypatch.setattr(_start, "select_platform", lambda *_: None)

    def run_worker(join, work):
        join()
        sys.exit(work())

    monkeypatch.setattr(_supervisor, "run_worker", run_worker)

    def start(config, *arguments):
        values = flags.FlagValues()
        _engine.define_flags(values)
        values(["decode", *arguments])
        job = _start.Job(sharding.read_config(config), lambda: None)
        member = _cluster.members(values, job.config)[0]
        monkeypatch.setattr(_supervisor, "assigned_member", lambda: member)
        with pytest.raises(SystemExit):
            _start.start("decode", values, lambda _: job)
        return joined

    return start


@pytest.mark.parametrize(
    ("config", "arguments", "seconds"),
    [
        ("tpu-v5e-16", [], 300),
        ("tpu-v5e-16", ["--start_timeout=45"], 45),
        ("gpu-8", ["--coordinator=first-host:1234", *BY_HAND], 300),
        ("cpu-8", ["--coordinator=127.0.0.1:1234", *BY_HAND], 45),
    ],
)
def test_hosts_get_as_long_to_arrive_as_jax_would_give(start_worker, config, arguments, seconds):
    assert start_worker(config, *arguments)["initialization_timeout"] == seconds


@pytest.mark.parametrize("process", [0, 1])
def test_the_host_that_has_the_output_says_so(start_worker, monkeypatch, capsys, process):
    """A TPU slice numbers its processes by its wiring, so worker 3 may be process 0."""
    monkeypatch.setattr(jax, "process_index", lambda: process)
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    monkeypatch.setattr(socket, "gethostname", lambda: "pod-w-3")
    start_worker("tpu-v5e-16")
    assert ("Process 0 of 4 is on the host pod-w-3." in capsys.readouterr().err) == (process == 0)


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    process_index: int
    slice_index: int = 0
    platform: str = "tpu"


@pytest.mark.parametrize("chips", [16, 32])
def test_a_config_of_two_slices_refuses_one(chips):
    devices = [Chip(number, number // 4) for number in range(chips)]
    with pytest.raises(ValueError, match=f"has 2 slices, but the job's {chips} devices are in 1.*MEGASCALE"):
        sharding.build_mesh(sharding.read_config("tpu-v6e-2x16"), devices)


def test_a_config_of_two_slices_takes_two_or_simulated_devices():
    _mesh._check_slices(sharding.read_config("tpu-v6e-2x16"), [Chip(n, n // 4, n // 16) for n in range(32)])
    simulated = sharding.read_config("tpu-v6e-2x16", platform="cpu", index=4)
    assert dict(sharding.build_mesh(simulated, jax.devices("cpu")).shape) == {"data": 2, "index": 4}


def test_each_process_has_one_place_in_a_gather_whatever_the_order_of_the_devices(monkeypatch):
    monkeypatch.setattr(_cluster, "Mesh", lambda devices, _: list(devices))
    devices = [Chip(number, process) for number, process in enumerate([2, 2, 0, 1, 0, 1])]
    assert [device.process_index for device in _cluster.process_mesh(devices)] == [0, 1, 2]


@pytest.mark.parametrize(("on_sigterm", "seconds"), [("exit 0", 30), ("exit 1", 30), ("", 0.1)])
def test_a_stopped_job_ends_well_only_if_its_workers_do_so_in_time(
    tmp_path, monkeypatch, on_sigterm, seconds
):
    worker = tmp_path / "worker"
    worker.write_text(f"#!/bin/sh\ntrap '{on_sigterm}' TERM\ntouch $0-$$\nwhile :; do sleep 0.05; done\n")
    worker.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(worker))

    def interrupt_once_ready(workers):
        while len(list(tmp_path.glob("worker-*"))) < len(workers):
            time.sleep(0.02)
        raise KeyboardInterrupt

    monkeypatch.setattr(_supervisor, "_wait", interrupt_once_ready)
    try:
        _supervisor.supervise(["serve"], [_cluster.Member()] * 2, stop_seconds=seconds)
        ended_well = True
    except KeyboardInterrupt:
        ended_well = False
    assert ended_well == (on_sigterm == "exit 0")
