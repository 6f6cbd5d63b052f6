"""The cold-start example: its protocol and its measure by hand, and a tiny run of the whole."""

import json
import subprocess
import sys

import numpy as np
import pytest

from examples.cold_start import data, evaluate
from static_dist.launch import _cli
from tests import support


def test_no_cold_item_is_trained_on_or_seen_by_validation():
    sequences = [np.array(row) for row in ([0, 1], [0, 3], [3, 1], [1, 2], [3, 2], [3])]
    table = data.Data(list("abcd"), [""] * 4, np.arange(4), sequences)
    test, validation = (data.split(table, 0.25, flag) for flag in (False, True))
    assert ([row.tolist() for row in test.train], test.targets.tolist()) == ([[0, 1], [1, 2]], [3])
    assert ([row.tolist() for row in validation.train + validation.histories]) == [[0, 1], [1]]
    windows = data.windows([np.arange(20)])
    assert sorted(windows[:, 1:][windows[:, 1:] >= 0]) == list(range(1, 20))


def test_a_shared_id_is_no_free_hit():
    rankings = [[[1, 2, 3, 4]], [[]] * 9 + [[1, 2]], [[5], [1]], [[5]]]
    assert evaluate.hits(rankings, np.ones(4)).tolist() == [[0.25, 1], [0, 0.5], [0, 1], [0, 0]]
    np.testing.assert_allclose(
        evaluate.recall(np.tile(np.arange(100)[:, None] < 10, 2))["@1"], [10, 5.52, 17.44], 1e-3
    )


@pytest.mark.slow
def test_a_tiny_run_and_its_model_through_decode(tmp_path, monkeypatch):
    support.hub_model("Xenova/all-MiniLM-L6-v2")
    rng, kinds = np.random.default_rng(0), ["lipstick", "football", "teddy bear", "tent", "piano"]
    items = [f"i{n},{kinds[n % 5]} {n}\n" for n in range(100)]
    bought = [np.sort(rng.choice(np.arange(user % 5, 100, 5), 4, False)) for user in range(300)]
    events = [f"{user},{place},i{n},{n}\n" for user, row in enumerate(bought) for place, n in enumerate(row)]
    (tmp_path / "items.csv").write_text("item,title\n" + "".join(items))
    (tmp_path / "events.csv").write_text("user,position,item,time\n" + "".join(events))
    flags = (
        f"--interactions={tmp_path}/events.csv --items={tmp_path}/items.csv --output={tmp_path}/cold-start"
    )
    flags += " --text_columns=title --cold=0.05 --rqvae_steps=20 --steps=40 --config=cpu-1"
    subprocess.run(
        [sys.executable, "-m", "examples.cold_start", *flags.split()], cwd=support.ROOT, check=True
    )
    monkeypatch.chdir(tmp_path)
    recall = json.loads((tmp_path / "cold-start/results.json").read_text())["recall"]
    assert recall["constrained"]["@1"][0] > 3 * recall["random"]["@1"][0]
    flags = "--index=cold-start/index --requests=cold-start/requests.jsonl --output=out --batch_size=64"
    assert _cli.run(["decode", "--model=examples.cold_start.serve:factory", *flags.split()]) == 0
    best = [answer["results"][0]["items"][0] for answer in support.read_answers("out")]
    right = np.mean(
        [item == f"i{row[-1]}" for item, row in zip(best, [r for r in bought if r[-1] >= 95], strict=True)]
    )
    assert abs(100 * right - recall["constrained, seen excluded"]["@1"][0]) < 1e-6
