"""Fitting codebooks and encoding, against faiss's ResidualQuantizer with a beam of 1.

python -m benchmarks.semantic_ids [--items=1000000] [--vectors=items.parquet]
"""

import statistics
import time
from collections.abc import Sequence

import numpy as np
import pyarrow.parquet
from absl import app, flags

import static_dist as sd
from benchmarks import report

_ITEMS = flags.DEFINE_integer("items", 1_000_000, "Made-up vectors.")
_VECTORS = flags.DEFINE_string("vectors", None, "A Parquet file with a column `vector`, in place of those.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns of each method.")
_LEVELS = 3
_BITS = 8
_DIMENSIONS = 384
_BLOCK = 2**15


def made_up(count: int) -> np.ndarray:
    """Of length 1, in a tree of topics of uneven sizes, and with a variance that falls from axis to axis."""
    random = np.random.default_rng(0)
    scales = np.arange(1, _DIMENSIONS + 1, dtype=np.float32) ** -0.5
    axes = np.linalg.qr(random.standard_normal((_DIMENSIONS, _DIMENSIONS)))[0].astype(np.float32)
    topics = random.standard_normal((100, _DIMENSIONS), np.float32).repeat(100, 0)
    topics += 0.7 * random.standard_normal(topics.shape, np.float32)
    sizes = random.pareto(2, len(topics))
    vectors = np.empty((count, _DIMENSIONS), np.float32)
    for block in np.split(vectors, range(_BLOCK, count, _BLOCK)):
        chosen = topics[random.choice(len(topics), len(block), p=sizes / sizes.sum())]
        block[:] = ((chosen + 0.6 * random.standard_normal(block.shape, np.float32)) * scales) @ axes
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return vectors


def ours(vectors: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The seconds, the codebooks and the codes. The time is that of the whole index, with its last codes."""
    started = time.perf_counter()
    index = sd.build_index(vectors, 2**_BITS, levels=_LEVELS)
    seconds = time.perf_counter() - started
    return seconds, index.codebooks, np.array(index.history_ids(np.arange(len(vectors))))[:, :-1]


def faiss(vectors: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """It is given as large a sample as ours takes, since it would otherwise encode all vectors at each level."""
    import faiss

    started = time.perf_counter()
    quantizer = faiss.ResidualQuantizer(vectors.shape[1], _LEVELS, _BITS)
    quantizer.max_beam_size = 1
    size = min(len(vectors), 256 * 2**_BITS)
    quantizer.train(vectors[np.random.default_rng(0).choice(len(vectors), size, replace=False)])
    codes = np.concatenate([quantizer.compute_codes(block) for block in _blocks(vectors)])
    seconds = time.perf_counter() - started
    return seconds, faiss.vector_to_array(quantizer.codebooks).reshape(_LEVELS, 2**_BITS, -1), codes


def error(vectors: np.ndarray, codebooks: np.ndarray, codes: np.ndarray) -> float:
    """The mean squared distance from a vector to the sum of its codes' centroids."""
    blocks = zip(_blocks(vectors), _blocks(codes), strict=True)
    rests = (block - codebooks[np.arange(_LEVELS), own].sum(1) for block, own in blocks)
    return sum(float(np.square(rest).sum(dtype=float)) for rest in rests) / len(vectors)


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BLOCK, len(rows), _BLOCK))


def main(_: Sequence[str]) -> None:
    print(report.use_platform("cpu"))
    if _VECTORS.value:
        column = pyarrow.parquet.read_table(_VECTORS.value)["vector"]
        vectors = np.stack(column.to_numpy()).astype(np.float32)
    else:
        vectors = made_up(_ITEMS.value)
    turns = [[method(vectors) for method in (ours, faiss)] for _ in range(_ROUNDS.value)]
    rows: report.Rows = []
    for name, results in zip(("static_dist", "faiss"), zip(*turns, strict=True), strict=True):
        _, codebooks, codes = results[0]
        row = {
            "vectors": f"{len(vectors):,}",
            "method": name,
            "error": f"{error(vectors, codebooks, codes):.4f}",
        }
        row["distinct prefixes"] = f"{len(np.unique(codes, axis=0)):,}"
        rows.append(row | {"seconds": statistics.median(seconds for seconds, _, _ in results)})
    for row in rows:
        row["error, × faiss"] = f"{float(row['error']) / float(rows[1]['error']):.3f}"
        row["time, × faiss"] = row["seconds"] / rows[1]["seconds"]
    print(report.table(rows))


if __name__ == "__main__":
    app.run(main)
