"""What the three studies share: their flags, timing, and tables."""

import argparse
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from examples.next_item.data import HELD_OUT, Folder, Request

K = 10
BATCH_SIZE = 16
Ranking = list[int]  # item ids, best first
Answers = TypeVar("Answers")


def parser(description: str | None, *, users: int | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--folder", required=True, type=lambda path: Folder(Path(path)), help="as for train")
    made.add_argument("--split", choices=HELD_OUT, default="test", help="default: test")
    made.add_argument("--users", type=int, default=users, help=f"default: {users or 'all'}")
    return made


def read_requests(flags: argparse.Namespace) -> list[Request]:
    with flags.folder.requests(flags.split).open() as file:
        return [json.loads(line) for line in itertools.islice(file, flags.users)]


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
