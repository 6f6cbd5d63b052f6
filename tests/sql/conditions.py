"""Random rows and conditions over every type of field, what they mean in plain Python, and each way to ask them."""

import csv
import datetime
import json
import math
import operator
import random
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import static_dist as sd
from static_dist._rules import Rule, RuleEvaluator

NOON = datetime.datetime(2026, 3, 31, 12)
TIMES = [NOON + datetime.timedelta(hours=hours) for hours in (0, 1, 11, 12, 17, 24)]
BRANDS = ["Caf\xe9", "Cafe\u0301", "o'neil", "Nike", "Nike Kids", "3.10", "3.1"]
POOLS = {
    "stock": [0, 1, 2, 5, -3],
    "views": [0, 0, 4, 10],
    "big": [0, 7, 2**63 + 1, 2**63 + 2],
    "small": [19.99, 0.1, 5.0, -2.5, math.nan],
    "price": [19.99, 0.1 + 0.2, 0.3, 100.0, -1e-7, math.nan],
    "fresh": [True, False],
    "brand": BRANDS,
    "day": [datetime.date(2026, 3, 31), datetime.date(2026, 4, 1), datetime.date(2025, 12, 9)],
    "seen": TIMES,
    "sold": [time.replace(tzinfo=datetime.UTC) for time in TIMES],
    "tags": [[], ["men"], ["women", "Cafe\u0301"], ["Caf\xe9", "men"]],
    "shops": [[], [1], [2, 12]],
}
_DECLARED = {"big": pa.uint64(), "small": pa.float32(), "price": pa.float64()}
_ORDERINGS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "<>": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def passing(index, **rule):
    """The items that a request's rule allows, found on the host."""
    contents = index.contents
    checked = Rule.checked(contents, **rule)
    found = RuleEvaluator.of(contents, None).values(checked)
    item_ids = []
    for edited, values in zip(contents.tries, found, strict=True):
        positions = np.arange(edited.trie.outline.num_items)
        item_ids += edited.trie.item_ids(positions[values.items.at(positions) > -np.inf]).tolist()
    return sorted(item_ids)


def random_rows(rng, numbers):
    return [
        {"item": f"i{n}", "sid": [n % 8, n // 8]}
        | {name: None if rng.random() < 0.15 else rng.choice(pool) for name, pool in POOLS.items()}
        for n in numbers
    ]


def save(rows, path):
    if path.suffix == ".parquet":
        columns = {name: pa.array([row[name] for row in rows], _DECLARED.get(name)) for name in rows[0]}
        pyarrow.parquet.write_table(pa.table(columns), path)
        return path
    zone = datetime.timezone(datetime.timedelta(hours=-7))
    rows = [row | {"sold": row["sold"] and row["sold"].astimezone(zone)} for row in rows]
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return path


def _meant(value, is_float32=False):
    """What Python should compare, in place of a field's value or a constant."""
    if isinstance(value, list):
        return list(map(_meant, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value)
    if isinstance(value, datetime.date):
        return datetime.datetime.fromisoformat(value.isoformat()).replace(tzinfo=None)
    if isinstance(value, float) and math.isnan(value):
        return None
    return float(np.float32(value)) if is_float32 and value is not None else value


def _sql(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_sql, value))}]"
    if isinstance(value, datetime.date):
        return f"{'TIMESTAMPTZ' if isinstance(value, datetime.datetime) else 'DATE'} '{value}'"
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)


def _ratio(clicks, views):
    return clicks / views if views else None if clicks == 0 else math.copysign(math.inf, clicks)


def _log(number):
    return math.log(number) if number > 0 else -math.inf if number == 0 else None


_COMPUTED = {
    "stock / views": (("stock", "views"), _ratio),
    "stock // views": (("stock", "views"), lambda stock, views: int(stock / views) if views else None),
    "stock % views": (("stock", "views"), lambda stock, views: math.fmod(stock, views) if views else None),
    "ln(stock)": (("stock",), _log),
    "sqrt(price)": (("price",), lambda price: math.sqrt(price) if price >= 0 else None),
    "hour(sold)": (("sold",), lambda time: time.hour),
    "length(brand)": (("brand",), len),
    "len(tags)": (("tags",), len),
}


