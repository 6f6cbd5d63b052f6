"""Reads a file of requests, one JSON object a line."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from static_dist._base import unique_keys
from static_dist._index import Index
from static_dist._trie import check_request_rules
from static_dist.retrieval._requests import Request, parse_request

MAX_LINE_CHARACTERS = 2**24


@dataclasses.dataclass(frozen=True)
class RequestFile:
    path: str
    requests: list[Request] = dataclasses.field(default_factory=list)
    lines: list[int] = dataclasses.field(default_factory=list)  # each request's line, from 1

    @classmethod
    def read(cls, path: str, index: Index | None, *, need_ids: bool = True) -> "RequestFile":
        """Reads all of it, so that a bad line is reported before any work. Under a grammar, `index` is None."""
        found = cls(path)
        with Path(path).open(encoding="utf-8-sig") as file:
            next_line = functools.partial(file.readline, MAX_LINE_CHARACTERS + 1)
            try:
                for number, line in enumerate(iter(next_line, ""), 1):
                    if len(line) > MAX_LINE_CHARACTERS or line.strip():
                        with found.naming(number):
                            found.requests.append(_parse_line(line, index, need_id=need_ids))
                        found.lines.append(number)
            except UnicodeDecodeError:
                raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        return found

    @contextlib.contextmanager
    def naming(self, line: int) -> Iterator[None]:
        """Puts the file and the line before an error's message."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}, line {line}: {error}") from None


def _parse_line(line: str, index: Index | None, *, need_id: bool) -> Request:
    if len(line) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line holds one request, of at most {MAX_LINE_CHARACTERS:,} characters")
    try:
        fields = json.loads(line, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        is_array = line.lstrip().startswith("[")
        hint = "write one request a line, with no array around them" if is_array else error.msg
        raise ValueError(f"not a JSON object on one line: {hint}") from None
    except RecursionError:
        raise ValueError("not a JSON object on one line: nested too deeply") from None
    request = parse_request(fields, index)
    if need_id and request.id is None:
        raise ValueError("the key 'id' is missing")
    if index is not None and (formulas := request.given(("where", "boost", "values"))):
        check_request_rules(
            index, None, None, **formulas
        )  # so that a slip is found before the model is loaded
    return request
