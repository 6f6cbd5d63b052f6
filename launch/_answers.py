"""Writes each answer exactly once, in the requests' order, across any number of interruptions."""

import contextlib
import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from static_dist._base import write_synced
from static_dist._catalog import Tokenizer
from static_dist._constraint import Constraint
from static_dist._search import SampleResult, SearchResult
from static_dist._trie import IndexConstraint
from static_dist.grammar import _engine_tokenizer as engine_tokenizer
from static_dist.launch._requests import Request


class AnswerFile(contextlib.ExitStack):
    """Appends to `<output>.partial`, and renames it when all are there. `<output>.job` says whose it is."""

    def __init__(self, path: str, job: dict[str, str]):
        super().__init__()
        self._path = Path(path).resolve()
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"--output must be a regular file, which {path} is not")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._partial, self._job = (Path(f"{self._path}.{suffix}") for suffix in ("partial", "job"))
        with contextlib.ExitStack() as opening:
            self._file = opening.enter_context(self._partial.open("a+b"))
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another decode is writing {path}") from None
            self.done = self._recover(job)
            self.enter_context(opening.pop_all())
        self.callback(self._remove_if_empty)

    def _recover(self, job: dict[str, str]) -> int:
        """Counts the whole lines, and cuts off a torn one."""
        self._file.seek(0)
        done = size = 0
        for line in self._file:
            if not line.endswith(b"\n") or b"\0" in line:  # a power cut can leave a hole of zeros
                break
            done, size = done + 1, size + len(line)
        if done:
            earlier = self._job.read_text().splitlines() if self._job.exists() else []
            if changed := [key for key, value in job.items() if f"{key} {value}" not in earlier]:
                raise ValueError(
                    f"{self._partial} holds {done:,} answers of a run that differs in its {changed[0]}; "
                    "rerun as before to finish it, or delete it"
                )
        else:
            write_synced(self._job, "".join(f"{key} {value}\n" for key, value in job.items()).encode())
        self._file.truncate(size)
        return done

    def append(self, lines: Sequence[str]) -> None:
        self._file.write("".join(lines).encode())
        self._file.flush()
        self.done += len(lines)

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        self._job.unlink()

    def _remove_if_empty(self) -> None:
        if self.done == 0:
            self._partial.unlink(missing_ok=True)
            self._job.unlink(missing_ok=True)


def format_answers(
    requests: Sequence[Request], result: SearchResult, constraint: Constraint, tokenizer: Tokenizer | None
) -> list[str]:
    """One line a request, from a result on the host whose first rows are theirs."""
    items = constraint.items(result.tokens) if isinstance(constraint, IndexConstraint) else None

    def found(row: int, slot: int) -> dict[str, Any]:
        tokens = result.tokens[row, slot, : result.lengths[row, slot]].tolist()
        fields = {"tokens": tokens, "score": _short(result.scores[row, slot])}
        if isinstance(result, SampleResult):
            fields |= {
                "log_prob": _short(result.log_probs[row, slot]),
                "log_kept": _short(result.log_kept[row, slot]),
            }
        if items is not None:
            fields["items"] = items[row][slot]
        if tokenizer is not None:
            fields["text"] = engine_tokenizer(tokenizer).decode_str(tokens)
        return fields

    lines = []
    for row, request in enumerate(requests):
        results = [found(row, slot) for slot in range(int(result.valid[row].sum()))]
        answer: dict[str, Any] = {"id": request.id, "results": results}
        if isinstance(result, SampleResult):
            answer["effective_size"] = _short(result.effective_size[row])
        if result.saw_nan[row]:
            answer["saw_nan"] = True
        lines.append(json.dumps(answer) + "\n")
    return lines


def _short(number: Any) -> float:
    """Through `str`, a float32 gets its own shortest digits, not a float64's."""
    return float(str(number))
