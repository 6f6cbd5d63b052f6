"""IDs of varying length on the host, held without their padding."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from static_dist._base import MAX_LENGTH, RowName, as_table, check_rows, check_tokens, row_number, spans


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """Stands for the table [rows, length] in which each row is padded with at least one end token."""

    tokens: np.ndarray  # flat, and never empty
    starts: np.ndarray
    sizes: np.ndarray  # without the end token
    end_token: int

    @classmethod
    def of(cls, ids: object, end_token: int, name: RowName = row_number) -> "Ragged":
        """From lists of tokens, or from a table. Rows may already end in, or be padded with, the end token."""
        if isinstance(ids, Ragged):
            return ids
        if hasattr(ids, "__array__") and np.asarray(ids).dtype != object:
            table = as_table(ids, name)
            return cls.from_flat(table.ravel(), np.full(len(table), table.shape[1]), end_token, name)
        rows = check_rows(ids, name)
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls.from_flat(np.array(list(itertools.chain.from_iterable(rows))), sizes, end_token, name)

    @classmethod
    def from_flat(cls, tokens: np.ndarray, sizes: np.ndarray, end_token: int, name: RowName) -> "Ragged":
        ends = np.cumsum(sizes)
        kept = np.flatnonzero(tokens != end_token)
        counts = np.diff(kept.searchsorted(ends), prepend=0)
        if (wrong := (counts == 0) | (counts >= MAX_LENGTH)).any():
            raise ValueError(
                f"{name(int(wrong.argmax()))}: an ID must have 1 to {MAX_LENGTH - 1:,} tokens before its end "
                f"token, not {counts[wrong.argmax()]:,}"
            )
        if (wrong := kept[np.cumsum(counts) - 1] != ends - sizes + counts - 1).any():
            raise ValueError(f"{name(int(wrong.argmax()))}: has tokens after the end token, {end_token}")
        return cls(
            tokens[kept] if len(kept) else np.zeros(1, int), np.cumsum(counts) - counts, counts, end_token
        )

    @classmethod
    def unchecked(cls, tokens: np.ndarray, sizes: np.ndarray) -> "Ragged":
        """Rows that lie end to end and may be empty. Their end token is -1, which is no code."""
        return cls(tokens if len(tokens) else np.zeros(1, int), np.cumsum(sizes) - sizes, sizes, -1)

    @classmethod
    def of_table(cls, ids: "Ids") -> "Ragged":
        """As `unchecked`, with all the tokens of each row of a table."""
        return ids if isinstance(ids, Ragged) else cls.unchecked(ids.ravel(), np.full(len(ids), ids.shape[1]))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        sizes = np.concatenate([part.sizes for part in parts])
        tokens = np.concatenate([*(part.flat() for part in parts), parts[0].tokens[:1]])
        return cls(tokens, np.cumsum(sizes) - sizes, sizes, parts[0].end_token)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), int(self.sizes.max(initial=0)) + 1

    def flat(self) -> np.ndarray:
        return self.tokens[spans(self.starts, self.starts + self.sizes)]

    def emptied(self, bad: np.ndarray) -> "Ragged":
        """Without the tokens of each row that has a bad one. `bad` has a boolean for each entry of `flat`."""
        owners = np.repeat(np.arange(len(self)), self.sizes)
        has_bad = np.bincount(owners[bad], minlength=len(self)) > 0
        return dataclasses.replace(self, sizes=np.where(has_bad, 0, self.sizes))

    def __getitem__(self, rows: slice | np.ndarray) -> "Ragged":
        return Ragged(self.tokens, self.starts[rows], self.sizes[rows], self.end_token)

    def astype(self, dtype: np.dtype) -> "Ragged":
        return dataclasses.replace(self, tokens=self.tokens.astype(dtype, copy=False))

    def columns(self, start: int, stop: int) -> np.ndarray:
        """[rows, stop - start] of the padded table."""
        places = np.arange(start, stop)
        tokens = self.tokens.take(self.starts[:, None] + places, mode="clip")
        return np.where(places < self.sizes[:, None], tokens, self.end_token)

    def check_tokens(self, vocab_size: int | None, name: RowName) -> int:
        """As `check_tokens` does for a table."""
        ends = np.cumsum(self.sizes)
        fits = check_tokens(
            self.flat()[:, None], vocab_size, lambda place: name(int(ends.searchsorted(place, "right")))
        )
        if vocab_size is not None and self.end_token >= vocab_size:
            raise ValueError(f"end_token={self.end_token} is outside vocab_size={vocab_size}")
        return max(fits, self.end_token + 1)


Ids = np.ndarray | Ragged


def id_columns(ids: Ids, start: int, stop: int) -> np.ndarray:
    return ids.columns(start, stop) if isinstance(ids, Ragged) else ids[:, start:stop]


def take_ids(ids: Ids, rows: np.ndarray) -> Ids:
    return ids[rows] if isinstance(ids, Ragged) else ids.take(rows, axis=0)


def check_id_tokens(ids: Ids, vocab_size: int | None, name: RowName) -> int:
    if isinstance(ids, Ragged):
        return ids.check_tokens(vocab_size, name)
    return check_tokens(ids, vocab_size, name)
