"""The work folder of a build on disk: tasks that are each done once, by whichever process gets there first.

Locks are `flock`s, which the system frees when a process dies, so a killed build needs no repair.
"""

import contextlib
import dataclasses
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from static_dist._base import format_size
from static_dist._index.store._store import WORK_FOLDER

Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """A `.npy` file that is mapped only for the length of a read, so that it never adds to resident memory."""

    path: Path

    def mapped(self) -> np.ndarray:
        return np.asarray(np.lib.format.open_memmap(self.path, "r"))

    def __len__(self) -> int:
        return len(self.mapped())

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.mapped()[span].copy()

    def __setitem__(self, span: slice, entries: np.ndarray) -> None:
        np.lib.format.open_memmap(self.path, "r+")[span] = entries


class Scratch:
    def __init__(self, folder: Path):
        self._folder = folder

    def run(self, name: str, task: Callable[[], Arrays], *, wait: bool, needs: str | None = None) -> bool:
        """Stores `task`'s arrays as `name`, unless that is done. False if another process is at it.

        The task runs again if its array `needs` has been deleted since.
        """
        target = self._folder / name
        draft = self._folder / f"{name}.draft"
        with (self._folder / f"{name}.claim").open("a") as claim:
            if not _lock(claim.fileno(), wait):
                return False
            if not (target / f"{needs}.npy" if needs else target).exists():
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                for key, array in task().items():
                    _write_array(draft / f"{key}.npy", array)
                if target.exists():  # other processes may be reading the rest
                    (draft / f"{needs}.npy").rename(target / f"{needs}.npy")
                    shutil.rmtree(draft)
                else:
                    draft.rename(target)
        return True

    def arrays(self, name: str) -> dict[str, ArrayFile]:
        return {path.stem: ArrayFile(path) for path in (self._folder / name).iterdir()}

    def join(self, name: str, parts: Sequence[ArrayFile]) -> ArrayFile:
        """A copy of `parts`, end to end, for one process to work on."""
        path = self._folder / f"{name}.npy"
        with path.open("wb") as file:
            header = np.lib.format.header_data_from_array_1_0(parts[0][:0])
            np.lib.format.write_array_header_1_0(file, header | {"shape": (sum(map(len, parts)),)})
            file.writelines(part.mapped().data for part in parts)
        return ArrayFile(path)

    def check_room(self, needed: int) -> None:
        """Refuses a build that needs more than the free disk and what it has already written."""
        room = shutil.disk_usage(self._folder).free
        if room < needed:
            for path in self._folder.glob("*/*"):
                with contextlib.suppress(FileNotFoundError):  # another process has moved it
                    room += path.stat().st_size
        if room < needed:
            raise ValueError(
                f"the build needs about {format_size(needed)} of disk in {self._folder.parents[1]}, "
                f"but {format_size(room)} is free"
            )


@contextlib.contextmanager
def open_scratch(index_folder: Path, settings: str) -> Iterator[Scratch]:
    """Joins the build in `index_folder`. The last process to leave clears up, unless a rerun can resume."""
    folder = index_folder / WORK_FOLDER / settings
    with _open_members(index_folder) as members:
        if not folder.exists():
            _clear_if_alone(index_folder, members)
        fcntl.flock(members, fcntl.LOCK_SH)
        folder.mkdir(parents=True, exist_ok=True)
        yield Scratch(folder)
        _clear_if_alone(index_folder, members)


def clear_scratch(index_folder: Path) -> None:
    """Removes the work of interrupted builds, unless a build is running."""
    if (index_folder / WORK_FOLDER).exists():
        with _open_members(index_folder) as members:
            _clear_if_alone(index_folder, members)


def _open_members(index_folder: Path) -> IO[str]:
    """The file that each process of a build holds a shared lock on. On NFS, that needs read access."""
    return (index_folder / f"{WORK_FOLDER}-lock").open("a+")


def _clear_if_alone(index_folder: Path, members: IO[str]) -> None:
    fcntl.flock(members, fcntl.LOCK_UN)
    if _lock(members.fileno(), wait=False):
        # Renamed first, so that no rerun resumes from tasks that a kill has left half deleted.
        for entry in list((index_folder / WORK_FOLDER).glob("*")):
            entry.rename(entry.with_name(f"removed-{secrets.token_hex(8)}"))
        shutil.rmtree(index_folder / WORK_FOLDER, ignore_errors=True)


def _lock(descriptor: int, wait: bool) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def _write_array(path: Path, array: np.ndarray) -> None:
    with path.open("wb") as file:
        # `np.save` would report a full disk as a short write, without the cause.
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(np.ascontiguousarray(array).data)
        file.flush()
        os.fsync(file.fileno())
