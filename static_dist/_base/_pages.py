"""The host's account of a cache of prompts: which page holds which tokens' keys, and which page goes next.

It depends only on the order of its calls, so the processes of a job all make the same choices.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

PAGE_TOKENS = 32
_DEFAULT_BYTES = 10**9
_DEFAULT_MOST_PAGES = 2048  # so that a small model does not take the whole default


@dataclasses.dataclass
class PromptCounters:
    hits: int = 0  # tokens whose keys were found
    misses: int = 0  # tokens that the model read
    bytes: int = 0  # of the pages in use


def count_pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def pages_within(budget: int | None, page_bytes: int, sharers: int = 1) -> int:
    """A budget of None stands for the default, which is divided among the `sharers` of one memory."""
    if budget is None:
        return min(_DEFAULT_BYTES // sharers // page_bytes, _DEFAULT_MOST_PAGES)
    return budget // page_bytes


def page_names(prompt: np.ndarray, *, both_ways: bool, owner: int | None = None) -> list[bytes]:
    """For each page, a hash of all the tokens that its keys depend on. Those of different owners never match."""
    tokens = np.ascontiguousarray(prompt, np.int32)
    running = hashlib.sha256(f"{owner} ".encode())
    if both_ways:
        running.update(hashlib.sha256(tokens.data).digest())
    names = []
    for start in range(0, len(tokens), PAGE_TOKENS):
        running.update(tokens[start : start + PAGE_TOKENS].data)
        names.append(running.digest())
    return names


class PageSlots:
    """Gives each page one of `capacity` slots, which it takes from the least recently used page if none is free."""

    def __init__(self, capacity: int):
        self.capacity = capacity
        self._slots: collections.OrderedDict[bytes, int] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, name: bytes) -> bool:
        return name in self._slots

    def __getitem__(self, name: bytes) -> int:
        return self._slots[name]

    def clear(self) -> None:
        self._slots.clear()

    def claim(self, prompts: Sequence[Sequence[bytes]]) -> set[bytes]:
        """Finds a slot for every page of these prompts, which must fit. Returns the pages that are yet to be filled."""
        # A page is of use only with all those before it, so a prompt's first page counts as its most recent.
        names = [name for prompt in prompts for name in reversed(prompt)]
        assert len(set(names)) <= self.capacity
        for name in filter(self._slots.__contains__, names):
            self._slots.move_to_end(name)
        new = set()
        for name in names:
            if name not in self._slots:
                is_full = len(self._slots) == self.capacity
                self._slots[name] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                new.add(name)
            self._slots.move_to_end(name)
        return new
