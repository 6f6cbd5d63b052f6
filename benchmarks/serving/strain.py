"""The server under strain: a changing index, a long run, and more requests than it can answer."""

import collections
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import static_dist as sd
from benchmarks import report
from benchmarks.serving import http_load
from benchmarks.serving.http_load import Load, for_a_while, latencies, requests_per_second
from benchmarks.serving.setup import (
    BATCH_SIZE,
    CLIENTS,
    Setup,
    Sizes,
    answer_of,
    check_answer,
)

_OVERLOAD = 5


def updates(setup: Setup, port: int, sizes: Sizes) -> report.Rows:
    """Each change removes a request's best item, and puts an earlier one back, so the versions' answers differ.

    The right answers come from an index that never changes, under the exclusion of the items that a version lacks.
    """
    requests = setup.requests[:BATCH_SIZE]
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
        exchanges = load.closed_loop(CLIENTS, lambda _: not changing.done())
        changing.result()

    expected = {
        version: setup.retriever.retrieve([request | {"exclude": items} for request in requests])
        for version, items in lacks.items()
    }
    first_seen: dict[tuple[str, str], float] = {}
    for exchange in exchanges:
        answer = answer_of(exchange)
        check_answer(answer, expected[answer["version"]][exchange.request])
        for kind, version, completed in written:
            if version == answer["version"] and exchange.received > completed:
                first_seen.setdefault((kind, version), exchange.received - completed)
    rows: report.Rows = []
    for kind in ("update", "rebuild"):
        delays = [delay for (its_kind, _), delay in first_seen.items() if its_kind == kind]
        shown = {"median s to show": statistics.median(delays), "most s to show": max(delays)}
        rows.append({"what": f"{kind}s", "count": sum(its_kind == kind for its_kind, *_ in written)} | shown)
    answers = {"what": "answers, all right for their version", "count": len(exchanges)}
    return [*rows, answers | {"requests/s": requests_per_second(exchanges)} | latencies(exchanges)]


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
            exchanges = load.closed_loop(CLIENTS, lambda sent: sent < sizes.soak_requests // parts)
            if not all(exchange.status == 200 for exchange in exchanges):
                raise RuntimeError("a request failed")
            metrics = http_load.metrics(port)
            rows.append(
                {
                    "requests": part * len(exchanges),
                    "requests/s": requests_per_second(exchanges),
                    "resident MB": metrics["process_resident_memory_bytes"] / 1e6,
                    "compilations": int(metrics["compilations_total request"]),
                }
            )
    return rows


def overload(setup: Setup, port: int, sizes: Sizes) -> report.Rows:
    """If the latency were not bounded, the second half's would be the higher."""
    with Load(port, setup.requests) as load:
        capacity = requests_per_second(for_a_while(load, CLIENTS, sizes.seconds, least=CLIENTS))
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
                rows.append({"half": name, "status": status} | shares | latencies(some))
    return rows


def _version(folder: Path) -> str:
    return sd.load_index(folder).loaded_as.digest[:16]
