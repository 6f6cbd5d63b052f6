"""Items enter and leave on time with no update, by process 0's clock."""

import json
import os
import subprocess
import sys

import pytest

import static_dist as sd
from static_dist._base import _process
from static_dist.launch import _cli
from static_dist.retrieval import Engine
from tests import support
from tests.server import clocked, running

FRESH = "added BETWEEN current_date - 1 AND now()"
REQUESTS = [{"id": 0, "prompt": [1], "where": FRESH}, {"id": 1, "prompt": [1], "subset": "fresh"}]
SEARCH = ["--beam_size=4", "--max_beam_size=4", "--batch_size=2", "--nodetect_cluster"]
TWO = ["--config=cpu-8", "--mesh_index=2", "--mesh_data=1", "--local_processes=2"]


@pytest.fixture
def folder(tmp_path):
    """Item n was added on day n of 1970."""
    rows = "".join(f"{day},{day} 0,1970-01-0{day + 1}\n" for day in range(8))
    (tmp_path / "items.csv").write_text("item,sid,added\n" + rows)
    catalog = sd.read_catalog(tmp_path / "items.csv", subsets={"fresh": FRESH})
    sd.build_index(catalog, 40).save(tmp_path / "index")
    (tmp_path / "clock").write_text("3")
    return tmp_path


def items(answer):
    return sorted(item for result in answer["results"] for item in result["items"])


def decode_command(folder, copies):
    requests = [request | {"id": number} for number, request in enumerate(REQUESTS * copies)]
    (folder / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    files = [f"--index={folder}/index", f"--requests={folder}/in.jsonl", f"--output={folder}/out.jsonl"]
    return ["decode", *files, *SEARCH]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], TWO], ids=["one process", "two processes"])
def test_a_server_follows_the_clock(folder, flags):
    with running.Server.of_index(
        folder, *flags, model=["--model=tests.server.clocked:toy", *SEARCH]
    ) as server:
        server.ready()
        for day in (3, 4, 7, 9):
            (folder / "clock").write_text(str(day))
            expected = [item for item in (day - 1, day) if item < 8]
            assert [items(server.answer(request)) for request in REQUESTS] == [expected] * 2


@pytest.mark.slow
def test_two_processes_decode_and_restrict_at_one_time(folder):
    model = "--model=tests.server.clocked:restricting"
    command = [sys.executable, "-m", "static_dist.launch", *decode_command(folder, 1), *TWO, model]
    environment = os.environ | {"GATES": str(folder / "gates")}
    subprocess.run(command, cwd=support.ROOT, env=environment, check=True, timeout=running.LIMIT)
    assert list(map(items, support.read_answers(folder / "out.jsonl"))) == [[2, 3]] * 2
    assert [(folder / name).read_text() for name in ("seen0", "seen1")] == ["[2, 3]"] * 2


def test_a_resumed_run_keeps_its_time(folder, monkeypatch, capsys):
    command = [*decode_command(folder, 4), "--model=tests.launch.models:toy", "--config=cpu-1"]
    dispatch = Engine.dispatch

    def until_the_last(engine, batch):
        if batch.requests[0].number == 6:
            raise KeyboardInterrupt
        return dispatch(engine, batch)

    monkeypatch.setattr(_process, "system_seconds", lambda: 3 * clocked.DAY)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "dispatch", until_the_last)
        assert _cli.run(command)
    monkeypatch.setattr(_process, "system_seconds", lambda: 6 * clocked.DAY)
    for expected in ([2, 3], [5, 6]):  # the second run is a new one
        assert not _cli.run(command)
        assert list(map(items, support.read_answers(folder / "out.jsonl"))) == [expected] * 8
    assert "Resuming after 4" in capsys.readouterr().err
