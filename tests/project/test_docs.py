"""Runs the Python examples of each page, in order, and follows the links between pages."""

import ast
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


def marked(page):
    """Each page takes a process, so only the README's example is among the quick tests."""
    marks = [] if page.name == "README.md" else [pytest.mark.slow]
    needs_torch = page.read_text().startswith("<!-- test: torch -->")
    return pytest.param(page, marks=[pytest.mark.torch] if needs_torch else marks, id=page.name)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path):
    if page.read_text().startswith("<!-- test:"):
        support.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    if page.read_text().startswith("<!-- test: torch -->"):
        pytest.importorskip("torch")
    assert subprocess.run([sys.executable, "-c", examples(page)], cwd=tmp_path).returncode == 0


@pytest.mark.slow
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
            titles = re.findall(r"#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: (\S+)", (support.ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = []
    for package in ("", "sharding", "retrieval", "models", "grammar", "hf", "launch"):
        source = (support.ROOT / "static_dist" / package / "__init__.py").read_text()
        names = ast.literal_eval(source.partition("__all__ = ")[2])
        public += [".".join(filter(None, ["static_dist", package, name])) for name in names]
    assert sorted(listed) == sorted(public)
