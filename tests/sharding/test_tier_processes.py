"""Tiers and rules in a job of two processes, on loopback and with cluster detection off."""

import json
import subprocess
import sys

import numpy as np
import pytest

import static_dist as sd
from tests import support
from tests.launch.models import toy_logits
from tests.trie.test_rule_slots import BEAMS, boosted_search


@pytest.mark.slow
def test_each_process_reads_the_files_for_its_own_devices(tmp_path):
    ids = support.catalog("skewed", 3)
    prices = np.random.default_rng(0).random(len(ids))
    sd.build_index(ids, 40, fields={"price": prices}).save(tmp_path / "index")
    limits = [0.1, 0.4, 0.7, 1.0]
    requests = [
        {"id": number, "prompt": [number, 5], "where": f"price < {limit}", "boost": "5 * price"}
        for number, limit in enumerate(limits)
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    files = [f"--index={tmp_path}/index", f"--requests={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl"]
    job = ["--config=cpu-1", "--mesh_index=2", "--local_processes=2", "--nodetect_cluster"]
    search = [
        "--model=tests.launch.models:toy",
        f"--beam_size={BEAMS}",
        "--batch_size=4",
        "--device_bytes=1kB",
    ]
    command = [sys.executable, "-m", "static_dist.launch", "decode", *files, *job, *search]
    subprocess.run(command, cwd=support.ROOT, check=True)

    answers = support.read_answers(tmp_path / "out.jsonl")
    for request, limit, answer in zip(requests, limits, answers, strict=True):
        boosts = np.where(prices < limit, 5 * prices, -np.inf)
        expected = boosted_search(ids, boosts, toy_logits(40, request["prompt"]))
        assert [tuple(result["tokens"]) for result in answer["results"]] == [one_id for one_id, _ in expected]
