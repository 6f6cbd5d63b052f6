"""Streams a table's rows out of DuckDB, and from Arrow to NumPy: tokens, item ids, fields, and conditions' verdicts."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import RowName, as_table, optional, row_number
from static_dist._catalog.formats import _columns, _conditions, _content, _table
from static_dist._catalog.formats._files import OpenFile
from static_dist._catalog.formats._options import BATCH_BYTES, BATCH_ROWS, FileLayout, ReadOptions, Rows
from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats._text import TextEncoder
from static_dist._catalog.formats._typing import Selection
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._chunks import Chunk, joined_names, name_among
from static_dist._catalog.rows._ragged import Ids, Ragged
from static_dist._sql import compares_rows, literal, quoted

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_VECTOR_ROWS = 2048  # the fewest that DuckDB works on at once
_INTEGER = r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER"
_WIDE_INTEGER = re.compile(r"U?HUGEINT|DECIMAL\(\d+,0\)")
_NUMBER_LIST = re.compile(rf"({_INTEGER}|FLOAT|DOUBLE)\[\d*\]")
_NO_ITEM_ID = re.compile(r"FLOAT|DOUBLE|BOOLEAN|DECIMAL\(\d+,[1-9]\d*\)|.*\]|STRUCT.*|MAP.*")
_VARYING = "; if IDs vary in length, set end_token (--end_token)"


# Gives a table, by its column of item ids, the columns of a second one.
Join = Callable[[Table, str, ReadOptions], Table]


def read_rows(table: Table, options: ReadOptions, join: Join | None) -> Iterator[Rows]:
    if not any(table.sample.values()):
        return
    choice = _columns.choose(table, options)
    item = choice.item
    if options.content_columns:
        selected = {} if options.without_content else _content.select_content(table, choice.ids, options)
    elif choice.is_text:
        selected = {"entries": select_text(table, choice.ids[0])}
        if item is None and not choice.numbers_rows and table.types[choice.ids[0]] != "VARCHAR[]":
            item = choice.ids[0]  # a text is its own item id
    else:
        varying = options.end_token is not None
        selected = select_tokens(table, choice.ids, varying=varying, with_tags=options.collect_tags)
    if item:
        selected["item"] = select_item(table, item)
    layout = FileLayout(
        columns=tuple(table.types),
        id_columns=() if options.content_columns else choice.ids,
        item_column="" if choice.numbers_rows else choice.item,
        header=options.header,
    )
    what = "vectors" if options.embedding_column else "text" if options.embed else "ID"
    description = f"{what} from {', '.join(choice.ids)}; "
    description += f"item ids from {item}" if item else "items numbered by row"
    if table.dialect and table.dialect.skip:
        description += f"; {table.dialect.skip} lines skipped at the top"
    if join:
        if not item:
            raise _no_item_ids(table.file)
        table = join(table, item, options)
        layout = dataclasses.replace(layout, joined_columns=table.joined_columns)

    fields = Selection.of(table, options.fields)
    start = 0
    for batch in _batches(table, selected | fields.columns, options, fields.expressions):
        filled = ~flags(batch["blank"])
        kept = filled & _meets_where(batch, options)
        if options.lenient and item:
            kept &= flags(batch["item"].is_valid())
        name = name_among(table.row_name, start + np.flatnonzero(kept))
        start += len(kept)
        batch = batch if kept.all() else batch.filter(kept)
        item_ids = item_array(batch["item"], name) if item else None
        if options.without_content:
            chunk = Chunk(np.empty((len(batch), 0), np.int64), item_ids, name)
        elif options.content_columns:
            chunk = Chunk.of_content(_content.content_of(batch, name, options), item_ids, name)
        elif options.lenient:
            chunk = Chunk(readable_ids(batch, options.encoder), item_ids, name)
        elif choice.is_text and options.encoder:
            chunk = Chunk(options.encoder.encode(batch["entries"].to_pylist(), name), item_ids, name)
        else:
            chunk = Chunk(token_array(batch, name, options.end_token), item_ids, name)
        values = None if options.lenient else fields.values(batch, name)
        yield Rows(
            chunk=dataclasses.replace(_in_subsets(chunk, batch, options), fields=values),
            kept=kept[filled],
            description=description,
            layout=layout,
            tags=level_tags(batch),
            untyped=item is not None and is_untyped(table, item) and item not in layout.id_columns,
        )


def _item_and_id(chunk: Chunk, first_row: int) -> "pyarrow.Table":
    """The columns that conditions see, in a file that is no table."""
    arrow = optional("pyarrow", "tables")
    items = np.arange(first_row, first_row + len(chunk.ids)) if chunk.item_ids is None else chunk.item_ids
    ids = Ragged.of_table(chunk.ids)
    tokens = ids.flat() if isinstance(chunk.ids, Ragged) else chunk.ids.ravel()
    is_whole = tokens.dtype.kind != "f" or (tokens % 1 == 0).all()  # other tokens are refused later
    tokens = tokens.astype(np.int64) if is_whole else tokens
    return arrow.table(
        {"item": items, "id": arrow.ListArray.from_arrays(np.append(0, ids.sizes.cumsum()), tokens)}
    )


def read_joined(parts: Iterable[Rows], file: OpenFile, options: ReadOptions, join: Join) -> Iterator[Rows]:
    """For a file that is no table. It is written out as one, since a join and the types of fields need all rows."""
    names: list[RowName] = []
    sizes = []
    tags: _id_text.LevelTags = frozenset()
    with contextlib.ExitStack() as stack:
        for last in (rows for rows in parts if len(rows.kept)):
            if last.chunk.item_ids is None:
                raise _no_item_ids(file)
            columns = _item_and_id(last.chunk, 0)
            if not names:
                write = optional("pyarrow.parquet", "tables").ParquetWriter
                writer = stack.enter_context(write(file.copy, columns.schema))
            writer.write_table(columns)
            names.append(last.chunk.name)
            sizes.append(len(columns))
            tags |= last.tags
    if not names:
        return
    tabled = dataclasses.replace(options, id_columns=("id",), item_column="item", encoder=None)
    with _table.open_rows(file, None, joined_names(names, sizes)) as table:
        for rows in read_rows(table, tabled, join):
            layout = dataclasses.replace(last.layout, joined_columns=rows.layout.joined_columns)
            yield dataclasses.replace(last, chunk=rows.chunk, kept=rows.kept, layout=layout, tags=tags)


def _no_item_ids(file: OpenFile) -> ValueError:
    return ValueError(
        f"{file.path} has no item ids, so fields_from has nothing to join by; give each row an item id"
    )


def apply_conditions(rows: Rows, file: OpenFile, options: ReadOptions, first_row: int) -> Rows:
    """For a file that is no table."""
    chunk = rows.chunk
    with _table.open_rows(file, _item_and_id(chunk, first_row), chunk.name) as table:
        verdicts = _joined(list(_batches(table, {}, options, {}, whole_file=False)))
    kept = _meets_where(verdicts, options)
    return dataclasses.replace(
        rows, chunk=_in_subsets(chunk, verdicts, options).part(np.flatnonzero(kept)), kept=kept
    )


def item_ids_in_file(
    file: OpenFile, kind: _table.TableFormat, options: ReadOptions, as_text: bool
) -> list[int | str]:
    """As `item_ids`. A CSV file of one column has no header, unless its first line names the item ids."""
    with _table.open_table(file, kind, options) as table:
        first, *others = table.types
        has_header = table.has_header
        if kind == "csv" and options.header is None and not has_header:  # rows of text do not show a header
            has_header = any(values[:1] == [options.stored.item_column] for values in table.sample.values())
        elif kind == "csv" and not (others or options.header or options.item_column):
            has_header &= _columns.names_items(first) or first in options.stored.columns
        if has_header == table.has_header:
            return item_ids(table, options, as_text)
    with _table.open_table(file, kind, dataclasses.replace(options, header=has_header)) as table:
        return item_ids(table, options, as_text)


def item_ids(table: Table, options: ReadOptions, as_text: bool) -> list[int | str]:
    """With `as_text`, the texts that an index was built from may be its item ids."""
    chunks = item_rows(table, column_of_items(table, options, as_text), ReadOptions())
    return [item_id for chunk in chunks for item_id in np.asarray(chunk.item_ids).tolist()]


def column_of_items(table: Table, options: ReadOptions, as_text: bool) -> str:
    item = _columns.given_item(table, options)
    if not item:
        ids = _columns.id_columns(table, None) if len(table.types) > 1 and not table.has_header else ()
        item = _columns.detect_item(table, ids, options, take_only_other=True)
    if item is None and as_text and options.stored.item_column is None:
        item = next((name for name in options.stored.id_columns if name in table.types), None)
    if item is None:
        raise ValueError(
            f"{table.path}: no column looks like an item id; set item_column to one of {table.listed_columns}"
            + (", or skip_lines if a title stands above the header" if table.dialect else "")
        )
    return item


def item_rows(table: Table, item: str, options: ReadOptions) -> Iterator[Chunk]:
    """The rows of a table that need not have IDs."""
    fields = Selection.of(table, options.fields)
    selected = {"item": select_item(table, item)} | fields.columns
    start = 0
    for batch in _batches(table, selected, options, fields.expressions):
        filled = ~flags(batch["blank"])
        name = name_among(table.row_name, start + np.flatnonzero(filled))
        start += len(filled)
        batch = batch.filter(filled)
        item_ids = item_array(batch["item"], name)
        chunk = Chunk(np.empty((len(batch), 0), np.int64), item_ids, name, fields=fields.values(batch, name))
        yield _in_subsets(chunk, batch, options)


def _batches(
    table: Table,
    selected: dict[str, str],
    options: ReadOptions,
    computed: Mapping[str, str],
    whole_file: bool = True,
) -> Iterator["pyarrow.RecordBatch"]:
    """In the file's order: the `selected` and `computed` SQL by name, "blank", and "condition0" and so on."""
    duckdb = optional("duckdb", "tables")
    optional("pyarrow", "tables")
    conditions = options.conditions
    expressions = [*conditions, *computed.values()]
    # A spreadsheet saves an empty row as a line of delimiters.
    selected = selected | {"blank": " AND ".join(map(is_blank, table.types)) if table.dialect else "false"}
    reordered = any(map(compares_rows, expressions))
    if reordered:
        selected["row"] = "row_number() OVER ()"

    scope = _conditions.Scope(table, options, whole_file)
    bound = {name: (text, scope.bind(text, is_condition=False)) for name, text in computed.items()}
    for number, text in enumerate(conditions):
        bound[f"condition{number}"] = (text, scope.bind(text, is_condition=True))
    # Ours come first, so that their SQL means the source's columns, and under names that the file will not have.
    columns = [f"{sql} AS __{name}" for name, sql in selected.items()]
    columns += [f"{sql} AS {quoted(name)}" for name, sql in scope.columns.items()]
    table.connection.execute(f"CREATE VIEW catalog AS SELECT {', '.join(columns)} FROM source")
    catalog = table.connection.view("catalog")

    outputs = [f"__{name}" for name in selected]
    for name, (text, sql) in bound.items():
        try:
            kinds = ", ".join(map(str, catalog.select(sql).types))
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            raise ValueError(
                f"the rule {text!r} fails: {cause} (the columns are {table.listed_columns})"
            ) from None
        if name in computed and len(catalog.select(sql).types) != 1:
            raise ValueError(f"the expression {text!r} must give one value for each row")
        if name not in computed and kinds != "BOOLEAN" and sql != "NULL":
            raise ValueError(f"the rule {text!r} must be true or false for each row, not {kinds}")
        outputs.append(f"({sql}){'' if name in computed else '::BOOLEAN'} AS __{name}")
    rows = catalog.select(", ".join(outputs))
    for batch in _regrouped((rows.order("__row") if reordered else rows).to_arrow_reader(_VECTOR_ROWS)):
        yield batch.rename_columns([name.removeprefix("__") for name in batch.schema.names])


