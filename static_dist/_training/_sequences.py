"""Users' items in order: which are held out, and how the rest become batches."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from static_dist._base import spans
from static_dist._catalog import Interactions
from static_dist._index import Index, ItemId

Request = dict[str, Any]

ROW_ITEMS = 16  # so the model reads up to 15 items before its answer
_MOST_LEVELS = 26  # each has a letter
_MOST_TOKENS = 2**17
_LONGEST_HISTORY = 1000  # in a request. What the model cannot read still counts for `exclude_history`
_LEFT_OUT = 0.1  # of the interactions, at random in each epoch
_MOVED_BY = 3  # places: the standard deviation, in full disorder
_REVERSED = 0.3  # of the users, in full disorder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sequences:
    """As `Interactions`, for the items that an index knows.

    Attributes:
      codes: int32 [items, L], the ID of each of `item_ids`.
    """

    users: np.ndarray
    items: np.ndarray
    user_ids: list[str]
    item_ids: list[ItemId]
    codes: np.ndarray

    @classmethod
    def of(cls, interactions: Interactions, index: Index) -> "Sequences":
        """A removed item is still known, since it says something of its users."""
        _check_index(index)
        ids = index.history_ids(interactions.item_ids)
        is_known = np.array([codes is not None for codes in ids])
        if not is_known.any():
            [example] = index.contents.built.trie.item_ids(np.zeros(1, int)).tolist()
            raise ValueError(
                f"none of the interactions' items is in the index: they are like {interactions.item_ids[0]!r:.60}, "
                f"and its item ids like {example!r:.60}; check --item_column, here and in the build"
            )
        kind = str if index.contents.item_id_dtype.hasobject else int
        kept = is_known[interactions.items]
        return cls(
            users=interactions.users[kept],
            items=(np.cumsum(is_known) - 1)[interactions.items[kept]],
            user_ids=interactions.user_ids,
            item_ids=[
                kind(item) for item, known in zip(interactions.item_ids, is_known, strict=True) if known
            ],
            codes=np.array([codes for codes in ids if codes is not None], np.int32),
        )

    def __len__(self) -> int:
        return len(self.items)

    def counts(self) -> np.ndarray:
        """How many items each of `user_ids` has."""
        return np.bincount(self.users, minlength=len(self.user_ids))

    def digest(self) -> str:
        return hashlib.sha256(self.users.tobytes() + self.codes[self.items].tobytes()).hexdigest()

    def hold_out(self, users: np.ndarray) -> tuple["Sequences", Iterator[Request]]:
        """Without these users' last items. And for each who has an earlier one, a request with that as its target."""
        counts = self.counts()
        users = users[counts[users] > 0]
        lasts = np.cumsum(counts)[users] - 1

        def requests() -> Iterator[Request]:
            for user, last, count in zip(users.tolist(), lasts.tolist(), counts[users].tolist(), strict=True):
                first = last - min(count - 1, _LONGEST_HISTORY)
                *history, target = (self.item_ids[item] for item in self.items[first : last + 1].tolist())
                if history:
                    yield {"id": self.user_ids[user], "history": history, "target": target}

        rest = dataclasses.replace(
            self, users=np.delete(self.users, lasts), items=np.delete(self.items, lasts)
        )
        return rest, requests()


class Batches:
    """Users end to end, in another order each epoch, cut wherever a row is full. So there is no padding."""

    def __init__(self, sequences: Sequences, rows: int, rng: np.random.Generator):
        self._sequences = sequences
        self._rows = rows
        self._rng = rng
        self._counts = sequences.counts()
        self._ends = np.cumsum(self._counts)
        self._groups = self._groups_of_users()
        self._items = np.empty(0, int)
        self._starts = np.empty(0, bool)

    def take(self, disorder: float) -> tuple[np.ndarray, np.ndarray]:
        """Codes [rows, ROW_ITEMS, L], and bool [rows, ROW_ITEMS] where a sequence starts.

        With a `disorder`, up to 1, items trade places with near ones, and some users' run backwards. So the model
        learns which items go together, from many more pairs than stand side by side.
        """
        size = self._rows * ROW_ITEMS
        while len(self._items) < size:
            self._append(next(self._groups), disorder)
        items, self._items = np.split(self._items, [size])
        starts, self._starts = np.split(self._starts, [size])
        starts = starts.reshape(-1, ROW_ITEMS) | (np.arange(ROW_ITEMS) == 0)
        return self._sequences.codes[items.reshape(starts.shape)], starts

    def _groups_of_users(self) -> Iterator[np.ndarray]:
        """Each has items for about one batch."""
        groups = max(1, len(self._sequences) // (self._rows * ROW_ITEMS))
        while True:
            yield from np.array_split(self._rng.permutation(len(self._counts)), groups)

    def _append(self, users: np.ndarray, disorder: float) -> None:
        rng = self._rng
        rows = spans(self._ends[users] - self._counts[users], self._ends[users])
        owners = np.repeat(np.arange(len(users)), self._counts[users])
        kept = rng.random(len(rows)) >= _LEFT_OUT
        rows, owners = rows[kept], owners[kept]
        directions = np.where(rng.random(len(users)) < disorder * _REVERSED, -1, 1)
        places = directions[owners] * np.arange(len(rows)) + rng.normal(0, disorder * _MOVED_BY, len(rows))
        self._items = np.concatenate([self._items, self._sequences.items[rows[np.lexsort((places, owners))]]])
        self._starts = np.concatenate([self._starts, np.diff(owners, prepend=-1) != 0])


def _check_index(index: Index) -> None:
    if index.end_token is not None or (index.reading and index.reading.tokenizer):
        raise ValueError(
            "train needs Semantic IDs of one length, and this index holds texts or IDs of varying length; "
            "build one with --embed or --embedding_column"
        )
    if index.length > _MOST_LEVELS or index.length * index.vocab_size > _MOST_TOKENS:
        raise ValueError(
            f"train takes up to {_MOST_LEVELS} levels and {_MOST_TOKENS:,} codes in all, and the index has "
            f"{index.length} levels of {index.vocab_size:,}"
        )
