"""Reads and checks a YAML config, and builds the mesh that it describes."""

import contextlib
import dataclasses
import importlib.resources
import math
import os
import re
from collections.abc import Hashable, Sequence
from importlib.resources.abc import Traversable
from pathlib import Path

import jax
import numpy as np
import yaml
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from static_dist._base import check_integer, is_integer

PLATFORMS = ("cpu", "gpu", "tpu")
AXES = ("data", "beam", "index", "model")  # outermost first: the last is laid on the fastest links
MAX_CPU_DEVICES = 256


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    """The keys of a config file, or what stands for them where there is none."""

    platform: str | None  # None, which no file can say, is the one that JAX chooses when it starts
    mesh: dict[str, int]  # the size of some of `AXES`; -1 takes the devices that the others leave
    topology: str | None = None  # one TPU slice, such as v5e:4x4; only `plan` needs it
    slices: int = 1
    takes_all: bool = False  # there is no file, so `data` takes the accelerators that the other axes leave

    def __post_init__(self) -> None:
        if self.platform not in (*PLATFORMS, None):
            raise ValueError(f"platform must be one of {', '.join(PLATFORMS)}, not {self.platform!r}")
        _check_keys(self.mesh, AXES, "mesh")
        for axis, size in self.mesh.items():
            if not is_integer(size) or not (size >= 1 or size == -1):
                raise ValueError(f"mesh.{axis} must be a positive integer or -1, not {size!r}")
        if list(self.mesh.values()).count(-1) > 1:
            raise ValueError("only one mesh axis can be -1")
        if self.platform == "cpu" and self.fixed_devices > MAX_CPU_DEVICES:
            raise ValueError(
                f"at most {MAX_CPU_DEVICES} CPU devices are simulated, not {self.fixed_devices:,}"
            )
        if self.topology is not None and not re.fullmatch(r"\w+:[1-9]\d*(x[1-9]\d*)+", str(self.topology)):
            raise ValueError(f"topology must look like v5e:4x4, not {self.topology!r}")
        check_integer("slices", self.slices, 1)

    @property
    def fixed_devices(self) -> int:
        """The devices that the axes other than a -1 need."""
        return abs(math.prod(self.mesh.values()))

    @property
    def planned_devices(self) -> int:
        """The chips of the topology, or else the fewest devices that will do."""
        if self.topology is None:
            return self.fixed_devices
        return self.slices * math.prod(map(int, self.topology.partition(":")[2].split("x")))

    def on(self, platform: str, processes: int) -> "MeshConfig":
        """This config, once JAX has started on `platform`. A lone process has no use for further CPU devices."""
        grows = self.takes_all and (platform != "cpu" or processes > 1) and -1 not in self.mesh.values()
        mesh = {"data": -1} | self.mesh if grows else self.mesh
        return dataclasses.replace(self, platform=self.platform or platform, mesh=mesh)

    def shape(self, devices: int) -> dict[str, int]:
        """The axes' sizes on `devices` devices. `data` and `index` are always there."""
        sizes = {"data": 1, "index": 1} | self.mesh
        flexible = -1 in sizes.values()
        if devices < self.fixed_devices or (flexible and devices % self.fixed_devices):
            needs = f"a multiple of {self.fixed_devices}" if flexible else self.fixed_devices
            wanted = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
            raise ValueError(
                f"the mesh ({wanted}) needs {needs} {self.platform} devices, but there are {devices}"
            )
        left = devices // self.fixed_devices
        return {axis: left if sizes[axis] == -1 else sizes[axis] for axis in AXES if axis in sizes}


def has_config_axes(names: tuple[str, ...]) -> bool:
    """Whether a config could have made a mesh with these axes."""
    return names == tuple(axis for axis in AXES if axis in (*names, "data", "index"))


def read_config(
    config: str | os.PathLike[str] | None, *, platform: str | None = None, **axes: int | None
) -> MeshConfig:
    """The config in a file, the bundled one of that name, or this machine's, under the overrides that are not None."""
    sizes = {axis: size for axis, size in axes.items() if size is not None}
    if config is None:
        # The hosts of a TPU slice must join before JAX starts. Importing JAX has set this if there are TPU chips.
        has_tpus = (jax.config.values["jax_platforms"] or "").startswith("tpu")
        return MeshConfig(platform or ("tpu" if has_tpus else None), sizes, takes_all=True)
    try:
        values = yaml.load(_find(config).read_bytes(), _Loader)
        _check_keys(values, ("platform", "mesh", "topology", "slices"), "the config")
        if missing := [key for key in ("platform", "mesh") if values.get(key) is None]:
            raise ValueError(f"the key {missing[0]!r} is missing")
        _check_keys(values["mesh"], AXES, "mesh")
        return MeshConfig(
            **values | {"mesh": values["mesh"] | sizes, "platform": platform or values["platform"]}
        )
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"config {config}: {' '.join(str(error).split())}") from None


def _find(config: str | os.PathLike[str]) -> Traversable:
    if Path(config).is_file():
        return Path(config)
    files = importlib.resources.files("static_dist.configs").iterdir()
    bundled = {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}
    name = os.fspath(config).removeprefix("configs/").removesuffix(".yaml")
    if name not in bundled:
        raise ValueError(f"no such file, and not one of the bundled configs: {', '.join(sorted(bundled))}")
    return bundled[name]


def _check_keys(values: object, known: Sequence[str], where: str) -> None:
    if not isinstance(values, dict):
        raise ValueError(f"{where} must be a mapping with the keys {', '.join(known)}, not {values!r:.60}")
    for key in values:
        if key not in known:
            raise ValueError(f"unknown key {key!r} in {where}; the keys are {', '.join(known)}")


class _Loader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:
                raise ValueError(f"line {key.start_mark.line + 1}: the key {key.value!r} is there twice")
        return super().construct_mapping(node, deep)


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
