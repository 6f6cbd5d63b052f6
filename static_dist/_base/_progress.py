"""Progress bars, on standard error, for work that turns out to be long."""

import sys

from tqdm import tqdm


def progress_bar(
    shown: bool, description: str, total: int | None, unit: str = "items", done: int = 0
) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10  # a log gets fewer updates than a terminal
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=f" {unit}",
        unit_scale=True,
        disable=not shown,
        delay=1,
        mininterval=interval,
    )
