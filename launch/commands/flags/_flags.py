"""Flags that several commands share."""

from typing import Any

from absl import flags

from static_dist.sharding import (
    _AXES as AXES,
    _PLATFORMS as PLATFORMS,
    _Config as Config,
    _read_config as read_config,
)


def define_config(
    values: flags.FlagValues, default: str | None = None, *, otherwise: str = "one CPU device"
) -> None:
    text = "A YAML mesh config, or a bundled one's name."
    if default is None:
        text += f" By default all of this machine's GPUs or TPUs, or else {otherwise}."
    flags.DEFINE_string("config", default, text, flag_values=values)
    flags.DEFINE_enum("platform", None, PLATFORMS, "Overrides the config's platform.", flag_values=values)
    for axis in AXES:
        flags.DEFINE_integer(f"mesh_{axis}", None, f"Overrides the config's mesh.{axis}.", flag_values=values)


def define_memory_limit(values: flags.FlagValues) -> None:
    flags.DEFINE_string("memory_limit", "4GB", "The most memory that the build may use.", flag_values=values)


def config(values: flags.FlagValues) -> Config:
    sizes = {axis: values[f"mesh_{axis}"].value for axis in AXES}
    return read_config(values.config, platform=values.platform, **sizes)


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
