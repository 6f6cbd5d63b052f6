"""A folder with an index and requests, and a way to run commands there, in this process."""

import shlex

import pytest

import static_dist as sd
from static_dist.launch import _cli
from tests import support

IDS = support.catalog("skewed", 3, 40, 300)
DECODE = "decode --index=index --requests=in.jsonl --output=out.jsonl"
UNTRAINED = f"{DECODE} --model=untrained"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    sd.build_index(IDS, 40).save("index")
    support.write_requests("in.jsonl", [[3, 17], [1, 2, 3, 4, 5]])

    def run(line, fails=False):
        status = _cli.run(shlex.split(line))
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        if fails:
            assert printed.err.splitlines()[-1].startswith("static-dist: ") and "Traceback" not in printed.err
        return printed.out + printed.err

    return run
