"""Rules on the host: the edges' values, the cache, and what `restrict` refuses. Nothing here searches."""

import concurrent.futures
import threading

import numpy as np
import pytest

import static_dist as sd
from static_dist import _sql, sharding
from static_dist._rules import Rule, RuleEvaluator, _evaluator, _values
from static_dist._rules._evaluator import RuleCache
from static_dist._rules._exclusions import without_items
from tests.support import catalog


@pytest.mark.parametrize("seed", range(24))
def test_an_edge_has_the_largest_value_that_is_left_below_it(seed, monkeypatch):
    monkeypatch.setattr(_values, "_BLOCK", 64)
    rng = np.random.default_rng(seed)
    length = int(rng.choice([1, 3, 14]))
    vocab_size = int(rng.choice([2, 33, 300]))
    ids = catalog(["uniform", "skewed", "one prefix"][seed % 3], length, vocab_size, 700, seed)
    scores = np.where(rng.random(700) < rng.choice([0.004, 0.1, 0.9]), rng.integers(0, 9, 700), -np.inf)
    dense_levels = int(rng.integers(min(length, 2) + 1))
    contents = sd.build_index(ids, vocab_size, fields={"score": scores}, dense_levels=dense_levels).contents
    trie = contents.built.trie
    rule = Rule.checked(contents, **({"boost": "score"} if seed % 2 else {"where": "isfinite(score)"}))
    [values] = RuleEvaluator.of(contents, None).values(rule)
    excluded = np.flatnonzero(rng.random(700) < 0.5)
    _, lowered = without_items(trie, values, excluded)
    lowered = dict(zip(zip(lowered.rows, lowered.ranks, strict=True), lowered.values, strict=True))

    before = scores[trie.rows(np.arange(700))]
    before = before if seed % 2 else np.where(np.isfinite(before), 0, before)
    after = before.copy()
    after[excluded] = -np.inf
    expected = {}
    for taken in trie.paths(np.arange(700)):
        for slot in np.unique(taken.slots):
            [edge, *_] = through = np.flatnonzero(taken.slots == slot)
            below = taken.queries[through]
            assert values.at_edges(np.array([slot])) == before[below].max()
            assert values.edge_bits[slot // 32] >> slot % 32 & 1 == np.isfinite(before[below]).any()
            if after[below].max() < before[below].max():
                expected[taken.parents[edge], taken.ranks[edge]] = after[below].max()
    assert lowered == expected


IDS = [[0, 1], [0, 2], [3, 0]]


def place(**options):
    fields = {"price": [1, 2, 3], "stock": [5, 0, 5]}
    subsets = {"odd": [True, False, True], "late": [False, True, True]}
    return sharding.place(sd.build_index(IDS, 4, fields=fields, subsets=subsets), **options)


def allowed(constraint, ids=IDS, **rule):
    items = [
        [row.item for row in rows] for rows in constraint.allowed_rows([constraint.prepare(**rule)], ids)
    ]
    return [item for each in items for item in each]


def test_values_that_python_finds_equal_are_different_rules():
    constraint = place()
    for value, expected in [(1, [0]), (1.0, []), (True, []), ("1", [0]), (1, [0])]:
        assert allowed(constraint, where="price::VARCHAR = $x::VARCHAR", values={"x": value}) == expected
    counters = constraint.rule_cache()
    assert (counters.misses, counters.hits) == (4, 1)


def test_requests_that_differ_only_in_exclusions_or_in_order_share_a_rule():
    constraint = place()
    assert allowed(constraint, subset=["odd", "late"], allow=[2, 0], exclude=[2]) == []
    assert allowed(constraint, subset=["late", "odd"], allow=["0", 2], exclude=[0]) == [2]
    assert constraint.rule_cache().misses == 1


def test_an_update_keeps_the_rules_that_it_cannot_have_changed():
    first = place(spare=0)
    assert allowed(first, where="price > 1") == [1, 2]
    restocked = first.update(set_fields={"stock": {0: 9}})
    assert allowed(restocked, where="price > 1") == [1, 2]
    assert restocked.rule_cache().misses == 1
    assert allowed(restocked.update(set_fields={"price": {0: 9}}), where="price > 1") == [0, 1, 2]
    assert allowed(restocked.update(remove=[1]), where="price > 1") == [2]
    assert allowed(first, where="price > 1") == [1, 2]


def test_only_the_parts_that_are_new_are_evaluated(monkeypatch):
    constraint = place(spare=0)
    assert allowed(constraint, where="stock > 0 AND price < $p", values={"p": 9}, boost="price") == [0, 2]
    read = []
    run = _sql.Query.run
    monkeypatch.setattr(_sql.Query, "run", lambda *given: read.append(given[1].column_names) or run(*given))
    assert allowed(constraint, where="price < $p and (stock>0)", values={"p": 2}, boost="price") == [0]
    assert allowed(constraint.update(remove=[0]), where="stock > 0", boost="price") == [2]
    assert read == [["price"]]


def test_a_part_that_fails_alone_is_evaluated_with_the_rest():
    assert allowed(place(), where="stock AND price > 1") == [2]
    assert allowed(place(), where="stock > 0", boost="1 / stock") == [0, 2]


def test_another_trie_with_the_same_fields_gets_its_own_values():
    def index(ids):
        return sd.build_index(ids, 4, fields={"price": [1, 2, 3]})

    other_ids = [[0, 1], [3, 0], [3, 2]]
    constraint = sharding.place(index(IDS), headroom=1)
    assert allowed(constraint, where="price > 1", prefix=[0]) == [1]
    assert allowed(constraint.swap(index(other_ids)), other_ids, where="price > 1", prefix=[0]) == []


def test_many_rules_stay_within_the_budget():
    constraint = place(rule_bytes=8000)
    for number in range(30):
        assert allowed(constraint, allow=[1, 100 + number]) == [1]
        assert allowed(constraint, prefix=[3]) == [2]
        assert 0 < constraint.rule_cache().bytes <= 8000
    counters = constraint.rule_cache()
    assert (
        counters.misses == 31 > counters.entries
    )  # the prefix was in use throughout, and so was never dropped


def test_allow_and_prefix_need_neither_duckdb_nor_a_pass_over_the_edges(monkeypatch):
    ids = np.stack(np.divmod(np.arange(40_000), 200), 1)
    constraint = sharding.place(sd.build_index(ids, 200))
    monkeypatch.setattr(_evaluator, "EdgeRanges", None)
    monkeypatch.setattr("static_dist._sql._database._shared", None)
    assert allowed(constraint, ids[:500], allow=[3, 450, 39_000]) == [3, 450]
    assert allowed(constraint, ids[:500], prefix=[1]) == list(range(200, 400))


@pytest.mark.parametrize("fails", [False, True])
def test_threads_that_ask_for_one_rule_share_one_evaluation(fails):
    cache = RuleCache(10_000)
    release = threading.Event()

    def evaluate():
        release.wait()
        if fails:
            raise ValueError("refused")
        return np.zeros(3)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(cache.get, "rule", evaluate) for _ in range(4)]
        while cache.counters().hits + cache.counters().misses < 4:
            release.wait(0.001)
        assert len(cache.get("another", lambda: np.zeros(2))) == 2
        release.set()
    assert len({id(future.exception() or future.result()) for future in futures}) == 1
    assert cache.counters().misses == 2
    assert len(cache.get("rule", lambda: np.zeros(1))) == (1 if fails else 3)


