"""Joins the processes of one job through `jax.distributed`."""

import dataclasses
import functools
import hashlib
import importlib
import os
import socket
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist.sharding import MeshConfig

LOOPBACK = "127.0.0.1"
MAX_LOCAL_PROCESSES = 64
_HEARTBEAT_SECONDS = 20
_PROBLEM_BYTES = 1024
START_SECONDS_ON_ONE_HOST = 45
START_SECONDS_ACROSS_HOSTS = 300  # JAX's own default


@dataclasses.dataclass(frozen=True)
class Member:
    """One process's arguments for joining. What is None is detected."""

    coordinator: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    detect: str | None = "deactivate"

    @property
    def on_loopback(self) -> bool:
        """Whether the whole job is on this host."""
        return (self.coordinator or "").rpartition(":")[0] in (LOOPBACK, "localhost")


def members(values: flags.FlagValues, config: MeshConfig) -> list[Member]:
    """The workers to start on this host; none if this process is the whole job."""
    by_hand = [values.coordinator, values.num_processes, values.process_id]
    any_by_hand = any(value is not None for value in by_hand)
    if values.local_processes is not None:
        if any_by_hand:
            raise ValueError(
                "--local_processes cannot go with --coordinator, --num_processes or --process_id"
            )
        return _local_members(values.local_processes, config)
    if any_by_hand:
        if None in by_hand:
            raise ValueError("--coordinator, --num_processes and --process_id go together")
        return [_member_by_hand(values.coordinator, values.num_processes, values.process_id)]
    if values.detect_cluster and (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        return [Member(num_processes=tasks, detect="slurm")]
    return [Member(detect=None)] if values.detect_cluster and config.platform == "tpu" else []


def _local_members(count: int, config: MeshConfig) -> list[Member]:
    if config.platform != "cpu":
        raise ValueError(f"--local_processes needs a CPU config, not one for {config.platform}")
    if not 1 <= count <= MAX_LOCAL_PROCESSES:
        raise ValueError(f"--local_processes must be from 1 to {MAX_LOCAL_PROCESSES}, not {count}")
    if config.fixed_devices % count and -1 not in config.on("cpu", count).mesh.values():
        raise ValueError(f"{count} processes cannot share the config's {config.fixed_devices} devices evenly")
    coordinator = f"{LOOPBACK}:{free_port()}"
    return [Member(coordinator, num_processes=count, process_id=number) for number in range(count)]


def _member_by_hand(coordinator: str, num_processes: int, process_id: int) -> Member:
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(f"--coordinator must be HOST:PORT, not {coordinator!r}")
    if process_id >= num_processes:
        raise ValueError(f"--process_id must be below --num_processes={num_processes}")
    return Member(coordinator, num_processes=num_processes, process_id=process_id)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def start_seconds(values: flags.FlagValues, member: Member) -> int:
    """How long to wait for the others. The hosts of a pod may be reached, and read their files, minutes apart."""
    if values["start_timeout"].present or member.on_loopback:
        return values.start_timeout
    return START_SECONDS_ACROSS_HOSTS


def join(member: Member, start_timeout: int) -> None:
    if member.on_loopback:
        _keep_gloo_on_loopback()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    jax.distributed.initialize(
        member.coordinator,
        member.num_processes,
        member.process_id,
        cluster_detection_method=member.detect,
        coordinator_bind_address=member.coordinator if member.on_loopback else None,
        initialization_timeout=start_timeout,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def _keep_gloo_on_loopback() -> None:
    """The CPU transport binds whatever the host name resolves to, and JAX has no setting for that."""
    native: Any = importlib.import_module("jaxlib._jax")
    native.make_gloo_tcp_collectives = functools.partial(native.make_gloo_tcp_collectives, hostname=LOOPBACK)


def gather(values: np.ndarray) -> np.ndarray:
    """[processes, ...]: every process's `values`, even if their meshes differ."""
    if jax.process_count() == 1:
        return values[None]
    mesh = process_mesh(jax.devices())
    spread = jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec("process")), values[None]
    )
    return np.asarray(copy_to_all(mesh)(spread))


def process_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """One device of each process, in the processes' order."""
    leaders = {device.process_index: device for device in devices}
    return Mesh(np.array([leaders[number] for number in sorted(leaders)]), ("process",))


@functools.cache
def copy_to_all(mesh: Mesh) -> jax.stages.Wrapped:
    """The launcher's only collective: it gives every device of the mesh the whole of an array."""
    return jax.jit(lambda array: array, out_shardings=NamedSharding(mesh, PartitionSpec()))


def first_problem(problem: str | None) -> str | None:
    """Each process gives what went wrong in it, if anything. All get the first of those, so they stay in step."""
    if jax.process_count() == 1:
        return problem
    if problem and jax.process_index():
        problem = f"{problem:.900} (in process {jax.process_index()})"
    padded = (problem or "").encode(errors="backslashreplace")[:_PROBLEM_BYTES].ljust(_PROBLEM_BYTES, b"\0")
    texts = (
        row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in gather(np.frombuffer(padded, np.int32))
    )
    return next(filter(None, texts), None)


def fail_together(message: str) -> NoReturn:
    """For what every process has just learned."""
    if jax.process_count() > 1:
        jax.distributed.shutdown()  # a barrier: every process knows the cause before the coordinator goes
    raise ValueError(message)


def check_agreement(job: dict[str, str]) -> None:
    """Processes with different inputs would give wrong answers, or wait for each other for ever."""
    digests = [list(hashlib.sha256(value.encode()).digest()) for value in job.values()]
    by_process = gather(np.array(digests, np.int32))
    differences = np.argwhere((by_process != by_process[:1]).any(-1))
    if len(differences):
        process, key = differences[0]
        fail_together(f"process {process} and process 0 differ in their {list(job)[key]}")
