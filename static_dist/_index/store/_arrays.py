"""One array in a file, with a checksum for each block, so that a reader verifies only what it reads."""

import dataclasses
import hashlib
import mmap
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from static_dist._base import DamagedIndexError, spans, write_synced

BLOCK_BYTES = 2**16
_WINDOW_BYTES = 2**24  # of a file, resident at once where memory is limited
DTYPES = ("|u1", "<u2", "<u4", "<u8", "<i4", "<i8", "<f4", "<f8")


class Sliceable(Protocol):
    """An array, in memory or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the manifest says of an array."""

    dtype: str
    count: int
    checksums: str  # SHA-256 of the file of block checksums

    @property
    def size(self) -> int:
        """In bytes."""
        return self.count * np.dtype(self.dtype).itemsize


class ArrayWriter:
    """Appends to `<name>.bin`, and ends by writing `<name>.crc`."""

    def __init__(self, folder: Path, name: str, dtype: np.dtype):
        self._file = (folder / f"{name}.bin").open("wb")
        self._checksum_path = folder / f"{name}.crc"
        self._dtype = dtype
        self._size = 0
        self._checksums: list[int] = []

    def append(self, array: np.ndarray) -> None:
        data = np.ascontiguousarray(array, self._dtype).view(np.uint8).data
        self._file.write(data)
        while len(data):
            used = self._size % BLOCK_BYTES
            part = data[: BLOCK_BYTES - used]
            data = data[len(part) :]
            self._checksums.append(zlib.crc32(part, self._checksums.pop() if used else 0))
            self._size += len(part)

    def finish(self) -> Entry:
        checksums = np.array(self._checksums, "<u4").tobytes()
        self._file.flush()
        os.fsync(self._file.fileno())
        write_synced(self._checksum_path, checksums)
        return Entry(
            self._dtype.str, self._size // self._dtype.itemsize, hashlib.sha256(checksums).hexdigest()
        )

    def close(self) -> None:
        self._file.close()


class StoredArray:
    """An array in a file's `content`, from the byte `start` on, that offers slices and `take`.

    Pages that have been read count as the process's memory. With `keep_pages=False`, scattered reads go through
    the file one window at a time, and hand each window's pages back to the system on leaving it.
    """

    def __init__(
        self,
        path: Path,
        entry: Entry,
        content: bytes | mmap.mmap,
        checksums: bytes,
        *,
        start: int = 0,
        keep_pages: bool,
    ):
        self.path = path
        self.entry = entry
        self.dtype = np.dtype(entry.dtype)
        self._start = start
        self._keep_pages = keep_pages
        self._resident_window = 0
        if hashlib.sha256(checksums).hexdigest() != entry.checksums:
            raise DamagedIndexError(path, "has checksums that do not match the manifest")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._verified = np.zeros(len(self._checksums), bool)
        self._per_block = BLOCK_BYTES // self.dtype.itemsize
        self._mapping = content if isinstance(content, mmap.mmap) else None
        self._data = np.frombuffer(content, self.dtype, entry.count, start)

    @classmethod
    def open(cls, path: Path, entry: Entry, *, keep_pages: bool) -> "StoredArray":
        """Maps what an `ArrayWriter` wrote."""
        check_size(path, entry.size)
        checksums = path.with_suffix(".crc").read_bytes()
        if hashlib.sha256(checksums).hexdigest() != entry.checksums:
            raise DamagedIndexError(path.with_suffix(".crc"), "does not match the manifest")
        return cls(path, entry, mapped(path), checksums, keep_pages=keep_pages)

    def __getstate__(self) -> dict[str, object]:
        """A pickled or copied array holds its entries in memory."""
        return vars(self) | {"_mapping": None}

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start < stop:
            blocks = np.arange(start // self._per_block, (stop - 1) // self._per_block + 1)
            for window in self._windows(blocks * self._per_block):
                self._verify(blocks[window])
        return self._data[span]

    def take(self, places: np.ndarray) -> np.ndarray:
        flat = places.ravel()
        entries = np.empty(len(flat), self.dtype)
        for window in self._windows(flat):
            self._verify(flat[window] // self._per_block)
            entries[window] = self._data[flat[window]]
        return entries.reshape(places.shape)

    def take_texts(self, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
        texts = np.empty(len(begins), object)
        for window in self._windows(begins):
            self._verify(spans(begins[window] // self._per_block, -(-ends[window] // self._per_block)))
            texts[window] = take_texts(self._data, begins[window], ends[window])
        return texts

    def release_pages(self) -> None:
        """Frees resident memory. Slices stay valid, since pages are read again on demand."""
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _windows(self, places: np.ndarray) -> Iterator[slice | np.ndarray]:
        """Selections of `places` to read in turn."""
        if self._keep_pages or len(places) == 0:
            yield slice(None)
            return
        windows = places // (_WINDOW_BYTES // self.dtype.itemsize)
        selections: Sequence[slice | np.ndarray] = [slice(None)]
        if windows.min() < (last := windows.max()):
            order = np.argsort(windows.astype(np.min_scalar_type(last)), kind="stable")
            selections = np.split(order, np.flatnonzero(np.diff(windows[order])) + 1)
        for selection in selections:
            if (window := int(windows[selection][0])) != self._resident_window:
                self.release_pages()
                self._resident_window = window
            yield selection

    def _verify(self, blocks: np.ndarray) -> None:
        for block in np.unique(blocks[~self._verified[blocks]]).tolist():
            data = self._data[block * self._per_block : (block + 1) * self._per_block]
            if zlib.crc32(data.data) != self._checksums[block]:
                raise DamagedIndexError(
                    self.path, f"fails its checksum at byte {self._start + block * BLOCK_BYTES:,}"
                )
            self._verified[block] = True


Array = np.ndarray | StoredArray


def checksums_of(array: Array) -> str:
    """`Entry.checksums`, which an array in memory would have if it were stored."""
    if isinstance(array, StoredArray):
        return array.entry.checksums
    return hashlib.sha256(block_checksums(array)).hexdigest()


def block_checksums(array: np.ndarray) -> bytes:
    data = np.ascontiguousarray(array).view(np.uint8).data
    checksums = [zlib.crc32(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]
    return np.array(checksums, "<u4").tobytes()


def check_size(path: Path, expected: int) -> None:
    if (size := path.stat().st_size) != expected:
        raise DamagedIndexError(path, f"has {size:,} bytes, not {expected:,}")


def mapped(path: Path) -> bytes | mmap.mmap:
    with path.open("rb") as file:  # an empty file cannot be mapped
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


def take_texts(array: Array, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The strings in these ranges of an array of UTF-8 bytes."""
    if isinstance(array, StoredArray):
        return array.take_texts(begins, ends)
    data = array.data
    bounds = zip(begins.tolist(), ends.tolist(), strict=True)
    return np.fromiter((str(data[begin:end], "utf-8") for begin, end in bounds), object, len(begins))


def search(
    array: Array, values: np.ndarray, start: int, stop: int, side: Literal["left", "right"]
) -> np.ndarray:
    """`searchsorted` in a stretch of `array`. Only the entries beside an answer are verified: they prove it."""
    data = array._data if isinstance(array, StoredArray) else array
    places = start + data[start:stop].searchsorted(values.astype(array.dtype), side)
    if isinstance(array, StoredArray):
        array.take(np.clip(np.concatenate([places - 1, places]), start, stop - 1))
    return places
