"""Byte counts as people write them."""

import re

from static_dist._base import _checks

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(name: str, size: int | str) -> int:
    if not isinstance(size, str):
        return _checks.check_integer(name, size, 1)
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", size.strip().lower())
    if not match:
        raise ValueError(f"{name} must be a size such as 2GB or 512MiB, not {size!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]])


def format_size(size: float) -> str:
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
