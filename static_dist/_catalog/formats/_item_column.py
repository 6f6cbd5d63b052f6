"""Chooses the column that holds the item ids, or says what the choices are."""

import re

from static_dist._catalog.formats import _conditions
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._table import Table

_ITEM_NAMES = [re.compile(pattern, re.IGNORECASE) for pattern in (r"item([ _-]?id)?", r"id")]
_KEY_NAME = re.compile(r"(?i:(.*[ _-])?(id|asin|sku|key))|.*[a-z]I[dD]")
_SHORT_KEY_NAME = re.compile(r"[pi]id", re.IGNORECASE)
_POSSIBLE_KEY_NAME = re.compile(
    r".*(id|asin|sku|key)|(.*[ _-])?(no|nr|number|ean|upc|isbn|gtin|ref|idx|index)|(product|article|item).*",
    re.IGNORECASE,
)
# Columns that say something about an item. Their values may all differ, above all in a short file.
_ATTRIBUTE_NAME = re.compile(
    r"price|cost|stock|count|qty|quantity|amount|total|score|rating|rank|weight|size|length|width|height|"
    r"population|popular|review|view|click|sales|sold|year|month|day|date|time|created|updated|added|"
    r"title|name|text|label|desc|brand|categor|genre|cluster|group|type|tag|colou?r|country|region|shop|seller|"
    r"url|link|image|embed|paid|valid|(^|[ _-])(age|bid|n|num|is|has|ts)($|[ _-])",
    re.IGNORECASE,
)
_ENDS_IN_ID = re.compile(
    r"(?!.*(paid|valid|bid)$).+id", re.IGNORECASE
)  # as geonameid does, which has "name" in it
_FLOAT = re.compile(r"-?\d+\.0+|-?\d(\.\d+)?[eE]\+\d+")
_TELLING_ROWS = 20  # from here on, values do not all differ by chance
_KEY_TYPE = re.compile(r"VARCHAR|BLOB|UUID|\w*INT(EGER)?|DECIMAL.*,0\)")


def names_items(column: str) -> bool:
    return any(pattern.fullmatch(column) for pattern in (*_ITEM_NAMES, _KEY_NAME, _SHORT_KEY_NAME))


def given(table: Table, options: ReadOptions) -> str | None:
    """The item column that the caller or the index names: "" for row numbers, and None if that is open."""
    if options.item_column is not None:
        return options.item_column and table.column(options.item_column)
    if options.item_first and not table.has_header and len(table.types) > 1:
        return next(iter(table.types))
    stored = options.stored.item_column
    if stored and not table.shares_names(options.stored):
        return None
    return stored and table.find(stored)


def detect(table: Table, ids: tuple[str, ...], options: ReadOptions, take_only_other: bool) -> str | None:
    """None if there is no likely one. With `take_only_other`, being the only column beside the ID is enough."""
    others = _open_columns(table, ids, options)
    keys = [name for name in others if is_key(table.sample[name])]
    in_fields = _in_fields(table, options)
    only_other = take_only_other and len(table.types) == len(set(ids)) + 1
    for choices in (
        *([name for name in others if pattern.fullmatch(name)] for pattern in _ITEM_NAMES),
        [name for name in keys if _KEY_NAME.fullmatch(name) or not table.has_header],
        [
            name
            for name in others
            if only_other and (not ids or (table.types[name] == "VARCHAR" and name not in in_fields))
        ],
        [name for name in keys if _SHORT_KEY_NAME.fullmatch(name)],
    ):
        if len(choices) == 1:
            return choices[0]
        if choices:
            raise _ask_for_item(table, "several columns could be the item id", choices)
    return None


def refuse_possible_keys(table: Table, ids: tuple[str, ...], options: ReadOptions, text: str | None) -> None:
    """For a table in which `detect` found nothing, before its rows are numbered, or are named by their `text`."""
    in_conditions = _conditions.columns_used(table, options.conditions) | _in_fields(table, options)
    others = _open_columns(table, ids, options)
    if text:  # which makes a good item id, unless a column is named or placed as a key is
        others = [
            name for name in others if _POSSIBLE_KEY_NAME.fullmatch(name) or name == next(iter(table.types))
        ]
    is_only_other = len(table.types) == len(set(ids)) + 1
    if doubtful := [
        name for name in others if _may_be_key(table, name, is_only_other, name in in_conditions)
    ]:
        error = _ask_for_item(table, f"{' or '.join(doubtful)} may hold the item ids", doubtful)
        if text:
            raise ValueError(
                f"{error}. To name items by their texts, set both item_column and id_columns to {text}"
            )
        raise error


def refuse_floats(table: Table, item: str) -> None:
    values = table.sample[item]
    if table.dialect and values and all(_FLOAT.fullmatch(value.strip()) for value in values):
        raise ValueError(
            f"{table.path}: the item ids in {item}, such as {values[0]}, were saved as floating-point numbers, "
            "which may have lost digits; save them as integers or text"
        )


def is_product_key(table: Table, column: str) -> bool:
    values = table.sample[column]
    is_named_so = _POSSIBLE_KEY_NAME.fullmatch(column) and len(table.types) > 1
    return bool(is_named_so) and is_key(values) and all(re.search(r"\d", value) for value in values)


def is_key(values: list[str]) -> bool:
    """Whether the values all differ, and none is a phrase or a fraction."""
    distinct = 0 < len(values) == len(set(values))
    return distinct and not any(re.search(r"\s|^-?\d*\.\d+$", value.strip()) for value in values)


def _in_fields(table: Table, options: ReadOptions) -> set[str]:
    """The columns that fields are made from."""
    computed = [
        field.expression for field in options.fields if field.expression and not table.find(field.expression)
    ]
    plain = (table.find(field.expression or field.name) for field in options.fields)
    return _conditions.columns_used(table, computed) | set(filter(None, plain))


def _open_columns(table: Table, ids: tuple[str, ...], options: ReadOptions) -> list[str]:
    """The columns beside the ID, without those that an index's own catalog had and did not take item ids from."""
    stored = options.stored
    was_passed_over = ids and stored.item_column is None and table.shares_names(options.stored)
    return [
        name for name in table.types if name not in ids and not (was_passed_over and name in stored.columns)
    ]


def _ask_for_item(table: Table, cause: str, choices: list[str]) -> ValueError:
    return ValueError(
        f"{table.path}: {cause}; set item_column to {' or '.join(choices)}, or to '' for row numbers"
    )


def _may_be_key(table: Table, column: str, is_only_other: bool, in_conditions: bool) -> bool:
    """Whether to number the items would be a guess, although the column's name is none that we know."""
    values = [value.strip() for value in table.sample[column]]
    leads_as_key = column == next(iter(table.types)) and _ENDS_IN_ID.fullmatch(column)
    if (_ATTRIBUTE_NAME.search(column) and not leads_as_key) or not _KEY_TYPE.fullmatch(table.types[column]):
        return False
    if not is_key(list(set(values))) or values == [str(row) for row in range(len(values))]:
        return False
    if _POSSIBLE_KEY_NAME.fullmatch(column):
        return 2 * len(set(values)) > len(values)  # an item may stand on several rows
    stands_out = column == next(iter(table.types)) or is_only_other or len(values) >= _TELLING_ROWS
    return stands_out and not in_conditions and len(set(values)) == len(values) > 1
