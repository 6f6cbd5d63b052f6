"""Catalog files, as people save them."""

import bz2
import decimal
import gzip
import json
import lzma
import pickle

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import static_dist as sd
from static_dist._catalog import read_item_ids
from tests import support
from tests.catalog.helpers import rows, rows_of, short

IDS = [[12, 7, 200], [1, 2, 13], [12, 7, 200], [0, 10, 5]]
ITEMS = ["007", "8", "B00X", "1e3"]


def lines(header, form, items=ITEMS):
    return "".join(
        f"{line}\n"
        for line in [*header, *(form.format(*ids, i=i) for i, ids in zip(items, IDS, strict=True))]
    )


CSV = lines(["item_id,sid,price"], "{i},{} {} {},9.5")
SAME = {
    "plain.csv": CSV,
    "excel.csv": "\ufeff" + CSV.replace(",", ";").replace("9.5", "9,5").replace("\n", "\r\n"),
    "blank rows.csv": CSV.replace("\n8", "\n\n,,\n8") + "\n",
    "title.csv": "Spring catalog\n\n" + CSV.replace("item_id,sid", "Item_ID,SID"),
    "it's [1]*.csv": CSV,
    "floats.jsonl": lines([], '{{"item": "{i}", "sid": [{}.0, {}.0, {}.0]}}'),
    "dashes.tsv": lines(["semantic_id\titem"], "{}-{}-{}\t{i}"),
    "quoted.csv": lines(['"a ""b""",asin,codes'], '"two\nlines",{i},"[{}, {}, {}]"'),
    "levels.csv": lines(["c2,c1,c0,id"], "{2},{1}.0,{0},{i}"),
    "letters.csv": lines(["sku,code_a,code_b,code_c"], "{i},{},{},{}"),
    "no header.txt": lines([], "<a_{}><b_{}><c_{}>\tA title, with {i}\t{i}"),
    "no header.csv": lines([], "{i},{},{},{}"),
    "tags.csv": lines(["item,text"], "{i},<|sid_start|><L0_{}> <L1_{}> <|sid_{}|><|sid_end|>"),
    "lists.jsonl": lines([], '{{"item": "{i}", "sid": [{}, {}, {}], "day": "2024-01-05"}}\n'),
    "lines.json": lines([], '{{"item": "{i}", "sid": "{} {} {}"}}'),
    "records.json": json.dumps([{"id": item, "tokens": ids} for item, ids in zip(ITEMS, IDS, strict=True)]),
    "map.sem_ids": "\ufeff" + json.dumps(dict(zip(ITEMS, IDS, strict=True))),
    "mixed endings.csv": CSV.replace("\n", "\r\n", 2),
    "old endings.csv": CSV.replace("\n", "\r", 3),
    "spaces.csv": CSV.replace("\n007", "\n   \n007").replace("\nB00X", "\n \t\nB00X") + "  ",
    "bars.csv": lines([], "{i},<|a_{}|><|b_{}|><|c_{}|>"),
    "pid.csv": lines(["price,sid,pid"], "9,{} {} {},{i}"),
    "item and tags.txt": lines([], "{i} <CI{}><CI{}><CI{}>"),
    "item and numbers.txt": lines(["item sid"], "{i}  {} {} {}"),
    "item and list.txt": lines([], "{i} [{}, {}, {}]\r"),
    "item and commas.csv": lines([], "{i} {},{},{}"),
    "map of records.json": json.dumps(
        {i: {"semantic_id": ids, "name": "x", "item": 1} for i, ids in zip(ITEMS, IDS, strict=True)}
    ),
    "wrapped.json": json.dumps(
        {"version": 1, "items": [{"id": i, "sid": ids} for i, ids in zip(ITEMS, IDS, strict=True)]}, indent=1
    ),
    "tags.json": json.dumps({i: [f"<a_{t}>" for t in ids] for i, ids in zip(ITEMS, IDS, strict=True)}),
}


