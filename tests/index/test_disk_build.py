"""The build on disk gives the bytes of the build in memory, however it is cut, shared or interrupted."""

import fcntl
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import static_dist as sd
from static_dist._catalog import as_chunks
from static_dist._index import Coding
from static_dist._index.build import _budget, _on_disk, _runs
from static_dist._index.store import _store
from tests.support import ROOT, catalog, catalogs

IDS = catalog("skewed", 5, 40, 600)

# Builds IDS in runs of 200 rows, and kills itself at the given call of fsync.
WORKER = """
import itertools, os, signal, sys
import static_dist as sd
from static_dist._index.build import _budget
from tests.index.test_disk_build import IDS, budget_for

def build(fatal):
    calls = itertools.count()
    os.fsync = lambda _: next(calls) == fatal and os.kill(os.getpid(), signal.SIGKILL)
    sd.build_index_on_disk([IDS], sys.argv[1], vocab_size=40)

_budget.Budget.within = lambda *_: budget_for(200)
for line in sys.stdin:  # forked, since importing takes longer than building
    children = [os.fork() or os._exit(build(int(fatal)) or 0) for fatal in line.split()]
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


def budget_for(rows):
    """Runs of this many rows, or of fewer if they have item ids."""
    return _budget.Budget(capacity=1000 * rows, per_row=1000, per_token=0)


def digest(ids, vocab_size=40, **options):
    with tempfile.TemporaryDirectory() as folder:
        sd.build_index(ids, vocab_size, **options).save(folder)
        return sd.load_index(folder).loaded_as.digest


def build(chunks, path, run_rows=200, vocab_size=40, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_budget.Budget, "within", lambda *_: budget_for(run_rows))
        return sd.build_index_on_disk(chunks, path, vocab_size=vocab_size, **options)


@pytest.fixture
def forked(tmp_path):
    """Runs a build in a process of its own for each argument, at once, and gives their exit statuses."""
    command = [sys.executable, "-W", "ignore", "-c", WORKER, tmp_path]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:

        def run(*fatal_calls):
            print(*fatal_calls, file=parent.stdin, flush=True)
            return [int(status) for status in parent.stdout.readline().split()]

        yield run


@settings(max_examples=25)
@given(
    catalogs(),
    st.integers(1, 6),
    st.integers(1, 5),
    st.sampled_from([None, int, str]),
    st.sampled_from([0, 2, 31]),
)
def test_equal_to_the_build_in_memory(drawn, runs, parts, naming, subset_count):
    ids, vocab_size = drawn
    names = naming and np.array([naming(row * 977 % 1009) for row in range(len(ids))])
    subsets = {f"s{n}": np.random.default_rng(n).random(len(ids)) < 0.1 for n in range(subset_count)}
    chunks = [
        (ids[rows], naming and names[rows], {name: flags[rows] for name, flags in subsets.items()})
        for rows in np.array_split(np.arange(len(ids)), parts)
    ]
    with tempfile.TemporaryDirectory() as folder:
        index = build(chunks, folder, -(-len(ids) // runs), vocab_size)
    assert index.loaded_as.digest == digest(ids, vocab_size, item_ids=names, subsets=subsets)


@pytest.mark.parametrize("ids", [np.zeros((2000, 3), int), np.sort(catalog("skewed", 3, 40, 2000), axis=0)])
def test_no_skew_makes_a_stretch_too_large(ids, tmp_path, monkeypatch):
    sizes = []
    merge = _runs.merge_stretch

    def measured(*arguments):
        piece = merge(*arguments)
        sizes.append(len(piece["rows"]))
        return piece

    monkeypatch.setattr(_runs, "merge_stretch", measured)
    assert build([ids], tmp_path).loaded_as.digest == digest(ids)
    assert max(sizes) <= 200


def test_items_numbered_past_32_bits(tmp_path):
    origin = 2**32 - 300
    plan = _on_disk.DiskBuild(coding=Coding(40), length=5, budget=budget_for(200), origin=origin)
    index = plan.run(as_chunks([IDS]), tmp_path, 0)
    expected = [[origin + row for row in rows] for rows in sd.build_index(IDS).items_batch(IDS)]
    assert index.items_batch(IDS) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("nothing_kept")
def test_a_kill_at_any_point_leaves_the_old_index_and_a_rerun_finishes(tmp_path, forked):
    old = digest([[1, 2]])
    new = digest(IDS)
    for fatal in itertools.count(0, 5):
        sd.build_index([[1, 2]], 40).save(tmp_path)
        if forked(fatal) == [0]:
            break
        assert sd.load_index(tmp_path).loaded_as.digest in (old, new)
        assert forked(-1) == [0] and sd.load_index(tmp_path).loaded_as.digest == new
        assert len(list(tmp_path.glob("data-*"))) == 1 and not (tmp_path / ".build").exists()
    assert fatal > 50


def test_a_rerun_repeats_no_finished_work_and_uses_none_that_is_stale(tmp_path, forked, monkeypatch):
    assert forked(7) == [-signal.SIGKILL]  # in the third run
    changed = np.concatenate([IDS[:200], IDS[200:][::-1]])
    sorts = []
    sort = _runs.sort_batch
    monkeypatch.setattr(_runs, "sort_batch", lambda batch, coding: sorts.append(1) or sort(batch, coding))
    assert build([changed], tmp_path).loaded_as.digest == digest(changed)
    assert len(sorts) == 2


def test_processes_share_one_build(tmp_path, forked):
    assert forked(-1, -1, -1) == [0, 0, 0]
    assert sd.load_index(tmp_path).loaded_as.digest == digest(IDS)


def test_free_disk_is_checked_before_any_work(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    chunks = iter([IDS, IDS])
    with pytest.raises(ValueError, match=r"needs about .* of disk .* but 1\.0 MB is free"):
        build(chunks, tmp_path, num_items=200_000)
    assert len(list(chunks)) == 1


def test_a_bad_late_row_leaves_the_old_index(tmp_path):
    old = build([IDS], tmp_path).loaded_as.digest
    with pytest.raises(ValueError, match="chunk 1, row 1: token 40 is outside"):
        build([IDS, [[0] * 5, [40] * 5]], tmp_path)
    with pytest.raises(ValueError, match=r"chunk 1, row 0: has 4 tokens .* earlier rows have 5"):
        build([IDS, IDS[:, :4]], tmp_path)
    with pytest.raises(ValueError, match=r"memory_limit must be at least 500\.0 MB"):
        sd.build_index_on_disk([IDS], tmp_path, vocab_size=40, memory_limit="1MB")
    assert sd.load_index(tmp_path).loaded_as.digest == old


@settings(max_examples=20)
@given(
    st.integers(0, 99),
    st.sampled_from([3, 40, 70_000]),
    st.sampled_from([2, 9, 40]),
    st.integers(1, 5),
    st.sampled_from([None, 45]),
)
def test_ids_of_varying_length_equal_the_build_in_memory(seed, vocab_size, longest, runs, max_length):
    rng = np.random.default_rng(seed)
    end_token = int(rng.integers(vocab_size))
    codes = np.setdiff1d(rng.integers(vocab_size, size=40), end_token)
    ids = [codes[rng.zipf(2.0, rng.integers(1, longest + 1)) % len(codes)].tolist() for _ in range(120)]
    names = [f"é{row}" for row in range(120)]
    odd = rng.random(120) < 0.3
    chunks = [(ids[rows], names[rows], {"odd": odd[rows]}) for rows in (slice(7), slice(7, None))]
    options = {"end_token": end_token, "max_length": max_length}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        budget = _budget.Budget(capacity=120 * (60 + 5 * longest) // runs, per_row=10, per_token=10)
        patch.setattr(_budget.Budget, "within", lambda *_: budget)
        index = sd.build_index_on_disk(chunks, folder, vocab_size=vocab_size, **options)
        assert index.loaded_as.digest == digest(
            ids, vocab_size, item_ids=names, subsets={"odd": odd}, **options
        )

        changed = sd.update_index(folder, remove=names[::7], add=ids[:3], item_ids=["x", "y", "z"])
        changed.compact().save(f"{folder}/.in-memory")
        assert (
            sd.compact_index(folder).loaded_as.digest
            == sd.load_index(f"{folder}/.in-memory").loaded_as.digest
        )


def test_an_id_past_max_length_is_named(tmp_path):
    with pytest.raises(ValueError, match="chunk 1, row 1: has 3 tokens, but max_length is 2"):
        build([[[1]], [[1, 2], [1, 2, 3]]], tmp_path, end_token=0, max_length=2)
    with pytest.raises(ValueError, match="max_length is for IDs of varying length"):
        build([IDS], tmp_path, max_length=9)
    with pytest.raises(ValueError, match="dense_levels must be an integer from 0 to 2"):
        build([[[1]]], tmp_path, end_token=0, dense_levels=3)


def test_runs_are_limited_by_their_bytes(tmp_path, monkeypatch):
    held = []
    sort = _runs.sort_batch

    def measured(batch, coding):
        held.append(len(batch.item_ids["item_text"]))
        return sort(batch, coding)

    monkeypatch.setattr(_runs, "sort_batch", measured)
    names = [f"{row}" + "東" * (5000 if 100 <= row < 130 else 0) for row in range(len(IDS))]
    assert build([(IDS, names)], tmp_path).loaded_as.digest == digest(IDS, item_ids=names)
    assert 2 * max(held) <= budget_for(200).capacity < sum(held)


def test_a_rerun_on_a_changed_catalog_needs_no_third_try(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_store.Writer, "commit", lambda *_: signal.raise_signal(signal.SIGINT))
        build([IDS], tmp_path)
    assert build(iter([IDS[:-1]]), tmp_path).loaded_as.digest == digest(IDS[:-1])
    assert not (tmp_path / ".build").exists()


def test_locks_are_taken_as_nfs_requires(tmp_path, monkeypatch):
    modes = {fcntl.LOCK_SH: set(), fcntl.LOCK_EX: set()}
    flock = fcntl.flock

    def recorded(file, operation):
        if (kind := operation & ~fcntl.LOCK_NB) in modes:
            modes[kind].add(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE)
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", recorded)
    build([IDS], tmp_path)
    assert modes == {fcntl.LOCK_SH: {os.O_RDWR}, fcntl.LOCK_EX: {os.O_RDWR, os.O_WRONLY}}
