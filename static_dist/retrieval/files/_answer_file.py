"""Writes each answer exactly once, in the requests' order, across any number of interruptions."""

import contextlib
import fcntl
import json
import os
from collections.abc import Mapping
from pathlib import Path

from static_dist._base import clock_minute, write_synced
from static_dist.retrieval._request import DIGEST_BYTES
from static_dist.retrieval.files._request_file import RequestFile


class AnswerFile(contextlib.ExitStack):
    """Appends to `<output>.partial`, and renames it when every answer is there.

    `<output>.job` says what those answers came from. Its first line is JSON, with `job` and the rules' time. A short
    digest of each request follows, so that the requests that have no answer yet are free to change.
    """

    def __init__(self, path: str, job: Mapping[str, str], requests: RequestFile, minute: int):
        super().__init__()
        self._path = Path(path).resolve()
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"--output must be a regular file, which {path} is not")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._partial = Path(f"{self._path}.partial")
        self._job = Path(f"{self._path}.job")
        self._next_job = Path(f"{self._path}.job.partial")
        with contextlib.ExitStack() as opening:
            self._file = opening.enter_context(self._partial.open("a+b"))
            if not self._lock():
                raise ValueError(f"another decode is writing {path}")
            self.done, size = self._count_whole_lines()
            digests = [request.digest() for request in requests.requests]
            if self.done:
                self._check_same_job(job, requests, digests)
            write_synced(
                self._next_job, json.dumps({**job, "minute": minute}).encode() + b"\n" + b"".join(digests)
            )
            self._file.truncate(size)
            self._next_job.replace(self._job)
            self.enter_context(opening.pop_all())
        self.callback(self._remove_if_empty)

    @staticmethod
    def minute(path: str) -> int:
        """The time for a run's rules: that of the run which it resumes, if any."""
        resolved = Path(path).resolve()
        with contextlib.suppress(
            OSError, ValueError, KeyError
        ):  # which `AnswerFile` itself reports, if it matters
            if os.path.getsize(f"{resolved}.partial"):
                with open(f"{resolved}.job", "rb") as job:
                    return int(json.loads(job.readline())["minute"])
        return clock_minute()

    def append(self, answer: Mapping[str, object]) -> None:
        self._file.write(json.dumps(answer).encode() + b"\n")
        self._file.flush()
        self.done += 1

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        self._job.unlink()

    def _lock(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that was just finishing has made this very file its output.
            return os.path.samestat(os.fstat(self._file.fileno()), self._partial.stat())
        except (BlockingIOError, FileNotFoundError):
            return False

    def _count_whole_lines(self) -> tuple[int, int]:
        """How many there are before the first torn one, and their bytes."""
        self._file.seek(0)
        count = 0
        size = 0
        for line in self._file:
            if not line.endswith(b"\n") or b"\0" in line:  # a power cut can leave a hole of zeros
                break
            count += 1
            size += len(line)
        return count, size

    def _check_same_job(self, job: Mapping[str, str], requests: RequestFile, digests: list[bytes]) -> None:
        def refusal(cause: str) -> ValueError:
            return ValueError(
                f"{self._partial} holds {self.done:,} answers of a run that {cause}; "
                "rerun as before to finish it, or delete it"
            )

        try:
            header, _, earlier_digests = self._job.read_bytes().partition(b"\n")
            earlier = json.loads(header)
        except (FileNotFoundError, ValueError):
            raise ValueError(
                f"{self._partial} holds {self.done:,} answers, but {self._job} does not say whose; delete both"
            ) from None
        if changed := [key for key, value in job.items() if earlier.get(key) != value]:
            raise refusal(f"differs in its {changed[0]}")
        for number, digest in enumerate(digests[: self.done]):
            if not earlier_digests.startswith(digest, number * DIGEST_BYTES):
                raise refusal(f"differs in its requests, at line {requests.lines[number]} of {requests.path}")
        if len(digests) < self.done:
            raise refusal(f"differs in its requests, of which there are now only {len(digests):,}")

    def _remove_if_empty(self) -> None:
        if self.done == 0:
            self._partial.unlink(missing_ok=True)
            self._job.unlink(missing_ok=True)
