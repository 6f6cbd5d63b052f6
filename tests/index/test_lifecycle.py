"""Any sequence of builds, updates, compactions, saves and swaps leaves the items that a dictionary has."""

import collections
import dataclasses
import functools
import itertools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import static_dist as sd
from static_dist import sharding
from static_dist.launch import _cli
from tests.support import fields_of

WORDS = ["<end>", "a", "b", "c", "<unk>", "the"]  # the tokenizer's vocabulary, in order
OFFSETS = [10, 20, 30]
CODEBOOK_SIZES = [6, 7, 8]
SIZES = {"vocab_size": len(WORDS), "dense_levels": 1}
VARYING = {"end_token": 0, "max_length": 4}
MOST_ITEMS = 48

CODES = st.lists(st.integers(1, 4), min_size=3, max_size=3)
PRICES = st.sampled_from([0.5, 3.0, 19.99, None])
TAGS = st.none() | st.lists(st.sampled_from(["vegan", "é,'"]), max_size=2)
ROW = st.fixed_dictionaries(
    {
        "codes": CODES,
        "size": st.integers(1, 3),  # how many of the codes count, if lengths vary
        "fresh": st.booleans(),
        "in_stock": st.booleans(),
        "price": PRICES,
        "tags": TAGS,
        "replaces": st.none() | st.integers(0, 99),
    }
)
ROWS = st.lists(ROW, min_size=1, max_size=4)
FILE_OPTIONS = st.fixed_dictionaries(
    {"where": st.booleans(), "drop_padding": st.booleans(), "skip_lines": st.booleans()}
)


@dataclasses.dataclass(frozen=True)
class Style:
    """How an index's files write IDs and item ids."""

    ids: str
    items: str
    has_fields: bool

    @property
    def varying(self):
        return self.ids in ("varying", "text")

    def id_of(self, row):
        codes = row["codes"][: row["size"]] if self.varying else row["codes"]
        return (WORDS.index("the"), *codes) if self.ids == "text" else tuple(codes)

    def written(self, row):
        codes = self.id_of(row)
        if self.ids == "text":
            return " ".join(WORDS[code] for code in codes[1:]).replace("<unk>", "zebra")
        if self.ids == "packed":
            return str(np.ravel_multi_index(codes, CODEBOOK_SIZES))
        if self.ids == "spelled":
            return "".join(f"<{letter}_{code}>" for letter, code in zip("abc", codes, strict=True))
        return " ".join(map(str, np.add(codes, OFFSETS) if self.ids == "offsets" else codes))


def values_of(row):
    """Its fields. The subset "fresh" follows from the age."""
    return {"age": 1 if row["fresh"] else 30, "price": row["price"], "tags": row["tags"]}


def as_cells(values):
    tags = "" if values["tags"] is None else '"' + json.dumps(values["tags"]).replace('"', '""') + '"'
    return f"{values['age']},{values['price'] or ''},{tags}"


def as_flags(options):
    flags = []
    for name, value in options.items():
        if name == "subsets":
            flags += [f"--subset={subset}={condition}" for subset, condition in value.items()]
        elif name == "fields":
            flags += [f"--field={field}={expression}" for field, expression in value.items()]
        else:
            flags.append(f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}")
    return flags


@functools.cache
def roomy_constraint(varying):
    """Every index here is swapped into one of two sets of shapes, so the search is compiled twice."""
    ids = list(itertools.product(range(1, 6), repeat=4 if varying else 3))
    subsets = {"fresh": np.ones(len(ids), bool)}
    index = sd.build_index(ids, subsets=subsets, **SIZES, **(VARYING if varying else {}))
    return sharding.place(index, spare=MOST_ITEMS, headroom=1)