def read(path, **options):
    index = sd.build_index(sd.read_catalog(path, **options))
    return index.items_batch([IDS[0], IDS[1], IDS[3]]), index.num_items


def expected(items=ITEMS):
    return [[items[0], items[2]], [items[1]], [items[3]]], 4


@pytest.mark.parametrize("name", SAME)
def test_one_catalog_in_many_forms(write, name):
    assert read(write(name, SAME[name])) == expected()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda b: pyarrow.compress(b, "zstd", True)),
    ],
)
def test_compressed(write, suffix, pack):
    assert read(write(f"a.csv.{suffix}", pack(CSV.encode()))) == expected()
    with pytest.raises(ValueError, match="cannot be unpacked"):
        read(write(f"cut.csv.{suffix}", pack(CSV.encode())[:-9]))


@pytest.mark.parametrize(
    "items",
    [
        [5, -1, 2**40, 0],
        [2**64 - 1, 1, 2, 3],
        ["1", "2", "03", "4"],
        ["2024-01-05", "2024-01-06", "2024-1-7", "2024-01-08"],
    ],
)
def test_item_ids_come_back_as_given(write, tmp_path, items):
    assert read(write("a.csv", lines(["item,sid"], "{i},{} {} {}", items))) == expected(items)
    jsonl = lines([], '{{"item": {i}, "sid": [{}, {}, {}]}}', map(json.dumps, items))
    assert read(write("a.jsonl", jsonl)) == expected(items)
    column = pyarrow.array(items, pyarrow.uint64() if items[0] == 2**64 - 1 else None)
    pyarrow.parquet.write_table(pyarrow.table({"item": column, "sid": IDS}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == expected(items)


def test_item_ids_are_text_in_every_file_if_they_are_in_one(write, tmp_path):
    write("0.csv", "item,sid\n5,12 7 200\n6,1 2 13\n")
    write("1.csv", "sid,item\n12 7 200,007\n0 10 5,7\n")
    write("2.csv", "item,sid\n")
    catalog = sd.read_catalog(tmp_path / "*.csv")
    index = sd.build_index_on_disk(catalog, tmp_path / "index")
    assert (index.items_batch([IDS[0], IDS[1], IDS[3]]), index.num_items) == expected(["5", "6", "007", "7"])


def test_rows_keep_their_numbers_when_some_are_dropped(write, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[0, 0, 0], *(np.array(IDS) + np.array([3, 259, 515]))]))
    options = {"level_offsets": [3, 259, 515], "drop_padding": True}
    assert read(tmp_path / "a.npy", **options) == expected([1, 2, 3, 4])
    assert read(tmp_path / "a.npy", **options, where="item <> 1 AND id[1] <> 4") == ([[3], [], [4]], 2)
    assert read(write("a.txt", lines([], "{} {} {}")), where="column0 <> '1 2 13'") == ([[0, 2], [], [3]], 3)


