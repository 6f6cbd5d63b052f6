"""The errors that callers may want to tell from other `ValueError`s."""

from pathlib import Path


class DamagedIndexError(ValueError):
    """A file of a stored index is missing, cut short or changed.

    Blocks are verified when they are first read, so any call that reads an index can raise this.

    Args:
      path: the damaged file.
      cause: what is wrong with it.
    """

    def __init__(self, path: Path, cause: str):
        super().__init__(path, cause)  # pickle makes the error again from these
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"the index is damaged: {self.path} {self.cause}; copy it again or rebuild it"
