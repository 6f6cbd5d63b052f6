"""A catalog of vectors or texts, as one that has IDs. An item that has had an ID keeps it, and is not embedded."""

import dataclasses
import hashlib
import itertools
import string
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import numpy as np

from static_dist._base import MAX_VOCAB_SIZE, check_integer, progress_bar
from static_dist._catalog import Chunk, ChunkSource, Ragged, Reading, is_usable
from static_dist._ids._codebooks import LEAST_ROWS_A_CENTROID, MOST_ROWS_A_CENTROID, encode, fit_codebooks
from static_dist._ids._embedder import Embedder
from static_dist._ids._last_codes import find_keys, with_last_codes

DEFAULT_LEVELS = 3
DEFAULT_VOCAB_SIZE = 256
REFIT = "build with refit (--refit), which gives every item a new ID, so that the model must be trained again"
_LETTERS = string.ascii_lowercase  # one for each level's tokens
_TEXTS_AT_ONCE = 1024
_COMPARED_ITEMS = 1000
_TELLING_ITEMS = 100
_ITEM_BYTES = 96  # held for each item while IDs are given, beside those for each of its codes
_CODE_BYTES = 12

# Gives what a function computes, or what it did when it was last called with this name.
Remember = Callable[[str, Callable[[], np.ndarray]], np.ndarray]


