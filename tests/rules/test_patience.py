"""A caller can give up a request's SQL, or lift its time limit."""

import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist._base import AbandonedError, Patience
from static_dist._rules import _values

SLOW = {
    "where": " OR ".join(f"list_position($none, stock + {number}) > 0" for number in range(20)),
    "values": {"none": list(range(-10_000, 0))},
}


def constraint(items):
    return sharding.place(
        sd.build_index(np.zeros((items, 1), np.uint8), 2, fields={"stock": np.arange(items)})
    )


def test_an_expression_that_nobody_waits_for_is_interrupted():
    patience = Patience()
    patience.abandoned.set()
    with patience.applied(), pytest.raises(AbandonedError):
        constraint(200_000).prepare(**SLOW)


def test_an_accepted_expression_has_no_time_limit(monkeypatch):
    monkeypatch.setattr(_values, "BASE_SECONDS", -1)
    with Patience(has_time_limit=False).applied():
        assert constraint(1000).prepare(**SLOW).values
