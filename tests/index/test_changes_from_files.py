"""An update loses no value in silence, and the build's `where` goes on holding."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import static_dist as sd
from tests.support import fields_of

UPDATE = ("update", "--index=index")
SHOP = "item,sid,price,stock,age / a,1 1,5,1,1 / b,2 2,20.0,3,99 / c,3 3,,0,1"


def build(cli, *flags, rows=SHOP):
    cli("build", "--catalog=shop.csv", "--output=index", "--vocab_size=8", *flags, shop_csv=rows)


def values(*names):
    """Each item's values of these fields."""
    index = sd.load_index("index")
    items = [item for item in "abcd" if index.ids_of(item)]
    return {
        item: tuple(row.values()) for item, row in zip(items, fields_of(index, items, names), strict=True)
    }


def members(index):
    """The items in the index, and those in its first subset."""
    ids = sorted({tuple(one_id) for item in "abcdefgh" for one_id in index.ids_of(item)})
    found = (index.contents.items(np.array(ids).reshape(-1, 2), subset_bits=[bit]) for bit in (0, 1))
    return [sorted(item for items in lists for item in items) for lists in found]


RECORDS = [{"item": "a", "price": 4.5}, {"item": "b", "stock": 9, "price": None}, {"item": "c"}]


@pytest.mark.parametrize(
    "text",
    [
        " / ".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        json.dumps({"items": RECORDS}),
        json.dumps({row["item"]: {key: row[key] for key in row if key != "item"} for row in RECORDS}),
    ],
    ids=["lines", "array", "wrapped", "map"],
)
def test_a_missing_key_changes_nothing_and_null_clears(cli, text):
    build(cli, "--fields=price,stock")
    assert "Set price for 2 items, 1 of them to NULL." in cli(*UPDATE, "--set=new.json", new_json=text)
    assert values("price", "stock") == {"a": (4.5, 1), "b": (None, 9), "c": (None, 0)}


def test_one_record_is_a_file_of_new_values(cli):
    build(cli, "--fields=price")
    cli(*UPDATE, "--set=new.jsonl", new_jsonl='{"item": "a", "price": 4.5}')
    assert values("price")["a"] == (4.5,)


def test_an_empty_cell_that_would_erase_a_value_needs_a_choice(cli):
    build(cli, "--fields=price,stock")
    cli(*UPDATE, "--set=new.csv", new_csv="item,price,stock / c,,2")
    sparse = "item,price,stock / a,4.5, / ,, / b,,9"
    assert "line 4: an empty cell would change the field price" in cli(
        *UPDATE, "--set=new.csv", new_csv=sparse, fails=True
    )
    cli(*UPDATE, "--set=new.csv", "--empty=keep")
    assert values("price", "stock") == {"a": (4.5, 1), "b": (20, 9), "c": (None, 2)}
    cli(*UPDATE, "--set=new.csv", "--empty=clear")
    assert values("price", "stock") == {"a": (4.5, None), "b": (None, 9), "c": (None, 2)}


def test_null_in_parquet_clears_unless_it_is_to_be_kept(cli):
    build(cli, "--fields=price")
    pq.write_table(pa.table({"item": ["a", "b"], "price": [None, 1.5]}), "new.parquet")
    cli(*UPDATE, "--set=new.parquet", "--empty=keep")
    assert values("price") == {"a": (5,), "b": (1.5,), "c": (None,)}
    cli(*UPDATE, "--set=new.parquet")
    assert values("price")["a"] == (None,)


def test_what_is_computed_needs_all_of_its_keys_or_none(cli):
    build(cli, "--fields=price", "--field=worth=price * stock", "--subset=fresh=age < 7")
    lines = '{"item": "a", "price": 2, "stock": 4} / {"item": "b", "age": 1}'
    cli(*UPDATE, "--set=new.jsonl", new_jsonl=lines)
    assert values("worth") == {"a": (8,), "b": (60,), "c": (None,)}
    assert members(sd.load_index("index"))[1] == ["a", "b", "c"]
    printed = cli(*UPDATE, "--set=new.jsonl", new_jsonl=lines + ' / {"item": "c", "price": 1}', fails=True)
    assert "line 3: the value of worth needs price, stock, and this row has no stock" in printed
    assert "the subset fresh" in cli(*UPDATE, "--set=new.csv", new_csv="item,age / a,", fails=True)


