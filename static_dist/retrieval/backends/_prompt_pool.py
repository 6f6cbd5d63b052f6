"""The cache of prompts for a JAX checkpoint: it finds a batch's pages, and has the model fill those that are new."""

import bisect
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from static_dist._base import PAGE_TOKENS, PageSlots, PromptCounters, count_pages, page_names, pages_within
from static_dist.models import MODEL_AXIS, PagedMemory, PageReader, Pieces, Pool
from static_dist.retrieval._batching import Batch, PassShape, ReadyRequest
from static_dist.retrieval.backends._backend import Task, as_argument, request_axes, shared_program

_PAGES_A_PASS = (1, 4, 16)
# Attention takes so many pages at a time. An accelerator may wait for the host after each block, so its are larger.
_PAGES_A_BLOCK = 4
_PAGES_A_BLOCK_ON_ACCELERATORS = 16


class _Piece(NamedTuple):
    """A row of `Pieces`, and the pages of its prompt."""

    tokens: np.ndarray
    start: int
    pages: list[int]
    table: list[int]


class PromptPool:
    """A `PromptCache`. The pool has a fixed size, which is never less than the longest prompt needs."""

    def __init__(self, reader: PageReader, task: Task, longest: int):
        mesh = task.mesh
        axes = request_axes(mesh)
        on_cpu = mesh.devices.flat[0].platform == "cpu"
        self._reader = reader
        self._by_request = NamedSharding(mesh, PartitionSpec(axes))
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self.is_shared = task.prompt_cache_bytes != 0
        self.pass_shapes: Sequence[PassShape] = _pass_shapes(count_pages(longest), reader.has_encoder)
        block = min(_PAGES_A_BLOCK if on_cpu else _PAGES_A_BLOCK_ON_ACCELERATORS, count_pages(longest))
        self._table_shape = (math.ceil(count_pages(longest) / block), block)

        lanes = math.prod(mesh.shape[axis] for axis in axes)
        page = jax.eval_shape(functools.partial(reader.empty_pool, lanes=lanes, pages=1))
        splits_groups = MODEL_AXIS in mesh.shape and page.keys.shape[2] % mesh.shape[MODEL_AXIS] == 0
        by_group = NamedSharding(mesh, PartitionSpec(axes, None, MODEL_AXIS if splits_groups else None))
        shardings = jax.tree.map(lambda leaf: by_group if leaf.ndim > 3 else self._by_request, page)
        self._page_bytes = sum(
            math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf, sharding in zip(jax.tree.leaves(page), jax.tree.leaves(shardings), strict=True)
        )
        within = pages_within(task.prompt_cache_bytes, self._page_bytes, mesh.size if on_cpu else 1)
        self._capacity = max(within, count_pages(longest))
        self._lanes = [PageSlots(self._capacity) for _ in range(lanes)]
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), reader.params)
        weightless = dataclasses.replace(reader, params=shapes)
        # All that its programs depend on.
        self.programs = (reader.family, repr(shapes), mesh, self._capacity, self._table_shape)
        empty = functools.partial(weightless.empty_pool, lanes=lanes, pages=self._capacity)
        self._empty = shared_program((self.programs, "empty"), jax.jit(empty, out_shardings=shardings))
        self._outline = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(empty),
            shardings,
        )
        read = jax.jit(weightless.read, donate_argnums=1, out_shardings=shardings)
        self._read = shared_program((self.programs, "read"), read)
        self._pool: Pool | None = None  # made when first needed
        self._counters = PromptCounters()
        self._lock = threading.RLock()

    def counters(self) -> PromptCounters:
        return dataclasses.replace(self._counters, bytes=max(map(len, self._lanes)) * self._page_bytes)

    def clear(self) -> None:
        with self._lock:
            for lane in self._lanes:
                lane.clear()

    def choose_rows(self, batch: Batch) -> Sequence[int]:
        """Each request gets a row in the lane that has most of its prompt, or else in the emptiest."""
        if len(self._lanes) == 1:
            return ()
        with self._lock:
            all_names = map(self._names, batch.requests)
            found = np.array([[_count_found(lane, names) for lane in self._lanes] for names in all_names])
        rows_a_lane = batch.rows // len(self._lanes)
        taken = np.zeros(len(self._lanes), int)
        places = [0] * len(found)
        most_to_lose_first = np.argsort(-np.ptp(found, axis=1), kind="stable")
        for request in most_to_lose_first:
            lane = np.lexsort((taken, -found[request], taken == rows_a_lane))[0]
            places[request] = int(lane * rows_a_lane + taken[lane])
            taken[lane] += 1
        return places

    def count_held(self, requests: Sequence[ReadyRequest], most_a_lane: int) -> int:
        sizes = [count_pages(len(ready.tokens)) for ready in requests]

        def fit_unshared(count: int) -> bool:
            return sum(sorted(sizes[:count])[-most_a_lane:]) <= self._capacity

        if fit_unshared(len(requests)):
            return len(requests)
        names: set[bytes] = set()
        for count, ready in enumerate(requests):
            names.update(self._names(ready))
            if len(names) > self._capacity and not fit_unshared(count + 1):
                return count
        return len(requests)

    @contextlib.contextmanager
    def holding(self, batch: Batch) -> Iterator[PagedMemory]:
        """The batch's prompts, for programs that are dispatched within the block."""
        with self._lock:
            try:
                tables, pieces = self._claim(batch)
                pool = self._pool or self._empty()
                for shape, taken in _passes(pieces, batch.pass_shapes or self.pass_shapes):
                    pool = self._read(self._reader.params, pool, *self._pass_arguments(shape, taken))
                    jax.block_until_ready(pool)  # two programs never run at once
                self._pool = pool
            except BaseException:  # pages have been claimed and not filled
                self.clear()
                self._pool = None
                raise
            yield PagedMemory(pool, *self._table(tables, max(map(len, tables))))

    def compile(self, batch: Batch) -> PagedMemory:
        """Compiles the batch's passes. Returns what stands for its prompts when its other program is compiled."""
        for shape in batch.pass_shapes:
            arguments = self._pass_arguments(shape, [[] for _ in self._lanes])
            self._read.lower(self._reader.params, self._outline, *arguments).compile()
        return PagedMemory(self._outline, *self._table([[0]] * batch.rows, 1))

    def _names(self, ready: ReadyRequest) -> list[bytes]:
        owner = None if self.is_shared else ready.number
        return page_names(ready.tokens, both_ways=self._reader.has_encoder, owner=owner)

    def _claim(self, batch: Batch) -> tuple[list[list[int]], list[list[_Piece]]]:
        """Each row's pages; and what each lane must read, with every page after those that it attends to."""
        requests = batch.row_requests()
        rows_a_lane = batch.rows // len(self._lanes)
        counted = set(batch.request_rows())
        tables = []
        pieces: list[list[_Piece]] = []
        for first, lane in zip(range(0, batch.rows, rows_a_lane), self._lanes, strict=True):
            names = [self._names(ready) for ready in requests[first : first + rows_a_lane]]
            new = lane.claim(names)
            pieces.append([])
            for row, own in enumerate(names, first):
                tables.append([lane[name] for name in own])
                to_fill = [lane[name] if name in new else -1 for name in own]
                new.difference_update(own)
                needed = list(self._pieces(requests[row].tokens, to_fill, tables[-1]))
                pieces[-1] += needed
                if row in counted:
                    missed = sum(len(piece.tokens) for piece in needed)
                    self._counters.misses += missed
                    self._counters.hits += len(requests[row].tokens) - missed
        return tables, pieces

    def _pieces(self, prompt: np.ndarray, to_fill: list[int], table: list[int]) -> Iterator[_Piece]:
        size = len(table) if self._reader.has_encoder else 1
        for first in range(0, len(table), size):
            if max(pages := to_fill[first : first + size]) >= 0:
                start = first * PAGE_TOKENS
                yield _Piece(prompt[start : start + size * PAGE_TOKENS], start, pages, table[: first + size])

    def _pass_arguments(
        self, shape: PassShape, by_lane: Sequence[Sequence[_Piece]]
    ) -> tuple[Pieces, jax.Array, jax.Array]:
        nothing = _Piece(np.zeros(1, np.int32), 0, [], [0])
        rows = [piece for lane in by_lane for piece in (*lane, *[nothing] * (shape.rows - len(lane)))]
        tokens = np.zeros((len(rows), shape.pages * PAGE_TOKENS), np.int32)
        pages = np.full((len(rows), shape.pages), -1, np.int32)
        for row, piece in enumerate(rows):
            tokens[row, : len(piece.tokens)] = piece.tokens
            pages[row, : len(piece.pages)] = piece.pages
        starts = np.array([piece.start for piece in rows], np.int32)
        counts = np.array([len(piece.tokens) for piece in rows], np.int32)
        pieces = Pieces(*(as_argument(array, self._by_request) for array in (tokens, starts, counts, pages)))
        tables = [piece.table for piece in rows]
        return pieces, *self._table(tables, max(map(len, tables)))

    def _table(self, tables: Sequence[Sequence[int]], longest: int) -> tuple[jax.Array, jax.Array]:
        """A `PagedMemory`'s table, and its blocks in use."""
        padded = np.empty((len(tables), math.prod(self._table_shape)), np.int32)
        for row, table in zip(padded, tables, strict=True):
            row[:] = table[0]  # another prompt's page might hold NaN, which no mask would hide
            row[: len(table)] = table
        blocks = np.array(math.ceil(longest / self._table_shape[1]), np.int32)
        return as_argument(padded.reshape(-1, *self._table_shape), self._by_request), as_argument(
            blocks, self._everywhere
        )


