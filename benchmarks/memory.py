"""The peak memory of `static-dist build` and `static-dist compact` under a memory limit, with long item ids.

    python -m benchmarks.memory [--items=5000000] [--id_bytes=36,200] [--memory_limit=500MB] [--join]

Each command runs in a process of its own. The exit status is 1 if a peak passes the limit and its allowance.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import static_dist as sd
from benchmarks import workloads
from benchmarks.building import measure
from static_dist._base import parse_size
from static_dist.launch import _cli

ALLOWANCE = 100_000_000  # as in docs/format.md
_ROW_GROUP = 100_000


def _write_catalog(path: Path, items: int, id_bytes: int) -> list[str]:
    """Writes a Parquet file, and gives the item ids of its first rows."""
    import pyarrow.parquet

    ids = workloads.uniform(items).astype(np.int32)
    rng = np.random.default_rng(0)
    schema = pyarrow.schema({"item_id": pyarrow.string(), "semantic_id": pyarrow.list_(pyarrow.int32())})
    first_items: list[str] = []
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, items, _ROW_GROUP):
            rows = ids[start : start + _ROW_GROUP]
            letters = rng.integers(ord("a"), ord("z") + 1, (len(rows), id_bytes), np.uint8)
            item_ids = pyarrow.array(letters.view(f"S{id_bytes}").ravel()).cast(pyarrow.string())
            lists = pyarrow.FixedSizeListArray.from_arrays(rows.ravel(), workloads.LENGTH)
            writer.write_table(pyarrow.table({"item_id": item_ids, "semantic_id": lists}).cast(schema))
            first_items = first_items or item_ids[:10].to_pylist()
    return first_items


def _write_metadata(path: Path, catalog: Path) -> None:
    """Writes a CSV file with a price and a brand for 99% of the catalog's items, in another order."""
    import duckdb

    rows = (
        "SELECT item_id, hash(item_id) % 10000 / 100 AS price, 'brand ' || hash(item_id) % 997 AS brand "
        f"FROM read_parquet('{catalog}') WHERE hash(item_id) % 100 > 0 ORDER BY hash(item_id)"
    )
    with duckdb.connect() as database:
        database.execute(f"COPY ({rows}) TO '{path}'")


def _run_command(*arguments: str) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        status = _cli.run(arguments)
    if status:
        raise RuntimeError(f"static-dist {arguments[0]} failed")
    return time.perf_counter() - started


def peaks(items: int, id_bytes: int, memory_limit: str, join: bool) -> Iterator[tuple[str, float, float]]:
    """For each command: its name, its seconds, and its peak resident memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        catalog = Path(folder, "catalog.parquet")
        index = Path(folder, "index")
        limit = f"--memory_limit={memory_limit}"
        removed = _write_catalog(catalog, items, id_bytes)
        build = ["build", f"--catalog={catalog}", f"--output={index}", limit]
        if join:
            _write_metadata(metadata := Path(folder, "metadata.csv"), catalog)
            build += [f"--fields_from={metadata}", "--fields=price,brand"]
            yield "build --fields_from", *measure(_run_command, *build)
            return
        yield "build", *measure(_run_command, *build)
        sd.update_index(index, remove=removed)
        yield "compact", *measure(_run_command, "compact", f"--index={index}", limit)
        summary = sd.load_index(index).summary()
        assert (summary.num_items, summary.num_removed) == (items - len(removed), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=5_000_000)
    parser.add_argument("--id_bytes", default="36,200", help="the lengths of item ids to try")
    parser.add_argument("--memory_limit", default="500MB")
    parser.add_argument("--join", action="store_true", help="only build, with fields from a second table")
    options = parser.parse_args()
    most = parse_size("memory_limit", options.memory_limit) + ALLOWANCE
    print(f"{options.items:,} items, --memory_limit={options.memory_limit}\n")
    print("| Item id | Command | Peak, MB | Seconds |\n|---|---|---|---|")
    highest = 0.0
    for id_bytes in map(int, options.id_bytes.split(",")):
        for command, seconds, peak in peaks(options.items, id_bytes, options.memory_limit, options.join):
            print(f"| {id_bytes} bytes | `{command}` | {peak * 1000:.0f} | {seconds:.0f} |", flush=True)
            highest = max(highest, peak * 1e9)
    if highest > most:
        sys.exit(f"a peak is past the limit and its allowance, {most / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
