"""The time and the peak memory of sorting and building, each method in a fresh process."""

import concurrent.futures
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

import static_dist as sd
from benchmarks import workloads
from benchmarks.baselines import paper_code

Result = TypeVar("Result")


def measure(work: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    """The result of `work` in a new process, and that process's peak resident memory in GB."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    result = work(*arguments)
    # Unlike getrusage, this does not start from the parent's peak.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return result, int(kilobytes) * 1024 / 1e9


def _build(method: str, count: int) -> float:
    ids = workloads.uniform(count)
    started = time.perf_counter()
    if method == "static_dist":
        sd.build_index(ids, workloads.VOCAB_SIZE)
    else:
        ids = ids.astype(np.int32)
        ids = ids[np.lexsort(ids.T[::-1])]
        paper_code.build(ids, workloads.VOCAB_SIZE)
    return time.perf_counter() - started


def _write_parquet(path: str, count: int) -> None:
    import pyarrow.parquet

    ids = workloads.uniform(count).astype(np.int32)
    lists = pyarrow.FixedSizeListArray.from_arrays(ids.ravel(), workloads.LENGTH)
    pyarrow.parquet.write_table(pyarrow.table({"item_id": 7 * np.arange(count), "semantic_id": lists}), path)


def _build_from_file(path: str, folder: str) -> float:
    started = time.perf_counter()
    sd.build_index_on_disk(sd.read_catalog(path), folder, memory_limit="2GB")
    return time.perf_counter() - started


def build_rows(count: int) -> list[dict[str, object]]:
    rows = []
    for method in ["static_dist", *["paper's code"] * paper_code.available()]:
        seconds, peak = measure(_build, method, count)
        rows.append({"setting": f"uniform {count:,}", "method": method, "seconds": seconds, "peak_gb": peak})
    with tempfile.TemporaryDirectory() as folder:
        measure(_write_parquet, f"{folder}/catalog.parquet", count)
        seconds, peak = measure(_build_from_file, f"{folder}/catalog.parquet", f"{folder}/index")
    setting = "the same from Parquet with item ids, to disk"
    return [*rows, {"setting": setting, "method": "static_dist", "seconds": seconds, "peak_gb": peak}]
