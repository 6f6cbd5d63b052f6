"""Jobs of several processes, on loopback and with cluster detection off."""

import os
import signal
import subprocess
import sys
import time

import pytest

import static_dist as sd
from static_dist.launch import _cli
from static_dist.launch.cluster import _cluster
from tests import support

# Large enough that `place` shards its last level.
IDS = support.catalog("uniform", 2, 2048, 700_000)
LIMIT = 120  # a job must end within a minute; a busy test machine gets twice that


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    sd.build_index(IDS, 2048).save(folder / "index")
    support.write_requests(folder / "in.jsonl", [[number, 5] for number in range(43)])
    files = [f"--index={folder}/index", f"--requests={folder}/in.jsonl", "--model=tests.launch.models:toy"]
    return ["decode", *files, "--config=cpu-2x4", "--beam_size=4", "--batch_size=8", "--nodetect_cluster"]


@pytest.fixture(scope="module")
def expected(flags, tmp_path_factory):
    output = tmp_path_factory.mktemp("alone") / "out.jsonl"
    assert _cli.run([*flags, f"--output={output}", "--config=cpu-1"]) == 0
    assert [answer["id"] for answer in support.read_answers(output)] == list(range(43))
    return output.read_text()


@pytest.fixture
def start(flags, tmp_path):
    jobs = []

    def start(*more, **environment):
        command = [
            sys.executable,
            "-m",
            "static_dist.launch",
            *flags,
            f"--output={tmp_path}/out.jsonl",
            *more,
        ]
        jobs.append(
            subprocess.Popen(
                command,
                cwd=support.ROOT,
                env=os.environ | environment,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return jobs[-1]

    yield start
    for job in jobs:
        if job.returncode is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.communicate()


def ending(job):
    """The exit status and the last message, once no process of the job is left."""
    errors = job.communicate(timeout=LIMIT)[1]
    with pytest.raises(ProcessLookupError):
        os.killpg(job.pid, 0)
    return job.returncode, errors.strip().rpartition("\n")[2]


def by_hand(count):
    coordinator = f"--coordinator=127.0.0.1:{_cluster.free_port()}"
    return [(coordinator, f"--num_processes={count}", f"--process_id={number}") for number in range(count)]


def wait_for_answers(tmp_path):
    partial, deadline = tmp_path / "out.jsonl.partial", time.monotonic() + LIMIT
    while not (partial.exists() and partial.stat().st_size):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 4])
def test_the_answers_of_one_process(start, expected, tmp_path, processes):
    assert ending(start(f"--local_processes={processes}", "--config=cpu-8"))[0] == 0
    assert (tmp_path / "out.jsonl").read_text() == expected


@pytest.mark.slow
def test_a_killed_worker_is_named_and_a_rerun_loses_and_repeats_nothing(start, expected, tmp_path):
    assert ending(start("--local_processes=2", FAULT="kill")) == (
        1,
        "static-dist: worker 1 was killed by SIGKILL",
    )
    assert 0 < len((tmp_path / "out.jsonl.partial").read_text().splitlines()) < 43
    assert [ending(job)[0] for job in [start(*member) for member in by_hand(2)]] == [0, 0]
    assert (tmp_path / "out.jsonl").read_text() == expected


@pytest.mark.slow
def test_a_worker_that_raises_on_another_host(start):
    first, second = [ending(job) for job in [start(*member, FAULT="raise") for member in by_hand(2)]]
    assert second == (1, "static-dist: worker 1: RuntimeError: the model broke")
    assert first[0] == 1 and "another process died or failed" in first[1]


@pytest.mark.slow
def test_a_request_that_one_host_refuses_is_named_on_all(start, tmp_path):
    for status, message in map(ending, [start(*member, FAULT="refuse") for member in by_hand(2)]):
        assert status == 1 and message.endswith("line 25: where ran for more than 5 s (in process 1)")
    assert not list(tmp_path.glob("out*"))


@pytest.mark.slow
@pytest.mark.parametrize("present", [0, 1])
def test_a_worker_that_never_arrives(start, present):
    status, message = ending(start(*by_hand(2)[present], "--start_timeout=2"))
    assert status == 1 and "not every process arrived" in message


@pytest.mark.slow
@pytest.mark.parametrize("what", ["index", "config"])
def test_workers_that_disagree(start, tmp_path, what):
    sd.build_index(IDS[:100], 2048).save(tmp_path / "other")
    first, second = by_hand(2)
    jobs = start(*first), start(*second, f"--index={tmp_path}/other" if what == "index" else "--config=cpu-8")
    for status, message in map(ending, jobs):
        assert status == 1 and f"process 1 and process 0 differ in their {what}" in message


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_job_that_is_stuck(start, tmp_path, number):
    job = start("--local_processes=2", FAULT="hang")
    wait_for_answers(tmp_path)
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)  # a terminal signals the group
    assert ending(job)[0] == 128 + number
