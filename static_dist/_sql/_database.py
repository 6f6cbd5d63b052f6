"""All that is asked of DuckDB: a connection, an expression's syntax tree, and its result for each row.

Each connection is in UTC, fetches no extension, and can read only the files that it was given. Trees are DuckDB's
own, as JSON, and what differs between its versions is read only here.
"""

import contextlib
import contextvars
import dataclasses
import datetime
import decimal
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from static_dist._base import AbandonedError, Patience, optional
from static_dist._sql._lists import ListSearch

if TYPE_CHECKING:
    import duckdb
    import pyarrow  # type: ignore[import-untyped]

Node = dict[str, Any]

TABLE = "catalog"
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,
    "preserve_insertion_order": True,  # a result's rows are matched to items by their order alone
    "disabled_optimizers": "in_clause",  # it makes IN a join, whose rows come in any order even so
}
_INTERRUPT_SECONDS = 0.05
_PARSE_SECONDS = 10.0
_NOWHERE = 2**64 - 1  # the place of a node that has none, as a value has before DuckDB 2
_BLOCK_ROWS = 2**23  # in one query, so that its result stays within DuckDB's memory limit

# The ways to read the clock, with the type that each gives. Those with none cannot be given a fixed time.
CLOCKS = {
    **dict.fromkeys(["current_date", "today"], "DATE"),
    **dict.fromkeys(
        ["now", "current_timestamp", "get_current_timestamp", "transaction_timestamp"], "TIMESTAMP"
    ),
    **dict.fromkeys(["localtimestamp", "current_localtimestamp"], "TIMESTAMP"),
    **dict.fromkeys(["age", "current_time", "localtime", "current_localtime", "get_current_time"], ""),
}
_BARE_CLOCKS = ("current_date", "current_timestamp", "localtimestamp", "current_time", "localtime")

_lock = threading.Lock()
_raise_if_stopped = contextvars.ContextVar[Callable[[], None]]("raise_if_stopped", default=lambda: None)


class TooSlowError(ValueError):
    """An expression has used up its time."""


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def connect(files: Sequence[str] = (), **settings: str | int) -> "duckdb.DuckDBPyConnection":
    """A database of its own, for the caller to close."""
    database = optional("duckdb", "tables").connect(":memory:", config=_SETTINGS | settings)
    database.execute("SET enable_progress_bar = false")
    database.execute("SET GLOBAL python_enable_replacements = false")
    database.execute("SET GLOBAL TimeZone = 'UTC'")
    database.execute("SET GLOBAL Calendar = 'gregorian'")  # or it would follow the machine's locale
    database.execute(f"SET allowed_paths = [{', '.join(map(literal, files))}]")
    database.execute("SET enable_external_access = false")
    return database


@functools.cache
def _shared() -> "duckdb.DuckDBPyConnection":
    database = connect(memory_limit="2GB", temp_directory="")
    database.execute("SET lock_configuration = true")
    return database


@contextlib.contextmanager
def connection(subject: str, seconds: float | None = None) -> Iterator["duckdb.DuckDBPyConnection"]:
    """For one thread, into the process's database, which has no files and whose settings are locked.

    Its errors, and running for over `seconds`, are ValueErrors about `subject`. Without `seconds`, it is not watched.
    """
    library = optional("duckdb", "tables")
    outer = _raise_if_stopped.get()
    outer()  # binding takes many small queries, which the time of the connection around them must cover
    with _lock:
        cursor = _shared().cursor()
    finished = threading.Event()
    timed_out = threading.Event()
    patience = Patience.current()
    deadline = time.monotonic() + (seconds or 0)

    def watch() -> None:
        while not finished.wait(_INTERRUPT_SECONDS):
            if patience.has_time_limit and time.monotonic() > deadline:
                timed_out.set()
            if timed_out.is_set() or patience.abandoned.is_set():
                cursor.interrupt()  # again and again, since an interrupt between two queries is lost

    def raise_if_stopped() -> None:
        if patience.abandoned.is_set():
            raise AbandonedError from None
        if timed_out.is_set():
            raise TooSlowError(f"{subject} ran for more than {seconds:.3g} s; use a simpler one") from None

    watchdog = threading.Thread(target=watch, daemon=True)
    if seconds is not None:
        watchdog.start()
        _raise_if_stopped.set(raise_if_stopped)
    try:
        yield cursor
    except library.Error as error:
        raise_if_stopped()
        raise ValueError(f"{subject} fails: {str(error).splitlines()[0]:.300}") from None
    finally:
        _raise_if_stopped.set(outer)
        finished.set()
        if seconds is not None:
            watchdog.join()
        cursor.close()


