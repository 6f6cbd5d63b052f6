"""Builds the mesh that a config describes."""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from static_dist.sharding._config import Config, read_config


def load_mesh(config: str | os.PathLike[str]) -> Mesh:
    """The mesh of a YAML file, or of a bundled config such as "cpu-8". Its axes are Auto.

    For `platform: cpu` this sets up the simulated devices, so call it before any other use of JAX.
    In a job of several processes, call `jax.distributed.initialize` first.
    """
    return build_mesh(read_config(config))


def build_mesh(config: Config, processes: int = 1) -> Mesh:
    """`processes` is how many share the simulated devices of a CPU config."""
    if config.platform == "cpu":
        _simulate(-(-config.fixed_devices // processes))
    try:
        devices = jax.devices(config.platform)
    except RuntimeError:
        extra = "cuda" if config.platform == "gpu" else "tpu"
        raise ValueError(
            f"the config asks for platform {config.platform}, but JAX finds no such device; "
            f"install the '{extra}' extra on a machine that has one, or use a CPU config such as cpu-8"
        ) from None
    try:
        shape = config.shape(len(devices))
    except ValueError as error:
        hint = "; load the mesh before any other use of JAX" if config.platform == "cpu" else ""
        raise ValueError(f"{error}{hint}") from None
    needed = math.prod(shape.values())
    if needed < len(devices) and jax.process_count() > 1:
        raise ValueError(f"the mesh has {needed} devices, but the processes have {len(devices)}; set an axis to -1")
    return Mesh(arrange(devices[:needed], list(shape.values())), tuple(shape))


def _simulate(devices: int) -> None:
    """Too late once JAX has started; then the devices that it has must do."""
    with contextlib.suppress(RuntimeError):
        chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
        if not chosen and jax.config.values["jax_num_cpu_devices"] < devices:
            jax.config.update("jax_num_cpu_devices", devices)
        jax.config.update("jax_platforms", "cpu")


def arrange(devices: Sequence[Any], shape: list[int]) -> np.ndarray:
    """Lays the outer axes across TPU slices or GPU nodes first, which keeps `index` on the fast links."""
    by_process = len({getattr(device, "slice_index", 0) for device in devices}) == 1
    if by_process and devices[0].platform == "tpu":
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    groups = len({device.process_index if by_process else device.slice_index for device in devices})
    outer = []
    for size in shape:
        outer.append(math.gcd(size, groups // math.prod(outer)))
    if math.prod(outer) != groups:
        raise ValueError(f"a mesh of shape {shape} cannot be shared evenly by {groups} hosts or slices")
    inner = [size // across for size, across in zip(shape, outer, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        inner, outer, devices, process_is_granule=by_process, allow_split_physical_axes=True
    )
