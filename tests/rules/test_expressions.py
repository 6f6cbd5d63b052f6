"""What a stranger's expression may do, and how all else is refused. Nothing here needs a device."""

import datetime
import math
import sys
import unicodedata

import duckdb
import numpy as np
import pytest

import static_dist as sd
from static_dist._rules import Rule, RuleEvaluator, _values
from static_dist._sql import _database, _guard
from tests.support import ROOT

DAY = datetime.date(2026, 4, 1)
FIELDS = {
    "price": [5.0, 20.0, None, 40.0],
    "stock": [0, 2, 5, 0],
    "brand": ["Acme", "o'neil", None, "1"],
    "tags": [["vegan"], [], ["new", "vegan"], None],
    "released": [DAY + datetime.timedelta(days) for days in (0, 10, 20, 400)],
}


@pytest.fixture(scope="module")
def index():
    return sd.build_index([[0], [1], [2], [3]], 4, fields=FIELDS)


def values_of(index, **rule):
    contents = index.contents
    checked = Rule.checked(contents, **rule)
    [values] = RuleEvaluator.of(contents, None).values(checked)
    return values.items.at(np.arange(contents.outline.num_items)).tolist()


@pytest.mark.parametrize(
    ("where", "values", "passing"),
    [
        ("PRICE BETWEEN 5 AND $most -- a comment", {"most": np.float32(20)}, [0, 1]),
        ("NOT price < 10", None, [1, 3]),
        ("\ufeffNOT\xa0price\u3000<\u200b10 AND len('a\u3000\u200cb') = 4", None, [1, 3]),
        ("CASE\xa0WHEN brand = 'Acme' THEN true END AND 'a\xa0b' <> 'a b'", None, [0]),
        ("price IS NULL OR stock NOT IN (0, 5)", None, [1, 2]),
        ("brand = $name", {"name": "o'neil"}, [1]),
        ("brand = $name", {"name": "x' OR true --"}, []),
        ("brand IN $names", {"names": ("1", "Acme")}, [0, 3]),
        ("brand IN $names", {"names": []}, []),
        ("stock IN $counts", {"counts": np.array([2, 5])}, [1, 2]),
        ("brand ILIKE '%c%m%' OR regexp_matches(brand, $pattern)", {"pattern": r"^\d$"}, [0, 3]),
        ("brand NOT LIKE 'A%' AND trim(upper(brand)) <> 'é (case'", None, [1, 3]),
        ("list_has_any(tags, ['new', $tag]) AND tags[1] = 'new'", {"tag": "sale"}, [2]),
        ("released > $since", {"since": "2026-04-15"}, [2, 3]),
        ("released > $since::DATE - INTERVAL 7 DAY", {"since": "2026-04-15"}, [1, 2, 3]),
        ("date_diff('day', $since, released) = 10 OR year(released) = 2027", {"since": DAY}, [1, 3]),
        ("released < $until", {"until": np.datetime64("2026-04-02T00:00:00.000000000")}, [0]),
        ("CASE stock WHEN 0 THEN CASE brand WHEN '1' THEN true END ELSE $rest END", {"rest": False}, [3]),
        ("(price::DECIMAL(6, 2) > 10) IS TRUE", None, [1, 3]),
        ("coalesce(tags, []) = [] OR tags = ['vegan']", None, [0, 1, 3]),
        ("released >= $at", {"at": datetime.datetime.fromisoformat("2026-04-21T02:00+02:00")}, [2, 3]),
        ("stock IN $counts", {"counts": [2**63, -1, 2, None]}, [1]),
        ("stock IN $counts OR brand = $none", {"counts": [0.5, 5], "none": None}, [2]),
        ("true", None, [0, 1, 2, 3]),
    ],
)
def test_conditions(index, where, values, passing):
    assert values_of(index, where=where, values=values) == [
        0 if n in passing else -math.inf for n in range(4)
    ]


def test_null_is_no_boost_and_minus_infinity_rules_out(index):
    assert values_of(index, boost="0.5 * price") == [2.5, 10, 0, 20]
    assert values_of(index, boost="if(stock > 0, stock // 5, $never)", values={"never": -math.inf}) == [
        -math.inf,
        0,
        1,
        -math.inf,
    ]
    assert values_of(index, boost="NULL") == values_of(index, boost="0 / stock") == [0] * 4


@pytest.mark.parametrize(("boost", "left"), [("10 // stock", [5, 2]), ("10 / stock", [5, 2])])
def test_an_item_that_is_ruled_out_cannot_make_a_boost_fail(index, boost, left):
    expected = [-math.inf, *left, -math.inf]
    assert values_of(index, where="stock > 0", boost=boost) == expected
    assert values_of(index.update(remove=[0, 3]), boost=boost) == expected
    assert values_of(index, allow=[1, 2], boost=boost) == expected


