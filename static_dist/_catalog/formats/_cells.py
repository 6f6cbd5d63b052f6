"""A table's cells to IDs and item ids: the SQL that selects them, and their conversion from Arrow to NumPy."""

import re
from typing import TYPE_CHECKING

import numpy as np

from static_dist._base import RowName, as_table
from static_dist._catalog.formats._table import Table
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._ragged import Ids, Ragged
from static_dist._sql import literal, quoted

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

_INTEGER = r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER"
_WIDE_INTEGER = re.compile(r"U?HUGEINT|DECIMAL\(\d+,0\)")
_NUMBER_LIST = re.compile(rf"({_INTEGER}|FLOAT|DOUBLE)\[\d*\]")
_NO_ITEM_ID = re.compile(r"FLOAT|DOUBLE|BOOLEAN|DECIMAL\(\d+,[1-9]\d*\)|.*\]|STRUCT.*|MAP.*")
_VARYING = "; if IDs vary in length, set end_token (--end_token)"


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
