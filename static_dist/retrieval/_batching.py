"""Groups requests into batches of a few shapes, since each shape is compiled once."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from static_dist._trie import RuleKinds
from static_dist.retrieval._requests import ReadyRequest, Work
from static_dist.retrieval._strategy import Widening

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
    rule_kinds: RuleKinds
    beam_size: tuple[int, ...] | None = None  # None when sampling

    @property
    def work(self) -> Work:
        return self.requests[0].work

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

    def sequences(self, multiple: int) -> np.ndarray:
        """int32 [rows, count, length]: what to score, with rows of -1 up to a count that is a `multiple`."""
        most = max(1, *(len(ready.sequences) for ready in self.requests))
        length = self.requests[0].sequences.shape[1]
        padded = np.full((self.rows, math.ceil(most / multiple) * multiple, length), -1, np.int32)
        for row, ready in zip(padded, self.requests, strict=False):
            row[: len(ready.sequences)] = ready.sequences
        return padded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    batch_size: int
    row_multiple: int  # how many devices split a batch's requests
    max_width: int
    widening: Widening = dataclasses.field(default_factory=Widening)

    def for_count(self, count: int) -> "Batcher":
        """For so many requests in all: the batch size, or less by a power of two if they all fit."""
        rows = self.row_multiple
        while rows < min(count, self.batch_size):
            rows *= 2
        return dataclasses.replace(self, batch_size=min(rows, self.rows()))

    def rows(self, widenings: int = 0) -> int:
        """A wider beam gets fewer rows, so that a batch needs about the same memory."""
        requests = self.batch_size / self.widening.growth(widenings)
        return math.ceil(requests / self.row_multiple) * self.row_multiple

    def windows(self, requests: Sequence[ReadyRequest], start: int = 0) -> Iterator[Sequence[ReadyRequest]]:
        """The stretches within which requests are regrouped, from the one that holds `requests[start]`.

        They are the same whatever `start` is, so that a resumed run rounds as an unbroken one does.
        """
        size = WINDOW_BATCHES * self.rows()
        if start < len(requests):
            for first in range(start - start % size, len(requests), size):
                yield requests[first : first + size]

    def batches(self, requests: Sequence[ReadyRequest], rule_kinds: RuleKinds) -> list[Batch]:
        """Puts prompts of like length together. The batch with the earliest request comes first."""
        batches = []
        ordered = sorted(requests, key=lambda ready: (ready.program, self._width_for(ready)))
        for (_, widenings), group in itertools.groupby(ordered, key=lambda ready: ready.program):
            alike = list(group)
            rows = self.rows(widenings)
            for first in range(0, len(alike), rows):
                members = alike[first : first + rows]
                batch = Batch(
                    requests=members,
                    rows=rows,
                    width=self._width_for(members[-1]),
                    rule_kinds=rule_kinds,
                    beam_size=self.widening.beam_size(widenings),
                )
                batches.append(batch)
        return sorted(batches, key=lambda batch: min(ready.number for ready in batch.requests))

    def _width_for(self, ready: ReadyRequest) -> int:
        return min(WIDTHS[bisect.bisect_left(WIDTHS, len(ready.tokens))], self.max_width)
