"""The indexes that each release built from tables keep their fields, subsets and way of reading new files."""

import json
import shutil
from pathlib import Path

import pytest

import static_dist as sd
from static_dist.launch import _cli
from tests.released import answers

RECORDS = sorted(Path(__file__).parent.glob("*/tables/*.json"))


@pytest.fixture(params=RECORDS, ids=lambda record: f"{record.parents[1].name}-{record.stem}")
def record(request, tmp_path, monkeypatch):
    """The record of an index, which is copied to `index` in the working folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(request.param.with_suffix(""), "index")
    return json.loads(request.param.read_text(encoding="utf-8"))


def update(record):
    """Runs the record's update, and gives the items that should then be there."""
    for name, text in record["update"]["files"].items():
        Path(name).write_text(text, encoding="utf-8")
    assert _cli.run(["update", "--index=index", *record["update"]["flags"]]) == 0
    items = dict(record["items"] + record["update"]["items"])
    return {name: item for name, item in items.items() if item}


def assert_holds(index, items, record):
    assert (index.num_items, index.fields) == (len(items), record["types"])
    assert all(name in index.items(item["id"]) for name, item in items.items())


def contents(index):
    """Each item's ID, subsets and fields, as requests find them."""
    subsets = sorted(index.subsets)
    requests = [{"fields": list(index.fields)}, *({"subset": name} for name in subsets)]
    everything, *members = answers.retrieved(index, requests)
    items = {
        name: {"id": result["tokens"], "subsets": [], "fields": fields}
        for result in everything
        for name, fields in zip(result["items"], result["fields"], strict=True)
    }
    for subset, results in zip(subsets, members, strict=True):
        for name in (name for result in results for name in result["items"]):
            items[name]["subsets"].append(subset)
    return items


def test_it_opens_updates_and_compacts(record):
    assert_holds(sd.load_index("index"), dict(record["items"]), record)
    items = update(record)
    assert_holds(sd.load_index("index"), items, record)
    assert_holds(sd.compact_index("index"), items, record)


@pytest.mark.slow
def test_it_answers_as_it_did(record):
    found = answers.retrieved(sd.load_index("index"), record["rules"])
    for results, released in zip(found, record["answers"], strict=True):
        assert [(one["tokens"], one["items"], one["score"]) for one in results] == [
            (one["tokens"], one["items"], pytest.approx(one["score"], abs=1e-4)) for one in released
        ]


@pytest.mark.slow
def test_no_value_is_lost(record):
    assert contents(sd.load_index("index")) == dict(record["items"])
    assert contents(sd.compact_index(shutil.copytree("index", "copy"))) == dict(record["items"])
    items = update(record)
    assert contents(sd.load_index("index")) == items
    assert contents(sd.compact_index("index")) == items