def _count_found(lane: PageSlots, names: list[bytes]) -> int:
    """A prompt loses its last pages first, so those that are left are its first."""
    return bisect.bisect(names, False, key=lambda name: name not in lane)


def _pass_shapes(most_pages: int, has_encoder: bool) -> list[PassShape]:
    """The first of them can read any prompt."""
    if not has_encoder:
        return [PassShape(rows, 1) for rows in (_PAGES_A_PASS[1], *_PAGES_A_PASS[::2])]
    widths = [most_pages, *(2**power for power in range((most_pages - 1).bit_length()))]
    many = [PassShape(_PAGES_A_PASS[-1] // pages, pages) for pages in widths if pages <= _PAGES_A_PASS[1]]
    return [PassShape(1, pages) for pages in widths] + many


def _passes(
    by_lane: list[list[_Piece]], shapes: Sequence[PassShape]
) -> Iterator[tuple[PassShape, list[list[_Piece]]]]:
    """Each lane's pieces in order, in the narrowest shape that holds them, and the tallest that they mostly fill."""
    while most := max(map(len, by_lane)):
        widest = max(len(piece.pages) for lane in by_lane for piece in lane[:1])
        pages = min(shape.pages for shape in shapes if shape.pages >= widest)
        for lane in by_lane:
            most = min([most, *(place for place, piece in enumerate(lane) if len(piece.pages) > pages)])
        heights = sorted(shape.rows for shape in shapes if shape.pages == pages)
        rows = max((rows for rows in heights if 4 * most >= 3 * rows), default=heights[0])
        count = min(rows, most)
        yield PassShape(rows, pages), [lane[:count] for lane in by_lane]
        by_lane = [lane[count:] for lane in by_lane]
