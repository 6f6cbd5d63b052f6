"""Builds the mesh that a config describes."""

import contextlib
import math
import os
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from static_dist.sharding._config import MAX_CPU_DEVICES, MeshConfig, read_config


def load_mesh(config: str | os.PathLike[str] | None = None) -> Mesh:
    """The mesh of a YAML file, of a bundled config such as "cpu-8", or of this machine. Its axes are Auto.

    For `platform: cpu` this sets up the simulated devices, so call it before any other use of JAX.
    In a job of several processes, call `jax.distributed.initialize` first; for CPUs, also set
    `jax_num_cpu_devices` to each process's share.

    Args:
      config: the file's path, or the bundled config's name. By default the mesh has all the GPUs or TPUs,
        each with a copy of the index; or one CPU device, if there are none.
    """
    return build_mesh(read_config(config))


def build_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """By default, the devices are those of the config's platform."""
    if devices is None:
        devices = select_platform(config, jax.process_count() if jax.distributed.is_initialized() else 1)
    config = config.on(devices[0].platform, jax.process_count())
    _check_slices(config, devices)
    try:
        shape = config.shape(len(devices))
    except ValueError as error:
        hint = "; load the mesh before any other use of JAX" if config.platform == "cpu" else ""
        raise ValueError(f"{error}{hint}") from None
    needed = math.prod(shape.values())
    if needed < len(devices) and jax.process_count() > 1:
        raise ValueError(
            f"the mesh has {needed} devices, but the processes have {len(devices)}; set an axis to -1"
        )
    return Mesh(arrange(devices[:needed], list(shape.values())), tuple(shape))


def describe_mesh(mesh: Mesh) -> str:
    """Its devices and axes, for a log."""
    device = mesh.devices.flat[0]
    kind = device.device_kind
    if device.platform == "cpu":
        kind = "CPU" if mesh.size == 1 else "simulated CPU"
    axes = " × ".join(f"{size} {axis}" for axis, size in mesh.shape.items())
    return f"{axes}, on {mesh.size} {kind} device{'s' if mesh.size > 1 else ''}"


def _check_slices(config: MeshConfig, devices: Sequence[jax.Device]) -> None:
    """Slices that were not told of each other would each run the whole job."""
    found = _count_slices(devices)
    if config.platform == "tpu" and found < config.slices:
        raise ValueError(
            f"the config has {config.slices} slices, but the job's {len(devices)} devices are in {found}; "
            "give tpu_slice.sh every slice's name, as NAME,NAME, or set MEGASCALE_COORDINATOR_ADDRESS, "
            "MEGASCALE_NUM_SLICES and MEGASCALE_SLICE_ID on every host"
        )


def _count_slices(devices: Sequence[jax.Device]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})


def select_platform(config: MeshConfig, processes: int) -> Sequence[jax.Device]:
    """Starts JAX on the config's platform. `processes` share the simulated devices of a CPU config."""
    if config.platform in ("cpu", None):
        with contextlib.suppress(RuntimeError):  # JAX has started, so the devices that it has must do
            share = min(-(-config.fixed_devices // processes), MAX_CPU_DEVICES)
            set_by_flag = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
            if not set_by_flag and jax.config.values["jax_num_cpu_devices"] < share:
                jax.config.update("jax_num_cpu_devices", share)
            if config.platform == "cpu":
                jax.config.update("jax_platforms", "cpu")
    try:
        return jax.devices(config.platform)
    except RuntimeError as error:
        if config.platform is None:
            raise ValueError(
                f"JAX cannot start on this machine's devices ({error}); for the CPU, use the config cpu-1"
            ) from None
        raise ValueError(
            f"the config asks for platform {config.platform}, which JAX cannot start ({error}); "
            "install the tpu or cuda extra on a machine with that hardware, or use a CPU config such as cpu-8"
        ) from None


def arrange(devices: Sequence[jax.Device], shape: list[int]) -> np.ndarray:
    """Lays the first axes across TPU slices or hosts, which keeps the last, `index` and `model`, on the fast links."""
    one_slice = _count_slices(devices) == 1
    if one_slice and devices[0].platform == "tpu":
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # A group is the devices that share fast links. Each axis spans as many groups as it can of those left.
    groups = len({device.process_index if one_slice else device.slice_index for device in devices})
    across_groups: list[int] = []
    for size in shape:
        across_groups.append(math.gcd(size, groups // math.prod(across_groups)))
    if math.prod(across_groups) != groups:
        raise ValueError(f"a mesh of shape {shape} cannot be shared evenly by {groups} hosts or slices")
    within_group = [size // across for size, across in zip(shape, across_groups, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within_group, across_groups, devices, process_is_granule=one_slice, allow_split_physical_axes=True
    )
