"""The errors that callers may want to tell from other `ValueError`s."""

from pathlib import Path


class DamagedIndexError(ValueError):
    def __init__(self, path: Path, cause: str):
        super().__init__(f"the index is damaged: {path} {cause}; copy it again or rebuild it")
