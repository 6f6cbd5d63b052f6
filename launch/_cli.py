"""`static-dist`: picks the command, parses its flags, and turns bad input into one line."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from types import ModuleType

from absl import flags

from static_dist.launch.commands import (
    _build,
    _check,
    _compact,
    _decode,
    _demo,
    _evaluate,
    _inspect,
    _plan,
    _serve,
    _train,
    _update,
)
from static_dist.launch.commands.flags import _flags

COMMANDS: dict[str, ModuleType] = {
    "demo": _demo,
    "check": _check,
    "build": _build,
    "inspect": _inspect,
    "train": _train,
    "decode": _decode,
    "serve": _serve,
    "evaluate": _evaluate,
    "update": _update,
    "compact": _compact,
    "plan": _plan,
}
_HELP = {"--help", "-h", "--helpfull", "--helpshort"}


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and returns its exit status."""
    try:
        status = _run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python flushes again at exit, and that must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


def _run(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in _HELP | {"help"}:
        listed = "\n".join(f"  {name:8} {command.__doc__}" for name, command in COMMANDS.items())
        more = "See static-dist COMMAND --help, and static-dist --version."
        print(f"usage: static-dist COMMAND [flags]\n\n{listed}\n\n{more}")
        return 0 if arguments else 2
    name = arguments[0]
    if name == "--version":
        print(f"static-dist {metadata.version('static-dist')}")
        return 0
    if name not in COMMANDS:
        return _fail(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}", 2)
    values = flags.FlagValues()
    COMMANDS[name].define_flags(values)
    if _HELP.intersection(arguments):
        print(f"usage: static-dist {name} [flags]\n\n{COMMANDS[name].__doc__}\n{_flags.describe(values)}")
        return 0
    try:
        if extra := values(arguments)[1:]:
            raise flags.Error(f"unexpected argument {extra[0]!r}; put a glob in quotes")
        COMMANDS[name].run(values)
    except flags.Error as error:
        return _fail(f"{error} (see static-dist {name} --help)", 2)
    except BrokenPipeError:
        raise
    except (ValueError, OSError) as error:
        return _fail(str(error), 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"static-dist: {message}", file=sys.stderr)
    return status