def test_rules(write):
    path = write(
        "a.csv",
        "item,sid,day,stock\n1,1 1,2001-01-01,5\n2,,2002-01-01,0\n3,3 3,2999-01-01,1\n4,4 4,2003-01-01,\n",
    )
    subsets = {
        "new": "day > now() - INTERVAL 7 DAY",
        "oldest": "rank() OVER (ORDER BY day DESC) = 4",
        "low": "item < 2",
    }
    catalog = sd.read_catalog(path, where="stock > 0", subsets=subsets)
    assert "Kept 2 of 4 rows.\nSubset low: 1 rows.\nSubset new: 1 rows." in str(catalog)
    constraint = support.place(sd.build_index(catalog), None).restrict(subsets=["new", "oldest", None])
    assert constraint.items([[[1, 1], [3, 3]]] * 3) == [[[], [3]], [[1], []], [[1], [3]]]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", CSV + "\n\nx,1 2,1\n", {}, r"a\.csv, line 8: has 2 tokens, but most rows have 3"),
        ("a.csv", CSV + "x,1 -2 3,1\n", {}, "line 6: '1 -2 3' is not an ID"),
        ("a.csv", CSV + "x,1 2.5 3,1\n", {}, "line 6: '1 2.5 3' is not an ID"),
        ("a.csv", CSV + "x,,1\n", {}, "line 6: has no ID"),
        ("a.csv", CSV + ",1 2 3,1\n", {}, "line 6: has no item id"),
        ("a.csv", CSV + "x,1 2 3\n", {}, "Line: 6"),
        ("a.csv", CSV.replace("9.5\n", "9.5,1\n", 1), {}, "(?i)line:? [23]"),
        ("a.csv", lines(["item,sid", "x,1 2 3"], "{i},{} {} {},1"), {}, "(?i)line:? 3"),
        ("a.csv", SAME["quoted.csv"] + 'a,b,"[1, x, 2]"\n', {}, "line 10: "),
        ("a.csv", SAME["levels.csv"] + "1,,3,x\n", {}, "line 6: the token at level 1 is missing"),
        ("a.csv", SAME["levels.csv"] + "1,2.5,3,x\n", {}, "line 6: the token at level 1 is 2.5"),
        ("a.csv", SAME["levels.csv"] + "1,-2,3,x\n", {}, "line 6: token -2 is negative"),
        (
            "a.csv",
            "Catalog,,\n" + SAME["letters.csv"].replace(",code_c", "")[:19] + "a,1,2\n",
            {},
            "skip_lines",
        ),
        ("a.csv", lines(["item,0,1,2"], "{i},{},{},{}"), {}, "line 1: 0,1,2 may be a header or an ID"),
        ("a.csv", lines([], "{i},{},{},{}", range(5, 9)), {}, "set id_columns to column0,.* or column1,"),
        ("a.csv", lines(["a1,b,x"], "{0} {1},{1} {2},{i}"), {}, "set id_columns to a1 or b"),
        ("a.csv", lines(["asin,sku,sid"], "{i},{i},{} {} {}"), {}, "set item_column to asin or sku"),
        ("a.csv", CSV, {"item_column": "name"}, "no column 'name'; its columns are item_id, sid, price"),
        ("a.csv", CSV, {"where": "stock > 0"}, "the rule 'stock > 0' fails: .*item_id, sid, price"),
        ("a.csv", CSV, {"where": "price"}, "must be true or false"),
        ("a.csv", CSV, {"where": "true; COPY source TO 'x'"}, "one (SQL )?expression"),
        ("a.csv", CSV, {"where": "EXISTS (FROM read_text('README.md'))"}, "Permission Error"),
        ("a.csv", CSV, {"drop_padding": True}, r"line 2: \[12, 7, 200\] is no padding row"),
        ("a.csv", CSV, {"level_offsets": 1}, "line 5: .* below level_offsets"),
        ("a.csv", CSV.encode("utf-16"), {}, r"a\.csv: "),
        ("a.csv", "Catalog,,\n" + CSV, {}, "skip_lines"),
        ("a.csv", "item,sid\n6.0,1 2\n7.0,1 3\n", {}, "such as 6.0, were saved as floating-point"),
        ("a.csv", "", {}, "no rows"),
        ("a.jsonl", SAME["lists.jsonl"] + '{"item": "x"}\n', {}, "line 9: has no ID"),
        (
            "a.jsonl",
            SAME["lists.jsonl"] + '{"item": "x", "sid": [1, "y", 2]}\n',
            {},
            "line 9: .* is not an ID",
        ),
        ("a.jsonl", SAME["lines.json"] + '{"item": "x", "sid": [1,\n', {}, "line 5"),
        ("a.json", '{"a": [1], "a": [2]}', {}, "the key 'a' is there twice"),
        ("a.json", '{"a": ["<a_1>"], "b": ["<a_-1>"]}', {}, "item 'b': '<a_-1>' is not an ID"),
        ("a.csv", "item,sid\na,1 2 3\nb,1 2 3 4\n", {}, "line 3: has 4 tokens, .*--end_token"),
        ("a.csv", "c0,c1,c2\n1,2,3\n1,2,\n", {}, "line 3: .* is missing .*--end_token"),
        ("a.csv", "4,2,3\n1,2,3,4\n", {}, "--end_token"),
        ("a.txt", "a <x_1>\nb <x_1><x_2>\n", {}, "line 2: has 2 tokens, .*end_token"),
        ("a.txt", "a <x_1>\n\nb\n", {}, "line 3: has no ID after the item id 'b'"),
        ("a.txt", "7 1-2-3\n8 4-5-6\n", {}, "first number may be an item id.*--item_first"),
        ("a.csv", CSV.replace("\n8", "\r\n  \n8") + "x,,1\n", {}, "line 7: has no ID"),
        ("a.csv", "artikel,sid,price\n11,1 1,5\n15,2 2,6\n", {}, "set item_column to artikel, or to ''"),
        ("a.csv", "sid,stock,ean\n1 1,1,40012\n2 2,1,40015\n", {}, "set item_column to ean"),
        ("a.csv", "product_id,sid\n11,1 1\n11,1 2\n15,2 2\n", {}, "set item_column to product_id"),
        ("a.jsonl", '{"ref": "x1", "sid": [1, 1], "n": 1}\n', {}, "set item_column to ref"),
        ("a.json", '{"3-12-7": [5, 6]}', {}, "either side could be the ID.*--noitem_first"),
        ("a.json", '{"83": [{"pid": 5}]}', {}, "set codebook_sizes"),
        (
            "a.json",
            '{"64": [5]}',
            {"codebook_sizes": [8, 8]},
            r"ID '64': \[64\] is not one number that packs",
        ),
        ("a.json", '{"c0": {"0": 1, "1": 2}, "c1": {"0": 3, "1": 4}}', {}, "orient='records'"),
        ("a.json", '{"a": {"sid": [1, 2]}, "b": {"name": "x"}}', {}, "item 'b': has no ID"),
        ("a.json", '{"a": {"sid": [1, 2]}, "b": [1, 2]}', {}, "item 'b': expected a record"),
        ("a.json", '{"a": "<a_1><b_2>", "b": "<b_1><a_2>"}', {}, "<a_1> and <b_1> would both be the code 1"),
        ("a.json", r'{"\ud800": [1]}', {}, "item id .* lone surrogate"),
        ("a.json", r'{"\ud800": {"sid": [1, 2]}}', {}, "lone surrogate"),
        ("a.jsonl", r'{"item": "\ud800", "sid": [1, 2]}', {}, "line 1: .* lone surrogate"),
        ("a.pkl", pickle.dumps({"a": [1]}, 0), {}, "pickles are not read"),
        ("a.bin.gz", gzip.compress(pickle.dumps({"a": [1]})), {}, "pickles are not read"),
        ("a.xlsx", b"PK\x03\x04", {}, "zip archive"),
        ("a.json", '[{"item": "a", "sid": [1, 2]},', {}, "not valid JSON"),
        ("a.parquet", "PAR1", {}, r"a\.parquet: "),
        ("a.npy", "text", {}, "cannot be read as a .npy array"),
    ],
    ids=short,
)
def test_a_bad_or_ambiguous_file_is_refused(write, name, text, options, message):
    with pytest.raises(ValueError, match=message):
        sd.read_catalog(write(name, text), **options)


