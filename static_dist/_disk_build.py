"""Builds an index larger than memory: sort runs, merge them into pieces, and join the pieces."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from static_dist import _checks, _chunks, _merge, _store
from static_dist._assemble import assemble
from static_dist._format import LINK_BYTES, Coding, position_dtype
from static_dist._index import Index, encode_item_ids, load_index
from static_dist._progress import progress_bar
from static_dist._scratch import Scratch, open_scratch
from static_dist._sizes import format_size, parse_size
from static_dist._sort import sort_order

MIN_MEMORY = 500_000_000
MAX_RUNS = 2048
_PROCESS_BYTES = 350_000_000  # Python, JAX and the blocks in flight
_MAX_RUN_ROWS = 2**25  # longer runs sort no faster, and share out worse


def build_index_on_disk(
    chunks: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    vocab_size: int,
    memory_limit: int | str = "4GB",
    num_items: int | None = None,
    dense_levels: int | None = None,
    progress: bool = False,
) -> Index:
    """Builds and stores the index that `build_index` would give, for a catalog of any size.

    Called again after an interruption, it resumes. Processes that call it at the same time, with the same
    arguments and a common file system, share the work.

    Args:
      chunks: arrays [rows, length], or tuples `(ids, item_ids)`. Without item ids, rows are numbered through.
      path: the folder for the index. One already there stays whole until this one is.
      vocab_size: codes a level.
      memory_limit: for the whole process, apart from the chunk in hand: bytes, or a size such as "2GB".
      num_items: about how many rows will come, so that free disk is checked before any work.
      dense_levels: as in `build_index`.
      progress: whether to show progress bars.
    """
    coding = Coding(_checks.check_vocab_size(vocab_size))
    memory = parse_size("memory_limit", memory_limit)
    if memory < MIN_MEMORY:
        raise ValueError(
            f"memory_limit must be at least {format_size(MIN_MEMORY)}, not {format_size(memory)}"
        )
    if num_items is not None:
        num_items = _checks.check_integer("num_items", num_items, 0)
    stream = _chunks.as_chunks(chunks)
    if (first := next(stream, None)) is None:
        raise ValueError("the catalog has no rows")
    length = first.ids.shape[1]
    if dense_levels is not None:
        dense_levels = _checks.check_integer("dense_levels", dense_levels, 0, length)
    build = DiskBuild(coding, length, _run_rows(memory, coding, length), dense_levels, progress)
    return build.run(itertools.chain([first], stream), path, num_items or 0)


def _run_rows(memory: int, coding: Coding, length: int) -> int:
    """Allows for the worst catalog, in which IDs come in pairs that part at their last token."""
    return min(_MAX_RUN_ROWS, (memory - _PROCESS_BYTES) // (48 + length * (12 + 3 * coding.dtype.itemsize)))


def disk_bytes(coding: Coding, length: int, items: int) -> int:
    """About the most that a build has on disk at once, for IDs with five edges to four items."""
    token, position = coding.dtype.itemsize, position_dtype(items).itemsize
    pooled = length * token if length > coding.tail_capacity + 3 else 0
    index = 1.25 * (token + LINK_BYTES + position) + position + pooled
    return int(items * (index + 2 + max(index, length * token + 4)))


class DiskBuild:
    def __init__(
        self,
        coding: Coding,
        length: int,
        run_rows: int,
        dense_levels: int | None,
        progress: bool,
        origin: int = 0,
    ):
        self._coding, self._length, self._run_rows = coding, length, run_rows
        self._dense_levels, self._origin = dense_levels, origin
        self._bar = functools.partial(progress_bar, progress)

    def run(self, chunks: Iterator[_chunks.Chunk], path: str | os.PathLike[str], expected: int) -> Index:
        folder = _store.prepare_folder(path)
        settings = (
            f"v{_store.VERSION}-{self._coding.vocab_size}-{self._length}-{self._run_rows}-{self._origin}"
        )
        with open_scratch(folder, settings) as scratch:
            runs, count = self._sort_runs(scratch, chunks, expected)
            # Tasks are named by their input, so a rerun on a changed catalog cannot pick up stale work.
            job = hashlib.sha256(" ".join(runs).encode()).hexdigest()[:32]
            pieces = self._merge_runs(scratch, job, runs, count)
            write = functools.partial(self._write, scratch, folder, runs, pieces, count)
            task = f"index-{job}-{self._dense_levels}"
            scratch.run(task, write, wait=True)
            if scratch.arrays(task)["digest"][:].tobytes() != _store.stored_digest(folder).encode():
                write()  # an interrupted build had got this far, and its index has been replaced since
        return load_index(folder)

    def _sort_runs(
        self, scratch: Scratch, chunks: Iterator[_chunks.Chunk], expected: int
    ) -> tuple[list[str], int]:
        names: list[str] = []
        count = 0
        self._check_limits(scratch, expected)
        with self._bar("sorting", expected or None) as bar:
            for ids, item_ids in _chunks.batches(chunks, self._coding, self._run_rows):
                count += len(ids)
                self._check_limits(scratch, count)
                named = {} if item_ids is None else encode_item_ids(item_ids)
                digest = hashlib.sha256(ids.data)
                for array in named.values():
                    digest.update(array.dtype.str.encode() + array.tobytes())
                names.append(f"run-{len(names)}-{digest.hexdigest()[:32]}")
                scratch.run(names[-1], functools.partial(self._sorted, ids, named), wait=False)
                bar.update(len(ids))
                del ids, item_ids, named
        for name in names:
            scratch.run(name, _abandoned, wait=True)
        return names, count

    def _check_limits(self, scratch: Scratch, count: int) -> None:
        if count > MAX_RUNS * self._run_rows:
            raise ValueError(f"this memory_limit allows {MAX_RUNS * self._run_rows:,} items; raise it")
        scratch.check_room(disk_bytes(self._coding, self._length, count))

    def _sorted(self, ids: np.ndarray, named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        order = sort_order(ids, self._coding)
        return {"ids": ids.take(order, axis=0), "rows": order, **named}

    def _merge_runs(self, scratch: Scratch, job: str, names: list[str], count: int) -> list[str]:
        @functools.cache
        def runs() -> list[_merge.Run]:
            stored = [scratch.arrays(name) for name in names]
            if spent := [
                name for name, run in zip(names, stored, strict=True) if not {"ids", "rows"} <= set(run)
            ]:
                for name in spent:
                    scratch.discard(name)
                raise ValueError("the catalog has changed since this build was interrupted; run it once more")
            firsts = itertools.count(self._origin, self._run_rows)
            return [
                _merge.Run(run["ids"], run["rows"], first) for run, first in zip(stored, firsts, strict=False)
            ]

        def merge(number: int) -> dict[str, np.ndarray]:
            return _merge.merge_stretch(runs(), splitters, number, self._coding, dtype)

        dtype, plan = position_dtype(self._origin + count), f"splitters-{job}"
        scratch.run(plan, lambda: _merge.choose_splitters(runs(), self._coding, self._run_rows), wait=True)
        splitters = {name: array[:] for name, array in scratch.arrays(plan).items()}
        pieces = [f"piece-{job}-{number}" for number in range(len(splitters["ids"]))]
        pending = dict(enumerate(pieces))
        with self._bar("merging", count) as bar:
            for wait in (False, True):  # first what no other process has claimed, then the rest
                for number, name in list(pending.items()):
                    if scratch.run(name, functools.partial(merge, number), wait=wait):
                        bar.update(len(scratch.arrays(pending.pop(number))["rows"]))
        for name in names:  # makes room for the index
            for key, array in scratch.arrays(name).items():
                if key in ("ids", "rows"):
                    array.path.unlink(missing_ok=True)
        return pieces

    def _write(
        self, scratch: Scratch, folder: Path, runs: list[str], names: list[str], count: int
    ) -> dict[str, np.ndarray]:
        pieces = [scratch.arrays(name) for name in names]
        edges = sum(len(array) for piece in pieces for key, array in piece.items() if key.startswith("links"))
        with _store.Writer(folder) as writer, self._bar("writing", edges, "edges") as bar:

            def append(name: str, array: np.ndarray) -> None:
                writer.append(name, array)
                bar.update(min(len(array), edges - bar.n) if name == "links" else 0)

            outline = assemble(
                pieces,
                append,
                coding=self._coding,
                length=self._length,
                num_items=count,
                dense_levels=self._dense_levels,
                origin=self._origin,
            )
            for piece in pieces:
                writer.copy("rows", piece["rows"])
            _copy_item_ids([scratch.arrays(name) for name in runs], writer)
            writer.commit(outline)
        return {"digest": np.frombuffer(_store.stored_digest(folder).encode(), np.uint8)}


def _copy_item_ids(runs: list[dict[str, Any]], writer: _store.Writer) -> None:
    if "item_ids" in runs[0]:
        dtype = _chunks.common_item_dtype(run["item_ids"][:] for run in runs)
        for run in runs:
            writer.append("item_ids", run["item_ids"][:].view(dtype))
    elif "item_text" in runs[0]:
        offset = 0
        for run in runs:
            writer.copy("item_text", run["item_text"])
            writer.append("item_ends", run["item_ends"][:] + offset)
            offset += len(run["item_text"])


def _abandoned() -> dict[str, np.ndarray]:
    raise ValueError("another process of this build stopped while sorting; run the build again to resume")
