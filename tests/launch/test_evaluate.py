"""`static-dist evaluate`: its files, what it prints, and what it refuses."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from static_dist.retrieval import Retriever, evaluate
from tests import support
from tests.launch.models import toy

EVALUATE = (
    "evaluate --index=index --requests=test.jsonl --model=tests.launch.models:toy --beam_size=4 --k=1,4"
)
REQUESTS = [{"prompt": [number], "target": [*range(number, 300, 4), "unknown"]} for number in range(4)]


def write(requests):
    Path("test.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))


def test_the_command_reports_what_the_function_does(cli):
    write(REQUESTS)
    printed = cli(f"{EVALUATE} --nosearch_error --output=out.jsonl --report=report.json")
    expected = evaluate(Retriever("index", model=toy, beam_size=4), REQUESTS, k=[1, 4], search_error=False)
    assert support.read_answers("out.jsonl") == expected.pop("answers")
    assert json.loads(Path("report.json").read_text()) == expected
    assert "{mean:.4f} ({low:.4f} to {high:.4f})".format_map(expected["metrics"]["ndcg@4"]) in printed
    assert "share an ID" in printed and "found@" not in printed


@pytest.mark.slow
def test_two_processes_report_what_one_does(cli):
    write(REQUESTS)
    alone = cli(f"{EVALUATE} --explain")
    flags = [*EVALUATE.split(), "--explain", "--config=cpu-2x4", "--nodetect_cluster"]
    flags += [f"--index={Path('index').resolve()}", f"--requests={Path('test.jsonl').resolve()}"]
    command = [sys.executable, "-m", "static_dist.launch", *flags]
    together = subprocess.check_output(command, cwd=support.ROOT, text=True, timeout=300)
    assert "found@4" in together and "not in the index  4\n" in together
    assert together[together.index("Requests") :] in alone


@pytest.mark.parametrize(
    ("requests", "flags", "message"),
    [
        ([REQUESTS[0], {"prompt": [1]}], "", "test.jsonl, line 2: a request to evaluate needs a 'target'"),
        ([], "", "has no requests"),
        (REQUESTS, "--k=ten", "k must"),
        (REQUESTS, "--k=5 --max_beam_size=4", "a beam of 4 gives too few"),
        (REQUESTS, "--report=./test.jsonl", "--report would overwrite --requests"),
        (REQUESTS, "--output=a --report=a", "--report would overwrite --output"),
        (REQUESTS, "--output=absent/out.jsonl", "in a folder that exists"),
    ],
)
def test_bad_input_is_named(cli, requests, flags, message):
    write(requests)
    assert message in cli(f"{EVALUATE} {flags}", fails=True)
