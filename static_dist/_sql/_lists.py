"""`list_has_any` and `list_has_all` between a column and a fixed list, as one look-up of all the column's entries.

DuckDB builds a hash table for each row. As there, NULL entries count for nothing, and a NULL list gives NULL.
A long list after IN is looked up here too, since DuckDB would compare each row with every entry.
"""

import dataclasses
import enum
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_BLOCK_ROWS = 2**17  # for one thread


class Match(enum.Enum):
    ANY = enum.auto()  # the row's list has one of the entries
    ALL = enum.auto()  # it has every one
    ONLY = enum.auto()  # it has no others
    AMONG = enum.auto()  # the row has one value, which is one of the entries


@dataclasses.dataclass(frozen=True)
class ListSearch:
    column: str
    entries: tuple[object, ...]  # each once, and none NULL
    match: Match

    def verdicts(self, table: "pyarrow.Table") -> "pyarrow.ChunkedArray":
        arrow = optional("pyarrow", "tables")
        blocks = [batch[0] for batch in table.select([self.column]).to_batches(_BLOCK_ROWS) if len(batch)]
        if len(table) <= _BLOCK_ROWS:
            return arrow.chunked_array(list(map(self._for_block, blocks)), arrow.bool_())
        with ThreadPoolExecutor(arrow.cpu_count()) as threads:
            return arrow.chunked_array(list(threads.map(self._for_block, blocks)))

    def _for_block(self, lists: "pyarrow.Array") -> "pyarrow.Array":
        arrow = optional("pyarrow", "tables")
        compute = optional("pyarrow.compute", "tables")
        if self.match is Match.AMONG:
            hits = compute.is_in(lists, value_set=arrow.array(self.entries, lists.type))
            return compute.if_else(lists.is_valid(), hits, None)
        bounds = lists.offsets.to_numpy()
        values = lists.values[bounds[0] : bounds[-1]]
        bounds = bounds - bounds[0]
        wanted = arrow.array(self.entries, values.type)
        hits = compute.is_in(values, value_set=wanted)
        if self.match is Match.ONLY:
            verdicts = _counts(compute.and_not(values.is_valid(), hits), bounds) == 0
        elif self.match is Match.ANY:
            verdicts = _counts(hits, bounds) > 0
        else:
            verdicts = _counts(hits, bounds) >= len(wanted)
            if len(wanted) > 1:  # a list may repeat an entry
                rows = np.flatnonzero(verdicts)
                chosen = lists.take(rows)
                numbers = compute.index_in(chosen.flatten(), value_set=wanted).fill_null(-1).to_numpy()
                owners = np.repeat(np.arange(len(rows)), chosen.value_lengths().fill_null(0).to_numpy())
                seen = np.zeros((len(rows), len(wanted) + 1), bool)  # no larger than their entries
                seen[owners, numbers] = True
                verdicts[rows] = seen[:, :-1].all(axis=1)
        return arrow.array(
            verdicts, mask=lists.is_null().to_numpy(zero_copy_only=False) if lists.null_count else None
        )


def _counts(flags: "pyarrow.Array", bounds: np.ndarray) -> np.ndarray:
    """How many are true between each bound and the next."""
    before = np.zeros(len(flags) + 1, np.int64)
    np.cumsum(flags.to_numpy(zero_copy_only=False), out=before[1:])
    return np.diff(before.take(bounds))
