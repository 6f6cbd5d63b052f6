"""Fields keep the values that plain dictionaries have, through builds, updates, saves and compactions."""

import datetime
import decimal
import json
import pickle
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import static_dist as sd
from static_dist._index import _column
from tests.index.test_disk_build import build
from tests.support import ROOT, fields_of

DAY = datetime.date(2026, 4, 1)
NOON = datetime.datetime(2026, 4, 1, 12)
CHOICES = {
    "price": ("DOUBLE", [0.0, 19.99, -1e300]),
    "stock": ("BIGINT", [0, 7, -(2**63)]),
    "sold out": ("BOOLEAN", [True, False]),
    "brand": ("VARCHAR", ["", "Acme", "é\0東京" * 9]),
    "added": ("DATE", [DAY, datetime.date(1900, 1, 1)]),
    "seen": ("TIMESTAMP", [NOON, NOON.replace(microsecond=5)]),
    "sent": ("TIMESTAMP WITH TIME ZONE", [NOON.replace(tzinfo=datetime.UTC)]),
    "tags": ("VARCHAR[]", [["vegan", None, ""], [], ["new"]]),
    "paths": ("BIGINT[][]", [[[1, 2], None, []], [], [[3]]]),
}
NAMES = list(CHOICES)


def draw_rows(rng, item_ids, varying):
    """The first has a value in every field, and so decides the types."""
    rows = []
    for item_id in item_ids:
        row = {
            name: rng.choice([*values, None]) if rows else values[0] for name, (_, values) in CHOICES.items()
        }
        rows.append(
            row | {"item": item_id, "id": rng.choices([1, 2, 3], k=rng.randint(1, 3) if varying else 3)}
        )
    return rows


def columns(rows):
    return {name: [row[name] for row in rows] for name in NAMES}


def check(index, rows):
    """Every row stands at its position, beside its own ID and item id."""
    contents = index.contents
    found = []
    for number, part in enumerate(contents.tries):
        positions = np.arange(part.trie.outline.num_items)
        table = contents.field_table(number, NAMES)
        table.validate(full=True)
        for values, item_id, one_id, sets in zip(
            table.to_pylist(),
            part.trie.item_ids(positions).tolist(),
            part.trie.ids(positions).tolist(),
            part.item_sets(positions),
            strict=True,
        ):
            if sets:
                found.append(values | {"item": item_id, "id": list(filter(None, one_id))})
    assert index.fields == {name: kind for name, (kind, _) in CHOICES.items()}
    assert sorted(found, key=place_of) == sorted(rows, key=place_of)
    lowest = {row["item"]: row for row in sorted(rows, key=place_of)[::-1]}
    plain = ["price", "brand", "tags", "paths", "sold out"]
    assert fields_of(index, list(lowest), plain) == [
        {name: row[name] for name in plain} for row in lowest.values()
    ]


