"""Updates to a stored index are atomic, and none is lost."""

import concurrent.futures
import re
import shutil
import subprocess
import sys

import pytest

import static_dist as sd
from static_dist._index import _item_table
from static_dist._index.build import _budget
from static_dist._index.store import _arrays, _store
from tests.support import ROOT, catalog

IDS = catalog("uniform", 3, 40, 300)

# For each call of fsync in turn: a forked process changes the index, and is killed at that call.
KILLER = """
import itertools, os, sys
import static_dist as sd

os.fsync = lambda _: None
path = sys.argv[1]
compacting = sys.argv[2] == "compact"
for fatal in itertools.count():
    sd.build_index([[1, 2], [3, 4]], 8).update(add=[[7, 7]]).save(path)
    if not (child := os.fork()):
        calls = itertools.count()
        os.fsync = lambda _: next(calls) == fatal and os.kill(os.getpid(), 9)
        sd.compact_index(path) if compacting else sd.update_index(path, add=[[5, 6]], remove=[0])
        os._exit(0)
    killed = os.waitpid(child, 0)[1]
    print(sd.load_index(path).items_batch([[1, 2], [3, 4], [5, 6], [7, 7]]))
    if not killed:
        break
"""


@pytest.mark.usefixtures("nothing_kept")  # or each update would find the layers that the last one left
@pytest.mark.parametrize("command", ["update", pytest.param("compact", marks=pytest.mark.slow)])
def test_a_kill_at_any_point_leaves_the_old_items_or_the_new(tmp_path, command):
    seen = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", KILLER, tmp_path, command], text=True
    )
    old = "[[0], [1], [], [2]]"
    new = old if command == "compact" else "[[], [1], [3], [2]]"
    lines = seen.splitlines()
    assert len(lines) > 6 and set(lines) == {old, new} and lines[-1] == new


def test_updates_and_compactions_at_once_lose_nothing(tmp_path):
    sd.build_index(IDS, 40).save(tmp_path)

    def change(number):
        sd.update_index(tmp_path, add=[[number] * 3], item_ids=[1000 + number], remove=[number])
        if number % 5 == 0:
            sd.compact_index(tmp_path)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(change, range(18)))
    index = sd.load_index(tmp_path)
    items = index.items_batch([*IDS, *([number] * 3 for number in range(18))])
    assert {item for each in items for item in each} == {*range(18, 300), *range(1000, 1018)}


@pytest.mark.usefixtures("nothing_kept")
def test_an_update_writes_only_the_change(tmp_path):
    sd.build_index(IDS, 40).save(tmp_path)
    (links,) = tmp_path.glob("data-*/links.bin")
    for item in range(3):
        sd.update_index(tmp_path, remove=[item])
    assert list(tmp_path.glob("data-*/links.bin")) == [links] and len(list(tmp_path.glob("data-*"))) == 2
    assert sd.update_index(tmp_path, add=IDS[:1]).items(IDS[0]) == [300]
    sd.update_index(tmp_path, remove=[300])
    sd.compact_index(tmp_path)
    assert sd.update_index(tmp_path, add=IDS[:1]).items(IDS[0]) == [301], "a number is never used again"


def killed_compaction(path, monkeypatch, *, after_commit):
    """Leaves the files that a kill would: nothing is cleared up on the way out."""
    commit = _store.Writer.commit

    def dying(*arguments):
        if after_commit:
            commit(*arguments)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_store.Writer, "commit", dying)
        sd.compact_index(path)
    assert (path / ".build").exists() and len(list(path.glob("data-*"))) == 3


def files_in(path):
    return sorted(re.sub(r"data-\w+", "data", str(file.relative_to(path))) for file in path.rglob("*"))


@pytest.mark.parametrize(("after_commit", "added"), [(True, []), (False, []), (False, [[1, 2, 3]])])
def test_a_rerun_of_compact_leaves_what_one_run_would(tmp_path, monkeypatch, after_commit, added):
    monkeypatch.setattr(_budget.Budget, "within", lambda *_: _budget.Budget(10_000, per_row=50, per_token=0))
    results = []
    for path in (tmp_path / "killed", tmp_path / "whole"):
        sd.build_index(IDS, 40).save(path)
        sd.update_index(path, remove=[5])
        if path.name == "killed":
            killed_compaction(path, monkeypatch, after_commit=after_commit)
        if added:
            sd.update_index(path, add=added)
        results.append((sd.compact_index(path).loaded_as.digest, files_in(path)))
    assert results[0] == results[1]


def test_a_compaction_that_reads_a_window_at_a_time_gives_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(_arrays, "_WINDOW_BYTES", 256)
    monkeypatch.setattr(_item_table, "_TEXT_BYTES_AT_ONCE", 500)
    names = ["", *(f"{row}" + "é" * (row % 50) for row in range(1, len(IDS)))]
    sd.build_index(IDS[:200], 40, item_ids=names[:200]).save(tmp_path / "index")
    index = sd.update_index(tmp_path / "index", remove=names[1:9], add=IDS[200:], item_ids=names[200:])
    index.compact().save(tmp_path / "in memory")
    compacted = sd.compact_index(tmp_path / "index")
    assert compacted.loaded_as.digest == sd.load_index(tmp_path / "in memory").loaded_as.digest
    assert compacted.ids_of_batch(names[9:]) == IDS[9:, None].tolist()


@pytest.mark.slow
def test_long_item_ids_stay_within_the_memory_limit():
    command = [sys.executable, "-m", "benchmarks.memory", "--items=600000", "--id_bytes=600"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert report.returncode == 0 and report.stdout.count("600 bytes") == 2, report.stdout + report.stderr
