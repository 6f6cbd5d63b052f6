"""An index knows how it was made, so that an update gives what a rebuild would, or is refused."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist._index.store import _arrays, _store
from tests.support import ROOT

VERSION_1 = sorted(path.parent for path in ROOT.glob("tests/released/0.1.0/indexes/*/manifest.json"))


BUILD = ("build", "--catalog=old.csv", "--output=index", "--vocab_size=8")
ADD = ("update", "--index=index", "--add=new.csv")


def manifest(path):
    return json.loads(Path(path, "manifest.json").read_text())


def as_version_1(index, path, next_row=None):
    """Stores an index that has no pending changes as that version did."""
    index.save(path)
    stored = manifest(path)
    if next_row is not None:
        data = Path(path, stored["folders"]["links"])
        writer = _arrays.ArrayWriter(data, "change_next_row", np.dtype(np.int64))
        writer.append(np.array([next_row]))
        stored["arrays"]["change_next_row"] = dataclasses.asdict(writer.finish())
        stored["folders"]["change_next_row"] = data.name
        writer.close()
    del stored["arrays"]["codes_in_use"]
    stored = {key: stored[key] for key in ("format", "outline", "arrays", "folders")} | {"version": 1}
    Path(path, "manifest.json").write_text(json.dumps(stored | {"digest": _store._digest(stored)}))


@pytest.mark.parametrize(
    ("flag", "rows"), [("--where=stock > 0", "3 3,1 / 0 0,0"), ("--drop_padding", "0 0,0 / 3 3,1")]
)
def test_dropping_added_rows_replaces_no_item(cli, flag, rows):
    cli(*BUILD, old_csv="sid,stock / 1 1,1 / 2 2,1")
    cli(*ADD, flag, new_csv=f"sid,stock / {rows}")
    assert sd.load_index("index").items_batch([[1, 1], [2, 2], [3, 3], [0, 0]]) == [[0], [1], [2], []]


def test_rows_are_added_after_those_that_the_build_dropped(cli):
    cli(*BUILD, "--where=stock > 0", old_csv="sid,stock / 1 1,0 / 2 2,1 / 4 4,0")
    cli(*ADD, new_csv="sid,stock / 3 3,1")
    assert sd.load_index("index").items_batch([[2, 2], [3, 3]]) == [[1], [3]]
    assert "row numbers" in cli("inspect", "--index=index")


def test_row_numbers_are_not_taken_for_an_indexs_own_item_ids(cli):
    cli(*BUILD, old_csv="item,sid / 0,1 1 / 7,2 2")
    assert "item" in cli(*ADD, "--where=stock > 0", new_csv="sid,stock / 3 3,1", fails=True)
    assert sd.load_index("index").items_batch([[1, 1], [3, 3]]) == [[0], []]


@pytest.mark.parametrize("compact", [sd.compact_index, lambda path: sd.load_index(path).compact().save(path)])
def test_offsets_and_conditions_outlast_a_compaction_and_apply_from_python(cli, compact):
    cli(*BUILD, "--level_offsets=0,4", "--subset=fresh=age < 7", old_csv="sid,age / 1 5,1 / 2 6,30")
    cli(*ADD, new_csv="sid,age / 3 7,1")
    compact("index")
    index = sd.update_index("index", add=sd.read_catalog("new.csv"))
    assert index.items([3, 3]) == [2, 3] and index.summary().subset_sizes == {"fresh": 3}
    with pytest.raises(ValueError, match="level_offsets"):
        sd.update_index("index", add=sd.read_catalog("new.csv", level_offsets=[0, 2]), remove=[0])
    assert sd.load_index("index").loaded_as.digest == index.loaded_as.digest


def test_texts_are_added_with_the_builds_tokenizer_and_prefix(cli, tokenizer_file):
    options = {"tokenizer": tokenizer_file, "text_prefix": " ", "end_token": 0, "max_length": 9}
    sd.build_index(["Oslo"], **options).save("index")
    cli("update", "--index=index", "--add=new.txt", new_txt="Lima")
    index = sd.update_index("index", add=["yes"])
    rebuilt = sd.build_index(["Oslo", "Lima", "yes"], **options)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    for text in ("Oslo", "Lima", "yes"):
        assert index.ids_of(text) == rebuilt.ids_of(text) == [tokenizer.encode(f" {text}").ids]


def test_large_row_numbers_stay_distinct_or_run_out():
    index = sd.build_index([[1]], 8).update(add=[[5]], item_ids=[2**62]).update(add=[[6]]).update(add=[[7]])
    assert index.items_batch([[5], [6], [7]]) == [[2**62], [2**62 + 1], [2**62 + 2]]
    for last in (2**63 - 1, 2**64 - 1):
        with pytest.raises(ValueError, match="no row numbers are left"):
            index.update(add=[[2]], item_ids=[last]).compact().update(add=[[3]])


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(("held", "added"), [(-1, 2**63), (2**63, -1)])
def test_item_ids_that_could_never_be_compacted_are_refused(tmp_path, version, held, added):
    index = sd.build_index([[1], [2]], 8, item_ids=[held, 5])
    as_version_1(index, tmp_path) if version == 1 else index.save(tmp_path)
    with pytest.raises(ValueError, match="do not fit 64 bits"):
        sd.update_index(tmp_path, add=[[3]], item_ids=[added])
    with pytest.raises(ValueError, match="do not fit 64 bits"):
        sd.build_index([[1]], 8).update(add=[[2]], item_ids=[held]).update(add=[[3]], item_ids=[added])
    sd.update_index(tmp_path, remove=[held])
    sd.compact_index(tmp_path)
    sd.update_index(tmp_path, add=[[3]], item_ids=[added])
    assert sd.compact_index(tmp_path).items_batch([[1], [2], [3]]) == [[], [5], [added]]


@pytest.mark.parametrize("stored", VERSION_1, ids=lambda path: path.name)
def test_version_1_is_migrated_by_the_first_write_and_loses_nothing(stored, tmp_path):
    path = shutil.copytree(stored, tmp_path / "index")
    old = sd.load_index(path)
    new = sd.update_index(path)
    assert (old.summary().format_version, manifest(path)["version"]) == (1, 3)
    before, after = (dataclasses.asdict(index.summary(verify=True)) for index in (old, new))
    assert {key for key in before if before[key] != after[key]} == {"format_version", "digest", "disk_bytes"}
    arrays = new.contents.arrays()
    assert all(np.array_equal(array[:], arrays[name][:]) for name, array in old.contents.arrays().items())
    assert (new.codes_in_use() == old.compact().codes_in_use()).all()
    record = json.loads(stored.with_suffix(".json").read_text())
    assert new.contents.provenance.next_row == old.contents.provenance.next_row
    assert new.contents.id_range == old.contents.id_range
    assert all(row["item"] in new.items(row["id"]) for row in record["catalog"])


def test_other_token_names_make_another_version(cli):
    digests = []
    for rows in ("<a_1><b_2>", "<x_1><y_2>", "1 2", "<a_1><b_2>"):
        cli(*BUILD, old_csv=f"item,sid / x,{rows}")
        digests.append(sd.load_index("index").loaded_as.digest)
    cli(*BUILD, "--level_offsets=10", old_csv="item,sid / x,<a_11><b_12>")
    assert digests[0] == digests[3] and len({*digests, sd.load_index("index").loaded_as.digest}) == 4


def test_version_1_says_what_it_cannot_know(cli):
    as_version_1(sd.build_index([[1, 1], [2, 2]], 8, item_ids=[0, 2]), "index")
    assert "format version 1" in cli(*ADD, "--where=stock > 0", new_csv="sid,stock / 3 3,1", fails=True)
    assert "no record of how" in cli(*ADD, new_csv="item,sid / 3,3 3")
    assert sd.load_index("index").items_batch([[1, 1], [3, 3]]) == [[0], [3]]


def test_version_1_does_not_repeat_the_number_at_which_it_stopped_counting(tmp_path):
    as_version_1(sd.build_index([[1]], 8, item_ids=[2**62]), tmp_path, next_row=2**62)
    assert sd.update_index(tmp_path, add=[[2]]).items([2]) == [2**62 + 1]


@pytest.mark.parametrize("edit", [{"version": 1}, {"provenance": {}}, {"fields": {"price": {}}}])
def test_the_record_is_under_the_checksum(tmp_path, edit):
    sd.build_index([[1]]).save(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest(tmp_path) | edit))
    with pytest.raises(sd.DamagedIndexError, match=r"manifest\.json fails its checksum"):
        sd.load_index(tmp_path)