def place_of(row):
    return row["item"], row["id"]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))]
)
def test_fields_follow_a_list_of_dictionaries(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(_column, "_BLOCK_ROWS", 8)
    monkeypatch.setattr(_column, "_ROWS_PER_SLICE", 4)
    monkeypatch.setattr(_column, "_BYTES_AT_ONCE", 900)
    rng = random.Random(seed)
    varying = seed % 2 == 1
    name = str if seed % 4 in (1, 2) else int
    rows = draw_rows(rng, [name(rng.randrange(40)) for _ in range(50)], varying)  # some have several IDs
    options = {"end_token": 0, "max_length": 3} if varying else {}
    ids = [row["id"] for row in rows]
    index = sd.build_index(ids, 4, item_ids=[row["item"] for row in rows], fields=columns(rows), **options)
    for step in range(8):
        check(index, rows)
        removed = {rng.choice(rows)["item"] for _ in range(2)}
        added = draw_rows(rng, [name(rng.randrange(60)) for _ in range(4)], varying)
        rows = [row for row in rows if row["item"] not in removed | {new["item"] for new in added}] + added
        changes = {
            field: {rng.choice(rows)["item"]: rng.choice([*CHOICES[field][1], None]) for _ in range(9)}
            for field in rng.sample(NAMES, 4)
        }
        rows = [
            row | {field: new[row["item"]] for field, new in changes.items() if row["item"] in new}
            for row in rows
        ]
        index = index.update(
            remove=removed,
            add=[row["id"] for row in added],
            item_ids=[row["item"] for row in added],
            fields=columns(added),
            set_fields=changes,
        )
        if step % 2:
            index.save(tmp_path)
            index = (
                pickle.loads(pickle.dumps(sd.load_index(tmp_path))) if step == 5 else sd.load_index(tmp_path)
            )
        if step == 3:
            index.compact().save(tmp_path / ".in-memory")
            index = sd.compact_index(tmp_path)
            assert index.loaded_as.digest == sd.load_index(tmp_path / ".in-memory").loaded_as.digest
    check(index, rows)


@pytest.mark.parametrize(("run_rows", "varying"), [(40, False), (1000, True)])
def test_the_build_on_disk_gives_the_same_bytes(tmp_path, run_rows, varying):
    rows = draw_rows(random.Random(0), range(90), varying)
    options = {"end_token": 0} if varying else {}
    chunks = [
        ([row["id"] for row in part], None, None, columns(part)) for part in (rows[:7], rows[7:8], rows[8:])
    ]
    index = build(chunks, tmp_path / "disk", run_rows, 4, **options)
    check(index, rows)
    sd.build_index([row["id"] for row in rows], 4, fields=columns(rows), **options).save(tmp_path / "memory")
    assert index.loaded_as.digest == sd.load_index(tmp_path / "memory").loaded_as.digest


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (np.array([19.99, np.nan], np.float32), "FLOAT", [19.99, None]),
        ([1, 2.5], "DOUBLE", [1.0, 2.5]),
        ([float("inf"), float("nan")], "DOUBLE", [None, None]),
        (np.array([3, 200], np.uint8), "BIGINT", [3, 200]),
        ([2**64 - 1, None], "UBIGINT", [2**64 - 1, None]),
        (np.ma.array([1, 2], mask=[True, False]), "BIGINT", [None, 2]),
        ([decimal.Decimal("19.99"), None], "DOUBLE", [19.99, None]),
        (np.array(["a", "bc"]), "VARCHAR", ["a", "bc"]),
        (["a", float("nan")], "VARCHAR", ["a", None]),
        (pa.array(["a", None]).dictionary_encode(), "VARCHAR", ["a", None]),
        (pa.chunked_array([["x", "a"], ["b"]])[1:], "VARCHAR", ["a", "b"]),
        ([None, None], "VARCHAR", [None, None]),
        ([[], None], "VARCHAR[]", [[], None]),
        (np.array([[1, 2], [3, 4]]), "BIGINT[]", [[1, 2], [3, 4]]),
        ([[0.5, float("nan")], np.array([2.0])], "DOUBLE[]", [[0.5, None], [2.0]]),
        (np.array(["2026-04-01", "NaT"], "datetime64[D]"), "DATE", ["2026-04-01", None]),
        (
            np.array(["2026-04-01T12:00:00.000001999", "NaT"], "M8[ns]"),
            "TIMESTAMP",
            ["2026-04-01T12:00:00.000001", None],
        ),
        (
            [datetime.datetime.fromisoformat("2026-04-01T12:00+02:00"), None],
            "TIMESTAMP WITH TIME ZONE",
            ["2026-04-01T10:00:00Z", None],
        ),
    ],
)
def test_values_as_callers_have_them(values, kind, expected):
    index = sd.build_index([[2], [1]], fields={"x": values})
    assert index.fields == {"x": kind}
    assert json.loads(json.dumps(fields_of(index, [0, 1, 9, "?"], ["x"]))) == [
        {"x": x} for x in [*expected, None, None]
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": [1]}, "x has 1 values for 2 rows"),
        ({"x": [1, "a"]}, "row 1: 'a' cannot be a value of the field x"),
        ({"x": [{"a": 1}, None]}, "x holds struct"),
        ({"x": [b"a", b"b"]}, "x holds binary"),
        ({"x": ["a", "\ud800"]}, "row 1: .* cannot be a value"),
        ({"x": [DAY, NOON]}, "row 1: datetime.* cannot be a value"),
        ({"x": [[DAY], [NOON]]}, "row 1: .* cannot be a value"),
        ({"x": "ab"}, "must be a list or an array"),
        ({"x": [1, 2], "X": [1, 2]}, "given twice"),
        ({"": [1, 2]}, "name must be text"),
        (["x"], "must map each field's name"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        sd.build_index([[1], [2]], fields=fields)


@pytest.fixture
def shop():
    fields = {"price": [5.0, 7.5], "stock": [1, 0], "added": [DAY, None]}
    return sd.build_index([[1], [2]], 8, item_ids=["a", "b"], fields=fields)


def test_new_values_take_the_type_of_their_field(shop):
    changed = shop.update(set_fields={"PRICE": {"a": 3}, "stock": {"a": 4.0}, "added": {"a": "2027-01-02"}})
    assert fields_of(changed, ["a"], ["price", "stock", "added"]) == [
        {"price": 3, "stock": 4, "added": "2027-01-02"}
    ]
    assert fields_of(shop, ["a"], ["price"]) == [{"price": 5}]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"set_fields": {"prise": {"a": 1}}}, "unknown field 'prise'; the index has price, stock, added"),
        ({"set_fields": {"price": {"c": 1}}}, "the item 'c' is not in the index"),
        ({"set_fields": {"price": {"a": 1}}, "remove": ["a"]}, "the item 'a' is not in the index"),
        (
            {"set_fields": {"stock": {"a": 1, "b": 1.5}}},
            "item 'b': 1.5 does not fit the field stock, which is BIGINT",
        ),
        ({"set_fields": {"price": {"a": "5"}}}, "does not fit the field price"),
        ({"set_fields": {"stock": {"a": True}}}, "does not fit the field stock"),
        ({"set_fields": {"added": {"a": NOON}}}, "does not fit the field added"),
        ({"set_fields": {"added": {"a": "02/11/2026"}}}, "does not fit the field added"),
        ({"set_fields": {"price": [1, 2]}}, "must map item ids"),
        ({"fields": {"price": [1]}}, "needs add"),
        ({"add": [[3]], "item_ids": ["c"], "fields": {"price": [1]}}, "no values for stock, added"),
    ],
)
def test_bad_changes_are_refused(shop, changes, message):
    with pytest.raises(ValueError, match=message):
        shop.update(**changes)


