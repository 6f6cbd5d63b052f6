"""Builds a large uniform catalog on disk, searches it on 8 simulated devices, and checks the results.

python -m benchmarks.scale --items=1e9 --memory_limit=4GB
"""

import functools
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import static_dist as sd
from benchmarks import building, methods, timing, workloads
from benchmarks.workloads import LENGTH, VOCAB_SIZE
from static_dist import sharding

_ITEMS = flags.DEFINE_float("items", 1e9, "How many IDs.", lower_bound=1)
_MEMORY = flags.DEFINE_string("memory_limit", "4GB", "For the build.")
_FOLDER = flags.DEFINE_string(
    "folder", ".", "Where the index is kept until the end. Free disk is checked first."
)
_CHUNK_ROWS = 1_000_000
_BATCH = 16
_BEAMS = 70
_SAMPLE = 4096
_REFERENCE_ITEMS = 20_000_000


def chunks(count: int) -> Iterator[np.ndarray]:
    """The catalog. Chunk n comes from seed n, so the input can be read again without being stored."""
    for seed, start in enumerate(range(0, count, _CHUNK_ROWS)):
        yield workloads.uniform(min(_CHUNK_ROWS, count - start), seed)


def input_rows(count: int, rows: np.ndarray) -> np.ndarray:
    found = np.empty((len(rows), LENGTH), np.int32)
    for number, chunk in enumerate(chunks(count)):
        here = rows // _CHUNK_ROWS == number
        found[here] = chunk[rows[here] % _CHUNK_ROWS]
    return found


def build(count: int, path: str, memory_limit: str) -> float:
    started = time.perf_counter()
    options = {"memory_limit": memory_limit, "num_items": count, "progress": True}
    sd.build_index_on_disk(chunks(count), path, vocab_size=VOCAB_SIZE, **options)
    return time.perf_counter() - started


@jax.jit
def reachable(constraint: sd.Constraint, ids: jax.Array) -> jax.Array:
    """Whether the masks on the devices allow each of `ids` [batch, beams, L], token by token."""

    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        allowed = jax.numpy.take_along_axis(constraint.mask(state), tokens[..., None], axis=2)
        return constraint.advance(state, tokens), allowed

    return jax.lax.scan(step, constraint.start(*ids.shape[:2]), ids.transpose(2, 0, 1))[1].all((0, 3))


def check(index: sd.Index, constraint: sd.Constraint, result: sd.SearchResult) -> int:
    """Every result is the input row that it names, and sampled rows are reachable. Returns the results' count."""
    found = result.tokens.reshape(-1, LENGTH)
    named = np.array([items[0] for items in index.items_batch(found)])
    sample = np.random.default_rng(0).integers(0, index.num_items, _SAMPLE)
    expected, sampled = np.split(input_rows(index.num_items, np.append(named, sample)), [len(found)])
    np.testing.assert_array_equal(found, expected)
    listed = [row in items for row, items in zip(sample, index.items_batch(sampled), strict=True)]
    if not all(listed) or not reachable(constraint, sampled.reshape(_BATCH, -1, LENGTH)).all():
        raise AssertionError("an ID of the input cannot be reached")
    return len(found)


def main(_: Sequence[str]) -> None:
    count = int(_ITEMS.value)
    mesh = sharding.load_mesh("cpu-8")
    search = functools.partial(methods.ours, beam_size=_BEAMS)
    model = workloads.lookup_model(VOCAB_SIZE, _BATCH)
    with tempfile.TemporaryDirectory(prefix="index-", dir=_FOLDER.value) as folder:
        seconds, peak = building.measure(build, count, folder, _MEMORY.value)
        stored = sum(path.stat().st_size for path in Path(folder).rglob("*.bin"))
        figures = {"items": count, "build_s": seconds, "build_peak_gb": peak, "disk_gb": stored / 1e9}
        index = sd.load_index(folder)
        started = time.perf_counter()
        constraint = sharding.place(index, mesh)
        figures["place_s"] = time.perf_counter() - started
        held = sum(
            shard.data.nbytes for leaf in jax.tree.leaves(constraint) for shard in leaf.addressable_shards
        )
        figures["device_bytes_an_item"] = held / count
        small = sharding.place(
            sd.build_index(workloads.uniform(min(count, _REFERENCE_ITEMS)), VOCAB_SIZE), mesh
        )
        model = jax.device_put(model, jax.NamedSharding(mesh, jax.P()))
        cases = [timing.Case("", "", search, (placed, *model)) for placed in (constraint, small)]
        large, reference = timing.interleave(cases, 10 if count > _REFERENCE_ITEMS else 0)
        figures |= {"search_ms": large["ms"], "search_ms_at_20m_or_fewer": reference["ms"]}
        figures |= {"results_checked": check(index, constraint, cases[0].output), "sample_reached": _SAMPLE}
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    app.run(main)