@dataclasses.dataclass(frozen=True)
class Query:
    """An expression that has been bound to its columns' types and its values, and so can run on any of their rows."""

    sql: str
    lists: dict[str, Any]
    subject: str  # what its errors are about
    searches: dict[str, ListSearch]  # by the name of the column that the SQL expects their verdicts in

    def run(self, table: "pyarrow.Table", seconds: float | None = None) -> np.ndarray:
        """For each row, a bool that is false for NULL, or a float64 that is 0 for it. Text must be in NFC."""
        blocks = []
        with connection(self.subject, seconds) as database:
            for start in range(0, max(1, len(table)), _BLOCK_ROWS):
                database.register(TABLE, with_verdicts(table.slice(start, _BLOCK_ROWS), self.searches))
                blocks.append(np.asarray(database.execute(self.sql, self.lists).fetchnumpy()["output"]))
        found = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return (
            np.where(is_nan, 0, found) if found.dtype != bool and (is_nan := np.isnan(found)).any() else found
        )


def with_verdicts(table: "pyarrow.Table", searches: dict[str, ListSearch]) -> "pyarrow.Table":
    for name, search in searches.items():
        _raise_if_stopped.get()()  # DuckDB's interrupts do not reach these
        table = table.append_column(name, search.verdicts(table))
    return table


def parse(text: str, subject: str = "") -> Node:
    """A tree that the caller may change. Refuses all but one expression. Errors are about `subject`."""
    return json.loads(_parsed(text, subject or f"the expression {text!r}"))


@functools.lru_cache(maxsize=1024)
def _parsed(text: str, subject: str) -> str:
    query = f"SELECT {text}\nFROM {TABLE}"
    statements = _statements(query, subject)
    selected = [statement["node"].pop("select_list", []) for statement in statements]
    if [_without_places(each["node"]) for each in statements] != [_plain_clauses()] or len(selected[0]) != 1:
        raise ValueError(f"{subject} must be one expression, with no other clause or statement")
    if alias := selected[0][0].get("alias"):
        raise ValueError(f"{subject}: unexpected name {alias!r:.60}; is an operator missing before it?")
    for node in walk(selected[0][0]):
        if function_name(node) == "contains":
            node["is_in"] = _is_written_as_in(node, query)
    return json.dumps(_without_places(selected[0][0]))


def _statements(query: str, subject: str) -> list[Node]:
    with connection(subject, _PARSE_SECONDS) as database:
        [(serialized,)] = database.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    tree = json.loads(serialized)
    if tree["error"]:
        raise ValueError(f"{subject} is not one SQL expression: {tree['error_message']:.200}")
    return tree["statements"]


@functools.cache
def _plain_clauses() -> Node:
    [statement] = _statements(f"SELECT 1 FROM {TABLE}", "an expression")
    del statement["node"]["select_list"]
    return _without_places(statement["node"])


def _without_places(tree: Node) -> Node:
    def kept(node: Node) -> Node:
        return {key: value for key, value in node.items() if not key.startswith("query_location")}

    return json.loads(json.dumps(tree), object_hook=kept)


def _is_written_as_in(node: Node, query: str) -> bool:
    """The parser turns `a IN b` into contains(b, a). Only the nodes' places in the text tell the two apart."""
    places = [min(each.get("query_location", _NOWHERE) for each in walk(one)) for one in operands(node)]
    if len(places) != 2 or node["schema"] or places[0] < places[1] < _NOWHERE:
        return False
    start = query.encode()[node.get("query_location", _NOWHERE) :]
    return start.partition(b"(")[0].strip(b'" \n').lower() != b"contains"


def to_sql(node: Node, subject: str = "the expression") -> str:
    statement = {"node": _plain_clauses() | {"select_list": [node]}, "named_param_map": []}
    # DuckDB passes over the keys that we have added to nodes.
    tree = json.dumps({"error": False, "statements": [statement]}, default=lambda _: None)
    with connection(subject) as database:
        [(query,)] = database.execute("SELECT json_deserialize_sql(?)", [tree]).fetchall()
    return query.removeprefix("SELECT ").rpartition(" FROM ")[0]


def filled(template: str, *nodes: Node) -> Node:
    """The tree of `template`, with `nodes` in the places of $1, $2 and so on."""
    tree = parse(template)
    for place in [node for node in walk(tree) if node.get("identifier", "").isdigit()]:
        replace(place, nodes[int(place["identifier"]) - 1])
    return tree


def replace(node: Node, new: Node) -> None:
    """Changes `node` where it stands. `new` must not hold that very object."""
    alias = node.get("alias", "")
    node.clear()
    node.update(new, alias=alias)


def operands(node: Node) -> list[Node]:
    """The nearest expressions and sort keys below a node, whatever holds them, so that none can be overlooked."""
    return [node["child"]] if node.get("type") == "OPERATOR_CAST" else list(_nearest(node))