@pytest.mark.parametrize(
    ("name", "text", "options", "wanted"),
    [
        ("a.csv", "pid,sid\n11,1 1\n15,2 2\n", {}, [(11, [1, 1]), (15, [2, 2])]),
        ("a.csv", "sid,stock\n1 1,5\n2 2,7\n", {}, [(None, [1, 1]), (None, [2, 2])]),
        ("a.csv", "sid,x\n1 1,5\n2 2,7\n", {"where": "x > 5"}, [(1, [2, 2])]),
        ("a.csv", "nr,sid\n0,1 1\n1,2 2\n", {}, [(None, [1, 1]), (None, [2, 2])]),
        ("a.csv", "c0,c1,c2\n1,2,3\n1,2,\n", {"end_token": 0}, [(None, [1, 2, 3]), (None, [1, 2])]),
        ("a.txt", "[1, 2]\n[3, 4]\n", {}, [(None, [1, 2]), (None, [3, 4])]),
        ("a.csv", "sid,stock\n1 1,1\n", {}, [(None, [1, 1])]),
        ("a.csv", "7,5,2\n7,3,2\n", {"item_first": True}, [(7, [5, 2]), (7, [3, 2])]),
        ("a.txt", "7 1 2\n8 3 4\n", {}, [(None, [7, 1, 2]), (None, [8, 3, 4])]),
        ("a.txt", "7 1 2\n8 3 4\n", {"item_first": True}, [(7, [1, 2]), (8, [3, 4])]),
        ("a.txt", "7 <CI1>\n8 <CI1><CI4>\n", {"end_token": 0}, [(7, [1]), (8, [1, 4])]),
        ("a.txt", "7 <a_1>\n10 <a_2>\n", {"where": "item > 8"}, [(10, [2])]),
        (
            "a.json",
            '{"h": {"sid": [3, 1], "n": 1}, "7": {"sid": [2, 2], "n": 2}}',
            {"where": "n > 1"},
            [("7", [2, 2])],
        ),
        ("a.json", '{"0": {"sid": [3, 1], "asin": "h"}}', {"item_column": "asin"}, [("h", [3, 1])]),
        ("a.json", '{"3-12-7": ["h", "i"], "1-1-1": []}', {}, [("h", [3, 12, 7]), ("i", [3, 12, 7])]),
        ("a.json", '{"3-12": 5, "1-1": 6}', {}, [(5, [3, 12]), (6, [1, 1])]),
        ("a.json", '{"<a_3><b_12>": [5, 6]}', {}, [(5, [3, 12]), (6, [3, 12])]),
        ("a.json", '{"3-12": [5, 6]}', {"item_first": False}, [(5, [3, 12]), (6, [3, 12])]),
        ("a.json", '{"3-12": [5, 6]}', {"item_first": True}, [("3-12", [5, 6])]),
        ("a.json", '{"3-12": ["<a_5>", "<b_6>"]}', {}, [("3-12", [5, 6])]),
        (
            "a.json",
            json.dumps({3 * 8192**2 + 12 * 8192 + 7: [{"pid": 5, "count": 2}, {"pid": 9, "count": 1}]}),
            {"codebook_sizes": [8192] * 3},
            [(5, [3, 12, 7]), (9, [3, 12, 7])],
        ),
        ("a.json", '{"5": 23}', {"codebook_sizes": [4, 10]}, [("5", [2, 3])]),
        ("a.csv", "item,sid\nh,23\n", {"codebook_sizes": [4, 10]}, [("h", [2, 3])]),
    ],
    ids=short,
)
def test_which_part_is_the_item_id(write, name, text, options, wanted):
    assert rows(write(name, text), **options) == wanted


