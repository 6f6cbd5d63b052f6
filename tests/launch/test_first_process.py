"""The command as a container's first process, to which Linux delivers no signal that it has no handler for."""

import ast
import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import static_dist as sd
from tests import support

CONTAINER = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
# It stands for an import or a compilation, during which Python runs no handler.
STUCK_JAX = "import itertools; print('importing', flush=True); sum(itertools.repeat(0))"


def start(folder, jax_source):
    if subprocess.run(["sh", "-c", " ".join([*CONTAINER, "true"])], capture_output=True).returncode:
        pytest.skip("needs unshare, and the right to make a process namespace")
    (folder / "jax.py").write_text(jax_source)
    environment = os.environ | {"PYTHONPATH": f"{folder}:{support.ROOT}"}
    command = [*CONTAINER, sys.executable, "-m", "static_dist.launch", "serve"]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def test_sigterm_ends_it_while_jax_is_imported(tmp_path):
    with start(tmp_path, STUCK_JAX) as container:
        try:
            assert container.stdout.readline() == b"importing\n"
            children = Path(f"/proc/{container.pid}/task/{container.pid}/children")
            if not children.exists():
                pytest.skip("needs /proc to find the first process")
            os.kill(int(children.read_text()), signal.SIGTERM)
            assert container.wait(60) == 128 + signal.SIGTERM
        finally:
            container.kill()


def test_its_exit_status_is_the_commands(tmp_path):
    with start(tmp_path, "raise SystemExit(7)") as container:
        assert container.wait(60) == 7


def test_the_names_that_are_imported_late_are_those_that_type_checkers_see():
    imports = [
        node
        for node in ast.walk(ast.parse(Path(sd.__file__).read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    homes = {alias.name: node.module for node in imports for alias in node.names}
    for name in sd.__all__:
        assert getattr(sd, name) is getattr(importlib.import_module(homes[name]), name) and name in dir(sd)
