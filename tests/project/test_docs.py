"""Runs the Python examples of each page, in order, and follows the links between pages."""

import re
import subprocess
import sys

import pytest

import static_dist as sd
from static_dist.launch import _cli
from tests import support

PAGES = [*support.ROOT.glob("*.md"), *sorted(support.ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    assert subprocess.run([sys.executable, "-c", examples(page)], cwd=tmp_path).returncode == 0


def test_the_example_model_decodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "documented.py").write_text(examples(support.ROOT / "docs/command-line.md"))
    sd.build_index([[1, 2], [3, 4]]).save("index")
    support.write_requests("in.jsonl", [[1, 4]])
    assert (
        _cli.run(
            ["decode", "--index=index", "--requests=in.jsonl", "--output=out", "--model=documented:factory"]
        )
        == 0
    )
    assert len(support.read_answers("out")[0]["results"]) == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", target.read_text())
            ]
