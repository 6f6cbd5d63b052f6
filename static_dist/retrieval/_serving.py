"""A `Retriever` for requests that arrive one by one: few shapes, all compiled beforehand, and a changing index."""

import copy
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist._base import DamagedIndexError, check_integer
from static_dist._constraint import Constraint, check_constraint
from static_dist._index import MAX_ADDED, Index
from static_dist._trie import IndexConstraint
from static_dist.grammar import Grammar
from static_dist.retrieval import _rules
from static_dist.retrieval._batching import WIDTHS, Batch
from static_dist.retrieval._fit import check_same_ids, withhold
from static_dist.retrieval._request_values import MAX_ITEM_IDS, MAX_PROMPT_TOKENS
from static_dist.retrieval._requests import ReadyRequest, Request, Work, parse_request
from static_dist.retrieval._retriever import Retriever
from static_dist.retrieval._stages import RunningBatch, Stages
from static_dist.retrieval.answers._results import Answer
from static_dist.retrieval.backends._sources import PathName, check_same_tokenizer

DEFAULT_BATCH_SIZE = 16

_Shape = tuple[object, ...]  # equal for batches that one compiled program serves


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingLimits:
    max_prompt_tokens: int = 256
    max_exclude: int = 1024
    spare: int = 1024  # as in `sharding.place`, beyond the additions that are pending when an index is placed
    headroom: float = 0.2  # as in `sharding.place`

    def __post_init__(self) -> None:
        check_integer("max_prompt_tokens", self.max_prompt_tokens, 1, MAX_PROMPT_TOKENS)
        check_integer("max_exclude", self.max_exclude, 1, MAX_ITEM_IDS)
        check_integer("spare", self.spare, 0, MAX_ADDED)


