"""How long the files of a replaced index are kept.

A local disk keeps a deleted file for the processes that have mapped it. NFS and gcsfuse do not: a process on another
host dies with SIGBUS at its next read. So the files stay for a time, however many writes follow in that time.
"""

import os
import time
from pathlib import Path

_VARIABLE = "STATIC_DIST_KEEP_REPLACED_SECONDS"
_DEFAULT_SECONDS = 3600
_MARK = ".replaced"  # in a data folder; its modification time is when the manifest stopped naming that folder


def seconds_to_keep() -> int:
    text = os.environ.get(_VARIABLE) or str(_DEFAULT_SECONDS)
    if not text.isdecimal():
        raise ValueError(f"{_VARIABLE} must be a whole number of seconds, such as 3600; got {text!r}")
    return int(text)


def mark_replaced(data_folder: Path) -> None:
    (data_folder / _MARK).touch()


def may_have_readers(data_folder: Path) -> bool:
    """For a folder that the manifest does not name. One with no mark is left from a write that failed."""
    try:
        replaced_at = (data_folder / _MARK).stat().st_mtime
    except FileNotFoundError:
        return False
    age = max(0.0, time.time() - replaced_at)  # a file server's clock may be ahead of ours
    return age < seconds_to_keep()