def even_step(params, cache, tokens, position):
    return np.zeros((*tokens.shape, len(WORDS)), np.float32), cache


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path = self.folder / "index"
        self.counter = itertools.count()
        self.tokenizer = self.folder / "tokenizer.json"
        vocabulary = {word: token for token, word in enumerate(WORDS)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(self.tokenizer))
        self.items = {}  # for each item id, its ID and whether it is fresh
        self.values = {}  # for each item id, its fields
        self.last_ids = {}  # for each item id that the index has met, also if the item is gone
        self.has_where = False

    def teardown(self):
        shutil.rmtree(self.folder)

    def command(self, name, **options):
        return _cli.run([name, *as_flags(options)])

    def build_options(self):
        """The reading flags that an update must remember."""
        options = {"id_columns": ["key"], "item_column": "" if self.style.items == "rows" else "label"}
        options["subsets"] = {"fresh": "age < 7"}
        if self.style.has_fields:
            options["fields"] = {"age": "age", "price": "CAST(cost AS DOUBLE)", "tags": "tags"}
        by_style = {
            "offsets": {"level_offsets": OFFSETS},
            "varying": {"end_token": 0},
            "text": {
                "tokenizer": str(self.tokenizer),
                "text_prefix": "the ",
                "end_token": 0,
                "allow_unknown": True,
            },
            "packed": {"codebook_sizes": CODEBOOK_SIZES},
        }
        return options | by_style.get(self.style.ids, {})

    def item_ids(self, rows):
        """New ones, and some that are in the index."""
        known = list(self.items)
        item_ids = []
        for row in rows:
            if known and row["replaces"] is not None:
                item_ids.append(known.pop(row["replaces"] % len(known)))
            else:
                number = next(self.counter)
                item_ids.append(f"é{number}" if self.style.items == "strings" else 2**40 - 7 * number)
        return item_ids

    def write(self, rows, wanted):
        """A file, the flags that apply to it alone, its item ids, and for each of its rows whether it is kept.

        That is None for a padding row.
        """
        options = {}
        rows = [rows[0] | {"in_stock": True, "tags": rows[0]["tags"] or []}, *rows[1:]]
        kept = [row["in_stock"] or not (wanted["where"] or self.has_where) for row in rows]
        if wanted["where"]:
            options["where"] = "stock > 0"
        if wanted["drop_padding"] and self.style.ids in ("plain", "spelled"):
            options["drop_padding"] = True
            rows = [rows[0] | {"codes": [0, 0, 0], "replaces": None}, *rows]
            kept = [None, *kept]
        item_ids = self.item_ids(rows)
        lines = ["label,key,sid,age,cost,tags,stock"]  # `sid` is a decoy
        for item_id, row in zip(item_ids, rows, strict=True):
            cells = as_cells(values_of(row))
            lines.append(f"{item_id},{self.style.written(row)},5 5 5,{cells},{int(row['in_stock'])}")
        if wanted["skip_lines"]:
            options |= {"skip_lines": 1, "header": True}
            lines.insert(0, "exported,on,a,cold,wet,Monday,morning")
        file = self.folder / f"{next(self.counter)}.csv"
        file.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return file, options, list(zip(item_ids, rows, kept, strict=True))

    def record(self, item_id, row):
        if self.style.items == "rows":
            item_id = self.next_row
            self.next_row += 1
        self.items[item_id] = (self.style.id_of(row), row["fresh"])
        self.values[item_id] = values_of(row)
        self.last_ids[item_id] = list(self.style.id_of(row))
        return item_id

    @initialize(
        style=st.builds(
            Style,
            st.sampled_from(["plain", "offsets", "spelled", "packed", "varying", "text"]),
            st.sampled_from(["rows", "integers", "strings"]),
            st.sampled_from([True, True, False]),
        ),
        rows=ROWS,
        wanted=FILE_OPTIONS,
        way=st.sampled_from(["command", "on disk", "in memory"]),
    )
    def first_build(self, style, rows, wanted, way):
        self.style = style
        self.build(rows, wanted, way)

    @precondition(lambda self: len(self.items) > 8)
    @rule(rows=ROWS, wanted=FILE_OPTIONS, way=st.sampled_from(["command", "on disk", "in memory"]))
    def build(self, rows, wanted, way):
        self.items = {}
        self.last_ids = {}
        self.next_row = 0
        self.has_where = wanted["where"]
        file, options, written = self.write(rows, wanted)
        options |= self.build_options()
        sizes = SIZES | ({"max_length": VARYING["max_length"]} if self.style.varying else {})
        if way == "command":
            assert self.command("build", catalog=file, output=self.path, **options, **sizes) == 0
        elif way == "on disk":
            sd.build_index_on_disk(sd.read_catalog(file, **options), self.path, **sizes)
        else:
            sd.build_index(sd.read_catalog(file, **options), **sizes).save(self.path)
        for item_id, row, kept in written:
            if kept:
                self.record(item_id, row)
            elif kept is None:
                self.next_row += 1
            else:
                del self.items[self.record(item_id, row)]

    @precondition(lambda self: len(self.items) < MOST_ITEMS - 4)
    @rule(rows=ROWS, wanted=FILE_OPTIONS, from_python=st.booleans(), repeat_flags=st.booleans())
    def add_a_file(self, rows, wanted, from_python, repeat_flags):
        file, options, written = self.write(rows, wanted)
        if repeat_flags:
            options |= self.build_options()
        if from_python:
            catalog = sd.read_catalog(file, like=sd.load_index(self.path), **options)
            sd.update_index(self.path, add=catalog)
        else:
            assert self.command("update", index=self.path, add=file, **options) == 0
        for item_id, row, kept in written:
            if kept:
                self.record(item_id, row)
            elif kept is not None and self.has_where:
                del self.items[self.record(item_id, row)]

    @precondition(lambda self: len(self.items) < MOST_ITEMS - 4)
    @rule(rows=ROWS, as_strings=st.booleans(), live=st.booleans())
    def add_from_memory(self, rows, as_strings, live):
        item_ids = self.item_ids(rows)
        changes = {
            "add": [self.style.written(row) if as_strings else list(self.style.id_of(row)) for row in rows],
            "item_ids": None if self.style.items == "rows" else item_ids,
            "subsets": {"fresh": [row["fresh"] for row in rows]},
        }
        if self.style.has_fields:
            changes["fields"] = {name: [values_of(row)[name] for row in rows] for name in values_of(rows[0])}
        if self.has_where:  # on a column that is no field
            with pytest.raises(ValueError, match="needs the column stock"):
                sd.update_index(self.path, **changes)
            return
        for item_id, row in zip(item_ids, rows, strict=True):
            self.record(item_id, row)
        self.change(changes, live)

    @precondition(lambda self: len(self.items) < MOST_ITEMS - 4 and self.style.items != "rows")
    @rule(rows=ROWS, fresh=st.booleans())
    def add_lines(self, rows, fresh):
        written = list(zip(self.item_ids(rows), rows, strict=True))
        lines = [f"{item_id} {self.style.written(row)}\n" for item_id, row in written]
        (file := self.folder / "new.txt").write_text("".join(lines), encoding="utf-8")
        options = {"item_first": True, "subsets": {"fresh": str(fresh)}}
        status = self.command("update", index=self.path, add=file, **options)
        assert status == (self.style.has_fields or self.has_where)  # lines have no columns
        for item_id, row in written if status == 0 else ():
            self.record(item_id, row | {"fresh": fresh})

    @precondition(lambda self: len(self.items) > 1)
    @rule(choice=st.integers(0, 99), way=st.sampled_from(["command", "stored", "live"]))
    def remove(self, choice, way):
        item_id = list(self.items)[choice % len(self.items)]
        del self.items[item_id]
        if way == "command":
            (file := self.folder / "gone.txt").write_text(f"{item_id}\n", encoding="utf-8")
            assert self.command("update", index=self.path, remove=file) == 0
        else:
            self.change({"remove": [item_id]}, live=way == "live")

    @rule(choice=st.integers(0, 99), fresh=st.booleans(), way=st.sampled_from(["command", "stored", "live"]))
    def move(self, choice, fresh, way):
        item_id = list(self.items)[choice % len(self.items)]
        self.items[item_id] = (self.items[item_id][0], fresh)
        verb = "join" if fresh else "leave"
        if way == "command":
            (file := self.folder / "moved.txt").write_text(f"{item_id}\n", encoding="utf-8")
            assert self.command("update", index=self.path, **{verb: f"fresh={file}"}) == 0
        else:
            self.change({verb: {"fresh": [item_id]}}, live=way == "live")

    @precondition(lambda self: self.style.has_fields)
    @rule(choice=st.integers(0, 99), row=ROW, way=st.sampled_from(["command", "stored", "live"]))
    def set_fields(self, choice, row, way):
        item_id = list(self.items)[choice % len(self.items)]
        self.items[item_id] = (self.items[item_id][0], row["fresh"])
        self.values[item_id] = values = values_of(row)
        if way == "command":
            lines = f"item,age,cost,tags\n{item_id},{as_cells(values)}\n"
            (file := self.folder / "set.csv").write_text(lines, encoding="utf-8")
            assert self.command("update", index=self.path, set=file, empty="clear") == 0
        else:
            self.change(
                {"set_fields": {name: {item_id: value} for name, value in values.items()}}, way == "live"
            )

    def change(self, changes, live):
        if live:
            constraint = roomy_constraint(self.style.varying).swap(sd.load_index(self.path)).update(**changes)
            self.check_search(constraint)
            constraint.index.save(self.path)
        else:
            sd.update_index(self.path, **changes)

    @rule(rows=ROWS)
    def contradict(self, rows):
        file, _, _ = self.write(rows, collections.defaultdict(bool))
        wrong = {"text_prefix": "a "} if self.style.ids == "text" else {"level_offsets": [1, 1, 1]}
        assert self.command("update", index=self.path, add=file, **wrong) == 1

    @rule(way=st.sampled_from(["command", "on disk", "in memory"]))
    def compact(self, way):
        if way == "command":
            assert self.command("compact", index=self.path) == 0
        elif way == "on disk":
            sd.compact_index(self.path)
        else:
            sd.load_index(self.path).compact().save(self.path)
        summary = sd.load_index(self.path).summary()
        assert summary.num_added == summary.num_removed == summary.num_moved == summary.num_set == 0

    @rule()
    def save_elsewhere(self):
        elsewhere = self.folder / f"index-{next(self.counter)}"
        sd.load_index(self.path).save(elsewhere)
        shutil.rmtree(self.path)
        self.path = elsewhere

    @rule()
    def swap(self):
        self.check_search(roomy_constraint(self.style.varying).swap(sd.load_index(self.path)))

    def check_search(self, constraint):
        batch = constraint.restrict(subsets=[None, "fresh"])
        logits = np.zeros((2, len(WORDS)), np.float32)
        result = sd.beam_search(even_step, None, (), batch, logits, beam_size=MOST_ITEMS)
        for request, found in enumerate(batch.items(result.tokens)):
            allowed = {item: one_id for item, (one_id, fresh) in self.items.items() if fresh or request == 0}
            assert sorted(itertools.chain(*found)) == sorted(allowed)
            assert np.asarray(result.valid)[request].sum() == len(set(allowed.values()))

    @invariant()
    def holds_the_items(self):
        index = sd.load_index(self.path)
        by_id = collections.defaultdict(list)
        for item_id, (one_id, _) in self.items.items():
            by_id[one_id].append(item_id)
        assert (index.num_items, len(index)) == (len(self.items), len(by_id))
        assert all(sorted(index.items(one_id)) == sorted(items) for one_id, items in by_id.items())
        assert index.ids_of_batch(list(self.items)) == [[list(one_id)] for one_id, _ in self.items.values()]
        assert index.summary().subset_sizes == {"fresh": sum(fresh for _, fresh in self.items.values())}
        if self.style.has_fields:
            assert index.fields == {"age": "BIGINT", "price": "DOUBLE", "tags": "VARCHAR[]"}
            assert fields_of(index, list(self.items), list(index.fields)) == [
                self.values[item] for item in self.items
            ]
        assert index.history_ids(list(self.last_ids)) == list(self.last_ids.values())
        in_use = index.codes_in_use()
        assert all(in_use[np.arange(len(one_id)), one_id].all() for one_id in by_id)


@pytest.mark.parametrize("examples", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_an_index_follows_a_dictionary(examples):
    run_state_machine_as_test(Lifecycle, settings=settings(max_examples=examples, stateful_step_count=14))
