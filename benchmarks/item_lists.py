"""A beam search for lists of five items, against one with no constraint, under the bundled small transformer.

python -m benchmarks.item_lists

In the last catalog every item has two IDs, so the host is asked at each step. It keeps its answers for a batch, so
every call here gets a new constraint.
"""

import argparse
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import static_dist as sd
from benchmarks import report
from static_dist import sharding
from static_dist._search import unconstrained_search
from static_dist.retrieval import untrained_model

_COUNT = 5
_LENGTH = 4
_CODES = 256


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    count = parser.parse_args(arguments).items
    print(report.use_platform("cpu"))
    rng = np.random.default_rng(0)
    ids = rng.integers(0, _CODES, (count, _LENGTH))
    model = untrained_model(_COUNT * _LENGTH, _CODES)
    logits, params, cache = jax.jit(model.prefill)(
        model.params, rng.integers(0, _CODES, (2, 16)), np.full(2, 16)
    )

    def lists_of(item_ids: np.ndarray) -> Any:
        placed = sharding.place(sd.build_index(ids, _CODES, item_ids=item_ids))

        def search() -> None:
            lists = sd.list_of(placed, _COUNT)
            assert sd.beam_search(model.step, params, cache, lists, logits, beam_size=20).valid.all()

        return search

    free = jax.jit(functools.partial(unconstrained_search, model.step, length=_COUNT * _LENGTH, beam_size=20))
    cases = {
        "no constraint": lambda: jax.block_until_ready(free(params, cache, logits)),
        "one ID an item": lists_of(np.arange(count)),
        "two IDs an item": lists_of(np.arange(count) // 2),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(8):
        for name, search in cases.items():
            started = time.process_time()
            search()
            times[name].append(time.process_time() - started)
    medians = {name: float(np.median(taken[1:])) for name, taken in times.items()}
    rows = [
        {
            "search": name,
            "CPU ms": 1000 * median,
            "ratio": median / medians["no constraint"],
            "first call, s": times[name][0],
        }
        for name, median in medians.items()
    ]
    print(report.table(rows))


if __name__ == "__main__":
    main()
