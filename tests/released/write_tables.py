"""Builds tiny indexes from tables with the installed code, each with a JSON file of its items and its answers.

cd tests/released && python write_tables.py VERSION

A record's `items` are written out here, and not read back from the index. Its `update` is a command for the tests
to run, with the files that it reads and the items that it should change.
"""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import answers
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import static_dist as sd

# A field's type, and its values for the items a, b, c and d, as answers show them.
TYPED = {
    "stock": (pa.int64(), [5, 2**40, 1, None]),
    "serial": (pa.uint64(), [2**64 - 1, 0, None, 7]),
    "price": (pa.float64(), [4.5, 19.99, None, -1e300]),
    "weight": (pa.float32(), [0.25, None, 1024.5, -3.0]),
    "vegan": (pa.bool_(), [True, False, None, True]),
    "day": (pa.date32(), ["2026-04-01", "1969-12-31", None, "2025-01-31"]),
    "seen": (pa.timestamp("us"), ["2026-03-01T12:00:00.000001", None, "1960-01-01T00:00:00", None]),
    "sold": (
        pa.timestamp("us", "UTC"),
        ["2026-03-01T11:00:00Z", None, None, "2020-02-29T23:59:59Z"],
    ),
    "brand": (pa.string(), ["Café 😀", "", None, "007"]),
    "tags": (pa.list_(pa.string()), [["men", "é"], [], None, ["women", None]]),
    "sizes": (pa.list_(pa.list_(pa.int64())), [[[1, 2], []], None, [[3]], [None]]),
}
TYPED_IDS = {"a": [1, 2, 3], "b": [1, 2, 3], "c": [1, 5, 0], "d": [7, 7, 7]}
WORDS = ["<|endoftext|>", "[UNK]", "Oslo", "New", "York", "City", "Lima", "Delhi"]


def item(one_id, subsets="", **fields):
    return {"id": one_id, "subsets": subsets.split(), "fields": fields}


def command(*arguments, files=None):
    for name, text in (files or {}).items():
        Path(name).write_text(text, encoding="utf-8")
    subprocess.run([sys.executable, "-m", "static_dist.launch", *arguments], check=True)


def typed(pending):
    """Parquet with a field of each type, and a subset from a condition."""
    columns = {
        name: pa.array(values).cast(kind) if pa.types.is_temporal(kind) else pa.array(values, kind)
        for name, (kind, values) in TYPED.items()
    }
    table = pa.table({"item": list(TYPED_IDS), "sid": list(TYPED_IDS.values()), **columns})
    pq.write_table(table, "items.parquet")
    flags = ["--vocab_size=8", f"--fields={','.join(TYPED)}", "--subset=deal=price < 10"]
    command("build", "--catalog=items.parquet", "--output=index", *flags)
    rows = [{name: values[row] for name, (_, values) in TYPED.items()} for row in range(4)]
    items = {
        name: item(one_id, "deal" * (name in "ad"), **row)
        for (name, one_id), row in zip(TYPED_IDS.items(), rows, strict=True)
    }
    if pending:  # d goes, e comes with d's values, and a and c trade theirs
        added = table.slice(3).set_column(0, "item", [["e"]]).set_column(1, "sid", [[[1, 6, 6]]])
        pq.write_table(added, "new.parquet")
        pq.write_table(table.take([2, 0]).set_column(0, "item", [["a", "c"]]).drop(["sid"]), "set.parquet")
        flags = ["--add=new.parquet", "--set=set.parquet", "--remove=gone.txt"]
        command("update", "--index=index", *flags, files={"gone.txt": "d\n"})
        items["e"] = items.pop("d") | {"id": [1, 6, 6]}
        items["a"] = item(TYPED_IDS["a"], **rows[2])
        items["c"] = item(TYPED_IDS["c"], "deal", **rows[0])
    changed = items["b"] | {"subsets": ["deal"], "fields": rows[1] | {"price": 2.5, "brand": "Bo"}}
    return {
        "items": items,
        "rules": [
            {"where": "price < $most AND list_contains(tags, 'men')", "values": {"most": 10}},
            {"where": "day < '2026-01-01' OR serial > 9223372036854775807"},
            {"where": "sold > '2021-01-01' OR seen IS NULL", "boost": "if(vegan, 1, 0) * weight"},
        ],
        "update": {
            "flags": ["--set=set.csv", "--remove=gone.txt"],
            "files": {"set.csv": "item,price,brand\nb,2.5,Bo\n", "gone.txt": "c\n"},
            "items": {"b": changed, "c": None},
        },
    }