@pytest.mark.parametrize(
    ("column", "wanted"),
    [
        ([b"B001", "café".encode()], ["B001", "café"]),
        ([b"B001", b"\x00\xff"], "row 1: the item id .* is binary"),
        ([decimal.Decimal(11), decimal.Decimal(2**63 - 1)], [11, 2**63 - 1]),
        ([decimal.Decimal("1.50"), decimal.Decimal("2.00")], r"the column item is DECIMAL\(3,2\)"),
    ],
)
def test_binary_and_decimal_item_ids_are_kept_or_refused(tmp_path, column, wanted):
    pyarrow.parquet.write_table(pyarrow.table({"item": column, "sid": IDS[:2]}), tmp_path / "a.parquet")
    if isinstance(wanted, str):
        with pytest.raises(ValueError, match=wanted):
            rows(tmp_path / "a.parquet")
    else:
        assert rows(tmp_path / "a.parquet") == list(zip(wanted, IDS[:2], strict=True))


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.csv.zst"])
def test_a_row_is_named_after_its_file_is_closed(write, name):
    pack = {
        "a.csv": bytes,
        "a.csv.gz": gzip.compress,
        "a.csv.zst": lambda b: pyarrow.compress(b, "zstd", True),
    }
    catalog = sd.read_catalog(write(name, pack[name](b"item,sid\na,1 9\nb,2 2\n")))
    with pytest.raises(ValueError, match="line 2: token 9 is outside vocab_size=8"):
        sd.build_index(catalog, vocab_size=8)


