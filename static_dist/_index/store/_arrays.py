"""One array in a file, with a checksum for each block, so that a reader verifies only what it reads."""

import dataclasses
import hashlib
import os
import zlib
from pathlib import Path
from typing import Literal

import numpy as np

from static_dist._base import DamagedIndexError, write_synced

BLOCK_BYTES = 2**16
_DTYPES = ("|u1", "<u2", "<u4", "<u8", "<i8")


@dataclasses.dataclass(frozen=True)
class Entry:
    """What the manifest says of an array."""

    dtype: str
    count: int
    checksums: str  # SHA-256 of the file of block checksums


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
            part, data = data[: BLOCK_BYTES - used], data[BLOCK_BYTES - used :]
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
    """A memory-mapped array that offers slices and `take`."""

    def __init__(self, folder: Path, name: str, entry: Entry):
        self.folder, self.entry, self._path = folder, entry, folder / f"{name}.bin"
        if entry.dtype not in _DTYPES:
            raise DamagedIndexError(self._path, f"is said to hold the unknown type {entry.dtype!r}")
        self.dtype = np.dtype(entry.dtype)
        size, expected = self._path.stat().st_size, entry.count * self.dtype.itemsize
        if size != expected:
            raise DamagedIndexError(self._path, f"has {size:,} bytes, not {expected:,}")
        checksums = (folder / f"{name}.crc").read_bytes()
        if hashlib.sha256(checksums).hexdigest() != entry.checksums:
            raise DamagedIndexError(folder / f"{name}.crc", "does not match the manifest")
        self._checksums = np.frombuffer(checksums, "<u4")
        self._verified = np.zeros(len(self._checksums), bool)
        self._per_block = BLOCK_BYTES // self.dtype.itemsize
        self._data = np.asarray(np.memmap(self._path, self.dtype, "r")) if size else np.empty(0, self.dtype)

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start < stop:
            self._verify(np.arange(start // self._per_block, (stop - 1) // self._per_block + 1))
        return self._data[span]

    def take(self, places: np.ndarray) -> np.ndarray:
        self._verify(places.ravel() // self._per_block)
        return self._data[places]

    def _verify(self, blocks: np.ndarray) -> None:
        for block in np.unique(blocks[~self._verified[blocks]]).tolist():
            data = self._data[block * self._per_block : (block + 1) * self._per_block]
            if zlib.crc32(data.data) != self._checksums[block]:
                raise DamagedIndexError(self._path, f"fails its checksum at byte {block * BLOCK_BYTES:,}")
            self._verified[block] = True


Array = np.ndarray | StoredArray


def search(
    array: Array, values: np.ndarray, start: int, stop: int, side: Literal["left", "right"]
) -> np.ndarray:
    """`searchsorted` in a stretch of `array`. Only the entries beside an answer are verified: they prove it."""
    data = array._data if isinstance(array, StoredArray) else array
    places = start + data[start:stop].searchsorted(values.astype(array.dtype), side)
    if isinstance(array, StoredArray):
        array.take(np.clip(np.concatenate([places - 1, places]), start, stop - 1))
    return places
