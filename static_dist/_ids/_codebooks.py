"""Residual k-means: each level's code is the centroid nearest to what the levels before it leave of a vector.

Codebooks are float32 [levels, centroids, dimensions].
"""

from collections.abc import Iterator

import numpy as np

from static_dist._base import progress_bar

MOST_ROWS_A_CENTROID = 256  # a larger sample gives hardly better centroids
LEAST_ROWS_A_CENTROID = 8  # with fewer, a code would name an item and not a kind of item
_WIDTHS = 16
_ROUNDS = 3  # at each width
_BLOCK_NUMBERS = 2**19


def fit_codebooks(sample: np.ndarray, levels: int, vocab_size: int, progress: bool = False) -> np.ndarray:
    """Overwrites `sample`, which is float32. A small one gets fewer than `vocab_size` centroids a level."""
    count = max(1, min(vocab_size, len(sample) // LEAST_ROWS_A_CENTROID))
    random = np.random.default_rng(0)
    codebooks = np.empty((levels, count, sample.shape[1]), np.float32)
    with progress_bar(progress, "fitting", levels, "levels") as bar:
        for level in range(levels):
            codebooks[level] = _k_means(sample, count, random)
            _subtract_nearest(sample, codebooks[level])
            bar.update()
    return codebooks


def encode(vectors: np.ndarray, codebooks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes [vectors, levels], and the sum of the squared errors after each level."""
    codes = np.empty((len(vectors), len(codebooks)), np.int64)
    errors = np.zeros(len(codebooks))
    for block in _blocks(*vectors.shape):
        rest = vectors[block].astype(np.float32)
        for level, centroids in enumerate(codebooks):
            codes[block, level] = _subtract_nearest(rest, centroids)
            errors[level] += np.einsum("nd,nd->n", rest, rest).sum(dtype=float)
    return codes, errors


def _k_means(points: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Clusters along the first few principal axes, and then along more and more of them, as faiss does.

    That is cheaper than plain k-means, and better on residuals, which are close to noise. `points` are turned to those
    axes in place, and turned back.
    """
    dimensions = points.shape[1]
    mean = points.mean(0, dtype=float).astype(np.float32)
    points -= mean
    scatter = sum((points[block].T @ points[block]).astype(float) for block in _blocks(*points.shape))
    axes = np.linalg.eigh(scatter)[1][:, ::-1].astype(np.float32)
    _turn(points, axes)
    centroids = points[random.choice(len(points), count, replace=False)]
    for width in np.unique(np.geomspace(1, dimensions, _WIDTHS + 1)[1:].round().astype(int)):
        for round_number in range(_ROUNDS):
            codes = _nearest(points[:, :width], centroids[:, :width])
            # The last round also places the centroids along the axes that come next.
            moved = dimensions if round_number == _ROUNDS - 1 else width
            _move_to_means(points[:, :moved], codes, centroids[:, :moved], random)
    _turn(points, axes.T)
    points += mean
    return centroids @ axes.T + mean


def _move_to_means(
    points: np.ndarray, codes: np.ndarray, centroids: np.ndarray, random: np.random.Generator
) -> None:
    """A centroid with no points starts again at some point."""
    order = np.argsort(codes.astype(np.min_scalar_type(len(centroids))), kind="stable")
    ends = np.bincount(codes, minlength=len(centroids)).cumsum()
    for code, rows in enumerate(np.split(order, ends[:-1])):
        rows = rows if len(rows) else random.integers(len(points), size=1)
        centroids[code] = sum(
            points[rows[block]].sum(0) for block in _blocks(len(rows), points.shape[1])
        ) / len(rows)


def _nearest(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    mean = centroids.mean(
        0
    )  # from which distances are taken, since vectors far from 0 would lose their digits
    offsets = centroids - mean
    thresholds = np.einsum("kd,kd->k", offsets, offsets / 2 + mean)
    codes = np.empty(len(points), np.int64)
    for block in _blocks(len(points), len(centroids)):
        scores = points[block] @ offsets.T
        scores -= thresholds
        codes[block] = scores.argmax(1)
    return codes


def _subtract_nearest(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    codes = _nearest(points, centroids)
    for block in _blocks(*points.shape):
        points[block] -= centroids[codes[block]]
    return codes


def _turn(points: np.ndarray, axes: np.ndarray) -> None:
    for block in _blocks(*points.shape):
        points[block] = points[block] @ axes


def _blocks(rows: int, width: int) -> Iterator[slice]:
    size = max(1, _BLOCK_NUMBERS // width)
    return (slice(start, start + size) for start in range(0, rows, size))
