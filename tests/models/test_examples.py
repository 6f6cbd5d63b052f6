"""The documented commands of examples/language."""

import json
import subprocess
import sys

import pytest

from examples.language import smollm
from tests import support

pytestmark = pytest.mark.slow


def run(command):
    support.hub_model(smollm.DEFAULT)
    return subprocess.check_output([sys.executable, "-m", *command.split()], cwd=support.ROOT, text=True)


def test_a_name_from_a_list(tmp_path):
    (tmp_path / "names.txt").write_text("Oslo\nLima\nBergen\nNew York\n")
    assert (
        run(f"examples.language.from_list --names={tmp_path}/names.txt --beam_size=1").split()[-1] == "Oslo"
    )


def test_json_under_a_schema():
    printed = run("examples.language.with_schema --num_samples=1 --max_length=30")
    assert set(json.loads(printed[printed.index("{") :])) == {"city", "country", "population", "coastal"}


def test_the_factory_in_decode(tmp_path):
    support.write_requests(tmp_path / "in.jsonl", [[504, 3575, 282, 4649, 314]])
    run(
        f"static_dist.launch decode --regex=[0-9]{{3}} --tokenizer={smollm.DEFAULT} --temperature=0 "
        f"--model=examples.language.smollm:factory --requests={tmp_path}/in.jsonl --output={tmp_path}/out.jsonl"
    )
    (answer,) = support.read_answers(tmp_path / "out.jsonl")
    text = answer["results"][0]["text"]
    assert len(text) == 3 and text.isdigit()
