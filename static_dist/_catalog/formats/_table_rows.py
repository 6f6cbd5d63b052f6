"""Streams a table's rows out of DuckDB: tokens, item ids, and the verdict of each rule."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import RowName
from static_dist._catalog._chunks import Chunk
from static_dist._catalog._options import Options, Rows, table_library
from static_dist._catalog._ragged import Ids, Ragged
from static_dist._catalog._reading import Reading
from static_dist._catalog.formats import _columns, _id_text, _text
from static_dist._catalog.formats._table import Table, connect

_BATCH_ROWS = 2**17
_INTEGER = r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER"
_NUMBER_LIST = re.compile(rf"({_INTEGER}|FLOAT|DOUBLE)\[\d*\]")
COMPARES_ROWS = re.compile(r"\bover\s*\(|\bfrom\s+catalog\b", re.IGNORECASE)


def read_rows(table: Table, options: Options) -> Iterator[Rows]:
    sample = table.sample()
    if not any(sample.values()):
        return
    item = _columns.named(table, options.item_column) if options.item_column else None
    ids = tuple(_columns.named(table, name) for name in options.id_columns)
    if (like := options.like) and set(like.id_columns) <= set(sample):
        ids = ids or like.id_columns
    if like and options.item_column is None and like.item_column in ("", *sample):
        options = dataclasses.replace(options, item_column=like.item_column)
        item = like.item_column or None
    if options.tokenizer:
        ids = (_columns.text_column(table, ids, item, options.header),)
    else:
        ids = ids or _columns.id_columns(table, sample, item)
        if options.header is None:
            _columns.check_header(table, sample, ids)
    if options.item_column is None:
        item = _columns.item_column(table, sample, ids, lone=not options.tokenizer)
        item = item or (ids[0] if options.tokenizer else None)
    if item:
        _columns.check_item_text(table, sample, item)
    reading = f"ID from {', '.join(ids)}; " + (f"item ids from {item}" if item else "items numbered by row")
    if table.dialect and table.dialect.skip:
        reading += f"; {table.dialect.skip} lines skipped at the top"
    tokens, text = (_item(table, ids[0], True), "NULL") if options.tokenizer else _tokens(table, ids)
    columns = {
        "tokens": tokens,
        "text": f"CASE WHEN {tokens} IS NULL THEN {text} END",
        "blank": _blank(table),
    }
    columns |= {"item": _item(table, item)} if item else {}
    columns["tags"] = f"regexp_extract_all({text}, {_literal(_id_text.NUMBERED_TAG)})"
    stored_item = options.item_column if item is None or item in ids else item
    layout = Reading(columns=tuple(sample), id_columns=ids, item_column=stored_item, header=options.header)
    start = 0
    for batch in _batches(table.connection, table.types, columns, options):
        blank = _flags(batch["__blank"])
        kept = ~blank if options.where is None else ~blank & _flags(batch["__rule0"])
        name = functools.partial(_place, table, start + np.flatnonzero(kept))
        batch, start = batch if kept.all() else batch.filter(kept), start + len(kept)
        item_ids = _item_array(batch["__item"], name) if item else None
        chunk = _within(Chunk(_token_array(batch, name, options), item_ids, name), batch, options)
        spelled = frozenset(
            pair for tags in batch["__tags"].drop_null().to_pylist() for pair in enumerate(tags)
        )
        untyped = _is_untyped(table, item) and item not in ids
        yield Rows(chunk, kept[~blank], reading, untyped=untyped, layout=layout, spelled=spelled)


def read_item_ids(table: Table, item: str) -> Iterator[np.ndarray]:
    start = 0
    for batch in _batches(
        table.connection, table.types, {"item": _item(table, item), "blank": _blank(table)}, Options()
    ):
        kept = ~_flags(batch["__blank"])
        yield _item_array(
            batch["__item"].filter(kept), functools.partial(_place, table, start + np.flatnonzero(kept))
        )
        start += len(kept)


def apply_rules(
    chunk: Chunk, first_row: int, folder: Path, path: Path, options: Options
) -> tuple[Chunk, np.ndarray]:
    """For a file that is no table, rules see the columns `item` and `id`."""
    arrow = table_library("pyarrow")
    items = np.arange(first_row, first_row + len(chunk.ids)) if chunk.item_ids is None else chunk.item_ids
    if isinstance(chunk.ids, Ragged):
        ids = arrow.ListArray.from_arrays(
            np.append(0, chunk.ids.sizes.cumsum()), chunk.ids.flat().astype(np.int64)
        )
    else:
        ids = arrow.FixedSizeListArray.from_arrays(chunk.ids.astype(np.int64).ravel(), chunk.ids.shape[1])
    with connect(folder, path) as connection:
        relation = connection.from_arrow(arrow.table({"item": items, "id": ids}))
        relation.create_view("source")
        types = dict(zip(relation.columns, map(str, relation.types), strict=True))
        verdicts = _batches(connection, types, {}, options).read_all()
    kept = np.ones(len(items), bool) if options.where is None else _flags(verdicts["__rule0"])
    return _within(chunk, verdicts, options).part(np.flatnonzero(kept)), kept


def _batches(connection: Any, types: dict[str, str], columns: dict[str, str], options: Options) -> Any:
    """In the file's order: `columns` and each rule, under names that begin with two underscores."""
    duckdb = table_library("duckdb")
    table_library("pyarrow")
    ordered = any(map(COMPARES_ROWS.search, options.rules))
    columns = columns | ({"row": "row_number() OVER ()"} if ordered else {})
    typed = [f"CAST({_quoted(name)} AS {kind}) AS {_quoted(name)}" for name, kind in types.items()]
    derived = [f"{expression} AS __{name}" for name, expression in columns.items()]
    connection.execute(f"CREATE VIEW catalog AS SELECT {', '.join(derived + typed)} FROM source")
    catalog, selected = connection.view("catalog"), [duckdb.ColumnExpression(f"__{name}") for name in columns]
    for number, rule in enumerate(options.rules):
        try:
            expression = duckdb.SQLExpression(rule)  # one expression, never a statement
            if (kinds := [str(kind) for kind in catalog.select(expression).types]) != ["BOOLEAN"]:
                raise ValueError(
                    f"the rule {rule!r} must be true or false for each row, not {', '.join(kinds)}"
                )
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"the rule {rule!r} fails: {cause} (the columns are {', '.join(types):.400})"
            ) from None
        selected.append(expression.alias(f"__rule{number}"))
    rows = catalog.select(*selected)
    return (rows.order("__row") if ordered else rows).to_arrow_reader(_BATCH_ROWS)


