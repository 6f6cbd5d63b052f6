"""Streams a table's rows out of DuckDB: tokens, item ids, fields, and the verdict of each condition."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import optional
from static_dist._catalog.formats import _cells, _columns, _conditions, _item_column, _left_out, _table
from static_dist._catalog.formats._files import OpenFile
from static_dist._catalog.formats._options import BATCH_BYTES, BATCH_ROWS, FileLayout, ReadOptions, Rows
from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats.fields import _changes
from static_dist._catalog.formats.fields._selection import Selection
from static_dist._catalog.rows._chunks import Chunk, join_chunks, name_among
from static_dist._catalog.rows._ragged import Ragged
from static_dist._sql import compares_rows, quoted

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_VECTOR_ROWS = 2048  # the fewest that DuckDB works on at once


def read_rows(table: Table, options: ReadOptions) -> Iterator[Rows]:
    if not any(table.sample.values()):
        return
    choice = _columns.choose(table, options)
    item = choice.item
    if choice.is_text:
        selected = {"entries": _cells.select_text(table, choice.ids[0])}
        if item is None and not choice.numbers_rows and table.types[choice.ids[0]] != "VARCHAR[]":
            item = choice.ids[0]  # a text is its own item id
    else:
        varying = options.end_token is not None
        selected = _cells.select_tokens(table, choice.ids, varying=varying, with_tags=options.collect_tags)
    if item:
        selected["item"] = _cells.select_item(table, item)
    layout = FileLayout(
        columns=tuple(table.types),
        id_columns=choice.ids,
        item_column="" if choice.numbers_rows else choice.item,
        header=options.header,
    )
    description = f"ID from {', '.join(choice.ids)}; "
    description += f"item ids from {item}" if item else "items numbered by row"
    if table.dialect and table.dialect.skip:
        description += f"; {table.dialect.skip} lines skipped at the top"

    fields = Selection.of(table, options.fields)
    start = 0
    for batch in _batches(table, selected | fields.columns, options, fields.expressions):
        filled = ~_cells.flags(batch["blank"])
        kept = filled & _meets_where(batch, options)
        if options.lenient and item:
            kept &= _cells.flags(batch["item"].is_valid())
        name = name_among(table.row_name, start + np.flatnonzero(kept))
        start += len(kept)
        batch = batch if kept.all() else batch.filter(kept)
        item_ids = _cells.item_array(batch["item"], name) if item else None
        if options.lenient:
            chunk = Chunk(_left_out.readable_ids(batch, options.encoder), item_ids, name)
        elif choice.is_text and options.encoder:
            chunk = Chunk(options.encoder.encode(batch["entries"].to_pylist(), name), item_ids, name)
        else:
            chunk = Chunk(_cells.token_array(batch, name, options.end_token), item_ids, name)
        values = None if options.lenient else fields.values(batch, name)
        yield Rows(
            chunk=dataclasses.replace(_in_subsets(chunk, batch, options), fields=values),
            kept=kept[filled],
            description=description,
            layout=layout,
            tags=_cells.level_tags(batch),
            untyped=item is not None and _cells.is_untyped(table, item) and item not in choice.ids,
        )


def apply_conditions(rows: Rows, file: OpenFile, options: ReadOptions, first_row: int) -> Rows:
    """For a file that is no table, conditions see the columns `item` and `id`."""
    arrow = optional("pyarrow", "tables")
    chunk = rows.chunk
    items = np.arange(first_row, first_row + len(chunk.ids)) if chunk.item_ids is None else chunk.item_ids
    if isinstance(chunk.ids, Ragged):
        ids = arrow.ListArray.from_arrays(
            np.append(0, chunk.ids.sizes.cumsum()), chunk.ids.flat().astype(np.int64)
        )
    else:
        ids = arrow.FixedSizeListArray.from_arrays(chunk.ids.astype(np.int64).ravel(), chunk.ids.shape[1])
    with _table.open_arrow(file, arrow.table({"item": items, "id": ids}), chunk.name) as table:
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
            has_header &= _item_column.names_items(first) or first in options.stored.columns
        if has_header == table.has_header:
            return item_ids(table, options, as_text)
    with _table.open_table(file, kind, dataclasses.replace(options, header=has_header)) as table:
        return item_ids(table, options, as_text)


def item_ids(table: Table, options: ReadOptions, as_text: bool) -> list[int | str]:
    """With `as_text`, the texts that an index was built from may be its item ids."""
    chunks = _items(table, _column_of_items(table, options, as_text), ReadOptions())
    return [item_id for chunk in chunks for item_id in np.asarray(chunk.item_ids).tolist()]


def changes(table: Table, options: ReadOptions, chosen: bool) -> _changes.NewValues | None:
    """With the fields and subsets that `_changes.narrowed` keeps. None if the table has no rows."""
    if not any(table.sample.values()):
        return None
    item = _column_of_items(table, options, as_text=True)
    _item_column.refuse_floats(table, item)
    options = _changes.narrowed(table, item, options, chosen)
    cells = _changes.cells_in(table, (name for name in table.types if name != item))
    return _changes.NewValues(join_chunks(list(_items(table, item, options))), options.fields, cells)


def cells(table: Table, options: ReadOptions) -> _changes.NewValues:
    """As `changes`, without any values, for a table that has been read as a catalog."""
    item = _column_of_items(table, options, as_text=True)
    rows = join_chunks(list(_items(table, item, ReadOptions())))
    return _changes.NewValues(rows, options.fields, _changes.cells_in(table, table.types))


def _column_of_items(table: Table, options: ReadOptions, as_text: bool) -> str:
    item = _item_column.given(table, options)
    if not item:
        ids = _columns.id_columns(table, None) if len(table.types) > 1 and not table.has_header else ()
        item = _item_column.detect(table, ids, options, take_only_other=True)
    if item is None and as_text and options.stored.item_column is None:
        item = next((name for name in options.stored.id_columns if name in table.types), None)
    if item is None:
        raise ValueError(
            f"{table.path}: no column looks like an item id; set item_column to one of {table.listed_columns}"
            + (", or skip_lines if a title stands above the header" if table.dialect else "")
        )
    return item


def _items(table: Table, item: str, options: ReadOptions) -> Iterator[Chunk]:
    """The rows of a table that need not have IDs."""
    fields = Selection.of(table, options.fields)
    selected = {"item": _cells.select_item(table, item)} | fields.columns
    start = 0
    for batch in _batches(table, selected, options, fields.expressions):
        filled = ~_cells.flags(batch["blank"])
        name = name_among(table.row_name, start + np.flatnonzero(filled))
        start += len(filled)
        batch = batch.filter(filled)
        item_ids = _cells.item_array(batch["item"], name)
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
    selected = selected | {
        "blank": " AND ".join(map(_cells.is_blank, table.types)) if table.dialect else "false"
    }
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
    return np.ones(len(verdicts), bool) if options.where is None else _cells.flags(verdicts["condition0"])


def _in_subsets(chunk: Chunk, verdicts: "pyarrow.RecordBatch", options: ReadOptions) -> Chunk:
    numbered = enumerate(options.subsets, 0 if options.where is None else 1)
    members = {name: _cells.flags(verdicts[f"condition{number}"]) for number, name in numbered}
    return chunk.within(members, options.subsets) if members else chunk
