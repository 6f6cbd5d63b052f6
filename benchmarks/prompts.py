"""A request with a new prompt and with one that was mostly seen, and a server's time to its first answer.

python -m benchmarks.prompts --catalog=beauty_rqvae.json --cases=requests
python -m benchmarks.prompts --catalog=office.index.json --cases=start

The floor is one forward pass of transformers' model over the prompt and beam × (length - 1) tokens.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import static_dist as sd
from benchmarks import checkpoints, report
from benchmarks.serving import http_load
from static_dist.launch.commands._references import RandomLlama
from static_dist.retrieval import Retriever

_NEW_TOKENS = 24  # at the end of a prompt that was seen
_HISTORY_ITEMS = 300


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _requests(folder: Path, ids: np.ndarray) -> report.Rows:
    """The kinds of request take turns, and the first round compiles."""
    given = flags.FLAGS
    rng = np.random.default_rng(0)
    rows = []
    for beam in map(int, given.beams):
        job = checkpoints.Job(folder, ids, np.empty(0), beam)
        options = {"checkpoint": folder, "token_format": checkpoints.TOKEN_FORMAT, "beam_size": beam}
        cached = Retriever(job.index, **options)
        uncached = Retriever(job.index, prompt_cache_bytes=0, **options) if given.uncached else None
        for length in map(int, given.prompt_tokens):
            times: dict[str, list[float]] = {}
            floor = (
                checkpoints.floor(checkpoints.Job(folder, ids, np.ones((1, length), int), beam))
                if given.floor
                else None
            )
            for _ in range(given.rounds + 1):
                new, other = (
                    job.model_tokens(rng.choice(ids, length)).ravel()[:length].tolist() for _ in "ab"
                )
                runs = {"new": functools.partial(cached.answer, prompt=new), "floor": floor}
                if length > _NEW_TOKENS:
                    runs["seen"] = functools.partial(
                        cached.answer, prompt=new[:-_NEW_TOKENS] + other[-_NEW_TOKENS:]
                    )
                runs["no cache"] = uncached and functools.partial(uncached.answer, prompt=new)
                for name, run in runs.items():
                    if run:
                        times.setdefault(name, []).append(_seconds(run))
            medians = {f"{name}, s": float(np.median(each[1:])) for name, each in times.items()}
            rows.append({"beam": beam, "prompt": length} | medians)
            print(rows[-1], file=sys.stderr)
    return rows


def _start(scratch: Path, checkpoint: list[str], ids: np.ndarray) -> report.Rows:
    names = [str(row) for row in range(len(ids))]
    prices = np.random.default_rng(0).uniform(1, 100, len(ids))
    sd.build_index(ids, item_ids=names, fields={"price": prices}).save(scratch / "index")
    history = names[:_HISTORY_ITEMS]
    request = {
        "id": 0,
        "history": history,
        "where": "price < 50",
        "boost": "0.01 * price",
        "exclude": history,
    }
    (scratch / "in.jsonl").write_text(json.dumps(request))
    common = [f"--index={scratch}/index", *checkpoint]

    def command(*arguments: str) -> None:
        line = [sys.executable, "-m", "static_dist.launch", *arguments, *common, "--nodetect_cluster"]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)

    def serve(name: str, cache: str) -> dict[str, Any]:
        started = time.perf_counter()
        with http_load.server(*common, f"--compilation_cache={cache}", warm=False) as port:
            ready = time.perf_counter() - started
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            client.open(f"http://127.0.0.1:{port}/v1/retrieve", json.dumps(request).encode()).read()
            return {"what": name, "ready, s": ready, "first answer, s": time.perf_counter() - started}

    if flags.FLAGS.start_model != "tiny":
        cache = f"{scratch}/programs"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # as --compile_only has it
        return [serve("cold serve", cache), serve("serve, with its programs cached", cache)]
    files = [f"--requests={scratch}/in.jsonl", f"--output={scratch}/out.jsonl", "--compilation_cache="]
    decode = _seconds(lambda: command("decode", *files))
    return [{"what": "cold decode", "ready, s": "", "first answer, s": decode}, serve("cold serve", "")]


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    given = flags.FLAGS
    print(report.use_platform("cpu"))
    catalog = json.loads(Path(given.catalog).read_bytes()).values()
    ids = np.array([[int(str(code).strip("<>").rpartition("_")[2]) for code in row] for row in catalog])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        folder = scratch / "model"
        if "requests" in given.cases or given.start_model != "tiny":
            checkpoints.add_code_tokens(given.decoder, folder, ids)
        if "requests" in given.cases:
            print(report.table(_requests(folder, ids)))
        if "start" in given.cases:
            model = [f"--checkpoint={folder}", f"--token_format={checkpoints.TOKEN_FORMAT}"]
            if given.start_model == "tiny":
                codes = int(ids.max()) + 1
                RandomLlama(
                    codes * ids.shape[1], layers=2, width=64, inner_width=128, heads=4, groups=2
                ).write(scratch / "tiny")
                offsets = ",".join(str(level * codes) for level in range(ids.shape[1]))
                model = [f"--checkpoint={scratch}/tiny", f"--level_offsets={offsets}"]
            print(report.table(_start(scratch, model, ids)))


if __name__ == "__main__":
    flags.DEFINE_string("catalog", None, "A JSON file with a list of codes for each item.", required=True)
    flags.DEFINE_list("cases", ["requests"], "requests, start, or both.")
    flags.DEFINE_string("decoder", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama-like checkpoint.")
    flags.DEFINE_enum("start_model", "tiny", ["tiny", "decoder"], "What the server starts with.")
    flags.DEFINE_list("beams", ["20", "50"], "The beam widths.")
    flags.DEFINE_list("prompt_tokens", ["16", "128", "1024"], "The prompts' lengths.")
    flags.DEFINE_bool("uncached", False, "Also times prompt_cache_bytes=0.")
    flags.DEFINE_bool("floor", False, "Also times the floor, which needs the torch extra.")
    flags.DEFINE_integer("rounds", 3, "Timed runs of each request.", lower_bound=1)
    app.run(main)
