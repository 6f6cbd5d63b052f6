"""Builds an index larger than memory: sort runs, merge them into pieces, and join the pieces."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from static_dist._base import (
    MAX_LENGTH,
    check_end_token,
    check_integer,
    check_vocab_size,
    progress_bar,
)
from static_dist._catalog import Chunk, ChunkSource, Subsets, as_chunks, item_id_dtype
from static_dist._ids import REFIT, CatalogWithIds, IdOptions
from static_dist._index import _codes, _item_table
from static_dist._index._contents import CODEBOOKS
from static_dist._index._format import REDUCTIONS, Coding, position_dtype
from static_dist._index._given_ids import kept_by_rebuild, refuse_with_content, refuse_without_content
from static_dist._index._index import Index, check_max_length, contents_at, load_index
from static_dist._index._provenance import IdRange, Provenance, joined_range
from static_dist._index.build import _runs
from static_dist._index.build._budget import MAX_STRETCHES, Budget, batches, disk_bytes, room_within
from static_dist._index.build._builder import JoinedArray, assemble
from static_dist._index.build._scratch import ArrayFile, Scratch, open_scratch
from static_dist._index.changes import _removed
from static_dist._index.store import _store
from static_dist._index.store._arrays import Array

_SAMPLE_ROWS = 1000

Files = Mapping[str, ArrayFile]


def build_index_on_disk(
    chunks: Iterable[object],
    path: str | os.PathLike[str],
    *,
    vocab_size: int | None = None,
    memory_limit: int | str = "4GB",
    num_items: int | None = None,
    dense_levels: int | None = None,
    progress: bool = False,
    end_token: int | None = None,
    max_length: int | None = None,
    levels: int | None = None,
    ids_from: Index | str | os.PathLike[str] | None = None,
    refit: bool = False,
) -> Index:
    """Builds and stores the index that `build_index` would give, for a catalog of any size.

    Called again after an interruption, it resumes. Processes that call it at the same time, with the same
    arguments and a common file system, share the work.

    Args:
      chunks: what `read_catalog` gives; or arrays [rows, length], or tuples `(ids, item_ids)`, `(ids, item_ids,
        subsets)` or `(ids, item_ids, subsets, fields)`, as in `build_index`. Without item ids, rows are numbered
        through. The first chunk decides the fields' types.
      path: the folder for the index. One already there stays whole until this one is.
      vocab_size: codes a level. Only a catalog from `read_catalog` knows its own.
      memory_limit: for the whole process, apart from the chunk in hand: bytes, or a size such as "2GB".
      num_items: about how many rows will come, so that free disk is checked before any work.
      dense_levels: as in `build_index`.
      progress: whether to show progress bars.
      end_token: lets IDs vary in length, as in `build_index`.
      max_length: as in `build_index`.
      levels: as in `build_index`, for a catalog that was read with `embedding_column` or `embed`.
      ids_from: as in `build_index`; by default, the index at `path`, if that made its own IDs.
      refit: passes over the index at `path`, which gives every item a new ID.
    """
    if isinstance(chunks, ChunkSource) and chunks.has_content:
        refuse_with_content(end_token=end_token, max_length=max_length)
        if refit and ids_from is not None:
            raise ValueError("give only one of refit and ids_from")
        options = IdOptions(
            levels=levels, vocab_size=vocab_size, memory=room_within(memory_limit), progress=progress
        )
        with _making_ids(chunks, _store.prepare_folder(path), options, ids_from, refit) as catalog:
            return build_index_on_disk(
                catalog, path, memory_limit=memory_limit, dense_levels=dense_levels, progress=progress
            )
    refuse_without_content(levels=levels, ids_from=ids_from)
    if not (refit or isinstance(chunks, CatalogWithIds)) and _store.has_array(Path(path), CODEBOOKS):
        raise ValueError(
            f"the index at {path} made its own IDs, which this catalog's would replace; set embed or embedding_column "
            f"as before, or {REFIT}"
        )
    if isinstance(chunks, ChunkSource):
        vocab_size = chunks.vocab_size if vocab_size is None else vocab_size
        end_token = chunks.end_token if end_token is None else end_token
        num_items = chunks.num_items
    coding = Coding(check_vocab_size(vocab_size), check_end_token(end_token))
    expected = 0 if num_items is None else check_integer("num_items", num_items, 0)
    length = check_max_length(max_length, coding.end_token, least=1)
    stream = as_chunks(chunks, coding.end_token)
    if (first := next(stream, None)) is None:
        raise ValueError("the catalog has no rows")
    if coding.end_token is None:
        length = first.ids.shape[1]
    if dense_levels is not None:
        dense_levels = check_integer("dense_levels", dense_levels, 0, length or MAX_LENGTH)
    build = DiskBuild(
        coding=coding,
        length=length,
        budget=Budget.within(memory_limit, coding, length),
        dense_levels=dense_levels,
        provenance=Provenance.of_catalog(chunks, first.fields),
        progress=progress,
        removed=chunks.remembered if isinstance(chunks, ChunkSource) else tuple,
        codebooks=chunks.codebooks.ravel() if isinstance(chunks, CatalogWithIds) else None,
    )
    stream = itertools.chain(iter([first]), stream)
    del first
    return build.run(stream, path, expected)


@contextlib.contextmanager
def _making_ids(
    catalog: ChunkSource,
    folder: Path,
    options: IdOptions,
    ids_from: Index | str | os.PathLike[str] | None,
    refit: bool,
) -> Iterator[CatalogWithIds]:
    """Other writers wait meanwhile, or an update could give away the same IDs. Texts' vectors outlast a kill."""
    with _store.locked(folder), open_scratch(folder, "vectors") as scratch:

        def remember(name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
            scratch.run(name, lambda: {"vectors": compute()}, wait=True)
            return scratch.arrays(name)["vectors"][:]

        earlier = None if ids_from is None else kept_by_rebuild(contents_at(ids_from), catalog)
        if not (earlier or refit) and (folder / _store.MANIFEST).exists():
            contents = contents_at(folder)
            earlier = None if contents.codebooks is None else kept_by_rebuild(contents, catalog)
        yield CatalogWithIds(catalog, dataclasses.replace(options, earlier=earlier, remember=remember))


@dataclasses.dataclass
class _Sorted:
    """The catalog, as sorted runs in the work folder."""

    subsets: Subsets
    tasks: list[str] = dataclasses.field(default_factory=list)
    counts: list[int] = dataclasses.field(default_factory=list)
    longest: int = 0  # tokens in an ID, with its end token

    @property
    def job(self) -> str:
        """Goes in the names of later tasks, so that a rerun on a changed catalog cannot pick up stale work."""
        return _short_hash(self.tasks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiskBuild:
    coding: Coding
    length: int | None  # None for that of the longest ID
    budget: Budget
    dense_levels: int | None = None
    provenance: Provenance = dataclasses.field(default_factory=Provenance)
    progress: bool = False
    origin: int = 0
    source: str = ""  # names the input, if that is known: work left from any other is removed at once
    removed: Callable[[], Iterable[Chunk]] = tuple  # gives the rows whose IDs are kept only for histories
    codebooks: Array | None = None

    def run(self, chunks: Iterator[Chunk], path: str | os.PathLike[str], expected: int) -> Index:
        """`chunks` must each have rows, and `expected` is about how many there are in all, or 0."""
        folder = _store.prepare_folder(path)
        settings = _short_hash((self.provenance.version, self.coding, self.budget, self.origin, self.source))
        with open_scratch(folder, settings) as scratch:
            _store.remove_unused(folder)
            catalog = self._sort_runs(scratch, chunks, expected)
            length = self.length or catalog.longest
            if self.dense_levels is not None:
                check_integer("dense_levels", self.dense_levels, 0, length)
            pieces = self._merge_runs(scratch, catalog)
            write = functools.partial(self._write, scratch, folder, catalog, pieces, length)
            choices = (length, self.dense_levels, catalog.subsets, self.provenance)
            task = f"index-{catalog.job}-{_short_hash(choices)}"
            scratch.run(task, write, wait=True)
            if scratch.arrays(task)["checksum"][:].tobytes() != _store.stored_checksum(folder).encode():
                write()  # an interrupted build had got this far, and its index has been replaced since
        return load_index(folder)

    def _sort_runs(self, scratch: Scratch, chunks: Iterator[Chunk], expected: int) -> _Sorted:
        first = next(chunks)
        sample = first.part(np.arange(min(_SAMPLE_ROWS, len(first.ids))))
        chunks = itertools.chain(iter([first]), chunks)
        del first
        self._check_limits(scratch, sample, expected)
        catalog = _Sorted(sample.subsets)
        with progress_bar(self.progress, "sorting", expected or None) as bar:
            for batch in batches(chunks, self.coding, self.budget, self.length):
                catalog.tasks.append(f"run-{len(catalog.tasks)}-{batch.digest()}")
                catalog.counts.append(len(batch.ids))
                catalog.longest = max(catalog.longest, batch.ids.shape[1])
                self._check_limits(scratch, sample, sum(catalog.counts))
                # An interrupted build may have deleted this run's IDs, and later rows may have changed since.
                scratch.run(
                    catalog.tasks[-1],
                    functools.partial(_runs.sort_batch, batch, self.coding),
                    wait=False,
                    needs="ids",
                )
                bar.update(len(batch.ids))
                del batch
        for task in catalog.tasks:
            scratch.run(task, _abandoned, wait=True)
        return catalog

    def _check_limits(self, scratch: Scratch, sample: Chunk, count: int) -> None:
        most = MAX_STRETCHES * int(self.budget.capacity // self.budget.id_bytes(sample.ids).mean())
        if count > most:
            raise ValueError(f"this memory_limit allows {most:,} items; raise it")
        scratch.check_room(disk_bytes(self.coding, sample, count))

    def _merge_runs(self, scratch: Scratch, catalog: _Sorted) -> list[Files]:
        first_rows = itertools.accumulate(catalog.counts, initial=self.origin)
        runs = [
            _runs.Run(scratch.arrays(task), first_row=first_row, count=count, end_token=self.coding.end_token)
            for task, count, first_row in zip(catalog.tasks, catalog.counts, first_rows, strict=False)
        ]

        def whole_runs() -> list[_runs.Run]:
            if not all("ids" in run.arrays for run in runs):
                _abandoned()
            return runs

        def merge(number: int) -> dict[str, np.ndarray]:
            dtype = position_dtype(self.origin + sum(catalog.counts))
            return _runs.merge_stretch(whole_runs(), splitters, number, self.coding, dtype)

        plan = f"splitters-{catalog.job}"
        scratch.run(plan, lambda: _runs.choose_splitters(whole_runs(), self.coding, self.budget), wait=True)
        splitters = {name: array[:] for name, array in scratch.arrays(plan).items()}
        tasks = [f"piece-{catalog.job}-{number}" for number in range(len(splitters["runs"]))]
        pending = dict(enumerate(tasks))
        with progress_bar(self.progress, "merging", sum(catalog.counts)) as bar:
            for wait in (False, True):  # first what no other process has claimed, then the rest
                for number, task in list(pending.items()):
                    if scratch.run(task, functools.partial(merge, number), wait=wait):
                        bar.update(len(scratch.arrays(pending.pop(number))["rows"]))
        for run in runs:  # makes room for the index
            if "ids" in run.arrays:
                run.arrays["ids"].path.unlink(missing_ok=True)
        return [scratch.arrays(task) for task in tasks]

    def _write(
        self, scratch: Scratch, folder: Path, catalog: _Sorted, pieces: list[Files], length: int
    ) -> dict[str, np.ndarray]:
        runs = [scratch.arrays(task) for task in catalog.tasks]
        count = sum(catalog.counts)
        values = [
            reduction.item_array for reduction in REDUCTIONS.values() if reduction.item_array in runs[0]
        ]
        edges = sum(len(array) for piece in pieces for key, array in piece.items() if key.startswith("links"))
        with _store.Writer(folder) as writer, progress_bar(self.progress, "writing", edges, "edges") as bar:

            def append(name: str, array: np.ndarray) -> None:
                writer.append(name, array)
                bar.update(min(len(array), edges - bar.n) if name == "links" else 0)

            outline = assemble(
                pieces,
                append,
                coding=self.coding,
                length=length,
                num_items=count,
                dense_levels=self.dense_levels,
                origin=self.origin,
                subsets=catalog.subsets,
                item_values={name: scratch.join(name, [piece[name] for piece in pieces]) for name in values},
            )
            for piece, name in itertools.product(pieces, ["rows", *values]):
                writer.copy(name, piece[name])
            writer.append(_codes.CODES_IN_USE, _codes.join_codes(run[_codes.CODES_IN_USE][:] for run in runs))
            _copy_positions(runs, pieces, writer)
            if self.provenance.fields:
                self._write_fields(runs, pieces, writer)
            for name, part in _removed.encode(self.removed(), outline):
                writer.append(_removed.PREFIX + name, part)
            if self.codebooks is not None:
                writer.copy(CODEBOOKS, self.codebooks)
            has_item_ids = "item_hashes" in runs[0]
            row_numbers = (self.origin, self.origin + count - 1)
            id_range = _copy_item_ids(runs, count, writer) if has_item_ids else row_numbers
            writer.commit(outline, self.provenance.after_build(id_range, has_item_ids))
            return {"checksum": np.frombuffer(_store.stored_checksum(folder).encode(), np.uint8)}

    def _write_fields(self, runs: Sequence[Files], pieces: Sequence[Files], writer: _store.Writer) -> None:
        rows = [piece["rows"] for piece in pieces]
        steps = _runs.write_fields(
            self.provenance.fields,
            runs,
            rows,
            writer.append,
            origin=self.origin,
            most_bytes=self.budget.field_bytes,
        )
        with progress_bar(self.progress, "writing fields", sum(map(len, rows))) as bar:
            for count in steps:
                bar.update(count)


def _copy_positions(runs: Sequence[Files], pieces: Sequence[Files], writer: _store.Writer) -> None:
    shares = [piece["shares"][:] for piece in pieces]
    for number, run in enumerate(runs):
        parts = [
            piece["positions"][bounds[number] : bounds[number + 1]]
            for piece, bounds in zip(pieces, shares, strict=True)
        ]
        positions = np.empty(len(run["rows"]), parts[0].dtype)
        positions[run["rows"][:]] = np.concatenate(parts)
        writer.append("positions", positions)


def _copy_item_ids(runs: Sequence[Files], count: int, writer: _store.Writer) -> IdRange | None:
    for block in _item_table.lookup_blocks(JoinedArray(runs, "item_hashes").read, count):
        writer.append("item_lookup", block)
    if "item_ids" in runs[0]:
        dtype = item_id_dtype(run["item_ids"][:] for run in runs)
        for run in runs:
            writer.append("item_ids", run["item_ids"][:].view(dtype))
        return joined_range(*(_item_table.id_range(run["item_ids"]) for run in runs))
    offset = 0
    for run in runs:
        writer.copy("item_text", run["item_text"])
        writer.append("item_ends", run["item_ends"][:] + offset)
        offset += len(run["item_text"])
    return None


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _abandoned() -> dict[str, np.ndarray]:
    raise ValueError("another process of this build stopped while sorting; run the build again to resume")
