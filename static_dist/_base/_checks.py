"""Limits, and checks on what users pass in, with errors that name the row and the cause."""

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

MAX_VOCAB_SIZE = 2**21
MAX_LENGTH = 1024
MAX_SUBSETS = 31
RowName = Callable[[int], str]
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class DamagedIndexError(ValueError):
    """A file of a stored index is missing, cut short or changed.

    Blocks are verified when they are first read, so any call that reads an index can raise this.

    Args:
      path: the damaged file.
      cause: what is wrong with it.
    """

    def __init__(self, path: Path, cause: str):
        super().__init__(path, cause)  # pickle makes the error again from these
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"the index is damaged: {self.path} {self.cause}; copy it again or rebuild it"


def row_number(row: int) -> str:
    return f"row {row}"


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if not is_integer(value) or value < low or (high is not None and value > high):
        span = f"of at least {low}" if high is None else f"from {low} to {high:,}"
        raise ValueError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def check_vocab_size(vocab_size: object) -> int:
    return check_integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)


def check_end_token(end_token: object) -> int | None:
    return None if end_token is None else check_integer("end_token", end_token, 0, MAX_VOCAB_SIZE - 1)


def check_subset_names(subsets: object) -> list[str]:
    """Sorted, so that their order makes no difference to the index."""
    if not isinstance(subsets, Mapping):
        raise ValueError(f"subsets must be a mapping from names, not {type(subsets).__name__}")
    if len(subsets) > MAX_SUBSETS:
        raise ValueError(f"an index has at most {MAX_SUBSETS} subsets, not {len(subsets):,}")
    for name in subsets:
        if not isinstance(name, str) or not name:
            raise ValueError(f"a subset's name must be a string that is not empty, not {name!r:.60}")
    return sorted(subsets)


def as_table(ids: object, name: RowName = row_number) -> np.ndarray:
    """`ids` as a numeric [items, length] array, without reading or copying one that already is."""
    if not hasattr(ids, "__array__") or np.asarray(ids).dtype == object:
        ids = _stack_rows(check_rows(ids, name), name)
    table = np.asarray(ids)
    if table.ndim != 2:
        raise ValueError(f"IDs must have the shape [items, length], not {list(table.shape)}")
    if table.dtype.kind not in "iuf":
        raise ValueError(f"tokens must be integers, not {table.dtype}")
    if len(table) and not 1 <= table.shape[1] <= MAX_LENGTH:
        raise ValueError(f"{name(0)}: an ID must have 1 to {MAX_LENGTH:,} tokens, not {table.shape[1]:,}")
    return table


def _stack_rows(rows: Sequence[Any], name: RowName) -> np.ndarray:
    for number, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"{name(number)}: has {len(row)} tokens, but {name(0)} has {len(rows[0])}; "
                "IDs of varying length need an end_token"
            )
    return np.asarray(rows) if rows else np.empty((0, 0), np.int64)


def check_rows(ids: object, name: RowName) -> Sequence[Any]:
    """`ids` as a list of rows of numbers."""
    rows = np.asarray(ids).tolist() if hasattr(ids, "__array__") else ids
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        raise ValueError(f"IDs must be an array or a list of rows, not {type(rows).__name__}")
    for number, row in enumerate(rows):
        if not isinstance(row, list | tuple) and np.ndim(row) != 1:
            raise ValueError(f"{name(number)}: expected a list of tokens, got {row!r:.60}")
        for token in row if isinstance(row, list | tuple) else np.asarray(row).tolist():
            if type(token) is not int and not (is_integer(token) or isinstance(token, float | np.floating)):
                raise ValueError(f"{name(number)}: token {token!r:.60} is not an integer")
            if abs(token) >= 2**63:
                raise ValueError(f"{name(number)}: token {token!s:.60} is too large")
    return rows


def check_tokens(table: np.ndarray, vocab_size: int | None, name: RowName = row_number) -> int:
    """Refuses tokens that are not codes, and returns the vocabulary: as given, or the least that fits."""

    def refuse(bad: np.ndarray, cause: str) -> ValueError:
        row, column = np.unravel_index(np.argmax(bad), bad.shape)
        return ValueError(f"{name(int(row))}: token {table[row, column]} {cause}")

    if len(table) == 0:
        raise ValueError("the catalog has no rows")
    if table.dtype.kind == "f" and (fractional := table != np.floor(table)).any():
        raise refuse(fractional, "is not an integer")
    if table.dtype.kind != "u" and table.min() < 0:
        raise refuse(table < 0, "is negative")
    largest = table.max().item()
    if vocab_size is None:
        if largest >= MAX_VOCAB_SIZE:
            raise refuse(table >= MAX_VOCAB_SIZE, f"is past the largest vocabulary, {MAX_VOCAB_SIZE:,}")
        return int(largest) + 1
    if largest >= vocab_size:
        raise refuse(table >= vocab_size, f"is outside vocab_size={vocab_size}")
    return vocab_size


def as_item_ids(item_ids: object, count: int, name: RowName = row_number) -> np.ndarray:
    """`item_ids` as 64-bit integers, or as an object array of strings."""
    values = np.asarray(item_ids) if hasattr(item_ids, "__array__") else np.array(item_ids, dtype=object)
    if values.shape != (count,):
        raise ValueError(f"item_ids must have one entry for each of {count:,} rows, not shape {values.shape}")
    if values.dtype.kind in "iu":
        return values.astype(np.uint64 if values.max(initial=0) >= 2**63 else np.int64, copy=False)
    entries = values.tolist()
    text = count > 0 and isinstance(entries[0], str)
    for row, entry in enumerate(entries):
        if not (isinstance(entry, str) if text else type(entry) is int or is_integer(entry)):
            raise ValueError(f"{name(row)}: item id {entry!r:.60}: use only strings or only integers")
    if text:
        return values.astype(object, copy=False)
    entries = [int(entry) for entry in entries]
    try:
        return np.array(entries, np.int64 if max(entries, default=0) < 2**63 else np.uint64)
    except OverflowError:
        raise ValueError(f"item ids from {min(entries)} to {max(entries)} do not fit 64 bits") from None


def per_level(name: str, value: object, length: int, low: int, high: int | None = None) -> tuple[int, ...]:
    """One integer for each level, from one for all or a sequence."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be known when compiling: pass Python integers, not a traced value")
    values = np.asarray(value).tolist()
    values = values if isinstance(values, list) else [values] * length
    if len(values) != length:
        raise ValueError(
            f"{name} must be one integer, or one for each of the {length} levels, not {len(values)}"
        )
    return tuple(check_integer(name, each, low, high) for each in values)


def parse_size(name: str, size: int | str) -> int:
    """A count of bytes as people write it."""
    if not isinstance(size, str):
        return check_integer(name, size, 1)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", size.strip().lower())
    if not match:
        raise ValueError(f"{name} must be a size such as 2GB or 512MiB, not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


def format_size(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `object_pairs_hook`: `json` would keep the last of two equal keys in silence."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} is there twice")
        found[key] = value
    return found
