"""The mesh of a command with no config, on stand-ins for the accelerators."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from static_dist import sharding
from static_dist.sharding import _mesh


@dataclasses.dataclass(frozen=True)
class Chip:
    id: int
    platform: str
    device_kind: str = "Big Chip"


@pytest.fixture
def machine(monkeypatch):
    """Puts a JAX that has not started, and has four such chips, in the real one's place. Gives its settings."""

    def make(platform):
        settings = {"jax_platforms": "tpu,cpu" if platform == "tpu" else None, "jax_num_cpu_devices": -1}

        def devices(asked):
            if "cpu" in (asked, platform, settings["jax_platforms"]):
                return [Chip(number, "cpu") for number in range(settings["jax_num_cpu_devices"])]
            return [Chip(number, platform) for number in range(4)]

        def mesh(grid, axes):
            return types.SimpleNamespace(
                devices=grid, size=grid.size, shape=dict(zip(axes, grid.shape, strict=True))
            )

        config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
        fake = types.SimpleNamespace(
            config=config, devices=devices, process_count=lambda: 1, distributed=jax.distributed
        )
        monkeypatch.setattr(_mesh, "jax", fake)
        monkeypatch.setattr(_mesh, "jax", fake)
        monkeypatch.setattr(_mesh, "arrange", np.reshape)
        monkeypatch.setattr(_mesh, "Mesh", mesh)
        return settings

    return make


@pytest.mark.parametrize(
    ("platform", "overrides", "expected"),
    [
        ("gpu", {}, "4 data × 1 index, on 4 Big Chip devices"),
        ("tpu", {}, "4 data × 1 index, on 4 Big Chip devices"),
        ("gpu", {"index": 2}, "2 data × 2 index, on 4 Big Chip devices"),
        ("gpu", {"index": -1}, "1 data × 4 index, on 4 Big Chip devices"),
        ("gpu", {"data": 1}, "1 data × 1 index, on 1 Big Chip device"),
        ("gpu", {"platform": "cpu"}, "1 data × 1 index, on 1 CPU device"),
        ("cpu", {}, "1 data × 1 index, on 1 CPU device"),
        ("cpu", {"index": 3}, "1 data × 3 index, on 3 simulated CPU devices"),
    ],
)
def test_the_machines_devices_are_taken_and_named(machine, platform, overrides, expected):
    machine(platform)
    mesh = sharding.build_mesh(sharding.read_config(None, **overrides))
    assert sharding.describe_mesh(mesh) == expected


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_a_cpu_config_keeps_jax_from_the_accelerators(machine, platform):
    settings = machine(platform)
    assert sharding.load_mesh("cpu-1").devices.flat[0].platform == settings["jax_platforms"] == "cpu"


def test_a_tpu_is_known_before_jax_starts_so_that_its_hosts_can_join(machine):
    machine("tpu")
    assert sharding.read_config(None).platform == "tpu"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no accelerator")
def test_one_of_the_eight_simulated_devices_is_enough():
    assert dict(sharding.load_mesh().shape) == {"data": 1, "index": 1}
