"""Batches for requests that arrive one by one: in few shapes, of which one is enough to start with."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from static_dist._base import stopped_clock
from static_dist._index import Index
from static_dist._rules import RuleKinds
from static_dist.retrieval._answers import RunningBatch
from static_dist.retrieval._batching import Batch, PassShape, ReadyRequest, Widths, Work
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._request import Request, TextCandidate

# A model of the user's own has its pass over the prompt in each program, so prompts are padded to these widths or to
# the limit. Past the usual width, the prompt is most of the work, and programs without rules would gain little.
_WIDTHS = (64, 128, 256, 768)
_USUAL_WIDTH = 256


class _BatchShape(NamedTuple):
    """Equal for batches that one compiled program serves. A smaller one of the same work costs less."""

    work: Work
    beam: Widths
    rows: int
    width: int
    has_rules: bool

    def holds(self, ready: ReadyRequest) -> bool:
        has_room = len(ready.tokens) <= self.width and (self.has_rules or ready.rule_kinds == RuleKinds())
        return ready.program == (self.work, self.beam) and has_room


_Program = _BatchShape | PassShape


class ServedEngine:
    """It uses only programs that are warm, which is to say compiled, so that no batch waits for another's.

    The first takes any usual search, under any rules. Most others only make that faster: more rows, no rules, or
    another pass over prompts. Rarer work has its own: each wider beam, items as candidates, and texts as candidates.
    A program's number is the same in every process.
    """

    def __init__(self, engine: Engine, warm: set[_Program] | None = None):
        """The engine's options must have `limits`. Engines that share their programs share `warm`."""
        limits = engine.options.limits
        assert limits is not None
        self.engine = engine
        self.compiles_by_running = not engine.model.backend.compiles_ahead
        self._warm = set() if warm is None else warm
        self._widest = min(limits.max_prompt_tokens, engine.model.max_prompt_tokens)
        self._pass_shapes = engine.model.prompt_cache.pass_shapes if engine.model.prompt_cache else ()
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
        self._shapes = list(dict.fromkeys(self._all_shapes()))
        self._programs: list[_Program] = [self._shapes[0], *self._pass_shapes, *self._shapes[1:]]

    def _all_shapes(self) -> Iterator[_BatchShape]:
        """In the order in which to compile them."""
        engine = self.engine
        batcher = engine.batcher
        least = batcher.row_multiple
        most = batcher.rows()
        if engine.model.prompt_cache:
            widths = rare_widths = [self._widest]
            row_counts = [min(least * 2**power, most) for power in range((most // least).bit_length() + 1)]
        else:
            widths = [*(width for width in _WIDTHS if width < self._widest), self._widest]
            rare_widths = [self._widest, min(_USUAL_WIDTH, self._widest)]
            row_counts = [least, least * round(math.sqrt(most / least)) if most >= 8 * least else least, most]
        beam = batcher.beams[0] if batcher.beams else ()
        yield _BatchShape(Work.SEARCH, beam, least, self._widest, True)
        usual = [_BatchShape(Work.SEARCH, beam, rows, width, True) for rows in row_counts for width in widths]
        yield from usual
        rare = [(Work.SEARCH, wider, batcher.rows(wider)) for wider in batcher.beams[1:]]
        if engine.task.reasoning is None:
            if engine.index is not None and engine.task.form is None:
                rare.append((Work.SCORE_IDS, (), least))
            if engine.model.tokenizer is not None and engine.model.text_room is not None:
                rare.append((Work.SCORE_TEXTS, (), least))
        yield from (_BatchShape(*each, width, True) for width in rare_widths for each in rare)
        if self._all_rules != RuleKinds():
            most_tokens = max(_USUAL_WIDTH, widths[0])
            yield from (shape._replace(has_rules=False) for shape in usual if shape.width <= most_tokens)

    def with_index(self, index: Index) -> "ServedEngine":
        """If the index fits the room that was left, nothing is compiled. Otherwise the result needs warming up."""
        return self._followed_by(self.engine.with_index(index))

    def reloaded(self, index: Index | None, *, same_weights: bool) -> "ServedEngine":
        """With the checkpoint as it is now. One of the same shapes and settings needs nothing compiled."""
        return self._followed_by(
            self.engine.with_model(self.engine.options.model, index, same_weights=same_weights)
        )

    def _followed_by(self, engine: Engine) -> "ServedEngine":
        return ServedEngine(engine, self._warm if _programs(engine) == _programs(self.engine) else None)

    # Batches.

    def awaited_program(self, ready: ReadyRequest) -> int | None:
        """The one that must be compiled before `take` can be given this request first, if any."""
        if any(shape in self._warm and shape.holds(ready) for shape in self._shapes):
            return None
        return self._programs.index(next(shape for shape in self._shapes if shape.holds(ready)))

    def take(self, waiting: Sequence[ReadyRequest]) -> Batch:
        """The first of `waiting`, and as many of the others as can share its batch, in the cheapest warm shape."""
        shapes = sorted(shape for shape in self._shapes if shape in self._warm and shape.holds(waiting[0]))
        choices = (list(itertools.islice(filter(shape.holds, waiting), shape.rows)) for shape in shapes[::-1])
        members = max(choices, key=len)
        members = members[: self.engine.count_fitting(members)]
        shape = next(each for each in shapes if each.rows >= len(members) and all(map(each.holds, members)))
        return self._batch_of(members, shape, [each for each in self._pass_shapes if each in self._warm])

    def _batch_of(
        self, members: Sequence[ReadyRequest], shape: _BatchShape, passes: Sequence[PassShape]
    ) -> Batch:
        kinds = self._all_rules if shape.has_rules else RuleKinds()
        return Batch(
            requests=members, rows=shape.rows, width=shape.width, rule_kinds=kinds, pass_shapes=passes
        )

    def _shape_of(self, batch: Batch) -> _BatchShape:
        return _BatchShape(
            batch.work, batch.compiled_beam, batch.rows, batch.width, batch.rule_kinds == self._all_rules
        )

    def dispatch(self, batch: Batch) -> RunningBatch:
        running = self.engine.dispatch(batch)
        if self._shape_of(batch) not in self._warm:
            self.engine.collect(running)  # reading a result may compile too
            self._warm.update([self._shape_of(batch), *batch.pass_shapes])
        return running

    def pack(self, batch: Batch) -> bytes:
        """For another process. It gets the tokens and the time, since chat templates and rules may read the clock."""
        packed = [
            [
                ready.request.to_json(),
                ready.tokens.tolist(),
                ready.number,
                ready.width,
                ready.rule_kinds.deferred,
                ready.minute,
            ]
            for ready in batch.requests
        ]
        return json.dumps([packed, self._shapes.index(self._shape_of(batch)), batch.pass_shapes]).encode()

    def unpack(self, data: bytes) -> Batch:
        packed, place, passes = json.loads(data)
        shape = self._shapes[place]
        members = []
        for fields, tokens, number, width, defers, minute in packed:
            with stopped_clock(minute):
                ready = self.engine.check(json.loads(fields), number, np.array(tokens, np.int32), defers)
            members.append(dataclasses.replace(ready, compiled_beam=shape.beam, width=width))
        return self._batch_of(members, shape, [PassShape(*each) for each in passes])

    # Programs.

    def warm_up_batches(self) -> list[Batch]:
        """What is yet to be dispatched before the first request."""
        if self._shapes[0] in self._warm:
            return []
        kinds = self._all_rules
        # Its rules take every path to the devices that any rules can.
        ruled = Request(
            exclude=[0] if kinds.exclude else None,
            prefix=[0] if kinds.filters else None,
            boost="1" if kinds.boosts else None,
        )
        return [self._example(self._shapes[0], self._pass_shapes[:1], ruled)]

    def warm_programs(self) -> frozenset[_Program]:
        return frozenset(self._warm)

    def cold_programs(self, warm_in: "ServedEngine | None" = None) -> list[int]:
        """Those that are not in use, the most useful first. With `warm_in`, only those whose like it uses."""
        wanted = (
            frozenset(self._programs) if warm_in is None else warm_in.warm_programs()
        ) - self.warm_programs()
        return [number for number, program in enumerate(self._programs) if program in wanted]

    def compile(self, number: int) -> None:
        """Unless it `compiles_by_running`, another thread may be dispatching meanwhile."""
        program = self._programs[number]
        if isinstance(program, PassShape):
            self.engine.compile(self._example(self._shapes[0], [program], Request()))
        elif self.compiles_by_running:
            self.dispatch(self._example(program, (), Request()))
        else:
            self.engine.compile(self._example(program, (), Request()))

    def start_using(self, number: int) -> None:
        """Once every process has compiled it."""
        self._warm.add(self._programs[number])

    def _example(self, shape: _BatchShape, passes: Sequence[PassShape], request: Request) -> Batch:
        engine = self.engine
        ready = engine.check(request, tokens=np.zeros(1, np.int32))
        if shape.work is Work.SCORE_IDS:
            ready = ready.scoring(shape.work, np.zeros((1, engine.task.length), np.int32))
        elif shape.work is Work.SCORE_TEXTS:
            assert engine.model.text_room is not None
            with_text = ReadyRequest(Request(candidates=[TextCandidate(text="")]), ready.tokens, 0)
            ready = with_text.scoring(shape.work, np.zeros((1, engine.model.text_room.length), np.int32))
        elif shape.beam:
            ready = dataclasses.replace(ready, compiled_beam=shape.beam, width=max(shape.beam))
        return self._batch_of([ready], shape, passes)


def _programs(engine: Engine) -> object:
    """All that the compiled programs depend on, but for a batch's shape."""
    arrays, structure = jax.tree.flatten(engine.many_items or engine.constraint)
    return engine.model.backend.programs, structure, [array.shape for array in arrays], engine.needed_codes
