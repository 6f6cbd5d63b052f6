"""Finds catalog files, unpacks them, and tells their formats apart."""

import bz2
import contextlib
import glob
import gzip
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from static_dist._catalog._options import table_library

_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: table_library("pyarrow").input_stream(path, "zstd"),
}
_SUFFIXES = {
    ".npy": "npy",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_OPENINGS = {b"\x93NUMPY": "npy", b"PAR1": "parquet", b"{": "json"}


def find_files(patterns: Any) -> list[Path]:
    """Each pattern's files, sorted by name. Rows are numbered through them in this order."""
    files: list[Path] = []
    for pattern in map(str, [patterns] if isinstance(patterns, str | os.PathLike) else patterns):
        if Path(pattern).is_dir():
            raise ValueError(
                f"{pattern} is a folder; name its files with a glob, such as '{pattern}/*.parquet'"
            )
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))
        if not found:
            raise ValueError(f"no catalog file matches {pattern}")
        files += map(Path, found)
    if not files:
        raise ValueError("no catalog file was given")
    for path in files:
        if not path.is_file():
            raise ValueError(f"{path} must be a regular file, since a catalog is read twice")
    return files


@contextlib.contextmanager
def opened(path: Path, as_text: bool = False) -> Iterator[tuple[Path, str]]:
    """The file, unpacked and under a name that DuckDB cannot take for a glob or a URL; and its format.

    With `as_text`, a file that is not named or marked as a table is taken for "lines".
    """
    with tempfile.TemporaryDirectory() as folder:
        plain, suffix = Path(folder, "catalog"), path.suffix.lower()
        if suffix in _UNPACKERS:
            try:
                with _UNPACKERS[suffix](path) as packed, plain.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                raise ValueError(f"{path}: cannot be unpacked into {folder}: {error}") from None
            suffix = Path(path.stem).suffix.lower()
        else:
            plain.symlink_to(path.resolve())
        with plain.open("rb") as file:
            head = file.read(256).lstrip(b"\xef\xbb\xbf \t\r\n")
        by_content = next((kind for opening, kind in _OPENINGS.items() if head.startswith(opening)), "csv")
        by_content = "lines" if as_text and by_content in ("csv", "json") else by_content
        yield plain, _SUFFIXES.get(suffix, by_content)
