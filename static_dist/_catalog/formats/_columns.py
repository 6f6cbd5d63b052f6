"""Chooses the columns that hold a table's IDs and item ids, or says what the choices are."""

import collections
import dataclasses
import re
import string

from static_dist._catalog.formats import _conditions, _content, _table
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._table import Sample, Table
from static_dist._catalog.rows import _id_text
from static_dist._catalog.rows._fields import field_columns

_ID_NAME = re.compile(r"sem.*id|(^|_)sids?($|_)|code|token", re.IGNORECASE)
_TEXT_NAME = re.compile(r"text|name|title", re.IGNORECASE)
_LEVEL_NAME = re.compile(r"(.*?)(\d+)|(.*[ _]|)([a-z])")
_WHOLE_NUMBER = re.compile(r"\s*-?\d+(\.0*(e\+\d+)?|\.\d+e\+\d+)?\s*")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{4}")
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChosenColumns:
    ids: tuple[str, ...]  # or the columns that they are made from
    item: str | None
    is_text: bool  # `ids` is one column, for the tokenizer
    numbers_rows: bool  # the caller asked for row numbers


def choose(table: Table, options: ReadOptions) -> ChosenColumns:
    """The caller's columns; else the index's, if the table has them; else the only likely ones."""
    ids = tuple(table.column(name) for name in options.id_columns) or _stored_ids(table, options)
    item = given_item(table, options)
    is_text = options.encoder is not None and not (
        options.takes_numbers and _holds_numbers(table, ids, options)
    )
    if options.content_columns:
        ids = _content.content_columns(table, options)
    elif is_text:
        ids = (_text_column(table, ids, item, options),)
    else:
        ids = ids or (options.packed and _packed_column(table, item)) or id_columns(table, item)
        if options.header is None and options.stored.columns != tuple(table.types):
            _check_header(table, ids)
    numbers_rows = item == ""
    if item is None and options.embed:  # an item id may be part of the text too
        texts = tuple(name for name in ids if not names_items(name))
        item = detect_item(table, texts, options, take_only_other=False)
    elif item is None:
        item = detect_item(table, ids, options, take_only_other=not is_text)
    if item is None:
        text = ids[0] if is_text and _is_plain_text(table, ids[0]) else None  # which is its own item id
        refuse_possible_keys(table, ids, options, text)
    if item:
        refuse_floats(table, item)
    return ChosenColumns(ids=ids, item=item or None, is_text=is_text, numbers_rows=numbers_rows)


def names_id(column: str) -> bool:
    return _ID_NAME.search(column) is not None


def id_columns(table: Table, item: str | None) -> tuple[str, ...]:
    sample = {name: values for name, values in table.sample.items() if name != item}
    lengths = {name: _id_lengths(values) for name, values in sample.items()}
    groups = _level_groups({name: values for name, values in sample.items() if not _is_unnamed(table, name)})
    # A list of varying length, such as tags, is a choice only if nothing else is.
    even = [
        (name,) for name, counts in lengths.items() if counts and max(counts.values()) >= 0.9 * counts.total()
    ]
    choices = [*even, *groups] or [(name,) for name, counts in lengths.items() if counts]
    if len(likely := [choice for choice in choices if names_id(choice[0])]) == 1:
        return likely[0]
    if not choices and (numbers := _number_columns(sample)) and (not table.has_header or len(sample) == 1):
        choices = _unnamed_levels(sample, numbers, item)
    if len(choices) == 1:
        return choices[0]
    if choices:
        listed = " or ".join(",".join(choice) for choice in choices)
        raise ValueError(f"{table.path}: several columns could be the ID; set id_columns to {listed}")
    raise ValueError(
        f"{table.path}: no column looks like an ID; set id_columns to some of {table.listed_columns}"
        + (", or skip_lines if a title stands above the header" if table.dialect else "")
        + ". To make IDs, set embed to columns of text, or embedding_column; to spell out a text, set tokenizer"
    )


def _stored_ids(table: Table, options: ReadOptions) -> tuple[str, ...]:
    stored = options.stored
    found = tuple(filter(None, (table.find(name) for name in stored.id_columns)))
    if len(found) < len(stored.id_columns) or not table.shares_names(options.stored):
        return ()
    # A table with one more level must not be cut to the index's length.
    extended = (set(group) for group in _level_groups(table.sample) if set(group) > set(found))
    return () if any(group - set(found) - set(stored.columns) for group in extended) else found


def _packed_column(table: Table, item: str | None) -> tuple[str, ...]:
    likely = [name for name in _number_columns(table.sample) if names_id(name) and name != item]
    return tuple(likely) if len(likely) == 1 else ()


def _holds_numbers(table: Table, ids: tuple[str, ...], options: ReadOptions) -> bool:
    """Whether rows for an index of texts come as tokens already."""
    if ids and not options.id_columns:
        return False
    columns = ids or [name for name in table.types if names_id(name)]
    groups = _level_groups(table.sample)
    return tuple(columns) in groups or any(
        _id_lengths(table.sample[name]) and not any("<" in value for value in table.sample[name])
        for name in columns
    )


