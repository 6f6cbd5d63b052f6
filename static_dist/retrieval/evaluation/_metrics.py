"""Ranking metrics for one answer, and their means with intervals. Item ids are compared as text."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from static_dist.retrieval._request import Result

_Z = statistics.NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    """A mean over the requests, and its 95% interval."""

    mean: float
    low: float
    high: float


def items_of(result: Mapping[str, Any]) -> list[str]:
    """A text among a request's candidates is in no index, and stands for itself."""
    return list(map(str, result["items"])) if "items" in result else [result["text"]]


def ranked_items(results: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Each item once, best first, with the number of the first result that holds it."""
    first_result: dict[str, int] = {}
    for number, result in enumerate(results):
        for item in items_of(result):
            first_result.setdefault(item, number)
    return first_result


def answer_metrics(
    results: Sequence[Mapping[str, Any]], targets: set[str], ks: Sequence[int]
) -> dict[str, float]:
    """Each item takes a place, except in `id_recall`, where all the items of an ID take one together."""
    ranks = [rank for rank, item in enumerate(ranked_items(results), 1) if item in targets]
    items_by_id: dict[tuple[int, ...], set[str]] = {}
    for entry in (entry for result in results for entry in result.get("list", [result])):
        items_by_id.setdefault(tuple(entry["tokens"]), set()).update(items_of(entry))
    metrics: dict[str, float] = {}
    for k in ks:
        hits = [rank for rank in ranks if rank <= k]
        best_hits = range(1, min(k, len(targets)) + 1)
        in_first_ids = targets.intersection(
            item for items in list(items_by_id.values())[:k] for item in items
        )
        metrics |= {
            f"recall@{k}": len(hits) / len(targets),
            f"ndcg@{k}": _discounted_gain(hits) / _discounted_gain(best_hits),
            f"mrr@{k}": 1 / hits[0] if hits else 0.0,
            f"id_recall@{k}": len(in_first_ids) / len(targets),
        }
    return metrics


def _discounted_gain(ranks: Iterable[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)


def share_found(results: Sequence[Mapping[str, Any]], best: Sequence[Result], k: int) -> float:
    """How many of the first `k` items of `best` are among the first `k` of `results`. Of no items, all are."""
    wanted = list(ranked_items(best))[:k]
    return len(set(wanted).intersection(list(ranked_items(results))[:k])) / len(wanted) if wanted else 1.0


def estimate(values: Sequence[float]) -> Estimate:
    """Wilson's interval, for values from 0 to 1. Unlike the normal one, it is honest about a mean of 0 or 1.

    Values between 0 and 1 vary less than coin tosses of the same mean, and count as that many more tosses.
    """
    mean = float(np.mean(values))
    tosses = len(values) * (mean * (1 - mean) / np.var(values) if np.ptp(values) else 1)
    pull = _Z**2 / tosses
    center = (mean + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    low = float(np.clip(center - radius, 0, mean))
    high = float(np.clip(center + radius, mean, 1))
    return {"mean": mean, "low": low, "high": high}
