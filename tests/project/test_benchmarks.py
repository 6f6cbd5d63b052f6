"""The benchmarks at tiny sizes. They check their own results; no time is asserted."""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def run(module, *flags):
    return subprocess.check_output([sys.executable, "-m", module, *flags], cwd=ROOT, text=True)


def test_the_quick_suite(tmp_path):
    run("benchmarks", "--quick", f"--output={tmp_path}")
    studies = json.loads((tmp_path / "results.json").read_text())["studies"]
    same = {row["method"]: row["same_beams"] for row in studies["methods"] if "same_beams" in row}
    assert [same[name] for name in ("paper's layout", "host trie", "PPV exact")] == [1, 1, 1]
    assert same["PPV top 50"] < 1 and same["bitmap"] < 1
    assert (tmp_path / "sweeps.png").stat().st_size and "| host trie |" in (
        tmp_path / "results.md"
    ).read_text()


def test_scale_checks_its_results_and_cleans_up(tmp_path):
    figures = json.loads(run("benchmarks.scale", "--items=1.2e6", f"--folder={tmp_path}"))
    assert figures["results_checked"] == 16 * 70 and not list(tmp_path.iterdir())


def test_rules_checks_its_results_and_the_budget():
    assert "most on the device, MB" in run("benchmarks.rules", "--quick")


def test_tiers_checks_its_results_and_cleans_up(tmp_path):
    assert "× resident" in run("benchmarks.tiers", "--quick", f"--folder={tmp_path}")
    assert not list(tmp_path.iterdir())


def test_semantic_ids_compares_with_faiss():
    assert "error, × faiss" in run("benchmarks.semantic_ids", "--items=2500", "--rounds=1")


def test_lists_checks_its_verdicts():
    assert "list_has_any" in run("benchmarks.lists", "--items=200000")


def test_changing_prints_what_updates_leave():
    assert "ms to open" in run("benchmarks.serving.changing", "--items=20000", "--updates=20", "--rounds=0")
