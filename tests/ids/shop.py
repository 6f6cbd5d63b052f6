"""Made-up vectors, and the plain way from a vector to its codes."""

import numpy as np
import pyarrow
import pyarrow.parquet


def clustered(count, dimensions=6, seed=0):
    rng = np.random.default_rng(seed)
    centres = 4 * np.random.default_rng(99).standard_normal((16, dimensions))
    return (centres[rng.integers(0, 16, count)] + rng.standard_normal((count, dimensions))).astype(np.float32)


def plain_codes(vector, codebooks):
    codes = []
    rest = np.asarray(vector, float)
    for centroids in codebooks:
        fitted = centroids[centroids.any(1)]
        codes.append(int(np.argmin([np.sum((rest - centroid) ** 2) for centroid in fitted])))
        rest = rest - fitted[codes[-1]]
    return codes


def write(path, items, vectors, **columns):
    table = pyarrow.table({"item": list(items), "vector": [list(row) for row in vectors], **columns})
    pyarrow.parquet.write_table(table, path)
    return path


def ids_by_item(index, items):
    return dict(zip(items, index.history_ids(list(items)), strict=True))
