"""Batches for requests that arrive one by one: in few shapes, all of which can be compiled beforehand."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from static_dist._index import Index
from static_dist._rules import RuleKinds
from static_dist.retrieval._answers import RunningBatch
from static_dist.retrieval._batching import WIDTHS, Batch, ReadyRequest, Work
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._request import Request, TextCandidate

_Shape = tuple[object, ...]  # equal for batches that one compiled program serves


class ServedEngine:
    """Its usual searches come in up to three prompt widths and three batch sizes, each with no rules and with all.

    Rarer work has one shape each, with the widest prompt and all rules: a wider beam, items as candidates, and
    texts as candidates.
    """

    def __init__(self, engine: Engine, warm_shapes: set[_Shape] | None = None):
        """The engine's options must have `limits`. Engines that share their programs share `warm_shapes`."""
        limits = engine.options.limits
        assert limits is not None
        self.engine = engine
        self._warm_shapes = set() if warm_shapes is None else warm_shapes
        widest = min(limits.max_prompt_tokens, engine.model.max_prompt_tokens)
        self._widths = [*(width for width in (widest // 4, widest // 2) if width >= WIDTHS[0]), widest]
        least = engine.batcher.row_multiple
        most = engine.batcher.rows()
        between = least * round(math.sqrt(most / least))
        self._row_counts = sorted({least, between if most >= 8 * least else least, most})
        self._usual = (Work.SEARCH, engine.batcher.beams[0] if engine.batcher.beams else ())
        self._all_rules = RuleKinds()
        if engine.placed is not None:  # every kind that the devices have room for
            room = engine.placed.rule_capacity
            boosts = room.filters > 0 and room.boosts > 0 and engine.obstacle_to_boosts() is None
            self._all_rules = RuleKinds(
                subsets=True,
                filters=room.filters > 0,
                boosts=boosts,
                exclude=True,
                max_exclude=limits.max_exclude,
            )

    def with_index(self, index: Index) -> "ServedEngine":
        """If the index fits the room that was left, nothing is compiled. Otherwise the result needs warming up."""
        engine = self.engine.with_index(index)
        return ServedEngine(
            engine, self._warm_shapes if _programs(engine) == _programs(self.engine) else None
        )

    def take(self, waiting: Sequence[ReadyRequest]) -> Batch:
        """The first of `waiting`, and as many of the others as can share its batch."""
        first = waiting[0]
        alike = (ready for ready in waiting if ready.program == first.program)
        members = list(itertools.islice(alike, self._rows_for(first)[-1]))
        return self._batch_of(members[: self.engine.count_fitting(members)])

    def _rows_for(self, ready: ReadyRequest) -> list[int]:
        if ready.work is not Work.SEARCH:
            return self._row_counts[:1]
        return (
            self._row_counts
            if ready.program == self._usual
            else [self.engine.batcher.rows(ready.compiled_beam)]
        )

    def _batch_of(self, members: Sequence[ReadyRequest]) -> Batch:
        is_usual = members[0].program == self._usual
        longest = max(len(ready.tokens) for ready in members) if is_usual else self._widths[-1]
        is_plain = is_usual and all(ready.rule_kinds == RuleKinds() for ready in members)
        return Batch(
            requests=members,
            rows=next(rows for rows in self._rows_for(members[0]) if rows >= len(members)),
            width=next(width for width in self._widths if width >= longest),
            rule_kinds=RuleKinds() if is_plain else self._all_rules,
        )

    def dispatch(self, batch: Batch) -> RunningBatch:
        running = self.engine.dispatch(batch)
        if _shape(batch) not in self._warm_shapes:
            self.engine.collect(running)  # reading a result may compile too
            self._warm_shapes.add(_shape(batch))
        return running

    def pack(self, batch: Batch) -> bytes:
        """For another process. It gets the tokens, since a chat template may read the clock."""
        packed = [
            [ready.request.to_json(), ready.tokens.tolist(), ready.number, ready.compiled_beam, ready.width]
            for ready in batch.requests
        ]
        return json.dumps(packed).encode()

    def unpack(self, data: bytes) -> Batch:
        members = []
        for fields, tokens, number, beam, width in json.loads(data):
            ready = self.engine.check(json.loads(fields), number, np.array(tokens, np.int32))
            members.append(dataclasses.replace(ready, compiled_beam=tuple(beam), width=width))
        return self._batch_of(members)

    def warm_up_batches(self) -> list[Batch]:
        """A batch of each shape that has not been dispatched yet. Once they have been, nothing is compiled."""
        batches = {_shape(batch): batch for batch in map(self._batch_of, self._examples())}
        return [batch for shape, batch in batches.items() if shape not in self._warm_shapes]

    def _examples(self) -> Iterator[list[ReadyRequest]]:
        """The requests for a batch of every shape."""
        engine = self.engine
        kinds = self._all_rules
        # Its rules take every path to the devices that any rules can.
        ruled = Request(
            exclude=[0] if kinds.exclude else None,
            prefix=[0] if kinds.filters else None,
            boost="1" if kinds.boosts else None,
        )
        for request, width in itertools.product((Request(), ruled), self._widths):
            ready = engine.check(request, tokens=np.zeros(width, np.int32))
            yield from ([ready] * rows for rows in self._row_counts)
        short = dataclasses.replace(ready, tokens=np.zeros(1, np.int32))
        for beam in engine.batcher.beams[1:]:
            yield [dataclasses.replace(short, compiled_beam=beam, width=max(beam))]
        if engine.task.reasoning is not None:
            return
        if engine.index is not None:
            yield [short.scoring(Work.SCORE_IDS, np.zeros((1, engine.index.length), np.int32))]
        if engine.model.tokenizer is not None and (room := engine.model.text_room) is not None:
            with_text = ReadyRequest(Request(candidates=[TextCandidate(text="")]), short.tokens, 0)
            yield [with_text.scoring(Work.SCORE_TEXTS, np.zeros((1, room.length), np.int32))]


def _shape(batch: Batch) -> _Shape:
    return batch.work, batch.rows, batch.width, batch.rule_kinds, batch.compiled_beam


def _programs(engine: Engine) -> object:
    """All that the compiled programs depend on, but for a batch's shape."""
    arrays, structure = jax.tree.flatten(engine.constraint)
    return engine.model.backend, structure, [array.shape for array in arrays], engine.needed_codes
