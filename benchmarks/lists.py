"""A search of each item's tags for 20 of them, against one of its brand among 20 brands.

python -m benchmarks.lists

An item has 0 to 6 of 1,000 tags, and one of 1,000 brands. The time is that of the condition alone, for every item.
"""

import argparse
import statistics
import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from benchmarks import report
from static_dist import _sql

_NAMES = 1000
_CONDITIONS = (
    "brand IN $names",
    "list_has_any(tags, $names)",
    "list_has_all(tags, $names)",
    "list_has_all($names, tags)",
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=5_000_000)
    count = parser.parse_args(arguments).items
    print(report.use_platform("cpu"))
    rng = np.random.default_rng(0)
    names = pa.array([f"name{number}" for number in range(_NAMES)], pa.large_string())
    bounds = np.concatenate([[0], rng.integers(0, 7, count).cumsum()])
    tags = pa.LargeListArray.from_arrays(bounds, names.take(rng.integers(0, _NAMES, bounds[-1])))
    items = pa.table({"brand": names.take(rng.integers(0, _NAMES, count)), "tags": tags})
    values = {"names": names[:: _NAMES // 20].to_pylist()}
    queries = {text: _sql.checked("where", text).with_values(values).query(items, 60) for text in _CONDITIONS}
    times: dict[str, list[float]] = {text: [] for text in _CONDITIONS}
    found = {}
    for _ in range(5):
        for text, query in queries.items():
            started = time.perf_counter()
            found[text] = query.run(items)
            times[text].append(1000 * (time.perf_counter() - started))
    rows: report.Rows = []
    for text, taken in times.items():
        started = time.perf_counter()
        plain = _sql.connect().register("items", items).execute(f"SELECT {text} AS found FROM items", values)
        assert np.array_equal(plain.fetchnumpy()["found"], found[text])
        alone = 1000 * (time.perf_counter() - started)
        ratio = statistics.median(taken) / statistics.median(times[_CONDITIONS[0]])
        rows.append(
            {
                "condition": text,
                "ms": statistics.median(taken),
                "× the first": ratio,
                "DuckDB alone, ms": alone,
            }
        )
    print(report.table(rows))


if __name__ == "__main__":
    main()
