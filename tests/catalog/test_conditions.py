"""Conditions compare dates as dates and numbers as numbers, or name the value that is neither."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import static_dist as sd
from static_dist._catalog.formats import _readers
from tests.catalog.helpers import rows, short


@pytest.fixture
def kept(tmp_path):
    """The items that a condition keeps, of those with these values of x. DuckDB takes their IDs for dates."""

    def kept(suffix, values, where):
        path = tmp_path / f"a.{suffix}"
        records = [{"item": "abcd"[n], "sid": f"12 7 20{n}", "x": value} for n, value in enumerate(values)]
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        elif suffix == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            path.write_text("item;sid;x\n" + "".join("{item};{sid};{x}\n".format(**one) for one in records))
        return "".join(item for item, _ in rows(path, where=where))

    return kept


@pytest.mark.parametrize(
    ("suffix", "values", "where", "wanted"),
    [
        ("csv", ["2025-12-30", "2026-11-02"], "x >= '2026-04-01'", "b"),
        ("csv", ["2025-12-30", "2026-11-02"], "year(x) = 2026 AND x > DATE '2026-04-01'", "b"),
        ("csv", ["2026/1/2", "2026/11/2", " "], "x >= '2026-04-01'", "b"),
        ("csv", ["30/12/2025", "02/11/2026"], "strptime(x, '%d/%m/%Y') >= '2026-04-01'", "b"),
        ("csv", ["30/12/2025", "02/11/2026"], "x = '02/11/2026'", "b"),
        ("csv", ["n/a", "2026-11-02"], "TRY_CAST(x AS DATE) >= '2026-04-01'", "b"),
        ("parquet", ["2026-9-1", "2026-10-1"], "rank() OVER (ORDER BY x DESC) = 1", "b"),
        ("parquet", ["2026-04-01T09:00", "2026-04-01T11:00"], "x > '2026-04-01 10:00'", "b"),
        ("parquet", ["2025-12-30", "2026-11-02"], "x LIKE '2026%' AND x > '2026-04-01'", "b"),
        ("csv", ["NaN", "20", "", "5"], "x > 15", "b"),
        ("csv", ["NaN", "20", "5"], "NOT x < 15", "b"),
        ("csv", ["NaN", "20"], "isnan(x)", "a"),
        ("jsonl", [float("nan"), 20.0], "x > 15", "b"),
        ("parquet", [float("nan"), 20.0], "x > 15", "b"),
        ("csv", ["9", "20", " "], "x > '15'", "b"),
        ("csv", ["3.000", "1.500"], "x > 2", "a"),
        ("csv", ["3", "1.500"], "CAST(x AS DOUBLE) > 2", "a"),
        ("jsonl", ["9", "20"], "x > 15", "b"),
        ("csv", ["n/a", "5"], "TRY_CAST(x AS DOUBLE) < 15", "b"),
        ("csv", ["7806397051", "B004756YJA"], "x > 'A'", "b"),
        ("csv", ["02134", "2134"], "x = 2134 AND x LIKE '0%'", "a"),
    ],
    ids=short,
)
def test_values_are_compared_as_they_are_meant(kept, suffix, values, where, wanted):
    assert kept(suffix, values, where) == wanted


@pytest.mark.parametrize(
    ("suffix", "values", "where", "message"),
    [
        (
            "csv",
            ["30/12/2025", "02/11/2026"],
            "x >= '2026-04-01'",
            "line 2: '30/12/2025' in the column x is not a date",
        ),
        ("csv", ["30/12/2025", "02/11/2026"], "x >= '01/04/2026'", "line 2: .* not a date"),
        ("csv", ["30-12-25", "02-11-26"], "CAST(x AS DATE) >= '2026-04-01'", "line 2: .* not a date"),
        ("csv", ["2025-12-30", "02.11.2026"], "x = '2026-11-02'", "line 3: .* not a date"),
        ("csv", ["2025-12-30", "soon"], "x BETWEEN '2026-04-01' AND '2999-01-01'", "line 3: 'soon'"),
        ("jsonl", ["Dec 30, 2025", "Nov 2, 2026"], "x > now()", "line 1: .* not a date"),
        ("parquet", ["12/30/2025", "11/02/2026"], "rank() OVER (ORDER BY x) = 1", "row 0: .* not a date"),
        ("csv", ["n/a", "5"], "x < 15", "line 2: 'n/a' in the column x is not a number"),
        ("csv", ["5", "free"], "x * 2 < 15", "line 3: 'free' .* not a number"),
        ("csv", ["12", "9,5"], "x < '15'", "line 3: '9,5' .* not a number"),
        ("csv", ["$12", "$9"], "rank() OVER (ORDER BY x) = 1", r"line 2: '\$12' .* not a number"),
        ("csv", ["3", "1.500"], "x > 2", "line 3: '1.500' .* between thousands"),
        ("csv", ["46021", "46328"], "x > '2026-04-01'", "compares x with a date, but that holds numbers"),
        ("jsonl", [5, "n/a"], "x < 15", "line 2: 'n/a' .* not a number"),
    ],
    ids=short,
)
def test_a_value_that_cannot_be_compared_is_named(kept, suffix, values, where, message):
    with pytest.raises(ValueError, match=message):
        kept(suffix, values, where)


def test_a_subset_is_checked_as_where_is(write):
    with pytest.raises(ValueError, match="line 2: '30/12/2025' in the column Added on"):
        sd.read_catalog(
            write("a.csv", "sid,Added on\n1 2,30/12/2025\n"), subsets={"new": "\"added on\" > '2026-04-01'"}
        )


def test_a_window_spans_all_chunks_of_an_array(tmp_path, monkeypatch):
    monkeypatch.setattr(_readers, "_NPY_CHUNK_TOKENS", 4)
    np.save(tmp_path / "a.npy", np.array([[5, 0], [1, 0], [9, 0], [2, 0], [7, 0]]))
    assert rows(tmp_path / "a.npy", where="rank() OVER (ORDER BY id[1] DESC) <= 2") == [
        (2, [9, 0]),
        (4, [7, 0]),
    ]