def nested(template, depth):
    text = "stock"
    for _ in range(depth):
        text = template.format(text)
    return text


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"where": "prise < 3"}, "where: .*'prise'.*price"),
        ({"where": "items IS NULL"}, "where: .*'items'"),
        ({"where": "items.price > 1"}, "a field's name alone"),
        ({"where": "price"}, "where must give true or false for each item, not DOUBLE"),
        ({"boost": "brand"}, "boost must give a number for each item, not VARCHAR"),
        ({"boost": "stock > 0"}, "boost must give a number"),
        ({"where": "price < brand"}, "where fails"),
        (
            {"where": "price < $most", "values": {"most": "cheap"}},
            "where: 'cheap' is not a number, which price is",
        ),
        ({"where": "price <"}, "not one SQL expression"),
        ({"where": "price < 3 stock"}, "where"),
        ({"where": ""}, "must be an SQL expression"),
        ({"where": 1}, "must be an SQL expression"),
        ({"where": "true\0"}, "NUL"),
        ({"where": "brand = '\ud800'"}, "surrogate"),
        # One expression, and nothing else.
        ({"where": "true, true"}, "one expression"),
        ({"where": "true; SELECT 1"}, "one expression"),
        ({"where": "true FROM items UNION SELECT true"}, "one expression"),
        ({"where": "DISTINCT true"}, "one expression"),
        ({"where": "true) OR (true"}, "not one SQL expression"),
        ({"where": "price > (SELECT 1)"}, "subquery is not allowed"),
        ({"where": "COLUMNS(*) > 1"}, "star is not allowed"),
        ({"boost": "row_number() OVER ()"}, "is not allowed"),
        ({"boost": "sum(price)"}, "'sum' is not allowed"),
        ({"boost": "unnest([1, 2])"}, "'unnest' is not allowed"),
        ({"boost": "random()"}, "'random' is not allowed"),
        ({"where": "current_setting('threads') > 0"}, "'current_setting' is not allowed"),
        ({"where": "brand.lower() = 'a'"}, "nothing before its name"),
        # The clock.
        ({"where": "age(released) > INTERVAL 1 DAY"}, r"age is not allowed; use now\(\)"),
        ({"where": "CURRENT_TIME IS NULL"}, "current_time is not allowed"),
        ({"where": "released < 'now'::TIMESTAMP"}, "where: 'now' is not a date"),
        # Size.
        ({"where": "true" + " " * 5000}, "the most is 4,096"),
        ({"boost": nested("({})", 1000)}, "nested more than 32"),
        ({"boost": "+".join(["1"] * 2000)}, "nested more than 32|not one SQL expression"),
        ({"boost": nested("nullif({}, 1)", 25)}, "too large"),
        ({"where": nested("({} BETWEEN 0 AND 1)", 25)}, "too large"),
        ({"boost": nested("CASE {} WHEN 1 THEN 1 WHEN 2 THEN 2 END", 25)}, "a CASE cannot stand"),
        *(
            (
                {"boost": nested(f"CASE {name} + {{}} WHEN 1 THEN 1 WHEN 2 THEN 2 END", 8)},
                "a CASE cannot stand",
            )
            for name in ("a.when", "a. /* */ when", "$when", "whené", "(SELECT 1 AS when)", "'éééé when'")
        ),
        (
            {"boost": "/* ' */" + nested("CASE\xa0{} WHEN 1 THEN 1 WHEN 2 THEN 2 END", 8) + "/* ' */"},
            "has a no-break space",
        ),
        ({"where": "repeat(brand, 1000000000) = ''"}, "'repeat' is not allowed"),
        ({"where": "brand || brand = ''"}, "is not allowed"),
        ({"where": "len([tags, tags]) = 1"}, "only constants and values"),
        ({"where": "if(stock > 0, ['a'], NULL)::VARCHAR = ''"}, "may only be compared"),
        ({"where": "brand::INT[99999] IS NULL"}, "a cast to"),
        ({"where": "brand LIKE '%a%a%a%a_'"}, "LIKE pattern"),
        ({"where": "brand LIKE $p", "values": {"p": "%a%a%a%a_"}}, "LIKE pattern"),
        ({"where": "regexp_matches('a', brand)"}, "a pattern must be a constant"),
        ({"where": "len(if(stock > 0, $all, NULL)) > 0", "values": {"all": [1]}}, r"\$all is a list"),
        # Values.
        ({"where": "price < $most"}, r"where uses \$most, which is not in values"),
        ({"where": "price < 3", "values": {"most": 1}}, "values has 'most', but neither"),
        ({"values": {"most": 1}}, "values has 'most', but neither"),
        ({"where": "price < ?"}, "give each value a name"),
        ({"where": "price < $a", "values": [1]}, "values must map names"),
        ({"where": "price < $a", "values": {"a": {"b": 1}}}, "must be a number, a text"),
        ({"where": "price < $a", "values": {"a": 10**30}}, "does not fit 64 bits"),
        ({"where": "brand = $a", "values": {"a": "x" * 2000}}, "the most is 1,024"),
        ({"where": "brand IN $a", "values": {"a": ["x", 1]}}, "mixes int and str"),
        ({"where": "stock IN $a", "values": {"a": range(10**9)}}, "more than 10,000 entries"),
        # Boosts that are no number.
        ({"boost": "1 / (stock - 2)"}, "boost is inf for the item 1"),
        ({"boost": "price * 1e37"}, r"boost is 5e\+37 for the item 0"),
        ({"boost": "price * -1e37"}, "from -1000 to 1000"),
        ({"boost": "if(stock > 2, 1e9, 0)"}, "item 2.*lose the model's order"),
    ],
)
def test_refusals(index, rule, message):
    with pytest.raises(ValueError, match=message):
        values_of(index, **rule)


