"""IDs made from text by a tokenizer, and files that hold one text a line."""

import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import MAX_LENGTH, RowName
from static_dist._catalog._chunks import Chunk
from static_dist._catalog._options import Options
from static_dist._catalog._ragged import Ragged

_BATCH_LINES = 2**16
_MAX_CHARACTERS = 64 * MAX_LENGTH


def tokenize(texts: Sequence[Any], name: RowName, options: Options) -> Ragged:
    assert options.tokenizer is not None
    for row, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip() or len(text) > _MAX_CHARACTERS:
            raise ValueError(
                f"{name(row)}: expected text of 1 to {_MAX_CHARACTERS:,} characters, got {text!r:.60}"
            )
    lists = options.tokenizer.encode(
        [options.text_prefix + unicodedata.normalize("NFC", text) for text in texts]
    )
    sizes = np.fromiter(map(len, lists), np.int64, len(lists))
    tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int32, sizes.sum())
    return Ragged.from_flat(tokens, sizes, options.tokenizer.end_token, name)


def lines(plain: Path, path: Path, options: Options) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number, and without the spaces around it."""
    with plain.open(encoding="utf-8-sig") as file:
        numbered = itertools.islice(
            enumerate(file, 1), (options.skip_lines or 0) + bool(options.header), None
        )
        try:
            for number, line in numbered:
                if "\0" in line:
                    raise UnicodeError
                if text := line.strip():
                    yield number, text
        except UnicodeError:
            raise ValueError(f"{path} is not UTF-8 text") from None


def read_lines(plain: Path, path: Path, options: Options) -> Iterator[Chunk]:
    """A line is its own item id."""
    remaining = lines(plain, path, options)
    while batch := list(itertools.islice(remaining, _BATCH_LINES)):
        numbers, texts = zip(*batch, strict=True)

        name = functools.partial(_line, path, np.array(numbers))
        yield Chunk(tokenize(texts, name, options), np.array(texts, object), name)


def _line(path: Path, numbers: np.ndarray, row: int) -> str:
    return f"{path}, line {numbers[row]}"
