"""The files of deploy/ are linted, and their flags are parsed. Nothing here builds an image or needs a cluster."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from absl import flags

from static_dist.launch.commands import _serve
from tests import support

DEPLOY = support.ROOT / "deploy"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["hadolint Dockerfile", "kubernetes-validate --strict kubernetes.yaml"],
    ids=["image", "manifest"],
)
def test_the_linter_finds_nothing(command):
    program, *arguments = command.split()
    assert subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=DEPLOY).returncode == 0


def test_the_manifest_mounts_what_the_flags_name():
    entry_point = json.loads(
        re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    )
    values = flags.FlagValues()
    _serve.define_flags(values)
    values([word.replace("/etc/static-dist", str(DEPLOY)) for word in entry_point[1:]])
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    assert Path(values.index).parent == Path(values.checkpoint).parent == mounts["data"]
    assert (Path(values.token_file).parent, Path(values.compilation_cache)) == (
        mounts["token"],
        mounts["cache"],
    )
    assert values.port == container["ports"][0]["containerPort"]