def _text_column(table: Table, given: tuple[str, ...], item: str | None, options: ReadOptions) -> str:
    """The column to tokenize: texts, or lists of token strings."""
    if given:
        choices = list(given)
    else:
        others = [name for name in table.types if name != item and not names_items(name)]
        texts = [name for name in others if table.types[name] == "VARCHAR"]
        spelled = [name for name in others if _spells_known_tokens(table.sample[name], options)]
        likely = [name for name in texts if _TEXT_NAME.fullmatch(name)]
        if len(likely) == 1 and spelled in ([], likely):
            return likely[0]
        if len(spelled) == 1 and not likely:
            return spelled[0]
        lists = [name for name in others if table.types[name] == "VARCHAR[]"]
        choices = [*likely, *spelled] or [name for name in texts if not is_product_key(table, name)] or lists
    if len(choices) != 1:
        raise ValueError(
            f"{table.path}: set id_columns to the one column of text, among {table.listed_columns}"
        )
    unsure_of_header = table.dialect and table.has_header and set(table.types.values()) == {"VARCHAR"}
    if unsure_of_header and options.header is None and not given:
        raise ValueError(
            f"{table.path}: {choices[0]!r:.60} may be a header or an entry; say which with header"
        )
    return choices[0]


def _is_plain_text(table: Table, column: str) -> bool:
    return table.types[column] != "VARCHAR[]" and not any(
        map(_id_text.numbered_tags, table.sample[column][:1])
    )


def _spells_known_tokens(values: list[str], options: ReadOptions) -> bool:
    tags = _id_text.numbered_tags(values[0]) if values else []
    return bool(tags) and options.encoder is not None and all(map(options.encoder.has_token, tags))


def _check_header(table: Table, ids: tuple[str, ...]) -> None:
    """Column numbers, as pandas writes them, cannot be told from a row; and a title can hide a header."""
    first = [value.strip() for name in ids for value in table.sample[name][:1]]
    tokens = [value for value in first if _WHOLE_NUMBER.fullmatch(value) or _id_text.parse(value)]
    if _is_unnamed(table, ids[-1]) and first and not tokens:
        raise ValueError(
            f"{table.path}: {first[0]!r:.60} is no token; if it is in a header below a title, set skip_lines"
        )
    counts_up = any(first == [str(n + start) for n in range(len(ids))] for start in (0, 1))
    if counts_up and not table.has_header and len(ids) > 1:
        raise ValueError(
            f"{table.row_name(0)}: {','.join(first)} may be a header or an ID; say which with header"
        )


def _is_unnamed(table: Table, column: str) -> bool:
    return table.dialect is not None and _table.is_made_up(column)


def _id_lengths(values: list[str]) -> collections.Counter[int]:
    """How many values are IDs of each length; nothing unless half are, so that a bad row is seen as one."""
    ids = [value for value in values if _id_text.looks_like_id(value) and not _DATE.fullmatch(value)]
    return collections.Counter(len(_id_text.parse(value)) for value in ids if 2 * len(ids) >= len(values))


def _number_columns(sample: Sample) -> list[str]:
    return [
        name
        for name, values in sample.items()
        if values and 2 * sum(bool(_WHOLE_NUMBER.fullmatch(value)) for value in values) > len(values)
    ]


def _level_groups(sample: Sample) -> list[tuple[str, ...]]:
    """Columns such as c0, c1, c2 or code_a, code_b."""
    stems = collections.defaultdict(list)
    for name in sample:
        if match := _LEVEL_NAME.fullmatch(name.lower()):
            level = int(match[2]) if match[2] else string.ascii_lowercase.index(match[4])
            stems[match[1], match[3]].append((level, name))
    groups = []
    for members in stems.values():
        levels, names = zip(*sorted(members), strict=True)
        consecutive = levels[0] <= 1 and levels == tuple(range(levels[0], levels[0] + len(levels)))
        if len(names) > 1 and consecutive and _number_columns({name: sample[name] for name in names}):
            groups.append(names)
    return groups


def _unnamed_levels(sample: Sample, numbers: list[str], item: str | None) -> list[tuple[str, ...]]:
    """Every column of numbers, unless one at an end could be the item id."""
    choices = [tuple(numbers)]
    if item is None and len(numbers) == len(sample) > 1:
        ends = [end for end in (numbers[0], numbers[-1]) if is_key(sample[end])]
        choices += [tuple(name for name in numbers if name != end) for end in ends]
    return choices


def names_items(column: str) -> bool:
    return any(pattern.fullmatch(column) for pattern in (*_ITEM_NAMES, _KEY_NAME, _SHORT_KEY_NAME))


def is_named_item(column: str) -> bool:
    return _ITEM_NAMES[0].fullmatch(column) is not None


def given_item(table: Table, options: ReadOptions) -> str | None:
    """The item column that the caller or the index names: "" for row numbers, and None if that is open."""
    if options.item_column is not None:
        return options.item_column and table.column(options.item_column)
    if options.item_first and not table.has_header and len(table.types) > 1:
        return next(iter(table.types))
    stored = options.stored.item_column
    if stored and not table.shares_names(options.stored):
        return None
    return stored and table.find(stored)


def detect_item(
    table: Table, ids: tuple[str, ...], options: ReadOptions, take_only_other: bool
) -> str | None:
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
    """For a table in which `detect_item` found nothing, before its rows are numbered, or are named by their `text`."""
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
    names = {name for field in options.fields for name in field_columns(field)}
    return {column for column in table.types if column.casefold() in names}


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
