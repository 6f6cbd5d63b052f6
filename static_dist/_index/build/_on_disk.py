"""Builds an index larger than memory: sort runs, merge them into pieces, and join the pieces."""

import functools
import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import check_integer, check_vocab_size, format_size, parse_size, progress_bar
from static_dist._catalog import Chunk, ChunkSource, Subsets, as_chunks, item_id_dtype, sets_dtype
from static_dist._index import _item_table
from static_dist._index._contents import NEXT_ROW
from static_dist._index._edge_arrays import position_dtype
from static_dist._index._format import LINK_BYTES, Coding
from static_dist._index._index import Index, load_index
from static_dist._index.build import _merge
from static_dist._index.build._assemble import Joined, assemble
from static_dist._index.build._batches import batches
from static_dist._index.build._scratch import Scratch, open_scratch
from static_dist._index.build._sort import sort_order
from static_dist._index.store import _store

MIN_MEMORY = 500_000_000
MAX_RUNS = 2048
_PROCESS_BYTES = 350_000_000  # Python, JAX and the blocks in flight
_MAX_RUN_ROWS = 2**25  # longer runs sort no faster, and share out worse


def build_index_on_disk(
    chunks: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    vocab_size: int | None = None,
    memory_limit: int | str = "4GB",
    num_items: int | None = None,
    dense_levels: int | None = None,
    progress: bool = False,
) -> Index:
    """Builds and stores the index that `build_index` would give, for a catalog of any size.

    Called again after an interruption, it resumes. Processes that call it at the same time, with the same
    arguments and a common file system, share the work.

    Args:
      chunks: what `read_catalog` gives; or arrays [rows, length], or tuples `(ids, item_ids)` or `(ids, item_ids,
        subsets)`, as in `build_index`. Without item ids, rows are numbered through.
      path: the folder for the index. One already there stays whole until this one is.
      vocab_size: codes a level. Only a catalog from `read_catalog` knows its own.
      memory_limit: for the whole process, apart from the chunk in hand: bytes, or a size such as "2GB".
      num_items: about how many rows will come, so that free disk is checked before any work.
      dense_levels: as in `build_index`.
      progress: whether to show progress bars.
    """
    if isinstance(chunks, ChunkSource):
        if chunks.end_token is not None:
            raise ValueError("IDs of varying length are built in memory: use build_index(catalog).save(path)")
        vocab_size = chunks.vocab_size if vocab_size is None else vocab_size
        num_items = chunks.num_items
    coding = Coding(check_vocab_size(vocab_size))
    expected = 0 if num_items is None else check_integer("num_items", num_items, 0)
    stream = as_chunks(chunks)
    if (first := next(stream, None)) is None:
        raise ValueError("the catalog has no rows")
    build = plan_build(coding, first.ids.shape[1], memory_limit, dense_levels, progress)
    return build.run(itertools.chain([first], stream), path, expected)


def plan_build(
    coding: Coding, length: int, memory_limit: int | str, dense_levels: int | None, progress: bool
) -> "DiskBuild":
    memory = parse_size("memory_limit", memory_limit)
    if memory < MIN_MEMORY:
        raise ValueError(
            f"memory_limit must be at least {format_size(MIN_MEMORY)}, not {format_size(memory)}"
        )
    if dense_levels is not None:
        dense_levels = check_integer("dense_levels", dense_levels, 0, length)
    return DiskBuild(coding, length, _run_rows(memory, coding, length), dense_levels, progress)


