"""A run is a batch of the input, sorted and kept in the work folder until it has been merged."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from static_dist._catalog import Ids, Ragged
from static_dist._index import _codes, _item_table
from static_dist._index._format import Coding
from static_dist._index.build._batches import RowBatch, flat_tokens, ragged
from static_dist._index.build._budget import Budget
from static_dist._index.build._fields import FIELD_BYTES
from static_dist._index.build._scratch import ArrayFile
from static_dist._index.build._sort import sort_order
from static_dist._index.fields import _column


def sort_batch(batch: RowBatch, coding: Coding) -> dict[str, np.ndarray]:
    """The arrays of a run. Its item ids stay in the batch's order, and the rest are in ID order.

    ids         the sorted IDs: a table or, if their lengths vary, their tokens end to end
    id_bounds   if their lengths vary, where each begins, and where the last ends
    rows        each ID's row within the batch
    """
    order = sort_order(batch.ids, coding)
    run = {"rows": order, _codes.CODES_IN_USE: _codes.find_codes(batch.ids, coding), **batch.item_ids}
    if isinstance(batch.ids, Ragged):
        ids = batch.ids[order]
        run["ids"] = flat_tokens(ids)
        run["id_bounds"] = np.concatenate([[0], np.cumsum(ids.sizes)])
    else:
        run["ids"] = batch.ids.take(order, axis=0)
    if batch.item_ids:
        run["item_hashes"] = _item_table.hashes(batch.item_ids)
    if batch.fields is not None:
        run[FIELD_BYTES] = _column.row_bytes(batch.fields)[order]
        run |= _column.encode(batch.fields, order)
    return run | {name: values[order] for name, values in batch.item_values.items()}


@dataclasses.dataclass(frozen=True)
class Run:
    """Reads what `sort_batch` gave."""

    arrays: Mapping[str, ArrayFile]
    first_row: int  # in the whole catalog
    count: int
    end_token: int | None

    def read(self, start: int, stop: int) -> Ids:
        if self.end_token is None:
            return self.arrays["ids"][start:stop]
        bounds = self.arrays["id_bounds"][start : stop + 1]
        return ragged(self.arrays["ids"][bounds[0] : bounds[-1]], np.diff(bounds), self.end_token)

    def search(self, one_id: list[int], side: Literal["left", "right"]) -> int:
        """How many IDs come before `one_id`; for the side "right", with those that equal it."""
        find = bisect.bisect_left if side == "left" else bisect.bisect_right
        ids = self.arrays["ids"].mapped()
        if (end_token := self.end_token) is None:
            return find(ids, one_id, key=np.ndarray.tolist)
        bounds = self.arrays["id_bounds"].mapped()
        return find(
            range(self.count),
            one_id,
            key=lambda place: [*ids[bounds[place] : bounds[place + 1]].tolist(), end_token],
        )

    def sample(self, stride: int, budget: Budget) -> tuple[Ids, np.ndarray, np.ndarray]:
        """An ID for each `stride` bytes of the budget: the IDs, their places, and the bytes from each to the next."""
        if self.end_token is None:
            row_bytes = int(budget.id_bytes(self.read(0, 1))[0])
            step = max(1, stride // row_bytes)
            places = np.arange(0, self.count, step)
            return self.arrays["ids"][::step], places, row_bytes * np.diff(places, append=self.count)
        ids = self.read(0, self.count)
        assert isinstance(ids, Ragged)
        costs = budget.id_bytes(ids)
        _, places = np.unique(np.cumsum(costs) // stride, return_index=True)
        chosen = ragged(flat_tokens(ids[places]), ids.sizes[places], self.end_token)
        return chosen, places, np.add.reduceat(costs, places)
