"""`static-dist serve` under load, beside the Retriever alone.

python -m benchmarks.serving --example=FOLDER --parts=example,smollm,updates,soak,overload

FOLDER is what examples/next_item writes: it has checkpoint/, index/ and test.jsonl. Every request has a history of
the same length, so that the Retriever gains nothing by sorting a file. The load comes from this process, on the
server's own cores. The parts:

  example, smollm  throughput and latency against the number of clients, for that model
  updates          answers and delays while the index is updated and rebuilt
  soak             memory and compilations over many requests, with changing filters
  overload         five times as many requests as the server can answer
"""

import collections
import contextlib
import dataclasses
import functools
import json
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import static_dist as sd
from benchmarks import checkpoints, http_load, report
from benchmarks.http_load import Exchange, Load
from static_dist._catalog import join_chunks
from static_dist.retrieval import Retriever

_PARTS = ("example", "smollm", "updates", "soak", "overload")
_TOKEN_FORMAT = "<{letter}_{code}>"
_BATCH_SIZE = 16
_CLIENTS = 32
_OVERLOAD = 5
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


_QUICK = Sizes(clients=(1, 32), seconds=2, rounds=2, updates=6, rebuilds=2, soak_requests=1000)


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
        catalog = join_chunks(list(sd.load_index(example / "index")._contents.chunks()))
        histories = (
            json.loads(line)["history"] for line in (example / "test.jsonl").read_text().splitlines()
        )
        requests = [{"history": items[-history_items:]} for items in histories if len(items) >= history_items]
        return cls(
            checkpoint=example / "checkpoint",
            beam_size=beam_size,
            ids=catalog.ids,
            item_ids=catalog.item_ids,
            requests=requests[: 16 * _BATCH_SIZE],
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
            "batch_size": _BATCH_SIZE,
        }

    @functools.cached_property
    def retriever(self) -> Retriever:
        return Retriever(self.index(), **self.options)

    def server(self) -> contextlib.AbstractContextManager[int]:
        self.index().save(self.folder)
        longest = len(self.retriever._check(self.requests[0]).tokens)
        options = self.options | {"index": self.folder, "max_prompt_tokens": longest}
        return http_load.server(*(f"--{name}={value}" for name, value in options.items()))


