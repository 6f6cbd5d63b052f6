"""Groups requests into batches of a few shapes, since each shape is compiled once."""

import bisect
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from static_dist._base import check_integer, clock_minute, per_level
from static_dist._rules import PreparedRules, RuleKinds
from static_dist._search import MAX_BEAM_SIZE
from static_dist.retrieval._options import BEAM_DEFAULTS, DEFAULT_MAX_BEAM_SIZE, EngineOptions
from static_dist.retrieval._request import HistorySkipped, Request

# The widths that prompts are padded to. They lie closer together where the prompt is most of the work.
WIDTHS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)
# Requests are regrouped only within this many batches, so an interruption loses no more work than that.
WINDOW_BATCHES = 32
_GROWTH = 4  # from one beam to the next: few widths to compile, and the earlier ones add a third to the cost
_SERVED_BEAM_TOKENS = 2**13  # others wait while a wide beam runs, so long outputs get a narrower one

Widths = tuple[int, ...]  # a beam's, at each level


class Work(enum.IntEnum):
    """What the model does for a request. Requests share a batch only if it does the same for them."""

    SEARCH = enum.auto()
    SCORE_IDS = enum.auto()
    SCORE_TEXTS = enum.auto()


class PassShape(NamedTuple):
    """Of a program that reads prompts into the cache."""

    rows: int  # on each of the devices that split requests
    pages: int  # in a row


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ReadyRequest:
    """A request that has passed every check, and so can be answered."""

    request: Request
    tokens: np.ndarray  # int32: all that the model reads before its answer
    number: int  # its place among the requests; with the seed, that fixes its draws
    _: dataclasses.KW_ONLY
    history_skipped: HistorySkipped | None = None
    k: int | None = None  # the most results; None for all of its candidates
    rules: PreparedRules | None = None  # None until they are prepared, and once they are released
    rule_kinds: RuleKinds = dataclasses.field(default_factory=RuleKinds)
    minute: int = dataclasses.field(
        default_factory=clock_minute
    )  # the time of its rules, whenever they are prepared
    work: Work = Work.SEARCH
    # int32 [count, length]: IDs padded with their end token, or texts with -1
    to_score: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 0), np.int32))
    compiled_beam: Widths = ()  # of the program that searches for it; none when sampling
    width: int = 0  # it keeps at most so many of those beams
    exact: bool = False

    @property
    def program(self) -> tuple[Work, Widths]:
        """Equal for requests that can share a batch."""
        return self.work, self.compiled_beam

    def scoring(self, work: Work, sequences: np.ndarray) -> "ReadyRequest":
        return dataclasses.replace(self, work=work, to_score=sequences, compiled_beam=())

    def released(self) -> "ReadyRequest":
        """Without a filter's or a boost's values, which are as large as the index has edges."""
        return dataclasses.replace(self, rules=None) if self.rules and self.rules.is_large else self


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """Some requests, and the shape of the program that answers them."""

    requests: Sequence[ReadyRequest]
    rows: int  # at least as many as the requests
    width: int  # at least the longest prompt
    rule_kinds: RuleKinds
    pass_shapes: Sequence[PassShape] = ()  # in which its prompts may be read; by default any
    places: Sequence[int] = ()  # each request's row; by default the first ones

    @property
    def work(self) -> Work:
        return self.requests[0].work

    @property
    def compiled_beam(self) -> Widths:
        return self.requests[0].compiled_beam

    def request_rows(self) -> Sequence[int]:
        return self.places or range(len(self.requests))

    def row_requests(self) -> list[ReadyRequest]:
        """A request for each row. Spare rows repeat the one before, so that no model is given an empty prompt."""
        placed = dict(zip(self.request_rows(), self.requests, strict=True))
        rows = [self.requests[0]]
        for row in range(self.rows):
            rows.append(placed.get(row, rows[-1]))
        return rows[1:]

    def numbers(self) -> np.ndarray:
        return np.array([ready.number for ready in self.row_requests()], np.uint32)

    def beam_widths(self) -> np.ndarray:
        return np.array([ready.width for ready in self.row_requests()], np.int32)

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
        most = max(1, *(len(ready.to_score) for ready in self.requests))
        length = self.requests[0].to_score.shape[1]
        padded = np.full((self.rows, math.ceil(most / multiple) * multiple, length), -1, np.int32)
        for row, ready in zip(self.request_rows(), self.requests, strict=True):
            padded[row, : len(ready.to_score)] = ready.to_score
        return padded


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batcher:
    batch_size: int
    row_multiple: int  # how many devices split a batch's requests
    max_width: int
    beams: Sequence[Widths] = ()  # from `compiled_beams`

    def with_beam(self, ready: ReadyRequest) -> ReadyRequest:
        """With the beam that the request asks for, within the narrowest program that holds it."""
        request = ready.request
        first = self.beams[0]
        widest = self.beams[-1][0]
        if request.beam_size is not None and request.beam_size > widest:
            raise ValueError(f"beam_size is {request.beam_size:,}, and max_beam_size is {widest:,}")
        k = min(request.k or request.beam_size or first[-1], widest)
        width = max(request.beam_size or max(first), k)
        is_usual = request.beam_size is None and k <= first[-1]
        beam = first if is_usual else next(beam for beam in self.beams if min(beam) >= width)
        # The beams of a program cost the same whether or not they are used, and more of them prove more.
        return dataclasses.replace(ready, k=k, compiled_beam=beam, width=max(beam) if ready.exact else width)

    def widened(self, ready: ReadyRequest) -> ReadyRequest | None:
        """With the next wider beam, if there is one."""
        wider = (beam for beam in self.beams if min(beam) > min(ready.width, *ready.compiled_beam))
        beam = next(wider, None)
        return None if beam is None else dataclasses.replace(ready, compiled_beam=beam, width=max(beam))

    def for_count(self, count: int) -> "Batcher":
        """For so many requests in all: the batch size, or less by a power of two if they all fit."""
        rows = self.row_multiple
        while rows < min(count, self.batch_size):
            rows *= 2
        return dataclasses.replace(self, batch_size=min(rows, self.rows()))

    def rows(self, beam: Widths = ()) -> int:
        """A wider beam gets fewer rows, so that a batch needs about the same memory."""
        requests = self.batch_size * (max(self.beams[0]) / max(beam) if beam else 1)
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
        for (_, beam), group in itertools.groupby(ordered, key=lambda ready: ready.program):
            alike = list(group)
            rows = self.rows(beam)
            for first in range(0, len(alike), rows):
                members = alike[first : first + rows]
                width = self._width_for(members[-1])
                batches.append(Batch(requests=members, rows=rows, width=width, rule_kinds=rule_kinds))
        return sorted(batches, key=lambda batch: min(ready.number for ready in batch.requests))

    def _width_for(self, ready: ReadyRequest) -> int:
        return min(WIDTHS[bisect.bisect_left(WIDTHS, len(ready.tokens))], self.max_width)


def compiled_beams(options: EngineOptions, length: int) -> list[Widths]:
    """The usual beam, and then ever wider ones, for outputs of this length. There are none when sampling."""
    search = options.search
    if search.samples:
        return []
    usual = BEAM_DEFAULTS["beam_size"] if search.beam_size is None else search.beam_size
    beams = [per_level("beam_size", usual, length, 1, MAX_BEAM_SIZE)]
    width = max(beams[0])
    most = DEFAULT_MAX_BEAM_SIZE
    if options.limits is not None and not search.exact:
        most = min(most, _SERVED_BEAM_TOKENS // length)
    widest = max(width, most) if search.max_beam_size is None else search.max_beam_size
    widest = check_integer("max_beam_size", widest, width, MAX_BEAM_SIZE)
    while min(beams[-1]) < widest:
        # A width just short of the widest would cost a compilation and a search, and prove little more.
        width = widest if 1.5 * _GROWTH * width > widest else _GROWTH * width
        beams.append((width,) * length)
    return beams