def test_a_nested_key_that_is_missing_erases_nothing(cli):
    lines = [
        {"item": item, "sid": [n, n], "meta": {"price": n, "stock": 1}} for n, item in enumerate("ab", 1)
    ]
    cli("build", "--catalog=a.json", "--output=index", "--field=price=meta.price", a_json=json.dumps(lines))
    feed = '{"item": "a", "meta": {"stock": 2}} / {"item": "b", "meta": {"price": 7}}'
    assert "--empty=keep" in cli(*UPDATE, "--set=new.jsonl", new_jsonl=feed, fails=True)
    cli(*UPDATE, "--set=new.jsonl", "--empty=keep")
    assert values("price") == {"a": (1,), "b": (7,)}


def test_a_replaced_item_loses_nothing_that_its_row_does_not_mention(cli):
    index = sd.build_index([[1, 1]], 8, item_ids=["a"], subsets={"pinned": [True]}, fields={"price": [5.0]})
    index.save("index")
    other = ' / {"item": "b", "sid": [2, 2], "price": 1}'
    printed = cli(*UPDATE, "--add=new.jsonl", new_jsonl='{"item": "a", "sid": [3, 3]}' + other, fails=True)
    assert "line 1: replaces the item 'a', but lacks a key for its field price" in printed
    printed = cli(*UPDATE, "--add=new.jsonl", new_jsonl='{"item": "a", "sid": [3, 3], "price": null}' + other)
    assert "1 replaced items had a value of price" in printed
    assert (values("price"), members(sd.load_index("index"))[1]) == ({"a": (None,), "b": (1,)}, ["a"])


@pytest.mark.parametrize("fields", ["price,stock", "price"])
def test_the_builds_where_holds_and_what_it_leaves_out_keeps_its_id(cli, fields):
    build(cli, "--where=stock > 0", f"--fields={fields}")
    cli(*UPDATE, "--add=new.csv", new_csv="item,sid,price,stock / d,4 4,1,0 / e,,,0")
    cli(*UPDATE, "--set=new.csv", new_csv="item,stock / a,0 / b,2 / c,0 / e,0")
    cli(*UPDATE, "--set=new.csv", new_csv="item,price / b,7 / c,1")
    for _ in range(2):
        assert values("price") == {"b": (7,)}
        assert sd.load_index("index").history_ids(list("abcde")) == [[1, 1], [2, 2], [3, 3], [4, 4], None]
        printed = cli(*UPDATE, "--set=new.csv", new_csv="item,stock / a,5", fails=True)
        assert "--add" in printed and "--subset" in printed
        cli("compact", "--index=index")
    assert "'x' is not in the index" in cli(*UPDATE, "--set=new.csv", new_csv="item,stock / x,0", fails=True)
    cli(*UPDATE, "--add=new.csv", new_csv="item,sid,price,stock / a,5 5,1,5 / b,6 6,7,0 / c,,1,0")
    assert values("price") == {"a": (1,)}
    assert sd.load_index("index").compact().history_ids(list("abc")) == [[5, 5], [6, 6], [3, 3]]


def test_an_update_that_the_where_cannot_be_checked_on_is_refused(cli):
    build(cli, "--where=stock > 0 AND price < 50", "--fields=price")
    assert "--subset" in cli(*UPDATE, "--add=new.csv", new_csv="item,sid,price / d,4 4,1", fails=True)
    assert "--subset" in cli(*UPDATE, "--set=new.csv", new_csv="item,price / a,99", fails=True)
    assert "column price" in cli(*UPDATE, "--set=new.csv", new_csv="item,stock / a,0", fails=True)
    with pytest.raises(ValueError, match="needs the column stock"):
        sd.update_index("index", add=[[4, 4]], item_ids=["d"], fields={"price": [1]})
    build(cli, "--where=rank() OVER (ORDER BY stock DESC) < 3")
    assert "compares the whole" in cli(*UPDATE, "--add=shop.csv", fails=True)