def test_an_index_without_fields_takes_none():
    with pytest.raises(ValueError, match="unknown field 'price'; the index has none"):
        sd.build_index([[1]], 8).update(add=[[2]], fields={"price": [1]})


def test_a_change_copies_and_writes_only_what_it_touches(tmp_path):
    count = 3 * _column._BLOCK_ROWS
    ids = np.stack(np.divmod(np.arange(count), 512), 1)
    sd.build_index(ids, fields={"price": np.arange(count) / 2, "stock": np.ones(count, int)}).save(tmp_path)
    before = sd.load_index(tmp_path).contents
    files = set(tmp_path.rglob("*.bin"))
    after = sd.update_index(tmp_path, set_fields={"price": {count - 1: -1}}).contents
    assert sum(path.stat().st_size for path in set(tmp_path.rglob("*.bin")) - files) < 100
    assert after.num_added == 0
    assert after.field_version(0, "stock") == before.field_version(0, "stock")
    assert after.field_version(0, "price") != before.field_version(0, "price")
    assert after.field_version(0, "price") == sd.load_index(tmp_path).contents.field_version(0, "price")
    stored = after.built.trie.arrays["field0.values"]
    assert not stored._verified.any()
    untouched, copied = after.field_table(0, ["price"])["price"].chunks
    assert np.shares_memory(untouched.to_numpy(), stored[:])
    assert (len(copied), copied[-1].as_py()) == (_column._BLOCK_ROWS, -1)


def test_a_damaged_field_is_found(tmp_path, shop):
    shop.save(tmp_path)
    [path] = tmp_path.glob("*/field0.values.bin")
    path.write_bytes(bytes(16))
    for read in (lambda index: fields_of(index, ["a"], ["price"]), lambda index: index.summary(verify=True)):
        with pytest.raises(sd.DamagedIndexError, match=r"field0\.values"):
            read(sd.load_index(tmp_path))


def test_a_subset_follows_the_fields_in_its_condition(tmp_path):
    (tmp_path / "a.csv").write_text("item,sid,price,stock\na,1 1,5,1\nb,2 2,20,1\nc,3 3,5,1\n")
    catalog = sd.read_catalog(
        tmp_path / "a.csv", fields=["price", "stock"], subsets={"deal": "price < 10 AND stock > 0"}
    )
    index = sd.build_index(catalog, 8).update(
        add=[[4, 4]],
        item_ids=["d"],
        fields={"price": [5], "stock": [0]},
        set_fields={"price": {"a": None, "b": 9}, "stock": {"d": 2}},
        leave={"deal": ["c"]},
    )
    assert index.contents.items(np.array([[1, 1], [2, 2], [3, 3], [4, 4]]), subset_bits=[1]) == [
        [],
        ["b"],
        [],
        ["d"],
    ]


SHARED_BUILD = """
import os, random, sys
from tests.index.test_fields import build, columns, draw_rows
rows = draw_rows(random.Random(0), range(300), False)
child = os.fork()
build([([row["id"] for row in rows], None, None, columns(rows))], sys.argv[1], 60, 4)
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.slow
def test_two_processes_share_a_build(tmp_path):
    subprocess.run([sys.executable, "-W", "ignore", "-c", SHARED_BUILD, tmp_path], cwd=ROOT, check=True)
    check(sd.load_index(tmp_path), draw_rows(random.Random(0), range(300), False))


WITHOUT_THE_EXTRA = """
import sys
sys.modules["pyarrow"] = sys.modules["duckdb"] = None
import numpy as np, static_dist as sd
from static_dist import sharding
index = sd.load_index(sys.argv[1])
index.save(sys.argv[1] + "/.copy")
constraint = sharding.place(index)
result = sd.beam_search(lambda _, cache, tokens, at: (np.zeros((*tokens.shape, 8), "f"), cache), None, (), constraint,
                        np.zeros((1, 8), "f"), beam_size=3)
print(constraint.items(result.tokens), index.summary(verify=True).num_items, list(index.fields))
"""


@pytest.mark.slow
def test_the_core_install_opens_and_searches(tmp_path, shop):
    fields = {"price": [1], "stock": [1], "added": [None]}
    shop.update(add=[[3]], item_ids=["c"], fields=fields, set_fields={"price": {"a": 2}}).save(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_EXTRA, tmp_path], cwd=ROOT, text=True)
    assert output == "[[['a'], ['b'], ['c']]] 3 ['price', 'stock', 'added']\n"
