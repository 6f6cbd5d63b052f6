"""Reads catalog files: `.npy` arrays, and JSON of the form {"item": [codes]}."""

import glob
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from static_dist import _checks
from static_dist._chunks import Chunk, as_chunks

_CHUNK_BYTES = 2**25


def find_files(patterns: Sequence[str]) -> list[Path]:
    """Each pattern's files, sorted by name. Rows are numbered through them in this order."""
    files: list[Path] = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))
        if not found:
            raise ValueError(f"no catalog file matches {pattern}")
        files += map(Path, found)
    return files


def read_catalog(files: Sequence[Path]) -> Iterator[Chunk]:
    for path in files:
        yield from _read_npy(path) if path.suffix.lower() == ".npy" else [_read_json(path)]


def survey(files: Sequence[Path], vocab_size: int | None) -> tuple[int, int]:
    """The number of rows, and the vocabulary. Tokens are read only if that has to be found."""
    rows, largest = 0, 1
    for chunk in as_chunks(read_catalog(files)):
        rows += len(chunk.ids)
        if vocab_size is None:
            largest = max(largest, _checks.check_tokens(chunk.ids, None, chunk.name))
    if rows == 0:
        raise ValueError(f"{files[0]}: the catalog has no rows")
    return rows, largest if vocab_size is None else vocab_size


def _read_npy(path: Path) -> Iterator[Chunk]:
    def mapped() -> Chunk:
        try:
            table = _checks.as_table(np.lib.format.open_memmap(path, "r"))
        except ValueError as error:
            raise ValueError(f"{path}: cannot be read as a .npy array of IDs: {error}") from None
        return Chunk(table, None, lambda row: f"{path}, row {row}")

    table = mapped().ids
    size = max(1, _CHUNK_BYTES // max(1, table[:1].nbytes))
    for start in range(0, len(table), size):
        yield mapped().part(start, start + size)  # mapped anew, so that pages already read leave memory


def _read_json(path: Path) -> Chunk:
    try:
        catalog = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(
            f"{path}: a catalog is a .npy file or JSON, and this is not valid JSON: {error}"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if isinstance(catalog, list):
        return Chunk.of(catalog, None, lambda row: f"{path}, row {row}")
    if not isinstance(catalog, dict):
        raise ValueError(f'{path}: expected {{"item": [codes], ...}}, got {catalog!r:.60}')
    items = list(catalog)
    return Chunk.of(list(catalog.values()), items, lambda row: f"{path}, item {items[row]!r:.60}")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `object_pairs_hook`: `json` would keep the last of two equal keys in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} is there twice")
        found[key] = value
    return found
