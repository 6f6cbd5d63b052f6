"""The stored index: a manifest that names the folder of each array. Replacing the manifest commits a write."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from static_dist._base import DamagedIndexError, write_synced
from static_dist._index._format import Level, Outline
from static_dist._index.build._assemble import Sliceable
from static_dist._index.store._arrays import ArrayWriter, Entry, StoredArray

FORMAT = "static_dist index"
VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".build"
_LOCK = ".write-lock"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_COPY_ENTRIES = 2**21
_held = threading.local()


def prepare_folder(path: str | os.PathLike[str]) -> Path:
    """Makes the folder for an index, and refuses one that holds something else."""
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; an index is stored in a folder")
    folder.mkdir(parents=True, exist_ok=True)
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    others = sorted(name for name in names if not _DATA_FOLDER.fullmatch(name))
    if others and not (MANIFEST in names and len(others) < len(names)):
        raise ValueError(f"{folder} holds {others[0]} and no index; choose a new or empty folder")
    return folder


@contextlib.contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keeps other writers out of an index's folder. A thread that has the lock may take it again."""
    held, folder = vars(_held).setdefault("folders", []), Path(path).resolve()
    with (folder / _LOCK).open("a") as lock:
        if folder not in held:
            fcntl.flock(lock, fcntl.LOCK_EX)
        held.append(folder)
        try:
            yield
        finally:
            held.remove(folder)


class Writer(contextlib.ExitStack):
    """Writes an index beside the one in a folder. Without `commit`, the old one stays."""

    def __init__(self, path: str | os.PathLike[str]):
        super().__init__()
        self._folder = prepare_folder(path)
        self._data = self._folder / f"data-{secrets.token_hex(8)}"
        self._arrays: dict[str, ArrayWriter] = {}
        self._kept: dict[str, StoredArray] = {}

    def __enter__(self) -> Self:
        self.enter_context(locked(self._folder))
        self._remove_unused()
        self.callback(self._remove_unused)
        self._data.mkdir()
        return self

    def append(self, name: str, array: np.ndarray) -> None:
        if name not in self._arrays:
            self._arrays[name] = ArrayWriter(self._data, name, array.dtype)
            self.callback(self._arrays[name].close)
        self._arrays[name].append(array)

    def copy(self, name: str, array: Sliceable) -> None:
        for start in range(0, max(1, len(array)), _COPY_ENTRIES):
            self.append(name, array[start : start + _COPY_ENTRIES])

    def keep_or_copy(self, name: str, array: Sliceable) -> None:
        """An array that is already stored in this index's folder is only named in the manifest."""
        here = isinstance(array, StoredArray) and array.folder.parent == self._folder.resolve()
        if isinstance(array, StoredArray) and here and array.folder.exists():
            self._kept[name] = array
        else:
            self.copy(name, array)

    def commit(self, outline: Outline) -> None:
        arrays = {name: dataclasses.asdict(array.finish()) for name, array in self._arrays.items()}
        folders = dict.fromkeys(arrays, self._data.name)
        for name, array in self._kept.items():
            arrays[name], folders[name] = dataclasses.asdict(array.entry), array.folder.name
        content = {"outline": dataclasses.asdict(outline), "arrays": arrays}
        header = {"format": FORMAT, "version": VERSION, "digest": _digest(content), "folders": folders}
        write_synced(self._data / MANIFEST, json.dumps(header | content, indent=1).encode())
        _sync_folder(self._data)
        (self._data / MANIFEST).replace(self._folder / MANIFEST)
        _sync_folder(self._folder)

    def _remove_unused(self) -> None:
        """Removes the arrays of replaced indexes and of writes that failed."""
        current = []
        if (self._folder / MANIFEST).exists():
            try:
                current = list(_read_manifest(self._folder)["folders"].values())
            except ValueError:  # which arrays a damaged or newer index uses is unknown: leave them all
                return
        for entry in self._folder.iterdir():
            if _DATA_FOLDER.fullmatch(entry.name) and entry.name not in current:
                shutil.rmtree(entry, ignore_errors=True)  # NFS keeps files that a reader has open


def read(path: str | os.PathLike[str]) -> tuple[Outline, dict[str, StoredArray], str]:
    """The outline, the arrays, and a digest that is equal for equal indexes."""
    folder = Path(path)
    while True:
        manifest = _read_manifest(folder)
        entries, homes = manifest["arrays"].items(), manifest["folders"]
        try:
            arrays = {
                name: StoredArray(folder.resolve() / homes[name], name, Entry(**e)) for name, e in entries
            }
        except FileNotFoundError as error:
            if _read_manifest(folder) == manifest:
                raise DamagedIndexError(Path(error.filename), "is missing") from None
            continue  # a writer replaced the index meanwhile
        levels = tuple(Level(**level) for level in manifest["outline"]["levels"])
        subsets = tuple(map(tuple, manifest["outline"]["subsets"]))
        return (
            Outline(**manifest["outline"] | {"levels": levels, "subsets": subsets}),
            arrays,
            manifest["digest"],
        )


def stored_digest(folder: Path) -> str:
    """Empty if there is no readable index."""
    try:
        return _read_manifest(folder)["digest"]
    except ValueError:
        return ""


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise ValueError(f"there is no index at {folder}: {MANIFEST} is not there")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError:
        raise DamagedIndexError(path, "is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"there is no index at {folder}: {MANIFEST} is not a static_dist manifest")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the index at {folder} has format version {version}, newer than this release's {VERSION}; "
            "upgrade static-dist"
        )
    content = {key: manifest.get(key) for key in ("outline", "arrays")}
    homes = manifest["folders"] if isinstance(manifest.get("folders"), dict) else {}
    intact = version == VERSION and manifest.get("digest") == _digest(content)
    if not intact or not all(_DATA_FOLDER.fullmatch(str(homes.get(name))) for name in manifest["arrays"]):
        raise DamagedIndexError(path, "fails its checksum")
    return manifest


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
