"""A request's expression, joined with an index's fields and the request's values."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from static_dist import _sql
from static_dist._index._contents import Contents

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

BASE_SECONDS = 5.0
SECONDS_AN_ITEM = 1e-6


@dataclasses.dataclass(frozen=True)
class Formula:
    expression: _sql.Expression
    fields: tuple[str, ...]  # as the index spells them
    values: dict[str, _sql.Value]

    @property
    def key(self) -> str:
        """`repr` tells 1, 1.0, True and "1" apart, which `==` does not."""
        return repr((self.expression.text, self.values))

    def conditions(self, table: "pyarrow.Table") -> np.ndarray:
        """bool [rows]: where it is true. NULL is not."""
        return _sql.conditions(self.expression.text, table, "where", self.values, _seconds_for(table))

    def numbers(self, table: "pyarrow.Table") -> np.ndarray:
        """float64 [rows], with 0 for NULL."""
        return _sql.numbers(self.expression.text, table, "boost", self.values, _seconds_for(table))


def _seconds_for(table: "pyarrow.Table") -> float:
    return BASE_SECONDS + SECONDS_AN_ITEM * len(table)


def make_formulas(
    contents: Contents, where: object, boost: object, values: object
) -> tuple[Formula | None, Formula | None]:
    """Checks a request's two expressions, and the values that they share. It reads no item."""
    given = {} if values is None else _sql.checked_values(values)
    condition = None if where is None else _formula(contents, _sql.checked("where", where), given)
    number = None if boost is None else _formula(contents, _sql.checked("boost", boost), given)
    for name in given:
        if not any(formula and name in formula.values for formula in (condition, number)):
            raise ValueError(f"values has {name!r:.60}, but neither where nor boost uses ${name:.60}")
    return condition, number


def _formula(contents: Contents, expression: _sql.Expression, given: dict[str, _sql.Value]) -> Formula:
    values = expression.values_in(given)
    fields = {_field(contents, expression.argument, name) for name in expression.columns}
    return Formula(expression, tuple(sorted(fields)), values)


def _field(contents: Contents, argument: str, name: str) -> str:
    try:
        return contents.check_fields([name])[0]
    except ValueError as error:
        _sql.refuse_clock(argument, name)
        raise ValueError(f"{argument}: {error}") from None
