"""Columns become fields with the values that the file's writer meant, or the value that cannot is named."""

import csv
import datetime
import decimal
import io
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

import static_dist as sd
from tests.catalog.helpers import short
from tests.support import fields_of

RECORDS = [
    {
        "price": 19.99,
        "stock": 3,
        "new": True,
        "brand": "Acme, é",
        "added": "2026-04-01",
        "tags": ["a b", "é"],
    },
    {"price": None, "stock": None, "new": None, "brand": None, "added": None, "tags": None},
    {"price": 5.0, "stock": 0, "new": False, "brand": "7", "added": "2025-12-30", "tags": []},
]
TYPES = {
    "price": "DOUBLE",
    "stock": "BIGINT",
    "new": "BOOLEAN",
    "brand": "VARCHAR",
    "added": "DATE",
    "tags": "VARCHAR[]",
}
ROWS = [{"item": f"i{n}", "sid": f"{3 - n} 1 2"} | record for n, record in enumerate(RECORDS)]


def as_csv(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file)
    return file.getvalue()


def values_of(index, item_ids):
    return fields_of(index, item_ids, list(index.fields))


FILES = {
    "a.csv": as_csv(ROWS),
    "a.tsv": as_csv(
        [row | {"tags": None if row["tags"] is None else json.dumps(row["tags"])} for row in ROWS],
        delimiter="\t",
    ),
    "a.jsonl": "\n".join(map(json.dumps, ROWS)),
    "a.json": json.dumps(
        {row["item"]: {"sid": row["sid"]} | record for row, record in zip(ROWS, RECORDS, strict=True)}
    ),
    "a.parquet": as_parquet(pa.Table.from_pylist(ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_table_gives_the_same_fields(write, name):
    index = sd.build_index(sd.read_catalog(write(name, FILES[name]), fields=list(TYPES)))
    assert index.fields == TYPES
    assert values_of(index, ["i0", "i1", "i2"]) == RECORDS


def column_file(write, cells, name="a.csv"):
    rows = [{"item": f"i{n}", "sid": "1 2", "x": cell} for n, cell in enumerate(cells)]
    if name.endswith("parquet"):
        return write(
            name, as_parquet({"item": [row["item"] for row in rows], "sid": ["1 2"] * len(rows), "x": cells})
        )
    return write(name, as_csv(rows) if name.endswith("csv") else "\n".join(map(json.dumps, rows)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "cells", "kind", "expected"),
    [
        ("a.csv", [" 5 ", " ", "NaN"], "DOUBLE", [5, None, None]),
        ("a.csv", ["007", "12"], "VARCHAR", ["007", "12"]),
        ("a.csv", ["S", "M", "40"], "VARCHAR", ["S", "M", "40"]),
        ("a.csv", ["[[1, 2], []]", "[[3]]"], "BIGINT[][]", [[[1, 2], []], [[3]]]),
        (
            "a.csv",
            ["2026-04-01T12:00:00+02:00", "2026-04-01 12:00"],
            "TIMESTAMP WITH TIME ZONE",
            ["2026-04-01T10:00:00Z", "2026-04-01T12:00:00Z"],
        ),
        ("a.jsonl", [1, "2.5", None], "DOUBLE", [1, 2.5, None]),
        ("a.parquet", [decimal.Decimal("19.99"), None], "DOUBLE", [19.99, None]),
        slow("a.csv", ["3.0", "4.0"], "DOUBLE", [3, 4]),
        slow("a.csv", ["TRUE", "false"], "BOOLEAN", [True, False]),
        slow("a.csv", ["3_1", "12"], "VARCHAR", ["3_1", "12"]),
        slow("a.csv", ["none", "-"], "VARCHAR", ["none", "-"]),
        slow("a.csv", [str(2**64 - 1), "1"], "UBIGINT", [2**64 - 1, 1]),
        slow("a.csv", [str(2**64), "1"], "VARCHAR", [str(2**64), "1"]),
        slow("a.csv", ["", ""], "VARCHAR", [None, None]),
        slow("a.csv", ["[New] comb", "[a]"], "VARCHAR", ["[New] comb", "[a]"]),
        slow("a.csv", ["""["men's", 'a, b']""", "['1']"], "VARCHAR[]", [["men's", "a, b"], ["1"]]),
        slow("a.csv", ["['1']", "[]"], "VARCHAR[]", [["1"], []]),
        slow("a.csv", ["[1.5, 2]", "[]"], "DOUBLE[]", [[1.5, 2], []]),
        slow(
            "a.csv",
            ["2026/4/1", "2026-04-01 12:00:01"],
            "TIMESTAMP",
            ["2026-04-01T00:00:00", "2026-04-01T12:00:01"],
        ),
        slow("a.jsonl", ["12", "5.5"], "DOUBLE", [12, 5.5]),
        slow("a.parquet", ["12", "5.5"], "DOUBLE", [12, 5.5]),
        slow("a.jsonl", ["12", " a "], "VARCHAR", ["12", " a "]),
        slow("a.jsonl", [None, None], "VARCHAR", [None, None]),
        slow("a.jsonl", [[], None], "VARCHAR[]", [[], None]),
        slow("a.jsonl", [[1, "a"], []], "VARCHAR[]", [["1", "a"], []]),
        slow("a.jsonl", [["2026-04-01"], []], "DATE[]", [["2026-04-01"], []]),
        slow(
            "a.jsonl",
            ["2026-04-01T12:00:00Z", None],
            "TIMESTAMP WITH TIME ZONE",
            ["2026-04-01T12:00:00Z", None],
        ),
        slow("a.parquet", pa.array([None, None], pa.float32()), "FLOAT", [None, None]),
        slow(
            "a.parquet",
            pa.array([1500, None], pa.timestamp("ns")),
            "TIMESTAMP",
            ["1970-01-01T00:00:00.000001", None],
        ),
        slow(
            "a.parquet",
            [datetime.datetime.fromisoformat("2026-04-01T12:00+02:00")],
            "TIMESTAMP WITH TIME ZONE",
            ["2026-04-01T10:00:00Z"],
        ),
    ],
)
def test_a_column_gets_the_type_of_its_values(write, name, cells, kind, expected):
    index = sd.build_index(sd.read_catalog(column_file(write, cells, name), fields="x", id_columns="sid"))
    assert index.fields == {"x": kind}
    assert values_of(index, [f"i{n}" for n in range(len(cells))]) == [{"x": value} for value in expected]


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("a.csv", ["5", "n/a"], "line 3: 'n/a' in the column x is not a number.*TRY_CAST"),
        (
            "a.csv",
            ["30/12/2025", "02/11/2026"],
            "line 2: '30/12/2025' in the column x is not a date.*strptime",
        ),
        slow("a.csv", ["5", "#DIV/0!", "7"], "line 3: '#DIV/0!' in the column x is not a number.*VARCHAR"),
        slow("a.csv", ["9,5", "3"], "line 2: '9,5' in the column x is not a number"),
        slow("a.csv", ["1.500", "3"], "line 2: '1.500' in the column x may have a point between thousands"),
        slow("a.csv", ["2026-04-01", "2026-04-02", "2026-02-30"], "line 4: '2026-02-30'"),
        slow("a.csv", ["['a']", "['a' 'b']"], "line 3: .* write lists as JSON"),
        slow("a.csv", ["['a', None]"], "line 2: .* write lists as JSON"),
        slow("a.parquet", ["30/12/2025"], "row 0: '30/12/2025' in the column x is not a date"),
        slow("a.jsonl", [{"a": 1}, None], "the column x is STRUCT"),
    ],
)
def test_a_value_that_would_be_misread_is_named(write, name, cells, message):
    with pytest.raises(ValueError, match=message):
        sd.read_catalog(column_file(write, cells, name), fields=["x"], id_columns="sid")


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", "a <a_1><b_2>\nb <a_2><b_2>\n"), ("a.json", '{"a": [1, 2]}')], ids=short
)
def test_a_file_without_columns_is_refused(write, name, content):
    with pytest.raises(ValueError, match=r"has no columns, so it cannot give fields \(price\)"):
        sd.read_catalog(write(name, content), fields=["price"])