def against_clients(setup: Setup, port: int, sizes: Sizes, *, count: int) -> report.Rows:
    """The Retriever answers `count` requests at once, and then one at a time; before the server, and again after."""
    requests = setup.requests[:count]
    expected = setup.retriever.retrieve(requests)
    setup.retriever.retrieve(requests[:1])
    rates = []
    single_ms = []

    def time_retriever() -> None:
        end = time.perf_counter() + sizes.seconds / 2
        while True:
            rates.append(len(requests) / _seconds(setup.retriever, requests))
            if time.perf_counter() > end:
                break
        single_ms.extend(1000 * _seconds(setup.retriever, [request]) for request in requests[: count // 4])

    time_retriever()
    runs = {}
    with Load(port, requests) as load:
        for clients in sizes.clients:
            before = http_load.metrics(port)["batch_size_count"]
            exchanges = _for_a_while(load, clients, sizes.seconds, least=sizes.rounds * clients)
            runs[clients] = (exchanges, http_load.metrics(port)["batch_size_count"] - before)
    time_retriever()

    rate = statistics.median(rates)
    alone_ms = statistics.median(single_ms)
    rows: report.Rows = [{"clients": "Retriever", "requests/s": rate, "p50 ms": alone_ms}]
    for clients, (exchanges, batches) in runs.items():
        for exchange in exchanges:
            _check(_answer(exchange), expected[exchange.request])
        row = {"clients": clients, "requests/s": _rate(exchanges)} | _latencies(exchanges)
        row["mean batch"] = len(exchanges) / batches
        row["× Retriever's throughput"] = row["requests/s"] / rate
        row["p50 × Retriever's one request"] = row["p50 ms"] / alone_ms
        rows.append(row)
    return rows


def updates(setup: Setup, port: int, sizes: Sizes) -> report.Rows:
    """Each change removes a request's best item, and puts an earlier one back, so the versions' answers differ.

    The right answers come from an index that never changes, under the exclusion of the items that a version lacks.
    """
    requests = setup.requests[:_BATCH_SIZE]
    in_histories = {item for request in requests for item in request["history"]}
    ranked = [
        result["items"] for answer in setup.retriever.retrieve(requests) for result in answer["results"]
    ]
    by_rank = (
        item for rank in range(setup.beam_size) for items in ranked[rank :: setup.beam_size] for item in items
    )
    removable = collections.deque(dict.fromkeys(item for item in by_rank if item not in in_histories))
    absent: collections.deque[Any] = collections.deque()
    lacks = {_version(setup.folder): list(absent)}
    written: list[tuple[str, str, float]] = []  # the kind of change, the version, and when it was complete

    def change_index(load: Load) -> None:
        changes = sizes.updates + sizes.rebuilds
        for number in range(1, changes + 1):
            returning = [absent.popleft()] if len(absent) >= 3 else []
            removable.extend(returning)
            absent.append(removable.popleft())
            is_rebuild = number % (changes // sizes.rebuilds) == 0
            if is_rebuild:
                setup.index(without=absent).save(setup.folder)
            else:
                rows = np.flatnonzero(np.isin(setup.item_ids, returning))
                added = {"add": setup.ids[rows], "item_ids": returning, "fields": {"price": rows % 100}}
                sd.update_index(setup.folder, remove=[absent[-1]], **(added if returning else {}))
            completed = time.perf_counter()
            version = _version(setup.folder)
            lacks[version] = list(absent)
            written.append(("rebuild" if is_rebuild else "update", version, completed))
            while not (load.done and version.encode() in load.done[-1].body):
                if time.perf_counter() > completed + 120:
                    raise RuntimeError(f"version {version} never showed")
                time.sleep(0.05)

    with Load(port, requests) as load, ThreadPoolExecutor(1) as thread:
        changing = thread.submit(change_index, load)
        exchanges = load.closed_loop(_CLIENTS, lambda _: not changing.done())
        changing.result()

    expected = {
        version: setup.retriever.retrieve([request | {"exclude": items} for request in requests])
        for version, items in lacks.items()
    }
    first_seen: dict[tuple[str, str], float] = {}
    for exchange in exchanges:
        answer = _answer(exchange)
        _check(answer, expected[answer["version"]][exchange.request])
        for kind, version, completed in written:
            if version == answer["version"] and exchange.received > completed:
                first_seen.setdefault((kind, version), exchange.received - completed)
    rows: report.Rows = []
    for kind in ("update", "rebuild"):
        delays = [delay for (its_kind, _), delay in first_seen.items() if its_kind == kind]
        shown = {"median s to show": statistics.median(delays), "most s to show": max(delays)}
        rows.append({"what": f"{kind}s", "count": sum(its_kind == kind for its_kind, *_ in written)} | shown)
    answers = {"what": "answers, all right for their version", "count": len(exchanges)}
    return [*rows, answers | {"requests/s": _rate(exchanges)} | _latencies(exchanges)]


def soak(setup: Setup, port: int, sizes: Sizes) -> report.Rows:
    rng = np.random.default_rng(0)
    rules = [
        lambda: {},
        lambda: {},
        lambda: {"exclude": rng.choice(setup.item_ids, rng.integers(1, 200)).tolist()},
        lambda: {"where": "price < $most", "values": {"most": int(rng.integers(10, 100))}},
        lambda: {"k": 5, "fields": ["price"]},
    ]
    requests = [request | rule() for request in setup.requests for rule in rules]
    rows: report.Rows = []
    parts = 10
    with Load(port, requests) as load:
        for part in range(1, parts + 1):
            exchanges = load.closed_loop(_CLIENTS, lambda sent: sent < sizes.soak_requests // parts)
            if not all(exchange.status == 200 for exchange in exchanges):
                raise RuntimeError("a request failed")
            metrics = http_load.metrics(port)
            rows.append(
                {
                    "requests": part * len(exchanges),
                    "requests/s": _rate(exchanges),
                    "resident MB": metrics["process_resident_memory_bytes"] / 1e6,
                    "compilations": int(metrics["compilations_total request"]),
                }
            )
    return rows


def overload(setup: Setup, port: int, sizes: Sizes) -> report.Rows:
    """If the latency were not bounded, the second half's would be the higher."""
    with Load(port, setup.requests) as load:
        capacity = _rate(_for_a_while(load, _CLIENTS, sizes.seconds, least=_CLIENTS))
        exchanges = sorted(
            load.open_loop(_OVERLOAD * capacity, 2 * sizes.seconds), key=lambda each: each.sent
        )
    if strange := {exchange.status for exchange in exchanges} - {200, 503}:
        raise RuntimeError(f"overload gave status {strange}")
    rows: report.Rows = []
    middle = len(exchanges) // 2
    for name, half in (("first", exchanges[:middle]), ("second", exchanges[middle:])):
        seconds = half[-1].sent - half[0].sent
        for status in (200, 503):
            if some := [exchange for exchange in half if exchange.status == status]:
                shares = {"offered × capacity": len(half) / seconds / capacity}
                shares["these × capacity"] = len(some) / seconds / capacity
                rows.append({"half": name, "status": status} | shares | _latencies(some))
    return rows


def plot(tables: dict[str, report.Rows], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6 * len(tables)), layout="constrained")
    all_axes = figure.subplots(len(tables), 2, squeeze=False)
    for (name, (alone, *rows)), (rate, latency) in zip(tables.items(), all_axes, strict=True):
        clients = [row["clients"] for row in rows]
        rate.plot(clients, [row["requests/s"] for row in rows], "o-", label="server")
        rate.axhline(alone["requests/s"], color="gray", linestyle="--", label="Retriever, full batches")
        rate.set(title=f"{name}: throughput", ylabel="requests a second", ylim=(0, None))
        for quantile in ("p50", "p99"):
            latency.plot(clients, [row[f"{quantile} ms"] for row in rows], "o-", label=quantile)
        latency.axhline(alone["p50 ms"], color="gray", linestyle="--", label="Retriever, one request")
        latency.set(title=f"{name}: latency", ylabel="ms", yscale="log")
        for axes in (rate, latency):
            axes.set(xlabel="clients", xscale="log")
            axes.set_xticks(clients, map(str, clients))
            axes.set_xticks([], minor=True)
            axes.legend(fontsize=8)
    figure.savefig(path, dpi=80)


def _for_a_while(load: Load, clients: int, seconds: float, *, least: int) -> list[Exchange]:
    end = time.perf_counter() + seconds
    return load.closed_loop(clients, lambda sent: sent < least or time.perf_counter() < end)


def _seconds(retriever: Retriever, requests: Sequence[Request]) -> float:
    start = time.perf_counter()
    retriever.retrieve(requests)
    return time.perf_counter() - start


def _rate(exchanges: Sequence[Exchange]) -> float:
    return len(exchanges) / (max(each.received for each in exchanges) - min(each.sent for each in exchanges))


def _latencies(exchanges: Sequence[Exchange]) -> dict[str, float]:
    median, high = np.percentile([exchange.ms for exchange in exchanges], [50, 99]).tolist()
    return {"p50 ms": median, "p99 ms": high}


def _version(folder: Path) -> str:
    return sd.load_index(folder)._digest[:16]


def _answer(exchange: Exchange) -> Answer:
    if exchange.status != 200:
        raise RuntimeError(f"a request got status {exchange.status}: {exchange.body.decode()}")
    return json.loads(exchange.body)


def _check(answer: Answer, expected: Answer) -> None:
    """Results whose scores differ only by rounding may change places."""
    got, wanted = (
        {item: result["score"] for result in each["results"] for item in result["items"]}
        for each in (answer, expected)
    )
    if got.keys() != wanted.keys() or any(abs(got[item] - wanted[item]) > _TOLERANCE for item in got):
        raise RuntimeError(f"the server gave {answer}, and the Retriever {expected}")


def _define_flags() -> None:
    flags.DEFINE_string("example", None, "The folder that examples/next_item wrote.", required=True)
    flags.DEFINE_list("parts", list(_PARTS), "Which to run.")
    flags.DEFINE_string("decoder", "HuggingFaceTB/SmolLM2-135M-Instruct", "The checkpoint for smollm.")
    flags.DEFINE_integer("history_items", 7, "Items in each request's history.", lower_bound=1)
    flags.DEFINE_integer("beam_size", 20, "For the example's model; smollm has half of it.", lower_bound=2)
    flags.DEFINE_string("plot", None, "A PNG file for the parts example and smollm.")
    flags.DEFINE_bool("quick", False, "Small sizes, to see that it runs.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    given = flags.FLAGS
    if unknown := set(given.parts) - set(_PARTS):
        raise app.UsageError(f"--parts takes {', '.join(_PARTS)}, not {unknown.pop()!r}")
    sizes = _QUICK if given.quick else Sizes()
    tables = {}

    def show(part: str, setup: Setup, rows: report.Rows) -> None:
        tables[part] = rows
        title = (
            f"{part}: beam {setup.beam_size}, histories of {given.history_items}, batches of {_BATCH_SIZE}"
        )
        print(f"\n## {title}\n\n{report.table(rows)}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup.read(
            Path(given.example),
            Path(scratch, "index"),
            history_items=given.history_items,
            beam_size=given.beam_size,
        )
        parts = {
            "example": functools.partial(against_clients, count=len(setup.requests)),
            "overload": overload,
            "soak": soak,
            "updates": updates,
        }
        if chosen := [part for part in parts if part in given.parts]:
            with setup.server() as port:
                for part in chosen:
                    show(part, setup, parts[part](setup, port, sizes))
        if "smollm" in given.parts:
            checkpoint = checkpoints.add_code_tokens(given.decoder, Path(scratch, "smollm"), setup.ids)
            setup = dataclasses.replace(setup, checkpoint=checkpoint, beam_size=given.beam_size // 2)
            sizes = dataclasses.replace(sizes, clients=tuple(n for n in sizes.clients if n <= _CLIENTS))
            with setup.server() as port:
                show("smollm", setup, against_clients(setup, port, sizes, count=_BATCH_SIZE))
    if given.plot and (plotted := {part: tables[part] for part in ("example", "smollm") if part in tables}):
        plot(plotted, Path(given.plot))


if __name__ == "__main__":
    _define_flags()  # here, so that tests can import this file beside others that have such flags
    app.run(main)
