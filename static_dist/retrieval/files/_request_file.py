"""Reads a file of requests, one JSON object a line."""

import contextlib
import dataclasses
import functools
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from static_dist._base import unique_keys
from static_dist._index import Index
from static_dist._rules import Rule
from static_dist.retrieval._request import Request, parse_request

MAX_LINE_CHARACTERS = 2**24
_OTHER_FORMATS = {  # by their first bytes
    rb"PAR1": "a Parquet file",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"PK\x03\x04": "a zip archive, as .xlsx, .npz and .pt files are",
    rb"\xd0\xcf\x11\xe0": "an Excel or other Office file",
    rb"SQLite format": "a database",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed",
    rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|[ -~]\0[ -~]\0|\0[ -~]\0[ -~]": "text in UTF-16 or UTF-32",
    rb"[^\n]*\0": "a binary file",
}
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclasses.dataclass(frozen=True)
class RequestFile:
    path: str
    requests: list[Request] = dataclasses.field(default_factory=list)
    lines: list[int] = dataclasses.field(default_factory=list)  # each request's line, from 1

    @classmethod
    def read(cls, path: str, index: Index | None, *, need_ids: bool = True) -> "RequestFile":
        """Reads all of it, so that a bad line is reported before any work. Under a grammar, `index` is None."""
        found = cls(path)
        with Path(path).open("rb") as binary:
            _check_format(path, binary.peek()[:64])  # which takes nothing from a pipe
            file = io.TextIOWrapper(binary, "utf-8-sig", errors="surrogateescape")
            next_line = functools.partial(file.readline, MAX_LINE_CHARACTERS + 1)
            for number, line in enumerate(iter(next_line, ""), 1):
                if len(line) > MAX_LINE_CHARACTERS or line.strip():
                    with found.naming(number):
                        found.requests.append(_parse_line(line, index, need_id=need_ids))
                    found.lines.append(number)
        return found

    @contextlib.contextmanager
    def naming(self, line: int) -> Iterator[None]:
        """Puts the file and the line before an error's message."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}, line {line}: {error}") from None


def _check_format(path: str, head: bytes) -> None:
    for opening, what in _OTHER_FORMATS.items():
        if re.match(opening, head):
            raise ValueError(
                f"{path} is {what}, but requests must be plain JSON Lines in UTF-8: one object a line"
            )


def _parse_line(line: str, index: Index | None, *, need_id: bool) -> Request:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line holds one request, of at most {MAX_LINE_CHARACTERS:,} characters")
    if undecoded := _UNDECODED_BYTE.search(line):
        raise ValueError(f"column {undecoded.start() + 1} is not UTF-8 text; save the file as UTF-8")
    line = line.removeprefix("\ufeff")  # files that were joined each bring their own mark
    try:
        fields = json.loads(line, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"not a JSON object on one line: {_slip(line.strip(), error)}") from None
    except RecursionError:
        raise ValueError("not a JSON object on one line: nested too deeply") from None
    request = parse_request(fields, index)
    if need_id and request.id is None:
        raise ValueError("the key 'id' is missing")
    if index is not None and (request.where or request.boost or request.values):
        # So that a slip is found before the model is loaded.
        Rule.checked(index.contents, where=request.where, boost=request.boost, values=request.values)
    return request


def _slip(line: str, error: json.JSONDecodeError) -> str:
    if line.startswith("["):
        return "write one request a line, with no array around them"
    if line == "{":
        return "write each request on one line, as `jq -c .` does"
    if not line.startswith("{"):
        return f"it begins with {line[:20]!r}; requests are JSON Lines, with no header or comment, and not a table"
    return f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
