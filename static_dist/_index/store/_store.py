"""The stored index: a manifest that names the file of each array. Replacing the manifest commits a write.

A local disk keeps a deleted file for the processes that have mapped it. NFS and gcsfuse do not: a process on another
host dies with SIGBUS at its next read. So the files stay for a time, however many writes follow in that time.
Small layers of changes are not mapped, so they stay only for those who have just read the manifest that names them.
"""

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
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from static_dist._base import DamagedIndexError, write_synced
from static_dist._index._format import Level, Outline
from static_dist._index._provenance import VERSION, Provenance
from static_dist._index.store import _layers
from static_dist._index.store._arrays import DTYPES, ArrayWriter, Entry, Sliceable, StoredArray
from static_dist._index.store._layers import ChangeLayer, Layers, StoredLayer

FORMAT = "static_dist index"
MANIFEST = "manifest.json"
WORK_FOLDER = ".build"
_LOCK = ".write-lock"
_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")
_CHANGES_FOLDER = "data-changes"
_LAYER_FILE = re.compile(r"[0-9a-f]{32}\.bin")
_COPY_ENTRIES = 2**21
_SPELLING = ("tokenizer_digest", "text_prefix", "level_offsets", "code_formats")  # of a `Reading`
_VERSION_1_NEXT_ROW = "change_next_row"  # an array, since that version's manifest has no provenance
_VARIABLE = "STATIC_DIST_KEEP_REPLACED_SECONDS"
_DEFAULT_SECONDS = 3600
_MARK = ".replaced"  # in a data folder; its modification time is when the manifest stopped naming that folder
_SMALL_LAYERS_KEPT = 64  # of those that were replaced last
_SMALL_LAYERS_SECONDS = 60
_held = threading.local()

Manifest = dict[str, Any]


class StoredAs(NamedTuple):
    """Tells one write of an index from any other."""

    digest: str = ""  # equal only for indexes that give equal answers, whichever files they were read from
    manifest: str = ""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest["digest"], json.dumps(manifest))


@dataclasses.dataclass(frozen=True)
class Stored:
    """An index as it lies in its folder."""

    outline: Outline
    arrays: dict[str, StoredArray]
    changes: dict[str, tuple[StoredLayer, ...]]  # by kind
    provenance: Provenance
    stored_as: StoredAs


def prepare_folder(path: str | os.PathLike[str]) -> Path:
    """Makes the folder for an index, and refuses one that holds something else."""
    _seconds_to_keep()  # refuses a bad setting before any work is done
    folder = Path(path)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; an index is stored in a folder")
    folder.mkdir(parents=True, exist_ok=True)
    names = [entry.name for entry in folder.iterdir() if not entry.name.startswith(".")]
    others = sorted(name for name in names if not _DATA_FOLDER.fullmatch(name) and name != _CHANGES_FOLDER)
    if others and not (MANIFEST in names and len(others) < len(names)):
        raise ValueError(f"{folder} holds {others[0]} and no index; choose a new or empty folder")
    return folder


@contextlib.contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keeps other writers out of an index's folder. A thread that has the lock may take it again."""
    held = vars(_held).setdefault("folders", [])
    folder = Path(path).resolve()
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
        remove_unused(self._folder)
        self.callback(remove_unused, self._folder)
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
        if isinstance(array, StoredArray) and self._holds(array.path):
            self._kept[name] = array
        else:
            self.copy(name, array)

    def _holds(self, path: Path) -> bool:
        return path.parent.parent == self._folder.resolve() and path.exists()

    def _keep_or_write(self, layer: ChangeLayer) -> dict[str, Any]:
        """Gives its record for the manifest."""
        if isinstance(layer, StoredLayer) and self._holds(layer.path):
            return layer.record
        record, content = _layers.encode(layer)
        path = self._folder / _CHANGES_FOLDER / record["file"]
        if not (path.exists() and path.read_bytes() == content):
            write_synced(self._data / path.name, content)
            path.parent.mkdir(exist_ok=True)
            (self._data / path.name).replace(path)
        return record

    def commit(
        self, outline: Outline, provenance: Provenance, changes: Mapping[str, Layers] | None = None
    ) -> None:
        arrays = {name: dataclasses.asdict(array.finish()) for name, array in self._arrays.items()}
        folders = dict.fromkeys(arrays, self._data.name)
        for name, array in self._kept.items():
            arrays[name] = dataclasses.asdict(array.entry)
            folders[name] = array.path.parent.name
        manifest: Manifest = {
            "format": FORMAT,
            "version": VERSION,
            "outline": dataclasses.asdict(outline),
            "arrays": arrays,
            "folders": folders,
            "changes": {
                kind: list(map(self._keep_or_write, layers)) for kind, layers in (changes or {}).items()
            },
            "provenance": provenance.to_json(),
            "fields": provenance.fields_to_json(),
        }
        manifest["digest"] = _digest(manifest)
        manifest["checksum"] = _checksum(manifest)
        write_synced(self._data / MANIFEST, json.dumps(manifest, indent=1).encode())
        if self._arrays:
            _sync_folder(self._data)
        if changes:
            _sync_folder(self._folder / _CHANGES_FOLDER)
        self._mark_replaced(still_used={self._data.name, *_names_in(manifest)})
        (self._data / MANIFEST).replace(self._folder / MANIFEST)
        _sync_folder(self._folder)

    def _mark_replaced(self, still_used: set[str]) -> None:
        """Comes before the manifest is replaced, so that a kill cannot leave such a folder or layer unmarked."""
        used = _names_in_use(self._folder)
        for path in _data_folders(self._folder) + _layer_files(self._folder):
            if path.name not in still_used and (used is None or path.name in used):
                (path / _MARK if path.is_dir() else path).touch()


