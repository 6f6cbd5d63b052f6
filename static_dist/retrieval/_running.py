"""Takes a whole list of checked requests through an engine, in batches, and gives the outcomes in order."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from static_dist._rules import RuleKinds
from static_dist.retrieval._answers import Outcome, RunningBatch
from static_dist.retrieval._batching import WINDOW_BATCHES, Batch, Batcher, ReadyRequest, Work
from static_dist.retrieval._engine import Engine
from static_dist.retrieval.backends._backend import IdScores


def run_requests(
    engine: Engine,
    requests: Sequence[ReadyRequest],
    start: int = 0,
    *,
    repeatable: bool = False,
    among: Sequence[ReadyRequest] = (),
) -> Iterator[Outcome]:
    """Those of `requests[start:]`, each as soon as all before it are known. The numbers must ascend.

    Args:
      engine: runs each batch.
      requests: from its `check`.
      start: how many are answered already.
      repeatable: makes even the scores' last digits independent of `start` and of earlier calls. The cache of
        prompts, which affects them, then starts empty in each window.
      among: a longer list that these are a part of, and whose programs they use.
    """
    batcher, rule_kinds = _shapes_for(engine, among or requests)
    cache = engine.model.prompt_cache
    if cache and not cache.is_shared and not among:
        cache.clear()  # numbers are about to be used again
    for window in batcher.windows(requests, start):
        if cache and repeatable:
            cache.clear()
        due = collections.deque(ready.number for ready in window if ready.number >= requests[start].number)
        batches = batcher.batches(window, rule_kinds)
        widens = any(ready.exact for ready in window)
        # Answered requests decide who shares a wider search, and what is in the cache.
        if not widens and not cache:
            batches = [batch for batch in batches if any(ready.number >= due[0] for ready in batch.requests)]
        known: dict[int, Outcome] = {}
        for stretch in _held_together(engine, batches) if widens else [batches]:
            for outcome in _settle(engine, stretch, batcher):
                known[outcome.ready.number] = dataclasses.replace(outcome, ready=outcome.ready.released())
                while due and due[0] in known:
                    yield known.pop(due.popleft())


def stretches(engine: Engine, requests: Sequence[ReadyRequest]) -> Iterator[list[ReadyRequest]]:
    """Consecutive parts of a list, in each of which the requests can be run again with no prompt read twice."""
    rows = engine.batcher.rows()
    size = rows * WINDOW_BATCHES
    while requests:
        count = len(requests)
        if cache := engine.model.prompt_cache:
            held = cache.count_held(requests[:size], size)
            count = count if held == count else max(rows, held // rows * rows)
        yield list(requests[:count])
        requests = requests[count:]


def _held_together(engine: Engine, batches: list[Batch]) -> Iterator[list[Batch]]:
    """As `stretches`, for batches."""
    cache = engine.model.prompt_cache
    while batches:
        requests = [ready for batch in batches for ready in batch.requests]
        held = cache.count_held(requests, len(requests)) if cache else len(requests)
        ends = itertools.accumulate(len(batch.requests) for batch in batches)
        count = max(1, sum(end <= held for end in ends))
        yield batches[:count]
        batches = batches[count:]


def _settle(engine: Engine, batches: list[Batch], batcher: Batcher) -> Iterator[Outcome]:
    """The batches' outcomes, in any order. Requests that need a wider beam get it after the last."""
    while batches:
        unsettled = []
        for running in _in_turn(engine, batches):
            for each in engine.collect(running):
                if isinstance(each, Outcome):
                    yield each
                else:
                    unsettled.append(each.released())
        batches = batcher.batches(unsettled, batches[0].rule_kinds)


def _shapes_for(engine: Engine, requests: Sequence[ReadyRequest]) -> tuple[Batcher, RuleKinds]:
    """Every batch gets the rules that any request uses, so that one program serves them all."""
    return engine.batcher.for_count(len(requests)), RuleKinds.union(ready.rule_kinds for ready in requests)


def score_ids(
    engine: Engine,
    requests: Sequence[ReadyRequest],
    ids: Sequence[np.ndarray],
    among: Sequence[ReadyRequest] = (),
) -> Iterator[IdScores]:
    """For each request in order, the scores of its own `ids` [count, length] under its rules."""
    whole = map(engine.for_whole_pass, requests)  # a prefix's score says whether any item is left below it
    scored = [ready.scoring(Work.SCORE_IDS, own) for ready, own in zip(whole, ids, strict=True)]
    batcher, rule_kinds = _shapes_for(engine, among or requests)
    for window in batcher.windows(scored):
        found: dict[int, IdScores] = {}
        for running in _in_turn(engine, batcher.batches(window, rule_kinds)):
            found |= dict(
                zip((ready.number for ready in running.batch.requests), running.scores(), strict=True)
            )
        yield from (found[ready.number] for ready in window)


def _in_turn(engine: Engine, batches: Iterable[Batch]) -> Iterator[RunningBatch]:
    """Each batch once the devices have finished it, and have been given the next."""
    running = None
    for batch in batches:
        waiting = [engine.prepared(ready) for ready in batch.requests]
        while waiting:
            count = engine.count_fitting(waiting)
            if running is not None:
                running.wait()  # two never run at once
            following = engine.dispatch(dataclasses.replace(batch, requests=waiting[:count]))
            if running is not None:
                yield running
            running = following
            waiting = waiting[count:]
    if running is not None:
        yield running
