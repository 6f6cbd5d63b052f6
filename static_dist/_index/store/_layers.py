"""Pending changes of one kind, as a stack of layers. An update adds a layer, and leaves the large ones as they are.

A layer is a few arrays, and a later layer overrides an earlier one. Each is over twice as large as the next, so there
are few of them, and an entry is rewritten only when about as much again has changed.

A stored layer is one file, named after its SHA-256: for each array in the order of their names, its entries and then
its block checksums, each padded to 8 bytes.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._index.store._arrays import (
    BLOCK_BYTES,
    Array,
    Entry,
    StoredArray,
    block_checksums,
    check_size,
    mapped,
)

MOST_READ_BYTES = (
    2**23
)  # a larger file is mapped; a smaller one is read whole, so no reader needs it afterwards
_SMALL_BYTES = 2**12  # a layer that fits one block of a disk costs no more to rewrite than a new one to write
_ALIGNMENT = 8


class ChangeLayer(dict[str, Array]):
    """Arrays that never change. `keys`, if it has that one, ascends and says what each entry overrides."""

    @functools.cached_property
    def digest(self) -> str:
        """The same for equal arrays, whether they are stored or in memory."""
        return encode(self)[0]["file"].removesuffix(".bin")

    @functools.cached_property
    def keys_copy(self) -> np.ndarray:
        """It needs neither the layer nor its file."""
        return self["keys"][:].copy()


Layers = tuple[ChangeLayer, ...]  # the oldest first


def pushed(
    layers: Layers, layer: ChangeLayer, merged: Callable[[ChangeLayer, ChangeLayer], ChangeLayer]
) -> Layers:
    """`merged` joins an older layer and a newer one."""
    while layers and _bytes_of(layers[-1]) <= max(_SMALL_BYTES, 2 * _bytes_of(layer)):
        layer = merged(layers[-1], layer)
        layers = layers[:-1]
    return (*layers, layer)


def unshared(some: Layers, others: Layers) -> Layers:
    """The layers that only one of the two has. Whatever differs between them is in these."""
    shared = set(map(id, some)) & set(map(id, others))
    return tuple(layer for layer in some + others if id(layer) not in shared)


def keys_in(layers: Layers) -> np.ndarray:
    """Ascending, and each once."""
    keys = np.sort(
        np.concatenate([np.empty(0, np.int64), *(layer["keys"][:] for layer in layers)]), kind="stable"
    )
    return keys[np.diff(keys, prepend=-1) != 0]


def find_keys(own: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For those of `wanted` that are among a layer's `own` keys: their places in `wanted`, and in the layer."""
    rows = np.minimum(own.searchsorted(wanted), len(own) - 1)
    places = np.flatnonzero(own[rows] == wanted)
    return places, rows[places]


def _bytes_of(layer: ChangeLayer) -> int:
    return sum(len(array) * array.dtype.itemsize for array in layer.values())


class StoredLayer(ChangeLayer):
    """`record` is what the manifest says of it. `keep_pages=False` maps a file of any size."""

    def __init__(self, folder: Path, record: dict[str, Any], *, keep_pages: bool):
        self.path = folder / record["file"]
        self.record = record
        self.digest = self.path.stem
        entries = {name: Entry(**entry) for name, entry in sorted(record["arrays"].items())}
        check_size(
            self.path,
            size := sum(_padded(each.size) + _padded(_checksums_size(each)) for each in entries.values()),
        )
        content = self.path.read_bytes() if keep_pages and size <= MOST_READ_BYTES else mapped(self.path)
        start = 0
        for name, entry in entries.items():
            middle = start + _padded(entry.size)
            checksums = content[middle : middle + _checksums_size(entry)]
            self[name] = StoredArray(self.path, entry, content, checksums, start=start, keep_pages=keep_pages)
            start = middle + _padded(len(checksums))


def encode(layer: ChangeLayer) -> tuple[dict[str, Any], bytes]:
    """The record for the manifest, and the file."""
    entries = {}
    parts = []
    for name in sorted(layer):
        array = np.ascontiguousarray(layer[name][:])
        checksums = block_checksums(array)
        entries[name] = dataclasses.asdict(
            Entry(array.dtype.str, len(array), hashlib.sha256(checksums).hexdigest())
        )
        parts += [part.ljust(_padded(len(part)), b"\0") for part in (array.tobytes(), checksums)]
    content = b"".join(parts)
    return {"file": f"{hashlib.sha256(content).hexdigest()[:32]}.bin", "arrays": entries}, content


def _checksums_size(entry: Entry) -> int:
    return 4 * -(-entry.size // BLOCK_BYTES)


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT
