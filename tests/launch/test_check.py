"""`static-dist check`: it passes here, and it notices what faulty hardware would get wrong."""

import itertools
import types
from pathlib import Path

import numpy as np
import pytest

from static_dist.launch.commands import _check, _references
from tests import reference, support

RIGHT = {(1, 2): -1.0, (3, 4): -2.0}


def result(found):
    tokens, scores = (np.array([column]) for column in zip(*found, strict=True))
    return types.SimpleNamespace(tokens=tokens, scores=scores, valid=np.ones(scores.shape, bool))


@pytest.mark.slow
def test_this_machine_passes(cli, monkeypatch):
    monkeypatch.setattr(_check, "_TIMED_SECONDS", 0)
    printed = cli("check --quick --config=cpu-1 --output=report.md")
    report = Path("report.md").read_text()
    assert report in printed and "1 × CPU" in report and report.count("| ok |") >= 10


@pytest.mark.parametrize(
    ("calls", "fault"),
    [
        ([[((1, 2), -1.001), ((3, 4), -2.0)]], "a score is off"),
        ([[((1, 2), -1.0), ((3, 4), np.nan)]], "a score is off"),
        ([[((1, 2), -1.0), ((3, 5), -2.0)]], "other IDs"),
        ([[*RIGHT.items(), ((3, 4), -2.0)]], "other IDs"),
        ([list(RIGHT.items())[::-1]], "not in order"),
        ([list(RIGHT.items()), [((1, 2), -1.0), ((3, 4), -2.000001)]], "a later call"),
    ],
)
def test_a_mismatch_is_reported_and_fails_the_command(cli, monkeypatch, calls, fault):
    results = itertools.cycle(map(result, calls))
    cases = [
        _check.Case("Wrong", lambda: next(results), lambda *_: (RIGHT, 1.0)),
        _check.Case("Right", lambda: result(RIGHT.items()), lambda *_: (RIGHT, 1.0)),
    ]
    monkeypatch.setattr(_check, "_index_cases", lambda *_: cases)
    monkeypatch.setattr(_check, "_checkpoint_cases", lambda *_: [])
    assert "these checks failed: Wrong." in cli("check --config=cpu-1", fails=True)
    report = Path("static-dist-check.md").read_text()
    assert fault in report and "| Right | ok |" in report


def test_close_calls_cannot_excuse_every_request():
    case = _check.Case("", None, lambda *_: (RIGHT, 1e-9))
    assert "no request" in _check._compare(case, result([((5, 6), -1.0)]))[0]


def test_its_reference_equals_the_plain_search():
    ids = np.unique(support.catalog("skewed"), axis=0)
    logits_after = support.PathModel(40, 1).logits_after(0)
    found, _ = _references.beam_search(
        ids, lambda prefixes: _references.log_softmax(np.array([logits_after(p) for p in prefixes])), 9
    )
    expected = dict(reference.beam_search(ids, logits_after, 9))
    assert list(found) == list(expected) and found == pytest.approx(expected)