def test_rows_that_are_left_out_may_be_bad_and_still_take_their_numbers(cli):
    rows = "sid,ok / 11 21,1 / 12 22,0 / ,0 / 1 2,0 / 11 21 31,0 / 19 29,0 / x,0 / 13 23,1"
    build(cli, "--where=ok = 1", "--level_offsets=10,20", "--item_column=", rows=rows)
    cli(*UPDATE, "--add=new.csv", new_csv="sid,ok / 14 24,0 / 15 25,1")
    index = sd.load_index("index")
    assert index.history_ids(range(10)) == [[1, 1], [2, 2], *[None] * 5, [3, 3], [4, 4], [5, 5]]
    assert index.num_items == 3


def test_texts_that_are_left_out_keep_their_ids(cli, tokenizer_file):
    Path("a.csv").write_text("name,stock\nOslo,1\nLima,0\n,0\n")
    options = {"tokenizer": tokenizer_file, "end_token": 0}
    index = sd.build_index(sd.read_catalog("a.csv", where="stock > 0", **options), max_length=9)
    assert index.history_ids(["Lima"]) == sd.build_index(["Lima"], **options).ids_of("Lima")


def test_updates_from_python_give_what_a_rebuild_would(tmp_path):
    rng = random.Random(0)
    catalog = {item: (n, rng.randrange(20), 1) for n, item in enumerate("abcdefgh")}
    lines = (f"{item},{n} {n},{price},{stock}\n" for item, (n, price, stock) in catalog.items())
    (tmp_path / "a.csv").write_text("item,sid,price,left\n" + "".join(lines))
    options = {"fields": {"price": "price", "stock": "left"}, "subsets": {"deal": "price < 10"}}
    index = sd.build_index(sd.read_catalog(tmp_path / "a.csv", where='"left" > 0', **options))
    for step in range(20):
        item, price, stock = rng.choice("bcdefgh"), rng.randrange(20), rng.randrange(2)
        n, _, old_stock = catalog[item]
        if step % 2 and (old_stock or not stock):
            index = index.update(set_fields={"price": {item: price}, "stock": {item: stock}})
        else:
            index = index.update(add=[[n, n]], item_ids=[item], fields={"price": [price], "stock": [stock]})
        catalog[item] = (n, price, stock)
        index = index.compact() if step % 7 == 0 else index
        stocked = {item: price for item, (_, price, stock) in catalog.items() if stock}
        assert members(index) == [list(stocked), [item for item, price in stocked.items() if price < 10]]


def test_conditions_follow_fields_that_were_made_from_their_columns(cli):
    rows = "item,sid,Unit Price,tags / a,1 1,5,x|y / b,2 2,20,y"
    fields = ["--field=price=Unit Price", "--field=tags=string_split(tags, '|')"]
    build(
        cli, *fields, "--subset=a=\"Unit Price\" < 10 AND 'x' IN tags", "--subset=b=tags LIKE 'x%'", rows=rows
    )
    cli(*UPDATE, "--set=new.csv", new_csv="item,tags / b,x")
    cli(*UPDATE, "--set=new.csv", new_csv="item,Unit Price / b,3")
    assert sd.load_index("index").summary().subset_sizes == {"a": 2, "b": 2}
    assert members(sd.update_index("index", set_fields={"price": {"a": 11}}))[1] == ["b"]


def test_a_list_to_remove_may_have_a_header_and_an_empty_column(cli):
    build(cli, "--fields=price")
    cli(*UPDATE, "--remove=gone.csv", gone_csv="item, / a, / b,")
    assert list(values("price")) == ["c"]
