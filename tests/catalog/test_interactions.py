"""Interactions come out by user and time, however they were saved."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from static_dist._catalog import read_interactions


def sequences(paths, columns=None, **options):
    found = read_interactions(paths, columns or {}, **options)
    by_user = {}
    for user, item in zip(found.users, found.items, strict=True):
        by_user.setdefault(found.user_ids[user], []).append(found.item_ids[item])
    assert (np.diff(found.users) >= 0).all()
    return by_user


def of_text(tmp_path, text, columns=None, **options):
    (tmp_path / "events.csv").write_text(text.replace(" / ", "\n") + "\n")
    return sequences(tmp_path / "events.csv", columns, **options)


@pytest.mark.parametrize("as_dates", [False, True])
def test_three_formats_together_equal_a_stable_sort(tmp_path, as_dates):
    rows = np.random.default_rng(0).integers(0, [9, 12, 15], (300, 3)).tolist()
    expected = {}
    for user, item, _ in sorted(dict.fromkeys(map(tuple, rows)), key=lambda row: row[2]):
        expected.setdefault(str(user), []).append(str(item))

    def time(hours):
        return datetime.datetime(2026, 1, 1) + datetime.timedelta(hours=hours) if as_dates else hours

    records = [{"user": user, "item": item, "time": time(hours)} for user, item, hours in rows]
    pq.write_table(pa.Table.from_pylist(records[:100]), tmp_path / "0.parquet")
    lines = ["{time};{user};{item}\n".format_map(record) for record in records[100:200]]
    (tmp_path / "1.csv").write_text("Timestamp;Customer ID;product_id\n" + "".join(lines) + ";;\n")
    (tmp_path / "2.jsonl").write_text("".join(json.dumps(each, default=str) + "\n" for each in records[200:]))
    (tmp_path / "3.csv").write_text("user,item,time\n")
    (tmp_path / "4.csv").touch()
    assert sequences(f"{tmp_path}/*") == expected


def test_zones_formats_and_named_columns(tmp_path):
    zoned = "user,item,time / u,007,2026-03-01T12:00:00Z / u,a,2026-03-01T13:00:00+02:00"
    assert of_text(tmp_path, zoned) == {"u": ["a", "007"]}
    day_first = "who,item,time / u,b,01/02/2026 / u,a,02/01/2026"
    assert of_text(tmp_path, day_first, {"user": "who"}, time_format="%d/%m/%Y") == {"u": ["a", "b"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user,item,time / u,a,01/02/2026", "line 2: the time '01/02/2026' is not a date.*--time_format"),
        ("user,item,time / u,a,1 /  / u,b,nan", "line 4: the time 'nan' is not a number"),
        ("user,item,time / u,a,1 / u,b,", "line 3: has no time"),
        ("user,item,time / u,a,1 / ,b,2", "line 3: has no user"),
        ("user,item,time / u,a,1 / u,,2", "line 3: has no item id"),
        ("user,item,time / u,1.0,1 / u,2.0,2", "floating-point"),
        ("user,item,order_date,ship_date / u,a,1,2", "set --time_column to one of order_date, ship_date"),
        ("who,item,time / u,a,1", "no column could be the user"),
        ("user,item,time", "no interactions"),
    ],
)
def test_what_is_refused(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        of_text(tmp_path, text)


def test_numbers_and_dates_cannot_be_put_in_order(tmp_path):
    (tmp_path / "0.csv").write_text("user,item,time\nu,a,20260101\n")
    (tmp_path / "1.csv").write_text("user,item,time\nu,b,2026-01-02\n")
    with pytest.raises(ValueError, match=r"numbers in .*0\.csv and dates in .*1\.csv"):
        sequences(f"{tmp_path}/*.csv")