def _tokens(table: Table, ids: tuple[str, ...]) -> tuple[str, str]:
    """SQL for a row's list of tokens, NULL if it is no ID; and for the ID as it is written."""
    columns = [_quoted(name) for name in ids]
    text = f"CAST({columns[0]} AS VARCHAR)"
    if len(ids) > 1:
        return f"[{', '.join(f'TRY_CAST({column} AS DOUBLE)' for column in columns)}]", "NULL"
    if table.dialect is None and _NUMBER_LIST.fullmatch(table.types[ids[0]]):
        return f"CAST({columns[0]} AS DOUBLE[])", "NULL"
    whole, tag, number = (
        _literal(pattern) for pattern in (_id_text.WHOLE, _id_text.TAG_NUMBER, _id_text.NUMBER)
    )
    tags, numbers = (f"regexp_extract_all({text}, {pattern}, 1)" for pattern in (tag, number))
    found = f"CASE WHEN contains({text}, '<') THEN {tags} ELSE {numbers} END"
    return f"CASE WHEN regexp_full_match({text}, {whole}) THEN CAST({found} AS DOUBLE[]) END", text


def _blank(table: Table) -> str:
    """A spreadsheet saves an empty row as a line of delimiters."""
    empty = (f"coalesce(trim({_quoted(name)}), '') = ''" for name in table.types)
    return " AND ".join(empty) if table.dialect else "false"


def _item(table: Table, column: str, as_text: bool = False) -> str:
    kind = table.types[column]
    if table.dialect is None and re.fullmatch(r"FLOAT|DOUBLE|BOOLEAN|.*\]|STRUCT.*|MAP.*", kind):
        raise ValueError(
            f"{table.path}: item ids must be strings or integers, and the column {column} is {kind}"
        )
    if table.dialect is None and re.fullmatch(_INTEGER, kind) and not (as_text or _is_untyped(table, column)):
        return f"CAST({_quoted(column)} AS {'UBIGINT' if kind == 'UBIGINT' else 'BIGINT'})"
    return f"trim({_quoted(column)})" if table.dialect else f"CAST({_quoted(column)} AS VARCHAR)"


def _is_untyped(table: Table, item: str | None) -> bool:
    return item is not None and (table.dialect is not None or "HUGEINT" in table.types[item])


def _token_array(batch: Any, name: RowName, options: Options) -> Ids:
    lists = batch["__tokens"]
    if options.tokenizer:
        return _text.tokenize(lists.to_pylist(), name, options)
    if lists.null_count:
        row = int(_flags(lists.is_null()).argmax())
        raise ValueError(f"{name(row)}: {_id_text.refusal(batch['__text'][row].as_py())}")
    lengths = lists.value_lengths().to_numpy()
    if len(lengths) == 0:
        return np.empty((0, 0), np.int64)
    usual = int(np.bincount(lengths).argmax())
    if options.end_token is None and len(uneven := np.flatnonzero(lengths != usual)):
        raise ValueError(f"{name(uneven[0])}: has {lengths[uneven[0]]} tokens, but most rows have {usual}")
    tokens = lists.flatten().to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        whole = tokens.astype(np.int64)
    if (wrong := whole != tokens).any():
        place = int(wrong.argmax())
        row = int(lengths.cumsum().searchsorted(place, "right"))
        cause = (
            "is missing or not a number"
            if np.isnan(tokens[place])
            else f"is {tokens[place]:g}, which is not a code"
        )
        raise ValueError(f"{name(row)}: the token at level {place - lengths[:row].sum()} {cause}")
    if options.end_token is not None:
        return Ragged.from_flat(whole, lengths.astype(np.int64), options.end_token, name)
    return Chunk.of(whole.reshape(len(lengths), usual), name=name).ids


def _item_array(column: Any, name: RowName) -> np.ndarray:
    if column.null_count:
        raise ValueError(f"{name(int(_flags(column.is_null()).argmax()))}: has no item id")
    item_ids = column.to_numpy(zero_copy_only=False)
    return (
        item_ids.view(np.int64)
        if item_ids.dtype == np.uint64 and item_ids.max(initial=0) < 2**63
        else item_ids
    )


def _within(chunk: Chunk, verdicts: Any, options: Options) -> Chunk:
    first = options.where is not None
    members = {
        name: _flags(verdicts[f"__rule{number}"]) for number, name in enumerate(options.subsets, first)
    }
    return chunk.within(members, options.subsets) if members else chunk


def _flags(column: Any) -> np.ndarray:
    """As in SQL's WHERE, NULL is not true."""
    return column.fill_null(False).to_numpy(zero_copy_only=False)


def _place(table: Table, rows: np.ndarray, row: int) -> str:
    return table.place(int(rows[row]))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
