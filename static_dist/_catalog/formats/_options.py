"""What every reader is given, and what it gives back."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from static_dist._base import RowName, check_integer, clock_minute
from static_dist._catalog.formats._text import TextEncoder
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import Fields, field_compares_rows
from static_dist._sql import compares_rows

BATCH_BYTES = 2**22  # of input, for one chunk. As Python objects it takes up to several times that.
BATCH_ROWS = 2**17


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileLayout:
    """Where a file held its IDs and its item ids.

    Attributes:
      columns: all columns of a table, or the header of a file of lines.
      id_columns: those that held the ID, whether given or detected.
      item_column: the one that held the item ids; "" if row numbers were asked for, None if there was none.
      header: as the caller declared it.
      item_first: whether each line began with its item id; None if that was neither declared nor found.
      keys_are_items: the same for the keys of a JSON map.
      joined_columns: all columns of the table of `fields_from`.
    """

    columns: tuple[str, ...] = ()
    id_columns: tuple[str, ...] = ()
    item_column: str | None = None
    header: bool | None = None
    item_first: bool | None = None
    keys_are_items: bool | None = None
    joined_columns: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The fields without a comment are as in `read_catalog`."""

    id_columns: tuple[str, ...] = ()
    item_column: str | None = None
    item_first: bool | None = None
    header: bool | None = None
    skip_lines: int | None = None
    where: str | None = None
    subsets: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fields: Fields = ()  # with their types, if they are an index's
    stored_fields: Fields = ()  # all of an index's, if `fields` are only some
    embedding_column: str | None = None
    embed: tuple[str, ...] = ()
    embed_is_stored: bool = False  # those columns are an index's, and not the caller's
    dimensions: int | None = None  # of the vectors, if that is known
    without_content: bool = False  # vectors and texts are not read
    end_token: int | None = None
    packed: bool = False  # each ID is one number, which the caller will unpack
    encoder: TextEncoder | None = None
    takes_numbers: bool = True  # False if the caller gave the tokenizer, which then must have text to work on
    stored: FileLayout = dataclasses.field(default_factory=FileLayout)  # an index's, to settle what is open
    is_second: bool = False  # the file is one of `fields_from`, to which the catalog's flags do not apply
    minute: int = dataclasses.field(
        default_factory=clock_minute
    )  # the time of `now()`, the same in every pass
    collect_tags: bool = True
    lenient: bool = False  # a table gives no fields, and no tokens for an ID that cannot be read

    def __post_init__(self) -> None:
        if self.skip_lines is not None:
            check_integer("skip_lines", self.skip_lines, 0)

    @property
    def content_columns(self) -> tuple[str, ...]:
        """Those of the vectors or the texts, if the rows have such in place of IDs."""
        return (self.embedding_column,) if self.embedding_column else self.embed

    @property
    def conditions(self) -> list[str]:
        return [*([] if self.where is None else [self.where]), *self.subsets.values()]

    @property
    def comparing_rows(self) -> list[str]:
        """The caller's SQL in which one row's result depends on others."""
        fields = filter(field_compares_rows, self.fields)
        return [*filter(compares_rows, self.conditions), *(field.expression for field in fields)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rows:
    """Some consecutive rows of a file."""

    chunk: Chunk  # those that `where` keeps
    kept: np.ndarray  # bool, for all of them
    description: str  # for people: where the IDs and the item ids came from
    layout: FileLayout = dataclasses.field(default_factory=FileLayout)
    tags: _id_text.LevelTags = frozenset()
    untyped: bool = False  # the item ids are text that may all be integers


def rows_of_entries(
    entries: Sequence[object], item_ids: object, name: RowName, options: ReadOptions, source: str
) -> Rows:
    """Rows from Python values: lists of numbers, IDs in text, lists of token strings, or texts to tokenize.

    `source` says where the item ids came from. Without any, a text is its own item id.
    """
    tags: set[tuple[int, str]] = set()
    ids: object
    if options.encoder and not (options.takes_numbers and entries and _is_numbers(entries[0])):
        ids = options.encoder.encode(entries, name)
        if item_ids is None and all(isinstance(entry, str) for entry in entries):
            item_ids = entries
            source = "text"
    else:
        ids = [_parsed(entry, row, name, tags) for row, entry in enumerate(entries)]
    if options.item_column == "":
        item_ids = None
    return Rows(
        chunk=Chunk.of(ids, item_ids, name=name, end_token=options.end_token),
        kept=np.ones(len(entries), bool),
        description="items numbered by row" if item_ids is None else f"item ids from the {source}",
        layout=FileLayout(item_column=options.item_column),
        tags=frozenset(tags),
    )


def as_text(entry: object) -> str | None:
    """A string as it is, and a list of strings joined. None for anything else."""
    if isinstance(entry, list | tuple) and entry and all(isinstance(token, str) for token in entry):
        return ",".join(entry)
    return entry if isinstance(entry, str) else None


def _is_numbers(entry: object) -> bool:
    return isinstance(entry, list) and all(isinstance(token, int | float) for token in entry)


def _parsed(entry: object, row: int, name: RowName, tags: set[tuple[int, str]]) -> object:
    """The codes of an ID in text, whose tags are added to `tags`. Any other entry is left for `Chunk.of`."""
    if (text := as_text(entry)) is None:
        return entry
    if not (codes := _id_text.parse(text)):
        raise ValueError(f"{name(row)}: {_id_text.refusal(text)}")
    tags.update(enumerate(_id_text.numbered_tags(text)))
    return codes
