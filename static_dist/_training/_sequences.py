"""Users' items in order: which are held out, and how the rest become batches."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from static_dist._catalog import Interactions
from static_dist._index import Index, ItemId

Request = dict[str, Any]

ROW_ITEMS = 16  # so the model reads up to 15 items before its answer
_MOST_LEVELS = 26  # each has a letter
_MOST_TOKENS = 2**17
_LONGEST_HISTORY = 1000  # in a request. What the model cannot read still counts for `exclude_history`
_LEFT_OUT = 0.1  # of the interactions, at random in each epoch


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

    def epoch(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The users in a random order, end to end: their items, and whether each is its user's first."""
        rows = np.flatnonzero(rng.random(len(self)) >= _LEFT_OUT)
        rows = rows[np.argsort(rng.permutation(len(self.user_ids))[self.users[rows]], kind="stable")]
        return self.items[rows], np.diff(self.users[rows], prepend=-1) != 0

    def batches(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Codes [rows, ROW_ITEMS, L], and bool [rows, ROW_ITEMS] where a sequence starts, without end.

        Rows are cut wherever they are full. So there is no padding, and each epoch cuts long sequences elsewhere.
        """
        size = rows * ROW_ITEMS
        while True:
            epochs = [self.epoch(rng)]
            while sum(len(items) for items, _ in epochs) < size:
                epochs.append(self.epoch(rng))
            items, starts = (np.concatenate(parts) for parts in zip(*epochs, strict=True))
            shuffled = rng.permutation(len(items) // size * rows).reshape(-1, rows, 1)
            for batch in shuffled:
                places = batch * ROW_ITEMS + np.arange(ROW_ITEMS)
                yield self.codes[items[places]], starts[places] | (places % ROW_ITEMS == 0)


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