def test_threads_with_different_rules_get_their_own_answers():
    constraint = place()

    def cheaper_than(most):
        return allowed(constraint, where="price < $most", values={"most": most})

    limits = [1.5 + number % 3 + number / 100 for number in range(24)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cheaper_than, limits)) == [[0], [0, 1], [0, 1, 2]] * 8


def test_a_batch_fits_while_the_devices_have_a_slot_for_each_rule():
    constraint = place(rule_bytes=4000)
    room = constraint.rule_capacity.boosts
    prepared = [constraint.prepare(boost=str(number)) for number in range(room + 1)]
    assert constraint.count_fitting(prepared[:room] * 2) == 2 * room
    assert constraint.count_fitting(prepared) == room
    with pytest.raises(ValueError, match=r"^prefix: .*more rule_bytes"):
        place(rule_bytes=1).prepare(prefix=[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "at least one kind of rule"),
        ({"where": "price < 3"}, "where must be a list with one entry for each request"),
        ({"where": ["true"], "boost": ["1", "2"]}, "one entry for each request"),
        ({"where": ["true"], "values": {"a": 1}}, "values must be a list"),
        ({"where": [None, "prise < 3"]}, r"where\[1\]: .*prise"),
        ({"boost": [None, "1 / stock"]}, r"boost\[1\] is inf for the item 1"),
        ({"subsets": [["odd", "even"]]}, "unknown subset 'even'"),
        ({"allow": ["12"]}, r"allow\[0\] must be a list of item ids"),
        ({"allow": [range(10**9)]}, "at most 1,000,000 items"),
        ({"prefix": [0, 1]}, r"prefix\[0\] must be a list of codes"),
        ({"prefix": [[0, 4]]}, r"prefix\[0\]\[1\] must be an integer from 0 to 3"),
        ({"prefix": [[0, 1, 2]]}, "has 3 codes, and the index's IDs have 2"),
    ],
)
def test_an_error_names_the_argument_and_the_request(arguments, message):
    with pytest.raises(ValueError, match=message):
        place().restrict(**arguments)
