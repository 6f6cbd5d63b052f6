"""A field's values as Python's `json` writes them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from static_dist._catalog import arrow

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]


def json_values(values: "pyarrow.Array") -> list[Any]:
    """Times become ISO 8601 text. JSON has no infinity, so that becomes None."""
    pa = arrow()
    kind = values.type
    if pa.types.is_large_list(kind):
        entries = iter(json_values(values.flatten()))
        sizes = values.value_lengths().to_pylist()
        return [None if size is None else [next(entries) for _ in range(size)] for size in sizes]
    if pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        # Through its shortest text, so that a float32 of 19.99 does not become 19.989999771118164.
        return [float(str(number)) if np.isfinite(number) else None for number in numbers]
    if pa.types.is_temporal(kind):
        zone = "Z" if getattr(kind, "tz", None) else ""
        texts = np.datetime_as_string(values.to_numpy(zero_copy_only=False)).tolist()
        return [None if text == "NaT" else text.removesuffix(".000000") + zone for text in texts]
    return values.to_pylist()
