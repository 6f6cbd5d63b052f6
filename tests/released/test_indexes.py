"""The indexes that each release wrote still open, search, take updates and compact."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import static_dist as sd
from static_dist import sharding
from tests.released import answers

HERE = Path(__file__).parent
RECORDS = sorted(HERE.glob("*/indexes/*.json"))


def copied(record, folder):
    shutil.copytree(record.with_suffix(""), folder / "index")
    return folder / "index", json.loads(record.read_text(encoding="utf-8"))


@pytest.fixture(params=RECORDS, ids=lambda record: f"{record.parents[1].name}-{record.stem}")
def stored(request, tmp_path):
    """A copy of an index, and its record."""
    return copied(request.param, tmp_path)


def assert_holds(index, catalog):
    items = answers.items_by_id(catalog)
    assert (index.num_items, len(index)) == (len(catalog), len(items))
    assert {one_id: index.items(one_id) for one_id in items} == items


def assert_same(found, expected):
    assert found == [
        [result | {"score": pytest.approx(result["score"], abs=1e-4)} for result in answer]
        for answer in expected
    ]


def ranked(catalog, record):
    return answers.ranked(catalog, record["vocab_size"], record["end_token"])


def test_no_index_lacks_its_record():
    manifests = sorted(HERE.glob("*/indexes/*/manifest.json"))
    assert len(manifests) >= 8
    assert {manifest.parent.with_suffix(".json") for manifest in manifests} == set(RECORDS)


def test_it_opens_with_every_item(stored):
    path, record = stored
    index = sd.load_index(path)
    assert (index.vocab_size, index.end_token) == (record["vocab_size"], record["end_token"])
    assert set(index.subsets) == {name for row in record["catalog"] for name in row["subsets"]}
    assert_holds(index, record["catalog"])


def test_it_searches_as_it_did(stored):
    path, record = stored
    found = answers.searched(sharding.place(sd.load_index(path)))
    assert_same(found, record["answers"])
    assert_same(found, ranked(record["catalog"], record))


def versions(path, record):
    """The index after each way of updating and compacting it, with the catalog that it should then hold."""
    index, changes = sd.load_index(path), record["update"]
    after = answers.changed(record["catalog"], changes, record["next_row"])
    yield index.compact(), record["catalog"]
    yield index.update(**changes), after
    yield index.update(**changes).compact(), after
    yield sd.update_index(path, **changes), after
    yield sd.load_index(path), after
    yield sd.compact_index(path), after
    yield sd.load_index(path), after


def test_it_updates_and_compacts(stored):
    for index, catalog in versions(*stored):
        assert_holds(index, catalog)


@pytest.mark.slow
def test_it_searches_after_updates_and_compactions(stored):
    path, record = stored
    live = sharding.place(sd.load_index(path), spare=8, headroom=2)  # a swap compiles nothing more
    for index, catalog in versions(path, record):
        assert_same(answers.searched(live.swap(index)), ranked(catalog, record))


def test_it_compacts_on_disk_as_it_is(stored):
    path, record = stored
    assert_holds(sd.compact_index(path), record["catalog"])


@pytest.mark.parametrize(
    "record", sorted(HERE.glob("*/indexes/sql-subsets.json")), ids=lambda r: r.parents[1].name
)
def test_stored_conditions_apply_to_added_rows(record, tmp_path):
    path, _ = copied(record, tmp_path)
    (tmp_path / "new.csv").write_text("item,sid,age,price\nyoung,5 5 5 5,1,99\nold,6 6 6 6,99,1\n")
    command = [sys.executable, "-m", "static_dist.launch", "update", "--index=index", "--add=new.csv"]
    subprocess.run(command, cwd=tmp_path, check=True)
    batch = sharding.place(sd.load_index(path)).restrict(subsets=["fresh", "cheap"])
    assert batch.items([[[5, 5, 5, 5], [6, 6, 6, 6]]] * 2) == [[["young"], []], [[], ["old"]]]
