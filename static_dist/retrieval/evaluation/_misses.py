"""Why a target is not among an answer's first items."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from static_dist._rules import ItemRow
from static_dist._trie import IndexConstraint
from static_dist.retrieval._answers import Outcome, shortest
from static_dist.retrieval._batching import ReadyRequest
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._prompts import id_array
from static_dist.retrieval._request import ItemId, Request
from static_dist.retrieval._running import score_ids
from static_dist.retrieval.backends._backend import IdScores
from static_dist.retrieval.evaluation._metrics import ranked_items

Miss = dict[str, Any]

NOT_IN_INDEX = "not in the index"
RULED_OUT = "ruled out"
DROPPED = "dropped"
RANKED_LOW = "ranked low"
REASONS = (NOT_IN_INDEX, RULED_OUT, DROPPED, RANKED_LOW)
# Scoring an ID and searching for it sum the same numbers, but the model's products may round differently.
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Missed:
    """The targets that one answer lacks."""

    outcome: Outcome
    targets: list[ItemId]
    ids: np.ndarray  # int [count, length]: the targets' IDs
    owners: np.ndarray  # int [count]: whose each ID is, as a place in `targets`
    entry_score: float  # what an item must beat to be among the first k

    @classmethod
    def find(cls, placed: IndexConstraint, outcome: Outcome, best: Outcome, k: int) -> "_Missed":
        request = outcome.ready.request
        shown = list(ranked_items(outcome.answer["results"]))[:k]
        targets = [target for text, target in targets_of(request).items() if text not in shown]
        owners, ids = id_array(placed.index, [] if request.candidate_texts else targets)
        entry_score = _entry_score(best.answer["results"], request, k)
        return cls(outcome=outcome, targets=targets, ids=ids, owners=owners, entry_score=entry_score)


def targets_of(request: Request) -> dict[str, ItemId]:
    """Each target once, by its text."""
    return {str(target): target for target in request.target or ()}


def explain_misses(
    engine: Engine,
    outcomes: Sequence[Outcome],
    best: Sequence[Outcome],
    k: int,
    among: Sequence[ReadyRequest],
) -> Iterator[list[Miss]]:
    """The misses of each of `outcomes`. `best` has the same requests' answers from the widest search made."""
    assert engine.placed is not None
    all_missed = [_Missed.find(engine.placed, *pair, k) for pair in zip(outcomes, best, strict=True)]
    to_score = [missed for missed in all_missed if len(missed.ids)]
    all_scores = score_ids(
        engine, [missed.outcome.ready for missed in to_score], [missed.ids for missed in to_score], among
    )
    for missed in all_missed:
        if len(missed.ids):
            allowed = engine.placed.allowed_rows(engine.rules_of([missed.outcome.ready]), missed.ids)
            yield list(_explain_scored(missed, next(all_scores), allowed))
        else:
            request = missed.outcome.ready.request
            yield [
                {"target": target, "reason": _reason_without_id(request, target)} for target in missed.targets
            ]


def _entry_score(results: Sequence[dict[str, Any]], request: Request, k: int) -> float:
    holders = list(ranked_items(results).values())
    if len(holders) >= k:
        return results[holders[k - 1]]["score"]
    return results[-1]["score"] if len(results) == request.k else -np.inf


def _reason_without_id(request: Request, target: ItemId) -> str:
    if not request.candidate_texts:
        return NOT_IN_INDEX
    return RANKED_LOW if str(target) in request.candidate_texts else RULED_OUT


def _explain_scored(missed: _Missed, scores: IdScores, allowed: list[list[ItemRow]]) -> Iterator[Miss]:
    ready = missed.outcome.ready
    candidates = None if ready.request.candidates is None else set(map(str, ready.request.candidate_items))
    answered = ranked_items(missed.outcome.answer["results"])
    for number, target in enumerate(missed.targets):
        rows = np.flatnonzero(missed.owners == number)
        allowed_rows = [row for row in rows if any(str(each.item) == str(target) for each in allowed[row])]
        if not len(rows):
            yield {"target": target, "reason": NOT_IN_INDEX}
        elif not allowed_rows or (candidates is not None and str(target) not in candidates):
            yield {"target": target, "reason": RULED_OUT}
        else:
            row = max(allowed_rows, key=lambda row: scores.scores[row])
            score = scores.scores[row]
            if str(target) in answered or score == -np.inf or score < missed.entry_score - _ROUNDING:
                cause: Miss = {"reason": RANKED_LOW}
            else:
                cause = _why_not_found(missed.outcome, scores.prefix_scores[row])
            yield {"target": target, **cause, "score": shortest(score) if np.isfinite(score) else None}


def _why_not_found(outcome: Outcome, prefix_scores: np.ndarray) -> Miss:
    """For an ID that scores high enough, with the scores [length] of its prefixes."""
    # Where the beam was not full, the cutoff is -inf. A list of candidates has no beam at all.
    cutoffs = np.full_like(prefix_scores, -np.inf) if outcome.cutoffs is None else outcome.cutoffs
    shortfalls = cutoffs - prefix_scores
    if (shortfalls > _ROUNDING).any():
        return {"reason": DROPPED, "level": int(np.argmax(shortfalls > _ROUNDING))}
    if outcome.ready.request.max_per is not None:
        return {"reason": RULED_OUT}
    if (shortfalls > -_ROUNDING).any():  # it lost a tie for the beam's last place
        return {"reason": DROPPED, "level": int(np.argmax(shortfalls > -_ROUNDING))}
    return {"reason": RANKED_LOW}  # it lost a tie for the answer's last place
