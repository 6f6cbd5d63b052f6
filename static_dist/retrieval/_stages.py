"""The stages from a request to its answer: checking, dispatching a batch, and collecting its result."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from static_dist._constraint import Constraint
from static_dist._hub import PromptTokenizer, load_tokenizer
from static_dist._index import Index
from static_dist._trie import IndexConstraint
from static_dist.grammar import Grammar
from static_dist.retrieval import _rules
from static_dist.retrieval._batching import Batch, Batcher
from static_dist.retrieval._fit import Withheld
from static_dist.retrieval._requests import ReadyRequest, Request, Work, parse_request
from static_dist.retrieval._strategy import Widening
from static_dist.retrieval.answers._results import Answer, Outcome, ResultWriter
from static_dist.retrieval.answers._scored import RunningScores
from static_dist.retrieval.answers._searched import RunningSearch
from static_dist.retrieval.backends._backend import LoadedModel, Task
from static_dist.retrieval.backends._jax import request_axes
from static_dist.retrieval.prompts._candidates import id_array, text_array
from static_dist.retrieval.prompts._history import HistoryFormat, HistorySpeller
from static_dist.retrieval.prompts._prompt_maker import PromptMaker

RunningBatch = RunningSearch | RunningScores


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostSettings:
    """What stays the same when the index changes."""

    tokenizer: PromptTokenizer | None
    history_format: HistoryFormat
    allow_empty_prompt: bool
    batch_size: int | None
    max_prompt_tokens: int | None


class Stages:
    """A placed index and a loaded model. No stage changes them, so a caller may schedule the stages itself."""

    def __init__(
        self,
        task: Task,
        model: LoadedModel,
        settings: HostSettings,
        widening: Widening,
        constraint: Constraint,
        withheld: Withheld,
    ):
        self._task = task
        self._model = model
        self._settings = settings
        self._constraint = constraint
        self._withheld = withheld
        self._index = task.allowed if isinstance(task.allowed, Index) else None
        self._decode = _text_decoder(task.allowed, model, settings.tokenizer)
        placed = constraint.index if isinstance(constraint, IndexConstraint) else None
        self._writer = ResultWriter(index=placed, end_token=task.allowed.end_token, decode=self._decode)
        history = None
        if self._index is not None:
            history = HistorySpeller(
                index=self._index,
                format=settings.history_format,
                code_tokens=model.code_tokens,
                tokenizer=settings.tokenizer,
                decode=self._decode,
            )
        self._prompts = PromptMaker(
            tokenizer=settings.tokenizer,
            history=history,
            ending=model.prompt_ending,
            vocab_size=model.vocab_size,
            max_tokens=model.max_prompt_tokens,
            limit=settings.max_prompt_tokens,
            allow_empty=settings.allow_empty_prompt,
        )
        splits = math.prod(task.mesh.shape[axis] for axis in request_axes(task.mesh))
        self._batcher = Batcher(
            batch_size=settings.batch_size or 2 * splits,
            row_multiple=splits,
            max_width=model.max_prompt_tokens,
            widening=widening,
        )

    @property
    def _is_exact(self) -> bool:
        return self._batcher.widening.is_exact

    @property
    def _samples(self) -> bool:
        return "seed" in self._task.options

    # Checking. It is thread-safe, and touches no device.

    def _check(self, fields: object, number: int = 0) -> ReadyRequest:
        """A request that passes cannot fail its batch."""
        return self._make_ready(parse_request(fields, self._index), number)

    def _make_ready(self, request: Request, number: int) -> ReadyRequest:
        """The part of `_check` that needs the tokenizer, the model and the placed index."""
        ready = self._with_prompt(request, number)
        # There may be any number of requests, so only the cache keeps their filters until their batches are due.
        return _rules.released(_rules.prepared(self._constraint, ready))

    def _with_prompt(self, request: Request, number: int) -> ReadyRequest:
        beside_texts = self._model.text_room if request.candidate_texts else None
        tokens, skipped = self._prompts.tokens(
            request, beside_texts.max_prompt_tokens if beside_texts else None
        )
        return dataclasses.replace(self._without_rules(request, tokens, number), history_skipped=skipped)

    def _without_rules(self, request: Request, tokens: np.ndarray, number: int) -> ReadyRequest:
        if request.boost is not None and (obstacle := self._obstacle_to_boosts()):
            raise ValueError(f"boost cannot go with {obstacle}")
        if request.candidates is None:
            if request.max_per is not None and self._samples:
                raise ValueError("max_per chooses among ranked beams, so it cannot go with sampling")
            return ReadyRequest(request, tokens, number)
        self._refuse_reasoning("candidates")
        if self._index is not None and not request.candidate_texts:
            ids = np.unique(id_array(self._index, request.candidate_items)[1], axis=0)
            return ReadyRequest(request, tokens, number, work=Work.SCORE_IDS, to_score=ids)
        texts = text_array(
            request.candidate_texts,
            prompt_length=len(tokens),
            model=self._model,
            tokenizer=self._settings.tokenizer,
            end_token=self._task.allowed.end_token if self._decode else None,
        )
        return ReadyRequest(request, tokens, number, work=Work.SCORE_TEXTS, to_score=texts)

    def _obstacle_to_boosts(self) -> str | None:
        if self._samples:
            return "sampling"
        return "length_penalty" if self._task.options["length_penalty"] else None

    def _refuse_reasoning(self, feature: str) -> None:
        if self._task.reasoning is not None:
            raise ValueError(
                f"{feature} cannot go with reasoning_delimiter: a score depends on the reasoning"
            )

    # Running one batch. Every process of a job must dispatch the same batches in the same order.

    def _dispatch(self, batch: Batch) -> RunningBatch:
        """Starts the work. With JAX, it does not wait for the result."""
        given_to_model = self._searched(batch)
        if batch.work is not Work.SEARCH:
            parts = self._model.backend.score(batch, given_to_model)
            return RunningScores(batch=batch, parts=parts, constraint=self._constraint)
        assert given_to_model is not None
        return RunningSearch(
            batch=batch,
            result=self._model.backend.search(batch, given_to_model),
            constraint=self._constraint,
            searched=given_to_model,
            reasoning=self._task.reasoning,
            default_k=self._batcher.widening.default_k,
        )

    def _searched(self, batch: Batch) -> Constraint | None:
        """The constraint of all that the model writes."""
        if batch.work is Work.SCORE_TEXTS:
            return None
        constraint = _rules.restricted(self._constraint, batch.row_requests(), batch.rule_kinds)
        if self._task.reasoning is None:
            return constraint
        return self._task.reasoning.before(constraint, self._model.code_tokens, self._model.vocab_size)

    def _finish(self, running: RunningBatch) -> list[Outcome | ReadyRequest]:
        """For each request, its outcome; or the request again, if it must be searched with a wider beam."""

        def judged(outcome: Outcome) -> Outcome | ReadyRequest:
            ready = outcome.ready
            if outcome.is_settled or not self._batcher.widening.can_widen(ready.widenings):
                return outcome
            return dataclasses.replace(ready, widenings=ready.widenings + 1)

        return [judged(outcome) for outcome in running.outcomes(self._writer)]

    def _collect(self, running: RunningBatch) -> list[Answer | ReadyRequest]:
        """As `_finish`, with only the answer of an outcome."""
        return [each.answer if isinstance(each, Outcome) else each for each in self._finish(running)]

    # Running a list of requests.

    def _outcomes(self, requests: Sequence[ReadyRequest], start: int = 0) -> Iterator[Outcome]:
        """Those of `requests[start:]`, each as soon as all before it are known. The numbers must ascend."""
        batcher = self._batcher.for_count(len(requests))
        # Every batch gets the rules that any request uses, so that one program serves them all.
        rule_kinds = _rules.kinds_used(requests)
        for window in batcher.windows(requests, start):
            due = collections.deque(
                ready.number for ready in window if ready.number >= requests[start].number
            )
            batches = batcher.batches(window, rule_kinds)
            if not self._is_exact:  # or else the answered requests decide who shares a wider search
                batches = [
                    batch for batch in batches if any(ready.number >= due[0] for ready in batch.requests)
                ]
            known: dict[int, Outcome] = {}
            while batches:
                unsettled = []
                for running in self._run(batches):
                    for each in self._finish(running):
                        if isinstance(each, Outcome):
                            known[each.ready.number] = _without_edge_values(each)
                        else:
                            unsettled.append(_rules.released(each))
                    while due and due[0] in known:
                        yield known.pop(due.popleft())
                batches = batcher.batches(unsettled, rule_kinds)

    def _run(self, batches: Iterable[Batch]) -> Iterator[RunningBatch]:
        """Each batch once the devices have finished it, and have been given the next."""
        running = None
        for batch in batches:
            waiting = [_rules.prepared(self._constraint, ready) for ready in batch.requests]
            while waiting:
                count = _rules.count_fitting(self._constraint, waiting)
                if running is not None:
                    running.wait()  # two never run at once
                following = self._dispatch(dataclasses.replace(batch, requests=waiting[:count]))
                if running is not None:
                    yield running
                running = following
                waiting = waiting[count:]
        if running is not None:
            yield running


def _without_edge_values(outcome: Outcome) -> Outcome:
    return dataclasses.replace(outcome, ready=_rules.released(outcome.ready))


def _text_decoder(
    allowed: Index | Grammar, model: LoadedModel, tokenizer: PromptTokenizer | None
) -> Callable[[Sequence[int]], str] | None:
    """What gives an answer's text; None unless its codes are the tokenizer's own tokens."""
    reading = allowed._reading if isinstance(allowed, Index) else None
    # An index that was built from arrays does not say what they were, but texts vary in length.
    is_text = allowed.end_token is not None or (reading is not None and reading.tokenizer is not None)
    if tokenizer is None or not is_text or not model.code_tokens.is_identity:
        return None
    # Any end token will do for decoding, and the checkpoint need not name one.
    return load_tokenizer(tokenizer.source, allowed.end_token or 0).decode
