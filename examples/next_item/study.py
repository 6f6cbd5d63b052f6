"""What the studies share: their flags and files, the commands, timing, and tables."""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import numpy as np

K = 10
BATCH_SIZE = 16
Request = dict[str, Any]
Ranking = list[int]  # item ids, best first
Answers = TypeVar("Answers")
_Z = 1.96


class Folder:
    """Where training leaves its results."""

    def __init__(self, path: str | Path):
        self.path = Path(path)
        self.catalog = self.path / "catalog.parquet"
        self.index = self.path / "index"
        self.checkpoint = self.path / "checkpoint"
        self.requests = self.path / "test.jsonl"


def training_parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--interactions", required=True, help="Parquet: user, position, item and time")
    made.add_argument("--items", required=True, help="Parquet: item, and its text")
    made.add_argument("--text_columns", default="title,categories", help="default: title,categories")
    made.add_argument("--minutes", type=float, help="as for static-dist train")
    made.add_argument("--validation", action="store_true", help="leaves the test unseen, to choose settings")
    return made


def parser(description: str | None, *, users: int | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--folder", required=True, type=Folder, help="as for train")
    made.add_argument("--users", type=int, default=users, help=f"default: {users or 'all'}")
    return made


def run(command: str, **flags: object) -> None:
    """A command of `static-dist`, with the flags that are not None."""
    given = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    if status := subprocess.run([sys.executable, "-m", "static_dist.launch", command, *given]).returncode:
        sys.exit(status)


def read_events(path: str) -> duckdb.DuckDBPyRelation:
    return duckdb.read_parquet(path).select("user, position, item, time")


def train(folder: Folder, events: duckdb.DuckDBPyRelation, **flags: object) -> None:
    """Items of one day keep the order of their `position`."""
    path = folder.path / "interactions.parquet"
    events.order("user, position").write_parquet(str(path))
    run("train", index=folder.index, interactions=path, output=folder.checkpoint, **flags)


def read_requests(folder: Folder) -> list[Request]:
    """They are shuffled, so that the first few are a fair sample."""
    requests = [json.loads(line) for line in folder.requests.read_text().splitlines()]
    random.Random(0).shuffle(requests)
    return requests


def with_keys(requests: Iterable[Request], **keys: object) -> list[Request]:
    return [request | keys for request in requests]


def rankings(answers: Iterable[dict[str, Any]]) -> list[Ranking]:
    return [[item for result in answer["results"] for item in result["items"]] for answer in answers]


def target_ranks(ranked: Sequence[Sequence[int | None]], requests: Sequence[Request]) -> np.ndarray:
    """Each target's place from 1, or infinity."""
    return np.array(
        [
            items.index(request["target"]) + 1 if request["target"] in items else np.inf
            for items, request in zip(ranked, requests, strict=True)
        ]
    )


def with_interval(hits: np.ndarray, form: str, scale: float = 1) -> str:
    """The share of the hits, and its 95% Wilson interval."""
    mean = hits.mean()
    spread = _Z**2 / len(hits)
    reach = np.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    ends = [abs(mean + spread / 2 + sign * reach) / (1 + spread) for sign in (-1, 1)]
    return f"{form} ({form}-{form})".format(*(scale * figure for figure in (mean, *ends)))


def share_found(found: Sequence[Ranking], true_top: Sequence[Ranking]) -> float:
    """The share of the true top K that is among the first K found."""
    common = sum(len(set(own[:K]) & set(true[:K])) for own, true in zip(found, true_top, strict=True))
    return common / sum(len(true[:K]) for true in true_top)


def timed(
    answer: Callable[[list[Request]], Answers], requests: list[Request], *, warm_up: int | None = None
) -> tuple[Answers, float]:
    """The answers, and the milliseconds for each. A first run compiles: of all, or of the first `warm_up`."""
    answer(requests[:warm_up])
    began = time.perf_counter()
    answers = answer(requests)
    return answers, 1000 * (time.perf_counter() - began) / len(requests)


def print_table(rows: Sequence[dict[str, str]]) -> None:
    columns = list(rows[0])
    for cells in (
        columns,
        ["---"] * len(columns),
        *([row.get(name, "") for name in columns] for row in rows),
    ):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
