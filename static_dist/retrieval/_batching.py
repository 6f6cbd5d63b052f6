"""Groups requests into batches of a few shapes, since each shape is compiled once."""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from static_dist.retrieval._requests import ReadyRequest

# The widths that prompts are padded to. They lie closer together where the prompt is most of the work.
WIDTHS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
# Requests are regrouped only within this many batches, so an interruption loses no more work than that.
WINDOW_BATCHES = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Some requests, and the shape of the program that answers them."""

    requests: Sequence[ReadyRequest]
    rows: int  # at least as many as the requests
    width: int  # at least the longest prompt
    with_subsets: bool
    with_exclude: bool

    def row_requests(self) -> list[ReadyRequest]:
        """A request for each row. Spare rows repeat the first, so that no model is given an empty prompt."""
        return [*self.requests, *[self.requests[0]] * (self.rows - len(self.requests))]

    def numbers(self) -> np.ndarray:
        return np.array([ready.number for ready in self.row_requests()], np.uint32)

    def lengths(self) -> np.ndarray:
        return np.array([len(ready.tokens) for ready in self.row_requests()], np.int32)

    def prompts(self) -> np.ndarray:
        """int32 [rows, width], padded with zeros on the right."""
        prompts = np.zeros((self.rows, self.width), np.int32)
        for prompt, ready in zip(prompts, self.row_requests(), strict=True):
            prompt[: len(ready.tokens)] = ready.tokens
        return prompts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    batch_size: int
    row_multiple: int  # how many devices split a batch's requests
    max_width: int

    def batches(self, requests: Sequence[ReadyRequest], start: int = 0) -> Iterator[Batch]:
        """The batches that hold `requests[start:]`, whose numbers are their places in `requests`.

        They are the same whatever `start` is, so that a resumed run rounds as an unbroken one does.
        """
        rows = self._rows_for(len(requests))
        # Every batch gets the rules that any request uses, so that one program serves them all.
        with_subsets = any(ready.request.subset is not None for ready in requests)
        with_exclude = any(ready.request.exclude is not None for ready in requests)
        window = WINDOW_BATCHES * rows
        for first in range(start - start % window, len(requests), window):
            by_width = sorted(requests[first : first + window], key=self._width_for)
            groups = [by_width[at : at + rows] for at in range(0, len(by_width), rows)]
            # Answers are given in order, so the batch with the earliest request goes first.
            for group in sorted(groups, key=lambda group: min(ready.number for ready in group)):
                if max(ready.number for ready in group) >= start:
                    yield Batch(
                        requests=group,
                        rows=rows,
                        width=self._width_for(group[-1]),
                        with_subsets=with_subsets,
                        with_exclude=with_exclude,
                    )

    def _rows_for(self, count: int) -> int:
        """The batch size, or less by a power of two if all the requests fit."""
        rows = self.row_multiple
        while rows < min(count, self.batch_size):
            rows *= 2
        return min(rows, -(-self.batch_size // self.row_multiple) * self.row_multiple)

    def _width_for(self, ready: ReadyRequest) -> int:
        return min(WIDTHS[bisect.bisect_left(WIDTHS, len(ready.tokens))], self.max_width)