def remove_unused(folder: Path) -> None:
    """Removes the files of writes that failed, and of indexes that were replaced long enough ago."""
    with locked(folder):
        used = _names_in_use(folder)
        if used is None:
            return
        seconds = _seconds_to_keep()
        for data in _data_folders(folder):
            mark = data / _MARK  # a folder with none is left from a write that failed
            if data.name not in used and not (mark.exists() and _age(mark.stat()) < seconds):
                shutil.rmtree(data, ignore_errors=True)  # NFS keeps files that this host has open
        layers = {path: path.stat() for path in _layer_files(folder) if path.name not in used}
        for rank, path in enumerate(sorted(layers, key=lambda path: -layers[path].st_mtime_ns)):
            age = _age(layers[path])
            is_recent = rank < _SMALL_LAYERS_KEPT and age < _SMALL_LAYERS_SECONDS
            if age >= seconds or not (is_recent or layers[path].st_size > _layers.MOST_READ_BYTES):
                path.unlink()
        with contextlib.suppress(OSError):  # unless it is empty
            (folder / _CHANGES_FOLDER).rmdir()


def _seconds_to_keep() -> int:
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_SECONDS)
    if not text.isdecimal():
        raise ValueError(f"{_VARIABLE} must be a whole number of seconds, such as 3600; got {text!r}")
    return int(text)


def _age(file: os.stat_result) -> float:
    return max(0.0, time.time() - file.st_mtime)  # a file server's clock may be ahead of ours


def _data_folders(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if _DATA_FOLDER.fullmatch(entry.name)]


def _layer_files(folder: Path) -> list[Path]:
    changes = folder / _CHANGES_FOLDER
    return (
        [entry for entry in changes.iterdir() if _LAYER_FILE.fullmatch(entry.name)]
        if changes.exists()
        else []
    )


def _names_in_use(folder: Path) -> set[str] | None:
    """None if that is unknown, for a damaged or newer index."""
    if not (folder / MANIFEST).exists():
        return set()
    try:
        return _names_in(_read_manifest(folder))
    except ValueError:
        return None


def _names_in(manifest: Manifest) -> set[str]:
    """Those of its data folders, and of its layers' files."""
    return {*manifest["folders"].values(), *(record["file"] for record in _layer_records(manifest))}


def _layer_records(manifest: Manifest) -> list[dict[str, Any]]:
    return [record for records in manifest.get("changes", {}).values() for record in records]


def read(
    path: str | os.PathLike[str], *, keep_pages: bool = True, opened: Stored | None = None, wanted: str = ""
) -> Stored:
    """Opens the index in a folder.

    Args:
      path: the folder.
      keep_pages: as in `StoredArray`.
      opened: an earlier version, whose files are not opened again.
      wanted: a manifest that has been read elsewhere. If the folder has its files, that version is opened.
    """
    folder = Path(path)
    if wanted:
        with contextlib.suppress(FileNotFoundError):
            return _open(folder.resolve(), json.loads(wanted), keep_pages, opened)
    while True:
        manifest = _read_manifest(folder)
        try:
            return _open(folder.resolve(), manifest, keep_pages, opened)
        except FileNotFoundError as error:
            if _read_manifest(folder) == manifest:  # or else a writer replaced the index meanwhile
                raise DamagedIndexError(Path(error.filename), "is missing") from None


