"""The record of how a catalog was read. An index keeps it, so that later files are read in the same way."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Protocol

from static_dist._catalog.formats import FileLayout
from static_dist._catalog.rows._fields import Fields
from static_dist._hub import Tokenizer, matching_tokenizer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(FileLayout):
    """How a catalog was read: its first file's layout, and the arguments of `read_catalog` that decide its IDs.

    Attributes:
      tokenizer: a model's name on the hub, or an absolute path.
      tokenizer_digest: identifies the tokenizer by its contents, wherever it is kept.
      level_offsets: one for each level, or none at all.
      code_formats: for each level, how a code was spelled: a `str.format` template, such as "<a_{}>" or
        "<a_{:03d}>", of the number in the file. None for bare numbers, for text, and for irregular spellings.
      where: the condition that the rows had to meet, and that later ones must meet too.
    """

    tokenizer: str | None = None
    tokenizer_digest: str | None = None
    text_prefix: str = ""
    allow_unknown: bool = False
    end_token: int | None = None
    level_offsets: tuple[int, ...] = ()
    codebook_sizes: tuple[int, ...] = ()
    code_formats: tuple[str, ...] | None = None
    where: str | None = None

    def spell(self, level: int, code: int) -> str:
        """The token, such as "<b_7>", that the catalog would write for this code of the index."""
        if self.code_formats is None:
            raise ValueError("the catalog did not spell its codes as tokens, such as <a_12>")
        if level >= len(self.code_formats) and len(set(self.code_formats)) > 1:
            raise ValueError(f"the catalog spelled only {len(self.code_formats)} levels")
        template = self.code_formats[min(level, len(self.code_formats) - 1)]
        return template.format(code + (self.level_offsets[level] if self.level_offsets else 0))

    def to_json(self) -> dict[str, Any]:
        """A dictionary for `json.dumps`."""
        fields = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Reading":
        """The inverse of `to_json`."""
        known = {field.name for field in dataclasses.fields(cls)}
        if not isinstance(fields, dict) or not known.issuperset(fields):
            raise ValueError(f"not a record of how a catalog was read: {fields!r:.200}")
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**values)

    def load_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that was used, if any. It must still be where it was, and unchanged."""
        if self.tokenizer is None:
            return None
        try:
            tokenizer = matching_tokenizer(self.tokenizer, self.end_token, self.tokenizer_digest)
        except ValueError as error:
            raise ValueError(
                f"the index's tokenizer cannot be loaded, so set tokenizer to a copy of it: {error}"
            ) from None
        if tokenizer is None:
            raise ValueError(
                f"the tokenizer {self.tokenizer} has changed since the index was built; "
                "set tokenizer to a copy of the old one, or build the index again"
            )
        return tokenizer


class HasReading(Protocol):
    """An index, as this layer sees one."""

    @property
    def reading(self) -> Reading | None: ...

    @property
    def stored_fields(self) -> Fields: ...


def tokenizer_source(source: str | os.PathLike[str]) -> str:
    """A name that finds the tokenizer from any working directory."""
    return os.path.abspath(source) if Path(source).exists() else str(source)
