"""The stored index: a manifest that names one folder of arrays. Replacing the manifest commits a write."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any, Self

import numpy as np

from static_dist._arrays import ArrayWriter, DamagedIndexError, Entry, StoredArray, write_synced
from static_dist._assemble import Sliceable
from static_dist._format import Level, Outline

FORMAT = "static_dist index"
VERSION = 1
MANIFEST = "manifest.json"
WORK_FOLDER = ".build"
_LOCK = ".write-lock"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_COPY_ENTRIES = 2**21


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


class Writer(contextlib.ExitStack):
    """Writes an index beside the one in a folder. Without `commit`, the old one stays."""

    def __init__(self, path: str | os.PathLike[str]):
        super().__init__()
        self._folder = prepare_folder(path)
        self._data = self._folder / f"data-{secrets.token_hex(8)}"
        self._arrays: dict[str, ArrayWriter] = {}

    def __enter__(self) -> Self:
        fcntl.flock(self.enter_context((self._folder / _LOCK).open("a")), fcntl.LOCK_EX)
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

    def commit(self, outline: Outline) -> None:
        arrays = {name: dataclasses.asdict(array.finish()) for name, array in self._arrays.items()}
        content = {"outline": dataclasses.asdict(outline), "arrays": arrays}
        header = {"format": FORMAT, "version": VERSION, "data": self._data.name, "digest": _digest(content)}
        write_synced(self._data / MANIFEST, json.dumps(header | content, indent=1).encode())
        _sync_folder(self._data)
        (self._data / MANIFEST).replace(self._folder / MANIFEST)
        _sync_folder(self._folder)

    def _remove_unused(self) -> None:
        """Removes the arrays of replaced indexes and of writes that failed."""
        current = None
        if (self._folder / MANIFEST).exists():
            try:
                current = _read_manifest(self._folder)["data"]
            except ValueError:  # which arrays a damaged or newer index uses is unknown: leave them all
                return
        for entry in self._folder.iterdir():
            if _DATA_FOLDER.fullmatch(entry.name) and entry.name != current:
                shutil.rmtree(entry, ignore_errors=True)  # NFS keeps files that a reader has open


def read(path: str | os.PathLike[str]) -> tuple[Outline, dict[str, StoredArray], str]:
    """The outline, the arrays, and a digest that is equal for equal indexes."""
    folder = Path(path)
    while True:
        manifest = _read_manifest(folder)
        entries = manifest["arrays"].items()
        try:
            arrays = {name: StoredArray(folder / manifest["data"], name, Entry(**e)) for name, e in entries}
        except FileNotFoundError as error:
            if _read_manifest(folder) == manifest:
                raise DamagedIndexError(Path(error.filename), "is missing") from None
            continue  # a writer replaced the index meanwhile
        levels = tuple(Level(**level) for level in manifest["outline"]["levels"])
        return Outline(**manifest["outline"] | {"levels": levels}), arrays, manifest["digest"]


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
    named = _DATA_FOLDER.fullmatch(str(manifest.get("data")))
    if version != VERSION or not named or manifest.get("digest") != _digest(content):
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
