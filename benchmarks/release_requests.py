"""Whole requests beside those of an earlier commit, in turns: python -m benchmarks.release_requests.

A `Retriever` runs a model of SmolLM2-135M's shape, and a server a small one, both with random weights. No prompt
comes twice, so no cache helps.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

from benchmarks import report
from benchmarks.serving import http_load
from static_dist.launch.commands._references import RandomLlama

_COMMIT = flags.DEFINE_string("commit", "e4a8fcf", "The commit to compare with.")
_ROUNDS = flags.DEFINE_integer("rounds", 8, "Turns of each tree, for each setting.")
_ROOT = Path(__file__).parents[1]
_OFFSETS = [0, 256, 512, 768]
_SMALL = RandomLlama(vocab_size=1024, layers=4, width=128, inner_width=512, heads=4, groups=4)
_BUILD = "import sys, numpy, static_dist as sd; sd.build_index(numpy.load(sys.argv[1])).save(sys.argv[2])"
_ANSWER_LINES = """
import json, sys
from static_dist.retrieval import Retriever
retriever = Retriever(sys.argv[1], checkpoint=sys.argv[2], level_offsets=json.loads(sys.argv[3]), beam_size=50)
for line in sys.stdin:
    print(len(retriever.retrieve([json.loads(line)])[0]["results"]), flush=True)
"""

_Measures = dict[str, Callable[[], float]]  # each gives the ms of a request
_rng = np.random.default_rng(0)


def _requests(count: int, tokens: int) -> list[dict[str, list[int]]]:
    return [{"prompt": prompt} for prompt in _rng.integers(0, 1024, (count, tokens)).tolist()]


@contextlib.contextmanager
def _retriever(index: Path, checkpoint: Path) -> Iterator[_Measures]:
    command = [sys.executable, "-c", _ANSWER_LINES, str(index), str(checkpoint), str(_OFFSETS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def measure() -> float:
            start = time.perf_counter()
            print(json.dumps(_requests(1, 128)[0]), file=process.stdin, flush=True)
            assert process.stdout is not None and int(process.stdout.readline()) == 50
            return 1000 * (time.perf_counter() - start)

        yield {"checkpoint, prompt 128, beam 50": measure}


@contextlib.contextmanager
def _server(index: Path, checkpoint: Path) -> Iterator[_Measures]:
    given = [f"--index={index}", f"--checkpoint={checkpoint}", "--level_offsets=0,256,512,768"]
    with http_load.server(*given, "--max_prompt_tokens=28", warm=False) as port:
        while http_load.metrics(port).get("programs_pending"):
            time.sleep(0.5)

        def measure(clients: int) -> float:
            count = 32 + 4 * clients
            with http_load.Load(port, _requests(count, 28)) as load:
                exchanges = load.closed_loop(clients, lambda sent: sent < count)
            assert {each.status for each in exchanges} == {200}
            return 1000 / http_load.requests_per_second(exchanges)

        yield {"server, 1 client": lambda: measure(1), "server, 32 clients": lambda: measure(32)}


def main(_: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        folder = Path(scratch)
        (earlier := folder / "earlier").mkdir()
        archive = subprocess.check_output(["git", "archive", _COMMIT.value], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        np.save(folder / "ids.npy", _rng.integers(0, 256, (12_000, 4)))
        subprocess.run(
            [sys.executable, "-c", _BUILD, folder / "ids.npy", folder / "index"], cwd=earlier, check=True
        )
        RandomLlama().write(folder / "large")
        _SMALL.write(folder / "small")
        trees = []
        for tree in (earlier, _ROOT):
            with contextlib.chdir(tree):  # which puts its package first on the new processes' path
                measures = stack.enter_context(_retriever(folder / "index", folder / "large"))
                trees.append(measures | stack.enter_context(_server(folder / "index", folder / "small")))
        rows = []
        for setting in trees[0]:
            turns = [[measures[setting]() for measures in trees] for _ in range(1 + _ROUNDS.value)]
            before, now = map(statistics.median, zip(*turns[1:], strict=True))  # the first turn compiles
            rows.append(
                {"setting": setting, "earlier, ms": before, "now, ms": now, "× earlier": now / before}
            )
    print(report.table(rows))


if __name__ == "__main__":
    app.run(main)