def _regrouped(vectors: Iterable["pyarrow.RecordBatch"]) -> Iterator["pyarrow.RecordBatch"]:
    """Batches of about `BATCH_BYTES`, however long the rows are."""
    held = []
    size = 0
    for vector in vectors:
        held.append(vector)
        size += vector.nbytes
        if size >= BATCH_BYTES or len(held) * _VECTOR_ROWS >= BATCH_ROWS:
            batch = _joined(held)
            rows = max(1, len(batch) // max(1, size // BATCH_BYTES))
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))
            held = []
            size = 0
    if size:
        yield _joined(held)


def _joined(batches: list["pyarrow.RecordBatch"]) -> "pyarrow.RecordBatch":
    return optional("pyarrow", "tables").Table.from_batches(batches).combine_chunks().to_batches()[0]


def _meets_where(verdicts: "pyarrow.RecordBatch", options: ReadOptions) -> np.ndarray:
    return np.ones(len(verdicts), bool) if options.where is None else flags(verdicts["condition0"])


def _in_subsets(chunk: Chunk, verdicts: "pyarrow.RecordBatch", options: ReadOptions) -> Chunk:
    numbered = enumerate(options.subsets, 0 if options.where is None else 1)
    members = {name: flags(verdicts[f"condition{number}"]) for number, name in numbered}
    return chunk.within(members, options.subsets) if members else chunk


