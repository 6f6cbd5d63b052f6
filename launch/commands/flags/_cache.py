"""The flag for JAX's compilation cache, which makes a second start fast."""

import contextlib
import os
from pathlib import Path

import jax
from absl import flags


def define_flags(values: flags.FlagValues) -> None:
    text = (
        "A folder for compiled programs, or '' for none. By default JAX_COMPILATION_CACHE_DIR, "
        "or else static-dist/jax in your cache folder."
    )
    flags.DEFINE_string("compilation_cache", None, text, flag_values=values)


def enable(values: flags.FlagValues) -> None:
    """Call it before anything is compiled, since JAX opens its cache once."""
    if values.compilation_cache == "":
        jax.config.update("jax_enable_compilation_cache", False)
    elif values.compilation_cache is not None:
        _use(Path(values.compilation_cache).expanduser())
    elif jax.config.values["jax_enable_compilation_cache"] and (
        jax.config.values["jax_compilation_cache_dir"] is None
    ):
        with contextlib.suppress(OSError, RuntimeError):  # a container may have no home that can be written
            _use(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "static-dist", "jax"))


def _use(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # whoever can write there can run code as this user
    jax.config.update("jax_compilation_cache_dir", str(folder))
