"""Searches in lists that run outside DuckDB give what DuckDB gives, NULLs included."""

import random

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from static_dist import _sql
from static_dist._sql import _lists, _meaning


@pytest.mark.parametrize(
    ("kind", "arrow_type", "choices"),
    [("VARCHAR", pa.large_string(), ["", "a", "A", "é'"]), ("BIGINT", pa.int64(), [0, -1, 7, 2**62])],
)
def test_the_verdicts_are_duckdbs(kind, arrow_type, choices, monkeypatch):
    monkeypatch.setattr(_lists, "_BLOCK_ROWS", 64)
    rng = random.Random(0)
    rows = [
        rng.choices([*choices, None], k=rng.randrange(6)) if rng.random() < 0.9 else None for _ in range(200)
    ]
    lists = pa.array(rows, pa.large_list(arrow_type))
    table = pa.table(
        {"Tags": pa.chunked_array([lists[3:90], lists[:0], lists[90:]]), "search0": [False] * 197}
    )
    for wanted in ([], choices[:1], [choices[1], choices[2], choices[1]], [None, *choices[1:]]):
        for call in ("list_has_any(tags, {})", "list_has_all(tags, {})", "list_has_all({}, tags)"):
            text = "CASE {} WHEN true THEN 1 WHEN search0 THEN 2 ELSE 3 END"
            query = _meaning.query(
                _sql.parse(text.format(call.format("$wanted"))),
                table,
                "boost",
                {"wanted": wanted},
                None,
                True,
            )
            plain = f"SELECT {text.format(call.format(f'$1::{kind}[]'))} FROM items"
            with duckdb.connect() as database:
                expected = [
                    row[0] for row in database.register("items", table).execute(plain, [wanted]).fetchall()
                ]
            assert query.searches and query.run(table).tolist() == expected
            assert query.run(table[5:9]).tolist() == expected[5:9]


@pytest.mark.parametrize(
    ("condition", "expected", "is_apart"),
    [
        ("list_has_any([2, 9], sizes)", [True, False, False], True),
        ("NOT list_has_any(sizes, ['2'])", [False, True, False], True),
        ("list_has_any(sizes, [1.5, 3])", [False, True, False], False),
        ("list_has_any(sizes, [most, 9])", [True, False, False], False),
        ("list_has_all(sizes, sizes)", [True, True, False], False),
    ],
)
def test_lists_in_brackets(condition, expected, is_apart):
    table = pa.table({"sizes": pa.array([[1, 2], [3], None], pa.large_list(pa.int64())), "most": [2, 2, 2]})
    query = _meaning.query(_sql.parse(condition), table, "where")
    assert (query.run(table).tolist(), bool(query.searches)) == (expected, is_apart)


@pytest.mark.parametrize("count", [20, 40])
@pytest.mark.parametrize("form", ["{0} IN $wanted", "{0} IN ({1})", "{0} NOT IN ({1})", "{0} NOT IN [{1}]"])
def test_in_gives_each_row_its_own_verdict(form, count):
    """As a join, DuckDB would give the rows of a large table in another order."""
    numbers = np.arange(400_000) % 997
    known = numbers % 11 != 0
    table = pa.table({"number": pa.array(numbers, mask=~known)})
    table = table.append_column("text", table["number"].cast(pa.large_string()))
    expected = known & (np.isin(numbers, range(0, 7 * count, 7)) != ("NOT" in form))
    for column, wanted in (
        ("number", list(range(0, 7 * count, 7))),
        ("text", [str(7 * n) for n in range(count)]),
    ):
        tree = _sql.parse(form.format(column, ", ".join(map(repr, wanted))))
        query = _meaning.query(tree, table, "where", {"wanted": wanted})
        assert np.array_equal(query.run(table), expected) and bool(query.searches) == (count > 32)