def select_tokens(table: Table, ids: tuple[str, ...], varying: bool, with_tags: bool) -> dict[str, str]:
    """SQL for "tokens", a list that is NULL if the row has no ID; and for "text" and "tags" if IDs are text."""
    if len(ids) > 1:
        tokens = f"[{', '.join(f'TRY_CAST({quoted(name)} AS DOUBLE)' for name in ids)}]"
        last_filled = " ".join(
            f"WHEN NOT ({is_blank(name)}) THEN {n}" for n, name in [*enumerate(ids, 1)][::-1]
        )
        return {"tokens": f"list_slice({tokens}, 1, CASE {last_filled} ELSE 1 END)" if varying else tokens}
    if table.dialect is None and _NUMBER_LIST.fullmatch(table.types[ids[0]]):
        return {"tokens": f"CAST({quoted(ids[0])} AS DOUBLE[])"}
    text = f"CAST({quoted(ids[0])} AS VARCHAR)"
    in_tags = f"regexp_extract_all({text}, {literal(_id_text.TAG_NUMBER)}, 1)"
    bare = f"regexp_extract_all({text}, {literal(_id_text.NUMBER)}, 1)"
    numbers = f"CAST(CASE WHEN contains({text}, '<') THEN {in_tags} ELSE {bare} END AS DOUBLE[])"
    is_id = f"regexp_full_match({text}, {literal(_id_text.WHOLE)})"
    selected = {
        "tokens": f"CASE WHEN {is_id} THEN {numbers} END",
        "text": f"CASE WHEN NOT {is_id} THEN {text} END",
    }
    if with_tags:
        tags = f"regexp_extract_all({text}, {literal(_id_text.NUMBERED_TAG)})"
        selected["tags"] = f"CASE WHEN contains({text}, '<') THEN {tags} END"
    return selected