def test_files_must_agree_on_having_item_ids(write, tmp_path):
    write("0.csv", "sid,stock\n1 1,1\n")
    write("1.csv", "item,sid,stock\n0,2 2,1\n")
    with pytest.raises(ValueError, match=r"1\.csv, line 2: has an item id, but earlier rows have none"):
        sd.read_catalog(tmp_path / "*.csv", where="stock > 0")


@pytest.mark.parametrize(("name", "line"), [("a.csv", "{},{} 1\n"), ("a.txt", "{} {} 1\n")])
def test_chunks_are_bounded_in_bytes(write, name, line):
    items = [f"k{n:04}" + "x" * 4000 for n in range(4000)]
    catalog = sd.read_catalog(write(name, "".join(line.format(item, n) for n, item in enumerate(items))))
    assert max(sum(map(len, chunk.item_ids)) for chunk in catalog) < 2**23
    assert rows_of(catalog) == [(item, [n, 1]) for n, item in enumerate(items)]


def test_the_header_can_be_declared(write):
    assert read(write("a.csv", lines(["item,0,1,2"], "{i},{},{},{}")), header=True) == expected()
    assert read(write("b.csv", "Catalog,,\n" + CSV), skip_lines=1) == expected()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(ITEMS)),
        ("a.csv", "\r\n".join(["\ufeffItem_ID", *ITEMS, ""])),
        ("a.json", json.dumps(ITEMS)),
        *((name, SAME[name]) for name in ("plain.csv", "no header.txt", "lists.jsonl", "map.sem_ids")),
        *((name, SAME[name]) for name in ("item and tags.txt", "map of records.json", "mixed endings.csv")),
        ("b.json", json.dumps({"1-2": ITEMS[:3], "3-4": ITEMS[3:]})),
    ],
    ids=lambda value: value[:14],
)
def test_item_ids_to_remove(write, name, text):
    assert read_item_ids(write(name, text)) == ITEMS


@pytest.mark.parametrize(
    ("name", "options", "items", "distinct"),
    [
        ("catalogs/beauty_rqvae.json", {}, 12_101, 12_101),
        ("catalogs/office.index.json", {}, 3459, 3444),
        ("catalogs/office_info.txt", {}, 3459, 3444),
        (
            "catalogs/video_games.parquet",
            {"id_columns": "semantic_id", "level_offsets": [0, 256, 512, 768]},
            1000,
            1000,
        ),
        ("catalogs/beauty_opq.sem_ids", {}, 12_101, 10_619),
        (
            "catalogs/beauty_opq_offsets.npy",
            {"level_offsets": [3, 259, 515, 771], "drop_padding": True},
            12_101,
            10_619,
        ),
        (
            "amazon/beauty_items.parquet",
            {"where": "row_number() OVER (ORDER BY first_review DESC, item) <= 242"},
            242,
            242,
        ),
    ],
)
def test_real_catalogs(name, options, items, distinct):
    index = sd.build_index(sd.read_catalog(support.shared_file(f"data/{name}"), **options))
    assert (index.num_items, len(index)) == (items, distinct) and index.vocab_size <= 256
