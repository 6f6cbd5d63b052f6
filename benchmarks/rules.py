"""The cost of filters and boosts, on the clustered catalog with a price, a brand and a list of tags.

python -m benchmarks.rules [--items=50000000] [--platform=gpu] [--quick]
"""

import argparse
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import duckdb
import jax
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]

import static_dist as sd
from benchmarks import methods, report, workloads
from benchmarks.workloads import VOCAB_SIZE
from static_dist import sharding

BATCH = 2
BEAM_SIZE = 70
SELECTIVITIES = (0.5, 0.1, 0.01, 0.001, 0.00001)
WHERE = "price < $most AND brand <> $brand"
WHERE_TAGGED = "price < $most AND list_contains(tags, $tag)"
BOOST = "0.3 * ln(1 + price)"
_MOST_PRICE = 100
_BRANDS = 1000
_TAGS = 8
_CALLS_A_TURN = 8
_FILTERS_IN_BUDGET = 64


@dataclasses.dataclass(frozen=True)
class Shop:
    """Each item has two different tags, so a tag is on a quarter of them."""

    ids: np.ndarray
    prices: np.ndarray
    brands: np.ndarray
    tags: np.ndarray  # [items, 2]

    @classmethod
    def of(cls, count: int) -> "Shop":
        rng = np.random.default_rng(4)
        first_tags = rng.integers(0, _TAGS, count, np.uint8)
        second_tags = (first_tags + rng.integers(1, _TAGS, count, np.uint8)) % _TAGS
        return cls(
            ids=workloads.clustered(count),
            prices=_MOST_PRICE * rng.random(count),
            brands=rng.integers(0, _BRANDS, count, np.uint16),
            tags=np.stack([first_tags, second_tags], 1),
        )

    def index(self) -> sd.Index:
        def names(kind: str, count: int, numbers: np.ndarray) -> pa.Array:
            return pa.array([f"{kind}{number}" for number in range(count)], pa.large_string()).take(numbers)

        starts = np.arange(0, self.tags.size + 1, 2)
        fields = {
            "price": self.prices,
            "brand": names("brand", _BRANDS, self.brands),
            "tags": pa.LargeListArray.from_arrays(starts, names("tag", _TAGS, self.tags.ravel())),
        }
        return sd.build_index(self.ids, VOCAB_SIZE, fields=fields)

    def passing(self, where: str, most: float) -> np.ndarray:
        other = self.brands != 0 if where == WHERE else (self.tags == 0).any(1)
        return (self.prices < most) & other


def _values(where: str, selectivity: float, variant: int = 0) -> dict[str, Any]:
    """Each variant is a new rule to the cache, with nearly the same items."""
    most = _MOST_PRICE * selectivity * (1 + variant * 1e-9)
    return {"most": most, "brand": "brand0"} if where == WHERE else {"most": most * _TAGS / 2, "tag": "tag0"}