def select_text(table: Table, column: str) -> str:
    """SQL for what the tokenizer is given: a text, or a list of token strings."""
    kind = table.types[column]
    if table.dialect is None and _NUMBER_LIST.fullmatch(kind):
        raise ValueError(f"{table.path}: the column {column} holds tokens already: leave out tokenizer")
    if kind == "VARCHAR[]":
        return quoted(column)
    return f"decode({quoted(column)})" if kind == "BLOB" else f"CAST({select_item(table, column)} AS VARCHAR)"


def select_item(table: Table, column: str) -> str:
    kind = table.types[column]
    if table.dialect:
        return f"trim({quoted(column)})"
    if _NO_ITEM_ID.fullmatch(kind):
        raise ValueError(
            f"{table.path}: item ids must be strings or integers, and the column {column} is {kind}"
        )
    if re.fullmatch(_INTEGER, kind) and not is_untyped(table, column):
        return f"CAST({quoted(column)} AS {'UBIGINT' if kind == 'UBIGINT' else 'BIGINT'})"
    return quoted(column) if kind == "BLOB" else f"CAST({quoted(column)} AS VARCHAR)"


def is_untyped(table: Table, item: str) -> bool:
    """Whether the item ids are selected as text, but are integers if they all fit 64 bits."""
    return table.dialect is not None or _WIDE_INTEGER.fullmatch(table.types[item]) is not None


def is_blank(column: str) -> str:
    return f"coalesce(trim(CAST({quoted(column)} AS VARCHAR)), '') = ''"


