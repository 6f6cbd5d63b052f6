"""Item ids as callers give them."""

import numpy as np
import pytest

import static_dist as sd
from static_dist._catalog import conform_item_ids, possible_item_ids

GIVEN = [-1, 2**63, "7", "007", "unknown", 10**30, np.int32(5)]


@pytest.mark.parametrize(
    ("dtype", "wanted"), [(np.int64, [-1, 7, 5]), (np.uint64, [2**63, 7, 5]), (object, list(map(str, GIVEN)))]
)
def test_ids_that_an_index_cannot_have_are_dropped(dtype, wanted):
    found = possible_item_ids("exclude", GIVEN, dtype)
    assert (found.dtype, found.tolist()) == (dtype, wanted)


@pytest.mark.parametrize(
    ("given", "message"),
    [([1, 1.5], r"exclude\[1\]: item id 1.5"), ("ab", "must be a list"), (["\ud800"], "lone surrogate")],
    ids=["float", "string", "surrogate"],
)
def test_what_is_no_item_id_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        possible_item_ids("exclude", given, object)
    with pytest.raises(ValueError, match=message):
        conform_item_ids("exclude", given, text=True)


def test_a_lone_surrogate_is_refused_in_a_build():
    with pytest.raises(ValueError, match=r"row 1: the item id 'b\\ud800' is not valid Unicode"):
        sd.build_index([[1], [2]], item_ids=["a", "b\ud800"])