class Condition:
    """`constants` and `bound`, with its `values`, are the same condition. `holds` is true, false or None."""

    def __init__(self, seed, has_float32):
        self._rng = random.Random(seed)
        self._float32 = "small" if has_float32 else None
        self.values = {}
        template, self.holds = self._logic(depth=2)
        self.constants = template.format_map({name: _sql(value) for name, value in self.values.items()})
        self.bound = template.format_map({name: f"${name}" for name in self.values})

    def _logic(self, depth):
        word = self._rng.choice(["", "NOT", "AND", "OR"]) if depth else ""
        if not word:
            return self._test()
        text, first = self._logic(depth - 1)
        if word == "NOT":
            return f"NOT ({text})", lambda row: None if first(row) is None else not first(row)
        other, second = self._logic(depth - 1)
        decides = word == "OR"

        def holds(row):
            both = (first(row), second(row))
            return decides if decides in both else None if None in both else not decides

        return f"({text}) {word} ({other})", holds

    def _place(self, value):
        name = "nN"[len(self.values) % 2] + str(len(self.values) // 2)  # names differ only in case
        self.values[name] = value
        return f"{{{name}}}"

    def _constant(self, name, as_text):
        """One to compare the field with: as it is given, and as it is meant."""
        pick = self._rng.choice
        if name in ("day", "seen", "sold"):
            time = pick(TIMES).replace(tzinfo=datetime.UTC)
            zoned = time.astimezone(datetime.timezone(datetime.timedelta(hours=pick([2, -8]))))
            texts = [zoned.isoformat(), zoned.isoformat(timespec="minutes"), f"{time:%Y-%m-%d %H:%M}"]
            if pick([True, False]):
                return pick(texts) if as_text else zoned, _meant(time)
            return str(time.date()) if as_text else time.date(), _meant(time.date())
        pool = POOLS.get(name, [0, 1, 4, 12])
        pool = [entry for each in pool for entry in each] if name in ("tags", "shops") else pool
        extra = [1.4, 0.2] if name not in ("brand", "tags", "fresh", "big") else []
        value = pick([each for each in [*pool, *extra] if _meant(each) is not None])
        value = "Nike" if name == "brand" and value[0] == "3" and not as_text else value
        return str(value) if as_text else value, _meant(value, name == self._float32)

    def _test(self):
        rng = self._rng
        text = rng.choice([*POOLS, *_COMPUTED])
        names, compute = _COMPUTED.get(text, ((text,), lambda value: value))

        def value_of(row):
            given = [_meant(row[name], name == self._float32) for name in names]
            return None if None in given else compute(*given)

        def unless_null(test):
            return lambda row: None if value_of(row) is None else test(value_of(row))

        form = rng.choice(["compare", "compare", "between", "in", "null"])
        as_text = rng.random() < 0.4
        given, meant = self._constant(text, as_text)
        if form == "null":
            is_float = text in ("small", "price", "stock / views", "sqrt(price)")
            return f"isnan({text})" if is_float else f"{text} IS NULL", lambda row: value_of(row) is None
        if text in ("tags", "shops"):
            return f"{self._place(given)} IN {text}", unless_null(lambda entries: meant in entries)
        second, also = self._constant(text, as_text)
        if form == "in" and (type(given) is type(second) or text in ("stock", "price", "small")):
            return f"{text} IN {self._place([given, second])}", unless_null(
                lambda value: value in (meant, also)
            )
        is_name = text == "brand" and as_text  # ordered against '3.1', text is read as numbers
        if form == "between" and not is_name:
            between = f"{text} BETWEEN {self._place(given)} AND {self._place(second)}"
            return between, unless_null(lambda value: meant <= value <= also)
        sign = rng.choice(["=", "<>"] if is_name else list(_ORDERINGS))
        return f"{text} {sign} {self._place(given)}", unless_null(
            lambda value: _ORDERINGS[sign](value, meant)
        )


def check_every_way(folder, suffix, seed, count):
    rng = random.Random(seed)
    rows = random_rows(rng, range(40))
    conditions = {f"s{n}": Condition(f"{seed} {n}", has_float32=suffix == "parquet") for n in range(count)}
    subsets = {name: condition.constants for name, condition in conditions.items()}
    path = save(rows, folder / f"items.{suffix}")

    def expected(condition):
        return sorted(row["item"] for row in rows if condition.holds(row))

    def check(index):
        for name, condition in conditions.items():
            wanted = expected(condition)
            assert passing(index, subset=name) == wanted, condition.constants
            assert passing(index, where=condition.constants) == wanted, condition.constants
            assert passing(index, where=condition.bound, values=condition.values) == wanted, (
                condition.constants
            )

    for condition in conditions.values():
        kept = sd.read_catalog(path, where=condition.constants, id_columns="sid")
        found = sorted(item for chunk in kept for item in chunk.item_ids.tolist())
        assert found == expected(condition), condition.constants
    index = sd.build_index(sd.read_catalog(path, subsets=subsets, fields=list(POOLS), id_columns="sid"), 8)
    check(index)

    added = random_rows(rng, range(40, 43))  # so few that their own types would be guessed wrongly
    more = save(added, folder / f"more.{rng.choice(['csv', 'jsonl'])}")
    index = index.update(add=sd.read_catalog(more, like=index))
    changed = random_rows(rng, [*range(0, 40, 3), 41])
    index = index.update(set_fields={name: {row["item"]: row[name] for row in changed} for name in POOLS})
    rows = list({row["item"]: row for row in [*rows, *added, *changed]}.values())
    check(index)
