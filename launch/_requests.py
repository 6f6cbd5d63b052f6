"""Reads a file of requests: one {"id": ..., "prompt": [tokens]} a line, perhaps with "subset" and "exclude"."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from static_dist._base import unique_keys
from static_dist._index import Contents
from static_dist._trie import check_exclude

MAX_PROMPT_TOKENS = 2**13
_KEYS = ("id", "prompt", "subset", "exclude")
_LEAST_WIDTH = 16


@dataclasses.dataclass(frozen=True, slots=True)
class Request:
    id: str | int
    prompt: np.ndarray
    line: int
    place: int  # among the requests
    subset: str | None
    exclude: np.ndarray | None


def read_requests(path: str, contents: Contents | None) -> list[Request]:
    """All of them, so that a bad line is reported before any work. A grammar has no `contents`."""
    requests: list[Request] = []
    with Path(path).open(encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(file, 1):
                if line.strip():
                    requests.append(_parse(line, number, len(requests), contents))
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return requests


def _parse(line: str, number: int, place: int, contents: Contents | None) -> Request:
    try:
        fields = json.loads(line, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(
            f"not a JSON object on one line: {getattr(error, 'msg', 'nested too deeply')}"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError(f'expected {{"id": ..., "prompt": [...]}}, got {fields!r:.60}')
    if unknown := [key for key in fields if key not in _KEYS]:
        raise ValueError(f"unknown key {unknown[0]!r:.60}; the keys are {', '.join(_KEYS)}")
    if missing := [key for key in _KEYS[:2] if key not in fields]:
        raise ValueError(f"the key {missing[0]!r} is missing")
    if type(fields["id"]) not in (str, int):
        raise ValueError(f"id must be a string or an integer, not {fields['id']!r:.60}")
    if not isinstance(prompt := fields["prompt"], list):
        raise ValueError(f"prompt must be a list of tokens, not {prompt!r:.60}")
    if len(prompt) > MAX_PROMPT_TOKENS:
        raise ValueError(f"a prompt has at most {MAX_PROMPT_TOKENS:,} tokens, not {len(prompt):,}")
    for token in prompt:
        if type(token) not in (int, float) or not 0 <= token < 2**31 or token % 1:
            raise ValueError(f"prompt token {token!r:.60} is not an integer from 0 to 2**31 - 1")
    tokens = np.array(prompt, np.int32)
    if contents is None:
        if fields.get("subset") is not None or fields.get("exclude"):
            raise ValueError("subset and exclude apply to an index only")
        return Request(fields["id"], tokens, number, place, None, None)
    if (subset := fields.get("subset")) is not None:
        contents.outline.subset_bit(subset)
    if not isinstance(exclude := fields.get("exclude"), list | None):
        raise ValueError(f"exclude must be a list of item ids, not {exclude!r:.60}")
    excluded = check_exclude("exclude", exclude, contents) if exclude else None
    return Request(fields["id"], tokens, number, place, subset, excluded)


def check_prompts(requests: Sequence[Request], path: str, vocab_size: int) -> None:
    for request in requests:
        if (token := request.prompt.max(initial=0)) >= vocab_size:
            raise ValueError(
                f"{path}, line {request.line}: prompt token {token} is outside the model's {vocab_size:,} tokens"
            )


def digest(requests: Sequence[Request]) -> str:
    total = hashlib.sha256()
    for request in requests:
        excluded = None if request.exclude is None else request.exclude.tolist()
        total.update(
            json.dumps([request.id, request.subset, excluded, len(request.prompt)]).encode()
            + request.prompt.tobytes()
        )
    return total.hexdigest()


def pad(requests: Sequence[Request], rows: range, width: int) -> np.ndarray:
    """Some rows of a batch's prompts. Rows past the last request are empty."""
    prompts = np.zeros((len(rows), width), np.int32)
    for prompt, request in zip(prompts, requests[rows.start : rows.stop], strict=False):
        prompt[: len(request.prompt)] = request.prompt
    return prompts


def padded_width(requests: Sequence[Request]) -> int:
    """A power of two, so that few programs are compiled."""
    return 1 << (max(_LEAST_WIDTH, *(len(request.prompt) for request in requests)) - 1).bit_length()
