"""Throughput and latency against the number of clients, beside the Retriever alone."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.serving import http_load
from benchmarks.serving.http_load import Load, for_a_while, latencies, requests_per_second
from benchmarks.serving.setup import Request, Setup, Sizes, answer_of, check_answer
from static_dist.retrieval import Retriever


def against_clients(setup: Setup, port: int, sizes: Sizes, *, count: int) -> report.Rows:
    """The Retriever answers `count` requests at once before the server's turn, and again after it."""
    requests = setup.requests[:count]
    expected = setup.retriever.retrieve(requests)
    setup.retriever.retrieve(requests[:1])
    rates = []

    def time_retriever() -> None:
        end = time.perf_counter() + sizes.seconds / 2
        while True:
            rates.append(len(requests) / _seconds(setup.retriever, requests))
            if time.perf_counter() > end:
                break

    time_retriever()
    runs = {}
    with Load(port, requests) as load:
        alone_ms, served_ms = _one_at_a_time(setup.retriever, load, requests)
        for clients in sizes.clients:
            before = http_load.metrics(port)["batch_size_count"]
            exchanges = for_a_while(load, clients, sizes.seconds, least=sizes.rounds * clients)
            runs[clients] = (exchanges, http_load.metrics(port)["batch_size_count"] - before)
    time_retriever()

    rate = statistics.median(rates)
    rows: report.Rows = [{"clients": "Retriever", "requests/s": rate, "p50 ms": alone_ms}]
    rows[0]["served in turns with it, p50 ms"] = served_ms
    for clients, (exchanges, batches) in runs.items():
        for exchange in exchanges:
            check_answer(answer_of(exchange), expected[exchange.request])
        row = {"clients": clients, "requests/s": requests_per_second(exchanges)} | latencies(exchanges)
        row["mean batch"] = len(exchanges) / batches
        row["× Retriever's throughput"] = row["requests/s"] / rate
        rows.append(row)
    return rows


def _one_at_a_time(retriever: Retriever, load: Load, requests: Sequence[Request]) -> tuple[float, float]:
    """The median ms of a lone request, in the Retriever and through the server. The two take turns."""
    alone = []
    served = []
    for request in [*requests, *requests]:
        alone.append(1000 * _seconds(retriever, [request]))
        served += [exchange.ms for exchange in load.closed_loop(1, lambda sent: sent < 1)]
    return statistics.median(alone), statistics.median(served)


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


def _seconds(retriever: Retriever, requests: Sequence[Request]) -> float:
    start = time.perf_counter()
    retriever.retrieve(requests)
    return time.perf_counter() - start
