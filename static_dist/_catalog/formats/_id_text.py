"""IDs written as text. The patterns serve both Python's `re` and DuckDB."""

import re

# 12 7 200, 12-7-200, [12, 7, 200]. A dash after another separator is a minus sign, and does not match.
_NUMBERS = r"""[\s\[("']*\d+(?:\.0+)?(?:(?:["']?\s*[,;|/_]\s*["']?|\s+|-| - )\d+(?:\.0+)?)*[\s\])"']*"""
# <a_12><b_7>, <L0_12> <L1_7>, <|sid_start|><|sid_12|>. A tag with no number at its end is only a marker.
_TAGS = r"""(?:[\s,\[\]"']*<\|?/?(?:\w*[A-Za-z0-9][:-])?\w+\|?>)+[\s\]"']*"""

WHOLE = f"{_NUMBERS}|{_TAGS}"
NUMBER = r"(\d+)(?:\.0+)?"
TAG_NUMBER = r"(\d+)\|?>"
NUMBERED_TAG = r"<[^<>]*\d\|?>"

_WHOLE, _NUMBER, _TAG_NUMBER = (re.compile(pattern, re.ASCII) for pattern in (WHOLE, NUMBER, TAG_NUMBER))


def parse(text: str) -> list[int]:
    """Empty if `text` is not an ID."""
    if not _WHOLE.fullmatch(text):
        return []
    return [int(number) for number in (_TAG_NUMBER if "<" in text else _NUMBER).findall(text)]


def refusal(text: str | None) -> str:
    return "has no ID" if text is None else f"{text!r:.80} is not an ID of whole, non-negative numbers"
