"""Finds catalog files, unpacks them, and tells their formats apart."""

import bz2
import contextlib
import dataclasses
import glob
import gzip
import lzma
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

from static_dist._base import optional

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Format = Literal["npy", "parquet", "csv", "json", "jsonl", "text"]  # "text" is any file of another name
T = TypeVar("T")

_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: optional("pyarrow", "tables").input_stream(path, "zstd"),
}
_SUFFIXES: dict[str, Format] = {
    ".npy": "npy",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_OPENINGS: dict[bytes, Format] = {b"\x93NUMPY": "npy", b"PAR1": "parquet"}
_SAVE_AS = "save the catalog as Parquet, CSV, JSON or .npy"
_PICKLE = f"is a pickle, and pickles are not read, because loading one can run any code; {_SAVE_AS}"
_REFUSED_OPENINGS = {
    rb"\x80[\x02-\x05]": _PICKLE,
    rb"PK\x03\x04": f"is a zip archive, as .npz, .pt and .xlsx files are, and those are not read; {_SAVE_AS}",
    rb"\xff\xfe|\xfe\xff": "is not UTF-8 text, but seems to be UTF-16; save it as UTF-8",
}


@dataclasses.dataclass(frozen=True)
class CatalogFile:
    """A user's file. It is read at least twice, so it keeps what took a whole pass to find out."""

    path: Path
    _findings: dict[Hashable, Any] = dataclasses.field(default_factory=dict, compare=False)

    def remember(self, question: Hashable, find: Callable[[], T]) -> T:
        status = self.path.stat()
        key = (question, status.st_mtime_ns, status.st_size)
        if key not in self._findings:
            self._findings[key] = find()
        return self._findings[key]

    def row_name(self, row: int) -> str:
        return f"{self.path}, row {row}"

    def open_bytes(self) -> IO[bytes]:
        """Unpacks as it is read."""
        unpacker = _UNPACKERS.get(self.path.suffix.lower())
        return unpacker(self.path) if unpacker else self.path.open("rb")

    @contextlib.contextmanager
    def opened(self) -> Iterator["OpenFile"]:
        with tempfile.TemporaryDirectory() as folder:
            plain = Path(folder, "catalog")
            suffix = self.path.suffix.lower()
            if suffix in _UNPACKERS:
                try:
                    with self.open_bytes() as packed, plain.open("wb") as unpacked:
                        shutil.copyfileobj(packed, unpacked)
                except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                    raise ValueError(f"{self.path}: cannot be unpacked into {folder}: {error}") from None
                suffix = Path(self.path.stem).suffix.lower()
            else:
                plain.symlink_to(self.path.resolve())
            with plain.open("rb") as file:
                head = file.read(4096).lstrip(b"\xef\xbb\xbf \t\r\n")
            yield OpenFile(self, plain=plain, head=head, format=_format(self.path, suffix, head))


@dataclasses.dataclass(frozen=True)
class OpenFile:
    """A file while it is being read. Nothing that outlives the reading, such as a `RowName`, may use `plain`."""

    original: CatalogFile
    plain: Path  # unpacked, in a temporary folder, under a name that DuckDB cannot take for a glob or a URL
    head: bytes  # from the first byte that is not blank
    format: Format

    @property
    def path(self) -> Path:
        return self.original.path

    @property
    def copy(self) -> Path:
        """Where a reader may write the file out again in a form that DuckDB takes."""
        return self.plain.with_name("copy")


def find_files(patterns: Paths) -> list[CatalogFile]:
    """Each pattern's files, sorted by name. Rows are numbered through them in this order."""
    paths: list[Path] = []
    for pattern in map(str, [patterns] if isinstance(patterns, str | os.PathLike) else patterns):
        if Path(pattern).is_dir():
            raise ValueError(
                f"{pattern} is a folder; name its files with a glob, such as '{pattern}/*.parquet'"
            )
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not found:
            raise ValueError(f"no catalog file matches {pattern}")
        paths += map(Path, found)
    if not paths:
        raise ValueError("no catalog file was given")
    for path in paths:
        if not path.is_file():
            raise ValueError(f"{path} must be a regular file, since a catalog is read twice")
    return [CatalogFile(path) for path in paths]


def _format(path: Path, suffix: str, head: bytes) -> Format:
    if suffix in (".pkl", ".pickle"):
        raise ValueError(f"{path}: {_PICKLE}")
    for opening, cause in _REFUSED_OPENINGS.items():
        if re.match(opening, head):
            raise ValueError(f"{path}: {cause}")
    marked = [kind for opening, kind in _OPENINGS.items() if head.startswith(opening)]
    return _SUFFIXES.get(suffix, marked[0] if marked else "text")
