"""How to read a catalog, and what reading one file gives."""

import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist._chunks import Chunk


@dataclasses.dataclass(frozen=True)
class Options:
    """See `read_catalog`."""

    id_columns: tuple[str, ...] = ()
    item_column: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    where: str | None = None
    subsets: Mapping[str, str] = dataclasses.field(default_factory=dict)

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


def table_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"tables, rules and .zst files need {name}: install the 'tables' extra") from None