def test_nothing_that_duckdb_reads_as_a_space_hides_a_nested_case(index):
    """The parser copies such a CASE for every WHEN, so a kilobyte of them would take all the memory."""
    codes = range(1, sys.maxunicode + 1)
    blanks = [
        chr(code) for code in codes if unicodedata.category(chr(code)) in ("Zs", "Zl", "Zp", "Cf", "Cc")
    ]
    parse = (
        "SELECT blank, json_serialize_sql('SELECT NOT' || blank || 'stock') FROM unnest(?) AS given(blank)"
    )
    spaces = [blank for blank, tree in duckdb.execute(parse, [blanks]).fetchall() if "OPERATOR_NOT" in tree]
    assert " " in spaces
    for space in spaces:
        with pytest.raises(ValueError, match="a CASE cannot stand"):
            values_of(index, boost=nested(f"CASE{space}{{}} WHEN 1 THEN 1 WHEN 2 THEN 2 END", 3))


def test_no_expression_reaches_a_file(index, tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("brand\nAcme\n")
    for where in (
        f"brand IN (SELECT brand FROM read_csv('{path}'))",
        f"brand IN (FROM '{path}')",
        f"read_text('{path}') IS NULL",
        f"true FROM '{path}',",
        f"true; COPY (SELECT 1) TO '{path}'; SELECT 1",
    ):
        with pytest.raises(ValueError, match=r"^where"):
            values_of(index, where=where)
    assert path.read_text() == "brand\nAcme\n"


@pytest.mark.parametrize(
    "statement", ["FROM read_csv('{}')", "COPY (SELECT 1) TO '{}'", "SET preserve_insertion_order = false"]
)
def test_the_database_itself_refuses_files_and_settings(tmp_path, statement):
    path = tmp_path / "notes.csv"
    path.write_text("brand\nAcme\n")
    with pytest.raises(ValueError, match=r"disabled|locked"), _database.connection("where", 60) as connection:
        connection.execute(statement.format(path)).fetchall()
    assert path.read_text() == "brand\nAcme\n"


def test_an_expression_is_stopped_when_its_time_is_up(monkeypatch):
    count = 200_000
    index = sd.build_index(np.zeros((count, 1), np.uint8), 2, fields={"stock": np.arange(count)})
    monkeypatch.setattr(_values, "BASE_SECONDS", 0.01)
    monkeypatch.setattr(_values, "SECONDS_AN_ITEM", 0)
    where = " OR ".join(f"list_position($none, stock + {number}) > 0" for number in range(20))
    with pytest.raises(ValueError, match=r"where ran for more than 0\.01 s"):
        values_of(index, where=where, values={"none": list(range(-10_000, 0))})
    monkeypatch.undo()
    assert values_of(index, where="stock = 1")[:3] == [-math.inf, 0, -math.inf]


def test_the_time_to_bind_an_expression_counts_too(index, monkeypatch):
    monkeypatch.setattr(_values, "BASE_SECONDS", 0.01)
    with pytest.raises(ValueError, match=r"where ran for more than 0\.01 s"):
        values_of(index, where=nested("({0} % {0})", 8) + " > 0")


def test_rows_keep_their_order_over_threads_blocks_and_pending_changes(monkeypatch):
    count = 600_000
    monkeypatch.setattr(_database, "_BLOCK_ROWS", 400_000)
    index = sd.build_index(np.zeros((count, 1), np.uint8), 2, fields={"number": np.arange(count)})
    index = index.update(set_fields={"number": {7: -1, 300_000: -2}})
    expected = np.arange(count)
    expected[[7, 300_000]] = [-1, -2]
    np.testing.assert_array_equal(values_of(index, boost="number / 1024"), expected / 1024)


def test_every_allowed_function_is_documented_and_is_a_pure_scalar():
    manual = (ROOT / "docs/rules.md").read_text()
    named = sorted(filter(str.isidentifier, _guard.FUNCTIONS))
    written_otherwise = [name for name in named if name.startswith("to_") or name == "list_value"]
    assert [name for name in named if f"`{name}`" not in manual] == written_otherwise
    listed = (
        "SELECT function_name, function_type, stability, parameter_types::VARCHAR FROM duckdb_functions()"
    )
    for name, kind, stability, types in duckdb.connect().execute(listed).fetchall():
        if name in _guard.FUNCTIONS:
            assert kind in ("scalar", "macro") and stability != "VOLATILE", name
            assert stability != "CONSISTENT_WITHIN_QUERY" or "TZ" in types or "TIME ZONE" in types, name
