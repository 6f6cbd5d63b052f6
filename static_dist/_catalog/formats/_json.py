"""JSON that is one value: a list of IDs, a map from items to IDs or to records, or a map from IDs to items."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from static_dist._base import RowName, unique_keys
from static_dist._catalog.formats import _table
from static_dist._catalog.formats._files import OpenFile
from static_dist._catalog.formats._options import ReadOptions, Rows, as_text, rows_of_entries
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._item_ids import check_unicode

_SAMPLE_KEYS = 2000
_LONGEST_LINE = 2**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entries:
    """An ID, or a text, for each row."""

    entries: list[Any]
    item_ids: list[Any] | None = None
    name: RowName
    keys_are_items: bool | None = None

    def read(self, options: ReadOptions) -> Iterator[Rows]:
        entries = self.entries
        if options.packed:
            entries = [[entry] if isinstance(entry, int) else entry for entry in entries]
        source = "keys" if self.keys_are_items else "values"
        rows = rows_of_entries(entries, self.item_ids, self.name, options, source)
        layout = dataclasses.replace(rows.layout, keys_are_items=self.keys_are_items)
        yield dataclasses.replace(rows, layout=layout)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Records:
    """A record for each row. These are read as a table, in which a map's keys are one more column."""

    records: list[dict[str, Any]]
    name: RowName
    key_column: str | None = None
    keys_are_items: bool | None = None

    def open_table(
        self, file: OpenFile, options: ReadOptions
    ) -> contextlib.AbstractContextManager[_table.Table]:
        with file.copy.open("w", encoding="ascii") as copy:
            copy.writelines(json.dumps(record) + "\n" for record in self.records)
        return _table.open_table(file, "jsonl", options, records=self.name)

    def with_key_column(self, options: ReadOptions) -> ReadOptions:
        if self.key_column is None:
            return options
        if not self.keys_are_items:
            return dataclasses.replace(options, id_columns=options.id_columns or (self.key_column,))
        stored = options.stored
        was_chosen = stored.item_column == "" or (
            stored.keys_are_items and stored.item_column in self.records[0]
        )
        if options.item_column is None and not was_chosen:
            return dataclasses.replace(options, item_column=self.key_column)
        return options


def table_format(file: OpenFile) -> Literal["json", "jsonl"] | None:
    """An array of records, and a value a line, are tables, which DuckDB streams. Anything else is loaded whole."""
    with file.plain.open("rb") as stream:
        if re.match(rb"\[\s*\{", file.head):
            # DuckDB takes an array that is cut off after a record. `load` refuses it.
            stream.seek(max(0, file.plain.stat().st_size - 4096))
            return "json" if re.search(rb"\}\s*\]\s*\Z", stream.read()) else None
        lines = filter(bytes.strip, iter(lambda: stream.readline(_LONGEST_LINE), b""))
        first_two = list(itertools.islice(lines, 2))
    if len(first_two) == 2:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(first_two[0])
            return "jsonl"
    return None


def load(file: OpenFile, options: ReadOptions) -> Entries | Records:
    path = file.path
    try:
        value = json.loads(file.plain.read_bytes(), object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path}: not valid JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if isinstance(value, list):
        return Entries(entries=value, name=file.original.row_name)
    if not isinstance(value, dict):
        raise ValueError(f'{path}: expected {{"item": [codes], ...}}, got {value!r:.60}')

    sample = dict(itertools.islice(value.items(), _SAMPLE_KEYS))
    if (wrapped := _wrapped_records(sample)) is not None:
        return Records(records=wrapped, name=file.original.row_name)
    keys_are_items = _keys_are_items(sample, path, options)
    has_records = any(map(_holds_records, sample.values()))
    if keys_are_items and not has_records:
        keys = list(value)
        name = _key_name(path, "item", keys)
        return Entries(entries=list(value.values()), item_ids=keys, name=name, keys_are_items=True)

    keys = [key for key, members in value.items() for _ in _listed(members)]
    members = [member for members in value.values() for member in _listed(members)]
    name = _key_name(path, "item" if keys_are_items else "ID", keys)
    if has_records:
        return _keyed_records(keys, members, name, keys_are_items)
    return Entries(entries=keys, item_ids=members, name=name, keys_are_items=False)


def _keys_are_items(sample: dict[str, Any], path: Path, options: ReadOptions) -> bool:
    """Whether a map goes from items to IDs, and not from IDs to items."""
    if options.item_first is not None:
        return options.item_first
    values = list(sample.values())
    lengths = {len(_id_text.parse(key)) for key in sample}
    if len(lengths) == 0 or 0 in lengths:
        return True
    if all("<" in key for key in sample):
        return False
    if any("<" in (as_text(value) or "") for value in values):
        return True
    if options.encoder and options.stored.keys_are_items is not False:
        return True
    if lengths == {1}:  # item ids, or IDs that are packed into one number
        has_lists = any(isinstance(value, list) for value in values)
        if options.packed:
            return bool(options.stored.keys_are_items) or not has_lists
        if any(isinstance(value, list) and _holds_records(value) for value in values):
            raise ValueError(
                f"{path}: the keys, such as {next(iter(sample))}, may be IDs packed into one number. If so, set "
                "codebook_sizes to the number of codes at each level; if they are item ids, set item_first"
            )
        return True
    if 2 * sum(map(_could_be_id, values)) < len(values):
        return False
    if len(lengths) > 1 and options.end_token is None:
        return True
    if options.stored.keys_are_items is not None:
        return options.stored.keys_are_items
    key, value = next(iter(sample.items()))
    raise ValueError(
        f"{path}: in {key!r:.40}: {value!r:.60}, either side could be the ID. Set item_first to true if the keys are "
        "item ids (--item_first), or to false if they are IDs (--noitem_first)"
    )


def _could_be_id(value: object) -> bool:
    """Whether the value of a map could be an ID, or a record that has one."""
    if isinstance(value, dict):
        return any(isinstance(field, list | str) and _could_be_id(field) for field in value.values())
    if (text := as_text(value)) is not None:
        return bool(_id_text.parse(text))
    return isinstance(value, list) and bool(value) and all(isinstance(code, int | float) for code in value)


def _holds_records(value: object) -> bool:
    return any(isinstance(member, dict) for member in _listed(value)[:1])


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _wrapped_records(sample: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The records in a file such as {"version": 2, "items": [{...}, {...}]}."""
    lists = [key for key, value in sample.items() if isinstance(value, list) and _holds_records(value)]
    if len(lists) == 1 and lists[0].lower() in ("items", "data", "records", "rows", "products", "catalog"):
        return sample[lists[0]]
    return None


def _keyed_records(keys: list[str], records: list[Any], name: RowName, keys_are_items: bool) -> Records:
    check_unicode(keys, name, "the key")
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(f"{name(row)}: expected a record, as the others are, got {record!r:.60}")
    if records[0] and all(map(str.isdecimal, records[0])):
        raise ValueError(
            f"{name(0)}: its fields are numbered, so this may be a table saved by columns; "
            "save it by rows, as pandas does with orient='records'"
        )
    taken = {field.casefold() for record in records for field in record}
    column = "item" if keys_are_items and "item" not in taken else "key"
    while column in taken:
        column += "_"
    keyed = [{column: key} | record for key, record in zip(keys, records, strict=True)]
    return Records(records=keyed, name=name, key_column=column, keys_are_items=keys_are_items)


def _key_name(path: Path, noun: str, keys: Sequence[str]) -> RowName:
    return lambda row: f"{path}, {noun} {keys[row]!r:.60}"
