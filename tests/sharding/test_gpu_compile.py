"""Compiles the search for H100s, and runs nothing. Needs the cuda-compiler extra: see `make test-gpu`."""

import importlib.util
import json
import math
import os
import re

import pytest

from tests.sharding import compiling

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the cuda-compiler extra"
)

H100_BYTES = 84_942_979_072
MOST_SORTED_A_REQUEST = 4096
REQUESTS_A_DEVICE = 2


@pytest.fixture(autouse=True)
def quick_assembler(monkeypatch):
    """The counts are settled before each kernel's machine code is optimized, which is much of the time."""
    monkeypatch.setenv(
        "XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_disable_gpuasm_optimizations"
    )


def check_sorts(report):
    shapes = [json.loads(shape) for shape in re.findall(r"\[.*?\]", report["sorts"])]
    assert shapes and max(map(math.prod, shapes)) <= REQUESTS_A_DEVICE * MOST_SORTED_A_REQUEST


@pytest.mark.parametrize(("config", "items"), [("gpu-1", "2e8"), ("gpu-8", "1e9")])
def test_the_search_fits_sorts_little_and_never_waits_for_the_host(config, items):
    report = compiling.plan_report(config, f"--items={items}")
    compiling.check_fit(report, H100_BYTES)
    check_sorts(report)
    assert (report["loops"], report["conditionals"]) == ("0 whose end depends on the data", "0")
    assert (report["collectives"] == "none") == (config == "gpu-1")


@pytest.mark.parametrize(("config", "length", "most_loops"), [("gpu-1", 2, 0), ("gpu-8", 5, 4)])
def test_a_checkpoints_model_waits_only_where_calls_can_be_skipped(config, length, most_loops, tmp_path):
    """It takes a whole tail in one call, so a level may be skipped. IDs of two codes have no such tail."""
    weight_bytes = compiling.write_checkpoint(tmp_path)
    sizes = [f"--items={1e6 if length == 2 else 1e9}", f"--length={length}"]
    report = compiling.plan_report(config, *sizes, f"--checkpoint={tmp_path}")
    planned = compiling.size(report["a device"]) + weight_bytes
    assert compiling.size(report["arguments"]) == pytest.approx(planned, rel=0.05)
    assert compiling.size(report["scratch"]) < 20e6, "no array of a shard of a billion items is copied"
    check_sorts(report)
    assert int(report["loops"].split()[0]) <= most_loops and report["conditionals"] == "0"


def test_the_launchers_own_collectives():
    compiling.check_launcher_collectives("gpu-8")
