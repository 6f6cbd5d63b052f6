"""Fields, subsets and conditions from a second table."""

import gzip
import json
import random

import numpy as np
import pytest

import static_dist as sd
from static_dist.launch import _cli
from tests.catalog.helpers import rows_of
from tests.catalog.test_fields import as_parquet
from tests.support import fields_of

IDS = {str(item): [item % 5, item // 5] for item in range(20)}
_random = random.Random(0)
META = [
    {"item_id": item, "price": _random.randrange(40) / 2, "brand": _random.choice(["Acme", "Bo, Inc"])}
    for item in _random.sample([item for item in range(30) if item % 4], 22)
]


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


CATALOGS = {
    "map.json": json.dumps(IDS),
    "reverse.json": json.dumps({f"<a_{a}><b_{b}>": [item] for item, (a, b) in IDS.items()}),
    "records.json": json.dumps({item: {"sid": codes} for item, codes in IDS.items()}),
    "lines.txt": "".join(f"{item} <a_{a}><b_{b}>\n" for item, (a, b) in IDS.items()),
    "table.csv": "item,sid\n,\n" + "".join(f"{item},{a} {b}\n" for item, (a, b) in IDS.items()),
    "table.parquet": as_parquet({"item": list(map(int, IDS)), "sid": list(IDS.values())}),
}
_CSV = "price;brand;item_id\n" + "".join("{price}; {brand} ;{item_id}\n".format(**row) for row in META * 2)
TABLES = {
    "meta.jsonl": as_lines(META),
    "meta.csv": _CSV,
    "meta.csv.gz": gzip.compress(_CSV.encode()),
    "meta.parquet": as_parquet({name: [row[name] for row in META] for name in META[0]}),
    "meta.json": json.dumps({row["item_id"]: {"price": row["price"], "brand": row["brand"]} for row in META}),
}


@pytest.mark.parametrize(("catalog", "table"), list(zip(CATALOGS, [*TABLES, "meta.csv"], strict=True)))
def test_a_join_equals_a_plain_one(write, catalog, table):
    read = sd.read_catalog(
        write(catalog, CATALOGS[catalog]),
        fields_from=write(table, TABLES[table]),
        fields={"price": "price", "shout": "upper(brand)"},
        subsets={"unpriced": "price IS NULL"},
        where="coalesce(price, 0) < 15 AND CAST(item AS INTEGER) > 0",
    )
    by_item = {str(row["item_id"]): row for row in META}
    expected = [
        (item, codes, row.get("price"), row.get("brand", "").upper() or None, not row)
        for item, codes in IDS.items()
        if (row := by_item.get(item, {})).get("price", 0) < 15 and item != "0"
    ]
    [chunk] = read
    columns = chunk.fields.to_pydict().values()
    found = zip(map(str, chunk.item_ids), chunk.ids.tolist(), *columns, chunk.sets == 3, strict=True)
    assert list(found) == expected
    assert "15 items have a row there; 5 have none" in str(read)
    left_out = {str(item) for part in read.left_out() for item in part.item_ids}
    assert left_out == IDS.keys() - {row[0] for row in expected}


def test_several_files_on_each_side_and_a_text_as_the_key(write, tokenizer_file):
    names = [write("a.txt", "Oslo\nLima\n"), write("b.txt", "Bern\n")]
    tables = [write("a.jsonl", '{"id": "Bern", "n": 1}\n'), write("b.jsonl", '{"id": "Oslo", "n": 2.5}\n')]
    read = sd.read_catalog(names, tokenizer=tokenizer_file, fields_from=tables, fields=["n"])
    assert rows_of(read) == rows_of(sd.read_catalog(names, tokenizer=tokenizer_file))
    assert [value for chunk in read for value in chunk.fields["n"].to_pylist()] == [2.5, None, 1]


def test_rows_to_spare_have_no_say(write):
    table = write("meta.csv", "sku,price\nx,n/a\nb,2\nx,3\na,1\n,9\nc,3\n")
    ids = write("ids.json", '{"a": [1, 2], "b": [3, 4]}')
    read = sd.read_catalog(ids, fields_from=table, where="price = max(price) OVER ()")
    assert rows_of(read) == [("b", [3, 4])]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("sku,price\nA,1\nB,2\n", "none of the values of its column sku, such as 'A', .* such as 'a'"),
        ("sku,price\na,1\nb,2\n\na,3\n", "line 5: repeats the item 'a' of .*meta.csv, line 2 with other"),
        ("sku,price\nc,1\nb,2\na,n/a\n", "meta.csv, line 4: 'n/a' in the column price"),
        ("sku,asin,price\na,b,1\n", "set fields_key .* sku or asin"),
        ("sku,price,stock\na,1,2\n", "both .* have the column stock"),
        ("sku,cost\na,1\n", "no column for the field 'price'; its columns are item, sid, stock, sku, cost"),
        ("sku,price\n", "has no rows"),
    ],
)
def test_a_join_that_would_be_a_guess_is_refused(write, table, message):
    catalog = write("ids.csv", "item,sid,stock\na,1 2,5\nb,3 4,0\nc,5 6,1\n")
    with pytest.raises(ValueError, match=message):
        sd.read_catalog(catalog, fields_from=write("meta.csv", table), fields=["price", "stock"])


def test_rows_without_item_ids_are_refused(write, tmp_path):
    np.save(tmp_path / "ids.npy", np.ones((2, 2), int))
    for catalog in (tmp_path / "ids.npy", write("ids.csv", "sid\n1 2\n")):
        with pytest.raises(ValueError, match="has no item ids"):
            sd.read_catalog(catalog, fields_from=write("meta.csv", "item,price\n0,1\n"), fields=["price"])


def test_updates_join_too(write, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("ids.json", '{"a": [1, 2], "b": [3, 4]}')
    write("more.json", '{"a": [1, 3], "c": [2, 2], "d": [0, 0]}')
    write("meta.csv", "sku,asin,price,stock\nb,x,2,1\na,y,1,0\nc,z,7,4\n")
    write("short.csv", "sku,price,stock\nc,7,4\n")
    write("new.csv", "sku,price,stock\nb,5,0\n")
    join = ["--fields_from=meta.csv", "--fields_key=sku"]
    build = ["build", "--catalog=ids.json", "--output=index", "--fields=price", "--subset=held=stock > 0"]
    assert not _cli.run([*build, *join])

    assert _cli.run(["update", "--index=index", "--add=more.json", "--fields_from=short.csv"])
    assert "missing from short.csv: replaces the item 'a'" in capsys.readouterr().err
    assert not _cli.run(["update", "--index=index", "--add=more.json", *join])
    assert not _cli.run(["update", "--index=index", "--set=new.csv"])
    index = sd.load_index("index")
    assert fields_of(index, list("abcd"), ["price"]) == [{"price": price} for price in (1, 5, 7, None)]
    assert index.summary().subset_sizes == {"held": 1}