def _open(folder: Path, manifest: Manifest, keep_pages: bool, opened: Stored | None) -> Stored:
    def layer(kind: str, record: dict[str, Any]) -> StoredLayer:
        for known in opened.changes.get(kind, ()) if opened else ():
            if known.record == record and known.path.parent.parent == folder:
                return known
        return StoredLayer(folder / _CHANGES_FOLDER, record, keep_pages=keep_pages)

    def array(name: str, entry: Entry) -> StoredArray:
        path = folder / manifest["folders"][name] / f"{name}.bin"
        if (
            opened
            and (known := opened.arrays.get(name)) is not None
            and (known.path, known.entry) == (path, entry)
        ):
            return known
        return StoredArray.open(path, entry, keep_pages=keep_pages)

    changes = {
        kind: tuple(layer(kind, record) for record in records)
        for kind, records in manifest.get("changes", {}).items()
    }
    arrays = {name: array(name, Entry(**entry)) for name, entry in manifest["arrays"].items()}
    levels = tuple(Level(**level) for level in manifest["outline"]["levels"])
    subsets = tuple(map(tuple, manifest["outline"]["subsets"]))
    outline = Outline(**manifest["outline"] | {"levels": levels, "subsets": subsets})
    if manifest["version"] == 1:
        provenance = Provenance(version=1, next_row=_pop_version_1_next_row(outline, arrays))
    else:
        provenance = Provenance.from_json(manifest["provenance"], manifest["fields"])
    return Stored(outline, arrays, changes, provenance, StoredAs.of(manifest))


def _pop_version_1_next_row(outline: Outline, arrays: dict[str, StoredArray]) -> int | None:
    if _VERSION_1_NEXT_ROW in arrays:
        return int(arrays.pop(_VERSION_1_NEXT_ROW)[:][0])
    return None if "item_lookup" in arrays else outline.origin + outline.num_items


def stored_as(path: str | os.PathLike[str]) -> StoredAs:
    """What would be loaded from a folder now. Reads only the manifest.

    The manifest is opened each time, because NFS may answer `stat` from a cache that is a minute old.
    """
    return StoredAs.of(_read_manifest(Path(path)))


def stored_checksum(folder: Path) -> str:
    """Identifies the index in a folder, with its provenance. Empty if there is no readable one."""
    try:
        return _checksum(_read_manifest(folder))
    except ValueError:
        return ""


def has_array(folder: Path, name: str) -> bool:
    """False too if there is no readable index."""
    try:
        return name in _read_manifest(folder)["arrays"]
    except ValueError:
        return False


def _read_manifest(folder: Path) -> Manifest:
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
    if not _is_intact(manifest):
        raise DamagedIndexError(path, "fails its checksum")
    for holder in (manifest, *_layer_records(manifest)):
        for name, entry in holder["arrays"].items():
            if entry["dtype"] not in DTYPES:
                raise DamagedIndexError(path, f"says that {name} holds the unknown type {entry['dtype']!r}")
    return manifest


def _is_intact(manifest: Manifest) -> bool:
    folders = manifest.get("folders")
    version = manifest.get("version")
    return (
        version in range(1, VERSION + 1)
        and manifest.get("digest") == _digest(manifest)
        and manifest.get("checksum") == (None if version == 1 else _checksum(manifest))
        and isinstance(folders, dict)
        and all(_DATA_FOLDER.fullmatch(str(folders.get(name))) for name in manifest["arrays"])
        and all(_LAYER_FILE.fullmatch(record["file"]) for record in _layer_records(manifest))
    )


def _digest(manifest: Manifest) -> str:
    """Covers all that answers depend on: the arrays, and from version 3 on which tokens the codes stand for."""
    content: Manifest = {"fields": manifest.get("fields"), "changes": manifest.get("changes"), "spelling": {}}
    if manifest["version"] >= 3:
        reading = (manifest.get("provenance") or {}).get("reading") or {}
        content["spelling"] = {key: reading[key] for key in _SPELLING if reading.get(key)}
    return _sha256(manifest | content, ("outline", "arrays", *(key for key in content if content[key])))


def _checksum(manifest: Manifest) -> str:
    return _sha256(manifest, ("version", "digest", "provenance", "fields"))


def _sha256(manifest: Manifest, keys: tuple[str, ...]) -> str:
    content = {key: manifest.get(key) for key in keys}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
