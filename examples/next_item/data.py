"""Reads the reviews, and writes what `static-dist` needs of them: a catalog, an index and two files of requests."""

import collections
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

import static_dist as sd

Request = dict[str, Any]

HISTORY = 15  # the most items that the model reads
# How far from the end of a user's reviews each split's target stands.
HELD_OUT = {"validation": 2, "test": 1}


@dataclasses.dataclass(frozen=True)
class Reviews:
    spellings: dict[int, list[str]]  # each item's Semantic ID, as token names such as "<a_12>"
    sequences: dict[int, list[int]]  # each user's items, oldest first

    @property
    def for_training(self) -> list[list[int]]:
        return [items[: -max(HELD_OUT.values())] for items in self.sequences.values()]

    @property
    def for_refitting(self) -> list[list[int]]:
        """As many of each user's latest items as the model takes in at once, up to the validation item."""
        return [items[: -HELD_OUT["test"]][-HISTORY - 1 :] for items in self.sequences.values()]

    def requests(self, split: str) -> list[Request]:
        """One for each user. Their order is shuffled, so that the first few are a fair sample."""
        back = HELD_OUT[split]
        users = [user for user, items in self.sequences.items() if len(items) > back]
        return [
            {
                "id": user,
                "history": self.sequences[user][:-back][-HISTORY:],
                "target": self.sequences[user][-back],
            }
            for user in np.random.default_rng(0).permutation(users).tolist()
        ]


@dataclasses.dataclass(frozen=True)
class Folder:
    """Where training leaves its results."""

    path: Path

    @property
    def catalog(self) -> Path:
        return self.path / "catalog.parquet"

    @property
    def index(self) -> Path:
        return self.path / "index"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def most_popular(self) -> Path:
        return self.path / "most_popular.json"

    def requests(self, split: str) -> Path:
        return self.path / f"{split}.jsonl"


def read_spellings(folder: Folder) -> dict[int, list[str]]:
    return dict(duckdb.read_parquet(str(folder.catalog)).select("item, semantic_id").fetchall())


def prepare(interactions: str, items: str, folder: Folder) -> Reviews:
    """`interactions` has the columns user, position and item; `items` has item and semantic_id, and others."""
    folder.path.mkdir(parents=True, exist_ok=True)
    token_names = (
        "list_transform(semantic_id, lambda code, level: format('<{}_{}>', chr(96 + level::INT), code))"
    )
    catalog = duckdb.read_parquet(items).select(f"* REPLACE ({token_names} AS semantic_id)")
    catalog.write_parquet(str(folder.catalog))
    index = sd.build_index(sd.read_catalog(folder.catalog, id_columns="semantic_id", item_column="item"))
    index.save(folder.index)

    by_user = (
        duckdb.read_parquet(interactions).aggregate('"user", list(item ORDER BY position)').order('"user"')
    )
    reviews = Reviews(spellings=read_spellings(folder), sequences=dict(by_user.fetchall()))
    for split in HELD_OUT:
        folder.requests(split).write_text(
            "".join(json.dumps(line) + "\n" for line in reviews.requests(split))
        )
    counts = collections.Counter(itertools.chain(*reviews.for_training))
    folder.most_popular.write_text(json.dumps([item for item, _ in counts.most_common(100)]))
    return reviews
