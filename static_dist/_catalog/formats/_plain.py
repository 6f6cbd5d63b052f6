"""The formats that need no table library: `.npy` arrays, and JSON of the form {"item": ID} or [ID, ...]."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import as_table, unique_keys
from static_dist._catalog._chunks import Chunk
from static_dist._catalog._options import Options
from static_dist._catalog.formats import _id_text, _text

_CHUNK_BYTES = 2**25


def map_npy(plain: Path, path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(plain, "r")
    except ValueError as error:
        raise ValueError(f"{path}: cannot be read as a .npy array: {error}") from None


def read_npy(plain: Path, path: Path) -> Iterator[Chunk]:
    def mapped() -> Chunk:
        array = map_npy(plain, path)
        try:
            return Chunk(as_table(array), None, lambda row: f"{path}, row {row}")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    table = mapped().ids
    size = max(1, _CHUNK_BYTES // max(1, table[:1].nbytes))
    for start in range(0, len(table), size):
        yield mapped().part(
            range(start, start + size)
        )  # mapped anew, so that pages already read leave memory


def load_json(plain: Path, path: Path) -> tuple[str, Any]:
    """The file's real format, and its value unless it is a table: an array of records, or one value a line."""
    try:
        value = json.loads(plain.read_bytes(), object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data":
            return "jsonl", None
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(value, list | dict):
        raise ValueError(f'{path}: expected {{"item": [codes], ...}}, got {value!r:.60}')
    return "json", None if isinstance(value, list) and value and isinstance(value[0], dict) else value


def json_chunk(catalog: Any, path: Path, options: Options) -> Chunk:
    items = list(catalog) if isinstance(catalog, dict) else None

    def name(row: int) -> str:
        return f"{path}, row {row}" if items is None else f"{path}, item {items[row]!r:.60}"

    rows = catalog if items is None else list(catalog.values())
    if options.tokenizer:
        return Chunk(_text.tokenize(rows, name, options), np.array(items or rows, object), name)
    for number, row in enumerate(rows):
        if isinstance(row, list) and row and all(isinstance(token, str) for token in row):
            row = ",".join(row)
        if isinstance(row, str):
            rows[number] = _id_text.parse(row)
            if not rows[number]:
                raise ValueError(f"{name(number)}: {_id_text.refusal(row)}")
    return Chunk.of(rows, items, name=name, end_token=options.end_token)
