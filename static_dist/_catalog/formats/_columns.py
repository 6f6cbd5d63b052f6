"""Chooses the columns that hold the ID and the item id, or says what the choices are."""

import collections
import re
import string
from collections.abc import Iterable

from static_dist._catalog.formats import _id_text
from static_dist._catalog.formats._table import Table

Sample = dict[str, list[str]]

_ID_NAME = re.compile(r"sem.*id|(^|_)sids?($|_)|code|token", re.IGNORECASE)
_ITEM_NAMES = [re.compile(pattern, re.IGNORECASE) for pattern in (r"item([ _-]?id)?", r"id")]
_TEXT_NAME = re.compile(r"text|name|title", re.IGNORECASE)
_KEY_NAME = re.compile(r"(?i:(.*[ _-])?(id|asin|sku|key))|.*[a-z]I[dD]")
_LEVEL_NAME = re.compile(r"(.*?)(\d+)|(.*[ _]|)([a-z])")
_WHOLE_NUMBER = re.compile(r"\s*-?\d+(\.0*(e\+\d+)?|\.\d+e\+\d+)?\s*")
_FLOAT = re.compile(r"-?\d+\.0+|-?\d(\.\d+)?[eE]\+\d+")
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{4}")


def named(table: Table, name: str) -> str:
    for column in table.types:
        if column.casefold() == name.strip().casefold():
            return column
    raise ValueError(f"{table.path} has no column {name!r}; its columns are {_listed(table.types)}")


def id_columns(table: Table, sample: Sample, item: str | None) -> tuple[str, ...]:
    sample = {name: values for name, values in sample.items() if name != item}
    lengths = {name: _lengths(values) for name, values in sample.items()}
    groups = _level_groups({name: values for name, values in sample.items() if not _is_unnamed(table, name)})
    # A list of varying length, such as tags, is a choice only if nothing else is.
    even = [
        (name,) for name, counts in lengths.items() if counts and max(counts.values()) >= 0.9 * counts.total()
    ]
    choices = [*even, *groups] or [(name,) for name, counts in lengths.items() if counts]
    if len(likely := [choice for choice in choices if _ID_NAME.search(choice[0])]) == 1:
        return likely[0]
    if not choices and (numbers := _numbers(sample)) and (not table.named or len(sample) == 1):
        choices = _unnamed_levels(sample, numbers, item)
    if len(choices) == 1:
        return choices[0]
    if choices:
        options = " or ".join(",".join(choice) for choice in choices)
        raise ValueError(f"{table.path}: several columns could be the ID; set id_columns to {options}")
    raise ValueError(
        f"{table.path}: no column looks like an ID; set id_columns to some of {_listed(table.types)}"
        + (", or skip_lines if a title stands above the header" if table.dialect else "")
    )


def text_column(table: Table, given: tuple[str, ...], item: str | None, header: bool | None) -> str:
    """The column to tokenize."""
    choices = given or [
        n for n, kind in table.types.items() if kind == "VARCHAR" and n != item and not names_items(n)
    ]
    if len(likely := [name for name in choices if _TEXT_NAME.fullmatch(name)]) == 1 and not given:
        return likely[0]
    if len(choices) != 1:
        raise ValueError(
            f"{table.path}: set id_columns to the one column of text, among {_listed(table.types)}"
        )
    if (
        table.dialect
        and table.named
        and header is None
        and not given
        and set(table.types.values()) == {"VARCHAR"}
    ):
        raise ValueError(
            f"{table.path}: {choices[0]!r:.60} may be a header or an entry; say which with header"
        )
    return choices[0]


def check_header(table: Table, sample: Sample, ids: tuple[str, ...]) -> None:
    """Column numbers, as pandas writes them, cannot be told from a row; and a title can hide a header."""
    first = [value.strip() for name in ids for value in sample[name][:1]]
    tokens = [value for value in first if _WHOLE_NUMBER.fullmatch(value) or _id_text.parse(value)]
    if _is_unnamed(table, ids[-1]) and first and not tokens:
        raise ValueError(
            f"{table.path}: {first[0]!r:.60} is no token; if it is in a header below a title, set skip_lines"
        )
    if (
        not table.named
        and len(ids) > 1
        and any(first == [str(n + start) for n in range(len(ids))] for start in (0, 1))
    ):
        raise ValueError(
            f"{table.place(0)}: {','.join(first)} may be a header or an ID; say which with header"
        )


def item_column(table: Table, sample: Sample, ids: tuple[str, ...], lone: bool = True) -> str | None:
    """None if there is no likely one. With `lone`, being the only other column is enough."""
    others = [name for name in sample if name not in ids]
    for pattern in _ITEM_NAMES:
        if choices := [name for name in others if pattern.fullmatch(name)]:
            break
    else:
        keys = [name for name in others if _is_key(sample[name])]
        choices = [name for name in keys if _KEY_NAME.fullmatch(name) or not table.named]
        if lone and not choices and len(others) == 1 and (table.types[others[0]] == "VARCHAR" or not ids):
            choices = others
    if len(choices) > 1:
        raise ValueError(
            f"{table.path}: several columns could be the item id; set item_column to {' or '.join(choices)}, "
            "or to '' for row numbers"
        )
    return choices[0] if choices else None


def check_item_text(table: Table, sample: Sample, item: str) -> None:
    if table.dialect and sample[item] and all(_FLOAT.fullmatch(value.strip()) for value in sample[item]):
        raise ValueError(
            f"{table.path}: the item ids in {item}, such as {sample[item][0]}, were saved as floating-point numbers, "
            "which may have lost digits; save them as integers or text"
        )


def _is_unnamed(table: Table, column: str) -> bool:
    """Whether DuckDB made the name up."""
    return table.dialect is not None and re.fullmatch(r"column\d+", column) is not None


def names_items(column: str) -> bool:
    return any(pattern.fullmatch(column) for pattern in (*_ITEM_NAMES, _KEY_NAME))


def _lengths(values: list[str]) -> collections.Counter[int]:
    """How many values are IDs of each length; nothing unless half are, so that a bad row is seen as one."""
    parsed = [(value, _id_text.parse(value)) for value in values if not _DATE.fullmatch(value)]
    counts = collections.Counter(
        len(one) for value, one in parsed if len(one) > 1 or (one and value[0] in "[<")
    )
    return counts if 2 * counts.total() >= len(values) else collections.Counter()


def _numbers(sample: Sample) -> list[str]:
    return [
        name
        for name, values in sample.items()
        if values and 2 * sum(bool(_WHOLE_NUMBER.fullmatch(v)) for v in values) > len(values)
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
        if len(names) > 1 and consecutive and _numbers({name: sample[name] for name in names}):
            groups.append(names)
    return groups


def _unnamed_levels(sample: Sample, numbers: list[str], item: str | None) -> list[tuple[str, ...]]:
    """Every column of numbers, unless one at an end could be the item id."""
    choices = [tuple(numbers)]
    if item is None and len(numbers) == len(sample) > 1:
        choices += [
            tuple(n for n in numbers if n != end) for end in (numbers[0], numbers[-1]) if _is_key(sample[end])
        ]
    return choices


def _is_key(values: list[str]) -> bool:
    return 0 < len(values) == len(set(values)) and not any(
        re.search(r"\s|^-?\d*\.\d+$", v.strip()) for v in values
    )


def _listed(names: Iterable[str]) -> str:
    return f"{', '.join(names):.400}"