def shop():
    """CSV with a model's tokens, a `--where`, a computed field, a subset on a column that is no field, and changes."""
    header = "sku,tokens,stock,price,age,tags\n"
    rows = "10,3 12,5,4.5,1,hair|wood\n11,3 13,0,9.5,1,hair\n12,4 11,2,30.5,99,\n13,9 18,1,8.5,99,vegan\n"
    flags = ["--item_column=sku", "--level_offsets=3,11", "--where=stock > 0", "--fields=stock,price"]
    flags += ["--field=tags=string_split(tags, '|')", "--subset=fresh=age < 7", "--subset=deal=price < 10"]
    flags += ["--catalog=items.csv", "--output=index", "--vocab_size=8"]
    command("build", *flags, files={"items.csv": header + rows})
    files = {
        "new.csv": header + "14,5 15,3,20.5,2,new\n",
        "set.csv": "sku,price\n12,7.5\n",
        "gone.txt": "13\n",
    }
    command("update", "--index=index", "--add=new.csv", "--set=set.csv", "--remove=gone.txt", files=files)
    return {
        "items": {
            10: item([0, 1], "deal fresh", stock=5, price=4.5, tags=["hair", "wood"]),
            12: item([1, 0], "deal", stock=2, price=7.5, tags=None),
            14: item([2, 4], "fresh", stock=3, price=20.5, tags=["new"]),
        },
        "rules": [{"where": "stock > 2", "boost": "ln(price)"}, {"subset": ["fresh", "deal"]}],
        "update": {
            "flags": ["--add=new.csv", "--set=set.csv", "--remove=gone.txt"],
            "files": {
                "new.csv": header + "15,10 18,4,1.5,99,a|b\n",
                "set.csv": "sku,price\n14,3.5\n",
                "gone.txt": "10\n",
            },
            "items": {
                10: None,
                14: item([2, 4], "deal fresh", stock=3, price=3.5, tags=["new"]),
                15: item([7, 7], "deal", stock=4, price=1.5, tags=["a", "b"]),
            },
        },
    }


def text():
    """Names in a tokenizer's tokens, with a field, and changes."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: token for token, word in enumerate(WORDS)}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:1])
    files = {"tokenizer.json": tokenizer.to_str()}
    rows = "name,people\nOslo,7\nNew York,200\nNew York City,83\n"
    flags = ["--tokenizer=tokenizer.json", "--end_token=0", "--fields=people", "--id_columns=name"]
    command("build", "--catalog=names.csv", "--output=index", *flags, files=files | {"names.csv": rows})
    changes = {"new.csv": "name,people\nLima,100\n", "gone.txt": "Oslo\n"}
    command("update", "--index=index", "--add=new.csv", "--remove=gone.txt", files=changes)
    return {
        "items": {
            "New York": item([3, 4], people=200),
            "New York City": item([3, 4, 5], people=83),
            "Lima": item([6], people=100),
        },
        "rules": [{"where": "people >= 100"}],
        "update": {
            "flags": ["--add=new.csv", "--tokenizer=tokenizer.json"],
            "files": files | {"new.csv": "name,people\nNew Delhi,2\n"},
            "items": {"New Delhi": item([3, 7], people=2)},
        },
    }


def write(path, make, *arguments):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record = make(*arguments)
        shutil.copytree("index", path, ignore=shutil.ignore_patterns("*lock"))
        index = sd.load_index("index")
        record |= {"types": dict(index.fields), "answers": answers.retrieved(index, record["rules"])}
    for holder in (record, record["update"]):  # JSON's keys cannot be integers
        holder["items"] = list(holder["items"].items())
    lines = json.dumps(record, indent=1, ensure_ascii=False)
    lines = re.sub(r"\n {3,}|\n  (?=[]}])", " ", lines)  # a line an item
    path.with_suffix(".json").write_text(lines + "\n", encoding="utf-8")


if __name__ == "__main__":
    tables = Path(sys.argv[1], "tables").resolve()
    write(tables / "typed", typed, False)
    write(tables / "typed-pending", typed, True)
    write(tables / "shop-pending", shop)
    write(tables / "text-pending", text)