def _nearest(value: object) -> Iterator[Node]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    for child in children:
        if isinstance(child, dict) and ("class" in child or "null_order" in child):
            yield child
        elif isinstance(child, dict | list):
            yield from _nearest(child)


def walk(node: Node) -> Iterator[Node]:
    """Each node, before those below it."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += operands(node)


def function_name(node: Node) -> str:
    return node.get("function_name", "").lower()


def cast_target(node: Node) -> tuple[str, list[Node]]:
    """The name of the type, in capitals, and what stands in brackets after it."""
    target = node.get("type_expr") or node["cast_type"]  # the second is from before DuckDB 2
    target = (target.get("type_info") or {}).get("expr") or target
    return (target.get("type_name") or target["id"]).upper(), operands(target)


def constant(node: Node) -> str | int | decimal.Decimal | float | None:
    """The value of a text or a number. One with a point is a Decimal, unless it has an exponent."""
    if node.get("class") != "CONSTANT":
        return None
    if "literal" in node:  # since DuckDB 2
        kind, text = node["literal"]["kind"], node["literal"]["text"]
        if kind == "NUMERIC":
            return float(text) if "e" in text.lower() else decimal.Decimal(text)
        return int(text) if kind == "INTEGER" else text if kind == "STRING" else None
    kind, value = node["value"]["type"], node["value"].get("value")
    if isinstance(value, dict):
        value = (value["upper"] << 64) + value["lower"]
    if kind["id"] == "DECIMAL":
        return decimal.Decimal(f"{value}e-{kind['type_info']['scale']}")
    return value if kind["id"] in ("VARCHAR", "INTEGER", "BIGINT", "HUGEINT", "DOUBLE") else None


def column_names(expression: str) -> frozenset[str]:
    """The names in an expression that may be columns, in small letters."""
    names = (name for node in walk(parse(expression)) for name in node.get("column_names", ()))
    return frozenset(name.casefold() for name in names)


def lambda_variables(tree: Node) -> set[str]:
    """The names that are not columns, in small letters."""
    heads = (node["lhs"] for node in walk(tree) if node.get("class") == "LAMBDA")
    return {name.casefold() for head in heads for node in walk(head) for name in node.get("column_names", ())}


def plain_name(column: str) -> str:
    """For people to read: in quotes only if it needs them."""
    return to_sql(parse(quoted(column)))


def compares_rows(expression: str) -> bool:
    """Whether one row's result depends on others: through a window, or a subquery on a table."""
    nodes = walk(parse(expression)) if expression else ()
    return any(node.get("class") == "WINDOW" or _reads_table(node.get("subquery")) for node in nodes)


def _reads_table(value: object) -> bool:
    if isinstance(value, dict) and value.get("type") in ("BASE_TABLE", "TABLE_FUNCTION"):
        return function_name(value.get("function", {})) not in ("unnest", "range", "generate_series")
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(map(_reads_table, children))


def makes_rows(node: Node) -> bool:
    """Whether an expression would turn one row into several."""
    if function_name(node) in ("unnest", "unlist", "regexp_split_to_table", "generate_subscripts"):
        return True
    return node.get("class") != "SUBQUERY" and any(map(makes_rows, operands(node)))


def clock_name(node: Node, columns: Collection[str]) -> str:
    """Its key in `CLOCKS`, if the node reads the clock. One of `columns`, in small letters, hides a clock's name."""
    if len(names := node.get("column_names", ())) == 1:
        name = names[0].casefold()
        return name if name in _BARE_CLOCKS and name not in columns else ""
    name = function_name(node)
    return name if name in CLOCKS and len(operands(node)) == (name == "age") else ""


def set_clock(tree: Node, minute: int, columns: Collection[str]) -> Node:
    """Puts a constant, in UTC, wherever the tree reads the clock. `minute` is from `clock_minute`."""
    now = datetime.datetime(1970, 1, 1) + datetime.timedelta(minutes=minute)
    for node in list(walk(tree)):
        if kind := CLOCKS.get(clock_name(node, columns)):
            replace(node, parse(f"CAST('{now.date() if kind == 'DATE' else now}' AS {kind})"))
    return tree


@functools.lru_cache(maxsize=1024)
def clocks_in(expression: str) -> frozenset[str]:
    """The keys of `CLOCKS` that an expression uses."""
    return frozenset(filter(None, (clock_name(node, ()) for node in walk(parse(expression)))))


def whole_columns(expression: str) -> list[str]:
    """The columns that an expression reads, as it first spells them. For a part of a struct, that is the struct."""
    tree = parse(expression)
    hidden = lambda_variables(tree)
    names = [
        node["column_names"][0] for node in walk(tree) if "column_names" in node and not clock_name(node, ())
    ]
    return sorted({name.casefold(): name for name in names if name.casefold() not in hidden}.values())
