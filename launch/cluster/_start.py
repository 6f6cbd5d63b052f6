"""How the commands that run a model start: alone, or as one of a job's supervised workers."""

import contextlib
import dataclasses
import functools
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import jax
from absl import flags

from static_dist._base import optional
from static_dist.launch.cluster import _cluster, _supervisor
from static_dist.sharding import MeshConfig, select_platform


@dataclasses.dataclass(frozen=True)
class Job:
    """What a command has ready before JAX starts."""

    config: MeshConfig
    work: Callable[
        [], str | None
    ]  # returns the closing message, or None in a process that has nothing to say


def start(
    command: str,
    values: flags.FlagValues,
    read: Callable[[flags.FlagValues], Job],
    *,
    shared_files: tuple[str, ...] = (),
    stop_seconds: float = 0,
) -> None:
    """Does the work of `read(values)` in every process of the job, once JAX has started on the config's platform.

    Args:
      command: the command's name, with which workers are started.
      values: its flags, among them those of the model, the devices and the processes.
      read: checks the input without starting JAX. A supervisor calls it too, so bad input starts no worker.
      shared_files: the flags that name a file which every process reads, and which therefore cannot be a pipe.
      stop_seconds: how long workers get to finish after SIGTERM or Ctrl-C. Each is then sent SIGTERM.
    """

    def work_as(member: _cluster.Member) -> str | None:
        job = read(values)
        select_platform(job.config, member.num_processes or 1)
        if not member.on_loopback:
            _tell_where_the_output_is()
        return job.work()

    _enable_compilation_cache(values)
    if member := _supervisor.assigned_member():
        _supervisor.run_worker(
            join=functools.partial(_cluster.join, member, _cluster.start_seconds(values, member)),
            work=functools.partial(work_as, member),
        )
    job = read(values)
    members = _cluster.members(values, job.config)
    on_torch = "backend" in values and values.backend == "torch"
    if not members:
        if on_torch and values.checkpoint is not None:
            optional("static_dist.hf", "torch")  # before JAX starts, since it keeps JAX from filling the GPU
        select_platform(job.config, 1)
        if message := job.work():
            print(message)
        return
    if on_torch and any(member.num_processes != 1 for member in members):
        raise ValueError("--backend=torch runs in one process; for several, use --backend=jax")
    for name in shared_files:
        if not os.path.isfile(values[name].value):
            raise ValueError(f"--{name} must be a regular file, since every process reads it")
    given = [values[name].serialize() for name in values if values[name].present]
    _supervisor.supervise([command, *given], members, stop_seconds=stop_seconds)


def _tell_where_the_output_is() -> None:
    """On a TPU slice, the chips' wiring decides which host is process 0, and it need not be worker 0."""
    if jax.process_index() == 0 and jax.process_count() > 1:
        where = f"Process 0 of {jax.process_count()} is on the host {socket.gethostname()}."
        print(where, "It writes the output, or takes a server's requests.", file=sys.stderr, flush=True)


def _enable_compilation_cache(values: flags.FlagValues) -> None:
    """Call it before anything is compiled, since JAX opens its cache once."""
    if values.compilation_cache == "":
        jax.config.update("jax_enable_compilation_cache", False)
    elif values.compilation_cache is not None:
        _keep_programs_in(Path(values.compilation_cache).expanduser())
    elif jax.config.values["jax_enable_compilation_cache"] and (
        jax.config.values["jax_compilation_cache_dir"] is None
    ):
        with contextlib.suppress(OSError, RuntimeError):  # a container may have no home that can be written
            _keep_programs_in(
                Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "static-dist", "jax")
            )


def _keep_programs_in(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write there can run code as this user
    jax.config.update("jax_compilation_cache_dir", str(folder))
