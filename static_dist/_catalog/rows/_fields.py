"""Fields: the values that an index keeps for each row. In memory they are an Arrow table of a few types."""

import bisect
import dataclasses
import datetime
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from static_dist import _sql
from static_dist._base import RowName, optional
from static_dist._sql import column_names, compares_rows, in_nfc

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

# A type is named as DuckDB names it. Each "[]" after the name makes a list of it.
TEXT = "VARCHAR"
ZONED = "TIMESTAMP WITH TIME ZONE"
NO_VALUES = "NULL"  # the type of a column that has only NULLs so far
NUMBERS = ("BIGINT", "UBIGINT", "FLOAT", "DOUBLE")  # each gives way to a later one
TIMES = ("DATE", "TIMESTAMP", ZONED)  # the same
MAX_FIELDS = 256

_MAY_READ_CLOCK = re.compile(
    r"\b((now|today|age)\s*\(|(get_)?current_[dlt]|localtime|transaction_time)", re.IGNORECASE
)

STORABLE = "numbers, booleans, text, dates, timestamps, or lists of them"


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    type: str = ""  # empty while it is left to the values
    expression: str = ""  # SQL over a file's columns; empty for the column of this name


Fields = tuple[Field, ...]


def arrow() -> Any:
    optional("pyarrow.compute", "tables")
    return optional("pyarrow", "tables")


def check_field_names(names: Iterable[object]) -> None:
    """SQL does not tell capitals from small letters in a name."""
    seen: set[str] = set()
    for name in names:
        if not isinstance(name, str) or not name.isprintable() or not name or name != name.strip():
            raise ValueError(f"a field's name must be text with no spaces around it, not {name!r:.60}")
        if name.casefold() in seen:
            raise ValueError(f"the field {name!r} is given twice")
        seen.add(name.casefold())
    if len(seen) > MAX_FIELDS:
        raise ValueError(f"an index can have at most {MAX_FIELDS} fields, not {len(seen):,}")


def as_fields(given: object) -> Fields:
    """From what `read_catalog` takes: the columns' names, or for each field's name its expression."""
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, Sequence | Mapping):
        raise ValueError(
            f"fields must be a list of columns, or map names to SQL expressions, not {given!r:.60}"
        )
    check_field_names(given)
    if not isinstance(given, Mapping):
        return tuple(map(Field, given))
    for name, sql in given.items():
        if not isinstance(sql, str) or not sql.strip():
            raise ValueError(
                f"the field {name} must be a column's name or an SQL expression, not {sql!r:.60}; "
                "values go to build_index"
            )
    return tuple(Field(name, expression="" if sql == name else sql) for name, sql in given.items())


def like_fields(given: Fields, stored: Fields) -> Fields:
    """An index's fields, each made as it was for the index unless it is `given` anew."""
    expressions = {find_field(stored, field.name).name: field.expression for field in given}
    return tuple(
        dataclasses.replace(field, expression=expressions.get(field.name, field.expression))
        for field in stored
    )


def field_columns(field: Field) -> frozenset[str]:
    """As `column_names`, for what a field is made from. Its expression may be the name of a column as a whole."""
    as_one_name = frozenset([(field.expression or field.name).strip().casefold()])
    try:
        return column_names(field.expression) | as_one_name if field.expression else as_one_name
    except ValueError:  # it is the name of a column, such as `Unit Price`, and no SQL
        return as_one_name


def field_compares_rows(field: Field) -> bool:
    """As `compares_rows`, for a field, whose expression may be the name of a column and no SQL."""
    try:
        return compares_rows(field.expression)
    except ValueError:
        return False


def stands_for_column(field: Field) -> bool:
    """Whether it is computed from nothing but the column of its own name, as `tags=string_split(tags, '|')` is."""
    return field_columns(field) - {field.expression.strip().casefold()} == {field.name.casefold()}


@functools.lru_cache(maxsize=256)
def follows_clock(condition: str, fields: Fields) -> bool:
    """Whether a subset with this condition is evaluated for each request, since it reads the clock and the fields."""
    if not _MAY_READ_CLOCK.search(condition):  # without DuckDB, which may not be installed
        return False
    return bool(_sql.clocks_in(condition)) and not clock_obstacle(condition, fields)


def clock_obstacle(condition: str, fields: Fields) -> str | None:
    """Why a condition that reads the clock cannot be evaluated again from these fields."""
    if unfixed := sorted(name for name in _sql.clocks_in(condition) if not _sql.CLOCKS[name]):
        return f"uses {unfixed[0]}; write it with now() or current_date"
    if compares_rows(condition):
        return "compares the whole catalog's rows; compute that part as a field of another name (--field)"
    stored = {
        field.name.casefold(): field for field in fields if not field.expression or stands_for_column(field)
    }
    columns = {}
    for name in _sql.whole_columns(condition):
        if name.casefold() not in stored:
            return (
                f"needs the column {name}, but the field of that name holds something else; rename that field"
            )
        columns[name] = arrow().nulls(1, arrow_type(stored[name.casefold()].type))
    try:
        _sql.rows_meeting(condition, arrow().table(columns or {"unused": [0]}))
    except ValueError as error:
        return f"must hold for the fields as they are stored, and {error}; convert them with --field instead"
    return None