def _in_turns(calls: dict[str, Callable[[], Any]], rounds: int, repeats: int = 1) -> dict[str, float]:
    """The median milliseconds of each call. They take turns, so a change in the machine's speed touches all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(repeats):
                started = time.perf_counter()
                jax.block_until_ready(call())
                times[name].append(1000 * (time.perf_counter() - started))
    return {name: float(np.median(taken)) for name, taken in times.items()}


class Searches:
    def __init__(self, shop: Shop, constraint: sd.IndexConstraint):
        self.shop = shop
        self.constraint = constraint
        self._model = jax.device_put(workloads.lookup_model(VOCAB_SIZE, BATCH))
        self._search = jax.jit(functools.partial(methods.ours, beam_size=BEAM_SIZE))

    def search(self, batch: sd.Constraint) -> sd.SearchResult:
        return self._search(batch, *self._model)

    def restrict(self, where: str, values: dict[str, Any], boost: str | None = None) -> sd.IndexConstraint:
        boosts = None if boost is None else [boost] * BATCH
        return self.constraint.restrict(where=[where] * BATCH, values=[values] * BATCH, boost=boosts)

    def check(self, where: str, values: dict[str, Any], boost: str | None = None) -> None:
        """The beam is as full as it can be, of IDs that have a passing item, with the best such item's boost."""
        passing = self.shop.passing(where, values["most"])
        result = jax.device_get(self.search(self.restrict(where, values, boost)))
        some_ids = np.unique(self.shop.ids[np.flatnonzero(passing)[: 100 * BEAM_SIZE]], axis=0)
        assert (result.valid.sum(1) == min(BEAM_SIZE, len(some_ids))).all()
        found = self.constraint.index.items_batch(result.tokens[result.valid])
        best_prices = [self.shop.prices[items][passing[items]].max() for items in found]
        if result.boosts is not None:
            np.testing.assert_allclose(result.boosts[result.valid], 0.3 * np.log1p(best_prices), 1e-5, 1e-7)

    def known_rule_row(self, selectivity: float, rounds: int) -> dict[str, Any]:
        values = _values(WHERE, selectivity)
        calls = {"plain": functools.partial(self.search, self.constraint)}
        for name, boost in (("filter", None), ("filter and boost", BOOST)):
            self.check(WHERE, values, boost)
            restrict = functools.partial(self.restrict, WHERE, values, boost)
            calls[name] = functools.partial(self.search, restrict())
            calls[f"{name}, with restrict"] = functools.partial(self._restrict_and_search, restrict)
        times = _in_turns(calls, rounds, _CALLS_A_TURN)
        plain = times.pop("plain")
        ratios = {f"{name}: × plain": taken / plain for name, taken in times.items()}
        return {"selectivity": f"{100 * selectivity:g}%", "plain search, ms": plain, **ratios}

    def _restrict_and_search(self, restrict: Callable[[], sd.IndexConstraint]) -> sd.SearchResult:
        return self.search(restrict())

    def new_rule_row(self, where: str, selectivity: float, rounds: int) -> dict[str, Any]:
        """DuckDB reads the very table that the index holds, in a connection with its default settings."""
        connection = duckdb.connect()
        connection.register(
            "items", self.constraint.index.contents.field_table(0, ["price", "brand", "tags"])
        )
        variants = itertools.count(1)

        def values() -> dict[str, Any]:
            return _values(where, selectivity, next(variants))

        self.check(where, values())
        calls: dict[str, Callable[[], Any]] = {
            "DuckDB": lambda: connection.execute(f"SELECT {where} FROM items", values()).fetchnumpy(),
            "filter": lambda: self.restrict(where, values()),
        }
        times = _in_turns(calls, rounds)
        times |= _in_turns({"boost": lambda: self.restrict(where, values(), BOOST)}, rounds=1)
        return {
            "condition": "price and brand" if where == WHERE else "price and tag",
            "selectivity": f"{100 * selectivity:g}%",
            "DuckDB, ms": times["DuckDB"],
            "new filter, ms": times["filter"],
            "× DuckDB": times["filter"] / times["DuckDB"],
            "new filter and boost, ms": times["boost"],
        }


def many_filters_row(shop: Shop, index: sd.Index, count: int) -> dict[str, Any]:
    """Different filters in a row, under a budget that holds only some of them."""
    budget = max(2**20, _FILTERS_IN_BUDGET * index.num_items // 4)
    constraint = sharding.place(index, rule_bytes=budget)

    def device_bytes() -> int:
        return sum(array.nbytes for array in jax.live_arrays())

    before = device_bytes()
    most_on_host = 0
    most_on_device = 0
    started = time.perf_counter()
    for most in np.linspace(1, _MOST_PRICE, count).tolist():
        batch = jax.block_until_ready(constraint.restrict(where=["price < $most"], values=[{"most": most}]))
        most_on_host = max(most_on_host, constraint.rule_cache().bytes)
        most_on_device = max(most_on_device, device_bytes() - before)
    seconds = time.perf_counter() - started
    assert batch.items(shop.ids[None, :1])[0][0]
    assert constraint.rule_cache().misses == count
    assert most_on_host <= budget and most_on_device <= budget
    return {
        "filters": count,
        "rule_bytes, MB": budget / 1e6,
        "most on the host, MB": most_on_host / 1e6,
        "most on the device, MB": most_on_device / 1e6,
        "ms a filter": 1000 * seconds / count,
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=5_000_000)
    parser.add_argument(
        "--filters", type=int, default=1000, help="how many different ones in a row; 0 for none"
    )
    parser.add_argument("--quick", action="store_true", help="a small catalog, only to check that it runs")
    parser.add_argument("--platform", choices=["cpu", "gpu", "tpu"], default="cpu")
    options = parser.parse_args(arguments)
    print(report.use_platform(options.platform))
    count, filters, rounds = (50_000, 100, 1) if options.quick else (options.items, options.filters, 7)

    shop = Shop.of(count)
    index = shop.index()
    searches = Searches(shop, sharding.place(index))
    jax.block_until_ready(searches.search(searches.constraint))
    print(f"{count:,} items, batch {BATCH}, beam {BEAM_SIZE}\n\nA rule that was met before:\n")
    print(report.table([searches.known_rule_row(selectivity, rounds) for selectivity in SELECTIVITIES]))
    settings = [*((WHERE, selectivity) for selectivity in SELECTIVITIES), (WHERE_TAGGED, 0.1)]
    print("A new rule, until it is on the device:\n")
    print(
        report.table([searches.new_rule_row(where, selectivity, rounds) for where, selectivity in settings])
    )
    if filters:
        print("Different filters in a row:\n")
        print(report.table([many_filters_row(shop, index, filters)]))


if __name__ == "__main__":
    main()
