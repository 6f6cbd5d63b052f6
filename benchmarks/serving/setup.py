"""What is served and asked, and the check of an answer."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

import static_dist as sd
from benchmarks.serving import http_load
from benchmarks.serving.http_load import Exchange
from static_dist._catalog import join_chunks
from static_dist.retrieval import Retriever

_TOKEN_FORMAT = "<{letter}_{code}>"
BATCH_SIZE = 16
CLIENTS = 32
_TOLERANCE = 1e-3

Request = dict[str, Any]
Answer = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    clients: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)
    seconds: float = 4  # for each number of clients, and twice that of overload
    rounds: int = 3  # the fewest requests of each client
    updates: int = 100
    rebuilds: int = 5
    soak_requests: int = 100_000


QUICK = Sizes(clients=(1, 32), seconds=2, rounds=2, updates=6, rebuilds=2, soak_requests=1000)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """A model, the example's catalog with a made-up price, and requests."""

    checkpoint: Path
    beam_size: int
    ids: np.ndarray
    item_ids: np.ndarray
    requests: list[Request]
    folder: Path  # of the index that is served

    @classmethod
    def read(cls, example: Path, folder: Path, *, history_items: int, beam_size: int) -> "Setup":
        catalog = join_chunks(list(sd.load_index(example / "index").contents.chunks()))
        histories = (
            json.loads(line)["history"] for line in (example / "test.jsonl").read_text().splitlines()
        )
        requests = [{"history": items[-history_items:]} for items in histories if len(items) >= history_items]
        return cls(
            checkpoint=example / "checkpoint",
            beam_size=beam_size,
            ids=catalog.ids,
            item_ids=catalog.item_ids,
            requests=requests[: 16 * BATCH_SIZE],
            folder=folder,
        )

    def index(self, without: Iterable[Any] = ()) -> sd.Index:
        rows = np.flatnonzero(~np.isin(self.item_ids, list(without)))
        return sd.build_index(
            self.ids[rows],
            int(self.ids.max()) + 1,
            item_ids=self.item_ids[rows],
            fields={"price": rows % 100},
        )

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return {
            "checkpoint": self.checkpoint,
            "token_format": _TOKEN_FORMAT,
            "beam_size": self.beam_size,
            "batch_size": BATCH_SIZE,
        }

    @functools.cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.index(), **self.options)

    def server(self) -> contextlib.AbstractContextManager[int]:
        self.index().save(self.folder)
        longest = len(self.retriever.engine.check(self.requests[0]).tokens)
        options = self.options | {"index": self.folder, "max_prompt_tokens": longest}
        return http_load.server(*(f"--{name}={value}" for name, value in options.items()))


def answer_of(exchange: Exchange) -> Answer:
    if exchange.status != 200:
        raise RuntimeError(f"a request got status {exchange.status}: {exchange.body.decode()}")
    return json.loads(exchange.body)


def check_answer(answer: Answer, expected: Answer) -> None:
    """Results whose scores differ only by rounding may change places."""
    got, wanted = (
        {item: result["score"] for result in each["results"] for item in result["items"]}
        for each in (answer, expected)
    )
    if got.keys() != wanted.keys() or any(abs(got[item] - wanted[item]) > _TOLERANCE for item in got):
        raise RuntimeError(f"the server gave {answer}, and the Retriever {expected}")
