"""How to read a catalog, and what reading one file gives."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist._base import optional
from static_dist._catalog._chunks import Chunk
from static_dist._catalog._reading import Reading
from static_dist._catalog._tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    """See `read_catalog`."""

    id_columns: tuple[str, ...] = ()
    item_column: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    where: str | None = None
    subsets: Mapping[str, str] = dataclasses.field(default_factory=dict)
    end_token: int | None = None
    tokenizer: Tokenizer | None = None
    text_prefix: str = ""
    tokenizer_source: str | None = None
    like: Reading | None = None

    @property
    def rules(self) -> list[str]:
        return [*([] if self.where is None else [self.where]), *self.subsets.values()]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Some consecutive rows of a file."""

    chunk: Chunk  # those that the rule keeps
    kept: np.ndarray  # bool, for all of them
    reading: str  # for people: which columns were used
    untyped: bool = False  # the item ids are text that may all be integers
    layout: Reading = dataclasses.field(default_factory=Reading)
    spelled: frozenset[tuple[int, str]] = frozenset()


def table_library(name: str) -> Any:
    return optional(name, "tables")
