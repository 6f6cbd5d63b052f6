"""What updates cost: on the disk, and to a server whose clients all filter.

python -m benchmarks.serving.changing

The catalog is that of `benchmarks.rules`, with 300,000 new prices pending, and the model is the bundled untrained one.
Eight updates in ten set prices, one removes an item and one adds one. The clients and the writer run on the server's
own cores.
"""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import static_dist as sd
from benchmarks import report
from benchmarks.rules import WHERE, Shop
from benchmarks.serving import http_load
from benchmarks.serving.http_load import Exchange, Load, for_a_while, latencies, requests_per_second
from benchmarks.serving.setup import CLIENTS, answer_of

_UPDATES_A_SECOND = 10
_FILTERS = 8
_REPRICED_SHARE = 0.06


def _disk_bytes(folder: Path) -> int:
    return sum(512 * path.stat().st_blocks for path in folder.rglob("*"))


def on_disk(folder: Path, shop: Shop, updates: int) -> report.Rows:
    """It leaves the changes pending, in `shop` too."""
    rng = np.random.default_rng(0)
    count = len(shop.prices)
    built = _disk_bytes(folder)
    rows: report.Rows = []

    def reprice(what: str, items: int, times: int) -> None:
        before = _disk_bytes(folder)
        started = time.perf_counter()
        for _ in range(times):
            chosen = rng.choice(count, items, replace=False)
            shop.prices[chosen] = 100 * rng.random(items)
            sd.update_index(
                folder,
                set_fields={"price": dict(zip(chosen.tolist(), shop.prices[chosen].tolist(), strict=True))},
            )
        updated = time.perf_counter()
        for _ in range(10):
            sd.load_index(folder)
        opening = 100 * (time.perf_counter() - updated)
        after = _disk_bytes(folder)
        sizes = {"kB more on the disk": (after - before) / 1e3, "kB of changes in all": (after - built) / 1e3}
        rows.append(
            {"updates": what, "ms each": 1000 * (updated - started) / times, **sizes, "ms to open": opening}
        )

    reprice("one price", 1, 1)
    reprice(f"{round(_REPRICED_SHARE * count):,} prices", round(_REPRICED_SHARE * count), 1)
    reprice("one price", 1, 1)
    reprice(f"one price, {updates:,} times", 1, updates)
    return rows


class Writer:
    """Changes items that answers have named, so that a stale rule would show."""

    def __init__(self, folder: Path, shop: Shop, named: Sequence[int]):
        self._folder = folder
        self._shop = shop
        self._named = list(named)
        self._rng = np.random.default_rng(1)
        self._prices: dict[int, float | None] = {}  # None for a removed item
        self.versions = {sd.load_index(folder).loaded_as.digest[:16]: (time.perf_counter(), {})}

    def run(self, stop: threading.Event) -> None:
        started = time.perf_counter()
        for number in itertools.count():
            if stop.wait(started + number / _UPDATES_A_SECOND - time.perf_counter()):
                return
            index = sd.update_index(self._folder, **self._change(number % 10))
            self.versions[index.loaded_as.digest[:16]] = time.perf_counter(), dict(self._prices)

    def _change(self, kind: int) -> dict[str, Any]:
        item = self._named[self._rng.integers(len(self._named))]
        self._prices[item] = price = float(100 * self._rng.random())
        if kind == 0:
            self._named.remove(item)
            self._prices[item] = None
            return {"remove": [item]}
        if kind == 5:
            fields = {"price": [price], "brand": ["brand1"], "tags": [[]]}
            return {"add": self._shop.ids[[item]], "item_ids": [item], "fields": fields}
        return {"set_fields": {"price": {item: price}}}

    def check(self, exchange: Exchange, most: float) -> None:
        answer = answer_of(exchange)
        _, prices = self.versions[answer["version"]]
        for item in (item for result in answer["results"] for item in result["items"]):
            if (price := prices.get(item, self._shop.prices[item])) is None or price >= most:
                raise RuntimeError(
                    f"version {answer['version']} gave the item {item}, whose price is {price}"
                )

    def delays(self, exchanges: Sequence[Exchange]) -> list[float]:
        """For each update, the seconds until an answer came from it or from a later one."""
        answered = [(each.received, self.versions[answer_of(each)["version"]][0]) for each in exchanges]
        start = min(each.sent for each in exchanges)
        written = [at for at, _ in self.versions.values() if at > start]
        return [min(received for received, version in answered if version >= at) - at for at in written]


def under_load(folder: Path, shop: Shop, seconds: float, rounds: int) -> report.Rows:
    rng = np.random.default_rng(2)
    limits = np.linspace(10, 90, _FILTERS).tolist() * 8
    requests = [
        {
            "prompt": rng.integers(0, 2048, 8).tolist(),
            "where": WHERE,
            "values": {"most": most, "brand": "brand0"},
        }
        for most in limits
    ]
    flags = [f"--index={folder}", "--model=untrained", "--beam_size=20", "--max_prompt_tokens=8"]
    rows: report.Rows = []
    with http_load.server(*flags) as port, Load(port, requests) as load, ThreadPoolExecutor(1) as thread:
        warm = for_a_while(load, CLIENTS, seconds / 2, least=16 * len(requests))
        named = {item for each in warm for result in answer_of(each)["results"] for item in result["items"]}
        writer = Writer(folder, shop, sorted(named))
        for _ in range(rounds):
            still = for_a_while(load, CLIENTS, seconds, least=CLIENTS)
            stop = threading.Event()
            writing = thread.submit(writer.run, stop)
            changing = for_a_while(load, CLIENTS, seconds, least=CLIENTS)
            stop.set()
            writing.result()
            last = next(reversed(writer.versions)).encode()
            after = load.closed_loop(
                CLIENTS, lambda _, last=last: not (load.done and last in load.done[-1].body)
            )
            for exchange in (*still, *changing, *after):
                writer.check(exchange, limits[exchange.request])
            delays = writer.delays([*changing, *after])
            rows.append(
                {
                    "requests/s, still": requests_per_second(still),
                    "updates/s": len(delays) / seconds,
                    "requests/s, changing": requests_per_second(changing),
                    "share kept": requests_per_second(changing) / requests_per_second(still),
                    **latencies(changing),
                    "median s to show": statistics.median(delays),
                    "most s to show": max(delays),
                }
            )
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=5_000_000)
    parser.add_argument(
        "--updates", type=int, default=2000, help="in a row, to see what they leave on the disk"
    )
    parser.add_argument(
        "--seconds", type=float, default=5, help="of load without updates, and then with them"
    )
    parser.add_argument("--rounds", type=int, default=3, help="0 starts no server")
    options = parser.parse_args(arguments)
    print(report.use_platform("cpu"))
    shop = Shop.of(options.items)
    with tempfile.TemporaryDirectory() as scratch:
        shop.index().save(scratch)
        print(report.table(on_disk(Path(scratch), shop, options.updates)), flush=True)
        if options.rounds:
            print(report.table(under_load(Path(scratch), shop, options.seconds, options.rounds)))


if __name__ == "__main__":
    main()