def token_array(batch: "pyarrow.RecordBatch", name: RowName, end_token: int | None) -> Ids:
    """From the columns of `select_tokens`."""
    lists = batch["tokens"]
    if lists.null_count:
        row = int(flags(lists.is_null()).argmax())
        text = batch["text"][row].as_py() if "text" in batch.schema.names else None
        raise ValueError(f"{name(row)}: {_id_text.refusal(text)}")
    lengths = lists.value_lengths().to_numpy().astype(np.int64)
    if len(lengths) == 0:
        return np.empty((0, 0), np.int64)
    usual = int(np.bincount(lengths).argmax())
    if end_token is None and len(uneven := np.flatnonzero(lengths != usual)):
        row = int(uneven[0])
        raise ValueError(f"{name(row)}: has {lengths[row]} tokens, but most rows have {usual}{_VARYING}")
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        tokens = numbers.astype(np.int64)
    if (wrong := tokens != numbers).any():
        place = int(wrong.argmax())
        row = int(lengths.cumsum().searchsorted(place, "right"))
        cause = f"is {numbers[place]:g}, which is not a code"
        if np.isnan(numbers[place]):
            cause = "is missing or not a number" + (_VARYING if end_token is None else "")
        raise ValueError(f"{name(row)}: the token at level {place - lengths[:row].sum()} {cause}")
    if end_token is not None:
        return Ragged.from_flat(tokens, lengths, end_token, name)
    return as_table(tokens.reshape(len(lengths), usual), name)


def level_tags(batch: "pyarrow.RecordBatch") -> _id_text.LevelTags:
    """From the columns of `select_tokens`."""
    if "tags" not in batch.schema.names:
        return frozenset()
    lists = batch["tags"].drop_null()
    lengths = lists.value_lengths().to_numpy().astype(np.int64)
    levels = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    encoded = lists.flatten().dictionary_encode()
    tags = encoded.dictionary.to_pylist()
    pairs = np.unique(levels * len(tags) + encoded.indices.to_numpy())
    return frozenset((pair // len(tags), tags[pair % len(tags)]) for pair in pairs.tolist())


def item_array(column: "pyarrow.Array", name: RowName) -> np.ndarray:
    """From the column of `select_item`."""
    if column.null_count:
        raise ValueError(f"{name(int(flags(column.is_null()).argmax()))}: has no item id")
    item_ids = column.to_numpy(zero_copy_only=False)
    if len(item_ids) and isinstance(item_ids[0], bytes):
        return np.array([_binary_as_text(value, row, name) for row, value in enumerate(item_ids)], object)
    fits_int64 = item_ids.dtype == np.uint64 and item_ids.max(initial=0) < 2**63
    return item_ids.view(np.int64) if fits_int64 else item_ids


def _binary_as_text(value: bytes, row: int, name: RowName) -> str:
    """Some Parquet writers do not mark their strings as text."""
    text = value.decode(errors="surrogateescape")
    if not text.isprintable():
        raise ValueError(
            f"{name(row)}: the item id {value!r:.60} is binary (BLOB), and item ids must be strings or integers; "
            "save them as text, for example in hexadecimal"
        )
    return text


def flags(column: "pyarrow.Array") -> np.ndarray:
    """As in SQL's WHERE, NULL is not true."""
    return column.fill_null(False).to_numpy(zero_copy_only=False)


def readable_ids(batch: "pyarrow.RecordBatch", encoder: TextEncoder | None) -> Ragged:
    """From the columns of `select_tokens` or `select_text`. A row whose ID cannot be read has no tokens.

    This is for rows that a `where` leaves out. It may do so because they are bad, so a bad one is no error here.
    """
    if encoder and "entries" in batch.schema.names:
        return _encoded(batch["entries"].to_pylist(), encoder)
    lists = batch["tokens"]
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        tokens = numbers.astype(np.int64)
    sizes = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return Ragged.unchecked(tokens, sizes).emptied(tokens != numbers)


def _encoded(entries: list[object], encoder: TextEncoder) -> Ragged:
    if not any(entries):
        return Ragged.unchecked(np.empty(0, np.int64), np.zeros(len(entries), np.int64))
    try:
        return encoder.encode(entries, row_number)
    except ValueError:
        half = len(entries) // 2
        parts: list[list[object]] = [entries[:half], entries[half:]] if half else [[None]]
        return Ragged.joined([_encoded(part, encoder) for part in parts])
