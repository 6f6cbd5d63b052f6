"""Pending changes lie in layers: an update writes itself, and old layers neither pile up nor show through."""

import itertools
import json
import os
import random
import shutil
import time

import numpy as np
import pytest

import static_dist as sd
from static_dist._index import load_again
from static_dist._index.store import _layers, _store
from tests.support import fields_of


def layer_files(folder):
    return {path: path.stat().st_size for path in folder.glob("data-changes/*")}


def numbered_ids(count):
    return np.stack(np.divmod(np.arange(count), 256), 1)


@pytest.mark.parametrize("seed", range(3))
def test_many_layers_give_what_a_dictionary_has(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(_layers, "_SMALL_BYTES", 0)
    rng = random.Random(seed)
    names = [f"item {number}" if seed % 2 else number - 9 for number in range(120)]
    all_ids = list(itertools.product(range(5), repeat=2))

    def draw():
        return {
            "id": rng.choice(all_ids),
            "on": rng.random() < 0.5,
            "note": rng.choice([None, "", "ab", "é" * 9]),
        }

    def as_arguments(rows):
        return {
            "item_ids": list(rows),
            "subsets": {"on": [row["on"] for row in rows.values()]},
            "fields": {"note": [row["note"] for row in rows.values()]},
        }

    items = {name: draw() for name in names[:60]}  # in catalog order
    last_ids = {}
    sd.build_index([row["id"] for row in items.values()], 5, **as_arguments(items)).save(tmp_path)
    served = sd.load_index(tmp_path)
    depths = []
    for size in [30, 9, 3, 1, 1, 2, 20, 5, 1, 1, 1, 1]:
        gone = rng.sample(list(items), size)
        last_ids |= {name: items.pop(name)["id"] for name in gone}
        new = {name: draw() for name in rng.sample(names, 2 * size)}
        items = {name: row for name, row in items.items() if name not in new} | new
        notes, moves = (
            {name: draw()[key] for name in rng.sample(list(items), size)} for key in ("note", "on")
        )
        for key, values in (("note", notes), ("on", moves)):
            for name, value in values.items():
                items[name] = items[name] | {key: value}
        sd.update_index(
            tmp_path,
            remove=gone,
            add=[row["id"] for row in new.values()],
            **as_arguments(new),
            set_fields={"note": notes},
            join={"on": [name for name in moves if moves[name]]},
            leave={"on": [name for name in moves if not moves[name]]},
        )
        loaded = load_again(served, tmp_path)
        served = sd.Index(loaded.contents.sharing(served.contents), loaded.stored)
        depths.append({kind: len(layers) for kind, layers in served.contents.changes().items()})
        for index in (served, served.compact()):
            assert index.items_batch(all_ids) == [
                [name for name in items if items[name]["id"] == each] for each in all_ids
            ]
            assert fields_of(index, list(items), ["note"]) == [
                {"note": row["note"]} for row in items.values()
            ]
            known = last_ids | {name: row["id"] for name, row in items.items()}
            assert index.history_ids(names) == [
                list(known[name]) if name in known else None for name in names
            ]
            summary = index.summary()
            assert (summary.num_items, summary.subset_sizes) == (
                len(items),
                {"on": sum(row["on"] for row in items.values())},
            )
    assert len({kind for depth in depths for kind in depth if depth[kind] > 1}) >= 4


def test_an_update_writes_only_itself_whatever_is_pending(tmp_path):
    count = 60_000
    prices = {"price": np.ones(count)}
    sd.build_index(numbered_ids(count), subsets={"on": np.zeros(count, bool)}, fields=prices).save(tmp_path)
    sd.update_index(tmp_path, add=numbered_ids(10_000), fields={"price": np.ones(10_000)})
    sd.update_index(
        tmp_path,
        remove=[*range(10_000), *range(count, count + 5000)],
        set_fields={"price": dict.fromkeys(range(10_000, 30_000), 2.0)},
        join={"on": range(30_000, 50_000)},
    )
    added = count + 7000
    for changes in (
        {"set_fields": {"price": {10_000: 3.0, added: 3.0}}},
        {"remove": [10_001, added + 1]},
        {"join": {"on": [added + 2]}, "leave": {"on": [30_000]}},
        {"add": [[0, 0]], "fields": {"price": [1.0]}},
    ):
        before = layer_files(tmp_path)
        sd.update_index(tmp_path, **changes)
        assert 0 < sum(size for path, size in layer_files(tmp_path).items() if path not in before) < 1000
    assert len(list(tmp_path.glob("data-*"))) == 2


def test_what_updates_outdate_does_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "_SMALL_LAYERS_KEPT", 4)
    monkeypatch.setattr(_layers, "_SMALL_BYTES", 0)
    sd.build_index(numbered_ids(100), fields={"price": np.zeros(100)}).save(tmp_path)
    first = sd.update_index(tmp_path, set_fields={"price": {0: -1.0}})
    [mapped] = layer_files(tmp_path)
    for item in range(1, 64):
        index = sd.update_index(tmp_path, set_fields={"price": {item: item}})
        assert len(index.contents.changes()["field0"]) <= 6 and len(layer_files(tmp_path)) <= 6 + 4
    assert not mapped.exists()
    assert all(array._mapping is None for array in first.contents.changes()["field0"][0].values())
    assert fields_of(first, [0, 1], ["price"]) == [{"price": -1}, {"price": 0}]


