"""How long a search takes to compile, for each mix of features.

python -m benchmarks.compiling --catalog=beauty_rqvae.json

Times are CPU seconds from tracing to the compiled program, with no cache. The model is a table lookup, so all of
the time is the search's own.
"""

import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import static_dist as sd
from benchmarks import report, workloads
from static_dist import sharding

_MIXES = ("plain", "subsets", "exclusions", "live, spare=0", "live, spare=1000", "where", "boost", "all")
_BATCH = 2
_BEAMS = 20

_CATALOG = flags.DEFINE_string(
    "catalog", None, "A JSON file of IDs by item; by default 12,000 synthetic ones."
)
_ONLY = flags.DEFINE_multi_enum("mix", _MIXES, _MIXES, "The mixes to compile.")
_QUICK = flags.DEFINE_bool("quick", False, "Only the first mix and the last.")


def constraint_for(mix: str, ids: np.ndarray, with_boost: bool) -> sd.Constraint:
    """`all` has every feature, but for the boost where sampling refuses it."""
    rows = np.arange(len(ids))
    subsets = {"even": rows % 2 == 0} if mix in ("subsets", "all") else None
    index = sd.build_index(ids, subsets=subsets, fields={"price": rows % 100})
    spare = {"live, spare=0": 0, "live, spare=1000": 1000, "all": 1000}.get(mix)
    constraint = sharding.place(index, spare=spare)
    rules: dict[str, Any] = {}
    if subsets:
        rules["subsets"] = ["even", None]
    if mix in ("exclusions", "all"):
        rules["exclude"] = [[0, 2], [1]]
    if mix in ("where", "all"):
        rules["where"] = ["price < 50", None]
    if mix in ("boost", "all") and with_boost:
        rules["boost"] = ["price / 100", None]
    return constraint.restrict(**rules) if rules else constraint


def compile_seconds(search: Callable[..., sd.SearchResult], constraint: sd.Constraint) -> float:
    """It also runs the search, and checks that every result is in the catalog."""
    table, first_logits = workloads.lookup_model(constraint.vocab_size, _BATCH)

    def run(table: jax.Array, constraint: sd.Constraint, first_logits: jax.Array) -> sd.SearchResult:
        return search(workloads.lookup_step, table, (), constraint, first_logits)

    jax.clear_caches()
    started = time.process_time()
    compiled = jax.jit(run).lower(table, constraint, first_logits).compile()
    seconds = time.process_time() - started
    result = compiled(table, constraint, first_logits)
    if not all(items for request in constraint.items(result.tokens) for items in request):
        raise AssertionError("a result is not among the items that its request allows")
    return seconds


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    if _CATALOG.value:
        ids = np.array(list(json.loads(Path(_CATALOG.value).read_bytes()).values()))
    else:
        ids = workloads.clustered(12_000)[:, :4] % 256
    beam_search = functools.partial(sd.beam_search, beam_size=_BEAMS)
    sample = functools.partial(sd.sample, key=0, num_samples=_BEAMS)
    plain = constraint_for("plain", ids, with_boost=False)
    compile_seconds(
        functools.partial(sd.beam_search, beam_size=1), plain
    )  # the first compilation has set-up costs

    rows = []
    for mix in (_MIXES[0], _MIXES[-1]) if _QUICK.value else _ONLY.value:
        row: dict[str, Any] = {"mix": mix}
        row["beam_search_s"] = compile_seconds(beam_search, constraint_for(mix, ids, with_boost=True))
        row["× first row"] = row["beam_search_s"] / (rows[0] if rows else row)["beam_search_s"]
        if mix != "boost":
            row["sample_s"] = compile_seconds(sample, constraint_for(mix, ids, with_boost=False))
            row["× first sample"] = row["sample_s"] / (rows[0] if rows else row)["sample_s"]
        rows.append(row)
    print(report.table(rows))


if __name__ == "__main__":
    app.run(main)
