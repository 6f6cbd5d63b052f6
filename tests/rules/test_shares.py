"""Processes share a pass over the items, in whatever order they meet rules."""

import collections
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from static_dist._base import AbandonedError, Patience
from static_dist._rules import _shares
from tests.support import ROOT


class Store:
    """JAX's key-value store, for threads that stand for processes."""

    def __init__(self):
        self.entries = {}

    def key_value_set(self, key, value):
        if self.entries.setdefault(key, own := [value]) is not own:
            raise jax.errors.JaxRuntimeError("ALREADY_EXISTS")

    def key_value_set_bytes(self, key, value, allow_overwrite):
        self.entries[key] = value

    def key_value_try_get_bytes(self, key):
        if (value := self.entries.get(key)) is None:
            raise jax.errors.JaxRuntimeError("NOT_FOUND")
        return value

    def key_value_delete(self, folder):
        for key in [key for key in list(self.entries) if key.startswith(folder)]:
            self.entries.pop(key, None)


@pytest.fixture
def store(monkeypatch):
    store = Store()
    monkeypatch.setattr(_shares, "_store", lambda: store)
    monkeypatch.setattr(_shares, "_MOST_IN_A_SHARE", 7)
    monkeypatch.setattr(_shares, "_published", collections.OrderedDict())
    return store


def test_each_item_is_evaluated_once_in_any_order_and_a_failure_stays_where_it_is(store):
    results = {
        str(rule): np.arange(30) % 3 == rule if rule < 3 else np.arange(30) / rule for rule in range(6)
    }
    evaluated = collections.defaultdict(list)

    def process(number):
        def run(name):
            def evaluate(share):
                if (number, name) == (0, "4"):
                    raise ValueError("too slow")
                threading.Event().wait(0.001)
                evaluated[name] += range(30)[share]
                return results[name][share]

            try:
                return (_shares.shared_pass(name, 30, evaluate, 60) == results[name]).all()
            except ValueError:
                return (number, name) == (0, "4")

        return all(map(run, np.random.default_rng(number).permutation(list(results)).tolist()))

    for name in results:
        evaluated[name] = []
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(process, range(3)))
    assert all(sorted(evaluated[name]) == list(range(30)) for name in results)


def test_nobody_waits_for_ever_for_a_process_that_is_stuck(store):
    def stuck(share):
        assert _shares.shared_pass("rule", 5, lambda _: np.ones(5, bool), 0.02).all()
        patience = Patience()
        patience.abandoned.set()
        with patience.applied(), pytest.raises(AbandonedError):
            _shares.shared_pass("rule", 5, None, 60)
        return np.ones(5, bool)

    assert _shares.shared_pass("rule", 5, stuck, 60).all()


def test_old_results_leave_the_store(store, monkeypatch):
    monkeypatch.setattr(_shares, "_STORE_BYTES", 3500)
    for rule in [*range(10), 0]:
        assert (
            _shares.shared_pass(str(rule), 5, lambda _, rule=rule: np.full(5, rule / 2), 60).tolist()
            == [rule / 2] * 5
        )
    assert len(store.entries) == 2 * 3


JOB = """
import json, sys
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from jax._src import distributed

number = int(sys.argv[2])
on_loopback = {"cluster_detection_method": "deactivate", "coordinator_bind_address": sys.argv[1]}
jax.distributed.initialize(sys.argv[1], 2, number, **on_loopback)
jax.process_count, jax.process_index = lambda: 2, lambda: number  # no device is needed

import static_dist as sd
from static_dist import _sql
from static_dist._rules import Rule, RuleEvaluator

count = 1_200_000
prices = np.arange(count) % 1000
contents = sd.build_index(np.stack(np.divmod(np.arange(count), 2048), 1), fields={"price": prices}).contents
evaluator = RuleEvaluator.of(contents, None)
rows = []
run = _sql.Query.run
_sql.Query.run = lambda query, table, seconds: rows.append(len(table)) or run(query, table, seconds)

def check(most):
    [values] = evaluator.values(Rule.checked(contents, where=f"price < {most}", boost="price / 8"))
    return bool((values.items.at(np.arange(count)) == np.where(prices < most, prices / 8, -np.inf)).all())

distributed.global_state.client.wait_at_barrier("start", 120_000)
with ThreadPoolExecutor(2) as threads:
    right = list(threads.map(check, [100, 200, 300, 400][:: 1 - 2 * number]))
print(json.dumps([all(right), sum(rows) / count]))
"""


@pytest.mark.slow
def test_two_real_processes_evaluate_each_item_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def process(number):
        command = [sys.executable, "-c", JOB, address, str(number)]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(2) as threads:
        done = list(threads.map(process, range(2)))
    assert not any(each.returncode or "static_dist/shares" in each.stderr for each in done), [
        each.stderr for each in done
    ]
    (right, passes), (also_right, other_passes) = (json.loads(each.stdout.splitlines()[-1]) for each in done)
    assert right and also_right and passes + other_passes == 5 and min(passes, other_passes) > 0