def test_a_layer_that_readers_map_stays_for_its_hour(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "_SMALL_LAYERS_KEPT", 0)
    monkeypatch.setattr(_layers, "MOST_READ_BYTES", 1000)
    sd.build_index(numbered_ids(100), fields={"price": np.zeros(100)}).save(tmp_path)
    sd.update_index(tmp_path, set_fields={"price": dict.fromkeys(range(100), 1.0)})
    [mapped] = layer_files(tmp_path)
    os.utime(mapped, (0, 0))  # the time counts from its replacement
    for price in (2.0, 3.0):
        sd.update_index(tmp_path, set_fields={"price": dict.fromkeys(range(100), price)})
    assert mapped.exists()
    os.utime(mapped, (0, time.time() - 3601))
    sd.update_index(tmp_path)
    assert not mapped.exists()


def test_a_version_can_be_opened_after_the_folder_has_moved_on(tmp_path):
    sd.build_index(numbered_ids(10)).save(tmp_path)
    served = sd.load_index(tmp_path)
    wanted = sd.update_index(tmp_path, remove=[0]).loaded_as
    newest = sd.update_index(tmp_path, remove=[1]).loaded_as
    assert load_again(served, tmp_path, wanted.manifest).loaded_as == wanted
    (tmp_path / "data-changes" / json.loads(wanted.manifest)["changes"]["items"][0]["file"]).unlink()
    assert load_again(served, tmp_path, wanted.manifest).loaded_as == newest


def test_a_damaged_layer_is_named_and_a_save_repairs_it(tmp_path):
    index = sd.build_index(numbered_ids(10), fields={"price": np.zeros(10)}).update(
        set_fields={"price": {3: 1.0}}
    )
    index.save(tmp_path / "index")
    [path] = layer_files(tmp_path / "index")
    good = path.read_bytes()
    for bad in (b"\xff" + good[1:], good[:8] + b"\0" * 4 + good[12:], good[:-1], None):
        path.unlink() if bad is None else path.write_bytes(bad)
        with pytest.raises(sd.DamagedIndexError, match=path.name):
            sd.load_index(tmp_path / "index").summary(verify=True)
        index.save(tmp_path / "index")
        assert path.read_bytes() == good
    for data in (tmp_path / "index").glob("data-*"):  # as the manual says to copy an index
        shutil.copytree(data, tmp_path / "copy" / data.name)
    shutil.copy(tmp_path / "index" / "manifest.json", tmp_path / "copy")
    assert fields_of(sd.load_index(tmp_path / "copy"), [3], ["price"]) == [{"price": 1}]
