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

LevelTags = frozenset[tuple[int, str]]  # the distinct pairs of a level and a numbered tag that stands at it

_WHOLE = re.compile(WHOLE, re.ASCII)
_NUMBER = re.compile(NUMBER, re.ASCII)
_TAG_NUMBER = re.compile(TAG_NUMBER, re.ASCII)
_NUMBERED_TAG = re.compile(NUMBERED_TAG, re.ASCII)


def parse(text: str) -> list[int]:
    """Empty if `text` is not an ID."""
    if not _WHOLE.fullmatch(text):
        return []
    return [int(number) for number in (_TAG_NUMBER if "<" in text else _NUMBER).findall(text)]


def numbered_tags(text: str) -> list[str]:
    """The tags that spell the codes of an ID. Empty unless `text` is an ID that is written in tags."""
    return _NUMBERED_TAG.findall(text) if "<" in text and _WHOLE.fullmatch(text) else []


def looks_like_id(text: str) -> bool:
    """Whether `text` is an ID, and is more than one bare number, which could be anything."""
    codes = parse(text)
    return len(codes) > 1 or (len(codes) == 1 and text.lstrip()[0] in "[<")


def refusal(text: str | None) -> str:
    if text is None:
        return "has no ID"
    hint = (
        "; to make IDs from text, set tokenizer" if re.search(r"[^\W\d_]", text) and "<" not in text else ""
    )
    return f"{text!r:.80} is not an ID of whole, non-negative numbers{hint}"