def _run_rows(memory: int, coding: Coding, length: int) -> int:
    """Allows for the worst catalog, in which IDs come in pairs that part at their last token."""
    return min(_MAX_RUN_ROWS, (memory - _PROCESS_BYTES) // (48 + length * (12 + 3 * coding.dtype.itemsize)))


def disk_bytes(coding: Coding, sample: Chunk, items: int) -> int:
    """About the most that a build has on disk at once, for rows like `sample`'s and five edges to four items."""
    token, position, length = coding.dtype.itemsize, position_dtype(items).itemsize, sample.ids.shape[1]
    pooled = length * token if length > coding.tail_capacity + 3 else 0
    index = 1.25 * (token + LINK_BYTES + position) + 2 * position + pooled
    extras = 5 * sets_dtype(len(sample.subsets)).itemsize if sample.subsets else 0
    if sample.item_ids is not None:
        named = sample.item_ids[:1000]
        extras += 12 + 2 * sum(array.nbytes for array in _item_table.encode(named).values()) // len(named)
    return int(items * (index + 6 + max(index, length * token) + extras))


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

    def run(
        self,
        chunks: Iterator[Chunk],
        path: str | os.PathLike[str],
        expected: int,
        next_row: int | None = None,
    ) -> Index:
        folder = _store.prepare_folder(path)
        settings = (
            f"v{_store.VERSION}-{self._coding.vocab_size}-{self._length}-{self._run_rows}-{self._origin}"
        )
        with open_scratch(folder, settings) as scratch:
            runs, count, subsets = self._sort_runs(scratch, chunks, expected)
            # Tasks are named by their input, so a rerun on a changed catalog cannot pick up stale work.
            job = hashlib.sha256(" ".join(runs).encode()).hexdigest()[:32]
            pieces = self._merge_runs(scratch, job, runs, count)
            write = functools.partial(self._write, scratch, folder, runs, pieces, count, subsets, next_row)
            task = f"index-{job}-{self._dense_levels}-{next_row}"
            scratch.run(task, write, wait=True)
            if scratch.arrays(task)["digest"][:].tobytes() != _store.stored_digest(folder).encode():
                write()  # an interrupted build had got this far, and its index has been replaced since
        return load_index(folder)

    def _sort_runs(
        self, scratch: Scratch, chunks: Iterator[Chunk], expected: int
    ) -> tuple[list[str], int, Subsets]:
        names: list[str] = []
        count, chunks = 0, (chunk for chunk in chunks if len(chunk.ids))
        first = next(chunks)
        self._check_limits(scratch, first, expected)
        with self._bar("sorting", expected or None) as bar:
            for batch in batches(itertools.chain([first], chunks), self._coding, self._run_rows):
                count += len(batch.ids)
                self._check_limits(scratch, first, count)
                named = _item_table.encode(batch.item_ids)
                digest = hashlib.sha256(batch.ids.data)
                digest.update(repr(batch.subsets).encode())
                for array in [*named.values(), *([] if batch.sets is None else [batch.sets])]:
                    digest.update(array.dtype.str.encode() + array.tobytes())
                names.append(f"run-{len(names)}-{digest.hexdigest()[:32]}")
                scratch.run(names[-1], functools.partial(self._sorted, batch, named), wait=False)
                bar.update(len(batch.ids))
                del batch, named
        for name in names:
            scratch.run(name, _abandoned, wait=True)
        return names, count, first.subsets

    def _check_limits(self, scratch: Scratch, sample: Chunk, count: int) -> None:
        if count > MAX_RUNS * self._run_rows:
            raise ValueError(f"this memory_limit allows {MAX_RUNS * self._run_rows:,} items; raise it")
        scratch.check_room(disk_bytes(self._coding, sample, count))

    def _sorted(self, batch: Chunk, named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        order = sort_order(batch.ids, self._coding)
        run = {"ids": batch.ids.take(order, axis=0), "rows": order, **named}
        if batch.item_ids is not None:
            run["item_hashes"] = _item_table.hashes(batch.item_ids)
        if batch.subsets and batch.sets is not None:
            run["sets"] = batch.sets.astype(sets_dtype(len(batch.subsets)))[order]
        return run

    def _merge_runs(self, scratch: Scratch, job: str, names: list[str], count: int) -> list[str]:
        @functools.cache
        def runs() -> list[_merge.Run]:
            stored = [scratch.arrays(name) for name in names]
            if spent := [name for name, run in zip(names, stored, strict=True) if "ids" not in run]:
                for name in spent:
                    scratch.discard(name)
                raise ValueError("the catalog has changed since this build was interrupted; run it once more")
            firsts = itertools.count(self._origin, self._run_rows)
            return [
                _merge.Run(run["ids"], run["rows"], run.get("sets"), first)
                for run, first in zip(stored, firsts, strict=False)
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
            if (ids := scratch.arrays(name).get("ids")) is not None:
                ids.path.unlink(missing_ok=True)
        return pieces

    def _write(
        self,
        scratch: Scratch,
        folder: Path,
        runs: list[str],
        names: list[str],
        count: int,
        subsets: Subsets,
        next_row: int | None,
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
                subsets=subsets,
                unclaimed=scratch.join("sets", [piece["item_sets"] for piece in pieces]) if subsets else None,
            )
            for piece, name in itertools.product(pieces, ("rows", "item_sets") if subsets else ("rows",)):
                writer.copy(name, piece[name])
            stored = [scratch.arrays(name) for name in runs]
            _copy_positions(stored, pieces, writer)
            _copy_item_ids(stored, count, writer)
            if next_row is not None:
                writer.append(NEXT_ROW, np.array([next_row], np.int64))
            writer.commit(outline)
        return {"digest": np.frombuffer(_store.stored_digest(folder).encode(), np.uint8)}


def _copy_positions(runs: list[dict[str, Any]], pieces: list[dict[str, Any]], writer: _store.Writer) -> None:
    shares = [piece["shares"][:] for piece in pieces]
    for number, run in enumerate(runs):
        parts = [
            piece["positions"][at[number] : at[number + 1]] for piece, at in zip(pieces, shares, strict=True)
        ]
        positions = np.empty(len(run["rows"]), parts[0].dtype)
        positions[run["rows"][:]] = np.concatenate(parts)
        writer.append("positions", positions)


def _copy_item_ids(runs: list[dict[str, Any]], count: int, writer: _store.Writer) -> None:
    if "item_hashes" in runs[0]:
        for block in _item_table.lookup_blocks(Joined(runs, "item_hashes").read, count):
            writer.append("item_lookup", block)
    if "item_ids" in runs[0]:
        dtype = item_id_dtype(run["item_ids"][:] for run in runs)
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
