"""The calls that read files: `read_catalog`, and `read_item_ids` for the items to remove."""

import os
from collections.abc import Mapping, Sequence

from static_dist._base import check_integer, check_subset_names
from static_dist._catalog._catalog import Catalog
from static_dist._catalog._reading import HasReading, Reading
from static_dist._catalog._settings import Settings
from static_dist._catalog.formats import FileLayout, Paths, ReadOptions, find_files, item_ids_in
from static_dist._catalog.rows._fields import as_fields, like_fields


def read_catalog(
    paths: Paths,
    *,
    id_columns: str | Sequence[str] = (),
    item_column: str | None = None,
    item_first: bool | None = None,
    level_offsets: int | Sequence[int] = 0,
    codebook_sizes: Sequence[int] = (),
    drop_padding: bool = False,
    where: str | None = None,
    subsets: Mapping[str, str] | None = None,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    text_prefix: str = "",
    allow_unknown: bool = False,
    end_token: int | None = None,
    like: HasReading | None = None,
    progress: bool = False,
) -> Catalog:
    """Checks catalog files, and gives them in a form that `build_index`, `build_index_on_disk` and `add=` take.

    Args:
      paths: files or globs: Parquet, CSV, TSV, JSON Lines, JSON, `.npy` or lines of text, compressed or not.
      id_columns: the column of the ID, or one for each level; by default, the only likely one.
      item_column: the column of the item ids, or "" for row numbers; by default, the only likely one.
      item_first: whether the first word of each line, or each key of a JSON map, is the item id; by default,
        detected. If false, a whole line or a key is the ID.
      level_offsets: subtracted from the tokens: one for all levels, or one for each.
      codebook_sizes: the number of codes at each level, if the file packs each ID into one number.
      drop_padding: drops the first row, whose tokens must all be equal.
      where: an SQL condition that rows must meet.
      subsets: for each subset's name, the SQL condition for being in it.
      fields: the columns to store with the index, for requests to filter and boost by. Or, for each field's name,
        its column or an SQL expression: `{"price": "price", "tags": "string_split(tags, '|')"}`. With `like`, the
        index's other fields are read too, unless this is empty.
      header: whether a CSV file's first line names its columns; by default, detected.
      skip_lines: lines above that one; by default, detected.
      tokenizer: makes IDs from texts, or from lists of token strings. It is a model's name on the Hugging Face
        hub, or a `tokenizer.json` or its folder.
      text_prefix: put before each text; a space, if the text will follow a word.
      allow_unknown: accepts texts with characters that the tokenizer does not know, which may then share an ID.
      end_token: lets IDs vary in length, as in `build_index`. A tokenizer brings its own.
      like: an index that the rows will be added to. Arguments that are left at their defaults are then as they
        were for its catalog, and one that would give other IDs is refused.
      progress: whether to show a progress bar.

    Returns:
      The catalog, which has been read once already, so that any bad row has been reported with its file and line.
    """
    subsets = {name: (subsets or {})[name] for name in check_subset_names(subsets or {})}
    reading = _reading_of(like)
    wanted = as_fields(() if fields is None else fields)
    if like is not None and (wanted or fields is None):
        wanted = like_fields(wanted, like.stored_fields)
    options = ReadOptions(
        id_columns=(id_columns,) if isinstance(id_columns, str) else tuple(id_columns),
        item_column=item_column,
        item_first=item_first,
        header=header,
        skip_lines=_check_skip_lines(skip_lines),
        where=where,
        subsets=subsets,
        fields=wanted,
    )
    files = find_files(paths)
    for condition in options.conditions:
        if not isinstance(condition, str):
            raise ValueError(f"a rule must be SQL text, not {condition!r:.60}")
    settings = Settings.of(
        tokenizer=tokenizer,
        text_prefix=text_prefix,
        allow_unknown=allow_unknown,
        end_token=end_token,
        level_offsets=level_offsets,
        codebook_sizes=codebook_sizes,
    )
    return Catalog(files, options, settings.resolve(reading), drop_padding=drop_padding, progress=progress)


def read_item_ids(
    paths: Paths,
    as_text: bool = False,
    *,
    item_column: str | None = None,
    item_first: bool | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    like: HasReading | None = None,
) -> list[int | str]:
    """The item ids in catalog files, or in files that hold nothing else. The keywords are `read_catalog`'s.

    With `as_text`, a file that is not named as a table holds one item id a line, commas and all.
    """
    reading = _reading_of(like)
    options = ReadOptions(
        item_column=item_column,
        item_first=item_first,
        header=header,
        skip_lines=_check_skip_lines(skip_lines),
        packed=bool(reading and reading.codebook_sizes),
        stored=reading or FileLayout(),
    )
    return [item for file in find_files(paths) for item in item_ids_in(file, options, as_text)]


def _check_skip_lines(skip_lines: int | None) -> int | None:
    return None if skip_lines is None else check_integer("skip_lines", skip_lines, 0)


def _reading_of(like: HasReading | None) -> Reading | None:
    if like is not None and not hasattr(like, "stored_fields"):
        raise ValueError(f"like must be an Index, not {type(like).__name__}")
    return None if like is None else like.reading
