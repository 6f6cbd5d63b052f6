"""The next-item example: its protocol by hand, and a tiny run of its commands."""

import datetime
import importlib
import itertools
import re
import sys

import duckdb
import jax
import numpy as np
import pyarrow
import pytest

from examples.next_item import batches, data, rules, study, untrained


def test_no_stage_sees_the_test_item_and_only_the_refit_sees_the_one_before():
    reviews = data.Reviews(spellings={}, sequences={7: [1, 2, 3, 4, 5], 8: [6, 7]})
    assert reviews.for_training == [[1, 2, 3], []]
    assert reviews.for_refitting == [[1, 2, 3, 4], [6]]
    assert reviews.requests("validation") == [{"id": 7, "history": [1, 2, 3], "target": 4}]
    assert sorted((each["history"], each["target"]) for each in reviews.requests("test")) == [
        ([1, 2, 3, 4], 5),
        ([6], 7),
    ]


def test_every_pair_of_neighbours_is_trained_on_once():
    sequences = [list(range(40)), [50, 51], list(range(60, 65))]
    tokens = {item: [item] for item in range(65)}
    epoch = batches.one_epoch(sequences, tokens, items_per_batch=1, drop_rate=0, rng=np.random.default_rng(0))
    pairs = [pair for (row,) in epoch for pair in itertools.pairwise(row) if pair[1] != batches.PADDING]
    assert sorted(pairs) == [(item, item + 1) for items in sequences for item in items[:-1]]


def test_tokens_are_added_in_sorted_string_order(tmp_path):
    tokenizer = untrained.write_tokenizer(tmp_path, ["<b_1>", "<a_2>", "<a_10>", "<a_2>"])
    assert tokenizer.encode("<a_10><a_2><b_1>").ids == [0, 3, 4, 5]


def test_rules_applied_afterwards():
    first_reviews = {item: datetime.date(2010 + item, 1, 1) for item in range(4)}
    answers = [{"results": [{"items": [item], "score": -float(item)} for item in range(4)]}]
    assert rules.afterwards(answers, rules.only_newest(first_reviews, 0.5)) == [[2, 3]]
    assert rules.afterwards(answers, rules.boost_newest(first_reviews, 2.5)) == [[0, 3, 1, 2]]
    assert study.share_found([[1, 2], [9]], [[2, 3], [4, 5]]) == 1 / 4


@pytest.fixture(scope="module")
def run():
    def run_command(name, flags):
        """Under the promotion rules that the commands have, and that optax needs."""
        with (
            pytest.MonkeyPatch.context() as patch,
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
        ):
            patch.setattr(sys, "argv", [name, *flags.split()])
            importlib.import_module(f"examples.next_item.{name}").main()

    return run_command


@pytest.fixture(scope="module")
def folder(tmp_path_factory, run):
    """Each user reviews five items in a row, out of a ring of 36."""
    path = tmp_path_factory.mktemp("next_item")
    items = [
        {"item": n, "semantic_id": [n % 12, n // 12], "first_review": datetime.date(1980 + n, 1, 1)}
        for n in range(36)
    ]
    events = [
        {"user": user, "position": at, "item": (user + at) % 36} for user in range(900) for at in range(5)
    ]
    for name, rows in {"items": items, "events": events}.items():
        duckdb.from_arrow(pyarrow.Table.from_pylist(rows)).write_parquet(str(path / f"{name}.parquet"))
    tables = f"--interactions={path}/events.parquet --items={path}/items.parquet"
    sizes = "--layers=2 --width=32 --epochs=40 --saves=1 --validation_users=32"
    run("train", f"{tables} --folder={path} {sizes} --learning_rate=0.03")
    return path


def figures(printed, row):
    return [
        float(number)
        for number in re.findall(r"\d+\.\d+", printed.partition(f"| {row} |")[2].partition("\n")[0])
    ]


@pytest.mark.slow
def test_the_model_learns_the_ring(folder, run, capsys):
    run("recall", f"--folder={folder} --users=64 --transformers_users=0")
    printed = capsys.readouterr().out
    assert figures(printed, "Constrained")[0] > 0.9 > 0.4 > figures(printed, "Most popular")[0]
    assert figures(printed, "Unconstrained")[-1] > 0 == figures(printed, "Constrained")[-1]


@pytest.mark.slow
@pytest.mark.torch
def test_transformers_agrees(folder, run, capsys):
    pytest.importorskip("torch")
    run("recall", f"--folder={folder} --users=2")
    assert float(re.search(r"differ by at most (\S+)\.$", capsys.readouterr().out)[1]) < 1e-4


@pytest.mark.slow
def test_the_studies_of_beam_width_and_of_rules(folder, run, capsys):
    run("beam_width", f"--folder={folder} --users=2 --beam_sizes 20 --plot={folder}/beams.png")
    assert "gave the exact search's top 10" in capsys.readouterr().out
    run("rules", f"--folder={folder} --users=2 --shares 0.3 --boosts 3 --plot={folder}/rules.png")
    in_search, _, _, _, after_all_items, *_ = figures(capsys.readouterr().out, "30.0%")
    assert in_search == after_all_items == 100
    assert (folder / "beams.png").exists() and (folder / "rules.png").exists()
