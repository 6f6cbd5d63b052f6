"""An interrupted `decode` goes on from where it was, and only as the same job."""

import fcntl
import pathlib

import pytest

from static_dist.retrieval import Engine
from tests import support
from tests.launch.conftest import DECODE

COMMAND = f"{DECODE} --model=tests.launch.models:toy --batch_size=2"
PROMPTS = [[number] for number in range(7)]


@pytest.fixture
def interrupt(cli, monkeypatch):
    """Runs a command until its fourth batch is due. Two batches, or four answers, are written by then."""
    support.write_requests("in.jsonl", PROMPTS)
    dispatch = Engine.dispatch

    def until_the_fourth(engine, batch):
        if batch.requests[0].number == 6:
            raise KeyboardInterrupt
        return dispatch(engine, batch)

    def run(command=COMMAND):
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "dispatch", until_the_fourth)
            assert "interrupted" in cli(command, fails=True)

    return run


def outputs(folder):
    return sorted(path.name for path in folder.glob("out*"))


def test_a_torn_answer_is_written_again(cli, interrupt, tmp_path):
    cli(COMMAND)
    whole = (tmp_path / "out.jsonl").read_text()
    interrupt()
    partial = tmp_path / "out.jsonl.partial"
    partial.write_text(partial.read_text()[:-9])
    assert "Resuming after 3 answers" in cli(COMMAND)
    assert (tmp_path / "out.jsonl").read_text() == whole and outputs(tmp_path) == ["out.jsonl"]


def test_only_requests_that_have_no_answer_yet_may_change(cli, interrupt, tmp_path):
    interrupt()
    finished = (tmp_path / "out.jsonl.partial").read_text()
    support.write_requests("in.jsonl", [*PROMPTS[:3], [30], *PROMPTS[4:]])
    assert "differs in its requests, at line 4 of in.jsonl" in cli(COMMAND, fails=True)
    support.write_requests("in.jsonl", PROMPTS)
    requests = tmp_path / "in.jsonl"
    requests.write_text(requests.read_text().replace("[1]}", '[1], "allow": []}'))
    assert "differs in its requests, at line 2 of in.jsonl" in cli(COMMAND, fails=True)
    support.write_requests("in.jsonl", PROMPTS[:3])
    assert "there are now only 3" in cli(COMMAND, fails=True)
    support.write_requests("in.jsonl", [*PROMPTS[:4], [-1]])
    assert "line 5: prompt must be" in cli(COMMAND, fails=True)
    assert (tmp_path / "out.jsonl.partial").read_text() == finished

    support.write_requests("in.jsonl", [*PROMPTS[:4], [30], [31], [32], [33]])
    assert "Resuming after 4 answers" in cli(COMMAND)
    resumed = (tmp_path / "out.jsonl").read_text()
    cli(COMMAND)
    assert resumed.startswith(finished) and resumed == (tmp_path / "out.jsonl").read_text()


def test_other_weights_options_or_items_are_refused(cli, interrupt, tmp_path, monkeypatch):
    interrupt()
    finished = (tmp_path / "out.jsonl.partial").read_text()
    assert "differs in its options" in cli(f"{COMMAND} --beam_size=3", fails=True)
    assert "differs in its options" in cli(f"{COMMAND} --exact", fails=True)
    assert "differs in its model" in cli(f"{DECODE} --model=untrained --batch_size=2", fails=True)
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHTS", "1")
        assert "differs in its weights" in cli(COMMAND, fails=True)
    (tmp_path / "gone.txt").write_text("0\n")
    cli("update --index=index --remove=gone.txt")
    assert "differs in its index" in cli(COMMAND, fails=True)
    assert (tmp_path / "out.jsonl.partial").read_text() == finished


@pytest.mark.slow
def test_split_weights_are_known_again_on_another_mesh(cli, interrupt, monkeypatch):
    command = COMMAND.replace(":toy", ":split_toy")
    interrupt(command)
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHTS", "1")
        assert "differs in its weights" in cli(f"{command} --mesh_index=2", fails=True)
    assert "Resuming after 4 answers" in cli(f"{command} --mesh_index=2")


@pytest.mark.parametrize(("method", "count"), [("replace", 1), ("replace", 2), ("unlink", 1)])
def test_a_rerun_after_a_stop_at_any_step_leaves_only_the_output(cli, interrupt, tmp_path, method, count):
    interrupt()
    real = getattr(pathlib.Path, method)
    calls = []

    def stopping(path, *arguments, **keywords):
        if path.name.startswith("out.jsonl"):
            calls.append(path)
            if len(calls) == count:
                raise KeyboardInterrupt
        return real(path, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pathlib.Path, method, stopping)
        cli(COMMAND, fails=True)
    cli(COMMAND)
    assert [answer["id"] for answer in support.read_answers("out.jsonl")] == list(range(7))
    assert outputs(tmp_path) == ["out.jsonl"]


def test_two_runs_cannot_write_one_file(cli, tmp_path):
    with (tmp_path / "out.jsonl.partial").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another decode is writing" in cli(COMMAND, fails=True)