class EarlierIds(Protocol):
    """An index that makes its own IDs, as this layer sees one."""

    reading: Reading
    codebooks: np.ndarray
    vocab_size: int

    def ids_of(self, item_ids: np.ndarray) -> np.ndarray:
        """int [items, length]: the ID that each item has or had, or -1s."""

    def was_given(self, ids: np.ndarray) -> np.ndarray:
        """Whether some item has or had each ID."""

    def chunks(self) -> Iterator[Chunk]:
        """All those items, with their IDs."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdReport:
    """How the last build made IDs.

    Attributes:
      new_items: the items that it gave IDs to. The others kept theirs.
      collisions: those of them that share all but their last code with an earlier item.
      moved: those that got a neighbouring prefix, because `vocab_size` items had theirs.
      errors: after each level, the mean squared distance between their vectors and what the codes stand for, as a
        share of the vectors' mean squared length.
    """

    new_items: int = 0
    collisions: int = 0
    moved: int = 0
    errors: tuple[float, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class IdOptions:
    levels: int | None = None
    vocab_size: int | None = None
    earlier: EarlierIds | None = None
    memory: int | None = None  # in bytes
    remember: Remember | None = None  # for the vectors of texts; by default, in memory
    progress: bool = False


class CatalogWithIds(ChunkSource):
    """Making one does the work. Its chunks are then those of `catalog`, with their items' IDs looked up."""

    reading: Reading

    def __init__(self, catalog: ChunkSource, options: IdOptions):
        assert catalog.reading is not None
        self._catalog = catalog
        self._options = options
        self._earlier = earlier = options.earlier
        self._embedder = Embedder(catalog.reading.embedder, earlier.reading if earlier else None)
        self._has_texts = False
        self._agrees: dict[
            object, bool
        ] = {}  # for some earlier items, whether their vectors still give their IDs
        self._embedded: dict[str, np.ndarray] = {}
        self.num_items = catalog.num_items
        self.num_rows = catalog.num_rows
        self.numbered_by_row = catalog.numbered_by_row
        self.end_token = None
        self._fields = catalog._fields
        self.vocab_size = earlier.vocab_size if earlier else options.vocab_size or DEFAULT_VOCAB_SIZE
        levels = len(earlier.codebooks) if earlier else options.levels or DEFAULT_LEVELS
        self._check_sizes(levels)
        self.codebooks = earlier.codebooks if earlier else self._fitted(levels)
        self._give_ids()
        has_embedder = self._has_texts or catalog.reading.embedder or (earlier and earlier.reading.embedder)
        embedder, digest = self._embedder.record if has_embedder else (None, None)
        self.reading = dataclasses.replace(
            catalog.reading,
            code_formats=tuple(f"<{letter}_{{}}>" for letter in _LETTERS[: levels + 1]),
            embedder=embedder,
            embedder_digest=digest,
            dimensions=self.codebooks.shape[2],
        )

    def __iter__(self) -> Iterator[Chunk]:
        for chunk, item_ids in _numbered(self._catalog.without_content()):
            if ((places := find_keys(self._items, _hashes(item_ids))) < 0).any():
                raise ValueError(
                    f"{chunk.name(int(places.argmin()))}: the file has changed while it was being read"
                )
            yield dataclasses.replace(chunk, ids=self._ids[places].astype(np.int64), content=None)

    def left_out(self) -> Iterator[Chunk]:
        for chunk in self._catalog.left_out():
            places = find_keys(self._items, _hashes(np.asarray(chunk.item_ids)))
            ids = Ragged.unchecked(self._ids[places[places >= 0]].ravel(), (places >= 0) * self._ids.shape[1])
            yield Chunk(ids, chunk.item_ids, chunk.name)

    def missing_keys(self) -> Iterator[tuple[str, Chunk]]:
        return self._catalog.missing_keys()

    def remembered(self) -> Iterator[Chunk]:
        yield from self.left_out()
        for chunk in self._earlier.chunks() if self._earlier else ():
            yield chunk.part(np.flatnonzero(find_keys(self._items, _hashes(np.asarray(chunk.item_ids))) < 0))

    def _check_sizes(self, levels: int) -> None:
        sizes = (("levels", levels, 1, len(_LETTERS) - 1), ("vocab_size", self.vocab_size, 2, MAX_VOCAB_SIZE))
        for name, size, least, most in sizes:
            given = getattr(self._options, name)
            if given is not None and check_integer(name, given, least, most) != size:
                raise ValueError(
                    f"the index's IDs were made with {name}={size}; leave {name} out, or {REFIT}"
                )
        if self._options.memory is not None:
            most = self._options.memory // (_ITEM_BYTES + _CODE_BYTES * (levels + 1))
            if self.num_rows > most:
                raise ValueError(f"this memory_limit allows IDs to be made for {most:,} rows; raise it")

    def _fitted(self, levels: int) -> np.ndarray:
        """On an even sample of the rows."""
        if self.num_items == 0:
            raise ValueError("the catalog has no rows")
        sample = chosen = None
        start = 0
        with progress_bar(self._options.progress, "gathering vectors", self.num_items) as bar:
            for chunk, _ in _pieces(self._catalog):
                vectors = self._vectors(chunk)
                if sample is None or chosen is None:
                    size = self._sample_size(vectors.shape[1])
                    chosen = np.sort(np.random.default_rng(0).choice(self.num_items, size, replace=False))
                    sample = np.zeros((size, vectors.shape[1]), np.float32)
                here = slice(*chosen.searchsorted([start, start + len(vectors)]))
                sample[here] = vectors[chosen[here] - start]
                start += len(vectors)
                bar.update(len(vectors))
        assert sample is not None
        return fit_codebooks(sample, levels, self.vocab_size, self._options.progress)

    def _sample_size(self, dimensions: int) -> int:
        size = min(self.num_items, MOST_ROWS_A_CENTROID * self.vocab_size)
        room = (
            size if self._options.memory is None else self._options.memory // (_ITEM_BYTES + 4 * dimensions)
        )
        if room < min(size, LEAST_ROWS_A_CENTROID * self.vocab_size):
            raise ValueError(
                f"this memory_limit holds too few vectors to fit {self.vocab_size:,} codes; raise it"
            )
        return min(size, room)

    def _give_ids(self) -> None:
        """Finds the ID of every item: `_items` are their hashes in ascending order, and `_ids` lie beside them."""
        levels = len(self.codebooks)
        dtype = np.min_scalar_type(self.vocab_size - 1)
        parts = [(_hashes(np.empty(0)), np.empty((0, levels + 1), dtype), np.empty(0, bool))]
        errors = np.zeros(levels)
        squares = 0.0
        with progress_bar(self._options.progress, "making IDs", self.num_rows) as bar:
            for chunk, item_ids in itertools.chain(_pieces(self._catalog), _pieces(self._catalog.left_out())):
                ids = np.full((len(item_ids), levels + 1), -1)
                if self._earlier and not self.numbered_by_row:  # or else the numbers are only the file's own
                    ids = self._earlier.ids_of(item_ids)
                content = np.asarray(chunk.content)
                usable = is_usable(content)
                is_new = (ids[:, 0] < 0) & usable
                if (
                    content.ndim == 2
                    and len(self._agrees) < _COMPARED_ITEMS
                    and (known := usable & ~is_new).any()
                ):
                    self._compare(chunk.part(np.flatnonzero(known)), ids[known])
                if is_new.any():
                    vectors = self._checked(chunk if is_new.all() else chunk.part(np.flatnonzero(is_new)))
                    ids[is_new, :-1], more = encode(vectors, self.codebooks)
                    errors += more
                    squares += float(np.einsum("nd,nd->n", vectors, vectors, dtype=float).sum())
                has_id = ids[:, 0] >= 0
                parts.append((_hashes(item_ids[has_id]), ids[has_id].astype(dtype), is_new[has_id]))
                bar.update(len(item_ids))
        hashes, ids, is_new = map(np.concatenate, zip(*parts, strict=True))
        del parts
        if (
            is_new.any()
            and len(self._agrees) >= _TELLING_ITEMS
            and np.mean(list(self._agrees.values())) < 0.5
        ):
            raise ValueError(
                "most of the index's items now have vectors that would give them another first code, so these seem to "
                "be another model's vectors, and the new items' IDs would mean nothing. Use the earlier model, "
                f"or {REFIT}"
            )
        self._items, firsts = np.unique(hashes, return_index=True)  # an item's first row decides its ID
        del hashes
        new = np.sort(firsts[is_new[firsts]])
        prefixes = ids[new, :-1]
        was_given = self._earlier.was_given if self._earlier else None
        ids[new] = with_last_codes(prefixes, self.codebooks, self.vocab_size, was_given)
        self._ids = ids[firsts]
        self.report = IdReport(
            new_items=len(new),
            collisions=int(np.count_nonzero(ids[new, -1])),
            moved=int(np.count_nonzero((ids[new, :-1] != prefixes).any(1))),
            errors=tuple(np.round(errors / (squares or 1), 6).tolist()) if len(new) else (),
        )

    def _compare(self, chunk: Chunk, ids: np.ndarray) -> None:
        """By the first centroid, since several codes may have the same. An item of a full prefix may be anywhere."""
        assert self._earlier is not None and chunk.item_ids is not None
        codes, _ = encode(self._checked(chunk), self.codebooks)
        agrees = np.isclose(
            self.codebooks[0, codes[:, 0]], self.codebooks[0].take(ids[:, 0], 0, mode="clip")
        ).all(1)
        agrees |= self._earlier.was_given(np.insert(codes, codes.shape[1], self.vocab_size - 1, axis=1))
        for item_id, verdict in zip(chunk.item_ids.tolist(), agrees.tolist(), strict=True):
            self._agrees[item_id] = verdict or self._agrees.get(item_id, False)

    def _checked(self, chunk: Chunk) -> np.ndarray:
        vectors = self._vectors(chunk)
        if vectors.shape[1] != self.codebooks.shape[2]:
            raise ValueError(
                f"{chunk.name(0)}: has a vector of {vectors.shape[1]} numbers, but the index's IDs were made from "
                f"vectors of {self.codebooks.shape[2]}; use the earlier model, or {REFIT}"
            )
        return vectors

    def _vectors(self, chunk: Chunk) -> np.ndarray:
        content = np.asarray(chunk.content)
        if content.dtype != object:
            return content
        self._has_texts = True
        name = hashlib.sha256(repr((self._embedder.record, content.tolist())).encode()).hexdigest()[:32]
        if self._options.remember:
            return self._options.remember(name, lambda: self._embedder(content))
        if name not in self._embedded:
            self._embedded[name] = self._embedder(content)
        return self._embedded[name]


def _numbered(chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Each chunk, with its item ids or else its rows' numbers."""
    start = 0
    for chunk in chunks:
        yield chunk, start + np.arange(len(chunk.ids)) if chunk.item_ids is None else chunk.item_ids
        start += len(chunk.ids)


def _pieces(chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """As `_numbered`, with no empty chunk, and with few texts in each, since those take long."""
    for chunk, item_ids in _numbered(chunks):
        size = _TEXTS_AT_ONCE if np.asarray(chunk.content).dtype == object else max(1, len(item_ids))
        for start in range(0, len(item_ids), size):
            yield chunk.part(range(start, start + size)), item_ids[start : start + size]


def _hashes(item_ids: np.ndarray) -> np.ndarray:
    """Of 128 bits, so that no two items have the same. 7 and "7" are one item."""
    texts = (str(item_id).encode() for item_id in item_ids.tolist())
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=16).digest() for text in texts), "S16")
