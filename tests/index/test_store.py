"""The stored form: it comes back whole, shows any damage, and is replaced atomically."""

import itertools
import json
import os
import pickle

import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from static_dist._index.store import _store
from tests.support import catalog

IDS = catalog("skewed", 20, 40, 300)


@pytest.fixture
def stored(tmp_path):
    sd.build_index(IDS, item_ids=[f"item {row}" for row in range(len(IDS))]).save(tmp_path)
    return tmp_path


def read_everything(path):
    index = sd.load_index(path)
    index.save(path / ".copy")
    return index.items_batch(IDS)


def test_every_changed_or_missing_file_is_reported(stored):
    expected = read_everything(stored)
    for path in [stored / "manifest.json", *stored.glob("data-*/*")]:
        good = path.read_bytes()
        middle = good.rindex(b"1") if path.suffix == ".json" else len(good) // 2
        for bad in (good[:middle] + bytes([good[middle] ^ 2]) + good[middle + 1 :], good[:-1], None):
            path.unlink() if bad is None else path.write_bytes(bad)
            with pytest.raises(ValueError, match=f"(damaged|no index).*{path.name}"):
                read_everything(stored)
        path.write_bytes(good)
    assert read_everything(stored) == expected


def test_only_what_is_read_is_verified(tmp_path):
    ids = catalog("uniform", 4, 200, 50_000)
    sd.build_index(ids).save(tmp_path)
    with next(tmp_path.glob("data-*/links.bin")).open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01")
    index = sd.load_index(tmp_path)
    smallest = min(ids.tolist())
    assert index.items(smallest) == [ids.tolist().index(smallest)]
    with pytest.raises(ValueError, match=r"links\.bin fails its checksum"):
        sharding.place(index)


def test_the_format_keeps_its_bytes(tmp_path):
    """If this fails, stored indexes have changed: raise the version, and keep opening the older ones."""
    ids = [[n % 7, n * n % 40, n % 3 + 1][: 1 + n % 3] + [5] * (n % 11) for n in range(60)]
    sd.build_index([(row + [1] * 13)[:13] for row in ids], 41).save(tmp_path / "plain")
    named = {"item_ids": [f"i{n}" for n in range(60)], "subsets": {"even": np.arange(60) % 2 == 0}}
    full = sd.build_index(ids, 41, end_token=40, **named)
    full.update(add=[[9, 9]], item_ids=["new"], remove=["i3"]).save(tmp_path / "full")
    manifests = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("plain", "full")]
    assert [(m["version"], m["digest"][:16]) for m in manifests] == [
        (3, "c9b9bda86df8aec5"),
        (3, "62863ec0b162e954"),
    ]
    del manifests[0]["arrays"]["codes_in_use"]  # the other arrays are those of version 1
    assert _store._digest(manifests[0])[:16] == "567c3f0fd19f19fb"


def test_the_error_for_damage_can_cross_processes(stored):
    (path,) = stored.glob("data-*/links.bin")
    path.write_bytes(b"")
    with pytest.raises(sd.DamagedIndexError) as caught:
        sd.load_index(stored)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.path) == (sd.DamagedIndexError, str(caught.value), path)


def test_a_loaded_index_can_be_pickled(stored):
    assert "item 7" in pickle.loads(pickle.dumps(sd.load_index(stored))).items(IDS[7])


def test_a_newer_format_is_named(stored):
    manifest = json.loads((stored / "manifest.json").read_text())
    (stored / "manifest.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        sd.load_index(stored)


@pytest.mark.usefixtures("nothing_kept")
def test_a_save_that_fails_at_any_sync_leaves_one_whole_index(stored, monkeypatch):
    old = read_everything(stored)
    new = sd.build_index(IDS)
    sync = os.fsync
    for failing in itertools.count():
        calls = itertools.count()

        def fsync(descriptor, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(28, "No space left on device")
            sync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            with pytest.raises(OSError, match="No space"):
                new.save(stored)
        assert len(list(stored.glob("data-*"))) == 1
        if (found := read_everything(stored)) != old:
            break
    assert failing > 5 and found == new.items_batch(IDS)


def test_an_open_index_outlives_its_replacement(stored):
    index = sd.load_index(stored)
    index.save(stored)
    sd.build_index([[1]]).save(stored)
    assert "item 7" in index.items(IDS[7]) and len(sd.load_index(stored)) == 1


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="choose a new or empty folder"):
        sd.build_index(np.eye(2)).save(tmp_path)
    assert os.listdir(tmp_path) == ["manifest.json"]
