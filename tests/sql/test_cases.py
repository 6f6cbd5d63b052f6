"""Small cases that a reader can check by eye. Items are named a, b, c and so on."""

import csv
import datetime
import json
import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import static_dist as sd
from static_dist._catalog import read_changes
from static_dist._catalog.rows import _fields
from static_dist._index import conditions_for_files
from tests.sql.conditions import passing
from tests.support import fields_of

slow = pytest.mark.slow


def index_with(**fields):
    count = len(next(iter(fields.values())))
    return sd.build_index([[n] for n in range(count)], 8, item_ids=list("abcd"[:count]), fields=fields)


def items(index, where, **values):
    return "".join(passing(index, where=where, values=values))


def save(path, cells, names="abcd"):
    rows = [{"item": name, "sid": "1 2", "x": cell} for name, cell in zip(names, cells, strict=False)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    return path


def kept(path, where, **options):
    catalog = sd.read_catalog(path, where=where, **options)
    return "".join(item for chunk in catalog for item in chunk.item_ids.tolist())


@pytest.fixture(scope="module")
def shop():
    return index_with(
        price=np.array([19.99, 5, np.nan], np.float32),
        stock=[1, 0, 2],
        views=[2, 0, 0],
        brand=["Nike", "Nike Kids", "Caf\xe9"],
        code=["5.00", "100.00", None],
        typed=["2026-03-01T23:00-05:00", "2026-03-01", None],
        day=[datetime.date(2026, 3, 1), datetime.date(2026, 3, 2), None],
        ts=[datetime.datetime(2026, 3, 1, 12), datetime.datetime(2026, 3, 1, 10), None],
    )


@pytest.mark.parametrize(
    ("where", "values", "wanted"),
    [
        ("price >= $p", {"p": 19.99}, "a"),
        ("coalesce(price, $p) IN (1.999e1, 0)", {"p": 19.99}, "ac"),
        ("-price <= -$p AND price < 1e300", {"p": np.float32(19.99)}, "a"),
        ("stock * $p = 2.2", {"p": 1.1}, "c"),
        ("stock / views > 0.2", {}, "ac"),
        ("NOT stock / views > 0.2 OR price < $p", {"p": np.nan}, ""),
        ("isnan(price) OR isnan(stock / views)", {}, "bc"),
        ("1 // stock IS NULL AND 1 % stock IS NULL AND ln(stock) < -1e300", {}, "b"),
        ("coalesce(sqrt(stock - 1), asin(views + 2), log(2, 8)) > 2.9", {}, "b"),
        ("ts > $t", {"t": "2026-03-01T13:00:00+02:00"}, "a"),
        ("ts > $t::TIMESTAMP", {"t": "2026-03-01 13:00 +0200"}, "a"),
        ("day < $t", {"t": "2026-03-01 12:00"}, "a"),
        ("typed::DATE = day + 1 AND typed > '2026-03-02'", {}, "a"),
        ("stock < $s AND stock + $s > 2.3", {"s": "1.4"}, "a"),
        ("stock IN $s", {"s": ["1", "2"]}, "ac"),
        ("stock >= $n AND stock <= $N", {"n": 1, "N": 2}, "ac"),
        ("brand = $b AND brand IN $all", {"b": "Cafe\u0301", "all": ["Cafe\u0301"]}, "c"),
        ("contains($b, brand)", {"b": "Nike Kids"}, "ab"),
        ("code < $p", {"p": "30"}, "a"),
        ("CAST(code AS VARCHAR) < '30'", {}, "b"),
        ("sqrt(" * 28 + "stock - 1" + ")" * 28 + " >= 0", {}, "ac"),
    ],
)
def test_a_request(shop, where, values, wanted):
    assert items(shop, where, **values) == wanted


@pytest.mark.parametrize(
    ("where", "values", "message"),
    [
        ("day >= $d::DATE", {"d": "20/03/26"}, "'20/03/26' is not a date"),
        ("day IN $d", {"d": ["2026-03-01", "20/03/26"]}, "'20/03/26' is not a date"),
        ("date_diff('day', '20/03/26', day) > 0", {}, "'20/03/26' is not a date"),
        ("brand::DATE = day", {}, "not a date such as 2026-04-01: Nike"),
        ("brand IN $b", {"b": "Nike Kids"}, "IN needs a list"),
        ("$b IN brand", {"b": "Kids"}, "IN needs a list"),
        ("'Kids' NOT IN brand", {}, "IN needs a list"),
        ("stock > $d::DATE", {"d": "2026-01-01"}, "compares stock with a date"),
    ],
)
def test_a_request_that_could_be_misread(shop, where, values, message):
    with pytest.raises(ValueError, match=message):
        items(shop, where, **values)


def test_text_that_a_release_stored_in_another_form_matches(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_fields, "in_nfc", lambda values: values)
        index = index_with(brand=["Cafe\u0301", None, "x", "y"], tags=[None, ["x", "e\u0301"], [], []])
        index = index.update(set_fields={"brand": {"c": "Cafe\u0301"}})
    where = "brand = 'Caf\xe9' OR '\xe9' IN tags"
    assert items(index, where) == "abc"
    assert passing(index, where=where, allow=list("abcd")) == list("abc")


def test_only_the_parser_says_whether_rows_are_compared(tmp_path):
    files = [
        save(tmp_path / "1.csv", ["Game over (DVD)", "unnest("]),
        save(tmp_path / "2.csv", ["from catalog"], "c"),
    ]
    assert kept(files, "x <> 'Game over (DVD)' AND x IN (SELECT unnest(['unnest(', 'from catalog']))") == "bc"
    for where in (
        'x = (SELECT min(x) FROM "catalog")',
        "x IN (FROM /**/ source SELECT x)",
        "rank() OVER/**/() = 1",
    ):
        with pytest.raises(ValueError, match="compares rows"):
            kept(files, where)
    with pytest.raises(ValueError, match="one value for each row"):
        kept(files, "unnest([x, x]) = 'a'")
    prices = save(tmp_path / "3.csv", [9, 10, "NaN", 100])
    assert kept(prices, 'x > (SELECT avg(c.x) FROM "catalog" c)') == "d"


@pytest.mark.parametrize(
    ("fields", "suffix"),
    [
        (["x"], "csv"),
        pytest.param({"x": "CAST(x AS VARCHAR)"}, "csv", marks=slow),
        pytest.param([], "csv", marks=slow),
        pytest.param(["x"], "jsonl", marks=slow),
    ],
)
def test_an_update_has_the_stored_types(tmp_path, fields, suffix):
    subsets = {"model": "x = '3.1'", "size": "x IN ('S', '10')"}
    catalog = sd.read_catalog(save(tmp_path / "a.csv", ["3.1", "S", "M"]), fields=fields, subsets=subsets)
    index = sd.build_index(catalog)
    cells = ["3.10", "10", "3.1"] if suffix == "csv" else [3.2, 10, 3.1]
    added = index.update(add=sd.read_catalog(save(tmp_path / f"b.{suffix}", cells, "def"), like=index))
    assert [passing(added, subset=name) for name in subsets] == [["a", "f"], ["b", "e"]]
    changes = read_changes(
        save(tmp_path / f"c.{suffix}", cells), index, conditions_for_files(index, without=())
    )
    assert [passing(index.update(set_fields=changes), subset=name) for name in subsets] == [["c"], ["b"]]


@pytest.mark.parametrize(
    ("name", "cells", "where"),
    [
        ("a.parquet", [3.0, np.nan, 0.5], "x > 1"),
        ("a.parquet", ["5.00", "100.00"], "x < '30'"),
        ("a.parquet", ['["men"]', '["women"]'], "'men' IN x"),
        ("a.jsonl", [["2026-04-01T01:00:00+02:00"], ["2026-04-01T01:00:00Z"]], "x[1] < '2026-04-01'"),
        ("a.jsonl", [2**63 + 1, 2**63 + 2], "x < 9223372036854775810"),
        ("a.csv", ["2026-03-01 12:00", "2026-03-01 10:00"], "x > '2026-03-01T13:00:00+02:00'"),
    ],
)
def test_a_column_is_compared_as_what_it_holds(tmp_path, name, cells, where):
    path = save(tmp_path / name, cells)
    assert kept(path, where) == "a"
    assert items(sd.build_index(sd.read_catalog(path, fields=["x"])), where) == "a"


def test_the_parts_of_a_struct_are_compared_as_columns_are(tmp_path):
    cells = [{"b": "Cafe\u0301", "p": np.nan}, {"b": "Caf\xe9", "p": 0.5}, {"b": "x", "p": 3.0}]
    path = save(tmp_path / "a.parquet", cells)
    assert [kept(path, where) for where in ("x.b = 'Caf\xe9'", "x.p > 1 OR x['p'] > 1")] == ["ab", "c"]


@pytest.mark.parametrize("options", [{"fields": ["x"]}, {"where": "'men' IN x"}])
def test_a_cell_that_is_no_list_among_lists(tmp_path, options):
    with pytest.raises(ValueError, match="line 4: 'kids' in the column x is not a list"):
        sd.read_catalog(save(tmp_path / "a.csv", ['["men"]', '["women"]', "kids"]), **options)


@pytest.mark.parametrize(
    ("cells", "where", "readings"),
    [
        (["$4.50", "$1,200.00", "free"], "x < 5", [[4.5, 1200, None]]),
        (["May 15, 2009", "December 1, 2010"], "x < '2010-01-01'", [["2009-05-15", "2010-12-01"]]),
        pytest.param(["4,50 \u20ac", "1.200,00\xa0\u20ac"], "x < 5", [[4.5, 1200]], marks=slow),
        pytest.param(["1,200", "9,000"], "x / 1000 % 1 > 0.1 OR x < 2", [[1200, 9000], [1.2, 9]], marks=slow),
        pytest.param(["(4.25)", "$5", "7-"], "x BETWEEN -5 AND 0", [[-4.25, 5, -7]], marks=slow),
        pytest.param(["4", "#DIV/0!", "9"], "x < 5", [[4, None, 9]], marks=slow),
        pytest.param(["3", "1.500"], "x = 3", [[3, 1500], [3, 1.5]], marks=slow),
        pytest.param(
            ["30/12/25", "2026-01-02"], "year(x) = 2025", [["2025-12-30", "2026-01-02"]], marks=slow
        ),
        pytest.param(
            ["1/2/2026 3:04 PM"],
            "year(x) = 2026",
            [["2026-02-01T15:04:00"], ["2026-01-02T15:04:00"]],
            marks=slow,
        ),
    ],
)
def test_advice_works_when_pasted(tmp_path, cells, where, readings):
    path = save(tmp_path / "a.csv", cells)
    with pytest.raises(ValueError, match="--field=") as refusal:
        sd.read_catalog(path, fields=["x"])
    flags = [shlex.split(flag)[0] for flag in re.findall(r'--field=".*?"(?=;|$)', str(refusal.value))]
    for flag, wanted in zip(flags, [*readings, cells], strict=True):
        fields = {"x": flag.removeprefix("--field=x=")}
        subsets = {} if wanted is cells else {"first": where}
        index = sd.build_index(sd.read_catalog(path, fields=fields, subsets=subsets))
        assert [row["x"] for row in fields_of(index, list("abc"[: len(cells)]), ["x"])] == wanted
        if subsets:
            assert passing(index, subset="first") == passing(index, where=where) == ["a"]


def test_the_remedy_for_serial_dates_works_when_pasted(tmp_path):
    path = save(tmp_path / "a.csv", [46023.75, 46024])  # the first two days of 2026
    where = "x > '2026-01-01'"
    index = sd.build_index(sd.read_catalog(path, fields=["x"]))
    for ask in (lambda where: kept(path, where), lambda where: items(index, where)):
        with pytest.raises(ValueError, match="compares x with a date") as refusal:
            ask(where)
        remedy = re.search("write (DATE.*) in its place", str(refusal.value))[1]
        assert ask(where.replace("x", remedy)) == "b"
    assert kept(path, where, fields={"x": remedy}) == "b"


def test_the_advice_for_a_large_boost_works_when_pasted(shop):
    with pytest.raises(ValueError, match="boost is 1e\\+09 for the item 'c'") as refusal:
        passing(shop, boost="if(stock > 1, 1e9, 0)")
    advised = re.findall(r"(?:if|ln)\(.*?\)", str(refusal.value))
    boosts = [boost.replace("condition", "stock > 1").replace("field", "stock * 1e9") for boost in advised]
    assert ["".join(passing(shop, boost=boost)) for boost in boosts] == ["abc", "ab", "abc"]
