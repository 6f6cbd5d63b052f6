"""Constants, and the values that stand for them: how each is checked, read as a number or a time, and written."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from static_dist._sql._database import connection, literal

Scalar = bool | int | float | str | datetime.date | None
Value = Scalar | list[Scalar]
Constant = Scalar | decimal.Decimal

MAX_LIST = 10_000
MAX_TEXT = 1024
YEAR_FIRST = r"\d{4}[-/]\d\d?[-/]\d\d?([ T].*)?"
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?|nan)", re.IGNORECASE | re.ASCII)
_EXACT_DIGITS = 9  # of a number with a point. Products of longer ones would overflow DuckDB's DECIMAL.


def as_constant(value: Constant) -> Constant:
    """One form for a value and for the constant that spells it."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(value, float | decimal.Decimal):
        written = repr(float(value))
        is_short = "e" not in written and "." in written and len(written.lstrip("-")) <= _EXACT_DIGITS + 1
        return decimal.Decimal(written) if is_short else None if math.isnan(value) else float(value)
    return value


def as_number(text: str) -> int | float | None:
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    return int(text) if text.lstrip("-+").isdigit() and len(text) < 39 else float(text)


def utc_time(text: str) -> str:
    """SQL that reads a text as a TIMESTAMP in UTC, or as NULL. A plain cast drops an offset, and guesses a year."""
    with_seconds = rf"regexp_replace({text}, '([ T]\d\d?:\d\d)(?: ?(Z|UTC|[-+]\d))', '\1:00\2')"
    joined = rf"regexp_replace({with_seconds}, ' (Z|[-+]\d[\d:]*)$', '\1')"
    year_first = rf"regexp_extract({joined}, '^\s*({YEAR_FIRST})$', 1)"
    return f"make_timestamp(epoch_us(TRY_CAST({year_first} AS TIMESTAMPTZ)))"


def as_times(texts: list[str]) -> list[datetime.date | None]:
    """A date for each midnight, and a datetime for other times."""
    with connection("a date") as database:
        rows = database.execute(f"SELECT {utc_time('given')} FROM unnest(?) AS _(given)", [texts]).fetchall()
    return [time.date() if time and time.time() == datetime.time() else time for (time,) in rows]


def constant_sql(value: Constant, kind: str = "") -> str:
    """`kind` is a type to give it in place of its own."""
    if value is None:
        return "NULL"
    kind = kind or ("" if isinstance(value, str | int | decimal.Decimal) else type_of_constants([value]))
    if kind:
        return f"CAST({literal(str(value))} AS {kind})"
    return literal(value) if isinstance(value, str) else str(value)


def type_of_constants(values: Sequence[Constant]) -> str:
    """The type that holds them all; "" if they are all NULL."""
    if any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
        return "HUGEINT" if all(isinstance(value, int | None) for value in values) else "DOUBLE"
    kinds = (
        (str, "VARCHAR"),
        (bool, "BOOLEAN"),
        (float | decimal.Decimal, "DOUBLE"),
        (int, "BIGINT"),
        (datetime.datetime, "TIMESTAMP"),
        (datetime.date, "DATE"),
    )
    return next((name for kind, name in kinds if any(isinstance(value, kind) for value in values)), "")


def check_text(subject: str, text: str) -> None:
    if re.search(r"[\0\ud800-\udfff]", text):
        raise ValueError(f"{subject} has a NUL or a lone surrogate in {text!a:.60}")


def checked_values(values: object) -> dict[str, Value]:
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ValueError(f"values must map names to values, such as {{'most': 30}}, not {values!r:.60}")
    return {name: _checked_value(f"values[{name!r:.60}]", value) for name, value in values.items()}


def _checked_value(name: str, value: object) -> Value:
    if isinstance(value, np.ndarray) and value.ndim == 1:
        value = list(value[: MAX_LIST + 1])
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        return _checked_scalar(name, value)
    if len(value) > MAX_LIST:
        raise ValueError(f"{name} has more than {MAX_LIST:,} entries; to name many items, use allow")
    entries = [_checked_scalar(name, entry) for entry in value]
    kinds = {type(entry) for entry in entries if entry is not None}
    if len(kinds) > 1 and kinds != {int, float}:
        raise ValueError(f"{name} mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    return entries


def _checked_scalar(name: str, value: object) -> Scalar:
    if isinstance(value, np.datetime64) and value.dtype != "datetime64[D]":
        value = value.astype("datetime64[us]")  # finer units would become integers
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, Scalar):
        raise ValueError(
            f"{name} must be a number, a text, a boolean, a date or a list of these, not {value!r:.60}"
        )
    if isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise ValueError(f"{name} has a text of {len(value):,} characters, and the most is {MAX_TEXT:,}")
        check_text(name, value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} has an integer that does not fit 64 bits")
    return None if isinstance(value, float) and math.isnan(value) else value
