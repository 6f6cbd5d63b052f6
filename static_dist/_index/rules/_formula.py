"""An expression joined with an index's fields and a request's values, and its result for some items."""

import dataclasses
import datetime
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from static_dist._index._contents import Contents
from static_dist._index.rules import _allowed, _engine, _expression
from static_dist._index.rules._expression import TABLE, Expression

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

Scalar = bool | int | float | str | datetime.date | None
Value = Scalar | list[Scalar]

MAX_LIST = 10_000
MAX_TEXT = 1024
BASE_SECONDS = 5.0
SECONDS_AN_ITEM = 1e-6
_BLOCK_ROWS = 2**23  # in one query, so that its result stays within DuckDB's memory limit
_NUMBER_TYPES = re.compile(r'\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(\d+,\d+\)|"NULL"')


@dataclasses.dataclass(frozen=True)
class Formula:
    expression: Expression
    fields: tuple[str, ...]  # as the index spells them
    values: dict[str, Value]

    @property
    def key(self) -> str:
        """`repr` tells 1, 1.0, True and "1" apart, which `==` does not."""
        return repr((self.expression.query, self.values))

    def conditions(self, table: "pyarrow.Table") -> np.ndarray:
        """bool [rows]: where it is true. NULL is not."""
        return self._run(table, "coalesce(result, false)", re.compile("BOOLEAN"), "true or false")

    def numbers(self, table: "pyarrow.Table") -> np.ndarray:
        """float64 [rows], with 0 for NULL."""
        return self._run(table, "coalesce(CAST(result AS DOUBLE), 0)", _NUMBER_TYPES, "a number")

    def _run(self, table: "pyarrow.Table", output: str, types: re.Pattern[str], meaning: str) -> np.ndarray:
        argument = self.expression.argument
        source = f"({self.expression.query}) AS evaluated(result)"
        with _engine.connection(argument, BASE_SECONDS + SECONDS_AN_ITEM * len(table)) as connection:
            connection.register(TABLE, table.slice(0, 0))
            ask_type = f"SELECT typeof(any_value(result)) FROM {source}"
            [(found,)] = connection.execute(ask_type, self.values).fetchall()
            if not types.fullmatch(found):
                raise ValueError(f"{argument} must give {meaning} for each item, not {found}")
            blocks = []
            for start in range(0, max(1, len(table)), _BLOCK_ROWS):
                connection.register(TABLE, table.slice(start, _BLOCK_ROWS))
                result = connection.execute(f"SELECT {output} AS output FROM {source}", self.values)
                blocks.append(np.asarray(result.fetchnumpy()["output"]))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def make_formulas(
    contents: Contents, where: object, boost: object, values: object
) -> tuple[Formula | None, Formula | None]:
    """Checks a request's two expressions, and the values that they share. It reads no item."""
    given = {} if values is None else _checked_values(values)
    condition = None if where is None else _bind(contents, _expression.parse("where", where), given)
    number = None if boost is None else _bind(contents, _expression.parse("boost", boost), given)
    for name in given:
        if not any(formula and name in formula.values for formula in (condition, number)):
            raise ValueError(f"values has {name!r:.60}, but neither where nor boost uses ${name:.60}")
    return condition, number


def _bind(contents: Contents, expression: Expression, given: dict[str, Value]) -> Formula:
    argument = expression.argument
    values = {}
    for name in sorted(expression.parameters):
        if name not in given:
            raise ValueError(f"{argument} uses ${name}, which is not in values")
        value = given[name]
        if isinstance(value, list) and name in expression.scalar_parameters:
            raise ValueError(
                f"{argument}: ${name} is a list, and stands where one value should; "
                f"write, for example, field IN ${name} or list_has_any(field, ${name})"
            )
        if name in expression.like_parameters:
            _expression.check_like_pattern(argument, str(value))
        values[name] = value
    fields = {_field(contents, argument, name) for name in expression.columns}
    return Formula(expression, tuple(sorted(fields)), values)


def _field(contents: Contents, argument: str, name: str) -> str:
    try:
        return contents.check_fields([name])[0]
    except ValueError as error:
        if name.lower() in _allowed.CLOCKS - {
            "age",
            "now",
            "today",
        }:  # SQL writes the others with no brackets
            raise _expression.clock_refusal(argument, name) from None
        raise ValueError(f"{argument}: {error}") from None


def _checked_values(values: object) -> dict[str, Value]:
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
        _expression.check_text(name, value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError(f"{name} has an integer that does not fit 64 bits")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"{name} is NaN; use None for a missing value")
    return value
