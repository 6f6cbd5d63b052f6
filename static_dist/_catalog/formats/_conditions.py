"""The caller's conditions and expressions over a file's columns.

A column has the type that it has, or would have, as a field, so a condition means here what it means in a request.
Where no request could ask the same, a function that works on text gets the cell as it is written.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence

from static_dist import _sql
from static_dist._catalog.formats import _typing
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._table import Table
from static_dist._catalog.rows._fields import NO_VALUES, TEXT, Field, settled_type, stands_for_column
from static_dist._sql import Node, function_name, operands, quoted

_WRITTEN = "__written "  # before the name of a column, for its cells as they are written
_EXTREMES = re.compile(r"(arg_)?(min|max)|least|greatest|median|quantile.*")
_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN")


@dataclasses.dataclass(frozen=True)
class _Typed:
    sql: str
    type: str
    refusal: str = ""  # why it is text, if it seems to hold something else


def columns_used(table: Table, conditions: Sequence[str]) -> set[str]:
    names = {name for condition in conditions for name in _sql.column_names(condition)}
    return {column for column in table.types if column.casefold() in names}


class Scope:
    """Binds expressions to one table. They run over a view that has `columns`, which grows as they need it.

    Without `whole_file`, the table is some rows of a file, and nothing is remembered of it.
    """

    def __init__(self, table: Table, options: ReadOptions, whole_file: bool):
        self._table = table
        self._whole_file = whole_file
        self._minute = options.minute
        self._is_sample = not whole_file or bool(options.stored.columns)  # other rows may have other types
        self._fields = {field.name.casefold(): field for field in (*options.stored_fields, *options.fields)}
        self._types: dict[str, str] = {}
        self._typed = functools.cache(self._find_type)
        self.columns = {name: quoted(name) for name in table.types}

    def bind(self, text: str, is_condition: bool) -> str:
        subject = f"the rule {text!r}"
        tree = self._prepared(text, is_condition)
        if _sql.makes_rows(tree):
            raise ValueError(f"the expression {text!r} must give one value for each row")
        return _sql.bind(tree, self._types, f"{self._table.path}: {subject}")[0]

    def _prepared(self, text: str, is_condition: bool) -> Node:
        tree = _sql.set_clock(_sql.parse(text), self._minute, list(map(str.casefold, self._table.types)))
        variables = _sql.lambda_variables(tree)
        for parent in reversed([{"whole": tree}, *_sql.walk(tree)]):
            references = [
                (node, name)
                for node in operands(parent)
                if (name := self._name_of(node)) and name.casefold() not in variables
            ]
            if is_condition:
                references = self._without_fields(parent, references)
            self._read_columns(parent, references, is_condition)
        return tree

    def _name_of(self, node: Node) -> str | None:
        names = node.get("column_names", ())
        struct = next(filter(None, map(self._table.find, names[:-1])), None)
        if struct:
            self._typed(struct)
        return names[-1] if names and not struct else None

    def _without_fields(self, parent: Node, references: list[tuple[Node, str]]) -> list[tuple[Node, str]]:
        """Puts in the expression of each field that stands for a column, if it fits there. Returns the others."""
        others = []
        before = []
        for node, name in references:
            field = self._fields.get(name.casefold(), Field(name))
            in_this_file = field.type and not self._table.find(name)  # as with --field=price=NULL
            if field.expression and (in_this_file or stands_for_column(field)):
                before.append((node, dict(node)))
                _sql.replace(node, self._prepared(field.expression, is_condition=False))
            else:
                others.append((node, name))
        if before and parent.get("class") in ("FUNCTION", "OPERATOR") and not self._type_with(parent, others):
            for node, reference in before:
                _sql.replace(node, reference)
            return references
        return others

    def _type_with(self, parent: Node, references: list[tuple[Node, str]]) -> str:
        for _, name in references:
            if column := self._table.find(name):
                self._typed(column)
        return _sql.result_type(parent, self._types)

    def _read_columns(self, parent: Node, references: list[tuple[Node, str]], is_condition: bool) -> None:
        columns = [(node, column) for node, name in references if (column := self._table.find(name))]
        kinds = [self._typed(column).type for _, column in columns]
        loose = [(node, column) for node, column in columns if not (is_condition and self._stored(column))]
        if loose and set(kinds) != {TEXT} and self._may_want_text(parent, kinds):
            for node, column in loose:
                node["column_names"][-1] = self._written(column)
            if _sql.result_type(parent, self._types):
                return
            for node, column in loose:
                node["column_names"][-1] = column
        for (node, column), kind in zip(columns, kinds, strict=True):
            if kind == NO_VALUES:
                _sql.replace(node, _sql.parse("NULL"))
            elif kind == TEXT and not self._stored(column):
                self._check_text(parent, node, column)

    def _may_want_text(self, parent: Node, kinds: list[str]) -> bool:
        """`string_split(tags, '|')` does, in a file whose only tag is 12; and so does `size IN ('S', '10')`."""
        if parent.get("type") in _EQUALITIES or parent.get("is_in"):
            texts = [text for node in _sql.walk(parent) if isinstance(text := _sql.constant(node), str)]
            is_text = self._is_sample or None in map(_sql.as_number, texts)
            if all(map(_sql.is_number, kinds)):
                return bool(texts) and is_text and not any(map(_is_date, texts))
        if parent.get("class") not in ("FUNCTION", "CAST") or parent.get("is_in"):
            return False
        kind = _sql.result_type(parent, self._types)
        return not kind or kind.startswith(TEXT)

    def _check_text(self, parent: Node, node: Node, column: str) -> None:
        """Refuses the first value that is not the number or the date that `parent` needs."""
        function = function_name(parent)
        compares = str(parent.get("type")).startswith("COMPARE_")
        constants = [_sql.constant(other) for other in operands(parent) if compares and other is not node]
        is_ordered = _sql.is_ordering(parent)
        needs_value = (
            is_ordered
            or "null_order" in parent
            or _EXTREMES.fullmatch(function)
            or any(not isinstance(value, str) or _is_date(value) for value in constants)
            or (parent.get("try_cast") is False and _sql.is_time(_sql.cast_target(parent)[0]))
        )
        refusal = self._typed(column).refusal
        if refusal and (needs_value or (function and not _sql.result_type(parent, self._types))):
            raise ValueError(refusal)
        if is_ordered and any(map(_is_date, constants)):
            _typing.refuse_as_dates(self._table.holder(column), column)
        elif function in _sql.ARITHMETIC or (is_ordered and any(map(_is_number, constants))):
            _typing.refuse_as_numbers(self._table.holder(column), column)
            _sql.replace(node, _sql.parse(f"CAST({quoted(column)} AS DOUBLE)"))

    def _stored(self, column: str) -> Field | None:
        """The field that holds the column as it is."""
        field = self._fields.get(column.casefold())
        return field if field and not field.expression else None

    def _written(self, column: str) -> str:
        declared = self._table.declared[column]
        if declared != TEXT and not _sql.is_number(declared):
            return column
        text = (
            _typing.cell(column)
            if self._table.holder(column).dialect
            else f"CAST({quoted(column)} AS VARCHAR)"
        )
        self.columns[_WRITTEN + column] = f"nfc_normalize({text})"
        self._types[_WRITTEN + column] = TEXT
        return _WRITTEN + column

    def _find_type(self, column: str) -> _Typed:
        table = self._table
        field = self._stored(column) or Field(column)
        declared = table.declared[column]
        try:
            sql, kind = _typing.select_column(table, field, column, self._whole_file)
            typed = (
                _Typed(sql, kind)
                if declared in (TEXT, "JSON[]") or kind == NO_VALUES
                else _Typed(sql, declared)
            )
        except _typing.UnreadableError as error:
            if self._stored(column):
                raise
            typed = _Typed(_typing.cell(column), TEXT, str(error))
        kind = typed.type if typed.type == NO_VALUES else settled_type(typed.type)
        sql, kind = _comparable(typed.sql, kind)
        guessed = table.types[column] if table.types[column] in ("BOOLEAN", "TIME") else kind  # yes, no, 9:30
        wanted = field.type or (kind if kind != TEXT or self._stored(column) else guessed)
        self.columns[column] = sql if wanted == kind else f"TRY_CAST({sql} AS {wanted})"
        self._types[column] = "" if wanted == NO_VALUES else wanted
        return dataclasses.replace(typed, type=wanted)


def _comparable(sql: str, kind: str) -> tuple[str, str]:
    """SQL for values as a field would hold them, and their type."""
    if listed := re.fullmatch(r"(.*)\[\d*\]", kind):
        entry = f"entry{kind.count('[')}"
        each, kind = _comparable(entry, listed[1])
        return f"list_transform({sql}, lambda {entry}: {each})", f"{kind}[]"
    if kind in ("FLOAT", "DOUBLE"):
        return f"CASE WHEN NOT isnan({sql}) THEN {sql} END", kind
    if kind == TEXT:
        return f"nfc_normalize({sql})", kind
    if re.fullmatch(r"DECIMAL\(\d+,[1-9]\d*\)", kind):  # the direct cast does not round correctly
        return f"CAST(CAST({sql} AS VARCHAR) AS DOUBLE)", "DOUBLE"
    kind = "BIGINT" if re.fullmatch(r"U?(TINYINT|SMALLINT|INTEGER)", kind) else kind
    kind = "TIMESTAMP" if kind.startswith("TIMESTAMP_") else kind
    return sql if kind == NO_VALUES else f"CAST({sql} AS {kind})", kind


def _is_date(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_sql.YEAR_FIRST, value) is not None


def _is_number(value: object) -> bool:
    return value is not None and not isinstance(value, str)
