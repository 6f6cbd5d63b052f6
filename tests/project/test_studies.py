"""The studies on Amazon reviews: their protocol by hand, and a tiny run of their commands."""

import datetime
import importlib
import re
import sys

import duckdb
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from examples import cold_start
from examples.next_item import rules, study
from tests import support


def test_no_cold_item_is_seen_by_validation():
    sequences = [[0, 1], [0, 3], [3, 1], [1, 2], [3, 2]]
    rows = [
        {"user": user, "position": at, "item": item, "time": item}
        for user, items in enumerate(sequences)
        for at, item in enumerate(items)
    ]
    events = duckdb.from_arrow(pyarrow.Table.from_pylist(rows))
    assert cold_start.split(events, 0.25, False) == ([2, 1, 0], {3}, dict(enumerate(sequences)))
    assert cold_start.split(events, 0.25, True) == ([1, 0], {2}, {0: [0, 1], 3: [1, 2]})


def test_the_interval():
    assert study.with_interval(np.arange(100) < 10, "{:.2f}", 100) == "10.00 (5.52-17.44)"


def test_rules_applied_afterwards():
    first_reviews = {item: datetime.date(2010 + item, 1, 1) for item in range(4)}
    answers = [{"results": [{"items": [item], "score": -float(item)} for item in range(4)]}]
    assert rules.afterwards(answers, rules.only_newest(first_reviews, 0.5)) == [[2, 3]]
    assert rules.afterwards(answers, rules.boost_newest(first_reviews, 2.5)) == [[0, 3, 1, 2]]
    assert study.share_found([[1, 2], [9]], [[2, 3], [4, 5]]) == 1 / 4


def figures(printed, row):
    line = printed.partition(f"| {row} |")[2].partition("\n")[0]
    return [float(number) for number in re.findall(r"\d+\.\d+", line)]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Each user reviews four items of one kind, in the order of their age."""
    pytest.importorskip("sentence_transformers")
    support.hub_model("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    kinds = ["lipstick", "football", "teddy bear", "tent", "piano"]
    items = [
        {"item": n, "title": f"{kinds[n % 5]} {n}", "categories": None if n % 2 else "shop"}
        | {"first_review": datetime.date(1900 + n, 1, 1)}
        for n in range(100)
    ]
    rng = np.random.default_rng(0)
    events = [
        {"user": user, "position": at, "item": item, "time": item}
        for user in range(300)
        for at, item in enumerate(np.sort(rng.choice(range(user % 5, 100, 5), 4, False)).tolist())
    ]
    for name, rows in {"items": items, "events": events}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), f"{name}.parquet")

    def run_script(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        importlib.import_module(f"examples.{name}").main()
        return capsys.readouterr().out

    return run_script


TABLES = "--interactions=events.parquet --items=items.parquet --minutes=0.15"


@pytest.mark.torch
def test_the_next_item_studies(run, tmp_path):
    run("next_item.train", f"{TABLES} --folder=out")
    printed = run("next_item.recall", "--folder=out --users=64")
    assert figures(printed, "The model")[4] > 2 * figures(printed, "Most popular")[4]
    printed = run("next_item.beam_width", "--folder=out --users=2 --beam_sizes 20 --plot=beams.png")
    assert "gave the exact search's top 10" in printed
    printed = run("next_item.rules", "--folder=out --users=2 --shares 0.15 --boosts 3 --plot=rules.png")
    in_search, _, _, _, after_all_items, *_ = figures(printed, "15.0%")
    assert in_search == after_all_items == 100
    assert (tmp_path / "beams.png").exists() and (tmp_path / "rules.png").exists()


@pytest.mark.torch
def test_the_cold_start_study(run):
    printed = run("cold_start", f"{TABLES} --cold=0.05")
    assert figures(printed, "Constrained")[0] > 3 * figures(printed, "Random")[0]
    assert figures(printed, "Nearest neighbour")[0] == 100