def test_a_field_is_not_taken_for_the_item_id(write):
    assert sd.read_catalog(
        write("a.csv", "sid,brand\n1 2,Acme\n2 2,Bolt\n"), fields=["brand"]
    ).numbered_by_row


def test_files_agree_on_one_type(write):
    files = [
        write(f"{n}.csv", f"item,sid,x\ni{n},1 2,{cell}\n") for n, cell in enumerate(["", "1", "2.5", "a"])
    ]
    index = sd.build_index(sd.read_catalog(files[:3], fields=["x"]))
    assert (index.fields, values_of(index, ["i0", "i1", "i2"])) == (
        {"x": "DOUBLE"},
        [{"x": None}, {"x": 1}, {"x": 2.5}],
    )
    with pytest.raises(
        ValueError, match=r"3\.csv, line 2: the field x is VARCHAR, but in earlier files it is BIGINT"
    ):
        sd.read_catalog(files[1::2], fields=["x"])


def test_added_files_are_read_as_the_catalog_was(write):
    header = "item,sid,tags,day,Maker,stock\n"
    fields = {
        "tags": "string_split(tags, '|')",
        "day": "strptime(day, '%d/%m/%Y')::DATE",
        "brand": "maker",
        "stock": "stock",
    }
    index = sd.build_index(
        sd.read_catalog(write("a.csv", f"{header}a,1 2,x|y,02/11/2026,Acme,1\n"), fields=fields), 8
    )
    more = sd.read_catalog(write("b.csv", f"{header}b,2 2,12,01/02/2027,1.50,2.0\n"))
    assert values_of(index.update(add=more), ["a", "b"]) == [
        {"tags": ["x", "y"], "day": "2026-11-02", "brand": "Acme", "stock": 1},
        {"tags": ["12"], "day": "2027-02-01", "brand": "1.50", "stock": 2},
    ]
    with pytest.raises(ValueError, match=r"line 2: '2\.5' in the column stock does not fit the field stock"):
        sd.read_catalog(write("c.csv", f"{header}c,2 2,z,01/02/2027,A,2.5\n"), like=index)
    lacking = write("d.csv", "item,sid,tags,day,maker\nd,2 2,z,01/02/2027,A\n")
    with pytest.raises(ValueError, match=r"no column for the field 'stock'.*--field=stock=NULL"):
        sd.read_catalog(lacking, like=index)
    added = index.update(add=sd.read_catalog(lacking, like=index, fields={"stock": "NULL"}))
    assert fields_of(added, ["d"], ["brand", "stock"]) == [{"brand": "A", "stock": None}]


@pytest.mark.slow
def test_expressions_follow_the_rows(write):
    path = write("a.csv", "item,sid,sales\na,1 2,5\nb,2 2,9\n,,\nc,3 2,7\n")
    catalog = sd.read_catalog(path, where="sales > 5", fields={"place": "rank() OVER (ORDER BY sales DESC)"})
    assert values_of(sd.build_index(catalog), ["b", "c"]) == [{"place": 1}, {"place": 2}]
    sizes = sd.read_catalog(
        column_file(write, ["1.50", "2"]), fields={"x": "CAST(x AS VARCHAR)", "y": "x * 2"}
    )
    assert values_of(sd.build_index(sizes), ["i0"]) == [{"x": "1.50", "y": 3}]
    for expression, message in [
        ("sale + 1", "sale"),
        ("unnest([1, 2])", "one value for each row"),
        ("{'a': 1}", "holds struct"),
        (f"(SELECT content FROM read_text('{write('other.txt', 'x')}'))", "Permission"),
    ]:
        with pytest.raises(ValueError, match=message):
            sd.read_catalog(path, fields={"x": expression})
