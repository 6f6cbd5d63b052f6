"""The documented commands of examples/language."""

import json
import subprocess
import sys

import pytest

from examples.language.chat import DEFAULT_MODEL
from tests import support

pytestmark = pytest.mark.slow


def run(command):
    support.hub_model(DEFAULT_MODEL)
    return subprocess.check_output([sys.executable, "-m", *command.split()], cwd=support.ROOT, text=True)


def test_a_name_from_a_list(tmp_path):
    (tmp_path / "names.txt").write_text("Oslo\nLima\nBergen\nNew York\n")
    assert (
        run(f"examples.language.from_list --names={tmp_path}/names.txt --beam_size=1").split()[-1] == "Oslo"
    )


def test_json_under_a_schema():
    printed = run("examples.language.with_schema --num_samples=1 --max_length=30")
    assert set(json.loads(printed[printed.index("{") :])) == {"city", "country", "population", "coastal"}
