"""What `restrict` ignores and refuses, which never depends on a request's batch mates."""

import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding

IDS = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("item_ids", "exclude", "left"),
    [
        ([2**63, 5], [[-1], [2**63]], [[2**63, 5], [5]]),
        ([-1, 5], [[2**64 - 1, 10**30], np.array([-1])], [[-1, 5], [5]]),
        ([7, 5], [["unknown", "007"], ["7", "x"]], [[7, 5], [5]]),
        (None, [["unknown", -1, 2**63], {1, "a"}], [[0, 1], [0]]),
        (["7", "b"], [[7], None], [["b"], ["7", "b"]]),
    ],
)
def test_ids_that_the_index_cannot_have_are_ignored(item_ids, exclude, left):
    index = sd.build_index(IDS, 8, item_ids=item_ids)
    batch = sharding.place(index).restrict(exclude=exclude)
    assert [[item for items in request for item in items] for request in batch.items([IDS, IDS])] == left
    first_codes = np.asarray(batch.mask(batch.start(2)))[:, 0]
    assert first_codes.sum(-1).tolist() == [len(items) for items in left]


@pytest.fixture(scope="module")
def two_ids_each():
    """Items 0 to 4,096 have two IDs, each in a row of its own beside an item that stays. Half are in a subset."""
    rows = np.arange(2 * 4097)
    prefixes = np.stack(np.divmod(rows, 128), 1)
    ids = np.concatenate([np.insert(prefixes, 2, last, axis=1) for last in (0, 1)])
    item_ids = np.concatenate([rows // 2, 10**6 + rows])
    return sharding.place(sd.build_index(ids, 128, item_ids=item_ids, subsets={"even": item_ids % 2 == 0}))


@pytest.mark.parametrize(
    ("subset", "exclude", "message"),
    [
        (None, range(4096), None),
        (None, range(4097), "more than 8,192 IDs between them"),
        ("even", range(4097), None),  # the odd items close no edge
        (None, [-1] * 8192, None),
        (None, [-1] * 8193, "at most 8,192 items, not 8,193"),
        (None, ["\ud800"], r"exclude(\[\d\])?\[0\]"),
        (None, [1.5], "only strings or integers"),
        (None, "12", "must be a list of item ids"),
        ("odd", None, "unknown subset 'odd'"),
    ],
)
def test_one_request_is_refused_alone_exactly_if_it_is_in_a_batch(two_ids_each, subset, exclude, message):
    calls = [
        lambda: two_ids_each.prepare(subset=subset, exclude=exclude),
        lambda: two_ids_each.restrict(subsets=[subset], exclude=[exclude]),
        lambda: two_ids_each.restrict(subsets=[None, subset], exclude=[range(3000), exclude]),
    ]
    for call in calls:
        if message is None:
            call()
        else:
            with pytest.raises(ValueError, match=message):
                call()


@pytest.mark.parametrize(("count", "capacity"), [(0, 128), (128, 128), (129, 1024), (1025, 8192)])
def test_the_exclusion_table_has_one_of_three_sizes(count, capacity):
    batch = sharding.place(sd.build_index(IDS, 8)).restrict(exclude=[range(count)])
    assert batch._filters.closed_rows.shape == (1, capacity, 2)
