"""Updates to a stored index are atomic, and none is lost."""

import concurrent.futures
import subprocess
import sys

import pytest

import static_dist as sd
from tests.support import catalog

IDS = catalog("uniform", 3, 40, 300)

# For each call of fsync in turn: a forked process changes the index, and is killed at that call.
KILLER = """
import itertools, os, sys
import static_dist as sd

path, compacting = sys.argv[1], sys.argv[2] == "compact"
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


@pytest.mark.parametrize("command", ["update", "compact"])
def test_a_kill_at_any_point_leaves_the_old_items_or_the_new(tmp_path, command):
    seen = subprocess.check_output(
        [sys.executable, "-W", "ignore", "-c", KILLER, tmp_path, command], text=True
    )
    old = "[[0], [1], [], [2]]"
    new = old if command == "compact" else "[[], [1], [3], [2]]"
    lines = seen.splitlines()
    assert len(lines) > 10 and set(lines) == {old, new} and lines[-1] == new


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
