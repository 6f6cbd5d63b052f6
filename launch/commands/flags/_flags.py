"""Defines flags by topic, lists them for `--help`, and reads those that several commands share."""

import dataclasses
import os
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

from static_dist.launch.cluster import _cluster
from static_dist.sharding import (
    AXES,
    PLATFORMS,
    MeshConfig,
    read_config,
)

_MAIN = "Main flags"


class Topic:
    """Defines flags that `--help` lists together. With no title, they are the few that everyone needs.

    Each kind takes a name and a text, and perhaps a default and absl's keywords, such as `lower_bound`.
    """

    def __init__(self, values: flags.FlagValues, title: str = _MAIN):
        def kind(define: Callable[..., object]) -> Callable[..., object]:
            return lambda name, text, default=None, **more: define(
                name, default, help=text, flag_values=values, module_name=title, **more
            )

        self.string = kind(flags.DEFINE_string)
        self.integer = kind(flags.DEFINE_integer)
        self.number = kind(flags.DEFINE_float)
        self.switch = kind(flags.DEFINE_bool)
        self.choice = kind(flags.DEFINE_enum)
        self.comma_separated = kind(flags.DEFINE_list)
        self.repeated = kind(flags.DEFINE_multi_string)


def describe(values: flags.FlagValues) -> str:
    """Every flag under its topic, the main ones first."""
    lines = []
    for title, members in sorted(values.flags_by_module_dict().items(), key=lambda topic: topic[0] != _MAIN):
        lines.append(f"\n{title}:")
        for flag in members:
            text = flag.help.split(";\n")[0]  # absl's own remark on repeated flags follows the ";"
            default = f" Default: {flag.default_unparsed}." if flag.default else ""
            lines += [f"  --{flag.name}", textwrap.indent(textwrap.fill(text + default, 90), " " * 6)]
    return "\n".join(lines)


def define_config(topic: Topic, default: str | None = None, *, otherwise: str = "one CPU device") -> None:
    text = "A YAML mesh config, or a bundled one's name."
    if default is None:
        text += f" By default all of this machine's GPUs or TPUs, or else {otherwise}."
    topic.string("config", text, default)
    topic.choice("platform", "Overrides the config's platform.", enum_values=PLATFORMS)
    for axis in AXES:
        topic.integer(f"mesh_{axis}", f"Overrides the config's mesh.{axis}.")


def define_job(values: flags.FlagValues) -> None:
    """The flags that `cluster.start` reads."""
    Topic(values, "Devices").string(
        "compilation_cache",
        "A folder for compiled programs, or '' for none. By default JAX_COMPILATION_CACHE_DIR, "
        "or else static-dist/jax in your cache folder.",
    )

    job = Topic(values, "Several processes")
    job.integer(
        "local_processes", "Starts this many workers here, on loopback, sharing a CPU config's devices."
    )
    job.string("coordinator", "HOST:PORT of process 0, for starting by hand.")
    job.integer("num_processes", "With --coordinator: how many processes there are.", lower_bound=1)
    job.integer("process_id", "With --coordinator: this one's number, from 0.", lower_bound=0)
    waiting = (
        "Seconds to wait for all processes to arrive. The default is for a job on loopback; "
        f"any other waits {_cluster.START_SECONDS_ACROSS_HOSTS}."
    )
    job.integer("start_timeout", waiting, _cluster.START_SECONDS_ON_ONE_HOST, lower_bound=1)
    job.switch("detect_cluster", "Joins the other hosts of a TPU slice or a Slurm step.", True)


def define_memory_limit(topic: Topic) -> None:
    topic.string("memory_limit", "The most memory that the build may use.", "4GB")


def define_dtype(topic: Topic) -> None:
    topic.choice("dtype", "Of the checkpoint's weights.", "float32", enum_values=("float32", "bfloat16"))


def config(values: flags.FlagValues) -> MeshConfig:
    sizes = {axis: values[f"mesh_{axis}"].value for axis in AXES}
    found = read_config(values.config, platform=values.platform, **sizes)
    is_local_job = "local_processes" in values and values.local_processes is not None
    if is_local_job and values.config is None and values.platform is None:
        return dataclasses.replace(found, platform="cpu")
    return found


def check_writable(name: str, path: Path) -> None:
    """Before the work, which a mistake in the name would otherwise waste."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"--{name} must be a file that can be written, in a folder that exists, not {path}")


def require(values: flags.FlagValues, *names: str) -> None:
    if missing := [f"--{name}" for name in names if not values[name].value]:
        raise flags.Error(f"missing {' and '.join(missing)}")


def given(values: flags.FlagValues, *names: str) -> dict[str, Any]:
    """The values of those of these flags that are on the command line."""
    return {name: values[name].value for name in names if values[name].present}


def one_or_each(values: flags.FlagValues, name: str) -> int | list[int]:
    """A flag that takes one integer, or one for each level."""
    texts = values[name].value
    if not texts or not all(text.isdecimal() for text in texts):
        raise ValueError(f"--{name} must be an integer, or one for each level, not {','.join(texts)!r}")
    return int(texts[0]) if len(texts) == 1 else [int(text) for text in texts]