def find_field(fields: Fields, name: object) -> Field:
    """The field of this name, in any case of letters."""
    for field in fields:
        if isinstance(name, str) and field.name.casefold() == name.casefold():
            return field
    known = ", ".join(field.name for field in fields) or "none: build it with fields (--fields)"
    raise ValueError(f"unknown field {name!r:.60}; the index has {known}")


def arrow_type(kind: str) -> "pyarrow.DataType":
    pa = arrow()
    if kind.endswith("[]"):
        return pa.large_list(arrow_type(kind.removesuffix("[]")))
    return {
        NO_VALUES: pa.null(),
        "BOOLEAN": pa.bool_(),
        "BIGINT": pa.int64(),
        "UBIGINT": pa.uint64(),
        "FLOAT": pa.float32(),
        "DOUBLE": pa.float64(),
        TEXT: pa.large_string(),
        "DATE": pa.date32(),
        "TIMESTAMP": pa.timestamp("us"),
        ZONED: pa.timestamp("us", "UTC"),
    }[kind]


def type_name(given: "pyarrow.DataType") -> str | None:
    """The type of field that holds values of this Arrow type; None if there is none."""
    types = arrow().types
    if types.is_dictionary(given):
        return type_name(given.value_type)
    if types.is_list(given) or types.is_large_list(given) or types.is_fixed_size_list(given):
        entry = type_name(given.value_type)
        return entry and f"{entry}[]"
    if types.is_timestamp(given):
        return ZONED if given.tz else "TIMESTAMP"
    if types.is_decimal(given):
        return "DOUBLE" if given.scale else "BIGINT"
    tests = (
        (types.is_null, NO_VALUES),
        (types.is_boolean, "BOOLEAN"),
        (types.is_uint64, "UBIGINT"),
        (types.is_integer, "BIGINT"),
        (types.is_float64, "DOUBLE"),
        (types.is_floating, "FLOAT"),
        (types.is_string, TEXT),
        (types.is_large_string, TEXT),
        (types.is_string_view, TEXT),
        (types.is_date, "DATE"),
    )
    return next((kind for test, kind in tests if test(given)), None)


def common_type(first: str, second: str) -> str | None:
    """The type that holds the values of both; None if there is none."""
    if NO_VALUES in (first, second) or first == second:
        return second if first == NO_VALUES else first
    if first.endswith("[]") and second.endswith("[]"):
        entry = common_type(first.removesuffix("[]"), second.removesuffix("[]"))
        return entry and f"{entry}[]"
    if first in NUMBERS and second in NUMBERS:
        return "UBIGINT" if {first, second} == {"BIGINT", "UBIGINT"} else "DOUBLE"
    if first in TIMES and second in TIMES:
        return max(first, second, key=TIMES.index)
    return None


def settled_type(kind: str) -> str:
    """A field that has no value at all is taken for text."""
    return kind.replace(NO_VALUES, TEXT)


def fields_of(table: "pyarrow.Table | None") -> Fields:
    """The names and types of a table from `field_table`."""
    if table is None:
        return ()
    return tuple(Field(column.name, settled_type(type_name(column.type) or "")) for column in table.schema)


def field_table(
    given: object, count: int, name: RowName, like: Fields | None = None
) -> "pyarrow.Table | None":
    """A caller's fields as a table of `count` rows. With `like`, it must have just those, and gets their types."""
    if hasattr(given, "column_names"):  # an Arrow table
        given = dict(zip(given.column_names, getattr(given, "columns", ()), strict=True))
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"fields must map each field's name to its values, not {given!r:.60}")
    columns = dict(given or {})
    check_field_names(columns)
    if like is None:
        like = tuple(map(Field, columns))
    columns = {find_field(like, key).name: values for key, values in columns.items()}
    if missing := [field.name for field in like if field.name not in columns]:
        raise ValueError(
            f"fields has no values for {', '.join(missing)}; give one for each row, with None where it is unknown"
        )
    table = {field.name: field_values(field, columns[field.name], name) for field in like}
    for key, values in table.items():
        if len(values) != count:
            raise ValueError(f"the field {key} has {len(values):,} values for {count:,} rows")
    return arrow().table(table) if table else None


def field_values(field: Field, given: Any, name: RowName) -> "pyarrow.Array":
    """A list or an array, in the field's type if it has one. NaN becomes NULL, and text is put in NFC."""
    pa = arrow()
    values = one_array(
        given if isinstance(given, pa.Array | pa.ChunkedArray) else _from_python(field, given, name)
    )
    if (kind := type_name(values.type)) is None:
        raise ValueError(f"the field {field.name} holds {values.type!s:.80}, but a field holds {STORABLE}")
    try:
        return in_nfc(_converted(values, field.type or kind))
    except pa.ArrowException:
        row = _first_failure(
            lambda count: _converted(values[:count], field.type or kind), len(values), (pa.ArrowException,)
        )
        raise ValueError(
            f"{name(row)}: {values[row]!s:.60} does not fit the field {field.name}, which is {field.type or kind}"
            + ("; to change a field's type, build the index again" if field.type else "")
        ) from None


