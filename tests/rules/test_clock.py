"""`now()` and `current_date`, with a clock that the tests set."""

import datetime
import random

import pytest

import static_dist as sd
from static_dist._base import _process
from tests import support

START = datetime.datetime(2031, 3, 1)
_random = random.Random(0)
ADDED = [START + datetime.timedelta(minutes=_random.randrange(-3000, 3000)) for _ in range(36)]
IDS = [[item // 6, item % 6] for item in range(36)]
FRESH = "added BETWEEN now() - INTERVAL 1 DAY AND current_timestamp"


@pytest.fixture
def set_clock(monkeypatch):
    def set_to(time):
        monkeypatch.setattr(_process, "system_seconds", time.replace(tzinfo=datetime.UTC).timestamp)

    set_to(START)
    return set_to


@pytest.fixture
def catalog(tmp_path):
    rows = "".join(f"{item},{a} {b},{ADDED[item]},{item % 3}\n" for item, (a, b) in enumerate(IDS))
    (path := tmp_path / "items.csv").write_text("item,sid,added,stock\n" + rows)
    return path


def allowed(placed, **rules):
    [found] = placed.restrict(**{key: [value] for key, value in rules.items()}).items([IDS])
    return {item for items in found for item in items}


def fresh_at(now):
    return {item for item, added in enumerate(ADDED) if now - datetime.timedelta(1) <= added <= now}


def test_items_enter_and_leave_on_time(catalog, set_clock):
    subsets = {"fresh": FRESH, "held": "stock > 0"}
    index = sd.build_index(sd.read_catalog(catalog, subsets=subsets))
    assert index.fields == {"added": "TIMESTAMP"}
    placed = support.place(index, None)
    minute = datetime.timedelta(minutes=1)
    for now in (ADDED[0] - minute, ADDED[0], ADDED[0] + 1440 * minute, ADDED[0] + 1441 * minute):
        set_clock(now + 0.99 * minute)
        assert allowed(placed, where=FRESH) == allowed(placed, subsets="fresh") == fresh_at(now)
        both = allowed(placed, subsets=["held", "fresh"], where="minute(added) < $m", values={"m": 40})
        assert both == {item for item in fresh_at(now) if item % 3 and ADDED[item].minute < 40}
        today = {item for item, added in enumerate(ADDED) if added.date() == now.date()}
        assert allowed(placed, boost="if(added::DATE = current_date, 1, -1 / 0)") == today
        assert index.summary().subset_sizes == {"fresh": len(fresh_at(now)), "held": 24}


def test_a_result_is_cached_until_its_clock_moves(set_clock):
    placed = support.place(sd.build_index(IDS, fields={"added": ADDED}), None)

    def evaluations(where, seconds):
        set_clock(START + datetime.timedelta(seconds=seconds))
        before = placed.rule_cache().misses
        placed.prepare(where=where)
        return placed.rule_cache().misses > before

    assert [evaluations("added < now()", seconds) for seconds in (0, 59, 60)] == [True, False, True]
    assert [evaluations("added < today()", seconds) for seconds in (0, 86_399, 86_400)] == [True, False, True]


def test_a_build_s_where_is_judged_when_a_row_is_read(catalog, set_clock):
    read = sd.read_catalog(catalog, where=FRESH, fields=["added"])
    set_clock(START + datetime.timedelta(days=9))
    assert "will not leave by themselves" in str(read)
    assert allowed(support.place(sd.build_index(read, 6), None), where="true") == fresh_at(START)


def test_a_subset_follows_changes_as_well_as_the_clock(catalog, set_clock):
    index = sd.build_index(sd.read_catalog(catalog, subsets={"fresh": FRESH}))
    later = START + datetime.timedelta(days=9)
    index = index.update(set_fields={"added": {0: later, 1: later}}, remove=[2]).update(remove=[1])
    set_clock(later)
    assert allowed(support.place(index, None), subsets="fresh") == {0}
    with pytest.raises(ValueError, match="follows the clock"):
        index.update(join={"fresh": [3]})


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("age(added) < INTERVAL 1 DAY", "uses age"),
        ("added < now() AND stock = max(stock) OVER ()", "compares the whole"),
        ("strptime(added, '%Y-%m-%d %H:%M:%S') < now()", "as they are stored"),
        ("added < now() AND sid > ''", "holds something else"),
    ],
)
def test_a_subset_that_could_not_follow_is_refused(catalog, condition, cause):
    with pytest.raises(ValueError, match=f"cannot follow the clock.*{cause}"):
        fields = {"added": "strptime(added, '%Y-%m-%d %H:%M:%S')", "sid": "stock"}
        sd.read_catalog(catalog, fields=fields, subsets={"fresh": condition})
