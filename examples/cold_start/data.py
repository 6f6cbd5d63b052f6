"""Reads the two tables, and splits them by the paper's protocol."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import duckdb
import numpy as np

HISTORY = 8  # items that the model sees
NO_ITEM = -1


@dataclasses.dataclass(frozen=True)
class Data:
    """Items are numbered in the order of their ids."""

    item_ids: list[int | str]
    texts: list[str]
    first_seen: np.ndarray
    sequences: list[np.ndarray]  # each user's items, oldest first


@dataclasses.dataclass(frozen=True)
class Split:
    warm: np.ndarray  # item numbers
    cold: np.ndarray
    train: list[np.ndarray]  # the sequences with no cold item
    histories: list[np.ndarray]  # of the sequences that end in a cold item
    targets: np.ndarray


def read(interactions: str, items: str, text_columns: Sequence[str]) -> Data:
    """`interactions` has the columns user, position, item and time; `items` has item and the text columns."""
    try:
        described = _table(items).select("item", *map(duckdb.ColumnExpression, text_columns)).order("item")
        rows = described.fetchall()
        events = _table(interactions).order('"user", position').select('"user", item, time').fetchnumpy()
    except duckdb.Error as error:
        raise ValueError(str(error).splitlines()[0]) from None
    numbers = {row[0]: number for number, row in enumerate(rows)}
    if len(numbers) < len(rows):
        raise ValueError(f"{items} names an item twice")
    if unknown := set(events["item"].tolist()) - set(numbers):
        raise ValueError(f"{interactions} has the item {unknown.pop()!r}, and {items} does not")
    seen = np.array([numbers[item] for item in events["item"].tolist()])
    if unseen := len(rows) - len(np.unique(seen)):
        raise ValueError(f"{unseen:,} items of {items} have no interaction, and so no age")
    by_time = np.argsort(events["time"], kind="stable")
    first_seen = events["time"][by_time][np.unique(seen[by_time], return_index=True)[1]]
    texts = [". ".join(str(part) for part in row[1:] if part) for row in rows]
    sequences = np.split(seen, np.flatnonzero(events["user"][1:] != events["user"][:-1]) + 1)
    return Data(list(numbers), texts, first_seen, sequences)


def _table(path: str) -> duckdb.DuckDBPyRelation:
    return duckdb.read_parquet(path) if Path(path).suffix == ".parquet" else duckdb.read_csv(path)


def split(data: Data, share: float, validation: bool) -> Split:
    """The newest `share` of the items are cold.

    For `validation` those items and their users are set aside unseen, and the newest warm items play their part.
    """
    newest = np.argsort(data.first_seen, kind="stable")[::-1]
    count = max(1, round(share * len(data.texts)))
    sequences = data.sequences
    if validation:
        sequences = _without(sequences, newest[:count])
        newest = newest[count:]
    cold = set(newest[:count].tolist())
    tests = [sequence for sequence in sequences if len(sequence) > 1 and sequence[-1] in cold]
    if not tests:
        raise ValueError("no user's last item is cold, so there is nothing to test on")
    return Split(
        warm=np.sort(newest[count:]),
        cold=np.sort(newest[:count]),
        train=_without(sequences, newest[:count]),
        histories=[sequence[:-1] for sequence in tests],
        targets=np.array([sequence[-1] for sequence in tests]),
    )


def _without(sequences: list[np.ndarray], items: np.ndarray) -> list[np.ndarray]:
    banned = set(items.tolist())
    return [sequence for sequence in sequences if banned.isdisjoint(sequence.tolist())]


def padded(sequences: Sequence[np.ndarray], width: int) -> np.ndarray:
    """The last `width` items of each, with NO_ITEM on the right."""
    table = np.full((len(sequences), width), NO_ITEM)
    for row, sequence in zip(table, sequences, strict=True):
        row[: len(sequence[-width:])] = sequence[-width:]
    return table


def windows(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """[windows, HISTORY + 1], in which every item but a user's first is a target once."""
    return padded(
        [sequence[:end] for sequence in sequences for end in range(len(sequence), 1, -HISTORY)], HISTORY + 1
    )
