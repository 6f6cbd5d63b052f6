"""The package as users get it. It is installed into a folder, beside this environment's dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("static_dist", "sharding", "launch", "configs"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for line in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *line.split()], cwd=folder, check=True)
    return folder


def pip(command, *arguments):
    options = ["-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def test_the_core_imports_no_extra():
    extras = [
        "duckdb",
        "huggingface_hub",
        "jinja2",
        "jsonschema",
        "safetensors",
        "llguidance",
        "optax",
        "pyarrow",
        "tokenizers",
        "torch",
        "transformers",
    ]
    script = "import sys, static_dist.launch._cli; print(*sys.modules)"
    assert set(extras).isdisjoint(subprocess.check_output([sys.executable, "-c", script], text=True).split())


@pytest.mark.slow
@pytest.mark.parametrize(("source", "command"), [("wheel", ["demo"]), ("git", ["plan", "--items=1e6"])])
def test_it_runs_beside_a_users_own_modules(repository, tmp_path, source, command):
    site, package = tmp_path / "site", f"git+{repository.as_uri()}"
    if source == "wheel":
        pip("wheel", f"--wheel-dir={tmp_path}", repository)
        (package,) = tmp_path.glob("*.whl")
    pip("install", f"--target={site}", package)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"static_dist", "bin"}
    assert (site / "static_dist/launch/slurm.sbatch").exists()
    for name in ("sharding.py", "launch.py", "configs.py"):
        (tmp_path / name).write_text("raise SystemExit('imported the wrong module')")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{site}"}
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, text=True)

    assert str(site) in run(
        sys.executable, "-c", "from static_dist import sharding; print(sharding.__file__)"
    )
    in_checkout = [sys.executable, "-c", "from static_dist import sharding; sharding.load_mesh('cpu-1')"]
    subprocess.run(in_checkout, cwd=repository, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    printed = " ".join(run(site / "bin/static-dist", *command).split())
    assert "8 index" in printed and "a device" in printed
    assert source == "git" or "with the constraint 100.0% without it 0." in printed
