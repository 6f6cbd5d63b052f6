"""Text is compared in Unicode's composed form, NFC, so that an é equals an e with an accent after it."""

import unicodedata
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_FIRST_COMBINING_BYTE = 0xCC  # U+0300 begins with it, and text of lower characters is always in NFC
_BLOCK = 2**16


def in_nfc(values: "pyarrow.Array") -> "pyarrow.Array":
    """Of a field's values. It is the same object if nothing had to change."""
    pa = optional("pyarrow", "tables")
    compute = optional("pyarrow.compute", "tables")
    if pa.types.is_large_list(values.type):
        entries = values.flatten()
        if (composed := in_nfc(entries)) is entries:
            return values
        bounds = np.append(0, values.value_lengths().fill_null(0).to_numpy().cumsum())
        return pa.LargeListArray.from_arrays(bounds, composed, mask=values.is_null())
    if not pa.types.is_large_string(values.type) or len(values) == 0:
        return values
    blocks = [values.slice(start, _BLOCK) for start in range(0, len(values), _BLOCK)]
    changed = False
    for number, block in enumerate(blocks):
        _, bounds, text = block.buffers()
        start, stop = np.frombuffer(bounds, np.int64, len(block) + 1, 8 * block.offset)[[0, -1]]
        if start == stop or np.frombuffer(text, np.uint8, stop - start, start).max() < _FIRST_COMBINING_BYTE:
            continue
        distinct = compute.unique(block)
        texts = distinct.to_pylist()
        if (composed := [text and unicodedata.normalize("NFC", text) for text in texts]) != texts:
            blocks[number] = pa.array(composed, values.type).take(compute.index_in(block, distinct))
            changed = True
    return pa.concat_arrays(blocks) if changed else values
