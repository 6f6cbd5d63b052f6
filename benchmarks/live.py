"""The cost of subsets, exclusions and updates, on the uniform catalog."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import static_dist as sd
from benchmarks import methods, workloads
from benchmarks.timing import Case
from benchmarks.workloads import VOCAB_SIZE
from static_dist import sharding

_EXCLUDED = 100
_ROUNDS = 10


def _halves(count: int, subsets: int) -> dict[str, np.ndarray]:
    """Subsets that each hold a random half of the items."""
    words = np.random.default_rng(2).integers(0, 2**32, count, np.uint32)
    return {f"s{number}": words & 1 << number != 0 for number in range(subsets)}


def _index(count: int, subsets: int) -> sd.Index:
    return sd.build_index(workloads.uniform(count), VOCAB_SIZE, subsets=_halves(count, subsets))


def _timed(call: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return jax.block_until_ready(call()), 1000 * (time.perf_counter() - started)


def update_rows(count: int) -> list[dict[str, Any]]:
    """Ten updates in a row. At 20M items each removes 10,000 and adds 10,000."""
    rows = []
    size = count // 2000
    removed = np.random.default_rng(3).choice(count, (_ROUNDS, size), replace=False)
    for subsets in (0, 7, 31):
        index = _index(count, subsets)
        held = sum(leaf.nbytes for leaf in jax.tree.leaves(sharding.place(index)))
        constraint = sharding.place(index, spare=_ROUNDS * size)
        times = []
        for seed, remove in enumerate(removed, 1):
            changes = {
                "add": workloads.uniform(size, seed),
                "subsets": _halves(size, subsets),
                "remove": remove,
            }
            constraint, taken = _timed(functools.partial(constraint.update, **changes))
            times.append(taken)
        restrict = functools.partial(
            constraint.restrict, exclude=np.arange(2 * _EXCLUDED).reshape(2, -1) * 97
        )
        figures = {
            "bytes_an_item": held / count,
            "update_ms": float(np.median(times)),
            "slowest_update_ms": max(times),
        }
        restrict_ms = float(np.median([_timed(restrict)[1] for _ in range(_ROUNDS)]))
        rows.append({"setting": f"{subsets} subsets", **figures, "restrict_ms": restrict_ms})
    return rows


def search_cases(count: int) -> list[Case]:
    """Each request excludes its own best results. At 20M items, 100,000 additions are pending."""
    model = workloads.lookup_model(VOCAB_SIZE, 2)
    pending = count // 200
    search = functools.partial(methods.ours, beam_size=70)
    index = _index(count, 7)
    ruled = sharding.place(index)
    live = sharding.place(index, spare=pending).update(
        add=workloads.uniform(pending, 1), subsets=_halves(pending, 7)
    )
    names = ["s0", "s1"]
    batch = live.restrict(subsets=names)
    best = batch.items(methods.ours(batch, *model, _EXCLUDED).tokens)
    exclude = [[item for items in request for item in items] for request in best]
    constraints = {
        "subsets stored, none used": ruled,
        "a subset": ruled.restrict(subsets=names),
        "a subset and exclusions": ruled.restrict(subsets=names, exclude=exclude),
        "a subset, exclusions and additions": live.restrict(subsets=names, exclude=exclude),
    }
    cases = [Case(setting, methods.OURS, search, (each, *model)) for setting, each in constraints.items()]
    ids = np.concatenate([workloads.uniform(count), workloads.uniform(pending, 1)])
    kept = np.concatenate([_halves(size, 1)["s0"] for size in (count, pending)])
    kept[exclude[0]] = False
    rebuilt = search(sharding.place(sd.build_index(ids[kept], VOCAB_SIZE)), *model)
    np.testing.assert_array_equal(cases[-1].output.tokens[0], rebuilt.tokens[0])
    return cases
