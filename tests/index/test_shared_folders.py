"""An index on a file system that several hosts share, where a deleted file is gone for its readers too."""

import errno
import fcntl
import json
import os
import time
from pathlib import Path

import pytest

import static_dist as sd
from static_dist._index import stored_as
from tests.support import catalog

IDS = catalog("uniform", 3, 40, 100)
HOUR = 3600


def files_in_use(folder):
    """What a reader on another host maps if it opens the index now. It dies with SIGBUS if one is deleted."""
    folders = json.loads((folder / "manifest.json").read_text())["folders"]
    return {folder / data / f"{name}.bin" for name, data in folders.items()}


def let_time_pass(folder, seconds):
    for path in folder.rglob("*"):
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


@pytest.mark.parametrize("rebuild", [sd.compact_index, lambda path: sd.build_index(IDS[1:], 40).save(path)])
def test_a_reader_keeps_its_files_through_a_rebuild_and_a_run_of_updates(tmp_path, rebuild):
    sd.build_index(IDS, 40).save(tmp_path)
    sd.update_index(tmp_path, remove=[0])
    mapped = files_in_use(tmp_path)
    let_time_pass(tmp_path, 5 * HOUR)  # the time counts from the replacement, not from the build
    rebuild(tmp_path)
    for item in range(1, 4):
        sd.update_index(tmp_path, remove=[item])
        let_time_pass(tmp_path, HOUR / 4)
    sd.update_index(tmp_path, remove=[4])
    assert all(map(Path.exists, mapped))

    let_time_pass(tmp_path, HOUR / 2)
    sd.update_index(tmp_path, remove=[5])
    assert not any(map(Path.exists, mapped))
    let_time_pass(tmp_path, 2 * HOUR)
    sd.compact_index(tmp_path)
    let_time_pass(tmp_path, 2 * HOUR)
    assert sd.compact_index(tmp_path).num_items == 94 and len(list(tmp_path.glob("data-*"))) == 1


def test_an_index_that_is_put_back_gets_its_full_time_again(tmp_path):
    sd.build_index(IDS).save(tmp_path)
    first = sd.load_index(tmp_path)
    sd.build_index(IDS[:5]).save(tmp_path)
    first.save(tmp_path)
    mapped = files_in_use(tmp_path)
    let_time_pass(tmp_path, 2 * HOUR)
    sd.build_index(IDS[:6]).save(tmp_path)
    assert all(map(Path.exists, mapped))


def test_the_time_can_be_set(tmp_path, monkeypatch):
    sd.build_index(IDS).save(tmp_path)
    monkeypatch.setenv("STATIC_DIST_KEEP_REPLACED_SECONDS", "2h")
    with pytest.raises(ValueError, match="KEEP_REPLACED_SECONDS must be a whole number of seconds"):
        sd.update_index(tmp_path, remove=[0])
    monkeypatch.setenv("STATIC_DIST_KEEP_REPLACED_SECONDS", "0")
    monkeypatch.setattr(time, "time", lambda: 0.0)  # far behind the file server's clock
    sd.build_index(IDS[:5]).save(tmp_path)
    assert len(list(tmp_path.glob("data-*"))) == 1


def test_the_manifest_tells_every_write_from_the_last(tmp_path):
    sd.build_index(IDS).save(tmp_path)
    first = stored_as(tmp_path)
    assert first == sd.load_index(tmp_path).loaded_as
    sd.build_index(IDS).save(tmp_path)
    assert stored_as(tmp_path) != first and stored_as(tmp_path).digest == first.digest
    assert (
        sd.update_index(tmp_path, remove=[0]).loaded_as.digest == stored_as(tmp_path).digest != first.digest
    )


def test_every_write_locks_as_nfs_requires(tmp_path, monkeypatch):
    """flock(2): NFS takes a lock on a range of bytes instead, which needs read access if shared, else write."""
    flock = fcntl.flock
    refused = {fcntl.LOCK_SH: os.O_WRONLY, fcntl.LOCK_EX: os.O_RDONLY}

    def nfs_flock(file, operation):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == refused.get(operation & ~fcntl.LOCK_NB):
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    sd.build_index(IDS).save(tmp_path)
    sd.update_index(tmp_path, remove=[0])
    assert sd.compact_index(tmp_path).num_items == 99
