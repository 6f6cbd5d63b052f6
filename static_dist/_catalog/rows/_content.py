"""What rows have in place of IDs, if the index is to make those: vectors, float32 [rows, dimensions], or texts."""

import numpy as np

from static_dist._base import RowName
from static_dist._catalog.rows._item_ids import check_unicode

_LARGEST = 1e15  # so that squared distances fit float32


def as_content(given: object, name: RowName) -> np.ndarray:
    """From a caller's vectors or texts, which `check_content` has yet to see. A large array is not copied."""
    is_array = hasattr(given, "__array__") and np.asarray(given).dtype.kind in "fiub"
    if not is_array and np.iterable(given) and not isinstance(given, str):
        rows = list(given)
        if all(isinstance(row, str) for row in rows):
            check_unicode(rows, name, "the text")
            return np.array(rows, object)
        check_lengths(np.array([np.asarray(row).size for row in rows]), None, name)
        given = rows
    vectors = np.asarray(given)
    if vectors.ndim != 2 or vectors.dtype.kind != "f" or vectors.shape[1] == 0:
        raise ValueError(
            "IDs are made from texts, or from vectors of floats [items, dimensions], "
            f"and these rows are {vectors.dtype}{list(vectors.shape)}"
        )
    return vectors


def check_lengths(lengths: np.ndarray, dimensions: int | None, name: RowName) -> int:
    """Gives the length that all vectors have. `dimensions` is that of earlier ones, if there were any."""
    expected = dimensions or int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    if len(wrong := np.flatnonzero((lengths != expected) | (lengths == 0))):
        row = int(wrong[0])
        cause = f"has a vector of {lengths[row]} numbers, but the others have {expected}"
        raise ValueError(f"{name(row)}: {cause if lengths[row] else 'has no vector'}")
    return expected


def is_usable(content: np.ndarray) -> np.ndarray:
    """A boolean a row."""
    if content.dtype == object:
        return np.array([bool(text.strip()) for text in content], bool)
    return np.maximum(content.max(1, initial=0), -content.min(1, initial=0)).astype(float) < _LARGEST


def check_content(content: np.ndarray, name: RowName) -> None:
    """An ID is for good, so none is made from nothing."""
    if (usable := is_usable(content)).all():
        return
    row = int(usable.argmin())
    if content.dtype == object:
        raise ValueError(
            f"{name(row)}: has no text to make an ID from. Give it some, embed another column too, "
            "or leave such rows out (--where)"
        )
    place = int((np.abs(content[row].astype(float)) < _LARGEST).argmin())
    value = content[row, place]
    cause = "is missing or not a number" if np.isnan(value) else f"is {value:g}, which is too large"
    raise ValueError(f"{name(row)}: entry {place} of the vector {cause}")