class ServingRetriever(Retriever):
    """Its first searches come in up to three prompt widths and three batch sizes, each with no rules and with all.

    Rarer work has one shape each, with the widest prompt and all rules: a wider beam, items as candidates, and
    texts as candidates. The seed and the `number` given to `_check` fix a request's draws.
    """

    def __init__(self, index: PathName | Index | Grammar, *, limits: ServingLimits, **keywords: Any):
        self._limits = limits
        self._max_prompt_tokens = limits.max_prompt_tokens
        self._warm_shapes: set[_Shape] = set()  # shared by the retrievers that share compiled programs
        if keywords.get("batch_size") is None:
            keywords["batch_size"] = DEFAULT_BATCH_SIZE
        super().__init__(index, **keywords)
        self._choose_shapes()

    def _place(self, allowed: Index | Grammar, mesh: Mesh, **room: Any) -> Constraint:
        if isinstance(allowed, Index):
            spare = min(MAX_ADDED, allowed._contents.num_added + self._limits.spare)
            room = {"spare": spare, "headroom": self._limits.headroom}
        return super()._place(allowed, mesh, **room)

    def _choose_shapes(self) -> None:
        widest = min(self._limits.max_prompt_tokens, self._model.max_prompt_tokens)
        self._widths = [*(width for width in (widest // 4, widest // 2) if width >= WIDTHS[0]), widest]
        least = self._batcher.row_multiple
        self._batch_size = self._batcher.rows()
        between = least * round(math.sqrt(self._batch_size / least))
        self._row_counts = sorted(
            {least, between if self._batch_size >= 8 * least else least, self._batch_size}
        )
        self._all_rules = _rules.kinds_possible(
            self._constraint, boosts=self._obstacle_to_boosts() is None, max_exclude=self._limits.max_exclude
        )

    def _obstacle_to_boosts(self) -> str | None:
        """Leaving boosts out of the programs makes them quicker to compile and to run."""
        if self._index is not None and not self._index.fields:
            return "a served index that has no fields"
        return super()._obstacle_to_boosts()

    def _rule_cache(self) -> dict[str, int]:
        """The hits, misses and bytes of the host's cache of filters and boosts."""
        return _rules.cache_counts(self._constraint)

    def _is_short(self, ready: ReadyRequest, answer: Answer) -> bool:
        """Whether a search gave fewer results than it could have, as when a request's rules leave few items."""
        most = self._batcher.widening.default_k or self._task.options["num_samples"]
        return ready.work is Work.SEARCH and len(answer["results"]) < min(ready.request.k or most, most)

    # Requests and batches.

    def _make_ready(self, request: Request, number: int) -> ReadyRequest:
        """The request keeps its rules, so that its batch never waits for them to be worked out again."""
        ready = self._with_prompt(request, number % 2**32)
        return _rules.prepared(self._constraint, ready, self._limits.max_exclude)

    def _take(self, waiting: Sequence[ReadyRequest]) -> Batch:
        """The first of `waiting`, and as many of the others as can share its batch."""
        first = waiting[0]
        alike = (ready for ready in waiting if ready.program == first.program)
        members = list(itertools.islice(alike, self._rows_for(first)[-1]))
        return self._batch_of(members[: _rules.count_fitting(self._constraint, members)])

    def _rows_for(self, ready: ReadyRequest) -> list[int]:
        if ready.work is not Work.SEARCH:
            return self._row_counts[:1]
        return [self._batcher.rows(ready.widenings)] if ready.widenings else self._row_counts

    def _batch_of(self, members: Sequence[ReadyRequest]) -> Batch:
        first = members[0]
        is_common = first.program == (Work.SEARCH, 0)
        longest = max(len(ready.tokens) for ready in members)
        is_plain = is_common and _rules.kinds_used(members) == _rules.NO_RULES
        return Batch(
            requests=members,
            rows=next(rows for rows in self._rows_for(first) if rows >= len(members)),
            width=next(width for width in self._widths if width >= longest)
            if is_common
            else self._widths[-1],
            rule_kinds=_rules.NO_RULES if is_plain else self._all_rules,
            beam_size=self._batcher.widening.beam_size(first.widenings),
        )

    def _pack(self, batch: Batch) -> bytes:
        """For another process. It gets the tokens, since a chat template may read the clock."""
        packed = [
            [ready.request.to_json(), ready.tokens.tolist(), ready.number, ready.widenings]
            for ready in batch.requests
        ]
        return json.dumps(packed).encode()

    def _unpack(self, data: bytes) -> Batch:
        members = []
        for fields, tokens, number, widenings in json.loads(data):
            request = parse_request(json.loads(fields), self._index)
            ready = self._without_rules(request, np.array(tokens, np.int32), number)
            ready = _rules.prepared(self._constraint, ready, self._limits.max_exclude)
            members.append(dataclasses.replace(ready, widenings=widenings))
        return self._batch_of(members)

    # Compiling.

    @property
    def _is_warm(self) -> bool:
        return not self._warm_up_batches()

    def _warm_up(self) -> int:
        """After this, nothing is compiled. It returns the number of shapes that were new."""
        batches = self._warm_up_batches()
        for batch in batches:
            self._dispatch(batch).wait()
        return len(batches)

    def _warm_up_batches(self) -> list[Batch]:
        """A batch of each shape that has not been dispatched yet."""
        batches = {_shape(batch): batch for batch in map(self._batch_of, self._examples())}
        return [batch for shape, batch in batches.items() if shape not in self._warm_shapes]

    def _examples(self) -> Iterator[list[ReadyRequest]]:
        """The requests for a batch of every shape."""
        plain = Request()
        ruled = _rules.request_using(self._all_rules)
        for request, width in itertools.product((plain, ruled), self._widths):
            for rows in self._row_counts:
                yield [ReadyRequest(request, np.zeros(width, np.int32), 0)] * rows
        short = ReadyRequest(ruled, np.zeros(1, np.int32), 0)
        for widenings in range(1, len(self._batcher.widening.beam_sizes)):
            yield [dataclasses.replace(short, widenings=widenings)]
        if self._task.reasoning is not None:
            return
        if self._index is not None:
            ids = np.zeros((1, self._index.length), np.int32)
            yield [dataclasses.replace(short, work=Work.SCORE_IDS, to_score=ids)]
        if self._settings.tokenizer is not None and self._model.text_room is not None:
            texts = np.zeros((1, self._model.text_room.length), np.int32)
            with_text = Request(candidates=[{"text": ""}])
            yield [dataclasses.replace(short, request=with_text, work=Work.SCORE_TEXTS, to_score=texts)]

    def _compile(self, batch: Batch) -> None:
        """Compiles the batch's program and runs nothing, so another thread may be dispatching meanwhile."""
        # The same kinds of rules give the same program, and with none in use, none is sent to the devices.
        requests = [dataclasses.replace(ready, request=Request(), rules=None) for ready in batch.requests]
        batch = dataclasses.replace(batch, requests=requests)
        self._model.backend.compile(batch, self._searched(batch))

    def _dispatch(self, batch: Batch) -> RunningBatch:
        running = super()._dispatch(batch)
        if _shape(batch) not in self._warm_shapes:
            self._finish(running)  # reading a result may compile too
            self._warm_shapes.add(_shape(batch))
        return running

    # Another index.

    def _with_index(self, index: Index) -> Self:
        """A retriever for `index`, with the same weights. This one keeps working, and no collective is run.

        If the index fits the room that was left, only what has changed is sent to the devices, and the compiled
        programs are shared. Otherwise it is placed anew, and the result needs warming up.
        """
        if not isinstance(self._constraint, IndexConstraint):
            raise ValueError("only an index can be replaced, and this retriever has a grammar")
        if index.end_token != self._constraint.end_token:
            raise ValueError(
                f"the new index's end token is {index.end_token}, not {self._constraint.end_token}; start again for it"
            )
        if self._settings.tokenizer is not None:
            check_same_tokenizer(index, self._settings.tokenizer.source)
        options, widening = self._strategy.check(index.length)
        task = dataclasses.replace(self._task, allowed=index, options=options)
        model = self._model.refit(self._model, task)
        if self._index is not None and self._decode is None:  # a text means what it says, whoever has it
            check_same_ids(self._index, self._model.code_tokens, index, model.code_tokens)
        spellable, withheld = withhold(index, model.code_tokens)
        try:
            constraint: Constraint = self._constraint.swap(spellable)
        except DamagedIndexError:
            raise
        except ValueError:
            constraint = self._place(spellable, self._task.mesh)

        other = copy.copy(self)
        Stages.__init__(other, task, model, self._settings, widening, constraint, withheld)
        other._choose_shapes()
        if model.backend is not self._model.backend or _signature(constraint) != _signature(self._constraint):
            other._warm_shapes = set()
        return other


def _shape(batch: Batch) -> _Shape:
    return batch.work, batch.rows, batch.width, batch.rule_kinds, batch.beam_size


def _signature(constraint: Constraint) -> object:
    """All that a compiled program knows of a constraint."""
    arrays, structure = jax.tree.flatten(constraint)
    return structure, [array.shape for array in arrays], check_constraint(constraint)._needed_codes()