def one_array(values: "pyarrow.Array | pyarrow.ChunkedArray") -> "pyarrow.Array":
    if not isinstance(values, arrow().ChunkedArray):
        return values
    if values.num_chunks == 1:
        return values.chunk(0)
    kind = type_name(values.type) or ""  # Arrow's plain strings end at 2 GB
    return (values.cast(arrow_type(kind)) if kind.startswith(TEXT) else values).combine_chunks()


def _from_python(field: Field, given: Any, name: RowName) -> "pyarrow.Array":
    pa = arrow()
    if hasattr(given, "__array__") and not hasattr(given, "isna") and not np.ma.isMaskedArray(given):
        given = np.asarray(given)  # a pandas column and a masked array know their own missing values
    is_array = getattr(given, "ndim", 0) > 0
    if not is_array and (isinstance(given, str | bytes) or not isinstance(given, Sequence)):
        raise ValueError(f"the field {field.name} must be a list or an array of values, not {given!r:.60}")
    if is_array and (given.ndim > 1 or given.dtype.kind in "UT"):  # Arrow would cut a text at a NUL
        given = given.tolist()
    if is_array and isinstance(given, np.ndarray) and given.dtype.kind == "M":
        whole_days = np.datetime_data(given.dtype)[0] in "YMWD"
        given = given.astype("datetime64[D]" if whole_days else "datetime64[us]")
    failures = (pa.ArrowException, OverflowError, TypeError, ValueError)

    def convert(values: Any) -> "pyarrow.Array":
        try:
            converted = pa.array(values, from_pandas=True)
        except OverflowError:
            return pa.array(values, pa.uint64(), from_pandas=True)
        if (type_name(converted.type) or "").startswith("DATE") and _has_time_of_day(values):
            raise TypeError("Arrow would drop the times that come after a date")
        return converted

    try:
        return convert(given)
    except failures:
        row = _first_failure(lambda count: convert(given[:count]), len(given), failures)
        raise ValueError(
            f"{name(row)}: {next(iter(given[row:]))!r:.60} cannot be a value of the field {field.name}; "
            f"its values must be of one kind: {STORABLE}"
        ) from None


def _has_time_of_day(value: object) -> bool:
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return any(map(_has_time_of_day, cast(Iterable[object], value)))
    return isinstance(value, datetime.datetime)


def _first_failure(
    convert: Callable[[int], object], count: int, failures: tuple[type[Exception], ...]
) -> int:
    """The row at which `convert`, which takes a number of leading rows, begins to fail."""

    def fails(row: int) -> bool:
        try:
            convert(row + 1)
        except failures:
            return True
        return False

    return min(count - 1, bisect.bisect_left(range(count), True, key=fails))


def _converted(values: "pyarrow.Array", kind: str) -> "pyarrow.Array":
    """Raises Arrow's error if a value is of another kind, or would change by more than a float's rounding."""
    pa = arrow()
    target = arrow_type(kind)
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    source = type_name(values.type) or ""
    if kind.endswith("[]") and source.endswith("[]"):
        sizes = values.value_lengths().fill_null(0).to_numpy()
        entries = _converted(values.flatten(), kind.removesuffix("[]"))
        bounds = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        return pa.LargeListArray.from_arrays(bounds, entries, mask=values.is_null())
    if pa.types.is_floating(values.type):
        values = values.cast(arrow_type(source))
        if pa.compute.any(is_nan := values.is_nan()).as_py():
            return _converted(pa.compute.if_else(is_nan, None, values), kind)
    if source == TEXT and kind in TIMES:
        return _converted(pa.array([_parsed_time(text) for text in values.to_pylist()]), kind)
    if common_type(source, kind) is None:
        raise pa.ArrowInvalid(f"{source} is not {kind}")
    if pa.types.is_decimal(values.type) and source == "DOUBLE":  # the direct cast does not round correctly
        values = values.cast(pa.large_string()).cast(pa.float64())
    if source in TIMES:
        values = values.cast(arrow_type(source), safe=False)  # which drops nanoseconds
        values = values.cast(pa.timestamp("us"))  # in UTC
        if kind == "DATE" and not values.cast(target).cast(values.type).equals(values):
            raise pa.ArrowInvalid("a date has no time of day")
    return values.cast(target, safe=kind not in ("FLOAT", "DOUBLE"))


def _parsed_time(text: str | None) -> datetime.datetime | None:
    """In UTC."""
    try:
        time = None if text is None else datetime.datetime.fromisoformat(text)
    except ValueError:
        raise arrow().ArrowInvalid("not a date") from None
    return time.astimezone(datetime.UTC).replace(tzinfo=None) if time and time.tzinfo else time
