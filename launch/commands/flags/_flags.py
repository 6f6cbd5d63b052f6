"""Defines flags by topic, lists them for `--help`, and reads those that several commands share."""

import textwrap
from collections.abc import Callable
from typing import Any

from absl import flags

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


def define_memory_limit(topic: Topic) -> None:
    topic.string("memory_limit", "The most memory that the build may use.", "4GB")


def define_dtype(topic: Topic) -> None:
    topic.choice("dtype", "Of the checkpoint's weights.", "float32", enum_values=("float32", "bfloat16"))


def config(values: flags.FlagValues) -> MeshConfig:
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
